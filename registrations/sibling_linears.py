"""`_sibling_linears`: two or three layers on one input, such as an attention's projections. Only the compile backend
makes this call, once the graph's gradients are worked out.

The products run beside each other, and FP8 layers quantise their input once.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..planning.choice import QUANTIZING_ROWS
from ..planning.problem import fold_rows
from ..planning.quantize import quantized
from ..planning.tiles import Overlap
from ..runtime import Launch, TensorSpec
from .checks import FLOATS, HALF, check_operand
from .definition import define
from .linear import check_weight, fp8_operands
from .product import describe_result, factor, matmul_precision, plan_matmul, write_reference
from .scales import FP8

MOST_SIBLINGS = 3


def _layers(tensors: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """The weight, the scale and the bias of each layer that is there."""
    return [tensors[i : i + 3] for i in range(0, len(tensors), 3) if tensors[i] is not None]


def _output(
    x: Tensor,
    w0: Tensor,
    scale0: Tensor | None,
    bias0: Tensor | None,
    w1: Tensor,
    scale1: Tensor | None,
    bias1: Tensor | None,
    w2: Tensor | None = None,
    scale2: Tensor | None = None,
    bias2: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Without a third layer, its result is empty."""
    fp8, results = w0.dtype in FP8, []
    check_operand("x", x, HALF if fp8 else (*FLOATS, torch.float64))
    for i, (weight, scale, bias) in enumerate(_layers((w0, scale0, bias0, w1, scale1, bias1, w2, scale2, bias2))):
        check_operand(f"w{i}", weight, FP8 if fp8 else (x.dtype,))
        check_weight(f"w{i}", weight, f"scale{i}", scale, x)
        results.append(describe_result(tuple(x.shape[:-1]), weight.shape[0], bias, None, None, x.dtype).allocate(x))
    return results[0], results[1], x.new_empty(0) if w2 is None else results[2]


def _reference(out: tuple[Tensor, ...], x: Tensor, *tensors: Any) -> None:
    for result, (weight, scale, bias) in zip(out, _layers(tensors), strict=False):
        a, weight = (x, weight) if scale is None else fp8_operands(x, weight, scale)
        write_reference(result, a, weight.t(), bias, None, None)


@define("dgjit::_sibling_linears", output=_output, reference=_reference, depends_on=matmul_precision)
def sibling_linears(out: tuple[TensorSpec, ...], x: TensorSpec, *tensors: Any) -> list[Launch]:
    layers, launches = _layers(tensors), list[Launch]()
    x, *results = fold_rows([x, *out[: len(layers)]])
    many = x.numel() and math.prod(x.shape[:-1]) > QUANTIZING_ROWS
    a = quantized(x, 1, launches) if tensors[0].dtype in FP8 and many else factor(x)
    # The widest goes first. One without a result has no launch for the next to follow.
    work = sorted([each for each in zip(results, layers, strict=True) if each[0].numel()], key=lambda x: -x[0].numel())
    widths = tuple(result.shape[-1] for result, _ in work)
    for i, (result, (weight, scale, bias)) in enumerate(work):
        launches += plan_matmul(result, a, [factor(weight, scale)], bias, overlap=Overlap.among(widths, i))
    return launches
