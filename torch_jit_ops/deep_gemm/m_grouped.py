"""Groups of rows. None reads a group's size on the host, so a CUDA graph may change the sizes."""

import torch
from torch import Tensor

from .contiguous import contiguous_out
from .operands import Pair, Recipe, check_recipe, unpack
from .utils import align, get_mk_alignment_for_contiguous_layout

__all__ = [
    "bf16_m_grouped_gemm_nt_masked",
    "fp8_m_grouped_gemm_nt_masked",
    "m_grouped_bf16_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nn_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nn_contiguous",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
]

_contiguous_out, _masked_gemm_out = contiguous_out.op, torch.ops.dgjit.masked_gemm_out.default


def m_grouped_bf16_gemm_nn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """Each row of `a [M, K]` times its group's `b [G, K, N]`. Groups ascend, and start at multiples of the alignment.

    `grouped_layout` is each row's group, with -1 for padding, or with `use_psum_layout` each group's unpadded end.
    A row whose group is out of order or out of range gets NaN.
    """
    _contiguous_out(d, a, b, grouped_layout, None, None, get_mk_alignment_for_contiguous_layout(), use_psum_layout)


def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """`m_grouped_bf16_gemm_nn_contiguous` for `b [G, N, K]`."""
    m_grouped_bf16_gemm_nn_contiguous(a, b.mT, d, grouped_layout, use_psum_layout=use_psum_layout)


def m_grouped_fp8_gemm_nn_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """`m_grouped_bf16_gemm_nn_contiguous` for pairs of FP8 data and scales."""
    a, b = unpack("a", a), unpack("b", b)
    if recipe or recipe_a or recipe_b:
        check_recipe(a, b, recipe, recipe_a, recipe_b)
    alignment = get_mk_alignment_for_contiguous_layout()
    _contiguous_out(d, a[0], b[0], grouped_layout, a[1], b[1], alignment, use_psum_layout)


def m_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """`m_grouped_fp8_gemm_nn_contiguous` for `b [G, N, K]`."""
    data, scale = unpack("b", b)
    m_grouped_fp8_gemm_nn_contiguous(
        a, (data.mT, scale.mT), d, grouped_layout, recipe, recipe_a, recipe_b, use_psum_layout=use_psum_layout
    )


def _hint(expected_m: int) -> int:
    """Each value makes a plan of its own, and no tile tells close ones apart."""
    return expected_m if expected_m <= 8 else align(expected_m, 16)


def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = ""
) -> None:
    """The first `masked_m[g]` rows of `a [G, M, K]` times `b [G, N, K]`. Other rows of `d` are left as they are."""
    _masked_gemm_out(d, a, b.mT, masked_m, expected_rows=_hint(expected_m))


def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`m_grouped_bf16_gemm_nt_masked` for pairs of FP8 data and scales."""
    a, b = unpack("a", a), unpack("b", b)
    b = b[0].mT, b[1].mT
    if recipe or recipe_a or recipe_b:
        check_recipe(a, b, recipe, recipe_a, recipe_b)
    _masked_gemm_out(d, a[0], b[0], masked_m, a[1], b[1], expected_rows=_hint(expected_m))


m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped_fp8_gemm_nn_contiguous
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked
