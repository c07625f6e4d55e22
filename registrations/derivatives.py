"""The parts of the products' derivatives that they share. All are made of differentiable ops."""

import functools
import operator
from collections.abc import Iterable

import torch
from torch import Tensor

from .activations import pull_back, push_forward
from .checks import surely


def gemm(a: Tensor, b: Tensor, residual: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.dgjit.gemm.default(a, b, None, residual)
    return product


def add_up(terms: Iterable[Tensor | None]) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def as_rows(x: Tensor) -> Tensor:
    """[..., K] as [rows, K]."""
    return x.flatten(0, -2) if x.dim() > 1 else x.unsqueeze(0)


def right_gradient(a: Tensor, grad: Tensor, shape: torch.Size, strides: tuple[int, ...]) -> Tensor | None:
    """The gradient of b in `a @ b`, laid out like b so that accumulating it needs no copy."""
    if len(shape) <= 2:  # The batch joins the sum.
        a, grad = as_rows(a), as_rows(grad)
    elif a.dim() == 1:
        a = a.unsqueeze(0)
    if len(shape) == 1:
        return gemm(a.mT, grad).squeeze(-1)
    return sum_to(gemm(grad.mT, a).mT if surely(strides[-2] == 1) else gemm(a.mT, grad), shape, a.dtype)


def preactivation_gradient(grad: Tensor | None, grad_saved: Tensor | None, saved: Tensor, activation: str) -> Tensor:
    """The saved pre-activation is an output too, so a second derivative brings a gradient for it."""
    total = add_up([None if grad is None else pull_back(grad, saved, activation), grad_saved])
    assert total is not None
    return total


def sum_to(grad: Tensor | None, shape: torch.Size, dtype: torch.dtype) -> Tensor | None:
    """The gradient of a term that was broadcast, summed in the wider of the two dtypes."""
    if grad is None:
        return None
    extra = grad.dim() - len(shape)
    dims = [*range(extra), *[extra + i for i, size in enumerate(shape) if surely(size == 1)]]
    dims = [dim for dim in dims if not surely(grad.shape[dim] == 1)]
    total = grad.sum(dims, keepdim=True, dtype=torch.promote_types(grad.dtype, dtype)) if dims else grad
    return total[(0,) * extra]


def result_tangents(
    like: tuple[torch.Size, torch.dtype],
    product_terms: Iterable[Tensor | None],
    residual_tangent: Tensor | None,
    saved: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The tangent of the result, which is `like` a shape and dtype, and of the pre-activation if it was saved."""
    shape, dtype = like
    change = add_up(product_terms)
    if saved is None or activation is None:
        total = add_up([change, residual_tangent])
        assert total is not None
        return total.to(dtype).expand(shape)
    change = torch.zeros_like(saved) if change is None else change.to(dtype).expand(saved.shape)
    total = push_forward(change, saved, activation)
    return total if residual_tangent is None else (total + residual_tangent).to(dtype), change
