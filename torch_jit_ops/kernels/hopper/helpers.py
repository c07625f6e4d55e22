"""The warps that bring what TMA cannot: scales, rows from anywhere, and rows that are quantised on their way."""

import triton.language as tl

from .. import overlap
from ..arguments import Operand, Product, Schedule, Work
from ..fp8 import quantize_rows
from ..schedule import locate, scale_cells, source_rows, work_count
from . import ptx, ring
from ._gluon import gl, gluon, hopper
from .shape import Feed


@gluon.jit
def _copy_scales(
    operand: Operand,
    work: Work,
    row: tl.tensor,
    extent: tl.tensor,
    step: tl.tensor,
    target: tl.tensor,
    BLOCKS: gl.constexpr,
    LANE: gl.constexpr,
) -> None:
    """A block outside the work's share of K gets zeros, since its own scales may be NaN or absent."""
    if operand.step_scale is not None:
        COUNT: gl.constexpr = LANE.rows // LANE.scale_rows
        for first in gl.static_range(0, BLOCKS * COUNT, 32):
            entry = min(first + (ptx.thread() & 31), BLOCKS * COUNT - 1)
            at = scale_cells(operand.step_scale, work, row + entry % COUNT * LANE.scale_rows, extent)
            block = step * BLOCKS + entry // COUNT
            counts = (block >= work.k_start >> 7) & (block <= work.k_end - 1 >> 7)
            at += block * operand.step_scale.matrix.col_stride
            ptx.copy_async(target + LANE.scale_start + 4 * entry, at, 4, counts)


@gluon.jit
def copy_scales(product: Product, schedule: Schedule, feed: Feed, SHAPE: gl.constexpr) -> None:
    """For one warp. Scales come by `cp.async`, which unlike TMA takes any strides. A residual's stages get zeros."""
    ring.await_inputs(feed)
    at = ring.first_position(1, SHAPE)
    for index in range(gl.program_id(0), work_count(schedule), gl.num_programs(0)):
        work = locate(schedule, index)
        for step in range(work.first, work.last + SHAPE.residual_stages):
            barriers, target = ring.barriers(at, SHAPE), ring.scales(at, SHAPE)
            ptx.wait(barriers + ring.EMPTY, at.phase)
            _copy_scales(product.a, work, work.row, work.row_end, step, target, SHAPE.blocks, gl.constexpr(SHAPE.a))
            for i in gl.static_range(len(SHAPE.b)):
                _copy_scales(
                    product.parts[i].b, work, work.col, schedule.n, step, target, SHAPE.blocks, gl.constexpr(SHAPE.b[i])
                )
            ptx.arrive_after_copies(barriers + ring.FULL)
            at = ring.advance(at, SHAPE)


@gluon.jit
def _swizzled(row: tl.tensor, byte: tl.tensor, LANE: gl.constexpr) -> tl.tensor:
    """Where in a stage a byte of a row is, for a lane whose runs go along K."""
    return LANE.start + (byte >> 7) * LANE.box_bytes + row * 128 + (byte & 127 ^ (row & 7) << 4)


@gluon.jit
def gather(a: Operand, schedule: Schedule, SHAPE: gl.constexpr) -> None:
    """For two warps. Four threads to a row keep the addresses few."""
    overlap.wait_for_previous(True)
    at, thread = ring.first_position(1, SHAPE), ptx.thread() % ring.GATHERING_THREADS
    top, left = (thread >> 2) % schedule.tile_m, (thread & 3) * 8
    for index in range(gl.program_id(0), work_count(schedule), gl.num_programs(0)):
        work, starts = locate(schedule, index), ()
        for row in gl.static_range(0, schedule.tile_m, 16):
            starts += (a.matrix.data + source_rows(a, work, work.row + top + row) * a.matrix.row_stride + left,)
        for depth in range(0, schedule.k, schedule.tile_k):
            barriers, stage = ring.barriers(at, SHAPE), ring.tiles(at, SHAPE)
            ptx.wait(barriers + ring.EMPTY, at.phase)
            for i in gl.static_range(len(starts)):
                present = top + 16 * i < work.row_end - work.row
                for col in gl.static_range(0, schedule.tile_k, 32):
                    target = stage + _swizzled(top, 2 * (left + col), gl.constexpr(SHAPE.a)) + 16 * 128 * i
                    ptx.copy_async(target, starts[i] + depth + col, 16, present & (left + col < schedule.k - depth))
            ptx.arrive_after_copies(barriers + ring.FULL)
            at = ring.advance(at, SHAPE)


@gluon.jit
def quantize(product: Product, schedule: Schedule, feed: Feed, SHAPE: gl.constexpr) -> None:
    """A role that fills a's lane from its 16-bit tiles, which come from L2 well before b comes from memory."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    ring.join(feed)
    pieces = gl.arange(0, schedule.tile_m * SHAPE.blocks, gl.SliceLayout(1, LAYOUT))
    rows, blocks = pieces // SHAPE.blocks, pieces % SHAPE.blocks
    cols = gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))[None, :]
    at = ring.first_position(0, SHAPE)
    for index in range(gl.program_id(0), work_count(schedule), gl.num_programs(0)):
        work = locate(schedule, index)
        for _ in range(work.first, work.last):
            barriers, stage = ring.barriers(at, SHAPE), ring.tiles(at, SHAPE)
            ptx.wait(barriers + ring.ARRIVED, at.phase)
            bits = ptx.load(stage + (SHAPE.raw.start + pieces[:, None] * 256 + cols * 2), gl.int16, 8)
            values, scales = quantize_rows(
                bits.to(gl.float16 if SHAPE.raw.element == "f16" else gl.bfloat16, bitcast=True)
            )
            targets = stage + _swizzled(rows[:, None], blocks[:, None] * 128 + cols, gl.constexpr(SHAPE.a))
            ptx.store(targets, values.to(gl.int8, bitcast=True), 8)
            ptx.store(ring.scales(at, SHAPE) + (SHAPE.a.scale_start + 4 * (blocks * schedule.tile_m + rows)), scales)
            hopper.fence_async_shared()
            ptx.sync_warp()
            ptx.arrive(barriers + ring.FULL, ptx.thread() & 31 == 0)
            at = ring.advance(at, SHAPE)
    ptx.leave()
