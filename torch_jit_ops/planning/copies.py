"""Launches that copy a tensor into scratch memory in a form that the GEMM kernels can read."""

import math

import torch

from ..kernels.arguments import Schedule
from ..kernels.repack import repack
from ..runtime import Constant, Int, Launch, TensorSpec
from . import layouts

_ROW_BYTES = 128  # Rows that start on a cache line load faster than merely aligned ones.


def _without_repeats(spec: TensorSpec) -> TensorSpec:
    batch = [size if stride else 1 for size, stride in zip(spec.shape[:-2], spec.strides[:-2], strict=True)]
    return spec.as_strided((*batch, *spec.shape[-2:]), spec.strides)


def _copy(source: TensorSpec, target: TensorSpec) -> Launch:
    *batch, rows, cols = source.shape
    tile_m, tile_n = (64, 64) if layouts.is_transposed(source) else (8, 256)
    m, n = Int(rows, 16 if tile_m == 64 else 1), Int(cols, 16)
    schedule = Schedule(m, n, Int(0), tuple(map(Int, batch)), Int(1), Constant(tile_m), Constant(tile_n), Constant(1))
    grid = math.prod(batch) * math.ceil(rows / tile_m) * math.ceil(cols / tile_n)
    e8m0, dependent = source.dtype == torch.float8_e8m0fnu, source.target.arch >= 90
    if source.dtype.itemsize == 1:  # Moved as bytes.
        source, target = source.view(torch.uint8), target if e8m0 else target.view(torch.uint8)
    arguments = layouts.matrix(source), layouts.matrix(target), schedule
    return Launch(repack, grid, arguments, dependent=dependent, E8M0=e8m0, DEPENDENT=dependent)


def aligned_copy(spec: TensorSpec, launches: list[Launch], dtype: torch.dtype | None = None) -> TensorSpec:
    """Append a launch that copies `spec` into aligned rows, and return the copy."""
    dtype = dtype or spec.dtype
    source = _without_repeats(spec)
    *outer, cols = source.shape
    copy = spec.new_empty((*outer, cols + -cols % (_ROW_BYTES // dtype.itemsize)), dtype).narrow(-1, 0, cols)
    launches.append(_copy(source, copy))
    return copy.expand(spec.shape)
