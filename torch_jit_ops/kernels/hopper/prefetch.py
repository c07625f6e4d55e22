"""Cache hints. They change no result, even where another kernel is still writing: L2 is coherent."""

import triton.language as tl

from ..arguments import Part, Product, Schedule, Work
from ..schedule import cells, skip_batch
from ._gluon import gl, gluon


@gluon.jit
def prefetch_weights(part: Part, schedule: Schedule, work: Work, bytes_per_row: tl.tensor) -> None:
    """Ask L2 for the start of the work's b, whose rows run along K."""
    SIZE: gl.constexpr = part.b.tiled.map.dtype.primitive_bitwidth // 8
    inner, depth = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])), work.first * schedule.tile_k
    rows = work.col + part.offset + inner
    size = min(bytes_per_row // SIZE, min(work.last * schedule.tile_k, schedule.k) - depth) * SIZE & -16
    at = skip_batch(part.b.matrix.data, part.b.matrix.batch_strides, work) + depth + rows * part.b.matrix.row_stride
    gl.inline_asm_elementwise(
        "{.reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;}",
        "=r,l,r",
        [at.to(gl.int64), gl.where((inner < part.width) & (rows < schedule.n), size, 0)],
        gl.int32,
        False,
        1,
    )


@gluon.jit
def prefetch_residual(product: Product, schedule: Schedule, work: Work, row: tl.tensor, ROWS: gl.constexpr) -> None:
    """Bring a role's share of the residual to L2 while the main loop runs."""
    if product.residual is not None:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
        rows = gl.minimum(row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), work.row_end - 1)
        lines = gl.minimum(work.col + gl.arange(0, 8, gl.SliceLayout(0, LAYOUT)) * schedule.tile_n // 8, schedule.n - 1)
        at = cells(product.residual, work, rows, lines).to(gl.int64)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [at], gl.int32, False, 1)
