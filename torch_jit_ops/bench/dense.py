"""Contests of single products `[M, K] x [N, K]`, and of quantising."""

from dataclasses import replace

import torch
from torch import Tensor

from .. import dequantize, ops
from . import peers
from .case import OURS, QUANTIZED, Contest, Rival, random, random_weight, rotation
from .draw import Drawn

BY_ROW_PIECE, BY_TILE, BY_ROW = (1, 128), (128, 128), (1, -1)
_DENSE = "{}_gemm_nt"


def gemm(device: str, m: int, n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> Contest:
    x, weights = random(device, m, k, dtype=dtype), [w for (w,) in rotation(random_weight(device, n, k, dtype=dtype))]
    contest = _against_cublas(x, [weight.t() for weight in weights])
    if dtype != torch.bfloat16:
        return contest
    deep_gemm = peers.deep_gemm_rivals(lambda i: peers.deep_gemm_product(_DENSE, x, weights[i]))
    return replace(contest, rivals=[*contest.rivals, *deep_gemm])


def _against_cublas(a: Tensor, copies: list[Tensor]) -> Contest:
    rivals = [Rival(OURS, lambda i: ops.gemm(a, copies[i])), Rival(peers.CUBLAS, lambda i: torch.matmul(a, copies[i]))]
    return Contest(rivals, lambda: a.float() @ copies[0].float(), len(copies))


def drawn_gemm(device: str, problem: Drawn) -> Contest:
    m, n, k, layout, batch, half = problem
    dtype, leading = torch.float16 if half else torch.bfloat16, (batch,) * (batch > 1)
    a, weight = random(device, *leading, m, k, dtype=dtype), random_weight(device, *leading, n, k, dtype=dtype)
    a = a.mT.contiguous().mT if layout[0] == "t" else a
    return _against_cublas(a, [b for (b,) in rotation(weight.mT.contiguous() if layout[1] == "n" else weight.mT)])


def fp8_rotation(weight: Tensor, block: tuple[int, int] = BY_TILE) -> list[tuple[Tensor, Tensor]]:
    data, scale = ops.quantize(weight, block)
    return [(copy, scale.clone()) for (copy,) in rotation(data)]


def _scaled(
    device: str, m: int, n: int, k: int, blocks: tuple[tuple[int, int], tuple[int, int]]
) -> tuple[tuple[Tensor, Tensor], list[tuple[Tensor, Tensor]], Rival]:
    """Quantised activations and weights, and our product of them."""
    a, a_scale = ops.quantize(random(device, m, k), blocks[0])
    weights = fp8_rotation(random_weight(device, n, k), blocks[1])
    ours = Rival(OURS, lambda i: ops.scaled_gemm(a, weights[i][0].t(), a_scale, weights[i][1].t()))
    return (a, a_scale), weights, ours


def _scaled_mm(name: str, x: tuple[Tensor, Tensor], weights: list[tuple[Tensor, Tensor]]) -> Rival:
    return Rival(
        name, lambda i: peers.scaled_mm(x[0], weights[i][0].t(), x[1], weights[i][1].t(), out_dtype=torch.bfloat16)
    )


def scaled_gemm(device: str, m: int, n: int, k: int) -> Contest:
    """1x128 and 128x128 scales. cuBLAS reads the activations' as `quantize` emits them, and the weight's padded."""
    x, weights, ours = _scaled(device, m, n, k, (BY_ROW_PIECE, BY_TILE))
    aligned = peers.for_deep_gemm(x)
    rivals = [
        ours,
        _scaled_mm(peers.CUBLAS, x, [(data, peers.padded_rows(scale)) for data, scale in weights]),
        *peers.deep_gemm_rivals(lambda i: peers.deep_gemm_product(_DENSE, aligned, weights[i])),
    ]
    return Contest(rivals, lambda: dequantize(*x) @ dequantize(*weights[0]).t(), len(weights))


def rowwise(device: str, m: int, n: int, k: int) -> Contest:
    x, weights, ours = _scaled(device, m, n, k, (BY_ROW, BY_ROW))
    rivals = [ours, _scaled_mm(peers.TORCH, x, weights)]
    return Contest(rivals, lambda: dequantize(*x) @ dequantize(*weights[0]).t(), len(weights))


def fp8_linear(device: str, m: int, n: int, k: int) -> Contest:
    """From bf16 activations. The peer is one quantising kernel, ours, and then DeepGEMM.

    The rows lie in a buffer of a multiple of four, which the peer quantises whole. Its scales then
    have the stride that DeepGEMM wants, so it pays for no kernel that rearranges them.
    """
    buffer, weights = random(device, m + -m % 4, k), fp8_rotation(random_weight(device, n, k))
    x = buffer[:m]

    def quantize_and_multiply(i: int) -> Tensor:
        data, scale = ops.quantize(buffer, BY_ROW_PIECE)
        return peers.deep_gemm_product(_DENSE, (data[:m], scale[:m]), weights[i])

    rivals = [Rival(OURS, lambda i: ops.fp8_linear(x, *weights[i])), *peers.deep_gemm_rivals(quantize_and_multiply)]
    return Contest(rivals, lambda: x.float() @ dequantize(*weights[0]).t(), len(weights), QUANTIZED)


def quantize(device: str, rows: int, cols: int, block: tuple[int, int]) -> Contest:
    """The copy reads and writes as many bytes in all as `quantize`, so the ratio is a share of its bandwidth."""
    x = random(device, rows, cols)
    moved = x.nbytes + sum(part.nbytes for part in ops.quantize(x.to("meta"), block))
    inputs = rotation(x)
    sources = [random(device, moved // 8, dtype=torch.float32) for _ in inputs]
    rivals = [
        Rival(OURS, lambda i: ops.quantize(inputs[i][0], block), read=lambda result: dequantize(*result)),
        Rival(peers.COPY, lambda i: sources[i].clone(), "memcpy", read=None),
        Rival(peers.COPY, lambda i: sources[i].neg(), "kernel", read=None),
    ]
    return Contest(rivals, x.float, len(inputs), QUANTIZED)
