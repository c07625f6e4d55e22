"""Groups whose sizes only the device knows, and the launch that turns them into tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ..kernels.arguments import Bounds, Table
from ..kernels.groups import arrange_groups
from ..runtime import Constant, Int, Launch, TensorSpec
from . import layouts
from .copies import elementwise_schedule

MAX_GROUPS = 4096  # One block scans them all.


@dataclass(eq=False)
class Groups:
    """`bounds` are the groups' ends within `extent` or, unless `cumulative`, their sizes of at most `extent` each.

    Planning a product asks for the tables that it needs; `arrange` then fills them all.
    """

    bounds: TensorSpec
    extent: int
    expected: float  # The likely size of a group that is not empty,
    largest: int  # and the size that none is likely to exceed.
    cumulative: bool = True
    along_k: bool = False
    tables: dict[int | None, TensorSpec] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return self.bounds.shape[0]

    @property
    def likely_filled(self) -> int:
        """How many groups are likely not to be empty."""
        return max(min(self.count, round(self.extent / self.expected)), 1) if self.cumulative else self.count

    def most_tiles(self, rows: int) -> int:
        if self.cumulative:
            return (self.extent + min(self.count, self.extent) * (rows - 1)) // rows
        return self.count * -(-self.extent // rows)

    def table(self, rows: int | None) -> TensorSpec:
        """The row tiles of `rows` rows each, or the bounds along K for None."""
        if rows not in self.tables:
            shape = (self.count, 2) if rows is None else (1 + self.most_tiles(rows), 4)
            self.tables[rows] = self.bounds.new_empty(shape, torch.int32)
        return self.tables[rows]

    def arguments(self) -> tuple[Bounds, tuple[Table, ...], int]:
        """What `fill_tables` takes."""
        sizes = Int(self.bounds.strides[0], 1, 64), Int(self.count), Int(self.extent)
        tables = tuple(Table(table, Constant(rows)) for rows, table in self.tables.items())
        return (
            Bounds(self.bounds, *sizes, Constant(self.cumulative)),
            tables,
            max(1 << (self.count - 1).bit_length(), 128),
        )

    def arrange(self, tails: Sequence[tuple[TensorSpec, TensorSpec | None]] = ()) -> Launch:
        """The launch that fills the tables, and copies each (target, source or zeros) past the last group."""
        bounds, tables, width = self.arguments()
        fills, blocks, target = [], 0, self.bounds.target
        for spec, source in tails:
            schedule, count = elementwise_schedule(spec.shape, 16, 256)
            fills.append((layouts.matrix(spec), source and layouts.matrix(source), schedule))
            blocks = max(blocks, min(count, 2 * target.sms))
        dependent = target.arch >= 90
        return Launch(
            arrange_groups,
            1 + blocks,
            (bounds, tables, tuple(fills)),
            dependent=dependent,
            GROUPS=width,
            DEPENDENT=dependent,
        )
