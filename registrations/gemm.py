"""`gemm` and `gemm_out`. While a gradient is recorded, an activation goes through `_gemm_saving`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..planning.problem import Factor
from ..runtime import Gradient, Launch, TensorSpec
from . import batching, derivatives
from .checks import FLOATS, check_operand, check_out
from .definition import define
from .product import Result, count_flops, describe_matmul, matmul_precision, plan_matmul, write_reference


def _describe(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
) -> Result:
    check_operand("a", a, (*FLOATS, torch.float64))
    check_operand("b", b, (a.dtype,))
    return describe_matmul(a, b, bias, residual, activation, a.dtype, out_dtype)


def _output(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return _describe(a, b, bias, residual, activation, out_dtype).allocate(a)


def _output_and_saved(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    activation: str,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    return _describe(a, b, bias, residual, activation, out_dtype).allocate_with_saved(a)


def _check_out(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str | None = None,
) -> None:
    result = _describe(a, b, bias, residual, activation, None)
    check_out(out, result.shape, result.dtypes)


def _reference(out: Any, *tensors: Any, activation: str | None, **_: Any) -> None:
    a, b, bias, residual = tensors
    write_reference(out, a, b, bias, residual, activation)


def _plan(
    out: Any,
    a: TensorSpec,
    b: TensorSpec,
    bias: TensorSpec | None,
    residual: TensorSpec | None,
    *,
    activation: str | None,
    **_: Any,
) -> list[Launch]:
    return plan_matmul(out, Factor(a), [Factor(b.mT if len(b.shape) > 1 else b)], bias, residual, activation)


_define = functools.partial(define, reference=_reference, depends_on=matmul_precision)
gemm = _define("dgjit::gemm", output=_output)(_plan)
gemm_saving = _define("dgjit::_gemm_saving", output=_output_and_saved)(_plan)
gemm_out = _define("dgjit::gemm_out", output=_check_out, mutates=["out"], may_alias={"residual": "out"})(_plan)


def _save(ctx: Any, needs: Sequence[bool], output: Any, a: Tensor, b: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    bias, residual, activation, _ = rest
    ctx.call = derivatives.Epilogue.of(bias, residual, activation), a.shape, b.shape, b.stride(), a.dtype
    return a if needs[1] else None, b if needs[0] else None, output[1] if activation and True in needs[:3] else None


def _backward(ctx: Any, grad: Tensor | None, grad_saved: Tensor | None = None) -> list[Tensor | None]:
    epilogue, a_shape, b_shape, b_strides, dtype = ctx.call
    (a, b, saved), needs = ctx.saved_tensors, ctx.needs_input_grad
    inner = epilogue.inner_gradient(grad, grad_saved, saved)
    inner = inner.unsqueeze(-1) if len(b_shape) == 1 else inner
    grad_a = grad_b = None
    if needs[0] or needs[1]:
        matrix = (inner.unsqueeze(-2) if len(a_shape) == 1 else inner).to(dtype)
    if needs[0]:
        grad_a = derivatives.sum_to(gemm(matrix, b.mT if b.dim() > 1 else b[None]), a_shape, dtype)
    if needs[1]:
        grad_b = derivatives.right_gradient(a, matrix, b_shape, b_strides)
    return [grad_a, grad_b, *epilogue.term_gradients(inner, grad, needs[2:4])]


def _jvp(
    ctx: Any, da: Tensor | None, db: Tensor | None, dbias: Tensor | None, dresidual: Tensor | None, *_: None
) -> Any:
    a, b, saved = ctx.saved_tensors
    dbias = dbias[0] if dbias is not None and b.dim() == 1 else dbias
    terms = derivatives.product_tangents(a, b, da, db, None if ctx.like[1] == a.dtype else ctx.like[1])
    return ctx.call[0].tangents(ctx.like, [*terms, dbias], dresidual, saved)


def _through_saving(*args: Any) -> Tensor | None:
    return None if args[4] is None else gemm_saving(*args[:4], activation=args[4], out_dtype=args[5])[0]


gemm.register_gradient(Gradient(_save, _backward, _jvp), instead=_through_saving)
gemm_saving.register_gradient(Gradient(_save, _backward, _jvp))
batching.register_product(gemm, gemm_saving, gemm_out)
gemm.register_autocast("a", "b", "bias")
gemm_out.register_autocast("a", "b", "bias")
count_flops(gemm, gemm_saving, gemm_out)
