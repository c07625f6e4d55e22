"""The roles that fill the ring."""

import triton.language as tl

from .. import overlap
from ..arguments import Handover, Operand, Product, Schedule, Tiled, Work
from ..fp8 import quantize_rows
from ..schedule import ceil_div, cells, locate, scale_cells, source_rows, work_count
from ._gluon import async_copy, barrier, copy_async, gl, gluon, hopper, mbarrier, tma_load
from .ring import GATHERING_WARPS, Lane, Ring, advance, as_matrix, coordinates


@gluon.jit
def _copy_scales(
    operand: Operand,
    lane: Lane,
    work: Work,
    row: tl.tensor,
    extent: tl.tensor,
    step: tl.tensor,
    stage: tl.tensor,
    ROWS: gl.constexpr,
) -> None:
    """Scales come by `cp.async`, which unlike TMA takes any strides."""
    if operand.step_scale is not None:
        COUNT: gl.constexpr = lane.scales.shape[1]
        rows = row + ROWS // COUNT * gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [1], [0]))
        at = scale_cells(operand.step_scale, work, rows, extent) + step * operand.step_scale.matrix.col_stride
        copy_async(lane.scales.index(stage), at)


@gluon.jit
def _copy_tile(
    tiled: Tiled, work: Work, row: tl.tensor, depth: tl.tensor, landed: tl.tensor, buffer: tl.tensor
) -> None:
    tma_load(tiled.map, coordinates(tiled, work, row, depth), landed, buffer)


@gluon.jit
def _copy_rows(
    a: Operand, schedule: Schedule, work: Work, depth: tl.tensor, landed: tl.tensor, buffer: tl.tensor
) -> tl.tensor:
    """Start the copy of a's tile, and return how many eighths of it will come.

    Rows past the end cost TMA as much as rows from DRAM, so the last tile leaves them out. What stays in
    their place only reaches rows of the result that are not stored.
    """
    eighths = gl.to_tensor(8)
    if a.edge is None:
        _copy_tile(a.tiled, work, work.row, depth, landed, buffer)
    else:
        eighths = min(ceil_div(schedule.m - work.row, schedule.tile_m // 8), 8)
        if eighths == 8:
            _copy_tile(a.tiled, work, work.row, depth, landed, buffer)
        else:
            tma_load(a.edge, coordinates(a.tiled, work, work.row, depth), landed, buffer)
    return eighths


@gluon.jit
def _expect(landed: tl.tensor, a: Operand, eighths: tl.tensor, OTHER_BYTES: gl.constexpr) -> None:
    """Gluon takes the byte count as a constant."""
    BYTES: gl.constexpr = a.tiled.map.block_type.nbytes
    if eighths == 8:
        mbarrier.expect(landed, OTHER_BYTES + BYTES)
    else:
        for count in gl.static_range(1, 8):
            mbarrier.expect(landed, OTHER_BYTES + BYTES // 8 * count, pred=eighths == count)


@gluon.jit
def _fill(
    product: Product, schedule: Schedule, ring: Ring, work: Work, step: tl.tensor, stage: tl.tensor, SHAPE: gl.constexpr
) -> None:
    full, arrived, depth = ring.full.index(stage), ring.arrived.index(stage), work.k_origin + step * schedule.tile_k
    cols = [work.col + part.offset for part in product.parts]
    if product.a.sources is None:
        eighths = _copy_rows(product.a, schedule, work, depth, arrived, ring.raw.index(stage))
    for i in gl.static_range(len(cols)):
        _copy_tile(product.parts[i].b.tiled, work, cols[i], depth, full, ring.parts[i].tiles.index(stage))
    if product.a.quantize:
        _expect(arrived, product.a, eighths, 0)
    _copy_scales(product.a, ring.a, work, work.row, work.row_end, step, stage, schedule.tile_m)
    for i in gl.static_range(len(cols)):
        _copy_scales(product.parts[i].b, ring.parts[i], work, cols[i], schedule.n, step, stage, product.parts[i].width)
    if SHAPE.copies_scales:
        async_copy.mbarrier_arrive(full)
    if product.a.quantize or product.a.sources is not None:  # Expecting also arrives, so it comes last.
        mbarrier.expect(full, SHAPE.weight_bytes)
    else:
        _expect(full, product.a, eighths, SHAPE.weight_bytes)


@gluon.jit
def load(product: Product, schedule: Schedule, ring: Ring, handover: Handover, SHAPE: gl.constexpr) -> None:
    overlap.wait_for_previous(True)
    stage, phase, count = 0, 1, work_count(schedule)
    for index in range(gl.program_id(0), count, gl.num_programs(0)):
        work = locate(schedule, index)
        for step in range(work.first, work.last):
            if handover is not None:
                overlap.let_next_start_if((count - index <= gl.num_programs(0)) & (work.last - step <= handover.lead))
            mbarrier.wait(ring.empty.index(stage), phase)
            _fill(product, schedule, ring, work, step, stage, SHAPE)
            stage, phase = advance(ring, stage, phase)
    overlap.let_next_start(True)


@gluon.jit
def quantize(schedule: Schedule, ring: Ring) -> None:
    """Fills a's lane from its 16-bit tiles, which come from L2 well before b comes from memory."""
    LANES: gl.constexpr = 128 // schedule.tile_m  # Threads to a row.
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32 // LANES, LANES], [4, 1], [1, 0])
    stage, phase = 0, 0
    for index in range(gl.program_id(0), work_count(schedule), gl.num_programs(0)):
        work = locate(schedule, index)
        for _ in range(work.first, work.last):
            mbarrier.wait(ring.arrived.index(stage), phase)
            values, scales = quantize_rows(as_matrix(ring.raw.index(stage)).load(LAYOUT))
            ring.a.tiles.index(stage).store(values)
            ring.a.scales.index(stage).store(scales)
            hopper.fence_async_shared()
            barrier()
            mbarrier.arrive(ring.full.index(stage))
            stage, phase = advance(ring, stage, phase)


@gluon.jit
def gather(a: Operand, schedule: Schedule, ring: Ring) -> None:
    """Fills a's lane with rows from anywhere, which TMA cannot. Four threads to a row keep the addresses few."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [GATHERING_WARPS, 1], [1, 0])
    stage, phase, depth = 0, 1, gl.arange(0, schedule.tile_k, gl.SliceLayout(0, LAYOUT))
    overlap.wait_for_previous(True)
    for index in range(gl.program_id(0), work_count(schedule), gl.num_programs(0)):
        work = locate(schedule, index)
        rows = work.row + gl.arange(0, schedule.tile_m, gl.SliceLayout(1, LAYOUT))
        at = cells(a.matrix, work, source_rows(a, work, rows), depth)
        for start in range(0, schedule.k, schedule.tile_k):
            mbarrier.wait(ring.empty.index(stage), phase)
            mask = (rows < work.row_end)[:, None] & (depth < schedule.k - start)[None, :]
            copy_async(ring.a.tiles.index(stage), at + start, mask)
            async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
            stage, phase = advance(ring, stage, phase)
