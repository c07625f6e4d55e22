"""Tensors as kernel arguments: what TMA can move, and what the compiler may assume of the rest."""

import math

from ..kernels.arguments import Matrix, Scale, Tiled
from ..runtime import Constant, Int, TensorMap, TensorSpec
from ..runtime.spec import ALIGNMENT
from .problem import MAX_EXTENT, Factor

_ONE = Constant(1)
_MAX_STRIDE_BYTES = 2**40


def extent(size: int, vector: int) -> Int:
    """An extent, known as a multiple of `vector` where it is one, so that masks allow wide accesses."""
    return Int(size, 1 if size % vector else vector)


def _stride(stride: int, vector: int) -> Int:
    return Int(stride, 1 if stride % vector else vector, 64)


def is_transposed(spec: TensorSpec) -> bool:
    """Whether memory runs along the rows and not along the columns."""
    return spec.strides[-2] == 1 and spec.shape[-2] > 1 and (spec.strides[-1] != 1 or spec.shape[-1] == 1)


def matrix(spec: TensorSpec) -> Matrix:
    vector = ALIGNMENT // spec.dtype.itemsize
    *batch, row, col = spec.strides
    batch_strides = tuple([_stride(stride, vector) for stride in batch])
    if spec.shape[-2] == 1:
        row = 0
    if is_transposed(spec):
        return Matrix(spec, batch_strides, _ONE, _stride(col if spec.shape[-1] > 1 else 0, vector))
    return Matrix(spec, batch_strides, _stride(row, vector), _ONE if col == 1 else _stride(col, vector))


def scale(factor: Factor) -> Scale | None:
    """Nothing is assumed of a scale's strides, so that one binary serves all of its layouts."""
    spec = factor.scale
    if spec is None:
        return None
    *batch, row, col = [Int(0 if size == 1 else stride, 1, 64) for size, stride in zip(spec.shape, spec.strides)]
    return Scale(Matrix(spec, tuple(batch), row, col), Constant(factor.block))


def tma_view(spec: TensorSpec) -> tuple[TensorSpec, tuple[int, ...]] | None:
    """`spec` as TMA sees it, with the batch strides in units of the view's first dimension, or None.

    A view has one batch dimension, whose stride divides all of the real ones.
    """
    *batch, rows, cols = spec.shape
    *batch_strides, row, col = spec.strides
    if is_transposed(spec):
        rows, cols, row, col = cols, rows, col, row
    vector, limit = ALIGNMENT // spec.dtype.itemsize, _MAX_STRIDE_BYTES // spec.dtype.itemsize
    if rows == 1:
        row = cols + -cols % vector
    if not spec.aligned or (col != 1 and cols > 1) or row % vector or not cols <= row < limit:
        return None
    unit = math.gcd(*batch_strides)
    if not unit:
        return spec.as_strided((rows, cols), (row, 1)), ()
    steps = tuple([stride // unit for stride in batch_strides])
    entries = 1 + sum((size - 1) * step for size, step in zip(batch, steps, strict=True))
    if unit % vector or unit >= limit or entries > MAX_EXTENT:
        return None
    return spec.as_strided((entries, rows, cols), (unit, row, 1)), steps


def tiled(spec: TensorSpec, rows: int, cols: int) -> Tiled | None:
    """`spec` in blocks of [rows, cols], if TMA can read it."""
    if not (found := tma_view(spec)):
        return None
    view, steps = found
    transposed = is_transposed(spec)
    block = (cols, rows) if transposed else (rows, cols)
    steps_known = tuple([Int(step) for step in steps])
    return Tiled(TensorMap(view, (1, *block) if steps else block), steps_known, Constant(transposed))


def tma_writes(spec: TensorSpec) -> bool:
    """TMA stores whole 16-byte pieces, so it would write past the end of any other row."""
    return not is_transposed(spec) and spec.shape[-1] * spec.dtype.itemsize % ALIGNMENT == 0 and bool(tma_view(spec))
