"""From accumulators to results, for both main loops. `rows` and `cols` are indices into the result."""

import triton
import triton.language as tl

from .activations import activate, gated, swiglu_gradients
from .arguments import Matrix, Operand, Output, Part, Product, Schedule, Work
from .fp8 import magnitude, scale_for, scaled_down
from .schedule import cells, inside, scale_cells, skip_batch


@triton.jit
def load_scale(operand: Operand, work: Work, indices: tl.tensor, extent: tl.tensor) -> tl.tensor:
    """Loads are apart from the arithmetic, so that a kernel can start them early and in its own layout.

    Each returns a stand-in for a term that the product lacks.
    """
    if operand.final_scale is not None:
        return tl.load(scale_cells(operand.final_scale, work, indices, extent))
    else:
        return indices


@triton.jit
def load_bias(part: Part, schedule: Schedule, work: Work, cols: tl.tensor) -> tl.tensor:
    if part.bias is not None:
        at = skip_batch(part.bias.data, part.bias.batch_strides, work) + cols * part.bias.col_stride
        return tl.load(at, mask=cols < schedule.n)
    else:
        return cols


@triton.jit
def load_residuals(product: Product, schedule: Schedule, work: Work, rows: tl.tensor, cols: tl.tensor) -> tl.tuple:
    """The residual, and `up` if the product has it."""
    if product.residual is not None:
        found = (tl.load(cells(product.residual, work, rows, cols), mask=inside(schedule, work, rows, cols)),)
        if product.up is not None:
            found += (tl.load(cells(product.up, work, rows, cols), mask=inside(schedule, work, rows, cols)),)
        return found
    else:
        return (rows[:, None] + cols[None, :],)


@triton.jit
def preactivation(
    total: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    bias: tl.tensor,
    a: Operand,
    part: Part,
    schedule: Schedule,
    work: Work,
) -> tl.tensor:
    if a.final_scale is not None:
        total *= a_scale[:, None]
    if part.b.final_scale is not None:
        total *= b_scale[None, :]
    if schedule.k_bounds is not None and not schedule.starts_anywhere:  # An empty group's step read others' values.
        total = tl.where(work.k_start < work.k_end, total, 0)
    if part.bias is not None:
        total += bias.to(total.dtype)[None, :]
    return total


@triton.jit
def to_save(value: tl.tensor, residuals: tl.tuple, product: Product) -> tl.tensor:
    if product.up is not None:
        value = swiglu_gradients(value, *residuals)[1]
    return value


@triton.jit
def finish(value: tl.tensor, up: tl.tensor, residuals: tl.tuple, product: Product) -> tl.tensor:
    # A residual may cancel the activation, which would lay its error bare.
    FINE: tl.constexpr = product.out.dtype == tl.float32 or product.residual is not None
    if product.gate is None:
        value = activate(value, product.activation, FINE)
    else:
        value = gated(value, up, product.activation, FINE, product.gate)
    if product.up is not None:
        value = swiglu_gradients(value, *residuals)[0]
    elif product.residual is not None:
        value += residuals[0].to(value.dtype)
    return value


@triton.jit
def quantize_result(
    results: tl.tuple,
    out: Output,
    schedule: Schedule,
    work: Work,
    rows: tl.tensor,
    cols: tl.tensor,
    col: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tuple:
    """Store the scales of the 128 columns from `col` on, and return their data. `cols` are the first result's."""
    results = [result.to(out.dtype) for result in results]
    sizes = tl.where((cols < schedule.n)[None, :], magnitude(results[0]), 0)
    for i in tl.static_range(1, len(results)):
        sizes = tl.maximum(sizes, tl.where((cols + i * cols.numel < schedule.n)[None, :], magnitude(results[i]), 0))
    scale = scale_for(tl.max(sizes, axis=1), FORMAT, False)
    at = skip_batch(out.scale.data, out.scale.batch_strides, work) + col // 128 * out.scale.col_stride
    tl.store(at + rows * out.scale.row_stride, scale, mask=(rows < work.row_end) & (col < schedule.n))
    return [scaled_down(result, scale[:, None], FORMAT) for result in results]


@triton.jit
def store(value: tl.tensor, out: Matrix, schedule: Schedule, work: Work, rows: tl.tensor, cols: tl.tensor) -> None:
    value = value.to(out.data.dtype.element_ty)
    tl.store(cells(out, work, rows, cols), value, mask=inside(schedule, work, rows, cols))
