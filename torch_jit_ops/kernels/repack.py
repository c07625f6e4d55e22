"""Copies matrices into other strides, for operands that TMA or the tensor cores cannot read as they are."""

import triton
import triton.language as tl

from . import overlap
from .arguments import Matrix, Schedule
from .epilogue import store
from .schedule import cells, inside, locate


@triton.jit
def repack(source: Matrix, target: Matrix, schedule: Schedule, E8M0: tl.constexpr, DEPENDENT: tl.constexpr) -> None:
    """With `E8M0`, `source` holds the bytes of e8m0 scales. Without a source, `target` is zeroed."""
    work = locate(schedule, tl.program_id(0))
    rows, cols = work.row + tl.arange(0, schedule.tile_m), work.col + tl.arange(0, schedule.tile_n)
    overlap.wait_for_previous(DEPENDENT)
    overlap.let_next_start(DEPENDENT)
    if source is None:
        values = tl.zeros((schedule.tile_m, schedule.tile_n), tl.float32)
    else:
        values = tl.load(cells(source, work, rows, cols), mask=inside(schedule, work, rows, cols))
    if E8M0:  # Both ends, 2^-127 and NaN, need the first bit of the fraction.
        ends = (values == 0) | (values == 255)
        values = ((values.to(tl.int32) << 23) | (ends.to(tl.int32) << 22)).to(tl.float32, bitcast=True)
    store(values, target, schedule, work, rows, cols)
