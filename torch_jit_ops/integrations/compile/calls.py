"""A call of one of the ops with an epilogue, as a fusion sees it."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ...runtime.op import OPS
from . import graphs
from .graphs import Builder

# Each op, and its form that also returns the pre-activation.
SAVING = {
    "gemm": "_gemm_saving",
    "scaled_gemm": "_scaled_gemm_saving",
    "grouped_gemm": "_grouped_gemm_saving",
    "fp8_linear": "_fp8_linear_saving",
    "gated_linear": "_gated_linear_saving",
}
_FP8_TRAINING = torch.ops.dgjit._fp8_linear_saving.default
_NAMES = {OPS[f"dgjit::{name}"].op: name for name in SAVING if name != "gated_linear"}


def emit(add: Builder, name: str, given: dict[str, Any]) -> Node:
    op = OPS[f"dgjit::{name}"]
    return op.signature.call(add, [given.get(each) for each in op.signature.names], op.op)


@dataclass(frozen=True, eq=False)
class Product:
    """`node` makes the call. `result` is that node too, or takes the first of its results."""

    name: str
    node: Node
    result: Node

    @staticmethod
    def at(result: Any) -> "Product | None":
        if not isinstance(result, Node):
            return None
        if result.target in _NAMES:
            return Product(_NAMES[result.target], result, result)
        node: Any = result.args[0] if result.target is operator.getitem and result.args[1] == 0 else None
        if node is None or node.target is not _FP8_TRAINING or sum(user.args[1] == 0 for user in node.users) > 1:
            return None
        return Product("fp8_linear", node, result)

    @property
    def given(self) -> dict[str, Any]:
        return graphs.arguments(self.node)

    @property
    def operand(self) -> Node:
        """The left one."""
        return next(iter(self.given.values()))

    @property
    def other_results(self) -> list[Node]:
        """What training in FP8 keeps for the backward."""
        users = [] if self.node is self.result else self.node.users
        return [user for user in users if user is not self.result and user.users]

    def lacks(self, *names: str) -> bool:
        return all(self.given[name] is None for name in names)

    def __str__(self) -> str:
        return f"{self.name} {' x '.join(map(graphs.describe, list(self.given.values())[:2]))}"

    def remake(self, add: Builder, saving: bool = False, **changes: Any) -> tuple[Node, Node | None]:
        """The result of the changed call, and with `saving` its pre-activation."""
        others = self.other_results
        if not (saving or others):
            return emit(add, self.name, self.given | changes), None
        node = emit(add, SAVING[self.name], {"keeps_x": False} | self.given | changes)
        for other in others:
            other.replace_all_uses_with(add(operator.getitem, node, other.args[1]))
        for user in [user for user in self.node.users if self.node is not self.result and user is not self.result]:
            graphs.erase(user)
        return add(operator.getitem, node, 0), add(operator.getitem, node, 1) if saving else None
