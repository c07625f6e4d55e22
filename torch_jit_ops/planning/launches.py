"""The launches that carry out a choice."""

import math

import torch
import triton.language as tl

from ..kernels.arguments import HopperShape, Operand, Output, Part, Product, Schedule, Split
from ..kernels.hopper.kernel import hopper_gemm
from ..kernels.portable import portable_gemm
from ..runtime import Constant, Counters, Int, Launch, TensorSpec
from ..runtime.spec import ALIGNMENT
from . import layouts
from .copies import aligned_copy
from .problem import BLOCK, Branch, Factor, Problem
from .tiles import Choice, HopperTile, PortableTile

_RESULTS = {getattr(torch, name): Constant(getattr(tl, name)) for name in ("bfloat16", "float16", "float32", "float64")}
_RESERVED_BYTES = 1024  # Barriers and alignment. The driver keeps as much again for each block.


def _schedule(problem: Problem, choice: Choice, depth: int) -> tuple[Schedule, int]:
    """The schedule, and how many pieces of work it has."""
    tile, ways, whole = choice
    m, n, k = problem.extents
    a, batch = problem.a.values, problem.out.shape[:-2]
    count = math.prod(batch) * math.ceil(m / tile.rows) * math.ceil(n / tile.cols)
    split = None
    if ways > 1:
        pieces = (count - whole) * ways
        partials = a.new_empty((pieces * tile.rows * tile.cols * len(problem.branches),), _sum_type(problem))
        split, count = Split(Int(whole), Int(ways), partials, Counters()), whole + pieces
    # An extent's divisors only matter along memory, which keeps the row count out of most binaries.
    b = problem.branches[0].b.values
    vector, a_by_rows = ALIGNMENT // b.dtype.itemsize, layouts.is_transposed(a)
    pointers = isinstance(tile, PortableTile) or problem.quantizes
    sizes = (
        layouts.extent(m, vector if pointers and a_by_rows else 1),
        layouts.extent(n, 8),
        layouts.extent(k, vector if pointers and not (a_by_rows and layouts.is_transposed(b)) else 1),
    )
    shape = Constant(tile.rows), Constant(tile.cols), Constant(depth)
    return Schedule(*sizes, tuple(map(Int, batch)), Int(tile.band), *shape, split), count


def _sum_type(problem: Problem) -> torch.dtype:
    return torch.float64 if problem.a.values.dtype == torch.float64 else torch.float32


def _operand(factor: Factor, pointers: bool, block: tuple[int, int] | None = None, quantize: bool = False) -> Operand:
    matrix = layouts.matrix(factor.values) if pointers else None
    tiled = block and layouts.tiled(factor.values, *block)
    scale = layouts.scale(factor)
    scales = (scale, None) if factor.stepped else (None, scale)
    return Operand(matrix, tiled, *scales, Constant(quantize))


def _output(spec: TensorSpec, block: tuple[int, int] | None) -> Output:
    dtype = _RESULTS[spec.dtype]
    return Output(None, layouts.tiled(spec, *block), dtype) if block else Output(layouts.matrix(spec), None, dtype)


def _part(branch: Branch, b: Operand, offset: int, width: int, block: tuple[int, int] | None) -> Part:
    saved = _output(branch.saved, block) if branch.saved else Output(None, None, None)
    return Part(b, branch.bias and layouts.matrix(branch.bias), saved, Constant(offset), Constant(width))


def _product(problem: Problem, a: Operand, parts: list[Part], block: tuple[int, int] | None) -> Product:
    residual = problem.residual and layouts.matrix(problem.residual)
    gated, saves = len(problem.branches) == 2, problem.branches[0].saved is not None
    flags = Constant(problem.activation), Constant(gated), Constant(saves)
    return Product(a, tuple(parts), residual, _output(problem.out, block), *flags)


