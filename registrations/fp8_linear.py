"""`fp8_linear`. Its gradients take quantising for the identity.

While a gradient is recorded it goes through `_fp8_linear_saving`, which also quantises `x` along the
tokens for the weight's gradient. The backward quantises the weight again, so that no FP8 copy of it is kept.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ..planning.choice import QUANTIZING_ROWS
from ..planning.copies import zero_fill
from ..planning.problem import BLOCK, Factor
from ..planning.quantize import Quantized, plan_quantize, quantized, scratch_for
from ..runtime import Gradient, Launch, TensorSpec
from ..runtime.autograd import is_differentiated, tangents_active, transforms_active
from . import batching, derivatives
from .activations import GATED
from .checks import FLOATS, HALF, check_operand
from .definition import define
from .linear import check_weight, fp8_operands, input_gradient, real_weight
from .product import Result, count_flops, describe_result, factor, plan_matmul, write_reference
from .scales import FP8, blocks_in, check_gated_blocks, dequantize, quantize_reference, refuse_gradients, through_fp8

_BY_TOKENS = (BLOCK, 1)
# A scale for each column of `x` as well would cost the weight's gradient a third more time. The gradient, whose
# features differ far more in size, is the operand that keeps them.
_KEPT_BLOCKS = (BLOCK, BLOCK)


def _describe(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
) -> Result:
    check_operand("x", x, HALF)
    check_operand("weight", weight, (*FLOATS, *FP8))
    check_weight("weight", weight, "weight_scale", scale, x)
    result = describe_result(tuple(x.shape[:-1]), weight.shape[0], bias, residual, activation, x.dtype, x.dtype)
    if scale is not None:
        check_gated_blocks("weight_scale", scale, weight, 0, activation)
    return result


def _output(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    return _describe(x, weight, weight_scale, bias, residual, activation).allocate(x)


def _reference(
    out: Any,
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    activation: str | None,
) -> None:
    pieces = weight.chunk(2) if activation in GATED and scale is None else [weight]
    operands = [fp8_operands(x, piece, scale) for piece in pieces]
    write_reference(out, operands[0][0], torch.cat([w for _, w in operands]).t(), bias, residual, activation)


def _weights(
    weight: TensorSpec, scale: TensorSpec | None, activation: str | None, launches: list[Launch]
) -> list[Factor]:
    """Gate and up are quantised apart, so that no block holds both."""
    if scale is not None:
        return [factor(weight, scale)]
    count = 2 if activation in GATED else 1
    rows = weight.shape[0] // count
    return [quantized(weight.narrow(0, i * rows, rows), BLOCK, launches) for i in range(count)]


@define("dgjit::fp8_linear", output=_output, reference=_reference)
def fp8_linear(
    out: Any,
    x: TensorSpec,
    weight: TensorSpec,
    scale: TensorSpec | None,
    bias: TensorSpec | None,
    residual: TensorSpec | None,
    *,
    activation: str | None,
) -> list[Launch]:
    launches: list[Launch] = []
    weights = _weights(weight, scale, activation, launches)
    return launches + plan_matmul(out, factor(x), weights, bias, residual, activation)


def _output_and_saved(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    activation: str | None,
    keeps_x: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result, the pre-activation, and `x` [tokens, K] in FP8 with its scales. What is not needed is empty.

    The scales are flat: PyTorch would guard on whether a dimension of `ceil(tokens / 128)` is 1.
    The last output is one zero, expanded to the shape of `x`. Its gradient goes to `x`, which gives
    second derivatives a way back without keeping `x`.
    """
    result = _describe(x, weight, weight_scale, bias, residual, activation)
    kept = x if keeps_x else x[:0]
    saved = x.new_empty(result.saved_shape if activation else 0)
    tokens, depth = kept.shape
    data = torch.empty_permuted(kept.shape, (1, 0), dtype=FP8[0], device=x.device)
    scale = x.new_empty(blocks_in(tokens) * blocks_in(depth), dtype=torch.float32)
    return result.allocate(x), saved, data, scale, x.new_empty_strided(kept.shape, (0, 0))


