"""`grouped_gemm` and `grouped_gemm_out`. Each form's gradients are products of the other form and of its own."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ..planning import plan_product
from ..planning.groups import Groups
from ..planning.problem import Problem, branches_of
from ..runtime import Gradient, Launch
from . import batching, derivatives
from .activations import GATED, pointwise_of
from .checks import check_dtype, check_out, check_shape, surely
from .definition import define
from .groups import check_bounds, check_operands, check_rank, group_slices, real_operands
from .product import Result, apply_epilogue, describe_result, factor, matmul_precision, widen
from .scales import FP8, check_gated_blocks, dequantize, refuse_gradients


def _describe(tensors: Sequence[Any], activation: str | None, out_dtype: torch.dtype | None) -> Result:
    a, b, offsets, a_scale, b_scale, bias, residual = tensors
    check_rank("a", a, "M, K")
    check_rank("b", b, "G, K, N", "K, N")
    check_bounds("offsets", offsets)
    (m, k), groups, n = a.shape, offsets.shape[0], b.shape[-1]
    check_shape("b", b, (groups, k, n)[-b.dim() :])
    dtype = check_operands(a, b, a_scale, b_scale)
    if b.dim() == 2 and b.dtype in FP8:  # Quantising here would mix the groups that share a block.
        check_dtype("a", a.dtype, FP8)
    result = describe_result((m,) if b.dim() == 3 else (groups, m), n, None, residual, activation, dtype, out_dtype)
    if bias is not None:
        check_dtype("bias", bias.dtype, result.dtypes)
        check_shape("bias", bias, (groups, n))
    if b_scale is not None:
        check_gated_blocks("b_scale", b_scale, b, -1, activation)
    return result


def _output(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return _describe((a, b, offsets, a_scale, b_scale, bias, residual), activation, out_dtype).allocate(a)


def _output_and_saved(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    activation: str,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    return _describe((a, b, offsets, a_scale, b_scale, bias, residual), activation, out_dtype).allocate_with_saved(a)


def _check_out(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str | None = None,
) -> None:
    result = _describe((a, b, offsets, a_scale, b_scale, bias, residual), activation, None)
    check_out(out, result.shape, result.dtypes)


def _reference(out: Any, *tensors: Any, activation: str | None, **_: Any) -> None:
    a, b, offsets, a_scale, b_scale, bias, residual = tensors
    a, b = map(widen, real_operands(a, b, a_scale, b_scale))
    by_rows = b.dim() == 3
    total = a.new_zeros((*offsets.shape[by_rows:], a.shape[0], b.shape[-1]))
    for group, part in enumerate(group_slices(offsets, a.shape[0 if by_rows else 1])):
        product = a[part] @ b[group] if by_rows else a[:, part] @ b[part]
        total[part if by_rows else group] = product if bias is None else product + bias[group]
    results = out if isinstance(out, tuple) else (out,)
    for target, value in zip(results, apply_epilogue(total, None, residual, activation), strict=False):
        target.copy_(value)


def _plan(out: Any, *tensors: Any, activation: str | None, **_: Any) -> list[Launch]:
    a, b, offsets, a_scale, b_scale, bias, residual = tensors
    out, saved = out if isinstance(out, tuple) else (out, None)
    if 0 in out.shape:
        return []
    along_k, count, residual = len(b.shape) == 2, offsets.shape[0], residual and residual.expand(out.shape)
    extent = a.shape[along_k]
    groups = Groups(offsets, extent, max(extent / max(count, 1), 1), extent, along_k=along_k)
    branches = branches_of([factor(b, b_scale).mT], bias and bias.unsqueeze(1), saved, activation in GATED)
    problem = Problem(out, factor(a, a_scale), branches, residual, pointwise_of(activation), groups=groups)
    products = plan_product(problem) if count else []
    return [groups.arrange([] if along_k else [(out, residual), *[(saved, None)] * bool(saved)]), *products]


_define = functools.partial(define, reference=_reference, depends_on=matmul_precision)
grouped_gemm = _define("dgjit::grouped_gemm", output=_output)(_plan)
grouped_gemm_saving = _define("dgjit::_grouped_gemm_saving", output=_output_and_saved)(_plan)
grouped_gemm_out = _define(
    "dgjit::grouped_gemm_out", output=_check_out, mutates=["out"], may_alias={"residual": "out"}
)(_plan)


def _save(ctx: Any, needs: Sequence[bool], output: Any, a: Tensor, b: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    offsets, _a_scale, b_scale, bias, residual, activation, _ = rest
    ctx.epilogue = derivatives.Epilogue.of(bias, residual, activation)
    ctx.dtype, ctx.by_rows, ctx.b_strides = a.dtype, b.dim() == 3, b.stride()
    b_and_scale = (b, b_scale) if needs[0] else (None, None)
    inner = (offsets, output[1] if activation else None) if True in needs[:6] else (None, None)
    return a if needs[1] else None, *b_and_scale, *inner


def _times_turned(grad: Tensor, b: Tensor, offsets: Tensor, scale: Tensor | None) -> Tensor:
    """Each group's `grad @ b.T`: in FP8 for an FP8 weight whose scales allow it."""
    if scale is not None and scale.dim() and surely(scale.shape[-1] == b.shape[-1]) and not surely(b.shape[-1] == 1):
        b, scale = dequantize(b, scale, grad.dtype), None
    return grouped_gemm(grad, b.mT, offsets, None, scale.mT if scale is not None and scale.dim() else scale)


