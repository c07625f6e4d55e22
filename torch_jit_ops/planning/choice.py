"""The cost model: an estimate of each candidate's time, from the problem's extents alone."""

import functools
import math
from contextvars import ContextVar
from typing import NamedTuple

from ..kernels.groups import BAND
from ..kernels.planes import PASSES
from ..runtime import Counters, Options
from . import layouts, tiles
from .problem import BLOCK, Problem
from .tiles import Choice, Tile

# Microseconds on an H100, fitted together with the tiles' own costs.
L2_BYTE = 0.0666e-6
PAIRED, RAGGED = 0.80, 2.05  # Factors on that: for blocks that share loads, and for rows that straddle cache lines.
DRAM_BYTE, RESULT_BYTE = 0.312e-6, 0.110e-6
MERGE = 0.83  # For a split tile,
MERGE_ELEMENT = 0.190e-3  # and for each element of each of its pieces.
IDLE = 0.29  # The share of an idle SM's time that the others gain, through power and bandwidth.
# A pair costs about half a microsecond to start. It pays from these times on, with several rows of tiles or one.
PAIRS_FROM, WIDE_PAIRS_FROM = 8, 33

MAX_WAYS = 32
QUANTIZING_ROWS = 16

# While it holds a list, each choice is added to it with its estimate.
trail: ContextVar[list[tuple[Choice, float]] | None] = ContextVar("trail", default=None)


class Extents(NamedTuple):
    """`batch` products of [m, K] and [n, K], where K spans `depth` bytes of `size` each."""

    m: int
    n: int
    depth: int
    batch: int
    size: int


class Freedom(NamedTuple):
    """What a plan may do with its tiles."""

    splits: bool
    pairs: bool
    reorders: bool


