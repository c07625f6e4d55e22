"""Contests of warm-up time, each in a new process with an empty cache."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from ..warming import Layer, warmup
from . import host
from .case import Contest

ROWS = 16384
WEIGHT, DENSE, SPARSE = "one FP8 weight", "dense 8B model", "128-expert model"


def _meta(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def _attention(x: Tensor, kv_width: int) -> Tensor:
    """32 heads of 128, with the residual fused."""
    hidden, widths = x.shape[-1], (4096, kv_width, kv_width)
    fused = ops.gemm(functional.rms_norm(x, (hidden,)), _meta(sum(widths), hidden).t())
    q, k, v = (part.unflatten(-1, (-1, 128)).transpose(1, 2) for part in fused.split(widths, -1))
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return ops.gemm(mixed.transpose(1, 2).flatten(2), _meta(hidden, 4096).t(), residual=x)


def dense(x: Tensor) -> Tensor:
    """The sizes of Llama 3 8B."""
    for _ in range(32):
        x = _attention(x, 1024)
        inner = ops.gated_linear(functional.rms_norm(x, (4096,)), _meta(14336, 4096), _meta(14336, 4096))
        x = ops.gemm(inner, _meta(4096, 14336).t(), residual=x)
    return ops.gemm(x, _meta(128256, 4096).t())


def sparse(x: Tensor) -> Tensor:
    """The sizes of Qwen3-30B-A3B."""
    for _ in range(48):
        x = _attention(x, 512)
        tokens = functional.rms_norm(x, (2048,)).flatten(0, 1)
        weights, ids = ops.gemm(tokens, _meta(128, 2048).t()).float().softmax(-1).topk(8)
        x = x + ops.moe(tokens, ids, weights, _meta(128, 1536, 2048), _meta(128, 2048, 768)).view_as(x)
    return ops.gemm(x, _meta(151936, 2048).t())


def print_warmup(name: str, device: str, rows: int) -> None:
    """Starting CUDA is not timed. Without a GPU, it builds for an H100."""
    torch.zeros(1, device=device)
    target = None if device == "cuda" else "sm_90"
    if name == WEIGHT:
        done = warmup(Layer("fp8_linear", (4096, 7168)), rows=rows, target=target)
    else:
        model, hidden = (dense, 4096) if name == DENSE else (sparse, 2048)
        done = warmup(model, _meta(1, 16, hidden), rows=rows, target=target)
    print(done.seconds)


def from_nothing(device: str, name: str) -> Contest:
    source = f"import {__name__} as startup; startup.print_warmup({name!r}, {device!r}, {ROWS})"
    contest = host.warm_gemm(device, gradient=False)
    return replace(contest, rivals=contest.rivals[:1], timer=lambda *_: host.from_empty_caches(source, 1)[0], rounds=1)
