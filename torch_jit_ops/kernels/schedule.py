"""The tile scheduler: numbers the work of a launch, and finds the elements of a piece of work."""

import triton
import triton.language as tl

from .arguments import Matrix, Operand, Scale, Schedule, Work


@triton.jit
def ceil_div(extent: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Unsigned, so that an extent just below 2^31 does not overflow."""
    return ((extent.to(tl.uint32) + (size - 1)) // size).to(tl.int32)


@triton.jit
def work_count(schedule: Schedule) -> tl.tensor:
    count = ceil_div(schedule.n, schedule.tile_n)
    if schedule.row_tiles is not None:
        count *= tl.load(schedule.row_tiles)
    else:
        count *= ceil_div(schedule.m, schedule.tile_m)
        for dim in tl.static_range(len(schedule.batch)):
            count *= schedule.batch[dim]
    if schedule.split is not None:
        count *= schedule.split.ways
    return count


@triton.jit
def _divide(number: tl.tensor, divisor: tl.tensor) -> tl.tuple:
    quotient = (number.to(tl.uint32) // divisor.to(tl.uint32)).to(tl.int32)
    return quotient, number - quotient * divisor


@triton.jit
def _dense_band(schedule: Schedule, tile: tl.tensor) -> tl.tuple:
    """A tile's batch entry, the first row of its band, the end of the rows, and its number within the band."""
    tile_cols = ceil_div(schedule.n, schedule.tile_n)
    batch = ()
    if len(schedule.batch) > 0:
        entry, tile = _divide(tile, ceil_div(schedule.m, schedule.tile_m) * tile_cols)
        for dim in tl.static_range(len(schedule.batch) - 1, 0, -1):
            entry, coordinate = _divide(entry, schedule.batch[dim])
            batch = (coordinate,) + batch
        batch = (entry,) + batch
    band, tile = _divide(tile, schedule.band * tile_cols)
    return batch, band * schedule.band * schedule.tile_m, schedule.m, tile


@triton.jit
def _grouped_band(schedule: Schedule, tile: tl.tensor) -> tl.tuple:
    """The same for groups of rows. No band spans two groups, so the tiles of one weight run together."""
    tile_cols = ceil_div(schedule.n, schedule.tile_n)
    entry = schedule.row_tiles + 4 + 4 * _divide(tile, tile_cols)[0]
    return (tl.load(entry),), tl.load(entry + 1), tl.load(entry + 2), tile - tl.load(entry + 3) * tile_cols


@triton.jit
def locate(schedule: Schedule, index: tl.tensor) -> Work:
    tile, first, last = index, index * 0, ceil_div(schedule.k, schedule.tile_k)
    if schedule.split is not None:
        tile, way = _divide(index, schedule.split.ways)
        length, longer = _divide(last, schedule.split.ways)
        first = way * length + min(way, longer)
        last = first + length + (way < longer).to(tl.int32)

    if schedule.row_tiles is None:
        batch, top, row_end, tile = _dense_band(schedule, tile)
    else:
        batch, top, row_end, tile = _grouped_band(schedule, tile)
    height = min(ceil_div(row_end - top, schedule.tile_m), schedule.band)
    col, row = _divide(tile, height)
    if schedule.across is not None:
        rest = (1 << schedule.across) - 1
        turns = col | rest < ceil_div(schedule.n, schedule.tile_n)
        place = (col & rest) * height + row
        row, col = tl.where(turns, place >> schedule.across, row), tl.where(turns, col & ~rest | place & rest, col)

    k_origin, k_start, k_end = index * 0, index * 0, schedule.k
    if schedule.k_bounds is not None:  # An empty group takes one step too.
        k_start, k_end = tl.load(schedule.k_bounds + 2 * batch[0]), tl.load(schedule.k_bounds + 2 * batch[0] + 1)
        if schedule.starts_anywhere:
            k_origin = k_start
        else:
            first = min(k_start // schedule.tile_k, max(last - 1, 0))
        last = max(ceil_div(k_end - k_origin, schedule.tile_k), first + 1)
    return Work(
        batch=batch,
        row=top + row * schedule.tile_m,
        col=col * schedule.tile_n,
        first=first,
        last=last,
        piece=index,
        row_end=row_end,
        k_origin=k_origin,
        k_start=k_start,
        k_end=k_end,
    )


@triton.jit
def skip_batch(start: tl.tensor, batch_strides: tl.tuple, work: Work) -> tl.tensor:
    for dim in tl.static_range(len(batch_strides)):
        start += work.batch[dim] * batch_strides[dim]
    return start


@triton.jit
def cells(matrix: Matrix, work: Work, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """Pointers to the given rows and columns. Strides are 64 bits wide, so offsets never wrap."""
    start = skip_batch(matrix.data, matrix.batch_strides, work)
    return start + rows[:, None] * matrix.row_stride + cols[None, :] * matrix.col_stride


@triton.jit
def source_rows(operand: Operand, work: Work, rows: tl.tensor) -> tl.tensor:
    if operand.sources is not None:
        rows = tl.load(operand.sources + rows, mask=rows < work.row_end, other=0)
    return rows


@triton.jit
def inside(schedule: Schedule, work: Work, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return (rows < work.row_end)[:, None] & (cols < schedule.n)[None, :]


@triton.jit
def scale_cells(scale: Scale, work: Work, rows: tl.tensor, extent: tl.tensor) -> tl.tensor:
    """Pointers to the first scale of each row. Rows past `extent` repeat the last, so loads need no mask."""
    start = skip_batch(scale.matrix.data, scale.matrix.batch_strides, work)
    return start + tl.minimum(rows, extent - 1) // scale.block * scale.matrix.row_stride
