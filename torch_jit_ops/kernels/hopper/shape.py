"""What the Hopper kernel takes beyond a product and its schedule: the layout of a block, and how it is fed."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Lane:
    """One operand's place in a stage: `boxes` of `box_bytes` from `start` on, each of swizzled runs of `run` bytes.

    Runs go along K, and a box holds one for each of the `rows`. In a `transposed` lane they go along the rows,
    and a box holds one for each element of K.
    """

    element: str  # PTX's name of the type.
    size: int
    rows: int
    start: int
    run: int
    boxes: int
    box_bytes: int
    transposed: bool
    windowed: bool
    clipped: bool  # The last tile loads only the rows that exist.
    scale_rows: int = 0  # The rows that share one of its step scales, if it has any.
    scale_start: int = 0  # Among a stage's scales, which go block of K by block.


@dataclass(frozen=True)
class Instruction:
    """64 rows of `left` from `top` on, times rows of `right` from `start` on, give `count` chunks from `first` on."""

    left: Lane
    top: int
    right: Lane
    start: int
    first: int
    count: int


@dataclass(frozen=True, eq=False)
class Shape:
    """The compile-time shape of a block. Each is made once, so identity compares them.

    A role's sums are chunks of 64 left rows by `chunk` right rows, gate before up. The left operand is a,
    or b with `swap`.
    """

    roles: int  # Math roles,
    share: int  # each with this many left rows.
    swap: bool
    chunk: int
    chunks: int  # Of a role, for each of gate and up.
    a: Lane
    raw: Lane  # Where TMA puts a: `a` itself, unless it is quantised here.
    b: tuple[Lane, ...]
    residual: Lane | None  # Its runs go along N,
    residuals: int  # and this many tensors take turns, box by box.
    residual_stages: int
    direct: tuple[Instruction, ...]  # Of steps whose sums stay in the tensor cores,
    promoted: tuple[Instruction, ...]  # and of those whose sums move to fp32 after each block of K.
    in_planes: bool  # An fp32 product, whose last pass alone is promoted.
    blocks: int  # In a step.
    ahead: int  # Promoted instructions that run while an earlier one's sums are added.
    turns: bool  # Two roles take turns at the tensor cores.
    stages: int
    stage_bytes: int
    scale_bytes: int  # For each stage.
    copies_scales: bool
    staging: int  # Buffers of one chunk for each role's stores.
    stores: int  # Of a role for a tile,
    held: int  # the last of which wait for the next tile's main loop.


class Feed(NamedTuple):
    """The run-time side of loading. `steps` are batch strides, counted along a map's first dimension."""

    a_steps: Any
    b_steps: Any
    residual_steps: Any
    cluster: Any  # 1, or 2 or 4 where neighbouring blocks share their loads.
    prefetch: Any  # Steps of b to ask L2 for while the previous kernel ends.
    lead: Any  # The next kernel may start before this many last steps are loaded.
    streams: Any  # Whether b is read once, so that L2 need not keep it.
    follows: Any  # The previous kernel writes nothing that this one touches, and has seen the end of all before it.
