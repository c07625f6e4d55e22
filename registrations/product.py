"""What the ops of the form `activation(a @ b + bias) + residual` share: result, reference and plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ..planning import plan_product
from ..planning.problem import Factor, Problem, branches_of
from ..planning.tiles import ALONE, Overlap
from ..runtime import JitOp, Launch, TensorSpec
from ..runtime._torch import fp32_matmul_precision
from .activations import GATED, activate, check_activation, pointwise_of
from .checks import FLOATS, check_broadcasts, check_dtype, check_shape, matmul_shape, require


@dataclass(slots=True)
class Result:
    """The shapes of a product's result and of its pre-activation, and the dtypes that the result may have."""

    shape: tuple[int, ...]
    saved_shape: tuple[int, ...]
    dtype: torch.dtype
    dtypes: Sequence[torch.dtype]

    def allocate(self, like: Tensor) -> Tensor:
        return like.new_empty(size=self.shape, dtype=self.dtype)  # `size` is parsed faster as a keyword.

    def allocate_with_saved(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return self.allocate(like), like.new_empty(self.saved_shape, dtype=self.dtype)


def describe_result(
    rows: tuple[int, ...],
    cols: int | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    default: torch.dtype,
    out_dtype: torch.dtype | None = None,
) -> Result:
    """Check the epilogue of a product of shape `[*rows, cols]`. `cols` is None where b is a vector."""
    dtypes = (*FLOATS, default) if default == torch.float64 else FLOATS
    check_activation(activation)
    width = 1 if cols is None else cols
    shape = saved_shape = rows if cols is None else (*rows, cols)
    if activation in GATED:
        require(width % 2 == 0, lambda: f"activation {activation!r} got N = {width}; expected an even N: gate, then up")
        shape = (*rows, width // 2)
    if bias is not None:
        check_dtype("bias", bias.dtype, dtypes)
        check_shape("bias", bias, (width,))
    if residual is not None:
        check_dtype("residual", residual.dtype, dtypes)
        check_broadcasts("residual", residual.shape, shape)
        default = torch.promote_types(default, residual.dtype)
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, dtypes)
    return Result(shape, saved_shape, out_dtype or default, dtypes)


def describe_matmul(a: Tensor, b: Tensor, *epilogue: Any) -> Result:
    rows, cols = matmul_shape(a, b)
    return describe_result(rows, cols if b.dim() > 1 else None, *epilogue)


def widen(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def apply_epilogue(
    total: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor]:
    """The result and the pre-activation in plain PyTorch, from the product in fp32 or fp64."""
    saved = total if bias is None else total + bias
    result = saved if activation is None else activate(saved.double(), activation).to(saved.dtype)
    return result if residual is None else result + residual, saved


def write_reference(
    out: Tensor | tuple[Tensor, Tensor],
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
) -> None:
    """Fill the result, or the result and the pre-activation."""
    if bias is not None and b.dim() == 1:
        bias = bias[0]
    values = apply_epilogue(widen(a) @ widen(b), bias, residual, activation)
    for target, value in zip(out if isinstance(out, tuple) else (out,), values, strict=False):
        target.copy_(value)


def matmul_precision(_: Tensor, operand: Tensor, *__: Any) -> str | None:
    """The global setting that a plan depends on. Each op that can be fp32 has an operand as its second argument."""
    return fp32_matmul_precision() if operand.dtype is torch.float32 else None


def factor(values: TensorSpec, scale: TensorSpec | None = None) -> Factor:
    """An operand whose scale has as many dimensions as it has."""
    while scale is not None and len(scale.shape) < len(values.shape):
        scale = scale.unsqueeze(0)
    return Factor(values, scale)


def plan_matmul(
    out: TensorSpec | tuple[TensorSpec, TensorSpec],
    a: Factor,
    weights: Sequence[Factor],
    bias: TensorSpec | None = None,
    residual: TensorSpec | None = None,
    activation: str | None = None,
    overlap: Overlap = ALONE,
) -> list[Launch]:
    """Plan the result, or the result and the pre-activation. `weights` are [..., N, K]: one, or gate and up.

    Vectors follow `torch.matmul`: they become matrices of one row, and the result gains that dimension.
    """
    out, saved = out if isinstance(out, tuple) else (out, None)
    results = [out, saved, residual and residual.expand(out.shape)]
    if len(weights[0].values.shape) == 1:
        weights, results = [weights[0].as_row()], [x and x.unsqueeze(-1) for x in results]
    if len(a.values.shape) == 1:
        a, results = a.as_row(), [x and x.unsqueeze(-2) for x in results]
    matrix, saved, residual = results
    assert matrix is not None
    branches = branches_of(weights, bias and bias.unsqueeze(0), saved, activation in GATED)
    return plan_product(Problem(matrix, a, branches, residual, pointwise_of(activation)), overlap)


def count_flops(*ops: JitOp) -> None:
    """Register 2 * M * N * K for ops whose first input ends in K. A gated op computes twice its columns."""
    for op in ops:

        def formula(*args: Any, out_shape: Any = None, op: JitOp = op, **kwargs: Any) -> int:
            given = dict(zip(op.signature.names, op.signature.join(args, kwargs), strict=True))
            shape = given.pop("out", None) if out_shape is None else out_shape
            shape = shape if isinstance(shape, torch.Size) else shape[0]
            gates = 2 if given["activation"] in GATED else 1
            return 2 * gates * math.prod(shape) * next(iter(given.values()))[-1]

        register_flop_formula(op.packet)(formula)
