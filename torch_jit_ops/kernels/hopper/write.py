"""A role's epilogue: chunk by chunk from registers to global memory."""

import triton.language as tl

from ..arguments import Output, Product, Schedule, Work
from ..epilogue import finish, load_residual, preactivation, store
from ..split import merge
from ._gluon import gl, gluon, hopper, tma, tma_store
from .ring import as_matrix, buffers_for, coordinates


@gluon.jit
def make_staging(product: Product, ROWS: gl.constexpr, SHAPE: gl.constexpr) -> tl.tensor:
    """Shared memory on a chunk's way out. The compiler drops it where chunks are stored from registers."""
    if product.out.tiled is not None:
        return buffers_for(product.out.tiled, SHAPE.staging)
    else:
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, SHAPE.chunk], product.out.dtype)
        return gl.allocate_shared_memory(product.out.dtype, [max(SHAPE.staging, 1), ROWS, SHAPE.chunk], LAYOUT)


@gluon.jit
def _indices(like: tl.tensor, row: tl.tensor, col: tl.tensor) -> tl.tuple:
    rows = row + gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))
    return rows, col + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))


@gluon.jit
def _store(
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
    """Store a chunk through the staging buffer `slot`, and return the next slot."""
    value = value.to(staging.dtype)
    if BUFFERS > 0:
        buffer = staging.index(slot)
        slot = (slot + 1) % BUFFERS
        if out.tiled is not None:
            tma.store_wait(BUFFERS - 1)
        as_matrix(buffer).store(value)
        if out.tiled is not None:
            hopper.fence_async_shared()
            tma_store(out.tiled.map, coordinates(out.tiled, work, row, col), buffer)
        else:  # TMA writes whole 16-byte pieces, so rows that are not made of them take masked stores.
            LANES: gl.constexpr = min(value.shape[1], 32)
            value = buffer.load(gl.BlockedLayout([1, 1], [32 // LANES, LANES], [4, 1], [1, 0]))
    if out.tiled is None:
        store(value, out.matrix, schedule, work, *_indices(value, row, col))
    return slot


@gluon.jit
def _write(
    chunks: tl.tuple,
    product: Product,
    staging: tl.tensor,
    slot: tl.tensor,
    schedule: Schedule,
    work: Work,
    row: tl.tensor,
    BUFFERS: gl.constexpr,
) -> tl.tensor:
    CHUNK: gl.constexpr = chunks[0].shape[1]
    SIDES: gl.constexpr = 2 if product.gated else 1
    COUNT: gl.constexpr = len(chunks) // SIDES
    # A store's fence waits for earlier loads, so residuals are read in batches: as many as 64 registers hold.
    BITS: gl.constexpr = 16 if product.residual is None else product.residual.data.dtype.element_ty.primitive_bitwidth
    BATCH: gl.constexpr = max(64 * 32 * 128 // (chunks[0].numel * BITS), 1)
    residuals = ()
    for j in gl.static_range(COUNT):
        col, values = work.col + j * CHUNK, ()
        rows, cols = _indices(chunks[0], row, col)
        for ahead in gl.static_range(min(BATCH, COUNT - j) if j % BATCH == 0 else 0):
            residuals += (load_residual(product, schedule, work, rows, cols + ahead * CHUNK),)
        for side in gl.static_range(SIDES):
            values += (preactivation(chunks[side * COUNT + j], product, product.parts[side], schedule, work, rows, cols),)
            if product.saves:
                slot = _store(values[side], product.parts[side].saved, staging, slot, schedule, work, row, col, BUFFERS)
        result = finish(values[0], values[SIDES - 1], residuals[j], product)
        slot = _store(result, product.out, staging, slot, schedule, work, row, col, BUFFERS)
    return slot


@gluon.jit
def write(
    chunks: tl.tuple,
    product: Product,
    staging: tl.tensor,
    slot: tl.tensor,
    schedule: Schedule,
    work: Work,
    ROLE: gl.constexpr,
    BUFFERS: gl.constexpr,
) -> tl.tensor:
    """Finish a role's share of a tile, and return its next staging slot."""
    ROWS: gl.constexpr = chunks[0].shape[0]
    row = work.row + ROLE * ROWS
    if schedule.split is None:
        slot = _write(chunks, product, staging, slot, schedule, work, row, BUFFERS)
    else:
        rows, cols = _indices(chunks[0], 0, 0)
        offsets, wanted = rows[:, None] * chunks[0].shape[1] + cols[None, :], (row + rows < schedule.m)[:, None]
        chunks, complete = merge(chunks, offsets, wanted, schedule.split, work, ROLE, schedule.tile_m // ROWS, 128)
        if complete:
            slot = _write(chunks, product, staging, slot, schedule, work, row, BUFFERS)
    return slot
