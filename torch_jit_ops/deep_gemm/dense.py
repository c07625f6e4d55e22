"""`d = c + a @ b`. In a name, the first letter is "t" if `a` is `[K, M]`, and the second if `b` is `[N, K]`."""

from typing import Protocol

import torch
from torch import Tensor

from .operands import Pair, Recipe, check_recipe, unpack

__all__ = [
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "fp8_fp4_gemm_nn",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_gemm_tn",
    "fp8_fp4_gemm_tt",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
]

_gemm_out, _scaled_gemm_out = torch.ops.dgjit.gemm_out.default, torch.ops.dgjit.scaled_gemm_out.default


def bf16_gemm_nn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "") -> None:
    """`a [M, K]` and `b [K, N]`. `c` may be `d`."""
    _gemm_out(d, a, b, None, c)


def bf16_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "") -> None:
    """`a [M, K]` and `b [N, K]`. `c` may be `d`."""
    _gemm_out(d, a, b.t(), None, c)


def bf16_gemm_tn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "") -> None:
    """`a [K, M]` and `b [K, N]`. `c` may be `d`."""
    _gemm_out(d, a.t(), b, None, c)


def bf16_gemm_tt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "") -> None:
    """`a [K, M]` and `b [N, K]`. `c` may be `d`."""
    _gemm_out(d, a.t(), b.t(), None, c)


class Fp8Gemm(Protocol):
    def __call__(
        self,
        a: Pair,
        b: Pair,
        d: Tensor,
        c: Tensor | None = None,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "",
        disable_ue8m0_cast: bool = False,
    ) -> None: ...


def _fp8_gemm(layout: str) -> Fp8Gemm:
    turn_a, turn_b = [letter == "t" for letter in layout]

    def fp8_gemm(
        a: Pair,
        b: Pair,
        d: Tensor,
        c: Tensor | None = None,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "",
        disable_ue8m0_cast: bool = False,
    ) -> None:
        """`a` and `b` are pairs of FP8 data and its scales, which turn with it. `c` may be `d`."""
        a, b = unpack("a", a), unpack("b", b)
        a, b = (a[0].t(), a[1].t()) if turn_a else a, (b[0].t(), b[1].t()) if turn_b else b
        if recipe or recipe_a or recipe_b:
            check_recipe(a, b, recipe, recipe_a, recipe_b)
        _scaled_gemm_out(d, a[0], b[0], a[1], b[1], None, c)

    fp8_gemm.__name__ = fp8_gemm.__qualname__ = f"fp8_gemm_{layout}"
    return fp8_gemm


fp8_gemm_nn = fp8_fp4_gemm_nn = _fp8_gemm("nn")
fp8_gemm_nt = fp8_fp4_gemm_nt = _fp8_gemm("nt")
fp8_gemm_tn = fp8_fp4_gemm_tn = _fp8_gemm("tn")
fp8_gemm_tt = fp8_fp4_gemm_tt = _fp8_gemm("tt")
