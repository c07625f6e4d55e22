"""The kernel configurations that the planner chooses among, each with what it costs.

The times are microseconds on an H100, fitted to sweeps over random shapes.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..kernels.groups import BAND


class Cost(NamedTuple):
    step: float  # For each 128 bytes of K, where memory keeps up.
    tile: float  # For each tile, mostly its epilogue.
    launch: float


@dataclass(frozen=True, eq=False)
class Tile:
    """A block's share of the result. For a gated product, half of `cols` are gate and half are up."""

    rows: int
    cols: int
    cost: Cost = field(repr=False)
    depth: int = 128  # Bytes of K in a step.
    resident: int = 1  # Blocks that share an SM at these costs.

    @property
    def swap(self) -> bool:
        """Whether b is the tensor cores' left operand, which takes at least 64 rows."""
        return self.rows < 64 <= self.cols


@dataclass(frozen=True, eq=False)
class HopperTile(Tile):
    shares_sm: bool = False  # Leaves room for the next kernel's block to start beside it.

    @property
    def swap(self) -> bool:
        """Also for any height that is not whole instructions: the right operand may have any multiple of 8 rows."""
        return self.rows not in (64, 128)

    @property
    def roles(self) -> int:
        return 2 if self.rows > 32 and (self.cols if self.swap else self.rows) > 64 else 1


@dataclass(frozen=True, eq=False)
class PortableTile(Tile):
    warps: int = 4
    stages: int = 4


class Overlap(NamedTuple):
    """Whether a product needs nothing from the one before it, and whether the next needs nothing from it."""

    previous: bool
    next: bool


ALONE = Overlap(False, False)


class Choice(NamedTuple):
    """A tile, into how many pieces it is cut along K, and how blocks go over the tiles."""

    tile: Tile
    ways: int = 1
    paired: bool = False  # Neighbouring blocks share their loads.
    band: int = BAND.value  # Rows of tiles that are visited together.
    across: bool = False  # Neighbours have a in common, and not b.


HOPPER_16 = (
    HopperTile(8, 64, Cost(0.073, 0.25, 1.74), 256),
    HopperTile(16, 64, Cost(0.073, 0.25, 1.74), 256),
    HopperTile(32, 64, Cost(0.093, 0.34, 1.40), 256),
    HopperTile(8, 64, Cost(0.107, 0.59, 1.41), 256, shares_sm=True),
    HopperTile(16, 64, Cost(0.107, 0.59, 1.41), 256, shares_sm=True),
    HopperTile(8, 128, Cost(0.152, 0.33, 1.89)),
    HopperTile(16, 128, Cost(0.152, 0.33, 1.89)),
    HopperTile(32, 128, Cost(0.187, 0.46, 1.83)),
    HopperTile(64, 32, Cost(0.084, 0.78, 1.24), 256),
    HopperTile(64, 48, Cost(0.111, 0.44, 1.39), 256),
    HopperTile(64, 64, Cost(0.131, 0.28, 1.54), 256),
    HopperTile(64, 64, Cost(0.183, 0.48, 1.17), shares_sm=True),
    HopperTile(64, 96, Cost(0.184, 0.34, 1.52), 256),
    HopperTile(64, 128, Cost(0.218, 0.42, 1.59)),
    HopperTile(96, 64, Cost(0.147, 0.59, 1.52)),
    HopperTile(160, 64, Cost(0.229, 0.64, 1.44)),
    HopperTile(128, 64, Cost(0.182, 0.90, 1.39)),
    HopperTile(128, 80, Cost(0.234, 0.73, 1.47)),
    HopperTile(128, 96, Cost(0.252, 1.07, 1.25)),
    HopperTile(128, 128, Cost(0.348, 0.91, 1.29)),
    HopperTile(128, 144, Cost(0.373, 1.39, 1.38)),
    HopperTile(128, 160, Cost(0.403, 1.14, 1.95)),
    HopperTile(128, 176, Cost(0.442, 1.67, 1.80)),
    HopperTile(128, 192, Cost(0.478, 1.06, 2.15)),
    HopperTile(128, 224, Cost(0.540, 1.59, 2.21)),
    HopperTile(128, 256, Cost(0.615, 1.53, 2.28)),
    HopperTile(80, 128, Cost(0.242, 0.81, 1.54)),
    HopperTile(96, 128, Cost(0.278, 0.84, 1.32)),
    HopperTile(112, 128, Cost(0.321, 0.85, 1.39)),
    HopperTile(144, 128, Cost(0.387, 1.08, 1.39)),
    HopperTile(160, 128, Cost(0.420, 1.15, 1.25)),
    HopperTile(208, 128, Cost(0.510, 1.80, 1.67)),
    HopperTile(224, 128, Cost(0.547, 1.84, 1.43)),
    HopperTile(240, 128, Cost(0.577, 2.09, 1.66)),
    HopperTile(144, 256, Cost(0.709, 2.11, 1.55)),
    HopperTile(160, 256, Cost(0.777, 2.21, 1.88)),
)

