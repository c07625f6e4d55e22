"""The peers' calls, and the layouts that they read fastest."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .case import Rival

CUBLAS, DEEPGEMM, TORCH, COMPILED, COPY = "cuBLAS", "DeepGEMM", "torch", "torch.compile", "copy"

scaled_mm, grouped_mm = torch._scaled_mm, torch._grouped_mm

Operand = Tensor | tuple[Tensor, Tensor]  # FP8 data comes with its scales.


@functools.cache
def deep_gemm() -> Any:
    """The module, or the exception that importing it raised: an installed one may lack its toolkit."""
    try:
        return importlib.import_module("deep_gemm")
    except Exception as error:
        return error


def has_deep_gemm() -> bool:
    return not isinstance(deep_gemm(), Exception)


def deep_gemm_rivals(call: Callable[[int], Tensor], form: str = "", **fields: Any) -> list[Rival]:
    """`call` with dependent launches on and off, or nothing without DeepGEMM."""

    def with_pdl(enabled: bool, i: int) -> Tensor:
        deep_gemm().set_pdl(enabled)
        return call(i)

    if not has_deep_gemm():
        return []
    rival, variants = Rival(DEEPGEMM, call, **fields), {f"{form} PDL on": True, f"{form} PDL off": False}
    return [replace(rival, call=functools.partial(with_pdl, on), variant=name.strip()) for name, on in variants.items()]


def deep_gemm_product(function: str, a: Operand, b: Operand, *layout: Any) -> Tensor:
    """Call DeepGEMM's `function`, with bf16 or fp8 in place of its `{}`, on `a [..., M, K]` and `b [..., N, K]`."""
    kind, rows, weight = ("bf16", a, b) if isinstance(a, Tensor) else ("fp8", a[0], b[0])
    n, k = weight.shape[-2:]  # type: ignore[union-attr]
    if n % 8 or k * rows.element_size() % 16:
        raise ValueError("DeepGEMM needs rows that are multiples of 16 bytes")
    out = rows.new_empty((*rows.shape[:-1], n), dtype=torch.bfloat16)
    # Some builds compile for any N and K unless told otherwise, and are slower for it.
    getattr(deep_gemm(), function.format(kind))(a, b, out, *layout, compiled_dims="nk")
    return out


def padded_rows(scale: Tensor) -> Tensor:
    """The same values, with each row's start on 16 bytes."""
    *batch, cols = scale.shape
    return scale.new_zeros(*batch, cols + -cols % 4)[..., :cols].copy_(scale)


def for_deep_gemm(rows: Operand) -> Operand:
    """Activations whose 1x128 scales DeepGEMM reads without rearranging them."""
    return rows if isinstance(rows, Tensor) else (rows[0], padded_rows(rows[1].mT).mT)


@functools.cache
def deep_gemm_op() -> Callable[..., Tensor]:
    """DeepGEMM's FP8 product as a PyTorch op, wrapped as serving engines wrap it."""

    @torch.library.custom_op("dgjit_bench::deep_gemm", mutates_args=())
    def product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
        out = a.new_empty((a.shape[0], b.shape[0]), dtype=torch.bfloat16)
        multiply((a, a_scale), (b, b_scale), out, compiled_dims="nk")
        return out

    multiply = deep_gemm().fp8_gemm_nt
    return product


def compiled(function: Callable[..., Tensor], device: str) -> Callable[..., Tensor]:
    """Stock `torch.compile`, once for each shape. A CPU is never timed, so it is spared Inductor."""
    fast = torch.compile(
        function, fullgraph=True, dynamic=False, backend="aot_eager" if device == "cpu" else "inductor"
    )

    def call(*args: Tensor) -> Tensor:
        with torch._dynamo.config.patch(recompile_limit=256):
            return fast(*args)

    return call
