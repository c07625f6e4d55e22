"""The tile scheduler: numbers the work of a launch, and finds the elements of a piece of work."""

import triton
import triton.language as tl

from .arguments import Matrix, Scale, Schedule, Work


@triton.jit
def ceil_div(extent: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Unsigned, so that an extent just below 2^31 does not overflow."""
    return ((extent.to(tl.uint32) + (size - 1)) // size).to(tl.int32)


@triton.jit
def work_count(schedule: Schedule) -> tl.tensor:
    count = ceil_div(schedule.m, schedule.tile_m) * ceil_div(schedule.n, schedule.tile_n)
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
def locate(schedule: Schedule, index: tl.tensor) -> Work:
    tile, first, last = index, index * 0, ceil_div(schedule.k, schedule.tile_k)
    if schedule.split is not None:
        tile, way = _divide(index, schedule.split.ways)
        length, longer = _divide(last, schedule.split.ways)
        first = way * length + min(way, longer)
        last = first + length + (way < longer).to(tl.int32)

    tile_rows, tile_cols = ceil_div(schedule.m, schedule.tile_m), ceil_div(schedule.n, schedule.tile_n)
    batch = ()
    if len(schedule.batch) > 0:
        entry, tile = _divide(tile, tile_rows * tile_cols)
        for dim in tl.static_range(len(schedule.batch) - 1, 0, -1):
            entry, coordinate = _divide(entry, schedule.batch[dim])
            batch = (coordinate,) + batch
        batch = (entry,) + batch

    band, tile = _divide(tile, schedule.band * tile_cols)
    top = band * schedule.band
    col, row = _divide(tile, min(tile_rows - top, schedule.band))
    row, col = (top + row) * schedule.tile_m, col * schedule.tile_n
    return Work(batch=batch, row=row, col=col, first=first, last=last, piece=index)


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
def inside(schedule: Schedule, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return (rows < schedule.m)[:, None] & (cols < schedule.n)[None, :]


@triton.jit
def scale_cells(scale: Scale, work: Work, rows: tl.tensor, extent: tl.tensor) -> tl.tensor:
    """Pointers to the first scale of each row. Rows past `extent` repeat the last, so loads need no mask."""
    start = skip_batch(scale.matrix.data, scale.matrix.batch_strides, work)
    return start + tl.minimum(rows, extent - 1) // scale.block * scale.matrix.row_stride
