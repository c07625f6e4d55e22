"""A user's three-tensor Triton kernel, as our op and under `torch.library.custom_op`."""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime import Launch, TensorSpec, jit_op

BLOCK = 1024


@triton.jit
def add_kernel(x: tl.tensor, y: tl.tensor, out: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def _like_x(x: Tensor, y: Tensor) -> Tensor:
    return torch.empty_like(x)


@functools.cache
def ours() -> Callable[..., Tensor]:
    @jit_op("dgjit_bench::add", output=_like_x, reference=lambda out, x, y: out.copy_(x + y))
    def add(out: TensorSpec, x: TensorSpec, y: TensorSpec) -> list[Launch]:
        return [Launch(add_kernel, triton.cdiv(x.numel(), BLOCK), (x, y, out, x.numel()), BLOCK=BLOCK)]

    return add.packet


@functools.cache
def custom_op() -> Callable[..., Tensor]:
    @torch.library.custom_op("dgjit_bench::custom_add", mutates_args=())
    def add(x: Tensor, y: Tensor) -> Tensor:
        out = _like_x(x, y)
        add_kernel[-(-x.numel() // BLOCK),](x, y, out, x.numel(), BLOCK=BLOCK)
        return out

    return torch.ops.dgjit_bench.custom_add
