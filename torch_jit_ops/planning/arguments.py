"""The arguments that both GEMM kernels take, from a problem and a choice."""

import math

import torch
import triton.language as tl

from ..kernels.arguments import Operand, Output, Part, Product, Scale, Schedule, Split, Tiled
from ..runtime import Constant, Counters, Int, Packed, TensorMap, TensorSpec
from ..runtime.spec import ALIGNMENT
from . import layouts
from .problem import BLOCK, Branch, Factor, Problem
from .tiles import Choice, Tile

Block = tuple[int, int] | None  # What TMA stores at once, or None for stores through pointers.

_BAND = Int(16)
_NOT_SAVED = Output(None, None, None)
_RESULTS = {getattr(torch, name): Constant(getattr(tl, name)) for name in ("bfloat16", "float16", "float32", "float64")}


def step_depth(problem: Problem, tile: Tile) -> int:
    """Elements of K in a step. An FP8 step is one scale block."""
    size = problem.branches[0].b.values.dtype.itemsize
    return BLOCK if size == 1 else tile.depth // size


def schedule(problem: Problem, choice: Choice, pointers: bool) -> tuple[Schedule, int]:
    """The schedule, and how many pieces of work it has. `pointers` says that operands are read through them."""
    tile, ways = choice
    m, n, k = problem.extents
    a, b, batch = problem.a.values, problem.branches[0].b.values, problem.out.shape[:-2]
    cols = tile.cols // len(problem.branches)
    count = math.prod(batch) * -(-m // tile.rows) * -(-n // cols) * ways
    split = None
    if ways > 1:
        partials = a.new_empty(
            (count * tile.rows * tile.cols,), torch.float64 if a.dtype.itemsize == 8 else torch.float32
        )
        split = Split(Int(ways), partials, Counters())
    # An extent's divisors only matter along memory, which keeps the number of tokens out of the binary.
    vector = ALIGNMENT // b.dtype.itemsize if pointers else 1
    a_turned = pointers and layouts.is_transposed(a)
    sizes = (
        Int(m, vector if a_turned else 1),
        Int(n, 8),
        Int(k, 1 if a_turned and layouts.is_transposed(b) else vector),
    )
    shape = Constant(tile.rows), Constant(cols), Constant(step_depth(problem, tile))
    return Schedule(*sizes, tuple(map(Int, batch)), _BAND, *shape, split), count


def operand(
    factor: Factor, pointers: bool, tiled: Tiled | None = None, edge: TensorMap | None = None, quantize: bool = False
) -> Operand:
    scale = factor.scale and Scale(layouts.any_strides(factor.scale), Constant(factor.block))
    step, final = (scale, None) if scale and factor.stepped else (None, scale)
    return Operand(layouts.matrix(factor.values) if pointers else None, tiled, edge, step, final, Constant(quantize))


def _output(spec: TensorSpec, block: Block) -> Output:
    dtype = _RESULTS[spec.dtype]
    return Output(None, layouts.tiled(spec, *block), dtype) if block else Output(layouts.matrix(spec), None, dtype)


def part(branch: Branch, b: Operand, offset: int, width: int, block: Block = None) -> Part:
    saved = _output(branch.saved, block) if branch.saved else _NOT_SAVED
    return Part(b, branch.bias and layouts.matrix(branch.bias), saved, Constant(offset), Constant(width))


def product(problem: Problem, a: Operand, parts: tuple[Part, ...] | Packed, block: Block = None) -> Product:
    residual = problem.residual and layouts.matrix(problem.residual)
    gated, saves = len(problem.branches) == 2, problem.branches[0].saved is not None
    flags = Constant(problem.activation), Constant(gated), Constant(saves)
    return Product(a, parts, residual, _output(problem.out, block), *flags)
