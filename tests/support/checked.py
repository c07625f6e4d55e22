"""The ops, each called on poisoned memory and held to the accuracy rule, and the operands that they take."""

import math

import torch

import torch_jit_ops

from .accuracy import COARSE, assert_within, dequantized, expected
from .strategies import E4M3, laid_out, normal, poison_free_memory

WHOLE = -1


def operands(m, n, k, dtype, device, layouts=("padded", "padded_transposed")):
    """`a` and `b`, whose product is about as large as a bias or a residual."""
    a, b = normal((m, k), dtype, device), normal((k, n), dtype, device, max(k, 1) ** -0.5)
    return laid_out(a, layouts[0]), laid_out(b, layouts[1])


def scale_shape(shape, block):
    counts = [1 if size == WHOLE else math.ceil(n / size) for n, size in zip(shape[-2:], block, strict=True)]
    return (*shape[:-2], *counts)


def fp8_operand(shape, block, device, dtype=E4M3, layout="padded", size=1.0):
    """Data, and scales for each `block` (or one 0-d scale for None) that differ enough for a mix-up to show."""
    data = normal(shape, torch.float32, "cpu", 16).to(dtype).to(device)
    scale = 4 ** torch.rand(scale_shape(shape, block) if block else ()) * (size / 32)
    return laid_out(data, layout), scale.to(device)


def fp8_weight(n, k, device, block=(128, 128), **keywords):
    return fp8_operand((n, k), block, device, size=max(k, 1) ** -0.5, **keywords)


def quantized(x, block, dtype=E4M3, power_of_two=False):
    """What `quantize` has to return for a finite `x` of at least two dimensions, without the library's help."""
    values = largest = x.detach().cpu().float()
    for dim, size in zip((-2, -1), block, strict=True):
        if size != 1:
            pieces = [largest] if size == WHOLE else largest.split(size, dim)
            largest = torch.cat([piece.abs().amax(dim, keepdim=True) for piece in pieces], dim)
    scale = (largest.abs().double() / torch.finfo(dtype).max).float().clamp_min(2.0**-126)
    if power_of_two:
        fraction, exponent = torch.frexp(scale)
        scale = torch.where(fraction == 0.5, scale, (2.0 ** exponent.double()).float())
    data = (values.double() / dequantized(torch.ones_like(values), scale)).float().to(dtype)
    return data.to(x.device), scale.to(x.device)


def rounded(x, block):
    """`x` in float64 as an FP8 product sees it."""
    return dequantized(*quantized(torch.atleast_2d(x), block)).reshape(x.shape)


def _result_dtype(default, residual, out_dtype):
    return out_dtype or (default if residual is None else torch.promote_types(default, residual.dtype))


def _check(result, dtype, reference):
    assert result.dtype == dtype
    assert_within(result, reference)
    return result


def gemm(a, b, bias=None, residual=None, activation=None, out_dtype=None):
    poison_free_memory(a.device)
    result = torch_jit_ops.gemm(a, b, bias, residual, activation=activation, out_dtype=out_dtype)
    return _check(result, _result_dtype(a.dtype, residual, out_dtype), expected(a, b, bias, residual, activation))


def scaled_gemm(a, b, a_scale, b_scale, bias=None, residual=None, activation=None, out_dtype=None):
    poison_free_memory(a.device)
    result = torch_jit_ops.scaled_gemm(
        a, b, a_scale, b_scale, bias, residual, activation=activation, out_dtype=out_dtype
    )
    reference = expected(dequantized(a, a_scale), dequantized(b, b_scale), bias, residual, activation, COARSE)
    return _check(result, _result_dtype(torch.bfloat16, residual, out_dtype), reference)


def fp8_linear(x, weight, scale=None, bias=None, residual=None, activation=None):
    poison_free_memory(x.device)
    result = torch_jit_ops.fp8_linear(x, weight, scale, bias, residual, activation=activation)
    if scale is None:  # Gate and up are quantised apart.
        halves = weight.chunk(weight.shape[0] // result.shape[-1])
        real = torch.cat([rounded(half, (128, 128)) for half in halves])
    else:
        real = dequantized(weight, scale)
    return _check(result, x.dtype, expected(rounded(x, (1, 128)), real.t(), bias, residual, activation, COARSE))


def gated_linear(x, w_gate, w_up, gate_scale=None, up_scale=None, activation="swiglu"):
    poison_free_memory(x.device)
    result = torch_jit_ops.gated_linear(x, w_gate, w_up, gate_scale, up_scale, activation=activation)
    if gate_scale is None:
        return _check(result, x.dtype, expected(x, torch.cat([w_gate, w_up]).t(), activation=activation))
    weight = torch.cat([dequantized(w_gate, gate_scale), dequantized(w_up, up_scale)])
    return _check(result, x.dtype, expected(rounded(x, (1, 128)), weight.t(), activation=activation, c=COARSE))