def _kept(data: Tensor, flat_scale: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return dequantize(data, flat_scale.reshape(*map(blocks_in, data.shape)), dtype)


def _kept_scale(data: TensorSpec, flat_scale: TensorSpec) -> TensorSpec:
    (tokens, depth), (step,) = data.shape, flat_scale.strides
    return flat_scale.as_strided((blocks_in(tokens), blocks_in(depth)), (blocks_in(depth) * step, step))


def _saving_reference(out: tuple[Tensor, ...], x: Tensor, *tensors: Any, activation: str | None, keeps_x: bool) -> None:
    _reference(out[:2] if activation else out[0], x, *tensors, activation=activation)
    if keeps_x:
        for target, value in zip(out[2:4], quantize_reference(x, _KEPT_BLOCKS), strict=True):
            target.copy_(value.reshape(target.shape))
        out[4].zero_()


@define("dgjit::_fp8_linear_saving", output=_output_and_saved, reference=_saving_reference)
def fp8_linear_saving(
    out: Any,
    x: TensorSpec,
    weight: TensorSpec,
    scale: TensorSpec | None,
    bias: TensorSpec | None,
    residual: TensorSpec | None,
    *,
    activation: str | None,
    keeps_x: bool,
) -> list[Launch]:
    a, launches = factor(x), list[Launch]()
    if keeps_x and x.numel():
        targets = [Quantized(out[2], _kept_scale(*out[2:4]), _KEPT_BLOCKS)]
        if x.shape[0] > QUANTIZING_ROWS:  # Fewer stay with the kernel that inference uses, and so keep its bits.
            targets.insert(0, rows := scratch_for(x, 1))
            a = Factor(rows.data, rows.scale)
        launches += [zero_fill(out[4].as_strided((1, 1), (1, 1))), *plan_quantize(x, targets)]
    weights = _weights(weight, scale, activation, launches)
    return launches + plan_matmul(out[:2] if activation else out[0], a, weights, bias, residual, activation)


def _gradients_output(grad: Tensor, weight: Tensor, x: Tensor, x_scale: Tensor, *, of_x: bool) -> tuple[Tensor, Tensor]:
    return grad.new_empty(x.shape if of_x else 0), torch.empty_like(weight)


def _gradients_reference(
    out: tuple[Tensor, Tensor], grad: Tensor, weight: Tensor, x: Tensor, x_scale: Tensor, *, of_x: bool
) -> None:
    if of_x:
        out[0].copy_(through_fp8(grad, (1, BLOCK)) @ through_fp8(weight, (BLOCK, BLOCK)))
    out[1].copy_(through_fp8(grad, _BY_TOKENS).t() @ _kept(x, x_scale))


@define("dgjit::_fp8_linear_gradients", output=_gradients_output, reference=_gradients_reference)
def fp8_linear_gradients(
    out: Any, grad: TensorSpec, weight: TensorSpec, x: TensorSpec, x_scale: TensorSpec, *, of_x: bool
) -> list[Launch]:
    """Both products of the backward, which read `grad` once between them."""
    rows, cols = scratch_for(grad, 1), scratch_for(grad.mT, 1)
    launches = plan_quantize(grad, [rows, cols.mT] if of_x else [cols.mT])
    if of_x:
        turned = quantized(weight.mT, BLOCK, launches)
        launches += plan_matmul(out[0], Factor(rows.data, rows.scale), [turned])
    return launches + plan_matmul(out[1], Factor(cols.data, cols.scale), [Factor(x, _kept_scale(x, x_scale)).mT])


def _save(ctx: Any, needs: Sequence[bool], output: Any, x: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    weight, scale, bias, residual, activation, keeps_x = args
    ctx.epilogue, ctx.keeps_x = derivatives.Epilogue.of(bias, residual, activation), keeps_x
    exact = tangents_active()  # A tangent cannot be laid over the expanded zero.
    _, saved, data, data_scale, link = output
    ctx.mark_non_differentiable(data, data_scale, *[link] * (exact or not keeps_x), *[saved] * (not activation))
    weights = (weight, scale) if needs[0] or needs[1] else (None, None)
    return *weights, saved if any(needs[:4]) else None, data, data_scale, x if exact else link


def _backward(ctx: Any, grad: Tensor | None, grad_saved: Tensor | None, *others: Tensor | None) -> list[Tensor | None]:
    (weight, scale, saved, x, x_scale, link), needs = ctx.saved_tensors, ctx.needs_input_grad
    if grad is None and grad_saved is None:
        return [others[-1]]
    inner = ctx.epilogue.inner_gradient(grad, grad_saved, saved)
    dx = dweight = None
    if needs[1]:
        if not ctx.keeps_x:
            raise RuntimeError("weight needs a gradient, but was frozen when this call was traced; trace it again")
        dx, dweight = fp8_linear_gradients(inner, weight, x, x_scale, of_x=needs[0])
        if transforms_active() or any(map(is_differentiated, (inner, weight, link))):
            real_x = _kept(x, x_scale, inner.dtype) + (link - link.detach())
            dweight = derivatives.differentiated_like(dweight, derivatives.gemm(inner.t(), real_x))
            if needs[0]:
                dx = derivatives.differentiated_like(dx, derivatives.gemm(inner, weight.to(inner.dtype)))
    elif needs[0]:
        dx = fp8_linear(inner, weight.t()) if scale is None else input_gradient(inner, weight, scale)
    dx = derivatives.add_up([dx, others[-1]]) if needs[0] else None
    return [dx, dweight, None, *ctx.epilogue.term_gradients(inner, grad, needs[3:5])]


def _jvp(
    ctx: Any,
    dx: Tensor | None,
    dweight: Tensor | None,
    _: None,
    dbias: Tensor | None,
    dresidual: Tensor | None,
    *__: None,
) -> Any:
    weight, scale, saved, _x, _x_scale, x = ctx.saved_tensors
    dweight = None if dweight is None else dweight.to(x.dtype).t()
    terms = derivatives.product_tangents(x, real_weight(weight, scale, x.dtype).t(), dx, dweight)
    tangents = ctx.epilogue.tangents(ctx.like, [*terms, dbias], dresidual, saved)
    return *(tangents if ctx.epilogue.activation else (tangents, None)), None, None, None


def _through_saving(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
    residual, activation = rest
    if weight.dtype in FP8:
        refuse_gradients(weight=weight, weight_scale=scale)
    shape = _describe(x, weight, scale, bias, residual, activation).shape
    residual = None if residual is None else derivatives.as_rows(residual.expand(shape))
    keeps_x = scale is None and (weight.requires_grad or transforms_active())
    out: Tensor = fp8_linear_saving(
        derivatives.as_rows(x), weight, scale, bias, residual, activation=activation, keeps_x=keeps_x
    )[0]
    return out.view(shape)


fp8_linear.register_gradient(None, instead=_through_saving)
fp8_linear_saving.register_gradient(Gradient(_save, _backward, _jvp))
fp8_linear_gradients.register_constant()
fp8_linear.register_autocast("x", "bias")
batching.register_by_rows(fp8_linear)
batching.register_one_by_one(fp8_linear_saving)
batching.register_one_by_one(fp8_linear_gradients)
count_flops(fp8_linear, fp8_linear_saving)
register_flop_formula(fp8_linear_gradients.packet)(
    lambda grad, weight, *_, of_x, **__: 2 * (1 + of_x) * grad[0] * weight[0] * weight[1]
)
