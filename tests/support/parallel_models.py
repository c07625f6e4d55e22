"""Cases for every rank: a model made of the ops, trained under PyTorch's wrappers and compared with one process."""

import copy
import functools

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from torch_jit_ops import fp8_linear, gemm

from .backends import DEVICE
from .samples import BF16, E4M3, randn
from .sharded import CASES, assert_all_near, mesh


class Layer(nn.Linear):
    def __init__(self, inputs, outputs, fp8, activation=None):
        super().__init__(inputs, outputs, device=DEVICE, dtype=BF16)
        self.fp8, self.activation = fp8, activation

    def forward(self, x):
        if self.fp8:
            return fp8_linear(x, self.weight, None, self.bias, activation=self.activation)
        return gemm(x, self.weight.t(), self.bias, activation=self.activation)


def tensor_parallel(model, outside=None):
    outside = outside or Replicate()
    plan = {"0": ColwiseParallel(input_layouts=outside), "1": RowwiseParallel(output_layouts=outside)}
    return parallelize_module(model, mesh(), plan)


def fsdp2(model):
    for module in (*model, model):
        fully_shard(module, mesh=mesh())
    return model


def fsdp2_and_tensor_parallel(model):
    """Two ranks fill only one of the two dimensions, but the parameters still have both placements."""
    both = init_device_mesh(DEVICE, (1, mesh().size()), mesh_dim_names=("data", "tensor"))
    parallelize_module(model, both["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return fully_shard(model, mesh=both["data"])


def checkpointed(model):
    model = tensor_parallel(model)
    model.forward = functools.partial(checkpoint, model.forward, use_reentrant=False)
    return model


# How to wrap the model, and the dimension of the input that the ranks share out.
WRAPPERS = {
    "tensor-parallel": (tensor_parallel, None),
    "sequence-parallel": (functools.partial(tensor_parallel, outside=Shard(1)), 1),
    "ddp": (DistributedDataParallel, 0),
    "fsdp2": (fsdp2, 0),
    "fsdp2-and-tensors": (fsdp2_and_tensor_parallel, None),
    "checkpointed": (checkpointed, None),
}


def compare(model, wrapper, precision, backend=None):
    """Two steps, so that gradients accumulate and the wrapper's first-step paths are left behind."""
    wrap, dim = WRAPPERS[wrapper]
    wrapped, ranks = wrap(copy.deepcopy(model)), mesh().size()
    torch.compiler.reset()
    run = torch.compile(wrapped, backend=backend, fullgraph="parallel" in wrapper) if backend else wrapped

    def own(x):
        return (x if dim is None else x.chunk(ranks, dim)[mesh().get_local_rank()]).detach().contiguous()

    for _ in range(2):
        x, grad = randn(2, 128, 256).requires_grad_(), randn(2, 128, 256)
        expected, own_x = model(x), own(x).requires_grad_()
        expected.backward(grad)
        result = run(own_x)
        result.backward(own(grad))
        pairs = [(p, q) for p, q in zip(wrapped.parameters(), model.parameters(), strict=True) if q.requires_grad]
        share = ranks if dim == 0 else 1  # Data parallelism takes the mean.
        assert_all_near(
            [result + 0, own_x.grad + 0, *[p.grad for p, _ in pairs]],
            [own(expected), own(x.grad), *[q.grad / share for _, q in pairs]],
            precision,
        )


def _train(wrapper, fp8, backend=None):
    model = nn.Sequential(Layer(256, 512, fp8, "gelu"), Layer(512, 256, fp8))
    compare(model, wrapper, torch.finfo(E4M3).eps if fp8 else 2 * torch.finfo(BF16).eps, backend)


for _wrapper in WRAPPERS:
    CASES[f"{_wrapper}-bf16"] = functools.partial(_train, _wrapper, False)
    CASES[f"{_wrapper}-fp8"] = functools.partial(_train, _wrapper, True)
for _wrapper in ("tensor-parallel", "sequence-parallel", "ddp", "fsdp2"):
    CASES[f"{_wrapper}-compiled"] = functools.partial(_train, _wrapper, False, "aot_eager")
CASES["tensor-parallel-inductor"] = functools.partial(_train, "tensor-parallel", False, "inductor")
