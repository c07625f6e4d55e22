"""One rank of `test_nn_parallel.py`. It compares each way of distributing an MLP with the undistributed one."""

import copy
import datetime
import functools
import json
import sys
import traceback
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torch_jit_ops.nn import GatedMLP, convert

from .backends import DEVICE
from .compare import assert_same
from .compiling import compiled, without_codegen
from .layers import BF16, HIDDEN, IN_BF16, ONE_FP8_PRODUCT, LlamaStyle, distance, randn

# gloo cannot send FP8 tensors, so there each rank starts from its own, equal copy.
SENDS = DEVICE == "cuda"


def tensor_parallel(model, mesh):
    plan = {"0.gate_proj": ColwiseParallel(), "0.up_proj": ColwiseParallel(), "0.down_proj": RowwiseParallel()}
    return parallelize_module(model, mesh, plan, src_data_rank=0 if SENDS else None)


WAYS = {
    "tp": tensor_parallel,
    "ddp": lambda model, _: nn.parallel.DistributedDataParallel(model, init_sync=SENDS),
    "fsdp": lambda model, mesh: fully_shard(model, mesh=mesh),
}
PRECISIONS = (False, True, "training")


def step(model, x):
    x = x.clone().requires_grad_()
    result = model(x)
    result.float().square().sum().backward()
    found = [result, x.grad, *[parameter.grad for parameter in model.parameters() if parameter.requires_grad]]
    return [tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in found]


def compare(way, fp8, mesh):
    torch.manual_seed(0)
    model = convert(nn.Sequential(GatedMLP(HIDDEN, HIDDEN, **BF16), nn.Linear(HIDDEN, HIDDEN, **BF16)), fp8=fp8)
    x = randn(16, HIDDEN)
    spread = WAYS[way](copy.deepcopy(model), mesh)
    found, wanted = step(spread, x), step(model, x)
    if way == "tp":  # Its parameters reach the layers as DTensors.
        with torch.inference_mode():
            found, wanted = [*found, spread(x)], [*wanted, model(x)]
    distances = [distance(*pair) for pair in zip(found, wanted, strict=True)]
    # Another rounding in 16 bits moves some values to a neighbouring FP8 number.
    assert max(distances) < (ONE_FP8_PRODUCT if fp8 else IN_BF16), distances


def compare_compiled(mesh):
    """The compile backend meets PyTorch's own products on the shards, between collectives."""
    torch.manual_seed(0)
    model, x = nn.Sequential(LlamaStyle()), randn(16, HIDDEN)
    with without_codegen() as graphs:
        found = step(compiled(tensor_parallel(copy.deepcopy(model), mesh)), x)
    assert max(distance(*pair) for pair in zip(found, step(model, x), strict=True)) < IN_BF16
    assert graphs.calls()
    assert not [call for call in graphs.calls() if call.startswith("aten")]


def compare_compiled_fp8(fp8, mesh):
    """With eager's roundings, compiling changes no bit. Without them, some values go to the next FP8 number."""
    torch.manual_seed(0)
    model, x = convert(nn.Sequential(GatedMLP(HIDDEN, HIDDEN, **BF16)), fp8=fp8), randn(16, HIDDEN)
    eager, other = [tensor_parallel(copy.deepcopy(model), mesh) for _ in range(2)]
    with without_codegen():
        found = step(compiled(other, {"emulate_precision_casts": True}), x)
    assert_same(found, step(eager, x))


CASES = {f"{way} {fp8}": functools.partial(compare, way, fp8) for way in WAYS for fp8 in PRECISIONS}
if DEVICE == "cpu":  # One rank has no collectives.
    CASES["tp compiled"] = compare_compiled
    CASES |= {f"tp compiled {fp8}": functools.partial(compare_compiled_fp8, fp8) for fp8 in PRECISIONS[1:]}


def main(folder, rank, ranks):
    backend, timeout = "nccl" if DEVICE == "cuda" else "gloo", datetime.timedelta(seconds=60)
    distributed.init_process_group(backend, f"file://{folder}/store", timeout, int(ranks), int(rank))
    mesh, failures = init_device_mesh(DEVICE, (int(ranks),)), {}
    for name, case in CASES.items():
        try:
            failures[name] = case(mesh)
        except Exception:
            failures[name] = traceback.format_exc()
    Path(folder, f"{rank}.json").write_text(json.dumps(failures))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
