"""What the GEMM kernels take. The planner fills these tuples, and the kernels read them by name.

A member that is None or a `Constant` is known at compile time, so unused features cost nothing.
Both operands are seen as [rows, K]: `a` has the result's rows, and `b` its columns.

Triton 3.6 sets three rules. A tuple that holds constants is passed on and read, never assigned or
returned, which would make tensors of them. One that holds None is not compared or measured. And one
whose inner tuples hold constants ends with a constant, or those turn into None inside loops.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

WINDOW = tl.constexpr(2**30)  # The rows in a window of a windowed map.


class Matrix(NamedTuple):
    """A batch of matrices read through pointers. Strides are in elements."""

    data: Any
    batch_strides: Any
    row_stride: Any
    col_stride: Any


class Tiled(NamedTuple):
    """A batch of matrices stored by TMA. `batch_strides` count along the map's first dimension."""

    map: Any
    batch_strides: Any
    windowed: Any  # The map is a sliding window of rows, so that a copy can stop anywhere: see `coordinates`.


class Scale(NamedTuple):
    """Multipliers of an operand: one for every `block` rows and, in a step scale, for every 128 of K."""

    matrix: Matrix
    block: Any


class Operand(NamedTuple):
    matrix: Matrix | None
    sources: Any  # For each row of the result, the row of this matrix to read; or None for the same.
    step_scale: Scale | None  # Varies along K, so the main loop applies it.
    final_scale: Scale | None  # Does not, so the epilogue does.
    quantize: Any  # It is 16-bit, and the kernel turns it into e4m3 in 1x128 blocks.


class Output(NamedTuple):
    matrix: Matrix | None
    tiled: Tiled | None
    scale: Matrix | None  # The result is quantised in 1x128 blocks, whose scales go here.
    dtype: Any  # What the result is rounded to, before any quantising.


class Part(NamedTuple):
    """A weight and what goes with it. A gated product has two: gate and up."""

    b: Operand
    bias: Matrix | None
    saved: Output  # Receives the pre-activation, if the product `saves` it.
    width: Any  # Its columns of a tile.


@dataclass(frozen=True)
class Gate:
    """f(gate) * (up + `up_offset`), where f's sigmoid, if it is SiLU, takes `alpha` times the gate.

    With a `limit`, up stays within it, and the gate below it: before f or, with `limit_after`, after f.
    """

    alpha: float = 1.0
    up_offset: float = 0.0
    limit: float | None = None
    limit_after: bool = False


class Product(NamedTuple):
    """out = activation(a @ b.T + bias) + residual, or activation(gate) * up + residual.

    With `up`, the sums are instead the gradient of silu(`residual`) * `up`. Then `out` receives the gradient of the
    first, and the part's `saved` that of the second.
    """

    a: Operand
    parts: Any
    residual: Matrix | None
    up: Matrix | None
    out: Output
    activation: Any
    gate: Any  # None, or how a gated product joins its halves.
    saves: Any


class Split(NamedTuple):
    """Every tile is cut `ways` along K."""

    ways: Any
    partials: Any
    counters: Any
    first_counter: Any  # Launches that run beside each other use different ones.


class Schedule(NamedTuple):
    """The extents, and how tiles cover them. `band` rows of tiles are visited together to stay in L2."""

    m: Any
    n: Any
    k: Any
    batch: Any
    band: Any
    across: Any  # Each 2^across columns of a band are visited row by row.
    split: Split | None
    row_tiles: Any  # For groups of rows, the table that `groups` makes. The group is the only batch dimension.
    k_bounds: Any  # For groups along K, where each one starts and ends.
    starts_anywhere: Any  # A group's steps count from its own start, and not from column 0.
    tile_m: Any
    tile_n: Any
    tile_k: Any


class Form(NamedTuple):
    """One way to quantise a tile. Without `data`, `scale` receives the blocks' greatest magnitudes."""

    data: Matrix | None
    scale: Matrix
    joins_rows: Any  # A scale covers all of the tile's rows,
    joins_cols: Any  # or all of its columns.
    scale_is_given: Any


class Work(NamedTuple):
    """One block's turn: the tile at (`row`, `col`) of a batch entry, over steps `first` to `last` of K."""

    batch: Any
    row: Any
    col: Any
    first: Any
    last: Any
    piece: Any  # Its number in the schedule.
    row_end: Any  # Rows from here on are not its own.
    k_origin: Any  # Where step 0 starts.
    k_start: Any  # Only this much of K counts.
    k_end: Any


class Bounds(NamedTuple):
    """`count` group ends, or group sizes unless `cumulative`, which are to be clamped to `extent`."""

    data: Any
    stride: Any
    count: Any
    extent: Any
    cumulative: Any


class Table(NamedTuple):
    """Receives the row tiles of the groups, `tile_m` rows each, or their bounds where that is None."""

    data: Any
    tile_m: Any
