"""What the grouped ops share: checks of the groups and of operands that may be FP8."""

import itertools

import torch
from torch import Tensor

from ..planning.groups import MAX_GROUPS
from ..planning.problem import BLOCK
from .checks import FLOATS, HALF, check_dtype, check_operand
from .scales import FP8, check_no_scale, check_scale, dequantize, through_fp8

INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


def check_rank(name: str, tensor: Tensor, *expected: str) -> None:
    """`expected` are the shapes that it may have, such as "G, K, N"."""
    if tensor.dim() not in [len(shape.split(",")) for shape in expected]:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {' or '.join(f'[{x}]' for x in expected)}")


def check_group_count(name: str, count: int) -> None:
    if type(count) is int and count > MAX_GROUPS:  # A symbolic count is checked when the call is planned.
        raise ValueError(f"{name} has {count} groups; expected at most {MAX_GROUPS}")


def check_bounds(name: str, bounds: Tensor) -> None:
    check_dtype(name, bounds.dtype, INTEGERS)
    check_rank(name, bounds, "G")
    check_group_count(name, bounds.shape[0])


def check_operands(a: Tensor, b: Tensor, a_scale: Tensor | None, b_scale: Tensor | None) -> torch.dtype:
    """Both are of one dtype, or b is FP8 and a is FP8 or 16-bit. Returns the result's default dtype."""
    check_operand("a", a, (*HALF, *FP8) if b.dtype in FP8 else (*FLOATS, torch.float64, *FP8))
    check_operand("b", b, FP8 if a.dtype in FP8 else (a.dtype, *FP8))
    for name, scale, operand, k_dim in (("a_scale", a_scale, a, -1), ("b_scale", b_scale, b, -2)):
        if operand.dtype in FP8:
            check_scale(name, scale, operand, k_dim)
        else:
            check_no_scale(name, scale, operand)
    return torch.bfloat16 if a.dtype in FP8 else a.dtype


def real_operands(a: Tensor, b: Tensor, a_scale: Tensor | None, b_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The values that a product multiplies."""
    if b_scale is None:
        return a, b
    return through_fp8(a, (1, BLOCK)) if a_scale is None else dequantize(a, a_scale), dequantize(b, b_scale)


def group_slices(offsets: Tensor, extent: int) -> list[slice]:
    """For references, which may read the offsets."""
    ends = itertools.accumulate(offsets.tolist(), lambda before, end: min(max(before, end), extent), initial=0)
    return [slice(start, end) for start, end in itertools.pairwise(ends)]
