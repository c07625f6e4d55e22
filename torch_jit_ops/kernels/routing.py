"""An expert layer's routing. A pair is one token's choice of one expert, and its position is its row
once the pairs are sorted by expert. Pairs without a valid expert come last, and hold ~position.
"""

import triton
import triton.language as tl

from . import overlap
from .arguments import Bounds, Matrix, Schedule
from .epilogue import store
from .fp8 import quantize_rows
from .groups import fill_table, fill_tables
from .schedule import cells, inside, locate


@triton.jit
def _experts_of(ids: Matrix, pairs: tl.tensor, count: tl.tensor, top_k: tl.constexpr, experts: tl.tensor) -> tl.tensor:
    """Each pair's expert: `experts` for an invalid id, and one more past the last pair.

    `top_k` is None for contiguous ids.
    """
    at = ids.data + pairs
    if top_k is not None:
        at = ids.data + pairs // top_k * ids.row_stride + pairs % top_k * ids.col_stride
    given = tl.load(at, mask=pairs < count, other=0)
    return tl.where(pairs < count, tl.where((given >= 0) & (given < experts), given, experts).to(tl.int32), experts + 1)


@triton.jit
def sort_pairs(
    ids: Matrix,
    positions: tl.tensor,
    sources: tl.tensor,
    ends: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    tables: tl.tuple,
    GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    FLAT: tl.constexpr,
    AT_ONCE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A counting sort without atomics: each block places one expert's pairs, and the last the invalid ones.

    An expert's pairs are ordered by their number modulo `AT_ONCE` first, so that one scan is enough.
    `sources`, if given, receives the token at each position. With `GROUPS`, one more block fills the products' tables,
    which saves a launch. There are then at most `AT_ONCE` pairs.
    """
    overlap.wait_for_previous(DEPENDENT)
    overlap.let_next_start(DEPENDENT)
    expert, lanes = tl.program_id(0), tl.arange(0, AT_ONCE)
    if GROUPS is not None:  # noqa: SIM102
        if expert > experts:
            named = _experts_of(ids, lanes, count, None if FLAT else TOP_K, experts)
            sizes = tl.histogram(named, GROUPS, named < experts)
            after = tl.cumsum(sizes, 0)
            for i in tl.static_range(len([0 for _ in tables])):
                fill_table(tables[i], experts, after - sizes, after, tl.arange(0, GROUPS))
            return
    earlier, mine = lanes * 0, lanes * 0
    for first in tl.range(0, count, AT_ONCE, loop_unroll_factor=2):
        chosen = _experts_of(ids, first + lanes, count, None if FLAT else TOP_K, experts)
        earlier, mine = earlier + (chosen < expert).to(tl.int32), mine + (chosen == expert).to(tl.int32)
    start = tl.sum(earlier)
    tl.store(ends + expert, start + tl.sum(mine), mask=expert < experts)
    position = start + tl.cumsum(mine, 0) - mine
    for first in tl.range(0, count, AT_ONCE, loop_unroll_factor=2):
        placed = _experts_of(ids, first + lanes, count, None if FLAT else TOP_K, experts) == expert
        tl.store(positions + first + lanes, tl.where(expert < experts, position, -1 - position), mask=placed)
        if sources is not None:
            tl.store(sources + position, (first + lanes) // TOP_K, mask=placed)
        position += placed.to(tl.int32)


@triton.jit
def _pair_weights(
    weights: Matrix, tokens: tl.tensor, choice: tl.tensor, valid: tl.tensor, SUM: tl.constexpr
) -> tl.tensor:
    at = weights.data + tokens * weights.row_stride + choice * weights.col_stride
    return tl.load(at, mask=valid, other=0).to(SUM)[:, None]


@triton.jit
def scatter_tokens(
    x: Matrix,
    weights: Matrix,
    positions: tl.tensor,
    out: Matrix,
    out_scale: Matrix,
    schedule: Schedule,
    bounds: Bounds,
    tables: tl.tuple,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """out[position] = x[token], times the pair's weight if there are any, and quantised if there is an `out_scale`.

    With `GROUPS`, the first block fills the products' tables instead, which saves a launch, and the rows
    of invalid pairs are left alone. Without, they are zeroed.
    """
    overlap.wait_for_previous(DEPENDENT)
    overlap.let_next_start(DEPENDENT)
    index = tl.program_id(0)
    if GROUPS is not None:
        if index == 0:
            fill_tables(bounds, tables, GROUPS)
            return
        index -= 1
    work = locate(schedule, index)
    pairs, cols = work.row + tl.arange(0, schedule.tile_m), work.col + tl.arange(0, schedule.tile_n)
    position = tl.load(positions + pairs, mask=pairs < schedule.m, other=-1 - schedule.m)
    valid = position >= 0
    values = tl.load(cells(x, work, pairs // TOP_K, cols), mask=inside(schedule, work, pairs, cols), other=0)
    if weights is not None:
        SUM: tl.constexpr = tl.float64 if values.dtype == tl.float64 else tl.float32
        values = values.to(SUM) * _pair_weights(weights, pairs // TOP_K, pairs % TOP_K, valid, SUM)
    if GROUPS is None:
        rows, values = tl.where(valid, position, -1 - position), tl.where(valid[:, None], values, 0)
    else:
        rows = tl.where(valid, position, schedule.m)
    if out_scale is not None:
        values, scale = quantize_rows(values)
        at = out_scale.data + rows * out_scale.row_stride + work.col // 128 * out_scale.col_stride
        tl.store(at, scale, mask=rows < schedule.m)
    store(values, out, schedule, work, rows, cols)


@triton.jit
def combine_pairs(
    y: Matrix,
    weights: Matrix,
    positions: tl.tensor,
    out: Matrix,
    schedule: Schedule,
    TOP_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """out[token] = the sum of y[position] over its valid pairs in their order, times any weights."""
    SUM: tl.constexpr = tl.float64 if y.data.dtype.element_ty == tl.float64 else tl.float32
    work = locate(schedule, tl.program_id(0))
    tokens, cols = work.row + tl.arange(0, schedule.tile_m), work.col + tl.arange(0, schedule.tile_n)
    overlap.wait_for_previous(DEPENDENT)
    overlap.let_next_start(DEPENDENT)
    total = tl.zeros((schedule.tile_m, schedule.tile_n), SUM)
    # Rows are read once, and must not push those that the product has just written out of L2.
    for first in range(0, TOP_K, 8):  # Eight rows are in flight at once.
        for ahead in tl.static_range(min(TOP_K, 8)):
            present = (tokens < schedule.m) & (first + ahead < TOP_K)
            position = tl.load(positions + tokens * TOP_K + first + ahead, mask=present, other=-1)
            mask = (position >= 0)[:, None] & (cols < schedule.n)[None, :]
            values = tl.load(cells(y, work, position, cols), mask=mask, other=0, eviction_policy="evict_first").to(SUM)
            if weights is not None:
                values *= _pair_weights(weights, tokens, first + ahead, position >= 0, SUM)
            total += values
    store(total, out, schedule, work, tokens, cols)
