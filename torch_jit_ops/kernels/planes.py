"""fp32 products on bf16 tensor cores.

Each operand is scaled by `LIFT` and split into three bf16 planes, whose sum is exact: the lift makes even the last
bit of a subnormal a normal bf16. Of the nine products of planes, the three that fall below fp32's last bit are left
out. An infinity, a NaN or an overflow from the lift makes a sum non-finite, and `settle` then works it out again.
"""

import triton
import triton.language as tl

from . import overlap
from .arguments import Matrix, Operand, Schedule, Work
from .epilogue import store
from .schedule import cells, inside, locate, skip_batch

LIFT = tl.constexpr(2.0**24)
# The plane of a and of b in each pass over K, as octal digits from the right. The smallest terms come first.
PASSES, A_PLANES, B_PLANES = tl.constexpr(6), tl.constexpr(0o001102), tl.constexpr(0o010120)


@triton.jit
def _planes_of(x: tl.tensor) -> tl.tuple:
    rest, terms = x * LIFT, ()
    for i in tl.static_range(3):
        terms += (rest.to(tl.bfloat16),)
        rest -= terms[i].to(tl.float32)
    return terms


@triton.jit
def split_into_planes(source: Matrix, extent: Schedule, planes: tl.tuple, schedule: Schedule) -> None:
    """The planes are padded with zeros beyond the source's `extent`."""
    work = locate(schedule, tl.program_id(0))
    rows, cols = work.row + tl.arange(0, schedule.tile_m), work.col + tl.arange(0, schedule.tile_n)
    overlap.wait_for_previous(True)
    overlap.let_next_start(True)
    present = (rows < extent.m)[:, None] & (cols < extent.n)[None, :]
    terms = _planes_of(tl.load(cells(source, work, rows, cols), mask=present, other=0))
    for i in tl.static_range(3):
        store(terms[i], planes[i], schedule, work, rows, cols)


@triton.jit
def product_of_planes(x: tl.tensor, y: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """The lifted x @ y.T, for a kernel that splits its tiles itself. With `SWAP`, x is from b and y from a."""
    LEFT: tl.constexpr = B_PLANES if SWAP else A_PLANES
    RIGHT: tl.constexpr = A_PLANES if SWAP else B_PLANES
    left, right, total = _planes_of(x), _planes_of(y), tl.zeros((x.shape[0], y.shape[0]), tl.float32)
    for turn in tl.static_range(PASSES):
        total = tl.dot(left[LEFT >> 3 * turn & 7], right[RIGHT >> 3 * turn & 7].T, total)
    return total


@triton.jit
def is_lost(total: tl.tensor, schedule: Schedule, work: Work, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return ~(tl.abs(total) < 2.0**127) & inside(schedule, work, rows, cols)


@triton.jit
def _rows(matrix: Matrix, work: Work, rows: tl.tensor, end: tl.tensor) -> tl.tensor:
    return skip_batch(matrix.data, matrix.batch_strides, work) + tl.minimum(rows, end - 1) * matrix.row_stride


@triton.jit
def settle(
    total: tl.tensor,
    any_lost: tl.tensor,
    a: Operand,
    b: Operand,
    schedule: Schedule,
    work: Work,
    rows: tl.tensor,
    cols: tl.tensor,
) -> tl.tensor:
    """Undo the lift, and replace each lost sum by one in fp64, from the operands."""
    result = total * (1 / LIFT / LIFT)
    if any_lost:
        left, right = _rows(a.matrix, work, rows, work.row_end), _rows(b.matrix, work, cols, schedule.n)
        exact = tl.where(False, total, 0).to(tl.float64)  # Zeros in the same layout.
        start = max(work.k_origin + work.first * schedule.tile_k, work.k_start)
        one = min(schedule.band, 1)  # With a step that it knows, ptxas may unroll the loop, and spill.
        for k in range(start, min(work.k_origin + work.last * schedule.tile_k, work.k_end), one):
            x, y = tl.load(left + k * a.matrix.col_stride), tl.load(right + k * b.matrix.col_stride)
            exact += x.to(tl.float64)[:, None] * y.to(tl.float64)[None, :]
        result = tl.where(is_lost(total, schedule, work, rows, cols), exact.to(tl.float32), result)
    return result