def step_depth(problem: Problem, tile: HopperTile | PortableTile) -> int:
    """Elements of K in a step. An FP8 step is one scale block."""
    size = problem.branches[0].b.values.dtype.itemsize
    return BLOCK if size == 1 else max(tile.depth // size, 16)


def _portable(problem: Problem, choice: Choice, tile: PortableTile, precision: str) -> Launch:
    target, depth = problem.out.target, step_depth(problem, tile)
    schedule, count = _schedule(problem, choice, depth)
    parts = [_part(branch, _operand(branch.b, True), 0, tile.cols, None) for branch in problem.branches]
    a_bytes, b_bytes = problem.a.values.dtype.itemsize, problem.branches[0].b.values.dtype.itemsize
    stage_bytes = depth * (tile.rows * a_bytes + len(parts) * tile.cols * b_bytes)
    dependent = target.arch >= 90
    return Launch(
        portable_gemm,
        count,
        (_product(problem, _operand(problem.a, True, None, problem.quantizes), parts, None), schedule),
        num_warps=tile.warps,
        num_stages=min(tile.max_stages, (target.shared_memory - _RESERVED_BYTES) // stage_bytes),
        dependent=dependent,
        SWAP=tile.swap,
        PRECISION=precision,
        THREADS=32 * tile.warps,
        DEPENDENT=dependent,
    )


def _hopper(problem: Problem, choice: Choice, tile: HopperTile, sms: int) -> Launch:
    out, depth = problem.out, step_depth(problem, tile)
    size, rows = problem.branches[0].b.values.dtype.itemsize, tile.rows // tile.roles
    chunk = tile.cols if tile.swap else min(tile.chunk_bytes // out.dtype.itemsize, *tile.widths)
    staging = tile.staging
    written = [out, *[branch.saved for branch in problem.branches if branch.saved]]
    block = (rows, chunk) if staging and all(map(layouts.tma_writes, written)) else None

    ahead = tile.ahead > 0 and not layouts.is_transposed(problem.branches[0].b.values)
    parts = []
    for branch in problem.branches:
        offset = 0
        for width in (128, 128) if size == 1 and tile.widths == (256,) else tile.widths:
            parts.append(_part(branch, _operand(branch.b, ahead, (width, depth)), offset, width, block))
            offset += width
    a = _operand(problem.a, problem.quantizes, None if problem.quantizes else (tile.rows, depth), problem.quantizes)

    cols = tile.cols * len(problem.branches)
    stage_bytes = (tile.rows + cols) * depth * size
    b = problem.branches[0].b
    scale_bytes = 4 * (tile.rows + (cols if b.stepped and b.block == 1 else cols // chunk)) * (size == 1)
    room = (out.target.shared_memory - _RESERVED_BYTES) // 2 if tile.shares_sm else out.target.shared_memory
    room -= 512 + staging * tile.rows * chunk * out.dtype.itemsize
    shape = HopperShape(
        roles=tile.roles,
        swap=tile.swap,
        chunk=chunk,
        stages=min(tile.max_stages, room // (stage_bytes + scale_bytes)),
        stage_bytes=stage_bytes - problem.quantizes * tile.rows * depth,
        copies_scales=problem.a.stepped or any(branch.b.stepped for branch in problem.branches),
        staging=staging,
        turns=tile.turns,
    )
    schedule, count = _schedule(problem, choice, depth)
    arguments = _product(problem, a, parts, block), schedule, Int(tile.ahead // cols) if ahead else None
    registers = 80 if problem.quantizes else 128 if tile.shares_sm else 168
    return Launch(hopper_gemm, min(count, sms), arguments, maxnreg=registers, dependent=True, SHAPE=shape)


def _readable(factor: Factor, by_tma: bool, launches: list[Launch]) -> Factor:
    values, scale = factor
    fp8, transposed = values.dtype.itemsize == 1, layouts.is_transposed(values)
    if (fp8 and transposed) or (by_tma and not layouts.tma_view(values)):  # Tensor cores read FP8 along K only.
        values = aligned_copy(values.mT, launches).mT if transposed and not fp8 else aligned_copy(values, launches)
    if scale is not None and scale.dtype != torch.float32:
        scale = aligned_copy(scale, launches, torch.float32)
    return Factor(values, scale)


def launches_for(problem: Problem, choice: Choice, sms: int, precision: str) -> list[Launch]:
    launches: list[Launch] = []
    tile = choice.tile
    by_tma = isinstance(tile, HopperTile)
    a = problem.a if problem.quantizes else _readable(problem.a, by_tma, launches)
    weights = [_readable(branch.b, by_tma, launches) for branch in problem.branches]
    if launches:
        branches = tuple(branch._replace(b=b) for branch, b in zip(problem.branches, weights, strict=True))
        problem = problem._replace(a=a, branches=branches)
    if isinstance(tile, HopperTile):
        return [*launches, _hopper(problem, choice, tile, sms)]
    return [*launches, _portable(problem, choice, tile, precision)]
