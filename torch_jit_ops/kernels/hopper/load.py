"""The warp that fills the ring by TMA."""

import triton.language as tl

from .. import overlap
from ..arguments import Product, Schedule, Work
from ..planes import A_PLANES, B_PLANES, PASSES
from ..schedule import ceil_div, locate, work_count
from . import ptx, ring
from ._gluon import gl, gluon
from .shape import Feed, Shape


@gluon.jit
def _clipped(extent: tl.tensor, start: tl.tensor, LANE: gl.constexpr) -> tl.tensor:
    rows = min(extent - start, LANE.rows) if LANE.clipped else gl.to_tensor(LANE.rows)
    return rows + (-rows & 7) if LANE.transposed else rows  # Runs are made of 16 bytes.


@gluon.jit
def _extents(schedule: Schedule, work: Work, SHAPE: gl.constexpr) -> tl.tuple:
    """How many rows of a and of b to load.

    TMA is slower past the end of a tensor than on rows from DRAM, so the last tile leaves that part out. What
    stays in its place only reaches results that are not stored.
    """
    rows = _clipped(schedule.m, work.row, gl.constexpr(SHAPE.raw))
    return rows, _clipped(schedule.n, work.col, gl.constexpr(SHAPE.b[0]))


@gluon.jit
def _boxes(
    VERB: gl.constexpr,
    steps: tl.tuple,
    work: Work,
    row: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    stage: tl.tensor,
    barrier: tl.tensor,
    policy: tl.tensor,
    blocks: tl.tensor,
    OPERAND: gl.constexpr,
    LANE: gl.constexpr,
) -> None:
    """Each operand has two maps: one for whole boxes, and one for the box in which it ends."""
    RUN: gl.constexpr = LANE.run // LANE.size
    for i in gl.static_range(gl.constexpr(LANE.boxes)):
        whole = rows >= ((i + 1) * RUN if LANE.transposed else LANE.rows)
        source = gl.where(whole, ptx.map_address(2 * OPERAND), ptx.map_address(2 * OPERAND + 1))
        at = ring.coordinates(steps, work, row, depth, LANE.transposed, LANE.windowed, LANE.box_bytes // LANE.run)
        at = at[: len(at) - 1] + (at[len(at) - 1] + i * RUN,)
        if i == 0 or not LANE.transposed or rows > i * RUN:
            ptx.tma_box(VERB, source, at, stage + (LANE.start + i * LANE.box_bytes), barrier, policy, blocks)


@gluon.jit
def _copy(
    share: tl.tensor, step: tl.tensor, box: tl.tuple, policy: tl.tensor, OPERAND: gl.constexpr, LANE: gl.constexpr
) -> None:
    if share == 0:
        _boxes("load", *box, policy, 0, OPERAND, LANE)
    elif share & 16 << (step & 3):
        _boxes("multicast", *box, policy, share & 15, OPERAND, LANE)


@gluon.jit
def _share(same: tl.tensor, feed: Feed) -> tl.tensor:
    """0 for an operand that no other block loads.

    Otherwise the low four bits are the blocks that do, and the next four say in which of every four steps this block
    fetches it for all of them.
    """
    TURNS: gl.constexpr = 0x19500  # The first block's steps. There is a digit for each number of blocks, from 4 down.
    blocks = ptx.ballot(same) & (1 << feed.cluster) - 1
    before = ptx.count_ones(blocks & (1 << (gl.program_id(0) & feed.cluster - 1)) - 1)
    turns = (TURNS >> 4 * ptx.count_ones(blocks) & 15) << before & 15
    return gl.where(turns == 0, 0, turns << 4 | blocks)


@gluon.jit
def _shares(schedule: Schedule, feed: Feed, work: Work, count: tl.tensor) -> tl.tuple:
    """Of a and of b. Each thread looks at the work of one block of the cluster."""
    a_share, b_share = gl.to_tensor(0), gl.to_tensor(0)
    # Groups along K cannot go in step, and their loop has no registers to spare.
    if schedule.k_bounds is None and feed.cluster > 1:
        piece = ring.neighbour(feed, work)
        other = locate(schedule, min(piece, count - 1))
        alike = (piece < count) & (other.first == work.first)
        for dim in gl.static_range(len(work.batch)):
            alike &= other.batch[dim] == work.batch[dim]
        a_share, b_share = _share(alike & (other.row == work.row), feed), _share(alike & (other.col == work.col), feed)
    return a_share, b_share


@gluon.jit
def _prefetch(product: Product, schedule: Schedule, feed: Feed, policy: tl.tensor, SHAPE: gl.constexpr) -> None:
    """Only a hint, so it is safe while the previous kernel still writes: L2 is coherent."""
    MAPS: gl.constexpr = 2 + 2 * len(SHAPE.b) + SHAPE.residuals
    for i in gl.static_range(0 if product.a.sources is None else 2, MAPS):
        ptx.prefetch_map(ptx.map_address(i))
    if feed.prefetch is not None:  # noqa: SIM102
        if gl.program_id(0) < work_count(schedule):
            work = locate(schedule, gl.program_id(0))
            cols = _extents(schedule, work, SHAPE)[1]
            for step in range(work.first, min(work.first + feed.prefetch, work.last)):
                for i in gl.static_range(len(SHAPE.b)):
                    box = feed.b_steps[i], work, work.col, cols, step * schedule.tile_k, step, step
                    _boxes("prefetch", *box, policy, 0, 1 + i, gl.constexpr(SHAPE.b[i]))


@gluon.constexpr_function
def _residual_boxes(shape: Shape) -> int:
    assert shape.residual
    return shape.residuals * shape.b[0].rows * shape.residual.size // shape.residual.run


@gluon.jit
def _residual_box(
    VERB: gl.constexpr,
    feed: Feed,
    work: Work,
    index: tl.tensor,
    target: tl.tensor,
    barrier: tl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    LANE: gl.constexpr = SHAPE.residual
    MAP: gl.constexpr = 2 + 2 * len(SHAPE.b)
    source = gl.where(index % SHAPE.residuals == 0, ptx.map_address(MAP), ptx.map_address(MAP + SHAPE.residuals - 1))
    col = work.col + index // SHAPE.residuals * (LANE.run // LANE.size)
    at = ring.coordinates(feed.residual_steps, work, work.row, col, False, False, LANE.rows)
    ptx.tma_box(VERB, source, at, target, barrier, None)


@gluon.jit
def _prefetch_residual(feed: Feed, work: Work, step: tl.tensor, SHAPE: gl.constexpr) -> None:
    """A box every fourth step near the end. L2 would drop earlier ones, and all at once would starve the ring."""
    left = work.last - step - 3
    if (left & 3 == 0) & (left >= 0) & (left < 4 * _residual_boxes(SHAPE)):
        _residual_box("prefetch", feed, work, left >> 2, step, step, SHAPE)


@gluon.jit
def _load_residual(feed: Feed, work: Work, at: ring.Position, SHAPE: gl.constexpr) -> ring.Position:
    LANE: gl.constexpr = SHAPE.residual
    BOXES: gl.constexpr = _residual_boxes(SHAPE)
    for first in gl.static_range(0, BOXES, gl.constexpr(LANE.boxes)):
        barriers, stage = ring.barriers(at, SHAPE), ring.tiles(at, SHAPE)
        ptx.wait(barriers + ring.EMPTY, at.phase)
        for i in gl.static_range(min(gl.constexpr(LANE.boxes), BOXES - first)):
            _residual_box("load", feed, work, first + i, stage + i * LANE.box_bytes, barriers + ring.FULL, SHAPE)
        ptx.expect(barriers + ring.FULL, min(gl.constexpr(LANE.boxes), BOXES - first) * LANE.box_bytes)
        at = ring.advance(at, SHAPE)
    return at


@gluon.jit
def load(product: Product, schedule: Schedule, feed: Feed, SHAPE: gl.constexpr) -> None:
    policy = ptx.eviction_policy(feed.streams)
    _prefetch(product, schedule, feed, policy, SHAPE)
    ring.await_inputs(feed)
    at, count = ring.first_position(1, SHAPE), work_count(schedule)
    for index in range(gl.program_id(0), count, gl.num_programs(0)):
        work = locate(schedule, index)
        a_share, b_share = _shares(schedule, feed, work, count)
        rows, cols = _extents(schedule, work, SHAPE)
        a_bytes = rows * (schedule.tile_k * SHAPE.raw.size)
        b_bytes = cols * (schedule.tile_k * SHAPE.b[0].size * len(SHAPE.b))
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
                    b_box = feed.b_steps[i], work, work.col, cols, b_start + depth, stage, full
                    _copy(b_share, step, b_box, policy, 1 + i, gl.constexpr(SHAPE.b[i]))
                landed = barriers + ring.ARRIVED if product.a.quantize else full
                if product.a.sources is None:
                    a_box = feed.a_steps, work, work.row, rows, a_start + depth, stage, landed
                    _copy(a_share, step, a_box, None, 0, gl.constexpr(SHAPE.raw))
                if product.a.quantize:
                    ptx.expect(landed, a_bytes)
                ptx.expect(full, b_bytes if product.a.quantize or product.a.sources is not None else b_bytes + a_bytes)
                if SHAPE.residual is not None:
                    _prefetch_residual(feed, work, step, SHAPE)
                at = ring.advance(at, SHAPE)
        if SHAPE.residual is not None:
            at = _load_residual(feed, work, at, SHAPE)
    overlap.wait_for_previous(True)  # Whatever waits for a kernel that follows has then waited for both.
    if feed.cluster > 1:  # The block has to outlive the others' arrivals.
        for _ in range(SHAPE.stages):
            ptx.wait(ring.barriers(at, SHAPE) + ring.EMPTY, at.phase)
            at = ring.advance(at, SHAPE)
