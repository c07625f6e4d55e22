"""Groups along K: `d[g] = c[g] + A_g.T @ B_g`. The sizes that count are those on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..planning.problem import BLOCK
from ..registrations.checks import check_dtype, check_shape
from ..registrations.groups import check_rank
from ..registrations.scales import FP8
from .operands import Pair, Recipe, check_recipe, unpack

__all__ = ["k_grouped_bf16_gemm_tn_contiguous", "k_grouped_fp8_gemm_nt_contiguous"]

_grouped_gemm_out = torch.ops.dgjit.grouped_gemm_out.default


def _ends(ks_cpu: Sequence[int], grouped_layout: Tensor, use_psum_layout: bool) -> Tensor:
    if use_psum_layout:
        raise NotImplementedError("use_psum_layout is True; expected False for groups along K, with their lengths")
    check_shape("grouped_layout", grouped_layout, (len(ks_cpu),))
    check_dtype("grouped_layout", grouped_layout.dtype, (torch.int32,))
    return grouped_layout.cumsum(0, dtype=torch.int32)


def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    ks_cpu: Sequence[int],
    grouped_layout: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "",
    use_psum_layout: bool = False,
) -> None:
    """`a [sum K, M]`, `b [sum K, N]` and `d [G, M, N]`. `ks_cpu` and `grouped_layout` hold the groups' lengths."""
    ends = _ends(ks_cpu, grouped_layout, use_psum_layout)
    check_rank("b", b, "sum K, N")
    if sum(ks_cpu) != b.shape[0]:
        raise ValueError(f"ks_cpu adds up to {sum(ks_cpu)}; expected {b.shape[0]}, the rows of b")
    _grouped_gemm_out(d, a.t(), b, ends, None, None, None, c)


def _as_matrix(name: str, flat: Tensor, rows: int, starts: Tensor, sizes: Tensor, within: Tensor) -> Tensor:
    """Each group's `[rows, k]` side by side. The others give, for each block of K, its group and its place there."""
    check_dtype(name, flat.dtype, FP8)
    depth = len(within) * BLOCK
    if flat.numel() != rows * depth:
        raise ValueError(f"{name} has {flat.numel()} elements; expected {rows} x {depth}, as d and ks_cpu say")
    index = torch.addcmul(within.add(starts, alpha=rows), torch.arange(rows, device=flat.device)[:, None], sizes)
    blocks = flat.reshape(-1, BLOCK).view(torch.int64)
    return blocks.index_select(0, index.view(-1).clamp_(0, len(blocks) - 1)).view(flat.dtype).view(rows, depth)


def k_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    ks_cpu: Sequence[int],
    grouped_layout: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = (1, 1, BLOCK),
    compiled_dims: str = "",
    use_psum_layout: bool = False,
) -> None:
    """The data is each group's row-major `[M, k]` or `[N, k]`, end to end, and is copied into one matrix.

    The scales are `[M, sum K / 128]` and `[N, sum K / 128]`. Each length is a multiple of 128.
    """
    (a_data, a_scale), (b_data, b_scale) = unpack("a", a), unpack("b", b)
    ends = _ends(ks_cpu, grouped_layout, use_psum_layout)
    check_rank("d", d, "G, M, N")
    if not ks_cpu or any(k % BLOCK or k < 0 for k in ks_cpu):
        raise ValueError(f"ks_cpu is {list(ks_cpu)}; expected one or more multiples of 128")
    columns = torch.arange(0, sum(ks_cpu), BLOCK, dtype=torch.int32, device=ends.device)
    group = torch.searchsorted(ends[:-1], columns, right=True)
    starts, sizes = (ends - grouped_layout)[group], grouped_layout[group]
    places = (torch.stack([starts, sizes, columns - starts]) // BLOCK).long().unbind()
    a = _as_matrix("a", a_data, d.shape[1], *places), a_scale
    b = _as_matrix("b", b_data, d.shape[2], *places).t(), b_scale.t()
    if recipe:
        check_recipe(a, b, recipe, None, None)
    _grouped_gemm_out(d, a[0], b[0], ends, a[1], b[1], None, c)
