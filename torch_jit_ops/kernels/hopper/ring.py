"""The ring of stages through which operands reach the math roles.

It takes the end of shared memory: the barriers, every stage's scales, then every stage's tiles.
"""

from typing import Any, NamedTuple

import triton.language as tl

from .. import overlap
from ..arguments import WINDOW, Product, Work
from ..schedule import skip_batch
from . import ptx
from ._gluon import gl, gluon
from .shape import Feed

GATHERING_THREADS = gl.constexpr(64)
# A stage's barriers, in bytes from its first.
FULL, EMPTY, ARRIVED, BARRIER_BYTES = map(gl.constexpr, (0, 8, 16, 24))


class Position(NamedTuple):
    """A role's place in the ring, whose tiles start at the address `base`."""

    base: Any
    stage: Any
    phase: Any


@gluon.jit
def first_position(PHASE: gl.constexpr, SHAPE: gl.constexpr) -> Position:
    """Roles that fill the ring start in phase 1, so that their first round does not wait."""
    base = ptx.uniform(ptx.shared_end() - SHAPE.stages * SHAPE.stage_bytes)
    return Position(base, gl.to_tensor(0), gl.to_tensor(PHASE))


@gluon.jit
def advance(at: Position, SHAPE: gl.constexpr) -> Position:
    wraps = at.stage == SHAPE.stages - 1
    return Position(at.base, gl.where(wraps, 0, at.stage + 1), gl.where(wraps, at.phase ^ 1, at.phase))


@gluon.jit
def tiles(at: Position, SHAPE: gl.constexpr) -> tl.tensor:
    return at.base + at.stage * SHAPE.stage_bytes


@gluon.jit
def scales(at: Position, SHAPE: gl.constexpr) -> tl.tensor:
    return at.base + (at.stage - SHAPE.stages) * SHAPE.scale_bytes


@gluon.jit
def barriers(at: Position, SHAPE: gl.constexpr) -> tl.tensor:
    return at.base - SHAPE.stages * SHAPE.scale_bytes + (at.stage - SHAPE.stages) * BARRIER_BYTES


@gluon.jit
def init_barriers(product: Product, feed: Feed, SHAPE: gl.constexpr) -> None:
    HELPERS: gl.constexpr = (
        4 * product.a.quantize + 32 * SHAPE.copies_scales + GATHERING_THREADS * (product.a.sources is not None)
    )
    first = first_position(0, SHAPE)
    for stage in range(ptx.uniform(ptx.thread() >> 5), SHAPE.stages, 4):
        at = barriers(Position(first.base, stage, first.phase), SHAPE)
        ptx.init_barrier(at + FULL, 1 + HELPERS)
        ptx.init_barrier(at + EMPTY, 4 * SHAPE.roles * feed.cluster)
        if product.a.quantize:
            ptx.init_barrier(at + ARRIVED, 1)
    ptx.publish_barriers()


@gluon.jit
def join(feed: Feed) -> None:
    """Each role starts here: the other blocks' barriers have to exist before they are sent anything."""
    if feed.cluster > 1:
        ptx.sync_cluster()


@gluon.jit
def await_inputs(feed: Feed) -> None:
    if feed.follows == 0:
        overlap.wait_for_previous(True)


@gluon.jit
def neighbour(feed: Feed, work: Work) -> tl.tensor:
    """The piece of work of the block whose rank in the cluster is this thread's number."""
    return work.piece & -feed.cluster | ptx.thread() & feed.cluster - 1


@gluon.jit
def release_route(first_empty: tl.tensor, feed: Feed, work: Work, count: tl.tensor) -> tl.tuple:
    """The first empty barrier that this thread arrives on, and whether it does.

    Each warp arrives in every block of the cluster, and again in its own for each that has run out of work.
    """
    piece = neighbour(feed, work)
    rank = gl.where(piece < count, piece, work.piece) & feed.cluster - 1
    return ptx.in_block(first_empty, rank), ptx.thread() & 31 < feed.cluster


@gluon.jit
def release(route: tl.tuple, stage: tl.tensor, condition: tl.tensor) -> None:
    ptx.arrive(route[0] + stage * BARRIER_BYTES, route[1] & condition)


@gluon.jit
def coordinates(
    steps: tl.tuple,
    work: Work,
    row: tl.tensor,
    col: tl.tensor,
    TRANSPOSED: gl.constexpr,
    WINDOWED: gl.constexpr,
    HEIGHT: gl.constexpr,
) -> tl.tuple:
    """Window i of a windowed map holds the rows before row i, so a box of `HEIGHT` is cut off where its window ends."""
    outer, inner = (col, row) if TRANSPOSED else (row, col)
    at = (outer, inner)
    if WINDOWED:  # Results stop at the end of a group of rows, and transposed operands at that of one along K.
        kept = max(min((work.k_end if TRANSPOSED else work.row_end) - outer, HEIGHT), 0)
        at = (WINDOW + outer * 0, outer + kept, WINDOW - kept, inner)
    if len(steps) > 0:
        at = (skip_batch(row * 0, steps, work),) + at
    return at
