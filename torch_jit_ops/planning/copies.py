"""Launches that copy a tensor into scratch memory in a form that the GEMM kernels can read."""

import math

import torch

from ..kernels.arguments import Schedule
from ..kernels.repack import repack
from ..runtime import Constant, Int, Launch, TensorSpec
from . import layouts

_ROW_BYTES = 128  # Rows that start on a cache line load faster than merely aligned ones.


def without_repeats(spec: TensorSpec) -> TensorSpec:
    batch = [size if stride else 1 for size, stride in zip(spec.shape[:-2], spec.strides[:-2], strict=True)]
    return spec.as_strided((*batch, *spec.shape[-2:]), spec.strides)


def elementwise_schedule(
    shape: tuple[int, ...], tile_m: int, tile_n: int, rows_along_memory: bool = False
) -> tuple[Schedule, int]:
    """The schedule of a kernel without K, row by row, and how many tiles it has."""
    *batch, rows, cols = shape
    sizes = Int(rows, 16 if rows_along_memory else 1), Int(cols, 16), Int(0)
    tile = Constant(tile_m), Constant(tile_n), Constant(1)
    schedule = Schedule(*sizes, tuple(map(Int, batch)), Int(1), None, None, None, None, None, *tile)
    return schedule, math.prod(batch) * -(-rows // tile_m) * -(-cols // tile_n)


def _copy(source: TensorSpec | None, target: TensorSpec) -> Launch:
    turns = source is not None and layouts.is_transposed(source)
    schedule, count = elementwise_schedule(target.shape, *((64, 64) if turns else (8, 256)), turns)
    e8m0, dependent = source is not None and source.dtype == torch.float8_e8m0fnu, target.target.arch >= 90
    as_bytes = [x and layouts.matrix(x.view(torch.uint8) if x.dtype.itemsize == 1 else x) for x in (source, target)]
    return Launch(repack, count, (*as_bytes, schedule), dependent=dependent, E8M0=e8m0, DEPENDENT=dependent)


def zero_fill(target: TensorSpec) -> Launch:
    return _copy(None, target)


def padded_rows(like: TensorSpec, dtype: torch.dtype) -> TensorSpec:
    """Scratch memory of `like`'s shape in which every row starts a cache line."""
    *outer, cols = like.shape
    return like.new_empty((*outer, cols + -cols % (_ROW_BYTES // dtype.itemsize)), dtype).narrow(-1, 0, cols)


def aligned_copy(spec: TensorSpec, launches: list[Launch], dtype: torch.dtype | None = None) -> TensorSpec:
    """Append a launch that copies `spec` into aligned rows, and return the copy."""
    source = without_repeats(spec)
    copy = padded_rows(source, dtype or spec.dtype)
    launches.append(_copy(source, copy))
    return copy.expand(spec.shape)
