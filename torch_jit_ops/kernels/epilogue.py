"""From accumulators to results, for both main loops. `rows` and `cols` are indices into the result."""

import triton
import triton.language as tl

from .activations import activate
from .arguments import Matrix, Part, Product, Schedule, Work
from .schedule import cells, inside, row_cells, scale_cells


@triton.jit
def preactivation(
    total: tl.tensor, product: Product, part: Part, schedule: Schedule, work: Work, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    if product.a.final_scale is not None:
        total *= tl.load(scale_cells(product.a.final_scale, work, rows, schedule.m))[:, None]
    if part.b.final_scale is not None:
        total *= tl.load(scale_cells(part.b.final_scale, work, cols, schedule.n))[None, :]
    if part.bias is not None:
        total += tl.load(row_cells(part.bias, work, cols), mask=cols < schedule.n).to(total.dtype)[None, :]
    return total


@triton.jit
def load_residual(product: Product, schedule: Schedule, work: Work, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """Apart from `finish`, so that a kernel can start the load early."""
    if product.residual is not None:
        return tl.load(cells(product.residual, work, rows, cols), mask=inside(schedule, rows, cols))
    else:
        return rows  # Ignored; a function must return a value.


@triton.jit
def finish(value: tl.tensor, up: tl.tensor, residual: tl.tensor, product: Product) -> tl.tensor:
    value = activate(value, product.activation, product.out.dtype)
    if product.gated:
        value *= up
    if product.residual is not None:
        value += residual.to(value.dtype)
    return value


@triton.jit
def store(value: tl.tensor, out: Matrix, schedule: Schedule, work: Work, rows: tl.tensor, cols: tl.tensor) -> None:
    value = value.to(out.data.dtype.element_ty)
    tl.store(cells(out, work, rows, cols), value, mask=inside(schedule, rows, cols))
