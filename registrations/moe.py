"""`moe`. Without a gradient it is one plan; with one, the same steps are ops that record theirs."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ..kernels.arguments import Gate
from ..planning.experts import plan_experts
from ..planning.problem import BLOCK, PLAIN_GATE, Branch, Factor, branches_of
from ..runtime import Launch, TensorSpec
from . import batching
from .activations import GATED, POINTWISE, check_activation, halves, pointwise_of
from .checks import FLOATS, HALF, check_dtype, check_operand, check_shape, surely
from .definition import define
from .grouped_gemm import grouped_gemm
from .groups import INTEGERS, check_group_count, check_rank
from .product import factor, matmul_precision, widen
from .routing import combine_pairs, scatter_tokens, sort_pairs
from .scales import FP8, check_gated_blocks, check_no_scale, check_scale, refuse_gradients


def _check_gate(activation: str, interleaved: bool, gate: Gate, w_up: Tensor) -> None:
    check_activation(activation, (*POINTWISE, *GATED))
    if activation not in GATED and (interleaved or gate != PLAIN_GATE):
        raise ValueError(f"activation is {activation!r}; expected a gated one, since options of the gate are given")
    if gate.alpha != 1 and activation != "swiglu":
        raise ValueError(f"alpha is {gate.alpha}; expected 1 for any activation but 'swiglu'")
    if gate.limit is not None and not gate.limit > 0:
        raise ValueError(f"limit is {gate.limit}; expected a positive number or None")
    check_rank(
        "w_up", w_up, *(["E, I, H"] if activation not in GATED else ["E, 2I, H", "E, 2, I, H"][: 2 - interleaved])
    )


def _output(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str = "swiglu",
    interleaved: bool = False,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    limit: float | None = None,
    limit_after: bool = False,
) -> Tensor:
    _check_gate(activation, interleaved, Gate(alpha, up_offset, limit, limit_after), w_up)
    check_rank("x", x, "T, H")
    check_rank("expert_ids", expert_ids, "T, top_k")
    check_rank("w_down", w_down, "E, H, I")
    check_operand("x", x, HALF if w_up.dtype in FP8 else (*FLOATS, torch.float64))
    check_operand("w_up", w_up, (x.dtype, *FP8))
    check_operand("w_down", w_down, FP8 if w_up.dtype in FP8 else (x.dtype,))
    (tokens, hidden), (experts, _, inner), floats = x.shape, w_down.shape, (*FLOATS, x.dtype)
    check_group_count("w_down", experts)
    check_dtype("expert_ids", expert_ids.dtype, INTEGERS)
    check_shape("expert_ids", expert_ids, (tokens, expert_ids.shape[1]))
    check_dtype("expert_weights", expert_weights.dtype, floats)
    check_shape("expert_weights", expert_weights, expert_ids.shape)
    up_rows = (2, inner) if w_up.dim() == 4 else (2 * inner if activation in GATED else inner,)
    for name, weight, scale, bias, rows, depth in (
        ("up", w_up, up_scale, up_bias, up_rows, hidden),
        ("down", w_down, down_scale, down_bias, (hidden,), inner),
    ):
        check_shape(f"w_{name}", weight, (experts, *rows, depth))
        (check_scale if weight.dtype in FP8 else check_no_scale)(f"{name}_scale", scale, weight)
        if bias is not None:
            check_dtype(f"{name}_bias", bias.dtype, floats)
            check_shape(f"{name}_bias", bias, (experts, *rows))
    if up_scale is not None and w_up.dim() == 3 and not interleaved:
        check_gated_blocks("up_scale", up_scale, w_up, -2, activation)
    if up_scale is not None and w_up.dim() == 4 and up_scale.dim() == 3:
        raise ValueError(f"up_scale has shape {list(up_scale.shape)}; expected four dimensions, like w_up")
    return x.new_empty(x.shape)


def _gated(pre: Tensor, activation: str, interleaved: bool, gate: Gate) -> Tensor:
    """The gates that `grouped_gemm` does not fuse."""
    value, up = (pre[:, ::2], pre[:, 1::2]) if interleaved else halves(pre)
    value, up = widen(value), widen(up)
    if gate.limit is not None:
        value, up = value if gate.limit_after else value.clamp(max=gate.limit), up.clamp(-gate.limit, gate.limit)
    value = POINTWISE[GATED[activation]].apply(value) if gate.alpha == 1 else value * (gate.alpha * value).sigmoid()
    if gate.limit is not None and gate.limit_after:
        value = value.clamp(max=gate.limit)
    return (value * (up + gate.up_offset)).to(pre.dtype)


def _stacked(weight: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A weight [E, 2, I, H] and its scale as those of [E, 2I, H]."""
    if scale is not None and scale.dim():
        inner = weight.shape[2]
        scale = scale.float().expand(weight.shape[0], 2, *scale.shape[-2:])
        if not surely(scale.shape[2] == inner):  # Whole blocks stay blocks; otherwise each row gets its scale.
            count = inner // BLOCK if surely(inner % BLOCK == 0) else inner
            each = 1 if surely(scale.shape[2] == count) else count if surely(scale.shape[2] == 1) else BLOCK
            scale = scale.repeat_interleave(each, 2)[:, :, :count]
        scale = scale.flatten(1, 2)
    return weight.flatten(1, 2), scale