def estimate(tile: Tile, ways: int, extents: Extents, sms: int, freedom: Freedom) -> tuple[float, Choice]:
    """Microseconds, and the order and pairing that they are for."""
    (m, n, depth, batch, size), (step, per_tile, launch) = extents, tile.cost
    tile_rows, tile_cols = -(-m // tile.rows), -(-n // tile.cols)
    rounds = batch * tile_rows * tile_cols * ways / (sms * tile.resident)
    waves, steps = math.ceil(rounds), -(-depth // (tile.depth * ways)) * tile.depth / 128
    serial = (steps * step + per_tile) * (waves - IDLE * (waves - rounds))
    from_l2 = batch * depth * (m * tile_cols + n * tile_rows) * L2_BYTE * (RAGGED if depth % 128 else 1)
    from_dram = batch * ((m + n) * depth * DRAM_BYTE + m * n * max(size, 2) * RESULT_BYTE)

    # Neighbouring blocks should have the larger operand in common, and a pair needs an even number of them.
    tall, length = freedom.reorders and m > n and tile_cols <= BAND.value, launch + max(serial, from_l2, from_dram)
    if tall or tile_rows == 1:
        paired = length > WIDE_PAIRS_FROM and (waves > 1 or not tall)
    else:
        paired = length > PAIRS_FROM and (tile_rows % 2 == 0 or tile_rows > 8)
    paired = paired and freedom.pairs and ways == 1
    from_l2 *= PAIRED if paired else 1

    merge = MERGE + ways * min(m, tile.rows) * tile.cols * MERGE_ELEMENT if ways > 1 else 0
    blend = math.sqrt(math.hypot(serial * serial, from_l2 * from_l2, from_dram * from_dram))  # The slowest, softly.
    return launch + blend + merge, Choice(tile, ways, paired, 1 if tall else BAND.value)


def is_hopper(problem: Problem, options: Options) -> bool:
    return problem.out.target.arch == 90 and not options.portable


def runs_on_hopper(problem: Problem, options: Options, precision: str) -> bool:
    """Whether the Gluon kernel applies. Small operands that TMA cannot read are not worth a copy."""
    k = problem.extents[2]
    a, b = problem.a.loaded, problem.branches[0].b.loaded
    if not is_hopper(problem, options) or k == 0:
        return False
    if a.dtype.itemsize > 2 and (precision != "tf32" or problem.groups):
        return False
    return options.batch_invariant or problem.out.numel() * k > 2**24 or all(map(layouts.tma_reads, (a, b)))


def quantizes_in_place(problem: Problem) -> bool:
    """Whether the product's own launch should quantise `a`. Every block has to read all of it."""
    return problem.out.numel() // problem.out.shape[-1] <= QUANTIZING_ROWS


class Kind(NamedTuple):
    """What decides which tiles can serve a problem."""

    hopper: bool
    size: int  # Bytes in an element of b.
    quantizes: bool
    gated: bool
    scales_each_col: bool  # In every step, which takes the registers of the widest tiles.
    quantizes_result: bool  # In blocks of 128 columns.
    rows: int  # The power of two that holds the problem's rows, or 128.
    planes: bool = False
    row_unit: int = 16  # Of swapped tiles with many rows, or 0 where they do not apply.
    col_unit: int = 16  # Of a branch's share of other tiles.


def _suits_hopper(tile: Tile, kind: Kind) -> bool:
    width = tile.cols // (1 + kind.gated)
    if kind.planes and (tile.swap or tile.depth != 128):
        return False
    if not tile.swap:
        return width % kind.col_unit == 0
    return width >= 64 if tile.rows < 64 else kind.row_unit > 0 and tile.rows % kind.row_unit == 0 and not kind.gated


@functools.cache
def candidates(kind: Kind) -> tuple[Tile, ...]:
    """The tiles worth estimating, the largest first."""
    table: tuple[Tile, ...]
    if kind.hopper:
        table = tiles.HOPPER_QUANTIZING if kind.quantizes else tiles.HOPPER_8 if kind.size == 1 else tiles.HOPPER_16
        table = tuple(tile for tile in table if _suits_hopper(tile, kind))
    else:
        table = tiles.PORTABLE_PLANES if kind.planes else tiles.PORTABLE[kind.size]
        table = tuple(tile for tile in table if not kind.gated or tile.cols >= (128 if tile.swap else 32))
    if kind.quantizes_result:
        table = tiles.widened(table, BLOCK * (1 + kind.gated), kind.hopper)
    elif kind.scales_each_col:
        table = tuple(tile for tile in table if tile.cols <= 192)
    snug = min([tile.rows for tile in table if tile.rows >= kind.rows], default=max(tile.rows for tile in table))
    fitting = [tile for tile in table if (tile.rows >= 64 if snug > 64 else tile.rows == snug)]
    return tuple(sorted(fitting, key=lambda tile: -tile.rows * tile.cols))


@functools.lru_cache(maxsize=1024)
def _cheapest(kind: Kind, extents: Extents, sms: int, freedom: Freedom) -> tuple[Choice, float]:
    (m, n, depth, batch, _), best, least = extents, None, math.inf
    for tile in candidates(kind):
        count, room = batch * -(-m // tile.rows) * -(-n // tile.cols), sms * tile.resident
        if (count / room * IDLE + -(-count // room) * (1 - IDLE)) * tile.cost.step * depth / 128 < least:
            time, chosen = estimate(tile, 1, extents, sms, freedom)
            if time < least:
                best, least = chosen, time
        # Split at most far enough to fill the SMs, and less far where merging would cost more than it gains.
        most = min(room, Counters.SIZE // 2) // count
        if most > 1 and freedom.splits and depth >= 1024 and (tile.rows * tile.cols).bit_count() == 1:
            gain = depth / 128 * tile.cost.step / (min(m, tile.rows) * tile.cols * MERGE_ELEMENT)
            ways = max(2, min(most, depth // 512, MAX_WAYS, round(math.sqrt(gain))))
            time, chosen = estimate(tile, ways, extents, sms, freedom)
            if time < least:
                best, least = chosen, time
    assert best is not None
    return best, least


def _units(problem: Problem, size: int) -> tuple[int, int]:
    """A transposed operand moves in runs of 32 rows or more, and narrow chunks suit only TMA's stores."""
    turned_b = any([layouts.is_transposed(b.loaded) for b, _, _ in problem.branches])
    irregular = problem.groups is not None or not layouts.tma_writes(problem.out)
    swaps = size == 2 == problem.out.dtype.itemsize and not (irregular or problem.residual)
    return swaps * (32 if layouts.is_transposed(problem.a.loaded) else 16), 32 if turned_b or irregular else 16


def choose(problem: Problem, sms: int, options: Options, precision: str) -> Choice:
    m, n, k = problem.extents
    size, branches = problem.branches[0].b.loaded.dtype.itemsize, len(problem.branches)
    scales_each_col = size == 1 and any([b.stepped and b.block < BLOCK for b, _, _ in problem.branches])
    hopper = runs_on_hopper(problem, options, precision)
    groups, batch, most_rows = problem.groups, math.prod(problem.out.shape[:-2]), m
    if groups and groups.along_k:
        k = math.ceil(groups.expected)
    elif groups:  # Tall tiles cost small groups little, as memory bounds them, while short ones cost large groups much.
        batch, most_rows = groups.likely_filled, min(math.ceil(3 * groups.expected), groups.largest)
        m = math.ceil(groups.expected)
    rows = min(1 << (most_rows - 1).bit_length(), 128)
    if problem.a.planes:
        k *= PASSES.value
    traits = problem.quantizes, branches == 2, scales_each_col, problem.out_scale is not None
    kind = Kind(hopper, size, *traits, rows, precision == "planes", *_units(problem, size))
    in_step = not groups or (problem.has_row_groups and m >= 1024 and not problem.sources)
    freedom = Freedom(
        not (options.batch_invariant or groups),
        hopper and sms % 2 == 0 and in_step and not problem.quantizes,
        not groups,
    )
    m += -m % min(max(rows // 4, 1), 16)  # Neighbouring sizes share an answer.
    found = _cheapest(kind, Extents(m, n * branches, k * size, batch, size), sms, freedom)
    if (notes := trail.get()) is not None:
        notes.append(found)
    return found[0]
