"""The parts of the products' derivatives that they share. All are made of differentiable ops."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .activations import pull_back, push_forward
from .checks import surely

Like = tuple[torch.Size, torch.dtype]


def gemm(a: Tensor, b: Tensor, residual: Tensor | None = None, out_dtype: torch.dtype | None = None) -> Tensor:
    product: Tensor = torch.ops.dgjit.gemm.default(a, b, None, residual, out_dtype=out_dtype)
    return product


def add_up(terms: Iterable[Tensor | None]) -> Any:
    """The sum of the terms that are present, or None."""
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def as_rows(x: Tensor) -> Tensor:
    """[..., K] as [rows, K]."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def sum_to(grad: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """The gradient of a term that was broadcast, summed in the wider of the two dtypes."""
    extra = grad.dim() - len(shape)
    dims = [*range(extra), *[extra + i for i, size in enumerate(shape) if surely(size == 1)]]
    dims = [dim for dim in dims if not surely(grad.shape[dim] == 1)]
    total = grad.sum(dims, keepdim=True, dtype=torch.promote_types(grad.dtype, dtype)) if dims else grad
    return total.squeeze(tuple(range(extra))) if extra else total


def right_gradient(a: Tensor, grad: Tensor, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
    """The gradient of b in `a @ b`, laid out like b so that accumulating it needs no copy."""
    if len(shape) <= 2:  # The batch joins the sum.
        a, grad = as_rows(a), as_rows(grad)
    elif a.dim() == 1:
        a = a.unsqueeze(0)
    if len(shape) == 1:
        return gemm(a.mT, grad).squeeze(-1)
    return sum_to(gemm(grad.mT, a).mT if surely(strides[-2] == 1) else gemm(a.mT, grad), shape, a.dtype)


def product_tangents(
    a: Tensor, b: Tensor, da: Tensor | None, db: Tensor | None, dtype: torch.dtype | None = None
) -> list[Tensor]:
    return [gemm(x, y, None, dtype) for x, y in ((da, b), (a, db)) if x is not None and y is not None]


def differentiated_like(value: Tensor, stand_in: Tensor) -> Tensor:
    """`value`, with the derivatives of `stand_in`."""
    return value + (stand_in - stand_in.detach())


class Epilogue(NamedTuple):
    """The derivatives of `activation(product + bias) + residual`. `saved` is the pre-activation."""

    bias: Like | None
    residual: Like | None
    activation: str | None

    @staticmethod
    def of(bias: Tensor | None, residual: Tensor | None, activation: str | None) -> "Epilogue":
        if bias is None and residual is None and activation is None:
            return _PLAIN
        bias_like, residual_like = [None if x is None else (x.shape, x.dtype) for x in (bias, residual)]
        return Epilogue(bias_like, residual_like, activation)

    def inner_gradient(self, grad: Tensor | None, grad_saved: Tensor | None, saved: Tensor | None) -> Any:
        """The product's gradient. `saved` is an output too, so a second derivative brings a gradient for it.

        Where only the residual needs a gradient `saved` may be None, and then the result is of no use.
        """
        if self.activation is None or saved is None:
            return grad
        return add_up([None if grad is None else pull_back(grad, saved, self.activation), grad_saved])

    def term_gradients(self, inner: Tensor, grad: Tensor | None, needs: Sequence[bool]) -> list[Tensor | None]:
        """The gradients of the bias and of the residual."""
        terms = zip(needs, (inner, grad), (self.bias, self.residual), strict=True)
        return [sum_to(x, *like) if needed and like and x is not None else None for needed, x, like in terms]

    def tangents(self, result: Like, terms: Iterable[Tensor | None], dresidual: Tensor | None, saved: Tensor) -> Any:
        """The result's tangent, and with an activation that of `saved` too. `terms` add up to the latter."""
        (shape, dtype), change = result, add_up(terms)
        if self.activation is None:
            total = add_up([change, dresidual]).to(dtype).expand(shape)
            return total.clone(memory_format=torch.contiguous_format)  # Never an input's own tangent.
        change = torch.zeros_like(saved) if change is None else change.to(dtype).expand(saved.shape).contiguous()
        return add_up([push_forward(change, saved, self.activation), dresidual]).to(dtype), change


_PLAIN = Epilogue(None, None, None)
