"""Turns group sizes, which only the device knows, into the tables that the scheduler reads.

A table of row tiles is int32 [1 + tiles, 4]. Its first entry starts with the number of tiles. Each other
holds a tile's group, the first row of its band, the group's end, and the number of the band's first tile.
"""

import triton
import triton.language as tl

from . import overlap
from .arguments import Bounds, Matrix, Schedule, Table
from .epilogue import store
from .schedule import ceil_div, cells, inside, locate, work_count

BAND = tl.constexpr(16)  # Rows of tiles that are visited together.


@triton.jit
def _maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@triton.jit
def _ends(bounds: Bounds, groups: tl.tensor) -> tl.tensor:
    """Each end, clamped between the one before it and the extent."""
    given = tl.load(bounds.data + groups * bounds.stride, mask=(groups >= 0) & (groups < bounds.count), other=0)
    ends = tl.minimum(tl.maximum(given.to(tl.int64), 0), bounds.extent).to(tl.int32)
    if bounds.cumulative:
        ends = tl.associative_scan(ends, 0, _maximum)
    return ends


@triton.jit
def fill_table(table: Table, count: tl.tensor, starts: tl.tensor, ends: tl.tensor, groups: tl.tensor) -> None:
    if table.tile_m is None:
        tl.store(table.data + 2 * groups, starts, mask=groups < count)
        tl.store(table.data + 2 * groups + 1, ends, mask=groups < count)
    else:
        counts = ceil_div(ends - starts, table.tile_m)
        before = tl.cumsum(counts, 0) - counts
        tl.store(table.data, tl.sum(counts))
        for tile in range(tl.max(counts)):
            entry, top = table.data + 4 + 4 * (before + tile), tile // BAND * BAND
            tl.store(entry, groups, mask=tile < counts)
            tl.store(entry + 1, starts + top * table.tile_m, mask=tile < counts)
            tl.store(entry + 2, ends, mask=tile < counts)
            tl.store(entry + 3, before + top, mask=tile < counts)


@triton.jit
def fill_tables(bounds: Bounds, tables: tl.tuple, GROUPS: tl.constexpr) -> None:
    """For one block. `GROUPS` is a power of two that holds the groups."""
    groups = tl.arange(0, GROUPS)
    ends = _ends(bounds, groups)
    starts = _ends(bounds, groups - 1) if bounds.cumulative else groups * 0
    ends = tl.where(groups < bounds.count, ends, starts)
    for i in tl.static_range(len([0 for _ in tables])):
        fill_table(tables[i], bounds.count, starts, ends, groups)


@triton.jit
def _fill_tail(target: Matrix, source: Matrix, schedule: Schedule, first_row: tl.tensor) -> None:
    """Copy `source`, or zeros, to the rows that no group has. The first block has other work."""
    first = first_row // schedule.tile_m * ceil_div(schedule.n, schedule.tile_n)
    for index in range(first + tl.program_id(0) - 1, work_count(schedule), tl.num_programs(0) - 1):
        work = locate(schedule, index)
        rows, cols = work.row + tl.arange(0, schedule.tile_m), work.col + tl.arange(0, schedule.tile_n)
        rows = tl.where(rows < first_row, schedule.m, rows)
        if source is None:
            values = tl.zeros((schedule.tile_m, schedule.tile_n), tl.float32)
        else:
            values = tl.load(cells(source, work, rows, cols), mask=inside(schedule, work, rows, cols))
        store(values, target, schedule, work, rows, cols)


@triton.jit
def arrange_groups(
    bounds: Bounds, tables: tl.tuple, tails: tl.tuple, GROUPS: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    """The first block fills `tables`. The others fill each (target, source, schedule) past the last group."""
    overlap.wait_for_previous(DEPENDENT)
    overlap.let_next_start(DEPENDENT)
    if tl.program_id(0) == 0:
        fill_tables(bounds, tables, GROUPS)
    else:
        for i in tl.static_range(len([0 for _ in tails])):
            _fill_tail(tails[i][0], tails[i][1], tails[i][2], tl.max(_ends(bounds, tl.arange(0, GROUPS))))
