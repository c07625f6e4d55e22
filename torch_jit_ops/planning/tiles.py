"""The kernel configurations that the planner chooses among, each with what it costs.

The times are microseconds on an H100, fitted to sweeps over random shapes.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..kernels.groups import BAND
from ..runtime import Counters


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
    shares_sm: bool = False  # Leaves room for the next kernel's block to start beside it.

    @property
    def swap(self) -> bool:
        """Whether b is the tensor cores' left operand, which takes at least 64 rows."""
        return self.rows < 64 <= self.cols

    @property
    def merge(self) -> tuple[float, float]:
        """What it costs to join the pieces of a split tile: once, and for each element of each piece."""
        return 0.94, 0.203e-3


@dataclass(frozen=True, eq=False)
class HopperTile(Tile):
    @property
    def swap(self) -> bool:
        """Also for any height that is not whole instructions: the right operand may have any multiple of 8 rows."""
        return self.rows not in (64, 128)

    @property
    def merge(self) -> tuple[float, float]:
        return (1.2 if self.rows >= 64 else 0.6 if self.shares_sm else 0.4), 0.09e-3

    @property
    def roles(self) -> int:
        return 2 if self.rows > 32 and (self.cols if self.swap else self.rows) > 64 else 1


@dataclass(frozen=True, eq=False)
class PortableTile(Tile):
    warps: int = 4
    stages: int = 4


class Overlap(NamedTuple):
    """How a product runs beside its siblings, which have the same `a` and need nothing from each other."""

    previous: bool = False  # The launch before this one is a sibling's.
    next: bool = False
    widths: tuple[int, ...] = ()  # N of them all.
    first_counter: int = 0

    @classmethod
    def among(cls, widths: tuple[int, ...], index: int) -> "Overlap":
        """A split launch takes at most one counter for each SM."""
        return cls(index > 0, index < len(widths) - 1, widths, Counters.SIZE // len(widths) * index)


ALONE = Overlap()


class Choice(NamedTuple):
    """A tile, into how many pieces it is cut along K, and how blocks go over the tiles."""

    tile: Tile
    ways: int = 1
    cluster: int = 1  # Neighbouring blocks that share their loads: 1, 2 or 4.
    band: int = BAND.value  # Rows of tiles that are visited together.
    across: int = 1  # Neighbours that have a in common: 1, 2 or 4. Others have b.
    in_order: bool = False  # The next kernel waits for this one's end, so that its blocks are placed in order.


HOPPER_16 = (
    HopperTile(8, 64, Cost(0.077, 0.21, 1.69), 256),
    HopperTile(16, 64, Cost(0.077, 0.21, 1.69), 256),
    HopperTile(32, 64, Cost(0.105, 0.45, 1.69), 256),
    HopperTile(8, 64, Cost(0.114, 1.28, 0.74), 256, shares_sm=True),
    HopperTile(16, 64, Cost(0.114, 1.28, 0.74), 256, shares_sm=True),
    HopperTile(8, 128, Cost(0.160, 0.44, 1.69)),
    HopperTile(16, 128, Cost(0.160, 0.44, 1.69)),
    HopperTile(32, 128, Cost(0.204, 0.41, 1.69)),
    HopperTile(64, 32, Cost(0.083, 0.40, 1.69), 256),
    HopperTile(64, 48, Cost(0.118, 0.44, 1.69), 256),
    HopperTile(64, 64, Cost(0.134, 0.51, 1.69), 256),
    HopperTile(64, 64, Cost(0.219, 0.81, 0.74), shares_sm=True),
    HopperTile(64, 96, Cost(0.175, 0.33, 1.69), 256),
    HopperTile(64, 128, Cost(0.225, 0.42, 1.69)),
    HopperTile(96, 64, Cost(0.178, 0.35, 1.69)),
    HopperTile(128, 64, Cost(0.205, 0.38, 1.69)),
    HopperTile(128, 80, Cost(0.214, 1.00, 1.69)),
    HopperTile(128, 96, Cost(0.262, 0.75, 1.69)),
    HopperTile(128, 128, Cost(0.348, 0.79, 1.69)),
    HopperTile(128, 144, Cost(0.373, 1.22, 1.69)),
    HopperTile(128, 160, Cost(0.412, 0.78, 1.69)),
    HopperTile(128, 176, Cost(0.452, 1.11, 1.69)),
    HopperTile(128, 192, Cost(0.483, 1.04, 1.69)),
    HopperTile(128, 224, Cost(0.563, 0.89, 1.69)),
    HopperTile(128, 256, Cost(0.632, 0.77, 1.69)),
    HopperTile(80, 128, Cost(0.269, 0.41, 1.69)),
    HopperTile(96, 128, Cost(0.264, 0.78, 1.69)),
    HopperTile(144, 128, Cost(0.385, 0.77, 1.69)),
    HopperTile(160, 128, Cost(0.421, 0.75, 1.69)),
    HopperTile(176, 128, Cost(0.452, 0.90, 1.69)),
    HopperTile(192, 128, Cost(0.485, 0.95, 1.69)),
    HopperTile(208, 128, Cost(0.523, 1.04, 1.69)),
    HopperTile(224, 128, Cost(0.556, 1.02, 1.69)),
    HopperTile(240, 128, Cost(0.621, 0.84, 1.69)),
    HopperTile(256, 128, Cost(0.648, 0.93, 1.69)),
    HopperTile(144, 256, Cost(0.706, 1.53, 1.69)),
    HopperTile(160, 256, Cost(0.770, 1.91, 1.69)),
    HopperTile(176, 256, Cost(0.860, 2.10, 1.69)),
    HopperTile(192, 256, Cost(0.945, 2.20, 1.69)),
)

HOPPER_8 = (
    HopperTile(8, 64, Cost(0.102, 0.24, 1.69), 256),
    HopperTile(16, 64, Cost(0.101, 0.24, 1.69), 256),
    HopperTile(32, 64, Cost(0.153, 0.31, 1.69), 256),
    HopperTile(8, 64, Cost(0.116, 0.77, 0.74), 256, shares_sm=True),
    HopperTile(16, 64, Cost(0.116, 0.77, 0.74), 256, shares_sm=True),
    HopperTile(32, 64, Cost(0.143, 0.77, 0.74), 256, shares_sm=True),
    HopperTile(8, 128, Cost(0.210, 0.48, 1.69), 256),
    HopperTile(16, 128, Cost(0.210, 0.48, 1.69), 256),
    HopperTile(32, 128, Cost(0.263, 0.38, 1.69), 256),
    HopperTile(64, 32, Cost(0.106, 0.58, 1.69), 256),
    HopperTile(64, 48, Cost(0.151, 0.33, 1.69), 256),
    HopperTile(64, 64, Cost(0.172, 0.26, 1.69), 256),
    HopperTile(64, 96, Cost(0.223, 0.36, 1.69), 256),
    HopperTile(64, 128, Cost(0.255, 0.50, 1.69), 256),
    HopperTile(128, 64, Cost(0.251, 0.62, 1.69), 256),
    HopperTile(128, 96, Cost(0.325, 0.58, 1.69), 256),
    HopperTile(128, 128, Cost(0.414, 0.47, 1.69)),
    HopperTile(128, 160, Cost(0.488, 1.01, 1.69)),
    HopperTile(128, 192, Cost(0.537, 1.19, 1.69)),
    HopperTile(128, 224, Cost(0.686, 1.47, 1.69)),
    HopperTile(128, 256, Cost(0.709, 1.72, 1.69)),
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
