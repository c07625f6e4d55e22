"""The differentiable pieces of an expert layer's routing. See `kernels.routing` for pairs and positions.

Scattering and combining are each other's adjoints, and linear in each of their two inputs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..planning import routing
from ..planning.problem import Factor
from ..runtime import Gradient, JitOp, Launch, TensorSpec
from . import batching, derivatives
from .definition import define
from .groups import check_group_count
from .product import widen


def _sorted_output(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each pair's position, and where each expert's rows end."""
    check_group_count("w_down", experts)  # In a training graph with a dynamic count, nothing has checked it yet.
    return ids.new_empty(ids.shape, dtype=torch.int32), ids.new_empty(experts, dtype=torch.int32)


def _sort_reference(out: tuple[Tensor, Tensor], ids: Tensor, experts: int) -> None:
    ids = ids.long()
    valid = (ids >= 0) & (ids < experts)
    chosen = ids.where(valid, experts).flatten()
    positions = chosen.argsort(stable=True).argsort().view(ids.shape)
    out[0].copy_(positions.where(valid, ~positions))
    out[1].copy_(chosen.bincount(minlength=experts)[:experts].cumsum(0))


@define("dgjit::_sort_pairs", output=_sorted_output, reference=_sort_reference)
def sort_pairs(out: tuple[TensorSpec, TensorSpec], ids: TensorSpec, experts: int) -> list[Launch]:
    return [routing.sort(ids, *out)]


def _weighted(rows: Tensor, weights: Tensor | None, positions: Tensor) -> Tensor:
    """`rows` [tokens, top_k or 1, H] times their weights, and zero for invalid pairs."""
    rows = widen(rows) if weights is None else widen(rows) * weights.unsqueeze(-1)
    return rows.where((positions >= 0).unsqueeze(-1), 0)


def _rows_of(positions: Tensor) -> Tensor:
    return positions.where(positions >= 0, ~positions).long()


def _scattered(x: Tensor, weights: Tensor | None, positions: Tensor) -> Tensor:
    return x.new_empty((positions.numel(), x.shape[1]))


def _scatter_reference(out: Tensor, x: Tensor, weights: Tensor | None, positions: Tensor) -> None:
    out[_rows_of(positions)] = _weighted(x.unsqueeze(1), weights, positions).to(out.dtype)


@define("dgjit::_scatter_tokens", output=_scattered, reference=_scatter_reference)
def scatter_tokens(out: TensorSpec, x: TensorSpec, weights: TensorSpec | None, positions: TensorSpec) -> list[Launch]:
    return [routing.scatter(x, weights, positions, Factor(out))]


def _combined(y: Tensor, weights: Tensor | None, positions: Tensor) -> Tensor:
    return y.new_empty((positions.shape[0], y.shape[1]))


def _combine_reference(out: Tensor, y: Tensor, weights: Tensor | None, positions: Tensor) -> None:
    out.copy_(_weighted(y[_rows_of(positions)], weights, positions).sum(1))


@define("dgjit::_combine_pairs", output=_combined, reference=_combine_reference)
def combine_pairs(out: TensorSpec, y: TensorSpec, weights: TensorSpec | None, positions: TensorSpec) -> list[Launch]:
    return [routing.combine(y, weights, positions, out)]


def _gradient(op: JitOp, adjoint: JitOp) -> Gradient:
    def save(
        _: Any, needs: Sequence[bool], __: Tensor, rows: Tensor, weights: Tensor | None, positions: Tensor
    ) -> tuple[Tensor | None, ...]:
        return rows if needs[1] else None, weights if needs[0] else None, positions

    def backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
        (rows, weights, positions), grad_weights = ctx.saved_tensors, None
        if ctx.needs_input_grad[1]:
            by_token, by_pair = (rows, grad) if op is scatter_tokens else (grad, rows)
            wide = torch.promote_types(grad.dtype, torch.float32)
            dots = (scatter_tokens(by_token, None, positions) * by_pair).sum(-1, dtype=wide)
            grad_weights = dots[_rows_of(positions)].where(positions >= 0, 0)
        return [adjoint(grad, weights, positions) if ctx.needs_input_grad[0] else None, grad_weights]

    def jvp(ctx: Any, drows: Tensor | None, dweights: Tensor | None, _: None) -> Tensor:
        rows, weights, positions = ctx.saved_tensors
        of_rows = None if drows is None else op(drows, weights, positions)
        return derivatives.add_up([of_rows, None if dweights is None else op(rows, dweights, positions)])

    return Gradient(save, backward, jvp)


sort_pairs.register_constant()
scatter_tokens.register_gradient(_gradient(scatter_tokens, combine_pairs))
combine_pairs.register_gradient(_gradient(combine_pairs, scatter_tokens))
for _op in (sort_pairs, scatter_tokens, combine_pairs):
    batching.register_one_by_one(_op)
