"""`_gate_gradients`: a product that is the gradient of `silu(gate) * up`, taken on to `gate` and `up` in its launch.

Only the compile backend makes this call, in a backward graph.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ..planning import plan_product
from ..planning.problem import Branch, Factor, Problem
from ..runtime import Launch, TensorSpec
from .checks import HALF, check_operand, check_shape, require
from .definition import define


def _output(a: Tensor, b: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    check_operand("a", a, HALF)
    require(a.dim() == b.dim() == 2, lambda: f"a and b have {a.dim()} and {b.dim()} dimensions; expected matrices")
    shape = a.shape[0], b.shape[1]
    for name, tensor, wanted in (("b", b, (a.shape[1], shape[1])), ("gate", gate, shape), ("up", up, shape)):
        check_operand(name, tensor, (a.dtype,))
        check_shape(name, tensor, wanted)
    return a.new_empty(shape), a.new_empty(shape)


def _reference(out: tuple[Tensor, Tensor], a: Tensor, b: Tensor, gate: Tensor, up: Tensor) -> None:
    grad = a.float() @ b.float()
    out[0].copy_(torch.ops.aten.silu_backward(grad * up, gate.float()))
    out[1].copy_(grad * functional.silu(gate.float()))


@define("dgjit::_gate_gradients", output=_output, reference=_reference)
def gate_gradients(
    out: tuple[TensorSpec, TensorSpec], a: TensorSpec, b: TensorSpec, gate: TensorSpec, up: TensorSpec
) -> list[Launch]:
    return plan_product(Problem(out[0], Factor(a), (Branch(Factor(b.mT), None, out[1]),), gate, up=up))
