"""`gemm` and `gemm_out`. While a gradient is recorded, an activation goes through `_gemm_saving`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..planning.problem import Factor
from ..runtime import Gradient, Launch, TensorSpec, jit_op
from ..runtime._torch import fp32_matmul_precision
from . import batching, derivatives
from .checks import FLOATS, check_operand, check_out
from .product import Result, count_flops, describe_matmul, plan_matmul, write_reference


def _describe(
    a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None, out_dtype: torch.dtype | None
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
    a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None, *, activation: str, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    return _describe(a, b, bias, residual, activation, out_dtype).allocate_with_saved(a)


def _check_out(
    out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None, residual: Tensor | None = None, *, activation: str | None = None
) -> None:
    result = _describe(a, b, bias, residual, activation, None)
    check_out(out, result.shape, result.dtypes)


def _reference(out: Any, *tensors: Any, activation: str | None, **_: Any) -> None:
    a, b, bias, residual = tensors
    write_reference(out, a, b, bias, residual, activation)


def _plan(
    out: Any, a: TensorSpec, b: TensorSpec, bias: TensorSpec | None, residual: TensorSpec | None, *, activation: str | None, **_: Any
) -> list[Launch]:
    return plan_matmul(out, Factor(a), [Factor(b).mT], bias, residual, activation)


def _precision(_: Tensor, operand: Tensor, *__: Any) -> str | None:
    """The second argument is an operand of `gemm` and of `gemm_out` alike."""
    return fp32_matmul_precision() if operand.dtype is torch.float32 else None


_define = functools.partial(jit_op, reference=_reference, depends_on=_precision)
gemm = _define("dgjit::gemm", output=_output)(_plan)
gemm_saving = _define("dgjit::_gemm_saving", output=_output_and_saved)(_plan)
gemm_out = _define("dgjit::gemm_out", output=_check_out, mutates=["out"], may_alias={"residual": "out"})(_plan)


def _save(ctx: Any, needs: Sequence[bool], output: Any, *args: Any) -> tuple[Tensor | None, ...]:
    a, b, bias, residual, ctx.activation, _ = args
    out, saved = output if ctx.activation else (output, None)
    ctx.shapes, ctx.dtype, ctx.like = (a.shape, b.shape), a.dtype, (out.shape, out.dtype)
    ctx.terms = [term is not None and (term.shape, term.dtype) for term in (bias, residual)]
    ctx.b_strides = b.stride()
    return a if needs[1] else None, b if needs[0] else None, saved


def _backward(ctx: Any, grad: Tensor, grad_saved: Tensor | None = None) -> list[Tensor | None]:
    (a, b, saved), (a_shape, b_shape), needs = ctx.saved_tensors, ctx.shapes, ctx.needs_input_grad
    inner = derivatives.preactivation_gradient(grad, grad_saved, saved, ctx.activation) if ctx.activation else grad
    inner = inner.unsqueeze(-1) if len(b_shape) == 1 else inner
    grads: list[Tensor | None] = [None] * 4
    if needs[0] or needs[1]:
        matrix = (inner.unsqueeze(-2) if len(a_shape) == 1 else inner).to(ctx.dtype)
    if needs[0]:
        grads[0] = derivatives.sum_to(gemm(matrix, b.mT if b.dim() > 1 else b[None]), a_shape, ctx.dtype)
    if needs[1]:
        grads[1] = derivatives.right_gradient(a, matrix, b_shape, ctx.b_strides)
    if needs[2]:
        grads[2] = derivatives.sum_to(inner, *ctx.terms[0])
    if needs[3]:
        grads[3] = derivatives.sum_to(grad, *ctx.terms[1])
    return grads


def _jvp(ctx: Any, da: Tensor | None, db: Tensor | None, dbias: Tensor | None, dresidual: Tensor | None, *_: None) -> Any:
    a, b, saved = ctx.saved_tensors
    if dbias is not None and b.dim() == 1:
        dbias = dbias[0]
    dtype = None if ctx.like[1] == a.dtype else ctx.like[1]
    products = [gemm(x, y, out_dtype=dtype) for x, y in ((da, b), (a, db)) if x is not None and y is not None]
    return derivatives.result_tangents(ctx.like, [*products, dbias], dresidual, saved, ctx.activation)


def _through_saving(*args: Any) -> Tensor | None:
    *tensors, activation, out_dtype = args
    return None if activation is None else gemm_saving(*tensors, activation=activation, out_dtype=out_dtype)[0]


def _vmap(
    info: Any, dims: Sequence[int | None], *tensors: Any, activation: str | None, out_dtype: torch.dtype | None, saves: bool = False
) -> Any:
    def multiply(*args: Any, saves: bool, **keywords: Any) -> Any:
        return (gemm_saving if saves else gemm)(*args, **keywords)

    a, b, bias, residual = zip(tensors, dims, strict=True)
    dtype = _describe(*map(batching.example, tensors, dims), activation, out_dtype).dtype
    return batching.map_product(multiply, info.batch_size, [a, b], bias, residual, activation, dtype, saves)


def _vmap_out(info: Any, dims: Sequence[int | None], out: Tensor, *tensors: Any, activation: str | None) -> Any:
    _check_out(*map(batching.example, (out, *tensors), dims), activation=activation)
    result, _ = _vmap(info, dims[1:], *tensors, activation=activation, out_dtype=out.dtype)
    return batching.write_mapped(out, dims[0], result)


gemm.register_gradient(Gradient(_save, _backward, _jvp), instead=_through_saving)
gemm_saving.register_gradient(Gradient(_save, _backward, _jvp))
gemm.register_vmap(_vmap)
gemm_saving.register_vmap(functools.partial(_vmap, saves=True))
gemm_out.register_vmap(_vmap_out)
gemm.register_autocast("a", "b", "bias")
gemm_out.register_autocast("a", "b", "bias")
count_flops(gemm, gemm_saving, gemm_out)
