"""Fuses SwiGLU's backward into the product before it, which gives the gradient of its result."""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from ...registrations.checks import HALF
from ...registrations.gate_gradients import gate_gradients
from . import _inductor, graphs
from .calls import Product
from .formulas import RULES, Formula, swiglu_gradients
from .graphs import Builder, aten, value
from .matching import MOST_TERMS
from .reporting import note

_MOST_STEPS = 32  # That are followed in either direction. A residual stream has steps in every layer.

Expansion = tuple[Formula, frozenset[Node]]  # A node as a function of others.


def _is_step(node: Node, dtype: torch.dtype) -> bool:
    """Whether `node` is elementwise in tensors of its own shape, and no coarser than `dtype`."""
    if node.target is graphs.CONVERT:
        return {node.args[1], value(node.args[0]).dtype} <= {torch.float32, dtype}
    if node.target not in RULES or any(isinstance(x, complex) for x in node.args):
        return graphs.keeps_rows(node)
    shape = value(node).shape
    return all(graphs.is_tensor(x) and graphs.same_sizes(value(x).shape, shape) for x in node.all_input_nodes)


def _steps_after(node: Node, dtype: torch.dtype) -> set[Node]:
    found, waiting = set[Node](), [node]
    while waiting and len(found) <= _MOST_STEPS:
        fresh = {user for user in waiting.pop().users if user not in found and _is_step(user, dtype)}
        found |= fresh
        waiting += fresh
    return found


def _expansions(steps: set[Node], dtype: torch.dtype) -> Iterator[tuple[Node, Expansion]]:
    @functools.cache
    def expand(node: Any, depth: int = 0) -> Expansion:
        if not isinstance(node, Node):
            return Formula.of(node), frozenset()
        if depth < _MOST_STEPS and _is_step(node, dtype):
            args: Any = node.args
            if node.target not in RULES:
                return expand(args[0], depth + 1)
            formulas, leaves = zip(*[expand(x, depth + 1) for x in args], strict=True)
            rest = [each if isinstance(x, Node) else x for x, each in zip(args, formulas, strict=True)][1:]
            formula = RULES[node.target](formulas[0], *rest, **node.kwargs)
            if formula and len(formula.terms) <= MOST_TERMS:
                return formula, frozenset().union(*leaves)
        return Formula.variable(node), frozenset({node})

    return ((node, expand(node)) for node in sorted(steps))


def _match(grad: Node) -> tuple[tuple[Node, ...], list[Node]] | None:
    """Gate and up, and the first nodes that are their gradients, if `grad` has no other use."""
    dtype, first, pairs = value(grad).dtype, dict[Any, Node](), set[frozenset[Node]]()
    if len(steps := _steps_after(grad, dtype)) > _MOST_STEPS:
        return None
    for node, (formula, leaves) in _expansions(steps, dtype):
        found = value(node)
        if found.dtype == dtype and graphs.same_sizes(found.shape, value(grad).shape) and graphs.is_contiguous(found):
            first.setdefault(formula.key, node)
            pairs.update([leaves - {grad}] if len(leaves) == 3 and grad in leaves else [])
    for pair in (order for each in pairs for order in itertools.permutations(each)):
        ends = [first[x.key] for x in swiglu_gradients(*map(Formula.variable, (grad, *pair))) if x.key in first]
        if len(ends) == 2 and all(value(x).dtype == dtype for x in pair) and graphs.are_independent(ends):
            inner = {grad} | steps.difference(ends, *[_steps_after(end, dtype) for end in ends])
            if all(user in inner or user in ends for node in inner for user in node.users):
                return pair, ends
    return None


def _fuse(product: Product, pair: tuple[Node, ...], ends: list[Node]) -> None:
    add, (a, b, *_) = Builder(max(ends), product.node), product.given.values()
    shape = add.size(a, 0), add.size(b, 1)
    call = add(gate_gradients.op, a, b, *[add.reshape(x, shape) for x in pair])
    for end, result in [(end, add(operator.getitem, call, i)) for i, end in enumerate(ends)]:
        graphs.replace(end, result)


def fuse_gate_gradients(graph: Graph) -> None:
    for product in list(filter(None, map(Product.at, graph.nodes))):
        grad = value(product.result)
        plain = product.name == "gemm" and product.lacks("bias", "residual", "activation", "out_dtype")
        if not (plain and grad.dtype in HALF and value(product.given["b"]).dim() == value(product.operand).dim() == 2):
            continue
        if found := _match(product.result):
            pair, ends = found
            # Inductor would write halves that are joined again straight into their places.
            joined = any(reader.target is aten.cat.default for end in ends for reader in graphs.readers(end))
            if not joined and graphs.can_move(min(product.node, *pair), max(ends)):
                note("fused", f"the gradient of swiglu after {product}", "gemm", max(ends))
                _fuse(product, pair, ends)
                _inductor.stable_topological_sort(graph)
