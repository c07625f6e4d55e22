"""Tensors without data, in a given layout."""

from collections.abc import Sequence
from typing import Any

import torch

from ..runtime.spec import ALIGNMENT


def strided(
    shape: Sequence[Any], strides: Sequence[Any], offset: int, dtype: torch.dtype, device: torch.device | str = "meta"
) -> torch.Tensor:
    """A tensor that starts `offset` elements after an aligned address."""
    if not offset:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty(offset + torch.sym_max(span, 0), dtype=dtype, device=device).as_strided(shape, strides, offset)


def resized(example: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
    """`example` in another shape, under a fake mode. Dense dimensions stay dense, and the others keep their strides."""
    order = list(reversed(range(example.dim())))
    if not (dense := example.is_contiguous()):
        order.sort(key=example.stride)
    strides: list[Any] = list(example.stride())
    old, new = 1, 1  # The stride that would be dense, before and after.
    for dim in order:
        if dense or strides[dim] == old:
            strides[dim] = new
        if dense or example.stride(dim):
            old, new = example.stride(dim) * example.shape[dim], strides[dim] * shape[dim]
    offset = int(example.storage_offset()) % (ALIGNMENT // example.itemsize)
    return strided(shape, strides, offset, example.dtype, example.device).requires_grad_(example.requires_grad)
