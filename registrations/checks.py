"""Argument checks for output rules. They take symbolic sizes, and add no guard that a valid call lacks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..planning.problem import MAX_EXTENT

HALF = (torch.bfloat16, torch.float16)
FLOATS = (*HALF, torch.float32)


def surely(condition: Any) -> bool:
    """Whether `condition` holds, taking one that depends on data as false."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Loads SymPy, which eager calls do without.

    return guard_or_false(condition)


def known(condition: Any) -> bool:
    """Whether `condition` holds for every size that a graph serves. Never adds a guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def require(condition: Any, message: Callable[[], str]) -> None:
    """Raise ValueError unless `condition` holds. One that depends on data is checked when the graph runs."""
    if condition is not True:
        if condition is False:
            raise ValueError(message())
        torch._check_value(condition, message)


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} is {dtype}; expected {' or '.join(map(str, allowed))}")


def check_operand(name: str, tensor: Tensor, allowed: Sequence[torch.dtype], least_dims: int = 1) -> None:
    check_dtype(name, tensor.dtype, allowed)
    shape = tensor.shape
    if len(shape) < least_dims:
        raise ValueError(f"{name} has shape {list(shape)}; expected at least {least_dims} dimension(s)")
    for size in shape:
        if type(size) is int and size > MAX_EXTENT:  # A symbolic size is checked when the call is planned.
            raise ValueError(f"{name} has shape {list(shape)}; expected every dimension below 2^31")


def check_shape(name: str, tensor: Tensor, expected: Sequence[int]) -> None:
    def message() -> str:
        return f"{name} has shape {list(tensor.shape)}; expected {list(expected)}"

    require(tensor.dim() == len(expected), message)
    for size, wanted in zip(tensor.shape, expected, strict=True):
        require(size == wanted, message)


def check_broadcasts(name: str, shape: Sequence[int], target: Sequence[int]) -> None:
    def message() -> str:
        return f"{name} has shape {list(shape)}; expected one that broadcasts to {list(target)}"

    require(len(shape) <= len(target), message)
    for size, wanted in zip(reversed(shape), reversed(target), strict=False):
        require(surely(size == 1) or size == wanted, message)


def matmul_shape(a: Tensor, b: Tensor) -> tuple[tuple[int, ...], int]:
    """The shape of `a @ b` without its column dimension, and the number of columns: 1 for a vector `b`."""
    (*rows, k), (*batch, cols) = a.shape, b.shape
    depth, cols = (batch.pop(), cols) if batch else (cols, 1)
    require(k == depth, lambda: f"b has shape {list(b.shape)}; expected K = {a.shape[-1]}, as a is {list(a.shape)}")
    return _broadcast_rows(a, b) if batch else tuple(rows), cols


def _broadcast_rows(a: Tensor, b: Tensor) -> tuple[int, ...]:
    rank = max(a.dim(), b.dim()) - 2
    left, right = [(1,) * (rank - len(x.shape[:-2])) + tuple(x.shape[:-2]) for x in (a, b)]
    for x, y in zip(left, right, strict=True):
        require(
            surely(x == 1) or surely(y == 1) or x == y,
            lambda: f"b has shape {list(b.shape)}; expected batch dimensions that broadcast with a's {list(a.shape)}",
        )
    return (*[y if surely(x == 1) else x for x, y in zip(left, right, strict=True)], *a.shape[-2:-1])


def check_out(out: Tensor, shape: Sequence[int], allowed: Sequence[torch.dtype], name: str = "out") -> None:
    check_dtype(name, out.dtype, allowed)
    check_shape(name, out, shape)
    if surely(out.numel() == 0):
        return
    # Each stride has to clear all that the dimensions with smaller strides reach.
    dims = [(stride, size) for stride, size in zip(out.stride(), out.shape, strict=True) if not surely(size == 1)]
    for i, (stride, _) in enumerate(dims):
        reach = sum(other * (size - 1) for j, (other, size) in enumerate(dims) if j != i and surely(other <= stride))
        if surely(stride <= reach):
            raise ValueError(
                f"{name} has shape {list(out.shape)} and strides {list(out.stride())}; expected no overlap with itself"
            )
