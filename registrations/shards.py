"""From a DTensor to this rank's shard and back. Each way is the other's gradient, so derivatives of any order hold."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from ..runtime._torch import hidden_from_dynamo, version_link
from .checks import surely
from .scales import FP8

Placements = tuple[Placement, ...]


class Spread(NamedTuple):
    """A tensor's placements while an op runs, and those of its gradient.

    What every rank reads whole gets a partial gradient if the work is split, and a partial sum gets a whole one.
    """

    mesh: DeviceMesh
    values: Placements
    gradient: Placements

    @property
    def dual(self) -> "Spread":
        return Spread(self.mesh, self.gradient, self.values)


def _wrapped(local: Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int], stride: Any) -> DTensor:
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=tuple(stride))


def shard_of(x: DTensor, placements: Placements) -> Tensor:
    """This rank's part of `x` under `placements`. To become a partial sum, a value goes to the first rank alone."""
    mesh, given = x.device_mesh, x.placements
    if given == placements:
        return x.to_local()
    if x.dtype in (*FP8, torch.float8_e8m0fnu):  # Gloo has no FP8, nor has NCCL before Hopper.
        as_bytes = _wrapped(x.to_local().view(torch.uint8), mesh, given, x.shape, x.stride())
        return shard_of(as_bytes, placements).view(x.dtype)
    summed = [new == Partial() and new != old for old, new in zip(given, placements, strict=True)]
    wanted = [Replicate() if s else p for s, p in zip(summed, placements, strict=True)]
    detached: Any = x.detach()  # Below autograd, PyTorch 2.11 cannot redistribute a parameter.
    local = detached.redistribute(mesh, wanted).to_local()
    return torch.zeros_like(local) if any(s and mesh.get_local_rank(i) for i, s in enumerate(summed)) else local


def moved(x: DTensor, placements: Placements) -> DTensor:
    if x.placements == placements:
        return x
    return _wrapped(shard_of(x, placements), x.device_mesh, placements, x.shape, x.stride())


def watch_for_changes(result: Tensor, pairs: Iterable[tuple[DTensor, Tensor]]) -> None:
    """Let autograd notice that a shard it saved was overwritten. PyTorch counts that change on the DTensor alone."""
    if result.grad_fn is not None:
        links = [version_link(x, shard) for x, shard in pairs if not x.is_inference()]

        @hidden_from_dynamo
        def pass_on(_: Any) -> None:
            for link in links:
                link()

        result.grad_fn.register_prehook(pass_on)


def _dense_strides(shape: Sequence[int], turned: bool) -> tuple[int, ...]:
    strides = [0] * len(shape)
    step: Any = 1
    for dim in (-2, -1, *range(-3, -len(shape) - 1, -1)) if turned else range(-1, -len(shape) - 1, -1):
        strides[dim], step = step, step * torch.sym_max(shape[dim], 1)
    return tuple(strides)


class ToShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, spread: Spread) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.spread, ctx.shape, ctx.given = spread, x.shape, x.placements
        ctx.turned = x.dim() > 1 and surely(x.stride(-2) == 1) and not surely(x.stride(-1) == 1)
        return shard_of(x, spread.values).detach()

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        grad = grad.mT.contiguous().mT if ctx.turned else grad.contiguous()
        # A sharded tensor gets its gradient in the same shards. Other sums wait, as they may be added to first.
        pairs = zip(ctx.given, ctx.spread.gradient, strict=True)
        home = tuple(own if given.is_replicate() or given.is_partial() else given for given, own in pairs)
        return FromShard.apply(grad, ctx.spread.dual, ctx.shape, _dense_strides(ctx.shape, ctx.turned), home), None


class FromShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, spread: Spread, shape: Any, stride: Any, placements: Placements) -> DTensor:
        ctx.set_materialize_grads(False)
        ctx.spread = spread
        return moved(_wrapped(local.detach(), spread.mesh, spread.values, shape, stride), placements)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: DTensor | None) -> tuple[Tensor | None, ...]:
        return None if grad is None else ToShard.apply(grad, ctx.spread.dual), None, None, None, None
