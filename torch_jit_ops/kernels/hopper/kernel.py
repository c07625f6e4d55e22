"""The Hopper kernel. Its blocks are persistent, and their warps have fixed roles around a ring of stages.

    role        warps   waits on  arrives on
    load        1       empty     full, through TMA's byte count; or arrived, for a 16-bit `a` of an FP8 product
    scales      0 or 1  empty     full, as each thread's copies land
    gather      0 or 2  empty     full, likewise; only when `a` has `sources`
    quantize    0 or 4  arrived   full
    math        4 each  full      empty, in every block of a cluster; one or two roles share the tile

A tile takes a stage for each step of K, and then those that its residual needs.
Two or four blocks may run as a cluster. They go through K in step, and take turns to fetch what they share.
Two math roles that promote their sums also take turns at the tensor cores, through named barriers 10 and 11.
"""

import triton.language as tl

from ..arguments import Product, Schedule
from ..schedule import locate, work_count
from . import ptx, residual, ring, wgmma
from ._gluon import gl, gluon, tma
from .helpers import copy_scales, gather, quantize
from .load import load
from .multiply import multiply, multiply_promoted
from .shape import Feed
from .store import empty_outbox, make_staging, store_held
from .write import load_terms, write


@gluon.jit
def _math(
    product: Product, schedule: Schedule, feed: Feed, staging: tl.tensor, ROLE: gl.constexpr, SHAPE: gl.constexpr
) -> None:
    """A role without rows still multiplies. Blocks that share operands find them in L2 only while they keep
    step, and skipping such work made grouped products up to 12% slower."""
    CHUNKS: gl.constexpr = SHAPE.chunks * len(SHAPE.b)
    # The widest loops that promote have no register to spare for the epilogue's terms.
    TIGHT: gl.constexpr = len(SHAPE.promoted) > 0 and CHUNKS * SHAPE.chunk >= 192
    ring.join(feed)
    at, outbox = ring.first_position(0, SHAPE), empty_outbox(schedule, SHAPE)
    first_empty = ring.barriers(at, SHAPE) + ring.EMPTY
    if SHAPE.turns and ROLE == 1:
        ptx.turn("arrive", 0)
    ring.await_inputs(feed)
    count = work_count(schedule)
    for index in range(gl.program_id(0), count, gl.num_programs(0)):
        work, chunks = locate(schedule, index), ()
        route = ring.release_route(first_empty, feed, work, count)
        residual.prefetch(product, schedule, work, ROLE, SHAPE)
        if not TIGHT:
            terms = load_terms(product, schedule, work, ROLE, SHAPE)
        for _ in gl.static_range(CHUNKS):
            chunks += (wgmma.zeros(SHAPE.chunk, gl.float32),)
        if len(SHAPE.direct) > 0:
            chunks, at, outbox = multiply(chunks, product, schedule, work, at, route, staging, outbox, ROLE, SHAPE)
        if len(SHAPE.promoted) > 0:
            chunks, at = multiply_promoted(chunks, product, schedule, work, at, route, ROLE, SHAPE)
        if TIGHT:
            terms = load_terms(product, schedule, work, ROLE, SHAPE)
        at, outbox = write(chunks, terms, at, route, product, staging, outbox, schedule, work, ROLE, SHAPE)
    store_held(outbox, product, staging, schedule, 0, 0, ROLE, SHAPE)
    if SHAPE.turns and ROLE == 0:
        ptx.turn("sync", 0)
    if product.out.tiled is not None:
        tma.store_wait(0)
    ptx.leave()


@gluon.jit
def _supply(product: Product, schedule: Schedule, feed: Feed, SHAPE: gl.constexpr) -> None:
    ring.join(feed)
    warp = ptx.uniform(ptx.thread() >> 5)
    if warp == 0:
        load(product, schedule, feed, SHAPE)
    if SHAPE.copies_scales:  # noqa: SIM102
        if warp == 1:
            copy_scales(product, schedule, feed, SHAPE)
    if product.a.sources is not None:  # noqa: SIM102
        if warp >= 2:
            gather(product.a, schedule, SHAPE)
    ptx.leave()


@gluon.jit
def hopper_gemm(maps: tl.tuple, product: Product, schedule: Schedule, feed: Feed, SHAPE: gl.constexpr) -> None:
    """`ptx.map_address` finds the `maps`: two for a, two for each part's b, and one for each residual in the ring."""
    FIRST: gl.constexpr = 0
    SUPPLY: gl.constexpr = 40 if product.a.sources is None else 56  # Registers.
    ring.init_barriers(product, feed, SHAPE)
    one, other = make_staging(product, SHAPE), make_staging(product, SHAPE)
    # Each call is spelled out, since a list of roles cannot be built up: see `arguments`.
    if product.a.quantize:
        gl.warp_specialize(
            [
                (_math, (product, schedule, feed, one, FIRST, SHAPE)),
                (quantize, (product, schedule, feed, SHAPE)),
                (_supply, (product, schedule, feed, SHAPE)),
            ],
            [4, 4],
            [64, SUPPLY],
        )
    elif SHAPE.roles == 2:
        gl.warp_specialize(
            [
                (_math, (product, schedule, feed, one, FIRST, SHAPE)),
                (_math, (product, schedule, feed, other, FIRST + 1, SHAPE)),
                (_supply, (product, schedule, feed, SHAPE)),
            ],
            [4, 4],
            [252 - SUPPLY // 2, SUPPLY],
        )
    else:
        gl.warp_specialize(
            [(_math, (product, schedule, feed, one, FIRST, SHAPE)), (_supply, (product, schedule, feed, SHAPE))],
            [4],
            [SUPPLY],
        )
