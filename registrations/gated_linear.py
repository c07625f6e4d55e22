"""`gated_linear`. While a gradient is recorded it goes through `_gated_linear_saving`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime import Gradient, Launch
from . import batching, derivatives
from .activations import GATED, check_activation, halves
from .checks import FLOATS, HALF, check_operand, check_shape
from .definition import define
from .linear import check_weight, fp8_operands, input_gradient, real_weight
from .product import Result, count_flops, describe_result, factor, matmul_precision, plan_matmul, write_reference
from .scales import FP8, refuse_gradients


def _describe(
    x: Tensor, w_gate: Tensor, w_up: Tensor, gate_scale: Tensor | None, up_scale: Tensor | None, activation: str
) -> Result:
    check_activation(activation, tuple(GATED))
    check_operand("x", x, HALF if w_gate.dtype in FP8 else (*FLOATS, torch.float64))
    check_operand("w_gate", w_gate, (x.dtype, *FP8))
    check_operand("w_up", w_up, (w_gate.dtype,))
    check_weight("w_gate", w_gate, "gate_scale", gate_scale, x)
    check_shape("w_up", w_up, w_gate.shape)
    check_weight("w_up", w_up, "up_scale", up_scale, x)
    return describe_result(tuple(x.shape[:-1]), 2 * w_gate.shape[0], None, None, activation, x.dtype)


def _output(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    gate_scale: Tensor | None = None,
    up_scale: Tensor | None = None,
    *,
    activation: str = "swiglu",
) -> Tensor:
    return _describe(x, w_gate, w_up, gate_scale, up_scale, activation).allocate(x)


def _output_and_saved(
    x: Tensor, w_gate: Tensor, w_up: Tensor, gate_scale: Tensor | None, up_scale: Tensor | None, *, activation: str
) -> tuple[Tensor, Tensor]:
    return _describe(x, w_gate, w_up, gate_scale, up_scale, activation).allocate_with_saved(x)


def _reference(out: Any, *tensors: Any, activation: str) -> None:
    x, w_gate, w_up, gate_scale, up_scale = tensors
    if w_gate.dtype in FP8:
        (x, w_gate), (_, w_up) = fp8_operands(x, w_gate, gate_scale), fp8_operands(x, w_up, up_scale)
    write_reference(out, x, torch.cat([w_gate, w_up]).t(), None, None, activation)


def _plan(out: Any, *tensors: Any, activation: str) -> list[Launch]:
    x, w_gate, w_up, gate_scale, up_scale = tensors
    return plan_matmul(out, factor(x), [factor(w_gate, gate_scale), factor(w_up, up_scale)], activation=activation)


_define = functools.partial(define, reference=_reference, depends_on=matmul_precision)
gated_linear = _define("dgjit::gated_linear", output=_output)(_plan)
gated_linear_saving = _define("dgjit::_gated_linear_saving", output=_output_and_saved)(_plan)


def _save(
    ctx: Any, needs: Sequence[bool], output: tuple[Tensor, Tensor], x: Tensor, *args: Any
) -> tuple[Tensor | None, ...]:
    ctx.epilogue = derivatives.Epilogue.of(None, None, args[4])
    ctx.turned = [(weight.shape[::-1], weight.stride()[::-1]) for weight in args[:2]]
    return output[1], x if needs[1] or needs[2] else None, *(args[:4] if needs[0] else [None] * 4)


def _backward(ctx: Any, grad: Tensor | None, grad_saved: Tensor | None) -> list[Tensor | None]:
    (saved, x, w_gate, w_up, gate_scale, up_scale), needs = ctx.saved_tensors, ctx.needs_input_grad
    gate, up = halves(ctx.epilogue.inner_gradient(grad, grad_saved, saved))
    grads = [input_gradient(gate, w_gate, gate_scale, input_gradient(up, w_up, up_scale)) if needs[0] else None]
    for needed, half, layout in zip(needs[1:3], (gate, up), ctx.turned, strict=True):
        grads.append(derivatives.right_gradient(x, half, *layout).t() if needed else None)
    return grads


def _jvp(ctx: Any, dx: Tensor | None, *tangents: Tensor | None) -> Any:
    saved, x, *weights = ctx.saved_tensors
    changes = []
    for weight, scale, dweight, half in zip(weights[:2], weights[2:], tangents, halves(saved), strict=False):
        terms = derivatives.product_tangents(
            x, real_weight(weight, scale, x.dtype).t(), dx, None if dweight is None else dweight.t()
        )
        changes.append(derivatives.add_up(terms or [torch.zeros_like(half)]))
    return ctx.epilogue.tangents(ctx.like, [torch.cat(changes, -1)], None, saved)


def _through_saving(x: Tensor, w_gate: Tensor, w_up: Tensor, *rest: Any) -> Tensor:
    gate_scale, up_scale, activation = rest
    if w_gate.dtype in FP8:
        refuse_gradients(w_gate=w_gate, w_up=w_up, gate_scale=gate_scale, up_scale=up_scale)
    out: Tensor = gated_linear_saving(x, w_gate, w_up, gate_scale, up_scale, activation=activation)[0]
    return out


gated_linear.register_gradient(None, instead=_through_saving)
gated_linear_saving.register_gradient(Gradient(_save, _backward, _jvp))
gated_linear.register_autocast("x", "w_gate", "w_up")
batching.register_by_rows(gated_linear)
batching.register_by_rows(gated_linear_saving)
count_flops(gated_linear, gated_linear_saving)