def _backward(ctx: Any, grad: Tensor | None, grad_saved: Tensor | None = None) -> list[Tensor | None]:
    (a, b, b_scale, offsets, saved), needs = ctx.saved_tensors, ctx.needs_input_grad
    inner = ctx.epilogue.inner_gradient(grad, grad_saved, saved)
    grad_a = grad_b = grad_bias = None
    if needs[0]:
        narrow = inner.to(ctx.dtype)
        grad_a = _times_turned(narrow, b, offsets, b_scale) if ctx.by_rows else grouped_gemm(b, narrow.mT, offsets).t()
    if needs[1]:  # In b's own layout, so that accumulating it needs no copy.
        narrow = inner.to(ctx.dtype)
        turned = ctx.by_rows and surely(ctx.b_strides[-2] == 1)
        grad_b = grouped_gemm(narrow.t(), a, offsets).mT if turned else grouped_gemm(a.t(), narrow, offsets)
    if needs[5]:
        dtype = torch.promote_types(inner.dtype, ctx.epilogue.bias[1])
        if ctx.by_rows:
            ones = inner.new_ones((1, inner.shape[0]))
            grad_bias = grouped_gemm(ones, inner, offsets, out_dtype=None if dtype == inner.dtype else dtype).squeeze(1)
        else:
            grad_bias = inner.sum(1, dtype=dtype)
    return [grad_a, grad_b, None, None, None, grad_bias, ctx.epilogue.term_gradients(inner, grad, (False, needs[6]))[1]]


def _jvp(ctx: Any, da: Tensor | None, db: Tensor | None, *tangents: Tensor | None) -> Any:
    (a, b, b_scale, offsets, saved), (dbias, dresidual) = ctx.saved_tensors, tangents[3:5]
    dtype = None if ctx.like[1] == a.dtype else ctx.like[1]
    pairs = [(x, y) for x, y in ((da, b), (a, db)) if x is not None and y is not None]
    terms = [grouped_gemm(x, y, offsets, None, b_scale, out_dtype=dtype) for x, y in pairs]
    if dbias is not None:
        dbias = dbias.unsqueeze(1)
        terms.append(grouped_gemm(dbias.new_ones((a.shape[0], 1)), dbias, offsets) if ctx.by_rows else dbias)
    return ctx.epilogue.tangents(ctx.like, terms, dresidual, saved)


def _through_saving(a: Tensor, b: Tensor, offsets: Tensor, *rest: Any) -> Tensor | None:
    a_scale, b_scale, bias, residual, activation, out_dtype = rest
    if b.dtype in FP8:
        refuse_gradients(a=a if a.dtype in FP8 else None, b=b, a_scale=a_scale, b_scale=b_scale)
    if activation is None:
        return None
    return grouped_gemm_saving(
        a, b, offsets, a_scale, b_scale, bias, residual, activation=activation, out_dtype=out_dtype
    )[0]


def _flops(a: torch.Size, b: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(a) * b[-1]  # `Size.numel` would fix a symbolic size.


grouped_gemm.register_gradient(Gradient(_save, _backward, _jvp), instead=_through_saving)
grouped_gemm_saving.register_gradient(Gradient(_save, _backward, _jvp))
grouped_gemm.register_autocast("a", "b", "bias")
grouped_gemm_out.register_autocast("a", "b", "bias")
for _op in (grouped_gemm, grouped_gemm_saving, grouped_gemm_out):
    batching.register_one_by_one(_op)
register_flop_formula([grouped_gemm.packet, grouped_gemm_saving.packet])(_flops)
register_flop_formula(grouped_gemm_out.packet)(lambda _, *args, **__: _flops(*args))
