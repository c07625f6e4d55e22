"""The cost model: an estimate of each candidate's time, from the problem's extents alone."""

import functools
import math
from contextvars import ContextVar
from typing import NamedTuple

from ..runtime import Counters, Options
from . import layouts, tiles
from .problem import BLOCK, Problem
from .tiles import Choice, Tile

# Microseconds on an H100, fitted together with the tiles' own costs.
L2_BYTE = 0.081e-6
DRAM_BYTE = 0.348e-6
MERGE = 1.28  # For a split tile,
MERGE_ELEMENT = 0.134e-3  # and for each element of each of its pieces.
BLEND = 4  # The slowest resource decides, softly: this is the order of the norm.

MAX_WAYS = 32
QUANTIZING_ROWS = 16

# While it holds a list, each choice is added to it with its estimate.
trail: ContextVar[list[tuple[Choice, float]] | None] = ContextVar("trail", default=None)


def estimate(tile: Tile, ways: int, m: int, n: int, depth: int, batch: int, size: int, sms: int) -> float:
    """Microseconds for `batch` products of [m, K] and [n, K], where K spans `depth` bytes of `size` each."""
    tile_rows, tile_cols = -(-m // tile.rows), -(-n // tile.cols)
    step, per_tile, launch = tile.cost
    waves = -(-batch * tile_rows * tile_cols * ways // (sms * tile.resident))
    serial = waves * (depth / (128 * ways) * step + per_tile)
    from_l2 = batch * depth * (m * tile_cols + n * tile_rows) * L2_BYTE
    from_dram = batch * ((m + n) * depth + m * n * max(size, 2)) * DRAM_BYTE
    merge = MERGE + ways * min(m, tile.rows) * tile.cols * MERGE_ELEMENT if ways > 1 else 0
    return float(launch + (serial**BLEND + from_l2**BLEND + from_dram**BLEND) ** (1 / BLEND) + merge)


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


@functools.cache
def candidates(kind: Kind) -> tuple[Tile, ...]:
    """The tiles worth estimating."""
    hopper, size, quantizes, gated, scales_each_col, quantizes_result, rows, planes = kind
    table: tuple[Tile, ...] = tiles.PORTABLE[size]
    if hopper:
        table = tiles.HOPPER_QUANTIZING if quantizes else tiles.HOPPER_8 if size == 1 else tiles.HOPPER_16
    if size == 2 and planes:
        table = tuple(t for t in table if t.depth == 128 and not t.swap)
    if gated:  # Each half has to be a block that the tensor cores take.
        table = tuple(t for t in table if t.cols.bit_count() == 1 and t.cols >= (128 if t.swap else 32))
    if quantizes_result:
        table = tiles.widened(table, BLOCK * (1 + gated), hopper)
    elif scales_each_col:
        table = tuple(tile for tile in table if tile.cols < 256)
    snug = min([tile.rows for tile in table if tile.rows >= rows], default=max(tile.rows for tile in table))
    return tuple(tile for tile in table if tile.rows == snug or 64 == tile.rows < snug)


@functools.lru_cache(maxsize=1024)
def _cheapest(kind: Kind, m: int, n: int, depth: int, batch: int, sms: int, may_split: bool) -> Choice:
    best, least = None, math.inf
    for tile in candidates(kind):
        time, ways = estimate(tile, 1, m, n, depth, batch, kind.size, sms), 1
        # Split at most far enough to fill the SMs, and less far where merging would cost more than it gains.
        most = min(sms * tile.resident, Counters.SIZE // 2) // (batch * -(-m // tile.rows) * -(-n // tile.cols))
        if may_split and most > 1 and depth >= 1024:
            gain = depth / 128 * tile.cost.step / (min(m, tile.rows) * tile.cols * MERGE_ELEMENT)
            split = max(2, min(most, depth // 512, MAX_WAYS, round(math.sqrt(gain))))
            if (split_time := estimate(tile, split, m, n, depth, batch, kind.size, sms)) < time:
                time, ways = split_time, split
        if time < least:
            best, least = (tile, ways), time
    assert best is not None
    return Choice(*best)


def choose(problem: Problem, sms: int, options: Options, precision: str = "ieee") -> Choice:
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
    if hopper and size == 2 and layouts.is_transposed(problem.a.values) and not problem.has_row_groups:
        rows = max(rows, 64)  # Shorter tiles would need a copy.
    if problem.a.planes:
        rows, k = max(rows, 64), 6 * k
    kind = Kind(
        hopper,
        size,
        problem.quantizes,
        branches == 2,
        scales_each_col,
        problem.out_scale is not None,
        rows,
        bool(problem.a.planes),
    )
    m += -m % max(rows // 4, 1)  # Neighbouring sizes share an answer.
    chosen = _cheapest(kind, m, n * branches, k * size, batch, sms, not (options.batch_invariant or groups))
    if (notes := trail.get()) is not None:
        notes.append((chosen, estimate(*chosen[:2], m, n * branches, k * size, batch, size, sms)))
    return chosen
