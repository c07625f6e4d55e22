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
_VALUE_REGISTERS = 192  # Of a math thread's 232. Addresses and the epilogue's terms take the rest.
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
    clipped: bool


class Results(NamedTuple):
    """What a block needs to know of its results."""

    size: int  # Bytes in an element.
    saves: bool
    may_hold: bool  # TMA stores them, and every tile has the steps in which the one before it leaves.
    residuals: tuple[torch.dtype, ...]  # What the ring may bring: nothing, a residual, or gate and up.


_QUANTIZED = Source(torch.float8_e4m3fn, False, 1, False, False)


def _lane(source: Source, rows: int, depth: int, start: int, windowed: bool, scales: tuple[int, int]) -> Lane:
    size = source.dtype.itemsize
    run = math.gcd(rows * size, 128) if source.transposed else 128
    boxes = (rows * size if source.transposed else depth) // run
    form = source.transposed, windowed, source.clipped
    return Lane(_ELEMENTS[source.dtype], size, rows, start, run, boxes, rows * depth // boxes, *form, *scales)


def _instructions(tile: HopperTile, a: Lane, b: list[Lane], chunk: int, widest: int) -> tuple[Instruction, ...]:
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


def _staging(tile: HopperTile, right: int, results: Results) -> tuple[int, int]:
    """The right rows in a chunk, and a role's buffers for chunks on their way out. Few rows are stored directly."""
    size = max(results.size, sum(dtype.itemsize for dtype in results.residuals))
    if (tile.rows, tile.cols, right, size) == (128, 128, 128, 2):  # Measured: up to 10% faster.
        return 128, 1
    # The largest stages leave less room. Fewer buffers keep a fourth stage for 176 x 256.
    each = (128 if tile.swap and tile.cols == 256 else 256) // max(results.size, 2)
    chunk = math.gcd(right, each // 2)
    return chunk, 0 if tile.rows < 64 else min(each // chunk, 2 if tile.rows * tile.cols > 160 * 256 else 4)


def _lanes(tile: HopperTile, a: Source, b: tuple[Source, ...], windowed: bool) -> tuple[list[Lane], int]:
    """A lane for each source, and the bytes of a stage's scales."""
    lanes: list[Lane] = []
    start = scale_start = 0
    for source in (a, *b):
        rows = tile.cols // len(b) if lanes else tile.rows
        scale_rows = min(source.scale_block, 1)
        if lanes and source.scale_block == BLOCK:
            scale_rows = 64 if tile.swap else math.gcd(rows, BLOCK)
        lanes.append(_lane(source, rows, tile.depth, start, windowed, (scale_rows, scale_start)))
        start += rows * tile.depth
        scale_start += scale_rows and math.ceil(tile.depth // 128 * rows / scale_rows / 2) * 8
    return lanes, scale_start


def _residual(tile: HopperTile, dtypes: tuple[torch.dtype, ...], width: int, chunk: int) -> tuple[Lane | None, int]:
    """Their lane, which holds the same whole chunks of each, and the stages that a tile's take."""
    if not dtypes or tile.swap:
        return None, 0
    size = dtypes[0].itemsize
    run, row_bytes = min(chunk * size, 128), chunk * size * len(dtypes)
    each = (tile.rows + tile.cols) * tile.depth // (tile.rows * row_bytes)
    if not each:
        return None, 0
    boxes = each * row_bytes // run, tile.rows * run
    return Lane(_ELEMENTS[dtypes[0]], size, tile.rows, 0, run, *boxes, False, False, False), -(-width // (chunk * each))


def _held(tile: HopperTile, chunk: int, stores: int) -> int:
    """As many of a role's 16-bit stores as fit in registers beside the next tile's sums. Small tiles gain nothing."""
    sums = tile.rows * tile.cols // (128 * tile.roles)
    return min(stores, (_VALUE_REGISTERS - sums) // (chunk // 4)) if tile.rows * tile.cols > 128 * 128 else 0


@functools.cache
def shape_of(
    tile: HopperTile, a: Source, b: tuple[Source, ...], results: Results, windowed: bool, shares_sm: bool
) -> Shape:
    fp8, width, blocks = b[0].dtype.itemsize == 1, tile.cols // len(b), tile.depth // 128
    quantizes = fp8 and a.dtype.itemsize == 2
    left, right = (width, tile.rows) if tile.swap else (tile.rows, width)
    chunk, staging = _staging(tile, right, results)
    chunks = left // tile.roles // 64 * right // chunk
    stores = chunks * (1 + results.saves * len(b))
    staging = min(staging, stores)
    residual, residual_stages = _residual(tile, results.residuals, width, chunk)
    (rows, *parts), scale_bytes = _lanes(tile, _QUANTIZED if quantizes else a, b, windowed)
    raw, stage_bytes = rows, (tile.rows + tile.cols) * tile.depth
    if quantizes:  # One box, which is not swizzled.
        run = 2 * tile.depth
        raw = Lane(_ELEMENTS[a.dtype], 2, tile.rows, stage_bytes, run, 1, run * tile.rows, False, False, a.clipped)
        stage_bytes += raw.box_bytes

    direct = () if fp8 else _instructions(tile, rows, parts, chunk, 256)
    if direct and len(b) == 2 and not tile.swap and b[0] == b[1] and (blocks == 1 or b[0].transposed):
        direct = (Instruction(rows, 0, parts[0], 0, 0, tile.cols // chunk),)  # Up follows gate in memory.
    # A promoted instruction needs its registers twice, and more for a scale on each column.
    widest = 192 if right <= 192 and all(lane.scale_rows != 1 for lane in parts) else 128
    promoted = _instructions(tile, rows, parts, chunk, widest) if fp8 or a.in_planes else ()
    ahead = (tile.roles == 1 or blocks > 1) and tile.rows * tile.cols <= (96 * 128 if tile.roles == 2 else 64 * 144)

    # Triton takes the staging buffers, a row of fp32 for each role to change layouts in, and a little more.
    taken = tile.roles * (staging * 64 * chunk * results.size + 4 * max(chunk, 64)) + 160
    room = (_HALF_SHARED_BYTES if shares_sm else _SHARED_BYTES) - taken
    return Shape(
        roles=tile.roles,
        share=left // tile.roles,
        swap=tile.swap,
        chunk=chunk,
        chunks=chunks,
        a=rows,
        raw=raw,
        b=tuple(parts),
        residual=residual,
        residuals=len(results.residuals) if residual else 0,
        residual_stages=residual_stages,
        direct=direct,
        promoted=promoted,
        in_planes=a.in_planes,
        blocks=blocks,
        ahead=int(ahead),
        turns=bool(promoted) and tile.roles == 2 and (not ahead or blocks * len(promoted) == 2),
        stages=min(room // (stage_bytes + scale_bytes + BARRIER_BYTES.value), _MAX_STAGES),
        stage_bytes=stage_bytes,
        scale_bytes=scale_bytes,
        copies_scales=any(source.scale_block for source in (a, *b)),
        staging=staging,
        stores=stores,
        held=_held(tile, chunk, stores) if results.may_hold and results.size == 2 and not promoted else 0,
    )
