"""The ring of stages in shared memory through which operands reach the math roles."""

from typing import Any, NamedTuple

import triton.language as tl

from ..arguments import WINDOW, Part, Product, Schedule, Tiled, Work
from ..schedule import skip_batch
from ._gluon import gl, gluon, mbarrier

GATHERING_WARPS = gl.constexpr(2)


class Lane(NamedTuple):
    """The stages of one operand: its tiles and its step scales, which the compiler drops if unused."""

    tiles: Any
    scales: Any


class Ring(NamedTuple):
    a: Lane
    parts: Any  # A lane for each part of the tile.
    full: Any
    empty: Any
    raw: Any  # The 16-bit tiles of an `a` that is quantised here,
    arrived: Any  # and the barriers that say when they are there.


@gluon.jit
def advance(ring: Ring, stage: tl.tensor, phase: tl.tensor) -> tl.tuple:
    wraps = stage == ring.full.shape[0] - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def buffers_for(tiled: Tiled, COUNT: gl.constexpr) -> tl.tensor:
    return gl.allocate_shared_memory(tiled.map.dtype, [COUNT] + tiled.map.block_type.shape, tiled.map.layout)


@gluon.jit
def as_matrix(buffer: tl.tensor) -> tl.tensor:
    """Drop the leading dimensions of a TMA buffer, which are 1."""
    RANK: gl.constexpr = len(buffer.shape)
    if RANK > 2:
        return buffer.reshape((buffer.shape[RANK - 2], buffer.shape[RANK - 1]))
    else:
        return buffer


@gluon.jit
def coordinates(tiled: Tiled, work: Work, row: tl.tensor, col: tl.tensor) -> tl.tuple:
    """Window i of a windowed map holds the rows before row i, so a block is cut off where its window ends."""
    outer, inner = (col, row) if tiled.transposed else (row, col)
    at = (outer, inner)
    if tiled.windowed:  # Results stop at the end of a group of rows, and transposed operands at that of one along K.
        SIZE: gl.constexpr = tiled.map.block_type.shape[len(tiled.map.block_type.shape) - 2]
        kept = max(min((work.k_end if tiled.transposed else work.row_end) - outer, SIZE), 0)
        at = (WINDOW + outer * 0, outer + kept, WINDOW - kept, inner)
    if len(tiled.batch_strides) > 0:
        at = (skip_batch(row * 0, tiled.batch_strides, work),) + at
    return at


@gluon.jit
def _scale_stages(STAGES: gl.constexpr, COUNT: gl.constexpr) -> tl.tensor:
    return gl.allocate_shared_memory(gl.float32, [STAGES, COUNT], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _part_lane(part: Part, STAGES: gl.constexpr, CHUNK: gl.constexpr) -> Lane:
    """A stage holds a scale for each row of b or, where 128 rows share one, for each chunk."""
    EACH_ROW: gl.constexpr = part.b.step_scale is not None and part.b.step_scale.block < 128
    scales = _scale_stages(STAGES, part.width if EACH_ROW else part.width // CHUNK)
    return Lane(tiles=buffers_for(part.b.tiled, STAGES), scales=scales)


@gluon.jit
def _barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> tl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(
    product: Product, schedule: Schedule, STAGES: gl.constexpr, ROLES: gl.constexpr, CHUNK: gl.constexpr
) -> Ring:
    raw = buffers_for(product.a.tiled, STAGES)
    HELPERS: gl.constexpr = 1 if product.a.quantize else 0 if product.a.sources is None else 32 * GATHERING_WARPS
    full, empty = _barriers(STAGES, 1 + HELPERS), _barriers(STAGES, ROLES)
    tiles, arrived = raw, full
    if product.a.quantize:
        arrived = _barriers(STAGES, 1)
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2)
        tiles = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, schedule.tile_m, schedule.tile_k], LAYOUT)
    a = Lane(tiles=tiles, scales=_scale_stages(STAGES, schedule.tile_m))
    parts = [_part_lane(part, STAGES, CHUNK) for part in product.parts]
    return Ring(a=a, parts=parts, full=full, empty=empty, raw=raw, arrived=arrived)
