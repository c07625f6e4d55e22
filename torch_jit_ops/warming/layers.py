"""Calls of ops from their weights' shapes, in the layouts that checkpoints have."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..planning.problem import BLOCK
from ..registrations.activations import GATED
from ..runtime import JitOp
from ..runtime.op import OPS
from .sweeps import Point, Sweep

FP8 = torch.float8_e4m3fn
_LINEAR, _GROUPED, _EXPERTS = "N,K", "G,N,K", "E,top_k,H,I"
SHAPES = {
    "gemm": _LINEAR,
    "scaled_gemm": _LINEAR,
    "fp8_linear": _LINEAR,
    "gated_linear": _LINEAR,
    "grouped_gemm": _GROUPED,
    "moe": _EXPERTS,
}


def _meta(dtype: torch.dtype, *shape: Any) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _weight(fp8: bool, dtype: torch.dtype, *shape: int) -> tuple[Tensor, Tensor | None]:
    blocks = (*shape[:-2], *[-(-size // BLOCK) for size in shape[-2:]])
    return (_meta(FP8, *shape), _meta(torch.float32, *blocks)) if fp8 else (_meta(dtype, *shape), None)


def _arguments(
    name: str, shape: Sequence[int], dtype: torch.dtype, fp8: bool, bias: bool, residual: bool, activation: str | None
) -> Callable[[Any], tuple[Any, ...]]:
    """From the rows to the op's tensors."""
    new, gated = functools.partial(_meta, dtype), activation in GATED
    if name in ("moe", "gated_linear") and (residual or (bias and name != "moe")):
        raise ValueError(f"{name} takes no {'residual' if residual else 'bias'}")
    if name == "gemm" and fp8:
        raise ValueError("gemm takes no FP8 weight; use fp8_linear or scaled_gemm")
    if name == "scaled_gemm" and not fp8:
        raise ValueError("scaled_gemm takes only FP8 weights; use gemm")
    if name == "moe":
        experts, top_k, hidden, inner = shape
        ups = inner * (2 if gated or activation is None else 1)
        up, up_scale = _weight(fp8, dtype, experts, ups, hidden)
        down, down_scale = _weight(fp8, dtype, experts, hidden, inner)
        rest = up, down, up_scale, down_scale, *[new(experts, ups), new(experts, hidden)] * bias
        return lambda m: (new(m, hidden), _meta(torch.int64, m, top_k), _meta(torch.float32, m, top_k), *rest)
    *groups, n, k = shape
    w, scale = _weight(fp8, dtype, *shape)
    b, b_scale, row = w.mT, None if scale is None else scale.mT, new(*groups, n) if bias else None

    def terms(m: Any) -> tuple[Tensor | None, ...]:
        return row, new(m, n // (1 + gated)) if residual else None

    def a_scale(m: Any) -> Tensor | None:
        return _meta(torch.float32, m, -(-k // BLOCK)) if fp8 else None

    def a(m: Any) -> Tensor:
        return _meta(w.dtype, m, k)

    offsets = _meta(torch.int32, *groups)
    return {
        "gemm": lambda m: (a(m), b, *terms(m)),
        "scaled_gemm": lambda m: (a(m), b, a_scale(m), b_scale, *terms(m)),
        "fp8_linear": lambda m: (new(m, k), w, scale, *terms(m)),
        "gated_linear": lambda m: (new(m, k), w, w, scale, scale),
        "grouped_gemm": lambda m: (a(m), b, offsets, a_scale(m), b_scale, *terms(m)),
    }[name]


class Layer:
    """An op with its weight's shape, for `warmup`.

    Args:
        op: "gemm", "scaled_gemm", "fp8_linear" or "gated_linear" with `shape` (N, K); "grouped_gemm" with
            (G, N, K); "moe" with (E, top_k, H, I); or any op made by `jit_op`, or its qualified name.
        shape: For any op, this may be a function from the rows to its positional arguments, on the meta device.
            It takes the place of `dtype`, `fp8`, `bias` and `residual`.
        dtype: Of the activations, and of weights that are not FP8.
        fp8: Whether the weights are e4m3 with 128x128 scales. By default those of `scaled_gemm` and `fp8_linear` are.
        bias, residual: Whether the call has one.
        keywords: The op's keyword arguments, such as `activation`.
    """

    def __init__(
        self,
        op: str | JitOp,
        shape: Sequence[int] | Callable[[Any], Sequence[Any]],
        *,
        dtype: torch.dtype = torch.bfloat16,
        fp8: bool | None = None,
        bias: bool = False,
        residual: bool = False,
        **keywords: Any,
    ) -> None:
        found = op if isinstance(op, JitOp) else OPS.get(str(op)) or OPS.get(f"dgjit::{op}")
        if found is None:
            raise ValueError(f"op is {op!r}; expected one of {', '.join(SHAPES)}, or an op made by jit_op")
        if unknown := sorted(keywords.keys() - found.signature.names):
            raise TypeError(f"{found.name} has no argument {unknown[0]!r}")
        name = found.name.removeprefix("dgjit::")
        if callable(shape):
            if (dtype, fp8, bias, residual) != (torch.bfloat16, None, False, False):
                raise ValueError("dtype, fp8, bias and residual describe a shape; a function gives its own arguments")
        else:
            if name not in SHAPES:
                raise ValueError(f"shape is {shape!r}; for {name}, expected a function from the rows to its arguments")
            sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
            if len(sizes) != len(SHAPES[name].split(",")) or not all(type(x) is int and x > 0 for x in sizes):
                raise ValueError(f"shape is {sizes}; for {name}, expected {SHAPES[name]}, all positive")
            fp8 = name in ("scaled_gemm", "fp8_linear") if fp8 is None else fp8
            shape = _arguments(name, shape, dtype, fp8, bias, residual, keywords.get("activation"))
        self.op, self._positional, self._keywords = found, shape, keywords

    def sweep(self, points: Sequence[Point]) -> Sweep:
        if points:
            self._check(self._positional(*points[0]))
        return Sweep(self.op, lambda m: self.op.signature.join(self._positional(m), self._keywords), points)

    def _check(self, given: Any) -> None:
        signature = self.op.signature
        if not isinstance(given, tuple | list):
            raise TypeError(f"shape gave a {type(given).__name__}; expected a tuple of {self.op.name}'s arguments")
        if len(given) > len(signature.names):
            raise TypeError(f"shape gave {len(given)} arguments; {self.op.name} takes {len(signature.names)}")
        for i, name in enumerate(signature.names):
            if i < len(given) and name in self._keywords:
                raise TypeError(f"{name} is given twice: by shape, and as a keyword")
            if i >= len(given) and name not in self._keywords and name not in signature.defaults:
                raise TypeError(f"shape gave no {name}, which {self.op.name} needs")
