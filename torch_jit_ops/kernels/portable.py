"""The GEMM kernel in plain Triton, for every GPU. One block does one piece of work, in any strides."""

import triton
import triton.language as tl

from . import overlap
from .arguments import Operand, Product, Schedule, Work
from .epilogue import finish, load_bias, load_residuals, load_scale, preactivation, quantize_result, store, to_save
from .fp8 import quantize_rows
from .planes import is_lost, product_of_planes, settle
from .schedule import cells, locate, scale_cells, source_rows, work_count
from .split import merge


@triton.jit
def _load(
    operand: Operand, schedule: Schedule, work: Work, rows: tl.tensor, wanted: tl.tensor, step: tl.tensor
) -> tl.tensor:
    depth, start = tl.arange(0, schedule.tile_k), work.k_origin + step * schedule.tile_k
    counts = depth < work.k_end - start
    if schedule.k_bounds is not None:
        counts &= depth >= work.k_start - start
    at = cells(operand.matrix, work, rows, depth) + start * operand.matrix.col_stride
    return tl.load(at, mask=wanted[:, None] & counts[None, :], other=0.0)


@triton.jit
def _step_scale(operand: Operand, work: Work, rows: tl.tensor, extent: tl.tensor, step: tl.tensor) -> tl.tensor:
    if operand.step_scale is not None:
        at = scale_cells(operand.step_scale, work, rows, extent)
        return tl.load(at + step * operand.step_scale.matrix.col_stride)
    else:
        return tl.full(rows.shape, 1, tl.float32)


@triton.jit
def _accumulate(
    total: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    x_scale: tl.tensor,
    y_scale: tl.tensor,
    SWAP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    if x.dtype.is_fp8():  # Tensor cores add FP8 products imprecisely, so each step starts from zero.
        return total + tl.dot(x, y.T) * (x_scale[:, None] * y_scale[None, :])
    elif PRECISION == "planes":
        return total + product_of_planes(x, y, SWAP)
    else:
        return tl.dot(x, y.T, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def _totals(product: Product, schedule: Schedule, work: Work, SWAP: tl.constexpr, PRECISION: tl.constexpr) -> tl.tuple:
    """Each part's sum over the work's steps. With `SWAP`, b is the left operand, which suits few rows."""
    SUM: tl.constexpr = tl.float64 if product.a.matrix.data.dtype.element_ty == tl.float64 else tl.float32
    rows, cols = work.row + tl.arange(0, schedule.tile_m), work.col + tl.arange(0, schedule.tile_n)
    zeros = tl.zeros((schedule.tile_m, schedule.tile_n), SUM)
    totals = [zeros.T if SWAP else zeros for _ in product.parts]
    sources = source_rows(product.a, work, rows)
    last = max(work.last, work.first + 1)  # An empty K takes a step of zeros:
    tl.assume(work.first < last)  # with a path around the loop, ptxas serialises the products.
    for step in range(work.first, last):
        a = _load(product.a, schedule, work, sources, rows < work.row_end, step)
        if product.a.quantize:
            a, a_scale = quantize_rows(a)
        else:
            a_scale = _step_scale(product.a, work, rows, work.row_end, step)
        sums = ()
        for i in tl.static_range(len(totals)):
            b = _load(product.parts[i].b, schedule, work, cols, cols < schedule.n, step)
            b_scale = _step_scale(product.parts[i].b, work, cols, schedule.n, step)
            if SWAP:
                sums += (_accumulate(totals[i], b, a, b_scale, a_scale, SWAP, PRECISION),)
            else:
                sums += (_accumulate(totals[i], a, b, a_scale, b_scale, SWAP, PRECISION),)
        totals = sums
    totals = [total.T if SWAP else total for total in totals]
    if PRECISION == "planes":
        sums = ()
        for i in tl.static_range(len(totals)):
            any_lost = tl.max(is_lost(totals[i], schedule, work, rows, cols).to(tl.int32)) > 0
            sums += (settle(totals[i], any_lost, product.a, product.parts[i].b, schedule, work, rows, cols),)
        totals = sums
    return totals


@triton.jit
def _write(totals: tl.tuple, product: Product, schedule: Schedule, work: Work) -> None:
    rows, cols = work.row + tl.arange(0, schedule.tile_m), work.col + tl.arange(0, schedule.tile_n)
    a_scale, values = load_scale(product.a, work, rows, work.row_end), ()
    for i in tl.static_range(len(totals)):
        b_scale = load_scale(product.parts[i].b, work, cols, schedule.n)
        bias = load_bias(product.parts[i], schedule, work, cols)
        values += (preactivation(totals[i], a_scale, b_scale, bias, product.a, product.parts[i], schedule, work),)
    residuals = load_residuals(product, schedule, work, rows, cols)
    for i in tl.static_range(len(values) if product.saves else 0):
        store(to_save(values[i], residuals, product), product.parts[i].saved.matrix, schedule, work, rows, cols)
    result = finish(values[0], values[len(values) - 1], residuals, product)
    if product.out.scale is not None:
        FORMAT: tl.constexpr = product.out.matrix.data.dtype.element_ty
        result = quantize_result((result,), product.out, schedule, work, rows, cols, work.col, FORMAT)[0]
    store(result, product.out.matrix, schedule, work, rows, cols)


@triton.jit
def portable_gemm(
    product: Product,
    schedule: Schedule,
    SWAP: tl.constexpr,
    PRECISION: tl.constexpr,
    THREADS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    overlap.wait_for_previous(DEPENDENT)
    if schedule.row_tiles is not None:  # noqa: SIM102  The grid allows for the most tiles that the groups can have.
        if tl.program_id(0) >= work_count(schedule):
            return
    work = locate(schedule, tl.program_id(0))
    totals = _totals(product, schedule, work, SWAP, PRECISION)
    overlap.let_next_start(DEPENDENT)
    if schedule.split is None:
        _write(totals, product, schedule, work)
    else:
        rows = tl.arange(0, schedule.tile_m)[:, None]
        offsets = rows * schedule.tile_n + tl.arange(0, schedule.tile_n)[None, :]
        totals, complete = merge(totals, offsets, work.row + rows < work.row_end, schedule.split, work, 0, 1, THREADS)
        if complete:
            _write(totals, product, schedule, work)
