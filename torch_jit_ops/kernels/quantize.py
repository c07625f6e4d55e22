"""The kernels behind `quantize`."""

import triton
import triton.language as tl

from . import overlap
from .arguments import Form, Matrix, Schedule, Work
from .epilogue import store
from .fp8 import magnitude, scale_for, scaled_down
from .schedule import cells, inside, locate, skip_batch


@triton.jit
def _largest(sizes: tl.tensor, form: Form) -> tl.tensor:
    if form.joins_cols:
        sizes = tl.max(sizes, axis=1, keep_dims=True)
    if form.joins_rows:
        sizes = tl.max(sizes, axis=0, keep_dims=True)
    return sizes


@triton.jit
def _indices(start: tl.tensor, SIZE: tl.constexpr, JOINED: tl.constexpr) -> tl.tensor:
    """Where a tile's scales are along one dimension."""
    return start // SIZE + tl.arange(0, 1) if JOINED else start + tl.arange(0, SIZE)


@triton.jit
def _quantize_tile(x: tl.tensor, form: Form, schedule: Schedule, work: Work, POWER_OF_TWO: tl.constexpr) -> None:
    rows = _indices(work.row, schedule.tile_m, form.joins_rows)
    cols = _indices(work.col, schedule.tile_n, form.joins_cols)
    at, present = cells(form.scale, work, rows, cols), inside(schedule, work, rows, cols)
    if form.data is None:
        tl.store(at, _largest(magnitude(x), form), mask=present)
    else:
        FORMAT: tl.constexpr = form.data.data.dtype.element_ty
        if form.scale_is_given:
            scale = tl.load(at, mask=present, other=1)
        else:
            scale = scale_for(_largest(magnitude(x), form), FORMAT, POWER_OF_TWO)
            tl.store(at, scale, mask=present)
        rows, cols = work.row + tl.arange(0, schedule.tile_m), work.col + tl.arange(0, schedule.tile_n)
        store(scaled_down(x, scale, FORMAT), form.data, schedule, work, rows, cols)


@triton.jit
def quantize_tiles(
    source: Matrix,
    forms: tl.tuple,
    schedule: Schedule,
    PATCH: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Reads a tile once, and writes it in each of `forms`.

    The rows are read in an order that gives each thread `PATCH` neighbouring ones, so that data which
    is stored transposed moves in words and not byte by byte.
    """
    SPACING: tl.constexpr = schedule.tile_m // PATCH
    work, order = locate(schedule, tl.program_id(0)), tl.arange(0, schedule.tile_m)
    rows, cols = work.row + order, work.col + tl.arange(0, schedule.tile_n)
    if PATCH > 1:
        rows = work.row + order % SPACING * PATCH + order // SPACING
    overlap.wait_for_previous(DEPENDENT)
    overlap.let_next_start(DEPENDENT)
    x = tl.load(cells(source, work, rows, cols), mask=inside(schedule, work, rows, cols), other=0)
    if PATCH > 1:
        x = x.reshape(PATCH, SPACING, schedule.tile_n).permute(1, 0, 2).reshape(schedule.tile_m, schedule.tile_n)
    for i in tl.static_range(len([0 for _ in forms])):
        _quantize_tile(x, forms[i], schedule, work, POWER_OF_TWO)


@triton.jit
def join_scales(
    largest: Matrix,
    scale: Matrix,
    schedule: Schedule,
    rows: tl.tensor,
    cols: tl.tensor,
    FORMAT: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> None:
    """Each block makes one scale from `rows` by `cols` magnitudes: those of the tiles that the scale covers."""
    work = locate(schedule, tl.program_id(0))
    start = skip_batch(largest.data, largest.batch_strides, work)
    found = tl.zeros((256,), tl.int32)
    for first in range(0, rows * cols, 256):
        index = first + tl.arange(0, 256)
        at = start + (work.row + index // cols) * largest.row_stride + (work.col + index % cols) * largest.col_stride
        found = tl.maximum(found, tl.load(at, mask=index < rows * cols, other=0))
    here = tl.arange(0, 1)
    tl.store(cells(scale, work, work.row + here, work.col + here), scale_for(tl.max(found), FORMAT, POWER_OF_TWO))
