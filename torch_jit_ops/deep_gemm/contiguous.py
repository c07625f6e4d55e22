"""DeepGEMM's contiguous layout as one op: its group ids become offsets on the device, for `grouped_gemm_out`.

Padding joins the group before it. Rows never mix in a product, so what it holds stays in its own rows of `d`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..registrations.checks import check_dtype, check_shape, require
from ..registrations.definition import define
from ..registrations.grouped_gemm import grouped_gemm_out
from ..registrations.groups import check_rank
from ..registrations.product import matmul_precision
from ..runtime import Int, Launch, TensorSpec

AT_ONCE, SIDE = tl.constexpr(1024), tl.constexpr(64)


@triton.jit
def _round_ends(layout: tl.tensor, stride: tl.tensor, ends: tl.tensor, alignment: tl.tensor) -> None:
    group = tl.program_id(0)
    tl.store(ends + group, (tl.load(layout + group * stride) + alignment - 1) // alignment * alignment)


@triton.jit
def _find_ends(layout: tl.tensor, stride: tl.tensor, ends: tl.tensor, alignment: tl.tensor, rows: tl.tensor) -> None:
    """A group ends at the first aligned row of a later one, or else with the last block that any group has."""
    group, blocks = tl.program_id(0), (rows + alignment - 1) // alignment
    first_later, used = blocks, blocks * 0
    for start in range(0, blocks, AT_ONCE):
        block = start + tl.arange(0, AT_ONCE)
        ids = tl.load(layout + block * alignment * stride, mask=block < blocks, other=-1)
        ids = tl.where(ids < tl.num_programs(0), ids, -1)
        first_later = tl.minimum(first_later, tl.min(tl.where(ids > group, block, blocks)))
        used = tl.maximum(used, tl.max(tl.where(ids >= 0, block + 1, 0)))
    tl.store(ends + group, tl.minimum(first_later, used) * alignment)


@triton.jit
def _mark_strays(
    layout: tl.tensor, stride: tl.tensor, ends: tl.tensor, d: tl.tensor, d_strides: tl.tuple, sizes: tl.tuple
) -> None:
    """NaN for each row that got another group than it names. The host cannot raise without waiting for the ids."""
    groups, rows, cols = sizes
    row = tl.program_id(0) * SIDE + tl.arange(0, SIDE)
    ids = tl.load(layout + row * stride, mask=row < rows, other=-1)
    start = tl.load(ends + ids - 1, mask=(ids > 0) & (ids < groups), other=0)
    end = tl.load(ends + ids, mask=(ids >= 0) & (ids < groups), other=0)
    stray = (ids >= 0) & ((row < start) | (row >= end))
    if tl.max(stray.to(tl.int32)) > 0:
        for first in range(0, cols, SIDE):
            col = first + tl.arange(0, SIDE)
            cells = d + row[:, None] * d_strides[0] + col[None, :] * d_strides[1]
            tl.store(
                cells, tl.full((SIDE, SIDE), float("nan"), tl.float32), mask=stray[:, None] & (col < cols)[None, :]
            )


def _check(
    d: Tensor,
    a: Tensor,
    b: Tensor,
    grouped_layout: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    alignment: int,
    holds_ends: bool,
) -> None:
    check_rank("b", b, "G, K, N")
    require(b.shape[0] > 0, lambda: "b has no groups; expected at least one")
    grouped_gemm_out.output(d, a, b, torch.empty(b.shape[0], dtype=torch.int32, device="meta"), a_scale, b_scale)
    check_dtype("grouped_layout", grouped_layout.dtype, (torch.int32,))
    check_shape("grouped_layout", grouped_layout, (b if holds_ends else a).shape[:1])


def _reference(d: Tensor, a: Tensor, b: Tensor, layout: Tensor, *rest: Any) -> None:
    *scales, alignment, holds_ends = rest
    if holds_ends:
        grouped_gemm_out(d, a, b, (layout + alignment - 1) // alignment * alignment, *scales)
        return
    ids = [group if group < len(b) else -1 for group in layout[::alignment].tolist()]
    used = max([block + 1 for block, group in enumerate(ids) if group >= 0], default=0)
    blocks = [next((block for block, other in enumerate(ids) if other > group), used) for group in range(len(b))]
    ends = torch.tensor(blocks) * alignment
    grouped_gemm_out(d, a, b, ends, *scales)
    given = torch.searchsorted(ends, torch.arange(len(a)), right=True)
    d[(layout >= 0) & ((layout != given) | (layout >= len(b)))] = torch.nan


@define(
    "dgjit_deep_gemm::contiguous_out", output=_check, reference=_reference, mutates=["d"], depends_on=matmul_precision
)
def contiguous_out(d: TensorSpec, a: TensorSpec, b: TensorSpec, layout: TensorSpec, *rest: Any) -> list[Launch]:
    *scales, alignment, holds_ends = rest
    if 0 in d.shape:
        return []
    groups, (rows, cols) = b.shape[0], d.shape
    ends = layout.new_empty((groups,), torch.int32)
    products = grouped_gemm_out.planner(d, a, b, ends, *scales, None, None, activation=None)
    both = layout, Int(layout.strides[0], 1, 64), ends
    if holds_ends:
        return [Launch(_round_ends, groups, (*both, Int(alignment)), num_warps=1), *products]
    strides, sizes = tuple(Int(stride, 1, 64) for stride in d.strides), (Int(groups), Int(rows), Int(cols))
    return [
        Launch(_find_ends, groups, (*both, Int(alignment), Int(rows))),
        *products,
        Launch(_mark_strays, -(-rows // SIDE.value), (*both, d, strides, sizes)),
    ]
