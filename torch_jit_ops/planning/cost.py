"""The cost model: an estimate of each candidate's time, from the problem's extents alone."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..kernels.groups import BAND
from ..runtime import Counters
from .tiles import Choice, Tile

# Microseconds on an H100, fitted together with the tiles' own costs.
L2_RUN = 8.00e-6  # For a run of memory that is a whole cache line.
PARTIAL, STRADDLING = 1.67, 2.19  # The same for any other, in those units, and for its reaching into a second line.
SHARED = 0.38  # A factor on these each time that the blocks which share the run double,
SCATTERED = 1.64  # and one on b's where they share a: the GPU merges reads of one line only from SMs near each other.
CLUSTER = 0.25  # To start blocks in clusters.
ORDER_PAYS = 12  # A shorter product loses more by starting late than it gains.
STRANDED = 12  # SMs that clusters of four leave idle, as none spans two GPCs.
DRAM_BYTE, RESULT_BYTE = 0.308e-6, 0.275e-6
UNPAIRED = 1.10  # A factor on these for few rows. Without pairs, they now and then take a third longer.
CROWDED = 0.3  # The share by which FP8 steps slow down where two blocks of one launch may land on one SM.
IDLE = 0.27  # The share of an idle SM's time that the others gain, through power and bandwidth.

MAX_WAYS = 32
TALL_BAND = 4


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
    clusters: bool
    reorders: bool


def _traffic(side: Side, tile_rows: int) -> float:
    """What it costs L2 to deliver 128 bytes of K of all of an operand's rows, in whole cache lines."""
    rows, transposed, alignment = side
    run = math.gcd(2 * tile_rows, 128) if transposed else 128
    count = 64 * -(-2 * rows // run) if transposed else rows
    if run == alignment == 128:
        return count
    return count * (PARTIAL + STRADDLING * max(min(run, 2 * rows if transposed else run) - alignment, 0) / 128)


def _from_dram(extents: Extents) -> float:
    """Microseconds to read both operands once and write the result."""
    a, b, depth, batch, size = extents
    return batch * ((a.rows + b.rows) * depth * DRAM_BYTE + a.rows * b.rows * max(size, 2) * RESULT_BYTE)


def estimate(tile: Tile, ways: int, extents: Extents, sms: int, freedom: Freedom) -> tuple[float, Choice]:
    """Microseconds, and the order and clusters that they are for."""
    (a, b, depth, batch, size), (step, per_tile, launch) = extents, tile.cost
    m, n = a.rows, b.rows
    tile_rows, tile_cols = -(-m // tile.rows), -(-n // tile.cols)
    count = batch * tile_rows * tile_cols * ways
    rounds = count / (sms * tile.resident)
    waves, steps = math.ceil(rounds), -(-depth // (tile.depth * ways)) * tile.depth / 128
    serial = (steps * step + per_tile) * (waves - IDLE * (waves - rounds))
    if tile.shares_sm and size == 1 and rounds <= 1 and freedom.reorders:
        launch += CROWDED * rounds * steps * step
    from_dram = _from_dram(extents)
    unit = batch * depth / 128 * L2_RUN
    of_a, of_b = _traffic(a, tile.rows) * tile_cols * unit, _traffic(b, tile.cols) * tile_rows * unit

    def blend(from_l2: float, from_dram: float) -> float:  # The slowest, softly.
        return launch + math.sqrt(math.hypot(serial * serial, from_l2 * from_l2, from_dram * from_dram))

    # A wave should take whole rows of a tall product, so that a is read from DRAM once.
    band = TALL_BAND if freedom.reorders and m > n and tile_cols <= BAND.value else BAND.value
    erratic = freedom.clusters and (tile.rows <= 32 or tile.shares_sm)
    alone = blend(of_a + of_b, from_dram * (UNPAIRED if erratic else 1))
    if ways > 1:
        once, each = tile.merge
        return alone + once + ways * min(m, tile.rows) * tile.cols * each, Choice(tile, ways, 1, band)
    best = alone, Choice(tile, 1, 1, band)
    if not freedom.clusters:
        return best
    height, one_wave = min(tile_rows, band), rounds <= 1 and tile_rows > 1 and freedom.reorders
    # A single wave lasts as long as its slowest pair, and an odd height leaves some pairs nothing to share.
    in_pairs = 0 if one_wave and height % 2 else (height & -2) / height
    clusters = [(2, SHARED, 1 - (1 - SHARED) * in_pairs)]
    if one_wave and not erratic and count <= (sms - STRANDED) & -4:
        clusters.append((4, SHARED**2, SHARED**2))
    for blocks, share_of_a, share_of_b in clusters:
        from_l2 = with_b = of_a + of_b * share_of_b
        if tile_rows == 1 or (a.transposed and freedom.reorders):
            from_l2 = min(with_b, of_a * share_of_a + of_b * (SCATTERED if tile_rows > 1 else 1))
        if (time := CLUSTER + blend(from_l2, from_dram)) < best[0]:
            best = time, Choice(tile, 1, blocks, band, blocks if from_l2 < with_b else 1)
    # Blocks that start early take whichever SM is free. Where L2 has much to merge, order gains more than pairs do.
    time, chosen = best
    bound_by_l2 = one_wave and tile_rows >= 4 and tile.rows * tile.cols <= 128 * 96 and time > ORDER_PAYS
    if bound_by_l2 and chosen.cluster < 4 and chosen.across == 1:
        return time, Choice(tile, 1, 1, band, in_order=True)
    return best


def _options(table: Sequence[Tile], extents: Extents, sms: int, splits: bool) -> Iterator[tuple[float, int, int]]:
    """A time that its estimate cannot be under, a tile's number, and into how many pieces it is cut."""
    (m, *_), (n, *_), depth, batch, _ = extents
    from_dram = _from_dram(extents) ** 4
    for index, tile in enumerate(table):
        count, room = batch * -(-m // tile.rows) * -(-n // tile.cols), sms * tile.resident
        step, per_tile, launch = tile.cost
        work = step * depth / 128
        serial = (count / room * IDLE + -(-count // room) * (1 - IDLE)) * (work + per_tile)
        yield launch + (serial**4 + from_dram) ** 0.25, index, 1
        # Split at most far enough to fill the SMs, and less far where merging would cost more than it gains.
        most = min(room, Counters.SIZE // 2) // count
        if most > 1 and splits and depth >= 1024 and (tile.rows * tile.cols).bit_count() == 1:
            once, each = tile.merge
            piece = min(m, tile.rows) * tile.cols * each
            ways = max(2, min(most, depth // 512, MAX_WAYS, round(math.sqrt(work / piece))))
            yield launch + once + ways * piece + ((work / ways * (1 - IDLE)) ** 4 + from_dram) ** 0.25, index, ways


def cheapest(table: Sequence[Tile], extents: Extents, sms: int, freedom: Freedom) -> tuple[Choice, float]:
    """The best choice among the tiles of `table`, and its estimate."""
    best, least = None, math.inf
    for bound, index, ways in sorted(_options(table, extents, sms, freedom.splits)):
        if bound >= least:
            break
        time, chosen = estimate(table[index], ways, extents, sms, freedom)
        if time < least:
            best, least = chosen, time
    assert best is not None
    return best, least
