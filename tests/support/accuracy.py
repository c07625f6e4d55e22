"""The accuracy rule. With the reference in float64, every element has to satisfy

    |error| <= eps(out) * |reference| + c * (|a| @ |b| + |bias| + |residual|) + tiny(out)

where c = (8 + K / 16) * 2^-23, or 2^-9 for FP8 and TF32. An activation passes the bound on by its slope.
"""

from typing import NamedTuple

import torch

COARSE = 2.0**-9


def _times_sigmoid(x, logit):
    root = torch.exp(logit.clamp(max=0) / 2)  # Its square may be subnormal where the result is not.
    return torch.where(logit < -100, x * root * root, x * torch.sigmoid(logit))


# Written apart from the library's, and without cancellation in the negative tail.
POINTWISE = {
    "relu": torch.relu,
    "relu2": lambda x: x.relu().square(),
    "gelu": lambda x: x * torch.special.erfc(-x / 2**0.5) / 2,
    "gelu_tanh": lambda x: _times_sigmoid(x, 2 * (2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)),
    "silu": lambda x: _times_sigmoid(x, x),
}
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
ACTIVATIONS = (None, *POINTWISE, *GATED)


class Bounded(NamedTuple):
    """A float64 reference, and the error that is allowed before the result is rounded."""

    value: torch.Tensor
    slack: torch.Tensor


def unit(depth, dtype):
    return (8 + depth / 16) * 2.0 ** (-52 if dtype == torch.float64 else -23)


def _through(function, x):
    """The slope times the slack. It is the steeper of the local slope, taken over the interval so that a kink is no
    special case, and the slope from the origin. At a flat spot the former alone would ask for an exact function.
    """
    value = function(x.value)
    local = torch.maximum(*[(function(x.value + step) - value).abs() for step in (x.slack, -x.slack)])
    return Bounded(value, torch.maximum(local, (value / x.value).abs().nan_to_num(0) * x.slack))


def activated(x, activation):
    if activation not in GATED:
        return _through(POINTWISE[activation], x) if activation else x
    half = x.value.shape[-1] // 2
    gate = _through(POINTWISE[GATED[activation]], Bounded(x.value[..., :half], x.slack[..., :half]))
    up, up_slack = x.value[..., half:], x.slack[..., half:]
    return Bounded(gate.value * up, gate.slack * (up.abs() + up_slack) + gate.value.abs() * up_slack)


def expected(a, b, bias=None, residual=None, activation=None, c=None):
    """`activation(a @ b + bias) + residual`. FP8 operands come dequantised, with `c=COARSE`."""
    c = c or unit(a.shape[-1], a.dtype)
    a, b = a.detach().double(), b.detach().double()
    value, size = a @ b, a.abs() @ b.abs()
    if bias is not None:
        bias = bias.detach().double() if b.dim() > 1 else bias.detach().double()[0]
        value, size = value + bias, size + bias.abs()
    value, slack = activated(Bounded(value, c * size), activation)
    if residual is not None:
        value, slack = value + residual.detach().double(), slack + c * residual.detach().double().abs()
    return Bounded(value, slack)


def assert_within(result, bounded):
    assert result.shape == bounded.value.shape
    info = torch.finfo(result.dtype)
    error = (result.detach().double() - bounded.value).abs()
    allowed = info.eps * bounded.value.abs() + bounded.slack + info.tiny
    wrong = ~(error <= allowed)  # A NaN is wrong too.
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; at {at} got {result[at].item()}, "
            f"expected {bounded.value[at].item()} within {allowed[at].item():.3g}"
        )


def dequantized(data, scale):
    """In float64, and without the library's help."""
    scale = scale.float().double()
    for dim in range(-min(scale.dim(), 2), 0):
        if scale.shape[dim] not in (1, data.shape[dim]):
            scale = scale.index_select(dim, torch.arange(data.shape[dim], device=data.device) // 128)
    return data.double() * scale
