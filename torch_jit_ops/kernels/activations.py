"""Activations of a value in fp32 or fp64. Each keeps its relative accuracy in the negative tail."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

# Least-squares fits of the normal tail at Chebyshev nodes in 0 <= x <= 14, highest power first.
# Both give 16 times the tail, which stays normal for as long as the result does.
# tail = 2^P(x), within 1e-4 of its value where fp16 can hold it and 5e-4 beyond.
_COARSE = tl.constexpr(
    (
        3.37348892e-08,
        -2.07802015e-06,
        5.48993942e-05,
        -0.000823422124,
        0.00788900818,
        -0.0522793549,
        -0.460550504,
        -1.15030521,
        2.9999363,
    )
)
# tail = t * 2^(P(t) - x^2 * log2(e) / 2) with t = 1 / (1 + 5x / 16), within 2e-8.
_FINE = tl.constexpr(
    (
        0.255992032,
        -1.50028848,
        3.53111821,
        -4.13108744,
        2.52234586,
        -1.15863467,
        0.509384446,
        0.527365702,
        1.44783919,
        0.99596515,
    )
)


@triton.jit
def _polynomial(x: tl.tensor, COEFFICIENTS: tl.constexpr) -> tl.tensor:
    total = COEFFICIENTS[0]
    for i in tl.static_range(1, len(COEFFICIENTS)):
        total = total * x + COEFFICIENTS[i]
    return total


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _gelu(x: tl.tensor, FINE: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.float64:
        result = 0.5 * x * libdevice.erfc(x * -0.7071067811865476)
    else:
        size = tl.minimum(tl.abs(x), 14)
        if FINE:
            t = 1 / (1 + 0.3125 * size)
            tail = t * tl.exp2(_polynomial(t, _FINE) - 0.7213475204444817 * size * size)
        else:
            tail = tl.exp2(_polynomial(size, _COARSE))
        result = _relu(x) - size * 0.0625 * tail
    return result


@triton.jit
def _times_sigmoid(x: tl.tensor, logit: tl.tensor) -> tl.tensor:
    """Both sides are scaled down, so that the exponential stays finite for as long as the result is normal."""
    return x * 0.0078125 / (0.0078125 + tl.exp2(logit * -1.4426950408889634 - 7))


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr, FINE: tl.constexpr, ALPHA: tl.constexpr = 1) -> tl.tensor:
    """Apply the activation `NAME`. Unless `FINE`, it may be only as accurate as a 16-bit result."""
    if NAME == "relu" or NAME == "relu2":
        x = _relu(x)
    if NAME == "relu2":
        x *= x
    if NAME == "gelu":
        x = _gelu(x, FINE)
    if NAME == "gelu_tanh":
        x = _times_sigmoid(x, x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    if NAME == "silu":
        x = _times_sigmoid(x, x * ALPHA)
    return x


@triton.jit
def _at_most(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """`tl.minimum` would round the limit to fp32."""
    return tl.where(x > LIMIT, LIMIT, x)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, NAME: tl.constexpr, FINE: tl.constexpr, GATE: tl.constexpr) -> tl.tensor:
    if GATE.limit is not None:
        up = tl.where(up < -GATE.limit, -GATE.limit, _at_most(up, GATE.limit))
        if not GATE.limit_after:
            gate = _at_most(gate, GATE.limit)
    gate = activate(gate, NAME, FINE, GATE.alpha)
    if GATE.limit is not None and GATE.limit_after:
        gate = _at_most(gate, GATE.limit)
    if GATE.up_offset != 0:
        up += GATE.up_offset
    return gate * up


@triton.jit
def swiglu_gradients(grad: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    gate, up = gate.to(grad.dtype), up.to(grad.dtype)
    root = tl.rsqrt(1 + tl.exp2(gate * -1.4426950408889634))  # A division would take five instructions more.
    sigmoid = root * root
    return grad * sigmoid * up * (1 + gate * (1 - sigmoid)), grad * sigmoid * gate
