"""Quantising to FP8: scale = amax / the format's largest value, and data = x / scale, correctly rounded."""

import triton
import triton.language as tl

_INFINITY = tl.constexpr(0x7F800000)
_LEAST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """|x| as an integer of the same order in which NaN is largest, so that a maximum keeps it."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _divide(x: tl.tensor, divisor: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """One Newton step gives the product with the inverse the bits of a true division, without its branches."""
    estimate = x * inverse
    return tl.fma(tl.fma(estimate, divisor, x * -1), inverse * -1, estimate)


@triton.jit
def scale_for(largest: tl.tensor, FORMAT: tl.constexpr, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    """The scale of a block whose greatest `magnitude` is `largest`."""
    LIMIT: tl.constexpr = 448.0 if FORMAT == tl.float8e4nv else 57344.0
    amax = largest.to(tl.float32, bitcast=True)
    scale = tl.maximum(_divide(amax, LIMIT, 1 / LIMIT), _LEAST_NORMAL)
    if POWER_OF_TWO:
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & _INFINITY).to(tl.float32, bitcast=True)
    return tl.where(largest < _INFINITY, scale, amax)


@triton.jit
def scaled_down(x: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return _divide(x.to(tl.float32), scale, 1 / scale).to(FORMAT)


@triton.jit
def quantize_rows(x: tl.tensor) -> tl.tuple:
    """e4m3 data and a scale for each row of a tile that is 128 wide."""
    scale = scale_for(tl.max(magnitude(x), axis=1), tl.float8e4nv, False)
    return scaled_down(x, scale[:, None], tl.float8e4nv), scale
