"""The roles that fill the ring."""

import triton.language as tl

from .. import overlap
from ..arguments import Operand, Part, Product, Schedule, Tiled, Work
from ..quantize import quantize_rows
from ..schedule import cells, locate, scale_cells, skip_batch, work_count
from ._gluon import async_copy, barrier, copy_async, gl, gluon, hopper, mbarrier, tma_load
from .ring import Lane, Ring, advance, coordinates

_STEPS_AT_ONCE = gl.constexpr(4)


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
def _copy_tile(tiled: Tiled, lane: Lane, work: Work, row: tl.tensor, depth: tl.tensor, stage: tl.tensor, full: tl.tensor) -> None:
    tma_load(tiled.map, coordinates(tiled, work, row, depth), full, lane.tiles.index(stage))


@gluon.jit
def load(product: Product, schedule: Schedule, ring: Ring, SHAPE: gl.constexpr) -> None:
    stage, phase = 0, 1
    overlap.wait_for_previous(True)
    for index in range(gl.program_id(0), work_count(schedule), gl.num_programs(0)):
        work = locate(schedule, index)
        cols = [work.col + part.offset for part in product.parts]
        for step in range(work.first, work.last):
            mbarrier.wait(ring.empty.index(stage), phase)
            full, depth = ring.full.index(stage), step * schedule.tile_k
            _copy_scales(product.a, ring.a, work, work.row, schedule.m, step, stage, schedule.tile_m)
            for i in gl.static_range(len(cols)):
                _copy_scales(product.parts[i].b, ring.parts[i], work, cols[i], schedule.n, step, stage, product.parts[i].width)
            if SHAPE.copies_scales:
                async_copy.mbarrier_arrive(full)
            mbarrier.expect(full, SHAPE.stage_bytes)
            for i in gl.static_range(len(cols)):
                _copy_tile(product.parts[i].b.tiled, ring.parts[i], work, cols[i], depth, stage, full)
            if not product.a.quantize:
                _copy_tile(product.a.tiled, ring.a, work, work.row, depth, stage, full)
            stage, phase = advance(ring, stage, phase)
    overlap.let_next_start(True)


@gluon.jit
def quantize(product: Product, schedule: Schedule, ring: Ring) -> None:
    """Fills a's lane from 16-bit rows. Several steps are read at once, to pay the latency once."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    stage, phase = 0, 1
    overlap.wait_for_previous(True)
    for index in range(gl.program_id(0), work_count(schedule), gl.num_programs(0)):
        work = locate(schedule, index)
        rows = work.row + gl.arange(0, schedule.tile_m, gl.SliceLayout(1, LAYOUT))
        for step in range(work.first, work.last, _STEPS_AT_ONCE):
            blocks = ()
            for ahead in gl.static_range(_STEPS_AT_ONCE):
                depth = (step + ahead) * schedule.tile_k + gl.arange(0, schedule.tile_k, gl.SliceLayout(0, LAYOUT))
                mask = (rows < schedule.m)[:, None] & (depth < schedule.k)[None, :]
                blocks += (gl.load(cells(product.a.matrix, work, rows, depth), mask=mask, other=0.0),)
            blocks = [quantize_rows(block) for block in blocks]
            for ahead in gl.static_range(_STEPS_AT_ONCE):
                if step + ahead < work.last:
                    mbarrier.wait(ring.empty.index(stage), phase)
                    ring.a.tiles.index(stage).store(blocks[ahead][0])
                    ring.a.scales.index(stage).store(blocks[ahead][1])
                    hopper.fence_async_shared()
                    barrier()
                    mbarrier.arrive(ring.full.index(stage))
                    stage, phase = advance(ring, stage, phase)


@gluon.jit
def prefetch(part: Part, schedule: Schedule, work: Work, bytes_per_row: tl.tensor) -> None:
    """Ask L2 for the start of the work's b, which keeps memory busy while the previous kernel ends.

    L2 is coherent, so this is harmless even if that kernel is still writing b.
    """
    SIZE: gl.constexpr = part.b.tiled.map.dtype.primitive_bitwidth // 8
    inner = gl.arange(0, max(part.width, 128), gl.BlockedLayout([1], [32], [4], [0]))
    rows, depth = work.col + part.offset + inner, work.first * schedule.tile_k
    size = min(bytes_per_row // SIZE, min(work.last * schedule.tile_k, schedule.k) - depth) * SIZE & -16
    start = skip_batch(part.b.matrix.data, part.b.matrix.batch_strides, work) + depth
    gl.inline_asm_elementwise(
        "{.reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;}",
        "=r,l,r",
        [(start + rows * part.b.matrix.row_stride).to(gl.int64), gl.where((inner < part.width) & (rows < schedule.n), size, 0)],
        gl.int32,
        False,
        1,
    )
