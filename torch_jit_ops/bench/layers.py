"""Contests of whole layers: fused epilogues against `torch.compile`, and training steps."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from . import peers
from .case import OURS, QUANTIZED, ROUNDED, Contest, Rival, random, random_weight, rotation

Layer = Callable[..., Tensor]


def _gelu(x: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias))


def _swiglu(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    return functional.silu(functional.linear(x, w_gate)) * functional.linear(x, w_up)


def _residual(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x, weight) + residual


def _fused(ours: Layer, plain: Layer, inputs: list[Tensor], weights: list[Tensor]) -> Contest:
    copies, compiled = rotation(*weights), peers.compiled(plain, inputs[0].device.type)
    rivals = [
        Rival(OURS, lambda i: ours(*inputs, *copies[i])),
        Rival(peers.COMPILED, lambda i: compiled(*inputs, *copies[i])),
    ]
    return Contest(rivals, lambda: plain(*[tensor.float() for tensor in inputs + weights]), len(copies))


def bias_gelu(device: str, m: int, n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> Contest:
    inputs = [random(device, m, k, dtype=dtype), random(device, n, dtype=dtype)]
    weights = [random_weight(device, n, k, dtype=dtype)]
    return _fused(lambda x, bias, w: ops.gemm(x, w.t(), bias, activation="gelu"), _gelu, inputs, weights)


def swiglu(device: str, m: int, n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> Contest:
    """Two weights `[N, K]`."""
    weights = [random_weight(device, n, k, dtype=dtype) for _ in range(2)]
    return _fused(ops.gated_linear, _swiglu, [random(device, m, k, dtype=dtype)], weights)


def residual(device: str, m: int, n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> Contest:
    inputs = [random(device, m, cols, dtype=dtype) for cols in (k, n)]
    weights = [random_weight(device, n, k, dtype=dtype)]
    return _fused(lambda x, added, w: ops.gemm(x, w.t(), None, added), _residual, inputs, weights)


def _training(ours: Layer, tolerance: float, device: str, m: int, n: int, k: int) -> Contest:
    """The result and both gradients, against what a bf16 `torch.nn.Linear` without a bias runs."""
    x, grad = random(device, m, k).requires_grad_(), random(device, m, n)
    weights = [weight.requires_grad_() for (weight,) in rotation(random_weight(device, n, k))]

    def step(layer: Layer, x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        y = layer(x, weight)
        return y.detach(), *torch.autograd.grad(y, (x, weight), grad.to(y.dtype))

    rivals = [
        Rival(OURS, lambda i: step(ours, x, weights[i])),
        Rival(peers.CUBLAS, lambda i: step(functional.linear, x, weights[i])),
    ]
    return Contest(rivals, lambda: step(functional.linear, x.float(), weights[0].float()), len(weights), tolerance)


def train_gemm(device: str, m: int, n: int, k: int) -> Contest:
    return _training(lambda x, weight: ops.gemm(x, weight.t()), ROUNDED, device, m, n, k)


def train_fp8_linear(device: str, m: int, n: int, k: int) -> Contest:
    return _training(ops.fp8_linear, QUANTIZED, device, m, n, k)
