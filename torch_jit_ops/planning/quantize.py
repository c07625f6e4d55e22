"""The launches that quantise a tensor."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl

from ..kernels.arguments import Form
from ..kernels.quantize import join_scales, quantize_tiles
from ..runtime import Constant, Int, Launch, TensorSpec
from . import layouts
from .copies import elementwise_schedule, padded_rows
from .problem import BLOCK, Factor

WHOLE = -1
_LONGEST_ROW = 32768  # That one block holds in its registers.
_FORMATS = {torch.float8_e4m3fn: tl.float8e4nv, torch.float8_e5m2: tl.float8e5}


class Quantized(NamedTuple):
    """Where to put a tensor that is quantised in blocks of `block`: 1, 128 or `WHOLE` in each dimension."""

    data: TensorSpec
    scale: TensorSpec
    block: tuple[int, int]

    @property
    def mT(self) -> "Quantized":  # noqa: N802
        return Quantized(self.data.mT, self.scale.mT, (self.block[1], self.block[0]))


class _Tile(NamedTuple):
    rows: int
    cols: int
    warps: int
    patch: int = 1  # See `quantize_tiles`.


def require_fp8(spec: TensorSpec) -> None:
    if spec.target.arch < 89:
        name = spec.target.gfx or f"sm_{spec.target.arch}"
        raise RuntimeError(f"this GPU is {name}; FP8 needs sm_89 (Ada) or newer")


def _form(data: TensorSpec | None, scale: TensorSpec, block: tuple[int, int], given: bool = False) -> Form:
    flags = block[0] != 1, block[1] != 1, given
    return Form(data and layouts.matrix(data), layouts.any_strides(scale), *map(Constant, flags))


def _tiles(x: TensorSpec, forms: Sequence[Form], tile: _Tile, power_of_two: bool) -> Launch:
    schedule, count = elementwise_schedule(x.shape, tile.rows, tile.cols, rows_along_memory=tile.patch > 1)
    dependent = x.target.arch >= 90
    return Launch(
        quantize_tiles,
        count,
        (layouts.matrix(x), tuple(forms), schedule),
        num_warps=tile.warps,
        dependent=dependent,
        PATCH=tile.patch,
        POWER_OF_TWO=power_of_two,
        DEPENDENT=dependent,
    )


def _tile_for(targets: Sequence[Quantized]) -> _Tile:
    """The fastest of the shapes that were measured on an H100."""
    data, _, (rows, cols) = targets[0]
    if len(targets) > 1:
        return _Tile(BLOCK, BLOCK, 4, 16)
    if layouts.is_transposed(data):
        return _Tile(BLOCK, 64, 4, 8) if (rows, cols) == (BLOCK, 1) else _Tile(BLOCK, BLOCK, 16, 4)
    return _Tile(32, BLOCK, 4) if rows == 1 and cols != WHOLE else _Tile(BLOCK, BLOCK, 8)


def _in_two_passes(x: TensorSpec, target: Quantized, power_of_two: bool) -> list[Launch]:
    """A block that spans several tiles: measure the tiles, join their maxima, then quantise."""
    data, scale, block = target
    counts = [extent if size == 1 else -(-extent // BLOCK) for extent, size in zip(x.shape[-2:], block, strict=True)]
    largest = x.new_empty((*x.shape[:-2], *counts), torch.int32)
    spans = [Int(count if size == WHOLE else 1, 1, 64) for count, size in zip(counts, block, strict=True)]
    schedule, count = elementwise_schedule(scale.shape, 1, 1)
    arguments = layouts.any_strides(largest), layouts.any_strides(scale), schedule, *spans
    return [
        _tiles(x, [_form(None, largest, block)], _Tile(BLOCK, BLOCK, 8), False),
        Launch(join_scales, count, arguments, num_warps=1, FORMAT=_FORMATS[data.dtype], POWER_OF_TWO=power_of_two),
        _tiles(x, [_form(data, scale, block, given=True)], _tile_for([target]), False),
    ]


def plan_quantize(x: TensorSpec, targets: Sequence[Quantized], power_of_two: bool = False) -> list[Launch]:
    """Quantise `x` [..., rows, cols] into each target, reading it once. Only a lone target may have a whole extent."""
    require_fp8(x)
    if layouts.is_transposed(x):
        x, targets = x.mT, [target.mT for target in targets]
    (*_, block), cols = targets[0], x.shape[-1]
    forms = [_form(*target) for target in targets]
    if block == (1, WHOLE) and 0 < cols <= _LONGEST_ROW:
        width = max(1 << (cols - 1).bit_length(), BLOCK)
        return [_tiles(x, forms, _Tile(max(4096 // width, 1), width, max(width // 2048, 4)), power_of_two)]
    if WHOLE in block:
        return _in_two_passes(x, targets[0], power_of_two)
    return [_tiles(x, forms, _tile_for(targets), power_of_two)]


def scratch_for(x: TensorSpec, rows_per_scale: int) -> Quantized:
    """Scratch memory for `x` [..., rows, K] in e4m3, laid out as the GEMM reads it fastest."""
    *batch, rows, depth = x.shape
    scale = x.new_empty((*batch, -(-depth // BLOCK), -(-rows // rows_per_scale)), torch.float32).mT
    return Quantized(padded_rows(x, torch.float8_e4m3fn), scale, (rows_per_scale, BLOCK))


def quantized(x: TensorSpec, rows_per_scale: int, launches: list[Launch]) -> Factor:
    """Append the launch that quantises `x` into scratch memory, and return the result."""
    target = scratch_for(x, rows_per_scale)
    launches += plan_quantize(x, [target])
    return Factor(target.data, target.scale)
