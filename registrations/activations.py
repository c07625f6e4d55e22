"""The activations in plain PyTorch, with their derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..runtime.autograd import tangents_active, transforms_active

aten = torch.ops.aten


class Pointwise(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    times_slope: Callable[[Tensor, Tensor], Tensor]  # (change, x) -> change * f'(x), itself differentiable.


def _silu_slope(change: Tensor, x: Tensor) -> Tensor:
    if not (torch.is_grad_enabled() or transforms_active() or tangents_active()):
        return aten.silu_backward(change, x)  # One kernel, but without a derivative of its own.
    sigmoid = x.sigmoid()
    return change * sigmoid * (1 + x * (1 - sigmoid))


POINTWISE = {
    "relu": Pointwise(torch.relu, lambda change, x: aten.threshold_backward(change, x, 0)),
    "relu2": Pointwise(lambda x: x.relu().square(), lambda change, x: change * (2 * x.relu())),
    "gelu": Pointwise(functional.gelu, aten.gelu_backward),
    "gelu_tanh": Pointwise(
        lambda x: functional.gelu(x, approximate="tanh"),
        lambda change, x: aten.gelu_backward(change, x, approximate="tanh"),
    ),
    "silu": Pointwise(functional.silu, _silu_slope),
}
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
GATED_FORMS = {pointwise: name for name, pointwise in GATED.items()}


def check_activation(name: str | None, allowed: tuple[str | None, ...] = (None, *POINTWISE, *GATED)) -> None:
    if name not in allowed:
        raise ValueError(f"activation is {name!r}; expected one of {', '.join(map(repr, allowed))}")


def pointwise_of(name: str | None) -> str | None:
    """The function that `name` applies to each element, or to the gate."""
    return GATED.get(name or "", name)


def halves(x: Tensor) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    return x[..., :half], x[..., half:]


def activate(x: Tensor, name: str) -> Tensor:
    """For references. PyTorch's own GELUs cancel in the negative tail, where the kernels' do not."""
    if name in GATED:
        gate, up = halves(x)
        return activate(gate, GATED[name]) * up
    if name == "gelu":
        return x * torch.special.erfc(x * -(0.5**0.5)) / 2
    if name in ("gelu_tanh", "silu"):
        logit = x if name == "silu" else x * (1.5957691216057308 + 0.07135481627260025 * x * x)
        half = torch.sigmoid(logit.where(logit > -100, logit / 2))  # Far out, sigmoid(z) is sigmoid(z / 2) squared.
        return x * half * half.where(logit <= -100, 1)
    return POINTWISE[name].apply(x)


def pull_back(grad: Tensor, x: Tensor, name: str) -> Tensor:
    """The gradient of the pre-activation `x`, from that of the activation's result."""
    if name not in GATED:
        return POINTWISE[name].times_slope(grad, x)
    function, (gate, up) = POINTWISE[GATED[name]], halves(x)
    return torch.cat([function.times_slope(grad * up, gate), grad * function.apply(gate)], -1)


def push_forward(tangent: Tensor, x: Tensor, name: str) -> Tensor:
    """The tangent of the activation's result, from that of the pre-activation `x`."""
    if name not in GATED:
        return POINTWISE[name].times_slope(tangent, x)
    function, (gate, up), (gate_tangent, up_tangent) = POINTWISE[GATED[name]], halves(x), halves(tangent)
    return function.times_slope(gate_tangent, gate) * up + function.apply(gate) * up_tangent
