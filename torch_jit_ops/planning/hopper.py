"""The launch of the Hopper kernel."""

import functools
from typing import Any

from ..kernels.hopper.kernel import hopper_gemm
from ..kernels.hopper.shape import Feed, Lane, Shape
from ..kernels.hopper.store import HELD_STEPS
from ..runtime import Int, Launch, Packed, TensorMap, TensorSpec
from . import arguments, layouts
from .hopper_shape import Results, Source, ring_bytes, shape_of
from .problem import MAX_EXTENT, Branch, Factor, Problem
from .tiles import Choice, HopperTile, Overlap


def _source(factor: Factor, clipped: bool) -> tuple[Any, ...]:
    loaded, scale_block = factor.loaded, factor.stepped and factor.block
    return loaded.dtype, layouts.is_transposed(loaded), scale_block, bool(factor.planes), clipped


def _maps(view: layouts.Mapped, lane: Lane, rows: int) -> tuple[TensorMap, TensorMap]:
    """For the whole boxes of an operand of `rows`, and for the one that they end in. An unused map is blank.

    A run that is shorter than its swizzle still takes the whole of it in shared memory.
    """
    height, width = lane.box_bytes // lane.run, lane.run // lane.size
    if lane.transposed:
        whole, rest = divmod(rows + -rows % 8, width)
        last = height, rest
    else:
        whole, rest = divmod(rows, height)
        last = rest, width
    options = lane.run if 16 < lane.run <= 128 else 0, lane.element == "tf32"
    return (
        TensorMap(view.seen, (*view.ones, height, width) if rows and (whole or not lane.clipped) else (), *options),
        TensorMap(view.seen, (*view.ones, *last) if rest and lane.clipped else (), *options),
    )


@functools.lru_cache(maxsize=256)  # A weight comes again with each new batch size.
def _weights(
    branches: tuple[Branch, ...],
    tile: HopperTile,
    a: tuple[Any, ...],
    results: tuple[Any, ...],
    windowed: bool,
    shares_sm: bool,
    by_tma: bool,
) -> tuple[Shape, arguments.Block | None, Packed, Packed, Packed, int]:
    """The block's shape, what TMA stores at once, the weights' maps, parts and batch steps, and the ring's bytes."""
    # What is left over in place of b's rows might pass for a sum that planes have lost.
    source, weights = Source(*a), tuple([Source(*_source(b, b.planes is None)) for b, _, _ in branches])
    shape = shape_of(tile, source, weights, Results(*results), windowed, shares_sm)
    sides = (shape.chunk, 64) if shape.swap else (64, shape.chunk)
    block = arguments.Block(*sides, not source.clipped) if by_tma else None
    views = [layouts.mapped(b.loaded, shape.a.windowed) for b, _, _ in branches]
    parts = [arguments.part(x, arguments.operand(x.b, pointers=False), shape.b[0].rows, block) for x in branches]
    maps = [_maps(view, lane, branches[0].b.values.shape[-2]) for view, lane in zip(views, shape.b, strict=True)]
    steps = Packed(tuple([x.steps for x in views]))
    return shape, block, Packed(tuple(maps)), Packed(tuple(parts)), steps, ring_bytes(shape)


@functools.lru_cache(maxsize=256)
def _feed(a_steps: Any, b_steps: Packed, residual_steps: Any, *numbers: int | None) -> Packed:
    return Packed(Feed(a_steps, b_steps, residual_steps, *[None if x is None else Int(int(x)) for x in numbers]))


def _stores_by_tma(problem: Problem) -> bool:
    written: list[TensorSpec] = [problem.out, *[saved for _, _, saved in problem.branches if saved]]
    return all(map(layouts.tma_writes, written)) and (
        not problem.has_row_groups or all(map(layouts.has_windows, written))
    )


def _results(problem: Problem, choice: Choice, by_tma: bool) -> tuple[Any, ...]:
    residual, groups = problem.residual, problem.groups
    steps = -(-problem.extents[2] // arguments.step_depth(problem, choice.tile))
    may_hold = by_tma and choice.ways == 1 and steps >= HELD_STEPS.value and not (groups and groups.along_k)
    inputs = [x for x in (residual, problem.up) if x] if residual and choice.ways == 1 and not groups else []
    in_ring = inputs and all([layouts.tma_reads(x) and not layouts.is_transposed(x) for x in inputs])
    brought = tuple([x.dtype for x in inputs]) if in_ring else ()
    return problem.out.dtype.itemsize, problem.branches[0].saved is not None, may_hold, brought


def _streams(problem: Problem) -> bool:
    """Whether the few blocks that need a piece of b read it together, so that L2 need not keep it."""
    if problem.groups:
        return problem.has_row_groups and problem.groups.expected <= 64
    m, _, k = problem.extents
    return m <= (512 if k >= 1024 else 256)


def launch(problem: Problem, choice: Choice, tile: HopperTile, sms: int, overlap: Overlap) -> Launch:
    schedule, count = arguments.schedule(problem, choice, False, overlap.first_counter)
    # With more work than SMs, some would get two blocks of this launch, and others none.
    shares_sm = tile.shares_sm and count <= sms and not problem.groups
    windowed = schedule.k_bounds is not None and schedule.starts_anywhere.value
    by_tma, source = tile.rows >= 64 and _stores_by_tma(problem), _source(problem.a, not problem.has_row_groups)
    shape, block, b_maps, parts, b_steps, ring = _weights(
        problem.branches, tile, source, _results(problem, choice, by_tma), windowed, shares_sm, by_tma
    )
    view = layouts.mapped(problem.a.loaded, windowed)

    maps: tuple[TensorMap | Packed, ...] = *_maps(view, shape.raw, 0 if problem.sources else problem.extents[0]), b_maps
    residual_steps = None
    if lane := shape.residual:
        for spec in filter(None, (problem.residual, problem.up)):
            seen, ones, residual_steps = layouts.mapped(spec, False)
            maps += (TensorMap(seen, (*ones, lane.rows, lane.run // lane.size), lane.run),)
    cluster = choice.cluster
    # Steps before the end at which the next kernel may start. A split tile's merge gives it time too.
    lead = MAX_EXTENT if overlap.next else 0 if choice.in_order else 4 if choice.ways == 1 else 1
    prefetch = (48 if shares_sm else 32) * 1024
    ahead = None if problem.groups else prefetch // (tile.cols * tile.depth)
    feed = _feed(view.steps, b_steps, residual_steps, cluster, ahead, lead, _streams(problem), overlap.previous)
    a = arguments.operand(problem.a, problem.sources is not None, problem.quantizes, problem.sources)
    return Launch(
        hopper_gemm,
        min(count + -count % cluster, sms - sms % cluster),
        (maps, arguments.product(problem, a, parts, block), schedule, feed),
        maxnreg=80 if problem.quantizes else 128 if shares_sm else 168,  # On average over the warps.
        shared_memory=ring,
        cluster=cluster if cluster > 1 else None,
        dependent=True,
        SHAPE=shape,
    )
