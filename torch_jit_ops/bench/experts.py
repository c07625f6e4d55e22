"""The contest of a whole expert layer, against one made of sort, gather and PyTorch's grouped product."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import torch_jit_ops

from . import peers
from .case import OURS, QUANTIZED, ROUNDED, Contest, Rival, copies_needed, random, random_weight
from .dense import BY_TILE


class Model(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int


def _gate(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return functional.silu(gate) * up


def _sorted_layer(x: Tensor, ids: Tensor, shares: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    flat, experts = ids.flatten().int(), torch.arange(len(w_up), device=x.device)
    order, ends = flat.argsort(), (flat <= experts[:, None]).sum(1).int()
    inner = _gate(peers.grouped_mm(x[order // ids.shape[1]], w_up.mT, ends))
    rows = peers.grouped_mm(inner, w_down.mT, ends)
    back = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return (rows[back.view(ids.shape)] * shares[..., None]).sum(1).to(x.dtype)


def _reference(x: Tensor, ids: Tensor, shares: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        rows = _gate(x[tokens].float() @ w_up[expert].float().t()) @ w_down[expert].float().t()
        out.index_add_(0, tokens, rows * shares[tokens, slots, None])
    return out


def _routings(model: Model, tokens: int, skewed: bool, expert_bytes: int, device: torch.device) -> list[Tensor]:
    """One routing, moved on to other experts as often as it takes to keep L2 cold.

    Experts are equally popular, or if `skewed` in inverse proportion to their rank.
    """
    popularity = 1 / torch.arange(1, model.experts + 1) if skewed else torch.ones(model.experts)
    used, ids = torch.multinomial(popularity.expand(tokens, -1), model.top_k).unique(return_inverse=True)
    names, count = torch.randperm(model.experts), copies_needed(len(used) * expert_bytes, device)
    return [names[(ids + i * len(used)) % model.experts].to(device) for i in range(count)]


def layer(device: str, model: Model, tokens: int, skewed: bool, fp8: bool) -> Contest:
    """With `fp8` only our weights are quantised, and the peer stays in bf16."""
    x = random(device, tokens, model.hidden)
    shares = random(device, tokens, model.top_k, dtype=torch.float32).softmax(-1)
    w_up = random_weight(device, model.experts, 2 * model.inner, model.hidden)
    w_down = random_weight(device, model.experts, model.hidden, model.inner)
    weights = [w_up, w_down]
    if fp8:
        (up, up_scale), (down, down_scale) = [torch_jit_ops.quantize(weight, BY_TILE) for weight in weights]
        weights = [up, down, up_scale, down_scale]
    ids = _routings(model, tokens, skewed, weights[0][0].nbytes + weights[1][0].nbytes, x.device)
    compiled = peers.compiled(_sorted_layer, device)
    rivals = [
        Rival(OURS, lambda i: torch_jit_ops.moe(x, ids[i], shares, *weights)),
        Rival(peers.COMPILED, lambda i: compiled(x, ids[i], shares, w_up, w_down)),
        Rival(peers.TORCH, lambda i: _sorted_layer(x, ids[i], shares, w_up, w_down)),
    ]
    return Contest(
        rivals, lambda: _reference(x, ids[-1], shares, w_up, w_down), len(ids), QUANTIZED if fp8 else ROUNDED
    )
