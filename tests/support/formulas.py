"""Each op in differentiable PyTorch, for float64 tensors. Quantising has the gradient of the identity."""

import torch

from .accuracy import GATED, POINTWISE, dequantized


def rounded(x, rows, cols):
    """A matrix in float64 after quantising in blocks, with the gradient of the identity."""
    result = x.detach().to(torch.float32, copy=True)
    for band in result.split(rows):
        for block in band.split(cols, 1) if band.numel() else ():
            scale = (block.abs().max() / block.new_tensor(448.0)).clamp_min(2.0**-126)
            block.copy_((block / scale).to(torch.float8_e4m3fn).float() * scale)
    return result.double() + (x - x.detach())


def _gemm(a, b, bias=None, residual=None, activation=None, **_):
    y = a @ b
    if bias is not None:
        y = y + (bias if b.dim() > 1 else bias[0])
    if activation in GATED:
        gate, up = y.tensor_split(2, -1)
        y = POINTWISE[GATED[activation]](gate) * up
    elif activation:
        y = POINTWISE[activation](y)
    return y if residual is None else y + residual


def _scaled_gemm(a, b, a_scale, b_scale, **rest):
    return _gemm(dequantized(a, a_scale), dequantized(b, b_scale), **rest)


def _fp8_linear(x, weight, weight_scale=None, **rest):
    x = rounded(x.reshape(x.shape[:-1].numel(), x.shape[-1]), 1, 128).view(x.shape)
    real = rounded(weight, 128, 128) if weight_scale is None else dequantized(weight, weight_scale)
    return _gemm(x, real.t(), **rest)


def _gated_linear(x, w_gate, w_up, gate_scale=None, up_scale=None, activation="swiglu"):
    if gate_scale is None:
        return _gemm(x, w_gate.t(), activation=GATED[activation]) * (x @ w_up.t())
    return _fp8_linear(x, w_gate, gate_scale, activation=GATED[activation]) * _fp8_linear(x, w_up, up_scale)


FORMULAS = {"gemm": _gemm, "scaled_gemm": _scaled_gemm, "fp8_linear": _fp8_linear, "gated_linear": _gated_linear}
