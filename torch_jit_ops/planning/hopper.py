"""The launch of the Hopper kernel: how a tile divides into parts, chunks and stages."""

import functools

from ..kernels.arguments import Handover, HopperShape, Operand
from ..kernels.hopper.kernel import hopper_gemm
from ..runtime import Int, Launch
from . import arguments, layouts
from .problem import Problem
from .tiles import Choice, HopperTile

_SHARED_BYTES = 227 * 1024
_HALF_SHARED_BYTES = 113 * 1024  # The driver keeps 1 KiB for each of the two blocks.
_RESERVED_BYTES = 512  # For barriers and alignment.
_MAX_STAGES = 16


@functools.cache
def _widths(cols: int, gated: bool, fp8: bool) -> tuple[int, ...]:
    """A branch's parts. Gluon's blocks are powers of two, and an FP8 part needs its registers twice."""
    cols //= 1 + gated
    return (128, 128) if fp8 and cols == 256 else tuple(bit for bit in (256, 128, 64, 32, 16) if cols & bit)


@functools.cache
def _shape(
    tile: HopperTile, widths: tuple[int, ...], size: int, out_size: int, scales: int, quantizes: bool
) -> HopperShape:
    """`scales` is 0 where the main loop copies none, 2 where b has one for each row, and 1 otherwise."""
    chunk, staging = (widths[0], 0) if tile.swap else (min(128 // out_size, *widths), 2)
    if widths == (128,) == (tile.cols,) and tile.roles == 2 and out_size == 2:  # Measured: up to 10% faster.
        chunk, staging = 128, 1
    depth = 128 if size == 1 else tile.depth
    stage = depth * (tile.rows * (3 if quantizes else 1) + tile.cols)
    stage += 4 * (tile.rows + (tile.cols if scales == 2 else tile.cols // chunk)) * (size == 1)
    room = (_HALF_SHARED_BYTES if tile.shares_sm else _SHARED_BYTES) - _RESERVED_BYTES
    stages = min((room - staging * tile.rows * chunk * out_size) // stage, _MAX_STAGES)
    return HopperShape(tile.roles, tile.swap, chunk, stages, depth * tile.cols, scales > 0, staging)


def _a(problem: Problem, tile: HopperTile, depth: int) -> Operand:
    tiled, edge = layouts.tiled(problem.a.values, tile.rows, depth), None
    if not tiled.transposed.value:
        rows = problem.out.shape[-2] % tile.rows
        edge = tiled.map._replace(rows=rows + -rows % (tile.rows // 8))
    return arguments.operand(problem.a, False, tiled, edge, problem.quantizes)


def _handover(choice: Choice, fp8: bool) -> Handover:
    """A split tile ends with a merge, during which the next kernel has time to start and to prefetch."""
    prefetch, lead = (48 * 1024, 0) if choice.ways > 1 else (96 * 1024 * fp8, 8)
    return Handover(Int(prefetch // choice.tile.cols), Int(lead))


def launch(problem: Problem, choice: Choice, tile: HopperTile, sms: int) -> Launch:
    out, branches, depth = problem.out, problem.branches, arguments.step_depth(problem, tile)
    size = branches[0].b.values.dtype.itemsize
    widths = _widths(tile.cols, len(branches) == 2, size == 1)
    scales = max([problem.a.stepped, *[b.stepped * (1 + (b.block == 1)) for b, _, _ in branches]])
    shape = _shape(tile, widths, size, out.dtype.itemsize, scales, problem.quantizes)
    by_tma = shape.staging and layouts.tma_writes(out) and all(layouts.tma_writes(x) for _, _, x in branches if x)
    block = (tile.rows // tile.roles, shape.chunk) if by_tma else None
    prefetches = tile.shares_sm and not any(layouts.is_transposed(b.values) for b, _, _ in branches)

    parts = []
    for branch in branches:
        offset = 0
        for width in widths:
            b = arguments.operand(branch.b, prefetches, layouts.tiled(branch.b.values, width, depth))
            parts.append(arguments.part(branch, b, offset, width, block))
            offset += width
    product = arguments.product(problem, _a(problem, tile, depth), parts, block)
    schedule, count = arguments.schedule(problem, choice, pointers=False)
    handover = _handover(choice, size == 1) if prefetches else None
    registers = 80 if problem.quantizes else 128 if tile.shares_sm else 168  # On average over the warps.
    return Launch(hopper_gemm, min(count, sms), (product, schedule, handover), maxnreg=registers, dependent=True, SHAPE=shape)
