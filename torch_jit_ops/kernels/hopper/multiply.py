"""The main loops. Each adds a work's products to a role's chunks, and returns them with its place in the ring."""

import triton.language as tl

from ..arguments import Product, Schedule, Work
from ..planes import PASSES
from . import ptx, ring, wgmma
from ._gluon import barrier, gl, gluon, hopper
from .store import HELD_STEPS, Outbox, store_held


@gluon.jit
def _zero_outside(stage: tl.tensor, start: tl.tensor, end: tl.tensor, LANE: gl.constexpr) -> None:
    """Zero a lane's elements outside `start` to `end` of K."""
    RUN: gl.constexpr = 16 // LANE.size
    BYTES: gl.constexpr = LANE.boxes * LANE.box_bytes
    for first in range(0, BYTES, 2048):
        offsets = (first + gl.arange(0, 128 * RUN, gl.BlockedLayout([RUN], [32], [4], [0])) * LANE.size) % BYTES
        if LANE.transposed:
            depth = offsets % LANE.box_bytes // LANE.run
        else:
            depth = (offsets // LANE.box_bytes * 128 + ((offsets ^ offsets >> 3 & 0x70) & 127)) // LANE.size
        values = ptx.load(stage + LANE.start + offsets, gl.int8 if LANE.size == 1 else gl.int16, RUN)
        values = gl.where((depth >= start) & (depth < end), values, gl.zeros_like(values))
        ptx.store(stage + LANE.start + offsets, values, RUN)


@gluon.jit
def _prepare_stage(
    product: Product, schedule: Schedule, work: Work, step: tl.tensor, at: ring.Position, SHAPE: gl.constexpr
) -> None:
    """Make a full stage fit for the tensor cores.

    In a group's boundary steps along K, both operands are zeroed outside it, as either may hold NaN. TMA has done
    that already for windowed ones. Two roles both go over all of the stage, which spares them a barrier.
    """
    if product.a.sources is not None:
        hopper.fence_async_shared()  # From `cp.async` to the tensor cores.
    if schedule.k_bounds is not None and not SHAPE.a.windowed:
        stage, depth = ring.tiles(at, SHAPE), work.k_origin + step * schedule.tile_k
        start, end = work.k_start - depth, work.k_end - depth
        if (start < end) & ((start > 0) | (end < schedule.tile_k)):
            _zero_outside(stage, start, end, gl.constexpr(SHAPE.a))
            for i in gl.static_range(len(SHAPE.b)):
                _zero_outside(stage, start, end, gl.constexpr(SHAPE.b[i]))
            hopper.fence_async_shared()
            barrier()


@gluon.jit
def multiply(
    totals: tl.tuple,
    product: Product,
    schedule: Schedule,
    work: Work,
    at: ring.Position,
    route: tl.tuple,
    staging: tl.tensor,
    outbox: Outbox,
    ROLE: gl.constexpr,
    SHAPE: gl.constexpr,
) -> tl.tuple:
    """The tensor cores keep the sums, and meanwhile the role empties its outbox, which is returned too."""
    previous, last = 0, work.last
    if SHAPE.in_planes:
        last += (work.last - work.first) * (PASSES - 2)
    # With a path around the loop, or a division between it and the last wait, ptxas may serialise the products.
    ptx.have_ready((work.row, work.col) + work.batch)
    gl.assume(work.first < last)
    for step in range(work.first, last):
        base = wgmma.base_of(ring.tiles(at, SHAPE))
        ptx.wait(ring.barriers(at, SHAPE) + ring.FULL, at.phase)
        _prepare_stage(product, schedule, work, step, at, SHAPE)
        totals = wgmma.start_direct(totals, base, ROLE, SHAPE)
        totals = wgmma.finish(totals, 1)  # This step's products stay in flight, so the free stage is the previous one.
        ring.release(route, previous, step > work.first)
        outbox = store_held(outbox, product, staging, schedule, step, min(last // HELD_STEPS, 2), ROLE, SHAPE)
        previous, at = at.stage, ring.advance(at, SHAPE)
    totals = wgmma.finish(totals, 0)
    ring.release(route, previous, True)
    return totals, at, outbox


@gluon.jit
def _scales(
    area: tl.tensor, BLOCK: gl.constexpr, ROW: gl.constexpr, CHUNK: gl.constexpr, AXIS: gl.constexpr, LANE: gl.constexpr
) -> tl.tensor:
    """The scales of a chunk's rows or columns, which are a lane's rows from `ROW` on."""
    if LANE.scale_rows == 0:
        return gl.to_tensor(1.0)
    else:
        at = area + (LANE.scale_start + (BLOCK * LANE.rows + ROW) // LANE.scale_rows * 4)
        if LANE.scale_rows > 1:
            return ptx.load(at, gl.float32)
        else:
            offsets = gl.arange(0, CHUNK if AXIS else 64, gl.SliceLayout(1 - AXIS, wgmma.layout(CHUNK)))
            return gl.expand_dims(ptx.load(at + 4 * offsets, gl.float32, 1 + AXIS), 1 - AXIS)


@gluon.jit
def _scales_of(at: ring.Position, UNIT: gl.constexpr, ROLE: gl.constexpr, SHAPE: gl.constexpr) -> tl.tuple:
    """For each chunk of a step's product number `UNIT`, the scales on its left and on its right."""
    BLOCK: gl.constexpr = UNIT // len(SHAPE.promoted)
    X: gl.constexpr = SHAPE.promoted[UNIT % len(SHAPE.promoted)]
    area = ring.scales(at, SHAPE)
    left, pairs = _scales(area, BLOCK, X.top + ROLE * SHAPE.share, SHAPE.chunk, 0, gl.constexpr(X.left)), ()
    for j in gl.static_range(gl.constexpr(X.count)):
        pairs += ((left, _scales(area, BLOCK, X.start + j * SHAPE.chunk, SHAPE.chunk, 1, gl.constexpr(X.right))),)
    return pairs


@gluon.jit
def _add_scaled(totals: tl.tuple, chunks: tl.tuple, scales: tl.tuple, FIRST: gl.constexpr) -> tl.tuple:
    """A plain multiply-add is moved below the next product and spills; impure assembly stays put."""
    sums = totals[:FIRST]
    for j in gl.static_range(len(chunks)):
        operands = (chunks[j], scales[j][0] * scales[j][1], totals[FIRST + j])
        sums += (gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, False, 1),)
    return sums + totals[len(sums) :]


@gluon.jit
def multiply_promoted(
    totals: tl.tuple,
    product: Product,
    schedule: Schedule,
    work: Work,
    at: ring.Position,
    route: tl.tuple,
    ROLE: gl.constexpr,
    SHAPE: gl.constexpr,
) -> tl.tuple:
    """Each block's product is scaled and added in fp32, while the tensor cores work on.

    They wait for whatever lies between a step's last addition and the next one's products. So a role finds the next
    stage, and looks whether it is full, while its own last product runs.
    """
    EACH: gl.constexpr = len(SHAPE.promoted)
    UNITS: gl.constexpr = SHAPE.blocks * EACH
    AT_ONCE: gl.constexpr = SHAPE.ahead == 1 and UNITS == 2  # The step's products start together, in one turn.
    base, full = wgmma.base_of(ring.tiles(at, SHAPE)), gl.to_tensor(0)
    for step in range(work.first, work.last):
        ptx.wait_unless(full, ring.barriers(at, SHAPE) + ring.FULL, at.phase)
        _prepare_stage(product, schedule, work, step, at, SHAPE)
        after, started, scales = ring.advance(at, SHAPE), (), ()
        for unit in gl.static_range(UNITS * AT_ONCE):  # Otherwise ptxas waits for these in the middle of a product.
            scales += (_scales_of(at, unit, ROLE, SHAPE),)
        for unit in gl.static_range(UNITS):
            for later in gl.static_range(len(started), min(unit + SHAPE.ahead + 1, UNITS)):
                if later > SHAPE.ahead:  # Never waits, but its branch keeps ptxas from moving the additions below.
                    ptx.wait(ring.barriers(at, SHAPE) + ring.FULL, at.phase)
                if SHAPE.turns and (later == 0 or not AT_ONCE):
                    ptx.turn("sync", ROLE)
                started += (wgmma.start_promoted(base, later // EACH, later % EACH, ROLE, SHAPE),)
                if SHAPE.turns and (later == 1 or not AT_ONCE):
                    ptx.turn("arrive", 1 - ROLE)
            if not AT_ONCE:
                scales += (_scales_of(at, unit, ROLE, SHAPE),)
            if unit == UNITS - 1:
                base = ptx.pinned(wgmma.base_of(ring.tiles(after, SHAPE)))
                full = ptx.has_passed(ring.barriers(after, SHAPE) + ring.FULL, after.phase)
            chunks = wgmma.finish(started[unit], len(started) - unit - 1)
            if unit == UNITS - 1:
                ring.release(route, at.stage, True)
            totals = _add_scaled(totals, chunks, scales[unit], SHAPE.promoted[unit % EACH].first)
        at = after
    return totals, at
