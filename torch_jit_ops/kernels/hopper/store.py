"""A role's finished chunks on their way from registers to global memory.

All blocks end their tiles at about the same time, and the tensor cores would idle while the results queue for L2.
So a role holds its last chunks back in registers, and stores them during the first steps of its next tile.
"""

from typing import Any, NamedTuple

import triton.language as tl

from ..arguments import Output, Product, Schedule, Work
from ..epilogue import store
from . import wgmma
from ._gluon import gl, gluon, hopper, tma, tma_store
from .ring import coordinates
from .shape import Shape

HELD_STEPS = gl.constexpr(4)  # Held chunks leave in this many steps.


class Outbox(NamedTuple):
    """`slot` is the next staging buffer. While `waiting`, `held` are chunks of `work`."""

    slot: Any
    held: Any
    work: Any
    waiting: Any


@gluon.constexpr_function
def place(shape: Shape, role: int, index: int) -> tuple[int, int]:
    """The row and the column of the tile at which one of a role's chunks starts."""
    across = shape.chunks * 64 // shape.share
    left, right = role * shape.share + index // across * 64, index % across * shape.chunk
    return (right, left) if shape.swap else (left, right)


@gluon.jit
def indices(like: tl.tensor, row: tl.tensor, col: tl.tensor) -> tl.tuple:
    rows = row + gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))
    return rows, col + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))


@gluon.jit
def make_staging(product: Product, SHAPE: gl.constexpr) -> tl.tensor:
    """Shared memory on a chunk's way out. The compiler drops it where chunks are stored from registers."""
    if product.out.tiled is not None:
        BLOCK: gl.constexpr = product.out.tiled.map.block_type.shape
        return gl.allocate_shared_memory(
            product.out.tiled.map.dtype, [SHAPE.staging] + BLOCK, product.out.tiled.map.layout
        )
    else:
        DTYPE: gl.constexpr = product.out.matrix.data.dtype.element_ty
        ROWS: gl.constexpr = SHAPE.chunk if SHAPE.swap else 64
        COLS: gl.constexpr = 64 if SHAPE.swap else SHAPE.chunk
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLS], DTYPE)
        return gl.allocate_shared_memory(DTYPE, [max(SHAPE.staging, 1), ROWS, COLS], LAYOUT)


@gluon.jit
def empty_outbox(schedule: Schedule, SHAPE: gl.constexpr) -> Outbox:
    zero, held, batch = gl.to_tensor(0), (), ()
    for _ in gl.static_range(gl.constexpr(SHAPE.held)):
        chunk = wgmma.zeros(SHAPE.chunk, gl.int32)
        held += (gl.permute(chunk, (1, 0)) if SHAPE.swap else chunk,)
    for _ in gl.static_range(len(schedule.batch) if schedule.row_tiles is None else 1):
        batch += (zero,)
    return Outbox(zero, held, Work(batch, zero, zero, zero, zero, zero, zero, zero, zero, zero), gl.to_tensor(False))


@gluon.jit
def _through_staging(
    value: tl.tensor,
    out: Output,
    staging: tl.tensor,
    slot: tl.tensor,
    schedule: Schedule,
    work: Work,
    row: tl.tensor,
    col: tl.tensor,
    BUFFERS: gl.constexpr,
) -> tl.tensor:
    if BUFFERS > 0:
        buffer = staging.index(slot)
        slot = (slot + 1) % BUFFERS
        if out.tiled is not None:
            tma.store_wait(BUFFERS - 1)
        (buffer.reshape(value.shape) if len(buffer.shape) > 2 else buffer).store(value)
        if out.tiled is not None:
            hopper.fence_async_shared()
            at = coordinates(out.tiled.batch_strides, work, row, col, False, out.tiled.windowed, value.shape[0])
            tma_store(out.tiled.map, at, buffer)
        else:  # TMA writes whole 16-byte pieces, so rows that are not made of them take masked stores.
            LANES: gl.constexpr = min(value.shape[1], 32)
            value = buffer.load(gl.BlockedLayout([1, 1], [32 // LANES, LANES], [4, 1], [1, 0]))
    if out.tiled is None:
        store(value, out.matrix, schedule, work, *indices(value, row, col))
    return slot


@gluon.jit
def _store(
    value: tl.tensor,
    product: Product,
    staging: tl.tensor,
    slot: tl.tensor,
    schedule: Schedule,
    work: Work,
    INDEX: gl.constexpr,
    ROLE: gl.constexpr,
    SHAPE: gl.constexpr,
) -> tl.tensor:
    """Make a role's store `INDEX`, and return the next slot. Each chunk has its saved parts, then its result."""
    EACH: gl.constexpr = SHAPE.stores // SHAPE.chunks
    PLACE: gl.constexpr = place(SHAPE, ROLE, INDEX // EACH)
    row, col = work.row + PLACE[0], work.col + PLACE[1]
    if INDEX % EACH == EACH - 1:
        return _through_staging(value, product.out, staging, slot, schedule, work, row, col, SHAPE.staging)
    else:
        return _through_staging(
            value, product.parts[INDEX % EACH].saved, staging, slot, schedule, work, row, col, SHAPE.staging
        )


@gluon.jit
def send(
    value: tl.tensor,
    product: Product,
    staging: tl.tensor,
    outbox: Outbox,
    schedule: Schedule,
    work: Work,
    INDEX: gl.constexpr,
    ROLE: gl.constexpr,
    SHAPE: gl.constexpr,
) -> Outbox:
    """Make a store now, or hold it."""
    value = value.to(staging.dtype)
    if INDEX < SHAPE.stores - SHAPE.held:
        slot = _store(value, product, staging, outbox.slot, schedule, work, INDEX, ROLE, SHAPE)
        return Outbox(slot, outbox.held, outbox.work, outbox.waiting)
    else:  # Across a loop, each 16-bit value would take a register. Here every other word holds two.
        pairs = gl.inline_asm_elementwise("mov.b32 $0, $2;", "=r,=r,r", (value,), gl.int32, False, 2)
        return Outbox(outbox.slot, outbox.held[1:] + (pairs,), work, gl.to_tensor(True))


@gluon.jit
def store_held(
    outbox: Outbox,
    product: Product,
    staging: tl.tensor,
    schedule: Schedule,
    step: tl.tensor,
    gap: tl.tensor,
    ROLE: gl.constexpr,
    SHAPE: gl.constexpr,
) -> Outbox:
    """Store the held chunks that are due in `step`. Their turns are `gap` steps apart."""
    slot = outbox.slot
    for i in gl.static_range(gl.constexpr(SHAPE.held)):
        if outbox.waiting & (step == i * HELD_STEPS // SHAPE.held * gap):
            value = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", (outbox.held[i],), staging.dtype, False, 2)
            slot = _store(
                value, product, staging, slot, schedule, outbox.work, SHAPE.stores - SHAPE.held + i, ROLE, SHAPE
            )
    return Outbox(slot, outbox.held, outbox.work, outbox.waiting)