HOPPER_8 = (
    HopperTile(8, 64, Cost(0.115, 0.20, 1.68), 256),
    HopperTile(16, 64, Cost(0.115, 0.20, 1.68), 256),
    HopperTile(32, 64, Cost(0.124, 0.23, 1.68), 256),
    HopperTile(8, 64, Cost(0.106, 0.42, 1.42), 256, shares_sm=True),
    HopperTile(16, 64, Cost(0.106, 0.42, 1.42), 256, shares_sm=True),
    HopperTile(32, 64, Cost(0.130, 0.58, 1.42), 256, shares_sm=True),
    HopperTile(8, 128, Cost(0.207, 0.30, 2.05), 256),
    HopperTile(16, 128, Cost(0.207, 0.30, 2.05), 256),
    HopperTile(32, 128, Cost(0.245, 0.39, 1.96), 256),
    HopperTile(64, 32, Cost(0.113, 0.34, 1.79), 256),
    HopperTile(64, 64, Cost(0.160, 0.45, 1.58), 256),
    HopperTile(64, 96, Cost(0.209, 0.40, 1.74), 256),
    HopperTile(64, 128, Cost(0.242, 0.42, 1.99), 256),
    HopperTile(128, 64, Cost(0.262, 0.85, 1.44), 256),
    HopperTile(128, 96, Cost(0.338, 0.73, 1.56), 256),
    HopperTile(128, 128, Cost(0.404, 0.53, 1.69)),
    HopperTile(128, 160, Cost(0.477, 1.09, 1.87)),
    HopperTile(128, 192, Cost(0.526, 1.21, 2.02)),
    HopperTile(128, 224, Cost(0.671, 1.45, 2.31)),
    HopperTile(128, 256, Cost(0.703, 1.49, 2.46)),
)

HOPPER_QUANTIZING = (
    HopperTile(8, 64, Cost(0.195, 0.20, 1.53), 256),
    HopperTile(8, 64, Cost(0.151, 0.66, 1.45), 256, shares_sm=True),
    HopperTile(8, 128, Cost(0.243, 0.28, 2.28), 256, shares_sm=True),
    HopperTile(16, 64, Cost(0.199, 0.27, 1.79), 256),
    HopperTile(16, 64, Cost(0.172, 0.30, 2.50), 256, shares_sm=True),
    HopperTile(16, 128, Cost(0.282, 0.37, 2.27), 256, shares_sm=True),
)

PORTABLE = {  # By the bytes in an element.
    1: (
        PortableTile(16, 64, Cost(0.510, 0.30, 1.35), resident=2),
        PortableTile(16, 128, Cost(0.546, 0.34, 2.32), resident=2),
        PortableTile(64, 64, Cost(0.456, 0.78, 1.44), resident=2),
        PortableTile(64, 128, Cost(0.412, 0.30, 4.42)),
    ),
    2: (
        PortableTile(16, 64, Cost(0.142, 0.18, 1.72), 256, resident=2),
        PortableTile(32, 128, Cost(0.302, 0.34, 1.93), resident=2),
        PortableTile(64, 64, Cost(0.33, 0.5, 1.85), resident=2, stages=6),
        PortableTile(128, 128, Cost(0.86, 2.7, 2.90), warps=8, stages=3, resident=2),
        PortableTile(128, 128, Cost(0.44, 2.3, 2.50), warps=8, stages=5),
    ),
    4: (
        PortableTile(16, 32, Cost(2.099, 0.37, 1.79), 256, resident=2, stages=3),
        PortableTile(64, 64, Cost(5.186, 0.36, 1.84), resident=2, stages=3),
        PortableTile(128, 128, Cost(6.981, 0.38, 1.74), 64, warps=8, stages=3),
    ),
    8: (
        PortableTile(16, 32, Cost(0.349, 0.34, 1.66), resident=2, stages=3),
        PortableTile(64, 64, Cost(0.686, 0.36, 1.87), resident=2, warps=8, stages=3),
    ),
}

# fp32 on bf16 planes. One depth gives a row the same bits with every tile.
PORTABLE_PLANES = (
    PortableTile(16, 64, Cost(0.85, 0.5, 3.0), resident=2),
    PortableTile(64, 64, Cost(1.45, 1.0, 3.0), resident=2, stages=3),
    PortableTile(128, 64, Cost(2.20, 1.5, 3.0), resident=2, stages=3),
)


def widened(table: tuple[Tile, ...], cols: int, multiples: bool) -> tuple[Tile, ...]:
    """The tiles of `cols` columns, or of its `multiples`. A height that has none gets its widest tile, stretched."""
    found: list[Tile] = []
    for rows in sorted({tile.rows for tile in table}):
        same = [tile for tile in table if tile.rows == rows]
        widest = max(same, key=lambda tile: tile.cols)
        cost = widest.cost._replace(step=widest.cost.step * cols / widest.cols)
        fitting = [tile for tile in same if tile.cols == cols or (multiples and tile.cols % cols == 0)]
        found += fitting or [replace(widest, cols=cols, cost=cost, depth=128)]
    return tuple(found)
