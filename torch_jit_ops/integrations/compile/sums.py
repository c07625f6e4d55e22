"""Fuses the addition of a bias or of a residual into the product before it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ...registrations.checks import FLOATS
from . import _inductor, graphs
from .calls import Product
from .graphs import Builder, aten, value
from .reporting import note


class Sum(NamedTuple):
    """`node` is `product + term`. `steps` are the product's result and its reshapes on the way there."""

    node: Node
    product: Product
    steps: list[Node]
    term: Node

    def objection(self) -> str | None:
        total, result, term = value(self.node), value(self.product.result), value(self.term)
        if any(len(step.users) > 1 for step in self.steps) or self.term in self.steps:
            return "the product has another user"
        if not graphs.same_sizes(total.shape, value(self.steps[-1]).shape) or not graphs.is_contiguous(total):
            return "the sum is not laid out like the product"
        widens = self.product.name != "fp8_linear" and "out_dtype" in self.product.given
        if term.dtype not in (*FLOATS, result.dtype) or term.device != result.device:
            return "the op takes no such term"
        if total.dtype != result.dtype and not (widens and total.dtype == torch.float32):
            return "the sum has another dtype"
        if not graphs.can_move(self.product.node, self.node):
            return "a tensor is written between the two"
        return None

    def fuse(self, add: Builder, **changes: Any) -> None:
        product, dtype = self.product, value(self.node).dtype
        if "out_dtype" in product.given:  # Left out where it can be, as eager code would.
            operand = torch.bfloat16 if value(product.operand).element_size() == 1 else value(product.operand).dtype
            residual = value(changes.get("residual"))
            usual = operand if residual is None else torch.promote_types(operand, residual.dtype)
            changes["out_dtype"] = None if dtype == usual else dtype
        result, _ = product.remake(add, **changes)
        sizes: list[Any] = [step.args[1] for step in self.steps if step.target in graphs.RESHAPES]
        graphs.replace(self.node, add.reshape(result, sizes[-1] if sizes else None))


def _steps_to(node: Node) -> list[Node]:
    source: Any = node.args[0] if node.args else None
    return [*_steps_to(source), node] if graphs.keeps_rows(node) else [node]


def _sums(graph: Graph) -> Iterator[list[Sum]]:
    """For each addition, its terms that are products without a residual, the later one first."""
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if node.users and node.kwargs.get("alpha", 1) == 1 and all(map(graphs.is_tensor, node.args)):
            sides = [(_steps_to(x), term) for x, term in (node.args, node.args[::-1])]
            found = [Sum(node, product, steps, term) for steps, term in sides if (product := Product.at(steps[0]))]
            found = [each for each in found if each.product.lacks("residual") and value(each.steps[0]).dim() > 0]
            yield sorted(found, key=lambda each: each.product.node, reverse=True)


def fuse_biases(graph: Graph) -> None:
    """For `x @ w + bias`, which is also what `linear` becomes when `x` is not contiguous."""
    for each in (each for sums in _sums(graph) for each in sums[:1]):
        product, total = each.product, value(each.node)
        has_columns = product.name != "grouped_gemm" and value(list(product.given.values())[1]).dim() > 1
        is_bias = has_columns and graphs.same_sizes(value(each.term).shape, total.shape[-1:])
        same_marks = each.node.meta.get("recompute") == product.node.meta.get("recompute")
        if is_bias and same_marks and product.lacks("bias", "activation") and not each.objection():
            note("fused", f"bias after {product}", product.name, each.node)
            each.fuse(Builder(each.node, product.node), bias=each.term)
    _inductor.stable_topological_sort(graph)


def _residual_objection(each: Sum) -> str | None:
    result, term, steps = value(each.product.result), value(each.term), _steps_to(each.term)
    private = all(len(step.users) == 1 for step in steps)
    if reason := each.objection():
        return reason
    if private and graphs.is_fusible(steps[0]):
        return "the other term would need a kernel of its own"
    if graphs.same_sizes(result.shape, value(each.node).shape):
        return None
    same_rows = graphs.same_sizes(result.shape[:-1], value(each.product.operand).shape[:-1])
    whole = graphs.same_sizes(term.shape, value(each.node).shape) and graphs.is_contiguous(term)
    return None if same_rows and whole else "the other term would need a copy"


def fuse_residuals(graph: Graph) -> None:
    for sums in _sums(graph):
        reasons = [_residual_objection(each) for each in sums]
        if None not in reasons:
            for each, reason in zip(sums[:1], reasons, strict=False):
                note("left", f"residual after {each.product}", str(reason), each.node)
            continue
        each = sums[reasons.index(None)]
        add, product, term = Builder(each.node, each.product.node), each.product, each.term
        note("fused", f"residual after {product}", product.name, each.node)
        if not graphs.same_sizes(shape := value(product.result).shape, value(each.node).shape):
            term = add.reshape(
                term, [*[add.size(product.operand, i) for i in range(len(shape) - 1)], add.size(term, -1)]
            )
        each.fuse(add, residual=term)
    _inductor.stable_topological_sort(graph)
