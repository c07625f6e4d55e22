"""Which kernel and which tiles can serve a problem, and the choice among them."""

import functools
import math
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..kernels.planes import PASSES
from ..runtime import Options, TensorSpec
from . import layouts, tiles
from .cost import Extents, Freedom, Side, cheapest
from .problem import BLOCK, Problem
from .tiles import Choice, Tile

QUANTIZING_ROWS = 16

# While it holds a list, each choice is added to it with its estimate.
trail: ContextVar[list[tuple[Choice, float]] | None] = ContextVar("trail", default=None)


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
    extents = Extents(Side(*sizes[0]), Side(*sizes[1]), *sizes[2:])
    return cheapest(candidates(Kind(*traits)), extents, sms, Freedom(*may))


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


def choose(problem: Problem, sms: int, options: Options, precision: str, cols: int = 0) -> Choice:
    """The fastest way to do `problem`, or it and its siblings, which have `cols` columns in all."""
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
    in_step &= not cols or m > 128  # Clusters made siblings of fewer rows up to 30% slower.
    freedom = (
        not (options.batch_invariant or groups),
        hopper and sms % 2 == 0 and in_step and not problem.quantizes,
        not groups,
    )
    m += -m % min(max(rows // 4, 1), 16)  # Neighbouring sizes share an answer.
    sides = _side(problem.a.loaded, m, size), _side(problem.branches[0].b.loaded, cols or n * branches, size)
    found = _cheapest(kind, (*sides, k * size, batch, size), sms, freedom)
    if (notes := trail.get()) is not None:
        notes.append(found)
    return found[0]


def choose_together(problem: Problem, sms: int, options: Options, precision: str, widths: tuple[int, ...]) -> Choice:
    """For one of several products of `widths` columns that run beside each other, and so share the SMs."""
    cols = sum(widths)
    while True:
        chosen = choose(problem, sms, options, precision, cols)
        tile, cluster = chosen.tile, chosen.cluster
        unit = tile.cols * cluster // math.gcd(cluster, -(-problem.extents[0] // tile.rows))
        covered = sum(width + -width % unit for width in widths)  # No tile or cluster spans two products.
        if covered < cols + tile.cols:
            return chosen
        cols = covered
