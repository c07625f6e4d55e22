"""Tensors as a planner sees them: a layout over some memory, with no data."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import torch

from .target import Target

ALIGNMENT = 16  # Bytes: the widest vector access, and what TMA asks of addresses and strides.
SMALL_TENSOR = 128 * 1024  # Bytes: TMA may touch this much of any tensor that its map does not show to be smaller.


@dataclass(eq=False, slots=True)
class Memory:
    """The memory behind a tensor: that of the call's tensor number `slot`, or `scratch_bytes` of scratch."""

    target: Target
    slot: int | None = None
    misalignment: int = 0
    scratch_bytes: int = 0


_memory_of_call = functools.cache(Memory)  # So that equal layouts give equal specs, which planners may cache on.


@final
@dataclass(unsafe_hash=True, slots=True)
class TensorSpec:
    """A strided view that starts `offset` bytes into `memory`. Its methods follow `torch.Tensor`'s."""

    memory: Memory
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0

    @staticmethod
    def of(tensor: torch.Tensor, target: Target, slot: int) -> "TensorSpec":
        memory = _memory_of_call(target, slot, tensor.data_ptr() % ALIGNMENT)
        return TensorSpec(memory, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def target(self) -> Target:
        return self.memory.target

    @property
    def aligned(self) -> bool:
        """Whether the first element's address is a multiple of 16."""
        return (self.memory.misalignment + self.offset) % ALIGNMENT == 0

    @property
    def span(self) -> int:
        """Bytes from the start of the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        return (sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides) + 1) * self.dtype.itemsize

    @property
    def mT(self) -> "TensorSpec":  # noqa: N802
        (*batch, rows, cols), (*steps, row, col) = self.shape, self.strides
        return TensorSpec(self.memory, (*batch, cols, rows), (*steps, col, row), self.dtype, self.offset)

    def numel(self) -> int:
        return math.prod(self.shape)

    def as_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], skip: int = 0) -> "TensorSpec":
        """Another view of the same memory, starting `skip` elements later."""
        return TensorSpec(self.memory, shape, strides, self.dtype, self.offset + skip * self.dtype.itemsize)

    def view(self, dtype: torch.dtype) -> "TensorSpec":
        """The same bits as another dtype of the same size."""
        if dtype.itemsize != self.dtype.itemsize:
            raise ValueError(f"dtype is {dtype}; expected one of the same size as {self.dtype}")
        return TensorSpec(self.memory, self.shape, self.strides, dtype, self.offset)

    def unsqueeze(self, dim: int) -> "TensorSpec":
        dim %= len(self.shape) + 1
        shape, strides = self.shape, self.strides
        return self.as_strided((*shape[:dim], 1, *shape[dim:]), (*strides[:dim], 0, *strides[dim:]))

    def narrow(self, dim: int, start: int, length: int) -> "TensorSpec":
        shape = list(self.shape)
        start += shape[dim] if start < 0 else 0
        shape[dim] = length
        return self.as_strided(tuple(shape), self.strides, start * self.strides[dim])

    def every_other(self, dim: int, start: int) -> "TensorSpec":
        """The slice `start::2` of `dim`, whose size is even."""
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = shape[dim] // 2, strides[dim] * 2
        return self.as_strided(tuple(shape), tuple(strides), start * self.strides[dim])

    def select(self, dim: int, index: int) -> "TensorSpec":
        shape, strides = list(self.shape), list(self.strides)
        size = shape.pop(dim)
        skip = (index + size if index < 0 else index) * strides.pop(dim)
        return self.as_strided(tuple(shape), tuple(strides), skip)

    def expand(self, shape: tuple[int, ...]) -> "TensorSpec":
        if shape == self.shape:
            return self
        kept = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.as_strided(shape, (0,) * (len(shape) - len(kept)) + tuple(kept))

    def new_empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> "TensorSpec":
        """Contiguous scratch memory, which each call takes from PyTorch's allocator."""
        dtype = dtype or self.dtype
        strides = tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])
        memory = Memory(self.memory.target, scratch_bytes=math.prod(shape) * dtype.itemsize)
        return TensorSpec(memory, tuple(shape), strides, dtype)
