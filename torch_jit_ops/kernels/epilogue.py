"""From accumulators to results, for both main loops. `rows` and `cols` are indices into the result."""

import triton
import triton.language as tl

from .activations import activate
from .arguments import Matrix, Operand, Part, Product, Schedule, Work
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
def load_residual(product: Product, schedule: Schedule, work: Work, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    if product.residual is not None:
        return tl.load(cells(product.residual, work, rows, cols), mask=inside(schedule, rows, cols))
    else:
        return rows[:, None] + cols[None, :]


@triton.jit
def preactivation(
    total: tl.tensor, a_scale: tl.tensor, b_scale: tl.tensor, bias: tl.tensor, a: Operand, part: Part
) -> tl.tensor:
    if a.final_scale is not None:
        total *= a_scale[:, None]
    if part.b.final_scale is not None:
        total *= b_scale[None, :]
    if part.bias is not None:
        total += bias.to(total.dtype)[None, :]
    return total


@triton.jit
def finish(value: tl.tensor, up: tl.tensor, residual: tl.tensor, product: Product) -> tl.tensor:
    # A residual may cancel the activation, which would lay its error bare.
    value = activate(value, product.activation, product.out.dtype == tl.float32 or product.residual is not None)
    if product.gated:
        value *= up
    if product.residual is not None:
        value += residual.to(value.dtype)
    return value


@triton.jit
def store(value: tl.tensor, out: Matrix, schedule: Schedule, work: Work, rows: tl.tensor, cols: tl.tensor) -> None:
    value = value.to(out.data.dtype.element_ty)
    tl.store(cells(out, work, rows, cols), value, mask=inside(schedule, rows, cols))
