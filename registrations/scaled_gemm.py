"""`scaled_gemm` and `scaled_gemm_out`. Only the bias and the residual have gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime import Gradient, Launch
from . import batching, derivatives
from .checks import check_operand, check_out
from .definition import define
from .product import Result, count_flops, describe_matmul, factor, plan_matmul, write_reference
from .scales import FP8, check_gated_blocks, check_scale, dequantize, refuse_gradients


def _describe(tensors: Sequence[Any], activation: str | None, out_dtype: torch.dtype | None) -> Result:
    a, b, a_scale, b_scale, bias, residual = tensors
    check_operand("a", a, FP8)
    check_operand("b", b, FP8)
    result = describe_matmul(a, b, bias, residual, activation, torch.bfloat16, out_dtype)
    check_scale("a_scale", a_scale, a, -1)
    check_scale("b_scale", b_scale, b, -2)
    check_gated_blocks("b_scale", b_scale, b, -1, activation)
    return result


def _output(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return _describe((a, b, a_scale, b_scale, bias, residual), activation, out_dtype).allocate(a)


def _output_and_saved(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    activation: str,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    return _describe((a, b, a_scale, b_scale, bias, residual), activation, out_dtype).allocate_with_saved(a)


def _check_out(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str | None = None,
) -> None:
    result = _describe((a, b, a_scale, b_scale, bias, residual), activation, None)
    check_out(out, result.shape, result.dtypes)


def _reference(out: Any, *tensors: Any, activation: str | None, **_: Any) -> None:
    a, b, a_scale, b_scale, bias, residual = tensors
    write_reference(out, dequantize(a, a_scale), dequantize(b, b_scale), bias, residual, activation)


def _plan(out: Any, *tensors: Any, activation: str | None, **_: Any) -> list[Launch]:
    a, b, a_scale, b_scale, bias, residual = tensors
    return plan_matmul(out, factor(a, a_scale), [factor(b, b_scale).mT], bias, residual, activation)


_define = functools.partial(define, reference=_reference)
scaled_gemm = _define("dgjit::scaled_gemm", output=_output)(_plan)
scaled_gemm_saving = _define("dgjit::_scaled_gemm_saving", output=_output_and_saved)(_plan)
scaled_gemm_out = _define("dgjit::scaled_gemm_out", output=_check_out, mutates=["out"], may_alias={"residual": "out"})(
    _plan
)


def _save(ctx: Any, needs: Sequence[bool], output: Any, *args: Any) -> tuple[Tensor | None]:
    ctx.epilogue, ctx.b_is_vector = derivatives.Epilogue.of(*args[4:7]), args[1].dim() == 1
    return (output[1] if ctx.epilogue.activation and needs[4] else None,)


def _backward(ctx: Any, grad: Tensor | None, grad_saved: Tensor | None = None) -> list[Tensor | None]:
    inner = ctx.epilogue.inner_gradient(grad, grad_saved, ctx.saved_tensors[0])
    inner = inner.unsqueeze(-1) if ctx.b_is_vector else inner
    return [*[None] * 4, *ctx.epilogue.term_gradients(inner, grad, ctx.needs_input_grad[4:6])]


def _jvp(ctx: Any, *tangents: Tensor | None) -> Any:
    dbias, dresidual = tangents[4:6]
    dbias = dbias[0] if dbias is not None and ctx.b_is_vector else dbias
    return ctx.epilogue.tangents(ctx.like, [dbias], dresidual, ctx.saved_tensors[0])


def _through_saving(*args: Any) -> Tensor | None:
    refuse_gradients(a=args[0], b=args[1], a_scale=args[2], b_scale=args[3])
    return None if args[6] is None else scaled_gemm_saving(*args[:6], activation=args[6], out_dtype=args[7])[0]


scaled_gemm.register_gradient(Gradient(_save, _backward, _jvp), instead=_through_saving)
scaled_gemm_saving.register_gradient(Gradient(_save, _backward, _jvp))
batching.register_product(scaled_gemm, scaled_gemm_saving, scaled_gemm_out)
count_flops(scaled_gemm, scaled_gemm_saving, scaled_gemm_out)
