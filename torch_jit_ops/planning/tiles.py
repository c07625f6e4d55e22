"""The kernel configurations that the planner chooses among."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class HopperTile:
    """`rows` by the sum of `widths`. Gluon's blocks are powers of two, so other widths are made of parts.

    A gated product takes the tiles of one width, and has that many columns of both gate and up.
    """

    rows: int
    widths: tuple[int, ...]
    swap: bool = False  # b is the tensor cores' left operand, so that `rows` may be under 64.
    depth: int = 128  # Bytes of K in a step.
    shares_sm: bool = False  # Leaves room for the next kernel's block to start beside it.
    ahead: int = 0
    turns: bool = True
    max_stages: int = 12
    staging: int = 2
    chunk_bytes: int = 128
    band: int = 16

    @property
    def cols(self) -> int:
        return sum(self.widths)

    @property
    def roles(self) -> int:
        return 2 if self.rows >= 128 and not self.swap else 1


@dataclass(frozen=True)
class PortableTile:
    rows: int
    cols: int
    warps: int
    swap: bool = False
    depth: int = 128
    max_stages: int = 4
    band: int = 16


Tile = HopperTile | PortableTile


class Choice(NamedTuple):
    """A tile, and into how many pieces along K the tiles after the first `whole` are cut."""

    tile: Tile
    ways: int = 1
    whole: int = 0
