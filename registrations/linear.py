"""What the ops with a weight `[N, K]` share."""

from typing import Any

import torch
from torch import Tensor

from ..planning.problem import BLOCK
from . import derivatives
from .checks import check_shape, surely
from .scales import FP8, check_no_scale, check_scale, dequantize, through_fp8


def check_weight(name: str, weight: Tensor, scale_name: str, scale: Tensor | None, x: Tensor) -> None:
    if weight.dim() != 2:
        raise ValueError(f"{name} has shape {list(weight.shape)}; expected [N, {x.shape[-1]}]")
    check_shape(name, weight, (weight.shape[0], x.shape[-1]))
    if weight.dtype in FP8:
        check_scale(scale_name, scale, weight)
    else:
        check_no_scale(scale_name, scale, weight)


def fp8_operands(x: Tensor, weight: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The values that an FP8 layer multiplies, in fp32."""
    real = through_fp8(weight, (BLOCK, BLOCK)) if scale is None else dequantize(weight, scale)
    return through_fp8(x, (1, BLOCK)), real


def real_weight(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) if scale is None else dequantize(weight, scale, dtype)


def input_gradient(grad: Tensor, weight: Tensor, scale: Tensor | None, so_far: Tensor | None = None) -> Any:
    """`grad @ weight + so_far`: in FP8 for an FP8 weight whose scales allow it."""
    if scale is None or (
        scale.dim() == 2 and surely(scale.shape[0] == weight.shape[0]) and not surely(scale.shape[0] == 1)
    ):
        return derivatives.gemm(grad, real_weight(weight, scale, grad.dtype), so_far)
    return torch.ops.dgjit.fp8_linear.default(grad, weight.t(), scale.t(), None, so_far)
