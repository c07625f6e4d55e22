"""Compares a call on DTensors with the same call in one process. Every rank draws the same whole tensors."""

import functools

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves

from .backends import DEVICE, HAS_GPU
from .compare import assert_near, copied, gradients

R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)
CASES = {}  # What every rank runs, by name.


def case(function):
    CASES[function.__name__] = function


def cpu_case(function):
    """One rank on a GPU splits nothing, so it is spared the cases that would only make it compile more kernels."""
    if not HAS_GPU:
        case(function)


@functools.cache
def mesh(*shape):
    return init_device_mesh(DEVICE, shape or (distributed.get_world_size(),))


def _as(x, dtype):
    local = x.to_local().view(dtype)
    return DTensor.from_local(local, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


def spread(x, *placements, on=None):
    """A leaf with the values of `x`. A partial one has `x` twice on the first rank, and its negative on the second."""
    on = on or mesh()
    if placements == (Partial(),):
        local = x.detach() * ((2, -1)[on.get_local_rank()] if on.size() > 1 else 1)
        return DTensor.from_local(local, on, placements).requires_grad_(x.requires_grad)
    if x.is_floating_point() and x.itemsize == 1:
        return _as(spread(x.view(torch.uint8), *placements, on=on), x.dtype)
    return distribute_tensor(x.detach().clone(), on, placements, src_data_rank=None).requires_grad_(x.requires_grad)


def spread_all(tensors, placements):
    return {name: spread(x, placements.get(name, Replicate())) for name, x in tensors.items()}


def whole(x):
    x = x.detach()
    return _as(x, torch.uint8).full_tensor().view(x.dtype) if x.itemsize == 1 else x.full_tensor()


def assert_all_near(results, references, precision):
    """Gathers everything first, so that a rank that fails leaves no other waiting."""
    results = [whole(x) if isinstance(x, DTensor) else x for x in tree_leaves(results)]
    for result, reference in zip(results, tree_leaves(references), strict=True):
        assert result.dtype == reference.dtype
        assert_near(result, reference.detach(), precision)


def outcome(function, tensors):
    """The result, the gradients, and the arguments afterwards."""
    result = function(tensors)
    if not (isinstance(result, torch.Tensor) and result.requires_grad):
        return result, {}, tensors
    grad = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(DEVICE, result.dtype)
    if isinstance(result, DTensor):
        grad = spread(grad, *[Replicate()] * result.device_mesh.ndim, on=result.device_mesh)
    return result, gradients(result, tensors, grad), tensors


def check(function, tensors, placements, precision, sharded_function=None):
    """Returns the sharded result. `placements` are by name, and the other tensors are replicated."""
    found = outcome(sharded_function or function, spread_all(tensors, placements))
    assert_all_near(found, outcome(function, copied(tensors)), precision)
    return found[0]
