"""How a Hopper block lays out a tile: lanes in shared memory, chunks in registers, and the instructions between."""

import functools
import math
from typing import NamedTuple

import torch

from ..kernels.hopper.ring import BARRIER_BYTES
from ..kernels.hopper.shape import Instruction, Lane, Shape
from .problem import BLOCK
from .tiles import HopperTile

_SHARED_BYTES = 227 * 1024
_HALF_SHARED_BYTES = 113 * 1024  # The driver keeps 1 KiB for each of the two blocks.
_MAX_STAGES = 16
_ELEMENTS = {
    torch.float32: "tf32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}


class Source(NamedTuple):
    """What a lane needs to know of an operand. `scale_block` is the rows that share a step scale, or 0."""

    dtype: torch.dtype
    transposed: bool
    scale_block: int
    in_planes: bool


def _lane(source: Source, rows: int, depth: int, start: int, windowed: bool, scales: tuple[int, int]) -> Lane:
    size = source.dtype.itemsize
    run = math.gcd(rows * size, 128) if source.transposed else 128
    boxes = (rows * size if source.transposed else depth) // run
    element = _ELEMENTS[source.dtype]
    return Lane(element, size, rows, start, run, boxes, rows * depth // boxes, source.transposed, windowed, *scales)


def _instructions(tile: HopperTile, a: Lane, b: tuple[Lane, ...], chunk: int, widest: int) -> tuple[Instruction, ...]:
    found: list[Instruction] = []
    for lane in b:
        left, right = (lane, a) if tile.swap else (a, lane)
        for top in range(0, left.rows // tile.roles, 64):
            for start in range(0, right.rows, widest):
                first = sum(x.count for x in found)
                found.append(Instruction(left, top, right, start, first, min(right.rows - start, widest) // chunk))
    return tuple(found)


def ring_bytes(shape: Shape) -> int:
    return shape.stages * (shape.stage_bytes + shape.scale_bytes + BARRIER_BYTES.value)


@functools.cache
def shape_of(
    tile: HopperTile, a: Source, b: tuple[Source, ...], out_size: int, windowed: bool, shares_sm: bool
) -> Shape:
    fp8, width, blocks = b[0].dtype.itemsize == 1, tile.cols // len(b), tile.depth // 128
    quantizes = fp8 and a.dtype.itemsize == 2
    left, right = (width, tile.rows) if tile.swap else (tile.rows, width)
    chunk = math.gcd(right, 128 // max(out_size, 2))
    staging = 0 if tile.rows < 64 else min(256 // max(out_size, 2) // chunk, 4)
    if left == 256 or "B" in tile.knob:  # Or only three stages would fit.
        chunk = min(chunk, 32) if left == 256 else chunk
        staging = min(128 // max(out_size, 2) // chunk, 4)
    if tile.rows == tile.cols == width == 128 and out_size == 2 and "B" not in tile.knob:  # Measured: up to 10% faster.
        chunk, staging = 128, 1

    lanes, start, scale_start = [], 0, 0
    for source in (a._replace(dtype=torch.float8_e4m3fn, scale_block=1) if quantizes else a, *b):
        rows = width if lanes else tile.rows
        shared = lanes and source.scale_block == BLOCK
        scale_rows = (64 if tile.swap else math.gcd(rows, BLOCK)) if shared else min(source.scale_block, 1)
        lanes.append(_lane(source, rows, tile.depth, start, windowed, (scale_rows, scale_start)))
        start += rows * tile.depth
        scale_start += scale_rows and math.ceil(blocks * rows / scale_rows / 2) * 8
    raw, parts = lanes[0], tuple(lanes[1:])
    if quantizes:  # One box, which is not swizzled.
        run = 2 * tile.depth
        raw = Lane(_ELEMENTS[a.dtype], 2, tile.rows, start, run, 1, run * tile.rows, False, False)
        start += raw.box_bytes

    direct = () if fp8 else _instructions(tile, lanes[0], parts, chunk, 256)
    if len(direct) == 2 == len(b) and not tile.swap and b[0] == b[1] and (blocks == 1 or b[0].transposed):
        direct = (Instruction(lanes[0], 0, parts[0], 0, 0, tile.cols // chunk),)  # Up follows gate in memory.
    # A promoted instruction needs its registers twice, and more for a scale on each column.
    widest = 192 if right <= 192 and all(lane.scale_rows != 1 for lane in parts) else 128
    promoted = _instructions(tile, lanes[0], parts, chunk, widest) if fp8 or a.in_planes else ()

    ahead = "A" in tile.knob or (tile.roles == 1 and tile.rows * tile.cols <= 64 * (96 if shares_sm else 144))
    # Triton takes the staging buffers, a row of fp32 for each role to change layouts in, and a little more.
    taken = tile.roles * (staging * 64 * chunk * out_size + 4 * max(chunk, 64)) + 160
    room = (_HALF_SHARED_BYTES if shares_sm else _SHARED_BYTES) - taken
    return Shape(
        roles=tile.roles,
        share=left // tile.roles,
        swap=tile.swap,
        chunk=chunk,
        chunks=left // tile.roles // 64 * right // chunk,
        a=lanes[0],
        raw=raw,
        b=parts,
        direct=direct,
        promoted=promoted,
        in_planes=a.in_planes,
        blocks=blocks,
        ahead=int(ahead),
        turns=bool(promoted) and tile.roles == 2 and not ahead and "T" not in tile.knob,
        stages=min(room // (start + scale_start + BARRIER_BYTES.value), _MAX_STAGES),
        stage_bytes=start,
        scale_bytes=scale_start,
        copies_scales=any(source.scale_block for source in (a, *b)),
        staging=staging,
    )
