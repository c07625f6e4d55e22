"""A tile's residual on its way to the math roles: through the ring after the last step of K, or through pointers."""

import triton.language as tl

from ..arguments import Product, Schedule, Work
from ..epilogue import load_residuals
from ..schedule import cells
from . import ptx, ring, wgmma
from ._gluon import gl, gluon, hopper
from .store import indices, place


@gluon.jit
def take(at: ring.Position, route: tl.tuple, FIRST: gl.constexpr, ROLE: gl.constexpr, SHAPE: gl.constexpr) -> tl.tuple:
    """The residuals of a role's chunks from `FIRST` on that the next stage holds, and the ring's place after it."""
    LANE: gl.constexpr = SHAPE.residual
    DTYPE: gl.constexpr = gl.float32 if LANE.size == 4 else gl.float16 if LANE.element == "f16" else gl.bfloat16
    CHUNK_BYTES: gl.constexpr = SHAPE.chunk * LANE.size * LANE.rows * SHAPE.residuals
    rows, cols = indices(wgmma.zeros(SHAPE.chunk, gl.int32), ROLE * SHAPE.share, 0)
    in_box, box = rows[:, None] * LANE.run + cols[None, :] * LANE.size % LANE.run, cols[None, :] * LANE.size // LANE.run
    first = ring.tiles(at, SHAPE) + (in_box ^ in_box >> 3 & LANE.run - 16) + box * (SHAPE.residuals * LANE.box_bytes)
    ptx.wait(ring.barriers(at, SHAPE) + ring.FULL, at.phase)
    chunks = ()
    for j in gl.static_range(min(LANE.boxes * LANE.box_bytes // CHUNK_BYTES, SHAPE.chunks - FIRST)):
        found = ()
        for i in gl.static_range(gl.constexpr(SHAPE.residuals)):
            found += (ptx.load(first + (j * CHUNK_BYTES + i * LANE.box_bytes), DTYPE, 2),)
        chunks += (found,)
    hopper.fence_async_shared()  # These reads end before TMA writes here again.
    ptx.sync_warp()
    ring.release(route, at.stage, True)
    return chunks, ring.advance(at, SHAPE)


@gluon.jit
def prefetch(product: Product, schedule: Schedule, work: Work, ROLE: gl.constexpr, SHAPE: gl.constexpr) -> None:
    """Bring a role's rows of a residual that is read through pointers to L2 while the main loop runs."""
    if product.residual is not None and SHAPE.residual is None:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
        rows = (
            work.row
            + place(SHAPE, ROLE, 0)[0]
            + gl.arange(0, min(schedule.tile_m, gl.constexpr(SHAPE.share)), gl.SliceLayout(1, LAYOUT))
        )
        lines = work.col + gl.arange(0, 8, gl.SliceLayout(0, LAYOUT)) * schedule.tile_n // 8
        at = cells(product.residual, work, gl.minimum(rows, work.row_end - 1), gl.minimum(lines, schedule.n - 1))
        gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at.to(gl.int64)], gl.int32, False, 1)


@gluon.constexpr_function
def _wide_layout(width: int, second_lane: int) -> gl.DistributedLinearLayout:
    """A chunk's layout with other columns to a thread: 8 neighbours if `second_lane` is 16, and 4 if it is 4."""
    registers = [[0, col] for col in (1, 2, 4, 16, 32, 64) if col < width and col != second_lane]
    lanes = [[0, 8], [0, second_lane], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([*registers, [8, 0]], lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def read(product: Product, schedule: Schedule, work: Work, row: tl.tensor, col: tl.tensor, like: tl.tensor) -> tl.tuple:
    """Through pointers. In the accumulator's own layout, each load would touch eight cache lines for 128 bytes."""
    if like.shape[0] == 64 and like.shape[1] >= 32:
        like = gl.zeros(like.shape, gl.int1, _wide_layout(like.shape[1], 16))
    return load_residuals(product, schedule, work, *indices(like, row, col))


@gluon.jit
def narrow(residual: tl.tensor, LAYOUT: gl.constexpr) -> tl.tensor:
    """What `read` gave, in two rounds of shuffles. In one step the compiler would go through shared memory."""
    if residual.shape[0] == 64 and residual.shape[1] >= 32:
        residual = gl.convert_layout(residual, _wide_layout(residual.shape[1], 4))
    return gl.convert_layout(residual, LAYOUT)
