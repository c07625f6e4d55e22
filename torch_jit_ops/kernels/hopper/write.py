"""A role's epilogue: chunk by chunk from registers to global memory."""

import triton.language as tl

from ..arguments import Output, Product, Schedule, Work
from ..epilogue import finish, load_bias, load_residual, load_scale, preactivation, quantize_result, store
from ..planes import is_lost, settle
from ..schedule import cells
from ..split import merge
from ._gluon import gl, gluon, hopper, tma, tma_store
from .ring import coordinates
from .shape import Shape


@gluon.constexpr_function
def _place(shape: Shape, role: int, index: int) -> tuple[int, int]:
    """The row and the column of the tile at which one of a role's chunks starts."""
    across = shape.chunks * 64 // shape.share
    left, right = role * shape.share + index // across * 64, index % across * shape.chunk
    return (right, left) if shape.swap else (left, right)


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
        (buffer.reshape(value.shape) if len(buffer.shape) > 2 else buffer).store(value)
        if out.tiled is not None:
            hopper.fence_async_shared()
            at = coordinates(out.tiled.batch_strides, work, row, col, False, out.tiled.windowed, value.shape[0])
            tma_store(out.tiled.map, at, buffer)
        else:  # TMA writes whole 16-byte pieces, so rows that are not made of them take masked stores.
            LANES: gl.constexpr = min(value.shape[1], 32)
            value = buffer.load(gl.BlockedLayout([1, 1], [32 // LANES, LANES], [4, 1], [1, 0]))
    if out.tiled is None:
        store(value, out.matrix, schedule, work, *_indices(value, row, col))
    return slot


@gluon.jit
def load_terms(product: Product, schedule: Schedule, work: Work, ROLE: gl.constexpr, SHAPE: gl.constexpr) -> tl.tuple:
    """For each chunk, a's final scales, b's and the bias. A thread holds one value of each until the epilogue."""
    COMPACT: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    terms = ()
    for side in gl.static_range(len(SHAPE.b)):
        for j in gl.static_range(gl.constexpr(SHAPE.chunks)):
            rows = work.row + _place(SHAPE, ROLE, j)[0] + gl.arange(0, SHAPE.chunk if SHAPE.swap else 64, COMPACT)
            cols = work.col + _place(SHAPE, ROLE, j)[1] + gl.arange(0, 64 if SHAPE.swap else SHAPE.chunk, COMPACT)
            a_scale = load_scale(product.a, work, rows, work.row_end)
            b_scale = load_scale(product.parts[side].b, work, cols, schedule.n)
            terms += ((a_scale, b_scale, load_bias(product.parts[side], schedule, work, cols)),)
    return terms


@gluon.jit
def prefetch_residual(
    product: Product, schedule: Schedule, work: Work, ROLE: gl.constexpr, SHAPE: gl.constexpr
) -> None:
    """Bring a role's rows of the residual to L2 while the main loop runs."""
    if product.residual is not None:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
        rows = (
            work.row
            + _place(SHAPE, ROLE, 0)[0]
            + gl.arange(0, min(schedule.tile_m, gl.constexpr(SHAPE.share)), gl.SliceLayout(1, LAYOUT))
        )
        lines = work.col + gl.arange(0, 8, gl.SliceLayout(0, LAYOUT)) * schedule.tile_n // 8
        at = cells(product.residual, work, gl.minimum(rows, work.row_end - 1), gl.minimum(lines, schedule.n - 1))
        gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at.to(gl.int64)], gl.int32, False, 1)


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
    ROLE: gl.constexpr,
    SHAPE: gl.constexpr,
) -> tl.tensor:
    COLS: gl.constexpr = chunks[0].shape[1]
    LAYOUT: gl.constexpr = chunks[0].type.layout
    SIDES: gl.constexpr = len(SHAPE.b)
    # A store's fence waits for earlier loads, so residuals are read in batches: as many as 64 registers hold.
    BITS: gl.constexpr = 16 if product.residual is None else product.residual.data.dtype.element_ty.primitive_bitwidth
    BATCH: gl.constexpr = max(64 * 32 * 128 // (chunks[0].numel * BITS), 1)
    TOGETHER: gl.constexpr = 1 if product.out.scale is None else 128 // COLS  # Chunks that share a scale.
    places: tl.tuple = ()
    residuals, results = (), ()
    for j in gl.static_range(gl.constexpr(SHAPE.chunks)):
        places += ((work.row + _place(SHAPE, ROLE, j)[0], work.col + _place(SHAPE, ROLE, j)[1]),)
    for j in gl.static_range(gl.constexpr(SHAPE.chunks)):
        for ahead in gl.static_range(j, min(j + BATCH, SHAPE.chunks) if j % BATCH == 0 else j):
            residuals += (_load_residual(product, schedule, work, *places[ahead], chunks[0]),)
        values = ()
        for side in gl.static_range(SIDES):
            a_scale, b_scale, bias = terms[side * SHAPE.chunks + j]
            a_scale = gl.convert_layout(a_scale, gl.SliceLayout(1, LAYOUT))
            b_scale, bias = [gl.convert_layout(term, gl.SliceLayout(0, LAYOUT)) for term in (b_scale, bias)]
            total = chunks[side * SHAPE.chunks + j]
            values += (preactivation(total, a_scale, b_scale, bias, product.a, product.parts[side], schedule, work),)
            if product.saves:
                slot = _store(
                    values[side], product.parts[side].saved, staging, slot, schedule, work, *places[j], SHAPE.staging
                )
        results += (finish(values[0], values[SIDES - 1], _narrow(residuals[j], LAYOUT), product),)
        if len(results) == TOGETHER:
            row, start = places[j + 1 - TOGETHER]
            if product.out.scale is not None:
                rows, cols = _indices(chunks[0], row, start)
                results = quantize_result(results, product.out, schedule, work, rows, cols, start, staging.dtype)
            for i in gl.static_range(TOGETHER):
                slot = _store(
                    results[i], product.out, staging, slot, schedule, work, row, start + i * COLS, SHAPE.staging
                )
            results = ()
    return slot


@gluon.jit
def _settle(
    chunks: tl.tuple, product: Product, schedule: Schedule, work: Work, ROLE: gl.constexpr, SHAPE: gl.constexpr
) -> tl.tuple:
    row, sizes, settled = work.row + _place(SHAPE, ROLE, 0)[0], gl.abs(chunks[0]), ()
    for j in gl.static_range(1, len(chunks)):
        sizes += gl.abs(chunks[j])
    lost = is_lost(sizes, schedule, work, *_indices(sizes, row, work.col))
    any_lost = gl.max(gl.max(lost.to(gl.int32), 1), 0) > 0
    for j in gl.static_range(len(chunks)):
        rows, cols = _indices(sizes, row, work.col + j % SHAPE.chunks * SHAPE.chunk)
        settled += (
            settle(chunks[j], any_lost, product.a, product.parts[j // SHAPE.chunks].b, schedule, work, rows, cols),
        )
    return settled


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
    SHAPE: gl.constexpr,
) -> tl.tensor:
    """Finish a role's share of a tile, and return its next staging slot."""
    if SHAPE.swap:
        chunks = [gl.permute(chunk, (1, 0)) for chunk in chunks]
    if SHAPE.in_planes:
        chunks = _settle(chunks, product, schedule, work, ROLE, SHAPE)
    if schedule.split is None:
        slot = _write(chunks, terms, product, staging, slot, schedule, work, ROLE, SHAPE)
    else:
        rows, cols = _indices(chunks[0], 0, 0)
        wanted = work.row + _place(SHAPE, ROLE, 0)[0] + rows < work.row_end
        offsets = rows[:, None] * chunks[0].shape[1] + cols[None, :]
        chunks, complete = merge(chunks, offsets, wanted[:, None], schedule.split, work, ROLE, SHAPE.roles, 128)
        if complete:
            slot = _write(chunks, terms, product, staging, slot, schedule, work, ROLE, SHAPE)
    return slot
