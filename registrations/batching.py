"""`torch.vmap` for the products: the mapped dimension becomes their first batch dimension."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .product import apply_epilogue


def in_front(x: Tensor, dim: int | None, rank: int = 0) -> Tensor:
    """`x` with its mapped dimension first, followed by at least `rank` others. An unmapped `x` broadcasts as it is."""
    if dim is None:
        return x
    x = x.movedim(dim, 0)
    return x[(slice(None), *[None] * (rank + 1 - x.dim()))]


def map_product(
    multiply: Callable[..., Any],
    size: int,
    operands: Sequence[tuple[Tensor, int | None]],
    bias: tuple[Tensor | None, int | None],
    residual: tuple[Tensor | None, int | None],
    activation: str | None,
    out_dtype: torch.dtype,
    saves: bool,
) -> Any:
    """Apply `multiply(a, b, *scales, bias, residual, activation=, out_dtype=, saves=)` across a mapped dimension.

    `operands` are a, b and any scales of theirs, each with its mapped dimension.
    """
    a_vector, b_vector = [x.dim() - (dim is not None) == 1 for x, dim in operands[:2]]
    rank = max(2, *[x.dim() - (dim is not None) for x, dim in operands[:2]])
    matrices = []
    for i, (x, dim) in enumerate(operands):
        x = in_front(x, dim)
        if x.dim() - (dim is not None) == 1:
            x = x.unsqueeze(-1 if i % 2 else -2)
        matrices.append(in_front(x, None if dim is None else 0, rank))
    if operands[0][1] is None and operands[1][1] is None:
        a = matrices[0]
        matrices[0] = a.expand(size, *[1] * (rank - a.dim()), *a.shape)

    added, added_dim = residual
    if added is not None:
        added = in_front(added, added_dim, rank - a_vector - b_vector)
        added = added.unsqueeze(-1) if b_vector else added
        added = added.unsqueeze(-2) if a_vector and added.dim() else added

    if bias[0] is None or bias[1] is None:
        results = multiply(*matrices, bias[0], added, activation=activation, out_dtype=out_dtype, saves=saves)
    else:  # The op takes one bias for all. Adding these in full precision still rounds once.
        wide = torch.float64 if matrices[0].dtype == torch.float64 else torch.float32
        total = multiply(*matrices, None, None, activation=None, out_dtype=wide, saves=False)
        both = tuple(x.to(out_dtype) for x in apply_epilogue(total, in_front(bias[0], bias[1], rank), added, activation))
        results = both if saves else both[0]

    def squeeze(x: Tensor) -> Tensor:
        x = x.squeeze(-2) if a_vector else x
        return x.squeeze(-1) if b_vector else x

    return (tuple(map(squeeze, results)), (0, 0)) if saves else (squeeze(results), 0)


def example(x: Tensor | None, dim: int | None) -> Any:
    """One slice of `x` without data, for an output rule to check."""
    if x is None:
        return None
    return torch.empty([size for i, size in enumerate(x.shape) if i != dim], dtype=x.dtype, device="meta")


def write_mapped(out: Tensor, dim: int | None, result: Tensor) -> tuple[None, None]:
    if dim is None:
        raise RuntimeError("out is not mapped by vmap, so every entry would be written to the same memory")
    out.movedim(dim, 0).copy_(result)
    return None, None
