"""Tensors as kernel arguments: what TMA can move, and what the compiler may assume of the rest."""

import functools
import math
from typing import NamedTuple

from ..kernels.arguments import WINDOW, Matrix
from ..runtime import Constant, Int, TensorSpec
from ..runtime.spec import ALIGNMENT, SMALL_TENSOR
from .problem import MAX_EXTENT

_ONE = Constant(1)
_MAX_STRIDE_BYTES = 2**40
_WRAPPING_BYTES = 2**64 // WINDOW.value


def _is_transposed(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return strides[-2] == 1 and shape[-2] > 1 and (strides[-1] != 1 or shape[-1] == 1)


def is_transposed(spec: TensorSpec) -> bool:
    """Whether memory runs along the rows and not along the columns."""
    return spec.strides[-2] == 1 and _is_transposed(spec.shape, spec.strides)


def matrix(spec: TensorSpec) -> Matrix:
    vector = ALIGNMENT // spec.dtype.itemsize
    *batch, row, col = spec.strides
    batch_strides = tuple([Int(stride, vector, 64) for stride in batch])
    if spec.shape[-2] == 1:
        row = 0
    if is_transposed(spec):
        return Matrix(spec, batch_strides, _ONE, Int(col if spec.shape[-1] > 1 else 0, vector, 64))
    return Matrix(spec, batch_strides, Int(row, vector, 64), _ONE if col == 1 else Int(col, vector, 64))


def any_strides(spec: TensorSpec) -> Matrix:
    """Assumes nothing of the strides, so that one binary serves every layout. Extents of 1 broadcast."""
    *batch, row, col = [
        Int(0 if size == 1 else stride, 1, 64) for size, stride in zip(spec.shape, spec.strides, strict=True)
    ]
    return Matrix(spec, tuple(batch), row, col)


# A shape, its strides, and the real batch strides in units of its first dimension.
_TmaView = tuple[tuple[int, ...], tuple[int, ...], tuple[Int, ...]]


@functools.lru_cache(maxsize=256)  # A plan asks about each tensor several times, and about a weight again and again.
def _tma_view(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> _TmaView | None:
    """A layout as TMA sees it: with one batch dimension, whose stride divides all of the real ones."""
    rows, cols, row, col = shape[-2], shape[-1], strides[-2], strides[-1]
    if _is_transposed(shape, strides):
        rows, cols, row, col = cols, rows, col, row
    vector, limit = ALIGNMENT // size, _MAX_STRIDE_BYTES // size
    if rows == 1:
        row = cols + -cols % vector
    if (col != 1 and cols > 1) or row % vector or not cols <= row < limit:
        return None
    unit = math.gcd(*strides[:-2])
    if not unit:
        return (rows, cols), (row, 1), ()
    steps = [stride // unit for stride in strides[:-2]]
    entries = 1 + sum((extent - 1) * step for extent, step in zip(shape[:-2], steps, strict=True))
    if unit % vector or unit >= limit or entries > MAX_EXTENT:
        return None
    return (entries, rows, cols), (unit, row, 1), tuple(map(Int, steps))


def tma_reads(spec: TensorSpec) -> bool:
    return spec.aligned and _tma_view(spec.shape, spec.strides, spec.dtype.itemsize) is not None


def tma_writes(spec: TensorSpec) -> bool:
    """TMA stores whole 16-byte pieces, so it would write past the end of any other row."""
    return not is_transposed(spec) and spec.shape[-1] * spec.dtype.itemsize % ALIGNMENT == 0 and tma_reads(spec)


def has_windows(spec: TensorSpec) -> bool:
    """Whether `windowed` is safe. Where a map seems large, TMA touches the first 128 KiB for what is out of bounds."""
    return spec.span >= SMALL_TENSOR and max(spec.strides[-2:]) * spec.dtype.itemsize < _WRAPPING_BYTES


class Mapped(NamedTuple):
    """A tensor as its map shows it, the leading sizes of a box, and its batch strides along the first dimension."""

    seen: TensorSpec
    ones: tuple[int, ...]
    steps: tuple[Int, ...]


def mapped(spec: TensorSpec, windowed: bool) -> Mapped:
    """For a `spec` that TMA can read. Window i of a `windowed` map holds the `WINDOW` rows of memory before row i.

    The map has to start at the tensor, so an outer coordinate of `WINDOW` steps back by overflowing 64 bits.
    """
    view = _tma_view(spec.shape, spec.strides, spec.dtype.itemsize)
    assert view is not None
    shape, strides, steps = view
    if windowed:
        (*batch, height, width), (*batch_strides, stride, _) = shape, strides
        back = _WRAPPING_BYTES // spec.dtype.itemsize - stride
        shape = (*batch, WINDOW.value + 1, height + 1, WINDOW.value, width)
        strides = (*batch_strides, back, stride, stride, 1)
    return Mapped(TensorSpec(spec.memory, shape, strides, spec.dtype, spec.offset), (1,) * (len(shape) - 2), steps)
