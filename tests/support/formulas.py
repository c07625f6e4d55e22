"""Each op in differentiable PyTorch, for float64 tensors. Quantising has the gradient of the identity."""

import torch

from .accuracy import GATED, POINTWISE, dequantized
from .groups import plain_grouped, plain_moe


def rounded(x, rows, cols):
    """A matrix in float64 after quantising in blocks, with the gradient of the identity."""
    result = x.detach().to(torch.float32, copy=True)
    for band in result.split(rows):
        for block in band.split(cols, 1) if band.numel() else ():
            scale = (block.abs().max() / block.new_tensor(448.0)).clamp_min(2.0**-126)
            block.copy_((block / scale).to(torch.float8_e4m3fn).float() * scale)
    return result.double() + (x - x.detach())


def _finished(y, residual=None, activation=None, **_):
    if activation in GATED:
        gate, up = y.tensor_split(2, -1)
        y = POINTWISE[GATED[activation]](gate) * up
    elif activation:
        y = POINTWISE[activation](y)
    return y if residual is None else y + residual


def _gemm(a, b, bias=None, **rest):
    return _finished(a @ b if bias is None else a @ b + (bias if b.dim() > 1 else bias[0]), **rest)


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


def _real(a, b, a_scale, b_scale):
    if b_scale is None:
        return a, b
    return rounded(a, 1, 128) if a_scale is None else dequantized(a, a_scale), dequantized(b, b_scale)


def _grouped_gemm(a, b, offsets, a_scale=None, b_scale=None, bias=None, **rest):
    return _finished(plain_grouped(*_real(a, b, a_scale, b_scale), offsets, bias), **rest)


def _masked_gemm(out, a, b, counts, a_scale=None, b_scale=None, bias=None, out_scale=None, **rest):
    """An FP8 `out` is given as it is stored, for a width of one block."""
    y = _gemm(*_real(a, b, a_scale, b_scale), None if bias is None else bias[:, None], **rest)
    y = y if out_scale is None else y * 448 / y.abs().amax(-1, keepdim=True)
    return y.where((torch.arange(a.shape[1], device=a.device) < counts[:, None])[..., None], out)


def _moe(x, expert_ids, expert_weights, w_up, w_down, up_scale=None, down_scale=None, **rest):
    if up_scale is not None:
        w_up, w_down = dequantized(w_up, up_scale), dequantized(w_down, down_scale)
        rest["operand"] = lambda rows: rounded(rows, 1, 128)
    return plain_moe(x, expert_ids, expert_weights, w_up.flatten(1, -2), w_down, **rest)


FORMULAS = {
    "gemm": _gemm,
    "scaled_gemm": _scaled_gemm,
    "fp8_linear": _fp8_linear,
    "gated_linear": _gated_linear,
    "grouped_gemm": _grouped_gemm,
    "masked_gemm": _masked_gemm,
    "moe": _moe,
}
