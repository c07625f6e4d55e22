"""The kernel configurations that the planner chooses among, each with what it costs.

The times are microseconds on an H100, fitted to sweeps over random shapes.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple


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

    knob: str = ""

    @property
    def swap(self) -> bool:
        return self.rows not in (64, 128, 256)

    @property
    def roles(self) -> int:
        return 2 if self.rows > 32 and (self.cols if self.swap else self.rows) > 64 else 1


@dataclass(frozen=True, eq=False)
class PortableTile(Tile):
    warps: int = 4
    stages: int = 4


class Choice(NamedTuple):
    """A tile, and into how many pieces it is cut along K."""

    tile: Tile
    ways: int = 1
    paired: bool = False
    band: int = 16
    prefetch: int = -1
    lead: int = -1
    streams: int = 0


FEW_ROWS = (8, 16, 32)

HOPPER_16 = (
    *[HopperTile(rows, 64, Cost(0.063, 0.20, 1.86), 256) for rows in FEW_ROWS],
    *[HopperTile(rows, 64, Cost(0.095, 0.50, 1.07), 256, shares_sm=True) for rows in FEW_ROWS[:2]],
    HopperTile(32, 64, Cost(0.152, 0.31, 1.22), 256, shares_sm=True),
    *[HopperTile(rows, 128, Cost(0.123, 0.25, 2.00)) for rows in FEW_ROWS],
    HopperTile(64, 32, Cost(0.065, 0.20, 1.75), 256),
    HopperTile(64, 64, Cost(0.090, 0.32, 1.67), 256),
    HopperTile(64, 64, Cost(0.168, 0.18, 1.42), shares_sm=True),
    HopperTile(64, 128, Cost(0.148, 0.29, 1.97)),
    HopperTile(128, 64, Cost(0.151, 0.21, 2.05)),
    HopperTile(128, 96, Cost(0.258, 0.63, 1.85)),
    HopperTile(128, 128, Cost(0.293, 0.31, 2.28)),
    HopperTile(128, 160, Cost(0.394, 1.00, 2.15)),
    HopperTile(128, 192, Cost(0.448, 1.27, 1.83)),
    HopperTile(128, 256, Cost(0.595, 1.06, 2.44)),
)

HOPPER_8 = (
    *[HopperTile(rows, 64, Cost(0.158, 1.27, 0.92), shares_sm=True) for rows in FEW_ROWS[:2]],
    *[HopperTile(rows, 128, Cost(0.198, 0.57, 1.21), shares_sm=True) for rows in FEW_ROWS[:2]],
    HopperTile(32, 64, Cost(0.217, 0.50, 1.26), shares_sm=True),
    HopperTile(32, 128, Cost(0.222, 0.30, 1.81), shares_sm=True),
    HopperTile(64, 32, Cost(0.203, 0.38, 1.28), shares_sm=True),
    HopperTile(64, 64, Cost(0.175, 0.44, 1.83)),
    HopperTile(64, 64, Cost(0.223, 0.39, 1.52), shares_sm=True),
    HopperTile(64, 128, Cost(0.259, 0.26, 2.31)),
    HopperTile(128, 64, Cost(0.255, 0.46, 1.71)),
    HopperTile(128, 128, Cost(0.377, 0.36, 2.12)),
    HopperTile(128, 192, Cost(0.550, 1.20, 1.98)),
    HopperTile(128, 256, Cost(0.716, 1.37, 2.48)),
)

HOPPER_QUANTIZING = (
    HopperTile(8, 64, Cost(0.201, 1.14, 1.23), 256, shares_sm=True),
    HopperTile(8, 128, Cost(0.295, 0.49, 0.97), 256, shares_sm=True),
    HopperTile(16, 64, Cost(0.311, 0.39, 1.19), 256, shares_sm=True),
    HopperTile(16, 128, Cost(0.371, 0.32, 1.18), 256, shares_sm=True),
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
        PortableTile(64, 64, Cost(0.251, 0.31, 1.85), resident=2),
        PortableTile(128, 128, Cost(0.334, 0.44, 2.90), warps=8, stages=3),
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


def widened(table: tuple[Tile, ...], cols: int, multiples: bool) -> tuple[Tile, ...]:
    """The tiles of `cols` columns, or of its `multiples`. A height that has none gets its widest tile, stretched."""
    found: list[Tile] = []
    for rows in sorted({tile.rows for tile in table}):
        same = [tile for tile in table if tile.rows == rows]
        widest = max(same, key=lambda tile: tile.cols)
        cost = widest.cost._replace(step=widest.cost.step * cols / widest.cols)
        fitting = [tile for tile in same if tile.cols == cols or (multiples and tile.cols % cols == 0)]
        found += fitting or [replace(widest, cols=cols, cost=cost)]
    return tuple(found)
