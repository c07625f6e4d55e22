"""A whole expert layer in five launches: sort, scatter, two grouped products, combine."""

import torch

from ..kernels.arguments import Gate
from ..runtime import Launch, TensorSpec
from . import plan_product, routing
from .copies import padded_rows, zero_fill
from .groups import Groups
from .problem import Branch, Factor, Problem
from .quantize import scratch_for


def _pair_rows(x: TensorSpec, pairs: int, width: int, fp8: bool) -> Factor:
    """Scratch memory for a row of each pair."""
    like = x.as_strided((pairs, width), (0, 0))
    return Factor(*scratch_for(like, 1)[:2]) if fp8 else Factor(padded_rows(like, x.dtype))


def plan_experts(
    out: TensorSpec,
    x: TensorSpec,
    ids: TensorSpec,
    weights: TensorSpec,
    up: tuple[Branch, ...],
    down: Branch,
    activation: str | None,
    gate: Gate,
) -> list[Launch]:
    (tokens, hidden), pairs = x.shape, ids.numel()
    experts, _, inner = down.b.values.shape
    if 0 in (hidden, pairs, experts):
        return [zero_fill(out)]
    fp8 = down.b.values.dtype.itemsize == 1
    positions, ends = ids.new_empty(ids.shape, torch.int32), ids.new_empty((experts,), torch.int32)
    filled = experts * (1 - (1 - 1 / experts) ** pairs)  # If each pair chose at random.
    groups = Groups(ends, pairs, pairs / filled, tokens)
    spread, middle = _pair_rows(x, pairs, hidden, fp8), _pair_rows(x, pairs, inner, fp8)
    results = _pair_rows(x, pairs, hidden, False).values
    first = Problem(middle.values, spread, up, None, activation, gate, groups, middle.scale, x.dtype)
    products = plan_product(first) + plan_product(Problem(results, middle, (down,), groups=groups))
    return [
        routing.sort(ids, positions, ends),
        routing.scatter(x, None, positions, spread, groups),
        *products,
        routing.combine(results, weights, positions, out),
    ]
