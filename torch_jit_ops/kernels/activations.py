"""Activations of a value in fp32 or fp64. Each keeps its relative accuracy in the negative tail."""

import triton
import triton.language as tl

# With t = 1 / (1 + 5|x| / 16), the normal tail is t * 2^(P(t) - x^2 * log2(e) / 2). These are least-squares
# fits of P at Chebyshev nodes for |x| <= 14, highest power first, with relative errors of 2e-5 and 2e-8.
_COARSE = tl.constexpr((0.28444509, -1.11031463, 1.0988595, 0.226202534, 1.50938324, -3.00859556))
_FINE = tl.constexpr((0.255992032, -1.50028848, 3.53111821, -4.13108744, 2.52234586, -1.15863467, 0.509384446, 0.527365702, 1.44783919, -3.00403485))


@triton.jit
def _normal_cdf(x: tl.tensor, COEFFICIENTS: tl.constexpr) -> tl.tensor:
    t = 1 / (1 + 0.3125 * tl.abs(x))
    power = COEFFICIENTS[0]
    for i in tl.static_range(1, len(COEFFICIENTS)):
        power = power * t + COEFFICIENTS[i]
    tail = t * tl.exp2(power - 0.7213475204444817 * x * x)
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def _gelu(x: tl.tensor, RESULT: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.float64:
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif RESULT == tl.float32:
        cdf = _normal_cdf(x, _FINE)
    else:
        cdf = _normal_cdf(x, _COARSE)
    return x * cdf


@triton.jit
def _times_sigmoid(x: tl.tensor, logit: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp2(logit * -1.4426950408889634))


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr, RESULT: tl.constexpr) -> tl.tensor:
    """Apply the activation `NAME`, accurately enough for a result of type `RESULT`."""
    if NAME == "relu" or NAME == "relu2":
        x = tl.maximum(x, 0, propagate_nan=tl.PropagateNan.ALL)
    if NAME == "relu2":
        x *= x
    if NAME == "gelu":
        x = _gelu(x, RESULT)
    if NAME == "gelu_tanh":
        x = _times_sigmoid(x, x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    if NAME == "silu":
        x = _times_sigmoid(x, x)
    return x
