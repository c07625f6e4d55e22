"""The layers under tensor parallelism, DDP and FSDP2: two gloo ranks, or one NCCL rank on a GPU."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from .support.backends import HAS_GPU
from .support.layers import needs_fp8
from .support.processes import run_python

RANKS = 1 if HAS_GPU else 2


@needs_fp8
def test_distributed_layers_match_one_process(tmp_path):
    def run(rank):
        run_python("-m", "tests.support.layer_ranks", tmp_path, rank, RANKS, LOCAL_RANK=rank)
        return json.loads((tmp_path / f"{rank}.json").read_text())

    with ThreadPoolExecutor(RANKS) as pool:
        for outcomes in pool.map(run, range(RANKS)):
            assert len(outcomes) == (9 if HAS_GPU else 12)
            if failures := [f"{case}: {failure}" for case, failure in outcomes.items() if failure]:
                pytest.fail("\n".join(failures))
