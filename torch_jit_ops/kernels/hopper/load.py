"""The warp that fills the ring by TMA."""

import triton.language as tl

from .. import overlap
from ..arguments import Product, Schedule, Work
from ..planes import A_PLANES, B_PLANES, PASSES
from ..schedule import ceil_div, locate, work_count
from . import ptx, ring
from ._gluon import gl, gluon
from .shape import Feed

# The kernel's tensor maps. Those of the parts come last.
_A, _EDGE, _B = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


@gluon.jit
def _boxes(
    VERB: gl.constexpr,
    source: tl.tensor,
    steps: tl.tuple,
    work: Work,
    row: tl.tensor,
    depth: tl.tensor,
    stage: tl.tensor,
    barrier: tl.tensor,
    policy: tl.tensor,
    LANE: gl.constexpr,
) -> None:
    HEIGHT: gl.constexpr = LANE.box_bytes // LANE.run
    for i in gl.static_range(gl.constexpr(LANE.boxes)):
        at = ring.coordinates(steps, work, row, depth, LANE.transposed, LANE.windowed, HEIGHT)
        at = at[: len(at) - 1] + (at[len(at) - 1] + i * LANE.run // LANE.size,)
        ptx.tma_box(VERB, source, at, stage + (LANE.start + i * LANE.box_bytes), barrier, policy)


@gluon.jit
def _copy(shared: tl.tensor, step: tl.tensor, arguments: tl.tuple, policy: tl.tensor, LANE: gl.constexpr) -> None:
    """The blocks of a pair take turns to fetch what they share."""
    if not shared:
        _boxes("load", *arguments, policy, LANE)
    elif (step ^ gl.program_id(0)) & 1:
        _boxes("multicast", *arguments, policy, LANE)


@gluon.jit
def _shared_operands(schedule: Schedule, feed: Feed, work: Work, count: tl.tensor) -> tl.tuple:
    """Whether the other block's work has the same a, and whether it has the same b."""
    same_a, same_b = gl.to_tensor(False), gl.to_tensor(False)
    if (feed.cluster > 1) & (work.piece ^ 1 < count):
        other = locate(schedule, work.piece ^ 1)
        alike = other.first == work.first
        for dim in gl.static_range(len(work.batch)):
            alike &= other.batch[dim] == work.batch[dim]
        same_a, same_b = alike & (other.row == work.row), alike & (other.col == work.col)
    return same_a, same_b


@gluon.jit
def _prefetch(product: Product, schedule: Schedule, feed: Feed, policy: tl.tensor, SHAPE: gl.constexpr) -> None:
    """Only a hint, so it is safe while the previous kernel still writes: L2 is coherent."""
    if product.a.sources is None:
        ptx.prefetch_map(ptx.map_address(_A))
        ptx.prefetch_map(ptx.map_address(_EDGE))
    for i in gl.static_range(len(SHAPE.b)):
        ptx.prefetch_map(ptx.map_address(_B + i))
    if feed.prefetch is not None:
        work = locate(schedule, gl.program_id(0))
        for step in range(work.first, min(work.first + feed.prefetch, work.last)):
            for i in gl.static_range(len(SHAPE.b)):
                source, depth = ptx.map_address(_B + i), step * schedule.tile_k
                _boxes(
                    "prefetch",
                    source,
                    feed.b_steps[i],
                    work,
                    work.col,
                    depth,
                    step,
                    step,
                    policy,
                    gl.constexpr(SHAPE.b[i]),
                )


@gluon.jit
def load(product: Product, schedule: Schedule, feed: Feed, SHAPE: gl.constexpr) -> None:
    B_BYTES: gl.constexpr = SHAPE.b[0].boxes * SHAPE.b[0].box_bytes * len(SHAPE.b)
    policy = ptx.eviction_policy(feed.streams)
    _prefetch(product, schedule, feed, policy, SHAPE)
    overlap.wait_for_previous(True)
    at, count = ring.first_position(1, SHAPE), work_count(schedule)
    for index in range(gl.program_id(0), count, gl.num_programs(0)):
        work = locate(schedule, index)
        same_a, same_b = _shared_operands(schedule, feed, work, count)
        # Rows past the end cost TMA as much as rows from DRAM, so the last tile leaves them out. What stays in
        # their place only reaches rows of the result that are not stored.
        short = work.row == feed.edge_row
        a_map = gl.where(short, ptx.map_address(_EDGE), ptx.map_address(_A))
        a_bytes = gl.where(short, feed.edge_bytes, SHAPE.raw.boxes * SHAPE.raw.box_bytes)
        for turn in range(PASSES if SHAPE.in_planes else 1):
            ends = (count - index <= gl.num_programs(0)) & (turn == PASSES - 1 if SHAPE.in_planes else True)
            a_start, b_start = work.k_origin, work.k_origin
            if SHAPE.in_planes:
                plane = ceil_div(schedule.k, schedule.tile_k) * schedule.tile_k
                a_start, b_start = (
                    (gl.to_tensor(A_PLANES) >> 3 * turn & 7) * plane,
                    (gl.to_tensor(B_PLANES) >> 3 * turn & 7) * plane,
                )
            for step in range(work.first, work.last):
                overlap.let_next_start_if(ends & (work.last - step <= feed.lead))
                barriers, stage = ring.barriers(at, SHAPE), ring.tiles(at, SHAPE)
                full, depth = barriers + ring.FULL, step * schedule.tile_k
                ptx.wait(barriers + ring.EMPTY, at.phase)
                for i in gl.static_range(len(SHAPE.b)):
                    b_box = ptx.map_address(_B + i), feed.b_steps[i], work, work.col, b_start + depth, stage, full
                    _copy(same_b, step, b_box, policy, gl.constexpr(SHAPE.b[i]))
                landed = barriers + ring.ARRIVED if product.a.quantize else full
                if product.a.sources is None:
                    a_box = a_map, feed.a_steps, work, work.row, a_start + depth, stage, landed
                    _copy(same_a, step, a_box, None, gl.constexpr(SHAPE.raw))
                if product.a.quantize:
                    ptx.expect(landed, a_bytes)
                ptx.expect(full, B_BYTES if product.a.quantize or product.a.sources is not None else B_BYTES + a_bytes)
                at = ring.advance(at, SHAPE)
    overlap.let_next_start(True)
    if feed.cluster > 1:  # The block has to outlive the other's arrivals.
        for _ in range(SHAPE.stages):
            ptx.wait(ring.barriers(at, SHAPE) + ring.EMPTY, at.phase)
            at = ring.advance(at, SHAPE)
