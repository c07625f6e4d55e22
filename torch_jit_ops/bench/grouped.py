"""Contests of grouped products: `groups` weights `[N, K]`, each with about `rows` rows of its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import torch_jit_ops

from . import peers
from .case import OURS, OURS_MASKED, Contest, Rival, random, random_weight, rotation
from .dense import BY_ROW_PIECE, fp8_rotation

SPREAD = 0.3
ALIGNMENT = 128  # Of a group's first row in DeepGEMM's contiguous layout.


def _sizes(groups: int, rows: int) -> Tensor:
    spread = int(SPREAD * rows)
    return torch.randint(rows - spread, rows + spread + 1, (groups,))


def _ints(values: Tensor, device: str) -> Tensor:
    return values.to(device, torch.int32)


def _padded(x: Tensor, sizes: Tensor, rooms: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with zeros that fill each group up to its room, and the places that its rows went to."""
    padding = rooms - sizes
    places = (torch.arange(len(x)) + (padding.cumsum(0) - padding).repeat_interleave(sizes)).to(x.device)
    return x.new_zeros(int(rooms.sum()), x.shape[1]).index_copy_(0, places, x), places


def _arguments(a: Any, b: Any, layout: Tensor) -> Sequence[Tensor]:
    """Operands in the order of our grouped ops."""
    return (a, b.mT, layout) if isinstance(a, Tensor) else (a[0], b[0].mT, layout, a[1], b[1].mT)


def _real(operand: peers.Operand) -> Tensor:
    return operand.float() if isinstance(operand, Tensor) else torch_jit_ops.dequantize(*operand)


def forward(device: str, groups: int, rows: int, n: int, k: int, fp8: bool) -> Contest:
    """Each rival gets the rows in its own layout: packed, aligned or masked. Padding them is not timed."""

    def operand(x: Tensor) -> peers.Operand:
        return torch_jit_ops.quantize(x, BY_ROW_PIECE) if fp8 else x

    sizes, weight = _sizes(groups, rows), random_weight(device, groups, n, k)
    weights: Sequence[Any] = fp8_rotation(weight) if fp8 else [copy for (copy,) in rotation(weight)]
    x, offsets, counts = random(device, int(sizes.sum()), k), _ints(sizes.cumsum(0), device), _ints(sizes, device)
    packed = operand(x)

    capacity = int(sizes.max()) + -int(sizes.max()) % (2 * ALIGNMENT)
    spread, masked_places = _padded(x, sizes, torch.full_like(sizes, capacity))
    masked = operand(spread.view(groups, capacity, k))

    spread, aligned_places = _padded(x, sizes, sizes + -sizes % ALIGNMENT)
    owners = _ints(torch.arange(groups).repeat_interleave(sizes), device)
    layout = owners.new_full((len(spread),), -1).index_copy_(0, aligned_places, owners)
    their_aligned, their_masked = peers.for_deep_gemm(operand(spread)), peers.for_deep_gemm(masked)

    def ours_masked(i: int) -> Tensor:
        out = x.new_empty(groups, capacity, n)
        torch_jit_ops.masked_gemm_out(out, *_arguments(masked, weights[i], counts), expected_rows=rows)
        return out

    def unmask(out: Tensor) -> Tensor:
        return out.flatten(0, 1)[masked_places]

    def reference() -> Tensor:
        each = zip(*weights[0], strict=True) if fp8 else weights[0]
        return torch.cat([a @ _real(b).t() for a, b in zip(_real(packed).split(sizes.tolist()), each, strict=True)])

    rivals = [
        Rival(OURS, lambda i: torch_jit_ops.grouped_gemm(*_arguments(packed, weights[i], offsets))),
        Rival(OURS_MASKED, ours_masked, read=unmask),
        *([] if fp8 else [Rival(peers.TORCH, lambda i: peers.grouped_mm(x, weights[i].mT, offsets))]),
        *peers.deep_gemm_rivals(
            lambda i: peers.deep_gemm_product("m_grouped_{}_gemm_nt_contiguous", their_aligned, weights[i], layout),
            "contiguous",
            read=lambda out: out[aligned_places],
        ),
        *peers.deep_gemm_rivals(
            lambda i: peers.deep_gemm_product("{}_m_grouped_gemm_nt_masked", their_masked, weights[i], counts, rows),
            "masked",
            read=unmask,
        ),
    ]
    return Contest(rivals, reference, len(weights))


def backward(device: str, groups: int, rows: int, n: int, k: int) -> Contest:
    """The gradients of the rows and of the weights, in bf16. The forward pass runs once, untimed."""
    sizes = _sizes(groups, rows)
    x, grad = random(device, int(sizes.sum()), k).requires_grad_(), random(device, int(sizes.sum()), n)
    weights = [weight.requires_grad_() for (weight,) in rotation(random_weight(device, groups, n, k))]
    offsets = _ints(sizes.cumsum(0), device)

    def gradients(product: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Callable[[int], Any]:
        result = functools.cache(lambda i: product(x, weights[i].mT, offsets))
        return lambda i: torch.autograd.grad(result(i), (x, weights[i]), grad, retain_graph=True)

    @torch.no_grad()
    def reference() -> tuple[Tensor, Tensor]:
        xs, grads = x.float().split(sizes.tolist()), grad.float().split(sizes.tolist())
        grad_x = torch.cat([part @ weight.float() for part, weight in zip(grads, weights[0], strict=True)])
        return grad_x, torch.stack([part.t() @ inputs for part, inputs in zip(grads, xs, strict=True)])

    rivals = [Rival(OURS, gradients(torch_jit_ops.grouped_gemm)), Rival(peers.TORCH, gradients(peers.grouped_mm))]
    return Contest(rivals, reference, len(weights))
