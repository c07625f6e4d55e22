"""Operands and references for the grouped ops."""

import itertools

import torch

import torch_jit_ops

from .accuracy import COARSE, GATED, POINTWISE, Bounded, activated, dequantized, expected, unit

GPT_OSS = {"interleaved": True, "alpha": 1.702, "up_offset": 1.0, "limit": 0.7}


def randn(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def ends_of(sizes, device, dtype=torch.int32):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=dtype, device=device)


def clamped(offsets, extent):
    """The groups as slices."""
    parts, start = [], 0
    for end in map(int, offsets):  # `tolist` fails under `torch.func`.
        parts.append(slice(start, start := min(max(start, end), extent)))
    return parts


def in_fp8(x, block):
    """Data, scale, and the values that they stand for."""
    data, scale = torch_jit_ops.quantize(x, block)
    return data, scale, dequantized(data, scale)


def expected_groups(a, b, offsets, bias=None, residual=None, activation=None, fp8=False):
    """`grouped_gemm` in either form, by the accuracy rule."""
    by_rows, c = b.dim() == 3, COARSE if fp8 else unit(a.shape[1], a.dtype)
    value = a.new_zeros((*offsets.shape[by_rows:], a.shape[0], b.shape[-1]), dtype=torch.float64)
    slack = torch.zeros_like(value)
    for group, part in enumerate(clamped(offsets, a.shape[0 if by_rows else 1])):
        operands, place = ((a[part], b[group]), part) if by_rows else ((a[:, part], b[part]), group)
        value[place], slack[place] = expected(*operands, None if bias is None else bias[group], c=c)
    value, slack = activated(Bounded(value, slack), activation)
    if residual is not None:
        value, slack = value + residual.double(), slack + c * residual.double().abs()
    return Bounded(value, slack)


def plain_grouped(a, b, offsets, bias=None):
    """The same products from PyTorch's own differentiable ops."""
    by_rows = b.dim() == 3
    parts = clamped(offsets, a.shape[0 if by_rows else 1])
    pieces = [a[part] @ b[g] if by_rows else a[:, part] @ b[part] for g, part in enumerate(parts)]
    pieces = pieces if bias is None else [piece + row for piece, row in zip(pieces, bias, strict=True)]
    if by_rows:
        return torch.cat([*pieces, a.new_zeros(a.shape[0] - parts[-1].stop, b.shape[-1])])
    return torch.stack(pieces)


def gate_of(pre, activation="swiglu", interleaved=False, alpha=1, up_offset=0, limit=None, limit_after=False):
    if activation not in GATED:
        return POINTWISE[activation](pre)
    gate, up = (pre[..., ::2], pre[..., 1::2]) if interleaved else pre.tensor_split(2, -1)
    limit = limit or torch.inf
    gate = POINTWISE[GATED[activation]](alpha * (gate if limit_after else gate.clamp(max=limit))) / alpha
    return (gate.clamp(max=limit) if limit_after else gate) * (up.clamp(-limit, limit) + up_offset)


def plain_moe(x, ids, weights, w_up, w_down, up_bias=None, down_bias=None, operand=lambda rows: rows, **gate):
    """In float64, and differentiable. `operand` gives a product's input as the product sees it."""
    valid = (ids >= 0) & (ids < len(w_up))
    chosen, pairs, pieces = ids.where(valid, 0).flatten(), operand(x.double()).repeat_interleave(ids.shape[1], 0), []
    for e, (up, down) in enumerate(zip(w_up.double(), w_down.double(), strict=True)):
        pre = pairs[chosen == e] @ up.t() + (0 if up_bias is None else up_bias[e])
        pieces.append(operand(gate_of(pre, **gate)) @ down.t() + (0 if down_bias is None else down_bias[e]))
    y = torch.cat(pieces)[chosen.argsort(stable=True).argsort()].unflatten(0, ids.shape)
    return (y * weights[..., None]).where(valid[..., None], 0).sum(1)
