"""The launches that sort an expert layer's pairs, spread its tokens over them, and sum them again."""

from ..kernels.routing import combine_pairs, scatter_tokens, sort_pairs
from ..runtime import Int, Launch, TensorSpec
from . import layouts
from .copies import elementwise_schedule
from .groups import Groups
from .problem import BLOCK, Factor

FEW = 256  # Pairs or experts. The sort's histogram grows with both: at 32,768 pairs it took 150 us.


def sort(
    ids: TensorSpec,
    positions: TensorSpec,
    ends: TensorSpec,
    sources: TensorSpec | None = None,
    groups: Groups | None = None,
) -> Launch:
    """`positions` is contiguous and shaped like `ids`, and `ends` has an entry for each expert.

    With `groups`, it also fills their tables, so it has to be planned after the products.
    """
    pairs, dependent = ids.numel(), ids.target.arch >= 90
    at_once, warps = (FEW, 4) if pairs <= FEW else (4096, 16 if ids.target.gfx else 32)  # 1,024 threads.
    _, tables, width = groups.arguments() if groups else (None, None, None)
    return Launch(
        sort_pairs,
        ends.shape[0] + 1 + (groups is not None),
        (layouts.matrix(ids), positions, sources, ends, Int(pairs, 2), Int(ends.shape[0]), tables),
        num_warps=warps,
        dependent=dependent,
        GROUPS=width,
        TOP_K=max(ids.shape[1], 1),
        FLAT=ids.strides == (ids.shape[1], 1),
        AT_ONCE=at_once,
        DEPENDENT=dependent,
    )


def scatter(
    x: TensorSpec, weights: TensorSpec | None, positions: TensorSpec, out: Factor, groups: Groups | None = None
) -> Launch:
    """With `groups`, it also fills their tables, so it has to be planned after the products."""
    schedule, count = elementwise_schedule(out.values.shape, *((32, BLOCK) if out.scale else (8, 512)))
    bounds, tables, width = groups.arguments() if groups else (None, None, None)
    sources = layouts.matrix(x), weights and layouts.any_strides(weights), positions
    targets = layouts.matrix(out.values), out.scale and layouts.any_strides(out.scale)
    dependent = x.target.arch >= 90
    return Launch(
        scatter_tokens,
        count + (groups is not None),
        (*sources, *targets, schedule, bounds, tables),
        dependent=dependent,
        TOP_K=positions.shape[1],
        GROUPS=width,
        DEPENDENT=dependent,
    )


def combine(y: TensorSpec, weights: TensorSpec | None, positions: TensorSpec, out: TensorSpec) -> Launch:
    schedule, count = elementwise_schedule(out.shape, 1, 1024)
    arguments = layouts.matrix(y), weights and layouts.any_strides(weights), positions, layouts.matrix(out), schedule
    dependent = y.target.arch >= 90
    return Launch(combine_pairs, count, arguments, dependent=dependent, TOP_K=positions.shape[1], DEPENDENT=dependent)
