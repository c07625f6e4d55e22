"""Quantising to FP8: scale = amax / the format's largest value, and data = x / scale, correctly rounded."""

import triton
import triton.language as tl

from . import overlap
from .arguments import Form, Matrix, Schedule, Work
from .epilogue import store
from .schedule import cells, inside, locate, skip_batch

_INFINITY = tl.constexpr(0x7F800000)
_LEAST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """|x| as an integer of the same order in which NaN is largest, so that a maximum keeps it."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _divide(x: tl.tensor, divisor: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """One Newton step gives the product with the inverse the bits of a true division, without its branches."""
    estimate = x * inverse
    return tl.fma(tl.fma(estimate, divisor, x * -1), inverse * -1, estimate)


@triton.jit
def scale_for(largest: tl.tensor, FORMAT: tl.constexpr, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    """The scale of a block whose greatest `magnitude` is `largest`."""
    LIMIT: tl.constexpr = 448.0 if FORMAT == tl.float8e4nv else 57344.0
    amax = largest.to(tl.float32, bitcast=True)
    scale = tl.maximum(_divide(amax, LIMIT, 1 / LIMIT), _LEAST_NORMAL)
    if POWER_OF_TWO:
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & _INFINITY).to(tl.float32, bitcast=True)
    return tl.where(largest < _INFINITY, scale, amax)


@triton.jit
def scaled_down(x: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return _divide(x.to(tl.float32), scale, 1 / scale).to(FORMAT)


@triton.jit
def quantize_rows(x: tl.tensor) -> tl.tuple:
    """e4m3 data and a scale for each row of a tile that is 128 wide."""
    scale = scale_for(tl.max(magnitude(x), axis=1), tl.float8e4nv, False)
    return scaled_down(x, scale[:, None], tl.float8e4nv), scale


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
    at, present = cells(form.scale, work, rows, cols), inside(schedule, rows, cols)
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
    source: Matrix, forms: tl.tuple, schedule: Schedule, POWER_OF_TWO: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    """Reads a tile once, and writes it in each of `forms`."""
    work = locate(schedule, tl.program_id(0))
    rows, cols = work.row + tl.arange(0, schedule.tile_m), work.col + tl.arange(0, schedule.tile_n)
    overlap.wait_for_previous(DEPENDENT)
    overlap.let_next_start(DEPENDENT)
    x = tl.load(cells(source, work, rows, cols), mask=inside(schedule, rows, cols), other=0)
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
