"""A whole expert layer in four or five launches: sort, perhaps arrange, two grouped products, combine."""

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
    # The first product reads 16-bit tokens where they are, 16 bytes at a time. Others are spread out for it.
    sources = ids.new_empty((pairs,), torch.int32) if x.dtype.itemsize == 2 and hidden % 8 == 0 and not fp8 else None
    a = Factor(x) if sources else _pair_rows(x, pairs, hidden, fp8)
    middle, results = _pair_rows(x, pairs, inner, fp8), _pair_rows(x, pairs, hidden, False).values
    first = Problem(middle.values, a, up, None, activation, gate, groups, sources, middle.scale, x.dtype)
    products = plan_product(first) + plan_product(Problem(results, middle, (down,), groups=groups))
    if sources and max(pairs, experts) <= routing.FEW:
        before = [routing.sort(ids, positions, ends, sources, groups)]
    else:
        arrange = groups.arrange() if sources else routing.scatter(x, None, positions, a, groups)
        before = [routing.sort(ids, positions, ends, sources), arrange]
    return [*before, *products, routing.combine(results, weights, positions, out)]
