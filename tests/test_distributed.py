"""DTensor, DDP and FSDP2 under `torchrun`. Starting ranks is slow, so one launch runs all of `support/parallel*.py`."""

import json
import socket

import pytest

from .support.backends import needs_gpu
from .support.processes import last_line_of, run_python


def assert_all_cases_pass(ranks, folder, **environment):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    run_python("-m", *launch, "-m", "tests.support.ranks", folder, **environment)
    for rank in range(ranks):
        outcomes = json.loads((folder / f"{rank}.json").read_text())
        assert "fsdp2-bf16" in outcomes
        if failures := [f"{name} on rank {rank}:\n{error}" for name, error in outcomes.items() if error]:
            pytest.fail("\n".join(failures), pytrace=False)


def test_two_gloo_ranks_agree_with_one_process(tmp_path):
    assert_all_cases_pass(2, tmp_path, CUDA_VISIBLE_DEVICES="")


@needs_gpu
def test_one_nccl_rank_agrees_with_one_process(tmp_path):
    assert_all_cases_pass(1, tmp_path)


def test_plain_calls_do_not_import_dtensor():
    script = """
        import sys, torch, torch_jit_ops
        x = torch.ones(2, 2, requires_grad=True)
        torch_jit_ops.gemm(x, x).sum().backward()
        print("torch.distributed.tensor" in sys.modules)
    """
    assert last_line_of(script) == "False"
