"""The cost model: an estimate of each candidate's time, from the problem's extents alone."""

import functools
import math
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..kernels.groups import BAND
from ..kernels.planes import PASSES
from ..runtime import Counters, Options, TensorSpec
from . import layouts, tiles
from .problem import BLOCK, Problem
from .tiles import Choice, Tile

# Microseconds on an H100, fitted together with the tiles' own costs.
L2_RUN = 8.1e-6  # For a run of memory that is a whole cache line.
PARTIAL, STRADDLING = 1.54, 2.11  # The same for any other, in those units, and for its reaching into a second line.
SHARED = 0.41  # A factor on these where a pair of blocks shares the run,
PAIR = 0.43  # and what a pair costs to start.
DRAM_BYTE, RESULT_BYTE = 0.316e-6, 0.096e-6
MERGE = 1.32  # For a split tile,
MERGE_ELEMENT = 0.212e-3  # and for each element of each of its pieces.
IDLE = 0.24  # The share of an idle SM's time that the others gain, through power and bandwidth.

MAX_WAYS = 32
TALL_BAND = 4
QUANTIZING_ROWS = 16

# While it holds a list, each choice is added to it with its estimate.
trail: ContextVar[list[tuple[Choice, float]] | None] = ContextVar("trail", default=None)


class Side(NamedTuple):
    """An operand's rows, whether its memory runs along them, and the bytes to which its runs are aligned."""

    rows: int
    transposed: bool
    alignment: int


class Extents(NamedTuple):
    """`batch` products of `a` and `b`, where K spans `depth` bytes of `size` each."""

    a: Side
    b: Side
    depth: int
    batch: int
    size: int


class Freedom(NamedTuple):
    """What a plan may do with its tiles."""

    splits: bool
    pairs: bool
    reorders: bool


def _traffic(side: Side, tile_rows: int) -> float:
    """What it costs L2 to deliver 128 bytes of K of all of an operand's rows, in whole cache lines."""
    rows, transposed, alignment = side
    run = math.gcd(2 * tile_rows, 128) if transposed else 128
    count = 64 * -(-2 * rows // run) if transposed else rows
    if run == alignment == 128:
        return count
    return count * (PARTIAL + STRADDLING * max(min(run, 2 * rows if transposed else run) - alignment, 0) / 128)


def estimate(tile: Tile, ways: int, extents: Extents, sms: int, freedom: Freedom) -> tuple[float, Choice]:
    """Microseconds, and the order and pairing that they are for."""
    (a, b, depth, batch, size), (step, per_tile, launch) = extents, tile.cost
    m, n = a.rows, b.rows
    tile_rows, tile_cols = -(-m // tile.rows), -(-n // tile.cols)
    rounds = batch * tile_rows * tile_cols * ways / (sms * tile.resident)
    waves, steps = math.ceil(rounds), -(-depth // (tile.depth * ways)) * tile.depth / 128
    serial = (steps * step + per_tile) * (waves - IDLE * (waves - rounds))
    from_dram = batch * ((m + n) * depth * DRAM_BYTE + m * n * max(size, 2) * RESULT_BYTE)
    unit = batch * depth / 128 * L2_RUN
    of_a, of_b = _traffic(a, tile.rows) * tile_cols * unit, _traffic(b, tile.cols) * tile_rows * unit

    def blend(from_l2: float) -> float:  # The slowest, softly.
        return launch + math.sqrt(math.hypot(serial * serial, from_l2 * from_l2, from_dram * from_dram))

    # A wave should take whole rows of a tall product, so that a is read from DRAM once.
    band = TALL_BAND if freedom.reorders and m > n and tile_cols <= BAND.value else BAND.value
    alone = blend(of_a + of_b)
    if ways > 1:
        return alone + MERGE + ways * min(m, tile.rows) * tile.cols * MERGE_ELEMENT, Choice(tile, ways, False, band)
    height = min(tile_rows, band)
    shared_a, shared_b = (
        of_a * (tile_rows == 1 or (a.transposed and freedom.reorders)) * (tile_cols & -2) / tile_cols,
        of_b * (height & -2) / height,
    )
    paired = PAIR + blend(of_a + of_b - (1 - SHARED) * max(shared_a, shared_b))
    if freedom.pairs and paired < alone:
        return paired, Choice(tile, 1, True, band, shared_a > shared_b)
    return alone, Choice(tile, 1, False, band)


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
def _cheapest(traits: tuple[Any, ...], sizes: tuple[Any, ...], sms: int, may: tuple[bool, ...]) -> tuple[Choice, float]:
    """Takes the members of a `Kind`, `Extents` and `Freedom`: naming them costs more than finding the answer."""
    kind, extents, freedom = Kind(*traits), Extents(Side(*sizes[0]), Side(*sizes[1]), *sizes[2:]), Freedom(*may)
    ((m, *_), (n, *_), depth, batch, size), best, least = extents, None, math.inf
    from_dram = batch * ((m + n) * depth * DRAM_BYTE + m * n * max(size, 2) * RESULT_BYTE)
    for tile in candidates(kind):
        count, room = batch * -(-m // tile.rows) * -(-n // tile.cols), sms * tile.resident
        step, per_tile, launch = tile.cost
        serial = (count / room * IDLE + -(-count // room) * (1 - IDLE)) * (step * depth / 128 + per_tile)
        if launch + (serial**4 + from_dram**4) ** 0.25 < least:  # No estimate of this tile can be lower.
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


def _side(operand: TensorSpec, rows: int, size: int) -> tuple[int, bool, int]:
    """Only 16-bit operands stay transposed. One that is not aligned is likely to be copied to whole cache lines."""
    transposed = layouts.is_transposed(operand)
    alignment = math.gcd(operand.strides[-1 if transposed else -2] * operand.dtype.itemsize, 128)
    return (rows, False, 128) if transposed and size != 2 else (rows, transposed, alignment if alignment >= 16 else 128)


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
    kind = hopper, size, *traits, rows, precision == "planes", *_units(problem, size)
    in_step = not groups or (problem.has_row_groups and m >= 1024 and not problem.sources)
    freedom = (
        not (options.batch_invariant or groups),
        hopper and sms % 2 == 0 and in_step and not problem.quantizes,
        not groups,
    )
    m += -m % min(max(rows // 4, 1), 16)  # Neighbouring sizes share an answer.
    sides = _side(problem.a.loaded, m, size), _side(problem.branches[0].b.loaded, n * branches, size)
    found = _cheapest(kind, (*sides, k * size, batch, size), sms, freedom)
    if (notes := trail.get()) is not None:
        notes.append(found)
    return found[0]
