"""Operands and references for the grouped ops."""

import itertools

import torch

import torch_jit_ops

from .accuracy import COARSE, Bounded, activated, dequantized, expected, unit


def randn(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def ends_of(sizes, device, dtype=torch.int32):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=dtype, device=device)


def clamped(offsets, extent):
    """The groups as slices."""
    parts, start = [], 0
    for end in offsets.tolist():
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
