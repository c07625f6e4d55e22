"""The kernel configurations that the planner chooses among, each with what it costs.

The times are microseconds on an H100, fitted to sweeps over random shapes by `tools/fit_costs.py`.
"""

from dataclasses import dataclass, field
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

    @property
    def swap(self) -> bool:
        """Whether b is the tensor cores' left operand, which takes at least 64 rows."""
        return self.rows < 64 <= self.cols


@dataclass(frozen=True, eq=False)
class HopperTile(Tile):
    shares_sm: bool = False  # Leaves room for the next kernel's block to start beside it.

    @property
    def roles(self) -> int:
        return 2 if self.rows == 128 else 1


@dataclass(frozen=True, eq=False)
class PortableTile(Tile):
    warps: int = 4
    stages: int = 4


class Choice(NamedTuple):
    """A tile, and into how many pieces it is cut along K."""

    tile: Tile
    ways: int = 1


FEW_ROWS = (8, 16, 32)

HOPPER_16 = (
    *[HopperTile(rows, 64, Cost(0.069, 0.29, 1.92), 256) for rows in FEW_ROWS],
    *[HopperTile(rows, 64, Cost(0.107, 1.10, 1.12), 256, shares_sm=True) for rows in FEW_ROWS],
    *[HopperTile(rows, 128, Cost(0.128, 0.12, 2.02)) for rows in FEW_ROWS],
    HopperTile(64, 32, Cost(0.064, 0.13, 2.03), 256),
    HopperTile(64, 64, Cost(0.093, 0.01, 2.12), 256),
    HopperTile(64, 64, Cost(0.169, 0.96, 0.96), shares_sm=True),
    HopperTile(64, 128, Cost(0.146, 0.01, 2.45)),
    HopperTile(128, 32, Cost(0.108, 0.49, 2.02)),
    HopperTile(128, 64, Cost(0.147, 0.05, 2.25)),
    HopperTile(128, 96, Cost(0.2, 0.05, 2.25)),
    HopperTile(128, 128, Cost(0.266, 0.43, 2.53)),
    HopperTile(128, 160, Cost(0.358, 0.91, 2.50)),
    HopperTile(128, 192, Cost(0.408, 1.02, 2.25)),
    HopperTile(128, 256, Cost(0.534, 1.07, 2.79)),
)

HOPPER_8 = (
    *[HopperTile(rows, 64, Cost(0.153, 1.0, 1.56), shares_sm=True) for rows in FEW_ROWS],
    *[HopperTile(rows, 128, Cost(0.213, 1.0, 1.56), shares_sm=True) for rows in FEW_ROWS],
    HopperTile(64, 32, Cost(0.150, 0.07, 2.32)),
    HopperTile(64, 32, Cost(0.162, 0.9, 1.22), shares_sm=True),
    HopperTile(64, 64, Cost(0.173, 0.01, 2.45)),
    HopperTile(64, 64, Cost(0.185, 1.0, 1.44), shares_sm=True),
    HopperTile(64, 128, Cost(0.259, 0.19, 2.60)),
    HopperTile(128, 32, Cost(0.189, 0.30, 2.09)),
    HopperTile(128, 64, Cost(0.257, 0.33, 2.12)),
    HopperTile(128, 128, Cost(0.342, 0.42, 2.47)),
    HopperTile(128, 192, Cost(0.508, 1.18, 2.42)),
    HopperTile(128, 256, Cost(0.651, 1.72, 2.45)),
)

HOPPER_QUANTIZING = (
    *[HopperTile(rows, 64, Cost(0.304, 0.33, 1.50), shares_sm=True) for rows in FEW_ROWS[:2]],
    *[HopperTile(rows, 128, Cost(0.342, 0.49, 1.33), shares_sm=True) for rows in FEW_ROWS[:2]],
)

PORTABLE = {
    1: (
        PortableTile(16, 64, Cost(0.2, 0.5, 2)),
        PortableTile(16, 128, Cost(0.3, 0.5, 2)),
        PortableTile(64, 64, Cost(0.3, 1, 2)),
        PortableTile(64, 128, Cost(0.5, 1, 2)),
    ),
    2: (
        PortableTile(16, 64, Cost(0.13, 0.5, 2), 256),
        PortableTile(32, 128, Cost(0.2, 0.5, 2)),
        PortableTile(64, 64, Cost(0.2, 0.5, 2)),
        PortableTile(64, 128, Cost(0.3, 1, 2)),
        PortableTile(128, 128, Cost(0.43, 2, 2), warps=8, stages=3),
        PortableTile(128, 256, Cost(0.8, 4, 2), warps=8, stages=3),
    ),
    4: (
        PortableTile(16, 32, Cost(0.2, 0.5, 2), 256, stages=3),
        PortableTile(64, 64, Cost(0.8, 1, 2), stages=3),
        PortableTile(128, 128, Cost(2.8, 2, 2), 64, warps=8, stages=3),
    ),
    8: (
        PortableTile(16, 32, Cost(0.2, 0.5, 2), stages=3),
        PortableTile(64, 64, Cost(0.8, 1, 2), stages=3),
    ),
}
