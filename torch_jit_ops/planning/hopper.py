"""The launch of the Hopper kernel: how a tile divides into parts, chunks and stages."""

import functools

from ..kernels.arguments import Handover, HopperShape, Operand, Tiled
from ..kernels.hopper.kernel import hopper_gemm
from ..runtime import Int, Launch, Packed, TensorMap
from . import arguments, layouts
from .problem import BLOCK, Branch, Problem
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
    tile: HopperTile, widths: tuple[int, ...], size: int, out_size: int, scales: int, quantizes: bool, shares_sm: bool
) -> HopperShape:
    """`scales` is 0 where the main loop copies none, 2 where b has one for each row, and 1 otherwise."""
    chunk, staging = (widths[0], 0) if tile.swap else (min(128 // max(out_size, 2), *widths), 2)
    if widths == (128,) == (tile.cols,) and tile.roles == 2 and out_size == 2:  # Measured: up to 10% faster.
        chunk, staging = 128, 1
    depth = 128 if size == 1 else tile.depth
    stage = depth * (tile.rows * (3 if quantizes else 1) + tile.cols)
    stage += 4 * (tile.rows + (tile.cols if scales == 2 else tile.cols // chunk)) * (size == 1)
    room = (_HALF_SHARED_BYTES if shares_sm else _SHARED_BYTES) - _RESERVED_BYTES
    stages = min((room - staging * tile.rows * chunk * out_size) // stage, _MAX_STAGES)
    return HopperShape(tile.roles, tile.swap, chunk, stages, depth * tile.cols, scales > 0, staging)


def _a(problem: Problem, tile: HopperTile, depth: int, windowed: bool) -> Operand:
    tiled, edge = (layouts.windowed if windowed else layouts.tiled)(problem.a.values, tile.rows, depth), None
    if not (tiled.transposed.value or problem.has_row_groups):
        m = problem.out.shape[-2]
        whole, rest = divmod(m + -m % (tile.rows // 8), tile.rows)
        edge = TensorMap(tiled.map.tensor, tiled.map.block, rest)
        if not whole:
            tiled = Tiled(TensorMap(edge.tensor, edge.block, 0), *tiled[1:])
    return arguments.operand(problem.a, problem.sources is not None, tiled, edge, problem.quantizes, problem.sources)


@functools.cache
def _handover(split: bool, fp8: bool, cols: int) -> Packed:
    """A split tile ends with a merge, during which the next kernel has time to start and to prefetch."""
    prefetch, lead = (48 * 1024, 0) if split else (96 * 1024 * fp8, 8)
    return Packed(Handover(Int(prefetch // cols), Int(lead)))


@functools.lru_cache(maxsize=256)  # A weight comes again with each new batch size.
def _parts(
    branches: tuple[Branch, ...],
    widths: tuple[int, ...],
    depth: int,
    pointers: bool,
    windowed: bool,
    block: arguments.Block | None,
) -> Packed:
    parts = []
    for branch in branches:
        for i, width in enumerate(widths):
            b = arguments.operand(
                branch.b, pointers, (layouts.windowed if windowed else layouts.tiled)(branch.b.values, width, depth)
            )
            parts.append(arguments.part(branch, b, sum(widths[:i]), width, block))
    return Packed(tuple(parts))


def launch(problem: Problem, choice: Choice, tile: HopperTile, sms: int) -> Launch:
    out, branches, depth = problem.out, problem.branches, arguments.step_depth(problem, tile)
    size, quantizes = branches[0].b.values.dtype.itemsize, problem.quantizes
    widths = _widths(tile.cols, len(branches) == 2, size == 1)
    scales = size == 1 and max([problem.a.stepped, *[b.stepped * (1 + (b.block < BLOCK)) for b, _, _ in branches]])
    schedule, count = arguments.schedule(problem, choice, pointers=False)
    # With more work than SMs, some would get two blocks of this launch, and others none.
    shares_sm = tile.shares_sm and count <= sms and not problem.groups
    shape = _shape(tile, widths, size, out.dtype.itemsize, scales, quantizes, shares_sm)
    written = [out, *[saved for _, _, saved in branches if saved]]
    by_tma = shape.staging and all(map(layouts.tma_writes, written))
    if cut := problem.has_row_groups:
        by_tma = by_tma and all(map(layouts.has_windows, written))
    block = arguments.Block(tile.rows // shape.roles, shape.chunk, cut) if by_tma else None
    prefetches = shares_sm and not any([layouts.is_transposed(b.values) for b, _, _ in branches])

    windowed = schedule.k_bounds is not None and schedule.starts_anywhere.value
    product = arguments.product(
        problem, _a(problem, tile, depth, windowed), _parts(branches, widths, depth, prefetches, windowed, block), block
    )
    handover = _handover(choice.ways > 1, size == 1, tile.cols) if prefetches else None
    registers = 80 if quantizes else 128 if shares_sm else 168  # On average over the warps.
    return Launch(
        hopper_gemm, min(count, sms), (product, schedule, handover), maxnreg=registers, dependent=True, SHAPE=shape
    )
