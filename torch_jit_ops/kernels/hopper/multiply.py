"""The main loops. Each returns a role's sums as chunks: [rows, CHUNK] tensors, part after part."""

import triton.language as tl

from ..arguments import Operand, Part, Product, Schedule, Work
from ._gluon import barrier, gl, gluon, hopper, mbarrier
from .ring import Lane, Ring, advance, as_matrix


@gluon.jit
def _zeros(ROWS: gl.constexpr, WIDTH: gl.constexpr, SWAP: gl.constexpr, DEPTH: gl.constexpr) -> tl.tensor:
    """An accumulator. With `SWAP` it is transposed: b supplies the 64 rows that an instruction needs."""
    HEIGHT: gl.constexpr = WIDTH if SWAP else ROWS
    LENGTH: gl.constexpr = ROWS if SWAP else WIDTH
    return gl.zeros((HEIGHT, LENGTH), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, LENGTH, DEPTH]))


@gluon.jit
def _halve(block: tl.tensor, CHUNK: gl.constexpr) -> tl.tuple:
    ROWS: gl.constexpr = block.shape[0]
    WIDTH: gl.constexpr = block.shape[1]
    if WIDTH == CHUNK:
        return (gl.convert_layout(block, _chunk_layout(CHUNK), assert_trivial=True),)
    else:
        left, right = gl.split(gl.permute(gl.reshape(block, (ROWS, 2, WIDTH // 2)), (0, 2, 1)))
        return _halve(left, CHUNK) + _halve(right, CHUNK)


@gluon.constexpr_function
def _chunk_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def _chunks(block: tl.tensor, SWAP: gl.constexpr, CHUNK: gl.constexpr) -> tl.tuple:
    """Only renames registers."""
    if SWAP:
        return (gl.permute(block, (1, 0)),)
    else:
        return _halve(block, CHUNK)


@gluon.jit
def _tile(operand: Operand, lane: Lane, stage: tl.tensor) -> tl.tensor:
    """A stage's tile as [rows, K]."""
    tile = as_matrix(lane.tiles.index(stage))
    return tile.permute((1, 0)) if operand.tiled is not None and operand.tiled.transposed else tile


@gluon.jit
def _start_product(
    total: tl.tensor,
    product: Product,
    ring: Ring,
    stage: tl.tensor,
    PART: gl.constexpr,
    TOP: gl.constexpr,
    ROWS: gl.constexpr,
    SWAP: gl.constexpr,
    ADD: gl.constexpr,
) -> tl.tensor:
    a, b = _tile(product.a, ring.a, stage), _tile(product.parts[PART].b, ring.parts[PART], stage)
    if SWAP:
        return hopper.warpgroup_mma(b, a.permute((1, 0)), total, use_acc=ADD, is_async=True)
    else:
        return hopper.warpgroup_mma(a.slice(TOP, ROWS), b.permute((1, 0)), total, use_acc=ADD, is_async=True)


@gluon.jit
def _zero_outside(tile: tl.tensor, start: tl.tensor, end: tl.tensor, TRANSPOSED: gl.constexpr) -> None:
    """Zero a [rows, K] tile's columns outside `start` to `end`, 32 registers at a time."""
    RUN: gl.constexpr = 128 // tile.dtype.primitive_bitwidth
    ALONG_ROWS: gl.constexpr = gl.BlockedLayout([RUN, 1], [8, 4], [1, 4], [0, 1])
    LAYOUT: gl.constexpr = ALONG_ROWS if TRANSPOSED else gl.BlockedLayout([1, RUN], [4, 8], [4, 1], [1, 0])
    ROWS: gl.constexpr = min(tile.shape[0], 64)
    depth = gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    for i in gl.static_range(tile.shape[0] // ROWS):
        values = tile.slice(i * ROWS, ROWS).load(LAYOUT)
        tile.slice(i * ROWS, ROWS).store(gl.where((depth >= start) & (depth < end), values, gl.zeros_like(values)))


@gluon.jit
def _await_stage(
    product: Product,
    schedule: Schedule,
    ring: Ring,
    work: Work,
    step: tl.tensor,
    stage: tl.tensor,
    phase: tl.tensor,
    TOP: gl.constexpr,
    ROWS: gl.constexpr,
) -> None:
    """Wait for a stage. In a group's boundary steps along K, zero both operands outside it, as either may hold NaN.

    TMA has done that already for windowed operands.
    Two roles both go over b, which spares them a barrier: the later one writes the values that are there.
    """
    mbarrier.wait(ring.full.index(stage), phase)
    if product.a.sources is not None:
        hopper.fence_async_shared()  # From `cp.async` to the tensor cores.
    if schedule.k_bounds is not None and not product.a.tiled.windowed:
        depth = work.k_origin + step * schedule.tile_k
        start, end = work.k_start - depth, work.k_end - depth
        if (start < end) & ((start > 0) | (end < schedule.tile_k)):
            _zero_outside(_tile(product.a, ring.a, stage).slice(TOP, ROWS), start, end, product.a.tiled.transposed)
            for i in gl.static_range(len(ring.parts)):
                b = _tile(product.parts[i].b, ring.parts[i], stage)
                _zero_outside(b, start, end, product.parts[i].b.tiled.transposed)
            hopper.fence_async_shared()
            barrier()


@gluon.jit
def _await(pending: tl.tuple, IN_FLIGHT: gl.constexpr) -> tl.tuple:
    totals = hopper.warpgroup_mma_wait(IN_FLIGHT, deps=pending)
    return (totals,) if len(pending) == 1 else totals


@gluon.jit
def multiply(
    product: Product,
    schedule: Schedule,
    ring: Ring,
    work: Work,
    stage: tl.tensor,
    phase: tl.tensor,
    ROLE: gl.constexpr,
    ROWS: gl.constexpr,
    SWAP: gl.constexpr,
    CHUNK: gl.constexpr,
) -> tl.tuple:
    """16-bit operands: the tensor cores keep the sums."""
    PARTS: gl.constexpr = len(ring.parts)
    pending = [hopper.warpgroup_mma_init(_zeros(ROWS, part.width, SWAP, 16)) for part in product.parts]
    previous = 0
    gl.assume(work.first < work.last)  # With a path around the loop, ptxas may serialise the products.
    for step in range(work.first, work.last):
        _await_stage(product, schedule, ring, work, step, stage, phase, ROLE * ROWS, ROWS)
        started = ()
        for i in gl.static_range(PARTS):
            started += (_start_product(pending[i], product, ring, stage, i, ROLE * ROWS, ROWS, SWAP, True),)
        # This step's products stay in flight, so the stage that is free now is the previous one.
        pending = [hopper.warpgroup_mma_init(total) for total in _await(started, PARTS)]
        mbarrier.arrive(ring.empty.index(previous), pred=step > work.first)
        previous = stage
        stage, phase = advance(ring, stage, phase)
    totals, chunks = _await(pending, 0), ()
    mbarrier.arrive(ring.empty.index(previous))
    for i in gl.static_range(PARTS):
        # Where a swapped tile's sums go straight into a cast, Triton 3.8's ptxas serialises the products.
        chunks += _chunks(totals[i] + 0.0 if SWAP else totals[i], SWAP, CHUNK)
    return chunks, stage, phase


@gluon.constexpr_function
def _turn_instruction(verb: str, role: int) -> str:
    return f"bar.{verb} {10 + role}, 256; mov.u32 $0, 0;"


@gluon.jit
def turn(VERB: gl.constexpr, ROLE: gl.constexpr) -> None:
    """Wait for ("sync") or grant ("arrive") a role's turn at the tensor cores."""
    gl.inline_asm_elementwise(_turn_instruction(VERB, ROLE), "=r", [], gl.int32, False, 1)


@gluon.jit
def _add_scaled(total: tl.tensor, chunk: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """A plain multiply-add is moved below the next product and spills; impure assembly stays put."""
    operands = [chunk, scale, total]
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, False, 1)


@gluon.jit
def _scales(
    lane: Lane, stage: tl.tensor, START: gl.constexpr, COUNT: gl.constexpr, LAYOUT: gl.constexpr, PRESENT: gl.constexpr
) -> tl.tensor:
    if not PRESENT:
        return gl.full((1,), 1, gl.float32, LAYOUT)
    else:
        return lane.scales.index(stage).slice(START, COUNT).load(LAYOUT)


@gluon.jit
def multiply_scaled(
    product: Product,
    schedule: Schedule,
    ring: Ring,
    work: Work,
    stage: tl.tensor,
    phase: tl.tensor,
    ROLE: gl.constexpr,
    ROWS: gl.constexpr,
    SWAP: gl.constexpr,
    CHUNK: gl.constexpr,
    TURNS: gl.constexpr,
) -> tl.tuple:
    """FP8 operands: each step's product is scaled and added in fp32. With `TURNS`, one role does that
    while the other has the tensor cores."""
    PARTS: gl.constexpr = len(ring.parts)
    totals = ()
    for i in gl.static_range(PARTS):
        totals += _chunks(_zeros(ROWS, product.parts[i].width, SWAP, 32), SWAP, CHUNK)
    LAYOUT: gl.constexpr = totals[0].type.layout
    for step in range(work.first, work.last):
        _await_stage(product, schedule, ring, work, step, stage, phase, ROLE * ROWS, ROWS)
        a_scale = _scales(
            ring.a,
            stage,
            ROLE * ROWS,
            ROWS,
            gl.SliceLayout(1, LAYOUT),
            product.a.quantize or product.a.step_scale is not None,
        )[:, None]
        sums = ()
        for i in gl.static_range(PARTS):
            zeros = _zeros(ROWS, product.parts[i].width, SWAP, 32)
            if TURNS:
                turn("sync", ROLE)
            pending = _start_product(zeros, product, ring, stage, i, ROLE * ROWS, ROWS, SWAP, False)
            if TURNS:
                turn("arrive", 1 - ROLE)
            b_scales = _chunk_scales(product.parts[i], ring.parts[i], stage, CHUNK, gl.SliceLayout(0, LAYOUT))
            chunks = _chunks(hopper.warpgroup_mma_wait(0, deps=(pending,)), SWAP, CHUNK)
            if i == PARTS - 1:
                mbarrier.arrive(ring.empty.index(stage))
            for j in gl.static_range(len(chunks)):
                sums += (_add_scaled(totals[len(sums)], chunks[j], a_scale * b_scales[j][None, :]),)
        totals = sums
        stage, phase = advance(ring, stage, phase)
    return totals, stage, phase


@gluon.jit
def _chunk_scales(part: Part, lane: Lane, stage: tl.tensor, CHUNK: gl.constexpr, LAYOUT: gl.constexpr) -> tl.tuple:
    CHUNKS: gl.constexpr = part.width // CHUNK
    EACH: gl.constexpr = lane.scales.shape[1] // CHUNKS
    scales = ()
    for j in gl.static_range(CHUNKS):
        scales += (_scales(lane, stage, j * EACH, EACH, LAYOUT, part.b.step_scale is not None),)
    return scales