def _step_by_step(x: Tensor, ids: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor, *rest: Any) -> Tensor:
    up_scale, down_scale, up_bias, down_bias, activation, interleaved, *options = rest
    if w_up.dim() == 4:
        (w_up, up_scale), up_bias = _stacked(w_up, up_scale), None if up_bias is None else up_bias.flatten(1)
    up_scale, down_scale = [s.mT if s is not None and s.dim() else s for s in (up_scale, down_scale)]
    fused = Gate(*options) == PLAIN_GATE and not interleaved
    positions, ends = sort_pairs(ids, w_down.shape[0])
    spread = scatter_tokens(x, None, positions)
    middle = grouped_gemm(spread, w_up.mT, ends, None, up_scale, up_bias, activation=activation if fused else None)
    middle = middle if fused else _gated(middle, activation, interleaved, Gate(*options))
    return combine_pairs(grouped_gemm(middle, w_down.mT, ends, None, down_scale, down_bias), weights, positions)


def _reference(out: Tensor, *args: Any, **keywords: Any) -> None:
    out.copy_(_step_by_step(*args, *keywords.values()))


def _up_branches(weight: Factor, bias: TensorSpec | None, activation: str, interleaved: bool) -> tuple[Branch, ...]:
    if interleaved:
        return tuple(Branch(weight.every_other(i), bias and bias.every_other(-1, i).unsqueeze(1)) for i in (0, 1))
    if len(weight.values.shape) == 3:
        return branches_of([weight], bias and bias.unsqueeze(1), None, activation in GATED)
    values, scale = weight[:2]
    scale = scale and scale.expand((scale.shape[0], 2, *scale.shape[2:]))
    return tuple(
        Branch(Factor(values.select(1, i), scale and scale.select(1, i)), bias and bias.narrow(1, i, 1)) for i in (0, 1)
    )


@define("dgjit::moe", output=_output, reference=_reference, depends_on=lambda x, *_: matmul_precision(x, x))
def moe(out: TensorSpec, *tensors: Any, activation: str, interleaved: bool, **gate: Any) -> list[Launch]:
    x, ids, weights, w_up, w_down, up_scale, down_scale, up_bias, down_bias = tensors
    up = _up_branches(factor(w_up, up_scale), up_bias, activation, interleaved)
    down = Branch(factor(w_down, down_scale), down_bias and down_bias.unsqueeze(1))
    return plan_experts(out, x, ids, weights, up, down, pointwise_of(activation), Gate(**gate))


def _recorded(*args: Any) -> Tensor:
    moe.allocate(args)  # For its checks.
    if args[3].dtype in FP8:
        refuse_gradients(w_up=args[3], w_down=args[4], up_scale=args[5], down_scale=args[6])
    return _step_by_step(*args)


def _flops(
    _: torch.Size, ids: torch.Size, __: torch.Size, w_up: torch.Size, w_down: torch.Size, *___: Any, **____: Any
) -> int:
    return 2 * math.prod(ids) * (math.prod(w_up[1:]) + math.prod(w_down[1:]))


moe.register_gradient(None, instead=_recorded)
moe.register_autocast("x", "w_up", "w_down", "up_bias", "down_bias")
batching.register_one_by_one(moe)
register_flop_formula(moe.packet)(_flops)
