"""The Hopper kernel. Its blocks are persistent, and their warps have fixed roles around a ring of stages.

    role        warps   waits on  arrives on
    load        1       empty     full, through TMA's byte count and the scales' copies; or arrived, for a 16-bit `a`
    quantize    0 or 4  arrived   full; only when `a` comes in 16 bits for an FP8 product
    gather      0 or 2  empty     full, as each thread's copies land; only when `a` has `sources`
    math        4 each  full      empty; one or two roles share the tile's rows

Two FP8 math roles also take turns at the tensor cores, through named barriers 10 and 11.
"""

import triton.language as tl

from .. import overlap
from ..arguments import Handover, Product, Schedule
from ..schedule import locate, work_count
from ._gluon import gl, gluon, hopper, tma
from .load import gather, load, quantize
from .multiply import multiply, multiply_scaled, turn
from .prefetch import prefetch_residual, prefetch_weights
from .ring import GATHERING_WARPS, Ring, make_ring
from .write import load_terms, make_staging, write


@gluon.jit
def _math(
    product: Product, schedule: Schedule, ring: Ring, staging: tl.tensor, ROLE: gl.constexpr, SHAPE: gl.constexpr
) -> None:
    """A role without rows still multiplies. Blocks that share operands find them in L2 only while they keep
    step, and skipping such work made grouped products up to 12% slower."""
    ROWS: gl.constexpr = schedule.tile_m // SHAPE.roles
    SCALED: gl.constexpr = ring.a.tiles.dtype.is_fp8()
    TURNS: gl.constexpr = SCALED and SHAPE.roles == 2
    # The widest FP8 loop with step scales has no register to spare for the epilogue's terms.
    TIGHT: gl.constexpr = SHAPE.copies_scales and schedule.tile_n * (1 if product.gate is None else 2) == 256
    stage, phase, slot = 0, 0, 0
    if TURNS and ROLE == 1:
        turn("arrive", 0)
    overlap.wait_for_previous(True)
    for index in range(gl.program_id(0), work_count(schedule), gl.num_programs(0)):
        work = locate(schedule, index)
        prefetch_residual(product, schedule, work, work.row + ROLE * ROWS, ROWS)
        if not TIGHT:
            terms = load_terms(product, schedule, work, work.row + ROLE * ROWS, ROWS, SHAPE.chunk)
        if SCALED:
            chunks, stage, phase = multiply_scaled(
                product, schedule, ring, work, stage, phase, ROLE, ROWS, SHAPE.swap, SHAPE.chunk, TURNS
            )
        else:
            chunks, stage, phase = multiply(
                product, schedule, ring, work, stage, phase, ROLE, ROWS, SHAPE.swap, SHAPE.chunk
            )
        if TIGHT:
            terms = load_terms(product, schedule, work, work.row + ROLE * ROWS, ROWS, SHAPE.chunk)
        slot = write(chunks, terms, product, staging, slot, schedule, work, ROLE, SHAPE.staging)
    if TURNS and ROLE == 0:
        turn("sync", 0)
    if product.out.tiled is not None:
        tma.store_wait(0)


@gluon.jit
def hopper_gemm(product: Product, schedule: Schedule, handover: Handover, SHAPE: gl.constexpr) -> None:
    if handover is not None:
        work = locate(schedule, gl.program_id(0))
        for i in gl.static_range(len([0 for _ in product.parts])):
            prefetch_weights(product.parts[i], schedule, work, handover.prefetch)
    ring = make_ring(product, schedule, SHAPE.stages, SHAPE.roles, SHAPE.chunk)
    hopper.fence_async_shared()
    ROWS: gl.constexpr = schedule.tile_m // SHAPE.roles
    FIRST: gl.constexpr = 0
    one, other = make_staging(product, ROWS, SHAPE), make_staging(product, ROWS, SHAPE)
    # Each call is spelled out, since a list of roles cannot be built up: see `arguments`.
    if product.a.quantize:
        gl.warp_specialize(
            [
                (_math, (product, schedule, ring, one, FIRST, SHAPE)),
                (quantize, (schedule, ring)),
                (load, (product, schedule, ring, handover, SHAPE)),
            ],
            [4, 1],
            [64, 40],
        )
    elif product.a.sources is not None and SHAPE.roles == 2:
        gl.warp_specialize(
            [
                (_math, (product, schedule, ring, one, FIRST, SHAPE)),
                (_math, (product, schedule, ring, other, FIRST + 1, SHAPE)),
                (gather, (product.a, schedule, ring)),
                (load, (product, schedule, ring, handover, SHAPE)),
            ],
            [4, GATHERING_WARPS, 1],
            [224, 56, 56],
        )
    elif product.a.sources is not None:
        gl.warp_specialize(
            [
                (_math, (product, schedule, ring, one, FIRST, SHAPE)),
                (gather, (product.a, schedule, ring)),
                (load, (product, schedule, ring, handover, SHAPE)),
            ],
            [GATHERING_WARPS, 1],
            [56, 56],
        )
    elif SHAPE.roles == 2:
        gl.warp_specialize(
            [
                (_math, (product, schedule, ring, one, FIRST, SHAPE)),
                (_math, (product, schedule, ring, other, FIRST + 1, SHAPE)),
                (load, (product, schedule, ring, handover, SHAPE)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [(_math, (product, schedule, ring, one, FIRST, SHAPE)), (load, (product, schedule, ring, handover, SHAPE))],
            [1],
            [40],
        )
