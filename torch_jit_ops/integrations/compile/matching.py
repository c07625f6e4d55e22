"""Finds the activations of products, by following each result through the elementwise ops after it."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ...registrations.activations import GATED_FORMS
from . import graphs
from .calls import Product
from .formulas import RULES, Formula, activation_in
from .graphs import aten, value

MOST_TERMS = 4
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


class Part(NamedTuple):
    """A product's result, or one half of its columns."""

    product: Product
    half: int | None = None


class Traced(NamedTuple):
    """A node as an elementwise function of `parts`. `rows` are its leading sizes, if a reshape has changed them."""

    formula: Formula
    parts: frozenset[Part]
    rows: tuple[Any, ...] | None = None


def _half(node: Node, traced: dict[Node, Traced]) -> Traced | None:
    split: Any = node.args[0]
    if split.target not in _SPLITS or (source := traced.get(split.args[0])) is None or len(value(split)) != 2:
        return None
    whole, (first, second), part = value(split.args[0]), value(split), next(iter(source.parts))
    halves = graphs.arguments(split)["dim"] in (-1, whole.dim() - 1) and graphs.same_sizes(first.shape, second.shape)
    if not halves or part.half is not None or source.formula != Formula.variable(part):
        return None
    part = Part(part.product, 1 if node.args[1] else 0)
    return Traced(Formula.variable(part), frozenset({part}), source.rows)


def _trace(node: Node, traced: dict[Node, Traced]) -> Traced | None:
    if product := Product.at(node):
        bare = product.lacks("activation", "residual") and value(node).dim() > 0 and not graphs.is_backward(node)
        return Traced(Formula.variable(Part(product)), frozenset({Part(product)})) if bare else None
    if node.target is operator.getitem:
        return _half(node, traced)
    first: Any = node.args[0] if node.args else None
    if not isinstance(first, Node) or first not in traced:
        return None
    source = traced[first]
    if graphs.keeps_rows(node):
        sizes: Any = node.args[-1]
        return source._replace(rows=tuple(sizes[:-1])) if node.target in graphs.RESHAPES else source
    if node.target is graphs.CONVERT:  # Like Inductor's own fusions, ours skip the roundings on the way.
        return (
            source
            if all(node.args[1] in (torch.float32, value(x.product.result).dtype) for x in source.parts)
            else None
        )
    inputs = node.all_input_nodes
    if node.target not in RULES or any(isinstance(x, complex) for x in node.args):
        return None
    if not all(x in traced and graphs.same_sizes(value(x).shape, value(node).shape) for x in inputs):
        return None
    formula = RULES[node.target](*[traced[x].formula if isinstance(x, Node) else x for x in node.args], **node.kwargs)
    parts = frozenset(part for x in inputs for part in traced[x].parts)
    return (
        Traced(formula, parts, source.rows) if formula and len(formula.terms) <= MOST_TERMS and len(parts) < 3 else None
    )


def trace(graph: Graph) -> dict[Node, Traced]:
    traced: dict[Node, Traced] = {}
    for node in graph.nodes:
        if node.op == "call_function" and (found := _trace(node, traced)):
            traced[node] = found
    return traced


class Match(NamedTuple):
    """`end` is `activation` of `products`: of one, or of a gate and an up projection."""

    end: Node
    activation: str
    products: tuple[Product, ...]


def matches(traced: dict[Node, Traced]) -> Iterator[Match]:
    """The first node for each formula that could be an op's result."""
    seen = set()
    for node, (formula, parts, _) in traced.items():
        same_dtype = all(value(node).dtype == value(part.product.result).dtype for part in parts)
        if graphs.is_backward(node) or not same_dtype or not graphs.is_contiguous(value(node)) or formula.key in seen:
            continue
        seen.add(formula.key)
        for order in itertools.permutations(parts):
            halves, products = [x.half for x in order], tuple(dict.fromkeys(x.product for x in order))
            name = activation_in(formula, *order)
            if halves == [None] and name:
                yield Match(node, name, products)
            elif name in GATED_FORMS and (halves == [None, None] or (halves == [0, 1] and len(products) == 1)):
                yield Match(node, GATED_FORMS[name], products)


def other_users(node: Node, end: Node, traced: dict[Node, Traced]) -> set[Node]:
    """The nodes that would still need `node`, or a step on the way from it, with `end` gone."""
    found, steps, waiting = set(), {node}, [node]
    while waiting:
        for user in waiting.pop().users:
            if user is end or user in steps:
                continue
            if (user in traced and not Product.at(user)) or user.target in _SPLITS:
                steps.add(user)
                waiting.append(user)
            else:
                found.add(user)
    return found
