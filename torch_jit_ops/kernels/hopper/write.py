"""A role's epilogue: chunk by chunk from registers to global memory."""

import triton.language as tl

from ..arguments import Output, Product, Schedule, Work
from ..epilogue import finish, load_bias, load_residual, load_scale, preactivation, quantize_result, store
from ..split import merge
from ._gluon import gl, gluon, hopper, tma, tma_store
from .ring import as_matrix, buffers_for, coordinates


@gluon.jit
def make_staging(product: Product, ROWS: gl.constexpr, SHAPE: gl.constexpr) -> tl.tensor:
    """Shared memory on a chunk's way out. The compiler drops it where chunks are stored from registers."""
    if product.out.tiled is not None:
        return buffers_for(product.out.tiled, SHAPE.staging)
    else:
        DTYPE: gl.constexpr = product.out.matrix.data.dtype.element_ty
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, SHAPE.chunk], DTYPE)
        return gl.allocate_shared_memory(DTYPE, [max(SHAPE.staging, 1), ROWS, SHAPE.chunk], LAYOUT)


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
def load_terms(
    product: Product, schedule: Schedule, work: Work, row: tl.tensor, ROWS: gl.constexpr, CHUNK: gl.constexpr
) -> tl.tuple:
    """a's final scales, and b's and the bias for each chunk. A thread holds one value of each until the epilogue."""
    COMPACT: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    a_scale, by_chunk = load_scale(product.a, work, row + gl.arange(0, ROWS, COMPACT), work.row_end), ()
    for side in gl.static_range(2 if product.gate is not None else 1):
        for j in gl.static_range(schedule.tile_n // CHUNK):
            cols = work.col + j * CHUNK + gl.arange(0, CHUNK, COMPACT)
            b_scale = load_scale(product.parts[side].b, work, cols, schedule.n)
            by_chunk += ((b_scale, load_bias(product.parts[side], schedule, work, cols)),)
    return a_scale, by_chunk


@gluon.constexpr_function
def _wide_layout(width: int, second_lane: int) -> gl.DistributedLinearLayout:
    """A chunk's layout with other columns to a thread: 8 neighbours if `second_lane` is 16, and 4 if it is 4."""
    registers = [[0, col] for col in (1, 2, 4, 16, 32, 64) if col < width and col != second_lane]
    lanes = [[0, 8], [0, second_lane], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([*registers, [8, 0]], lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def _load_residual(
    product: Product, schedule: Schedule, work: Work, row: tl.tensor, col: tl.tensor, like: tl.tensor
) -> tl.tensor:
    """In the accumulator's own layout, each load would touch eight cache lines for 128 bytes."""
    if like.shape[0] == 64 and like.shape[1] >= 32:
        like = gl.zeros(like.shape, gl.int1, _wide_layout(like.shape[1], 16))
    return load_residual(product, schedule, work, *_indices(like, row, col))


@gluon.jit
def _narrow(residual: tl.tensor, LAYOUT: gl.constexpr) -> tl.tensor:
    """Two rounds of shuffles; in one step the compiler would go through shared memory."""
    if residual.shape[0] == 64 and residual.shape[1] >= 32:
        residual = gl.convert_layout(residual, _wide_layout(residual.shape[1], 4))
    return gl.convert_layout(residual, LAYOUT)


@gluon.jit
def _write(
    chunks: tl.tuple,
    terms: tl.tuple,
    product: Product,
    staging: tl.tensor,
    slot: tl.tensor,
    schedule: Schedule,
    work: Work,
    row: tl.tensor,
    BUFFERS: gl.constexpr,
) -> tl.tensor:
    CHUNK: gl.constexpr = chunks[0].shape[1]
    LAYOUT: gl.constexpr = chunks[0].type.layout
    SIDES: gl.constexpr = 2 if product.gate is not None else 1
    COUNT: gl.constexpr = len(chunks) // SIDES
    # A store's fence waits for earlier loads, so residuals are read in batches: as many as 64 registers hold.
    BITS: gl.constexpr = 16 if product.residual is None else product.residual.data.dtype.element_ty.primitive_bitwidth
    BATCH: gl.constexpr = max(64 * 32 * 128 // (chunks[0].numel * BITS), 1)
    TOGETHER: gl.constexpr = 1 if product.out.scale is None else 128 // CHUNK  # Chunks that share a scale.
    a_scale, residuals, results = gl.convert_layout(terms[0], gl.SliceLayout(1, LAYOUT)), (), ()
    for j in gl.static_range(COUNT):
        col, values = work.col + j * CHUNK, ()
        for ahead in gl.static_range(min(BATCH, COUNT - j) if j % BATCH == 0 else 0):
            residuals += (_load_residual(product, schedule, work, row, col + ahead * CHUNK, chunks[0]),)
        for side in gl.static_range(SIDES):
            b_scale, bias = [gl.convert_layout(term, gl.SliceLayout(0, LAYOUT)) for term in terms[1][side * COUNT + j]]
            values += (
                preactivation(
                    chunks[side * COUNT + j], a_scale, b_scale, bias, product.a, product.parts[side], schedule, work
                ),
            )
            if product.saves:
                slot = _store(values[side], product.parts[side].saved, staging, slot, schedule, work, row, col, BUFFERS)
        results += (finish(values[0], values[SIDES - 1], _narrow(residuals[j], LAYOUT), product),)
        if len(results) == TOGETHER:
            start = col - (TOGETHER - 1) * CHUNK
            if product.out.scale is not None:
                rows, cols = _indices(chunks[0], row, start)
                results = quantize_result(results, product.out, schedule, work, rows, cols, start, staging.dtype)
            for i in gl.static_range(TOGETHER):
                slot = _store(results[i], product.out, staging, slot, schedule, work, row, start + i * CHUNK, BUFFERS)
            results = ()
    return slot


@gluon.jit
def write(
    chunks: tl.tuple,
    terms: tl.tuple,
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
        slot = _write(chunks, terms, product, staging, slot, schedule, work, row, BUFFERS)
    else:
        rows, cols = _indices(chunks[0], 0, 0)
        offsets, wanted = rows[:, None] * chunks[0].shape[1] + cols[None, :], (row + rows < work.row_end)[:, None]
        chunks, complete = merge(chunks, offsets, wanted, schedule.split, work, ROLE, schedule.tile_m // ROWS, 128)
        if complete:
            slot = _write(chunks, terms, product, staging, slot, schedule, work, row, BUFFERS)
    return slot
