"""`masked_gemm_out`: groups of a fixed capacity, of which only the first rows count."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ..planning import plan_product
from ..planning.groups import Groups
from ..planning.problem import BLOCK, Problem, branches_of
from ..planning.quantize import require_fp8
from ..runtime import Launch
from . import batching
from .activations import GATED, pointwise_of
from .checks import check_dtype, check_out, check_shape
from .definition import define
from .groups import check_bounds, check_operands, check_rank, real_operands
from .product import apply_epilogue, describe_result, factor, matmul_precision, widen
from .scales import FP8, blocks_in, check_gated_blocks, check_no_scale, quantize_reference


def _check(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    counts: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    bias: Tensor | None = None,
    out_scale: Tensor | None = None,
    *,
    activation: str | None = None,
    expected_rows: int | None = None,
) -> None:
    check_rank("a", a, "G, capacity, K")
    check_rank("b", b, "G, K, N")
    check_bounds("counts", counts)
    (groups, capacity, k), n = a.shape, b.shape[-1]
    check_shape("b", b, (groups, k, n))
    check_shape("counts", counts, (groups,))
    result = describe_result((groups, capacity), n, None, None, activation, check_operands(a, b, a_scale, b_scale))
    check_out(out, result.shape, (*result.dtypes, *FP8[: 2 * (a.dtype.itemsize <= 2)]))
    if bias is not None:
        check_dtype("bias", bias.dtype, result.dtypes)
        check_shape("bias", bias, (groups, n))
    if b_scale is not None:
        check_gated_blocks("b_scale", b_scale, b, -1, activation)
    if out.dtype not in FP8:
        check_no_scale("out_scale", out_scale, out)
    elif out_scale is None:
        raise ValueError(f"out_scale is None; expected a place for the scales of a {out.dtype} out")
    else:
        check_out(out_scale, (groups, capacity, blocks_in(result.shape[-1])), (torch.float32,), "out_scale")


def _reference(out: Tensor, *tensors: Any, activation: str | None, **_: Any) -> None:
    a, b, counts, a_scale, b_scale, bias, out_scale = tensors
    a, b = real_operands(a, b, a_scale, b_scale)
    results, _saved = apply_epilogue(widen(a) @ widen(b), None if bias is None else bias.unsqueeze(1), None, activation)
    written = [(out, results)]
    if out_scale is not None:
        written = list(zip((out, out_scale), quantize_reference(results, (1, BLOCK), out.dtype), strict=True))
    for group, count in enumerate(counts.tolist()):
        for target, values in written:
            target[group, : max(count, 0)] = values[group, : max(count, 0)]


@define(
    "dgjit::masked_gemm_out",
    output=_check,
    reference=_reference,
    mutates=["out", "out_scale"],
    depends_on=matmul_precision,
)
def masked_gemm_out(out: Any, *tensors: Any, activation: str | None, expected_rows: int | None) -> list[Launch]:
    a, b, counts, a_scale, b_scale, bias, out_scale = tensors
    if out_scale:
        require_fp8(out)
    capacity = a.shape[1]
    expected = capacity if expected_rows is None else min(max(expected_rows, 1), capacity)
    groups = Groups(counts, capacity, expected, capacity, cumulative=False)
    branches = branches_of([factor(b, b_scale).mT], bias and bias.unsqueeze(1), None, activation in GATED)
    problem = Problem(out, factor(a, a_scale), branches, None, pointwise_of(activation), groups=groups)
    products = plan_product(problem._replace(out_scale=out_scale, rounds_to=torch.float32))
    return products and [groups.arrange(), *products]


masked_gemm_out.register_autocast("a", "b", "bias")
batching.register_one_by_one(masked_gemm_out)
register_flop_formula(masked_gemm_out.packet)(lambda _, a, b, *__, **___: 2 * math.prod(a) * b[-1])
