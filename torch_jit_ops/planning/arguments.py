"""The arguments that both GEMM kernels take, from a problem and a choice."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ..kernels.arguments import Operand, Output, Part, Product, Scale, Schedule, Split, Tiled
from ..runtime import Constant, Counters, Int, Packed, TensorMap, TensorSpec
from ..runtime.spec import ALIGNMENT
from . import layouts
from .problem import Branch, Factor, Problem
from .tiles import Choice, Tile

_BARE: Any = Packed(Operand(None, None, None, None, Constant(False)))
_FLAGS = Constant(False), Constant(True)
_NOT_SAVED = Output(None, None, None, None)
_RESULTS = {getattr(torch, name): Constant(getattr(tl, name)) for name in ("bfloat16", "float16", "float32", "float64")}


class Block(NamedTuple):
    """What TMA stores at once. Without one, results are stored through pointers."""

    rows: int
    cols: int
    windowed: bool


@functools.cache
def _constants(*values: int) -> tuple[Constant, ...]:
    return tuple(map(Constant, values))


@functools.lru_cache(maxsize=256)  # These come again with each new number of rows.
def _sizes(
    n: int, k: int, k_factor: int, batch: tuple[int, ...], band: int, across: int | None
) -> tuple[Int, Int, Any, Int, Any]:
    doublings = None if across is None else Int(across.bit_length() - 1)
    return Int(n, 8), Int(k, k_factor), tuple(map(Int, batch)), Int(band), doublings


def step_depth(problem: Problem, tile: Tile) -> int:
    """Elements of K in a step."""
    return tile.depth // problem.branches[0].b.loaded.dtype.itemsize


def _is_cut_by_tma(operand: TensorSpec) -> bool:
    """Whether TMA can start and stop anywhere along K, which it can only along outer dimensions."""
    return layouts.is_transposed(operand) and layouts.has_windows(operand)


def schedule(problem: Problem, choice: Choice, pointers: bool, first_counter: int = 0) -> tuple[Schedule, int]:
    """The schedule, and the most pieces of work that it has. `pointers` says that operands are read through them."""
    tile, ways, groups = choice.tile, choice.ways, problem.groups
    m, n, k = problem.extents
    a, b, batch = problem.a.values, problem.branches[0].b.values, problem.out.shape[:-2]
    cols = tile.cols // len(problem.branches)
    row_tiles = k_bounds = split = anywhere = None
    count = math.prod(batch) * -(-m // tile.rows)
    if groups and groups.along_k:
        # FP8 steps are scale blocks, which count from column 0.
        k_bounds = groups.table(None)
        anywhere = Constant(
            b.dtype.itemsize > 1
            and (pointers or all(map(_is_cut_by_tma, (a, *[x.b.values for x in problem.branches]))))
        )
    elif groups:
        row_tiles, count, batch = groups.table(tile.rows), groups.most_tiles(tile.rows), ()
    count *= -(-n // cols) * ways
    if ways > 1:
        wide = torch.float64 if a.dtype.itemsize == 8 else torch.float32
        split = Split(Int(ways), a.new_empty((count * tile.rows * tile.cols,), wide), Counters(), Int(first_counter))
    # An extent's divisors only matter along memory, which keeps the number of tokens out of the binary.
    vector = ALIGNMENT // b.dtype.itemsize if pointers or problem.sources else 1
    a_turned = pointers and layouts.is_transposed(a)
    k_factor = 1 if a_turned and layouts.is_transposed(b) else vector
    sizes = _sizes(n, k, k_factor, batch, choice.band, None if pointers else choice.across)
    shape = _constants(tile.rows, cols, step_depth(problem, tile))
    return Schedule(Int(m, vector if a_turned else 1), *sizes, split, row_tiles, k_bounds, anywhere, *shape), count


def operand(factor: Factor, pointers: bool, quantize: bool = False, sources: TensorSpec | None = None) -> Operand:
    pointers = pointers or factor.planes is not None
    if not (pointers or quantize or factor.scale):
        return _BARE
    scale = factor.scale and Scale(layouts.any_strides(factor.scale), Constant(factor.block))
    step, final = (scale, None) if scale and factor.stepped else (None, scale)
    return Operand(layouts.matrix(factor.values) if pointers else None, sources, step, final, Constant(quantize))


def _output(
    spec: TensorSpec, block: Block | None, scale: TensorSpec | None = None, dtype: torch.dtype | None = None
) -> Output:
    rest = scale and layouts.any_strides(scale), _RESULTS[dtype if scale and dtype else spec.dtype]
    if block is None:
        return Output(layouts.matrix(spec), None, *rest)
    seen, ones, steps = layouts.mapped(spec, block.windowed)
    return Output(None, Tiled(TensorMap(seen, (*ones, block.rows, block.cols)), steps, _FLAGS[block.windowed]), *rest)


def part(branch: Branch, b: Operand, width: int, block: Block | None = None) -> Part:
    saved = _output(branch.saved, block) if branch.saved else _NOT_SAVED
    return Part(b, branch.bias and layouts.matrix(branch.bias), saved, Constant(width))


def product(problem: Problem, a: Operand, parts: tuple[Part, ...] | Packed, block: Block | None = None) -> Product:
    residual = problem.residual and layouts.matrix(problem.residual)
    gate, saves = Constant(problem.gate) if len(problem.branches) == 2 else None, problem.branches[0].saved is not None
    out = _output(problem.out, block, problem.out_scale, problem.rounds_to)
    up = problem.up and layouts.matrix(problem.up)
    return Product(a, parts, residual, up, out, Constant(problem.activation), gate, _FLAGS[saves])
