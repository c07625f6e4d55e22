"""Fuses activations, and gate and up projections, into the products before them."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ...registrations.activations import GATED
from ...registrations.scales import FP8
from . import _inductor, graphs
from .calls import SAVING, Product, emit
from .formulas import RULES, Formula, activation_in
from .graphs import Builder, aten, value
from .policy import Settings
from .reporting import note

MOST_TERMS = 4
_GATED_FORM = {pointwise: name for name, pointwise in GATED.items()}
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


class Match(NamedTuple):
    """`end` is `activation` of `products`: of one, or of a gate and an up projection."""

    end: Node
    activation: str
    products: tuple[Product, ...]


def _matches(traced: dict[Node, Traced]) -> Iterator[Match]:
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
            elif name in _GATED_FORM and (halves == [None, None] or (halves == [0, 1] and len(products) == 1)):
                yield Match(node, _GATED_FORM[name], products)


def _other_users(node: Node, end: Node, traced: dict[Node, Traced]) -> set[Node]:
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


def _origin(x: Node) -> tuple[Any, ...]:
    """Equal for two operands of one shape that are the same values, reshaped and cast separately."""
    source: Any = x.args[0] if x.args else None
    if x.target in (*graphs.RESHAPES, *graphs.COPIES):
        return _origin(source)
    return (*_origin(source), x.args[1]) if x.target is graphs.CONVERT else (x,)


def _pair_objection(gate: Product, up: Product) -> str | None:
    (x, w, *_), (y, v, *_) = (list(each.given.values()) for each in (gate, up))
    first, last = sorted([gate.node, up.node])
    if _origin(x) != _origin(y) or not graphs.same_sizes(value(x).shape, value(y).shape):
        return "the two read different inputs"
    if not (gate.lacks("bias") and up.lacks("bias")):
        return "gated_linear takes no bias"
    plain = gate.name == "gemm" and value(w).dim() == 2 and value(gate.result).dtype == value(x).dtype
    if gate.name != up.name or not (plain or (gate.name == "fp8_linear" and value(w).dtype in FP8)):
        return "gated_linear takes no such weights"
    if value(w).dtype != value(v).dtype or not graphs.same_sizes(value(w).shape, value(v).shape):
        return "the weights differ in shape or dtype"
    if gate.other_results or up.other_results:
        return "the backward needs each of them"
    later = {first}
    for node in [*graphs.between(first, last), last]:
        later.update([node] if later.intersection(node.all_input_nodes) else [])
    return None if last not in later and graphs.can_move(first, last) else "one has to wait for the other"


def _turned(add: Builder, b: Any) -> Node:
    is_turned = b.target is aten.permute.default and list(b.args[1]) == [1, 0]
    return b.args[0] if is_turned else add(aten.permute.default, b, [1, 0])


def _fuse_pair(gate: Product, up: Product, activation: str, saving: bool) -> tuple[Node, list[Node]]:
    add = Builder(max(gate.node, up.node))
    given: dict[str, Any] = {"x": gate.operand, "activation": activation}
    for name, product in ("gate", gate), ("up", up):
        given[f"w_{name}"] = product.given.get("weight") or _turned(add, product.given["b"])
        given[f"{name}_scale"] = product.given.get("weight_scale")
    if not saving:
        return emit(add, "gated_linear", given), []
    node = emit(add, SAVING["gated_linear"], given)
    result, saved = (add(operator.getitem, node, i) for i in range(2))
    width = add.size(result, -1)
    halves = [add(aten.slice.Tensor, saved, -1, *ends) for ends in ((0, width), (width, add.size(saved, -1)))]
    # The copies keep the strides that later nodes were traced with. Inductor merges them into their readers.
    return result, [add(aten.clone.default, half, memory_format=torch.contiguous_format) for half in halves]


def _fuse(match: Match, traced: dict[Node, Traced], settings: Settings, may_save: bool) -> str | None:
    """Returns the reason, if it does not."""
    end, activation, products = match
    others = {user for each in products for user in _other_users(each.result, end, traced)}
    if not (settings.gates if activation in GATED else settings.activations):
        return "turned off"
    if others and not (may_save and all(map(graphs.is_backward, others))):
        return "a value on the way has another user"
    if others and not settings.saving:
        return "turned off in training"
    if others and any(graphs.is_fusible(x) and not graphs.is_backward(x) for x in graphs.readers(end)):
        return "Inductor merges it with what follows"
    if len({(x.meta.get("recompute"), x.meta.get("ac_graph_id")) for x in (end, *[p.node for p in products])}) > 1:
        return "checkpointing treats the steps differently"
    if len(products) == 2:
        if reason := _pair_objection(*products):
            return reason
        result, saved = _fuse_pair(products[0], products[1], activation, bool(others))
    else:
        if activation in GATED and not (products[0].name in ("gemm", "grouped_gemm") and _is_plain(products[0])):
            return "the halves may share a block of scales"
        result, kept = products[0].remake(Builder(products[0].node), bool(others), activation=activation)
        saved = [kept] if kept else []
    add, rows = Builder(end), traced[end].rows
    end.replace_all_uses_with(add.reshape(result, None if rows is None else [*rows, add.size(result, -1)]))
    for product, pre_activation in zip(products, saved, strict=False):
        graphs.replace(product.result, pre_activation)
    graphs.erase(end)
    return None


def _is_plain(product: Product) -> bool:
    return value(product.given["b"]).dim() > 1 and product.given.get("b_scale") is None


def fuse_activations(graph: Graph, settings: Settings, *, may_save: bool) -> None:
    """With `may_save`, the backward is in the graph, and may go on using a pre-activation."""
    traced: dict[Node, Traced] = {}
    for node in graph.nodes:
        if node.op == "call_function" and (found := _trace(node, traced)):
            traced[node] = found
    done: set[Product] = set()
    for match in reversed(list(_matches(traced))):  # The longest formula of a product comes last.
        if not done.isdisjoint(match.products):
            continue
        subject = f"{match.activation} after {match.products[0]}"
        if reason := _fuse(match, traced, settings, may_save):
            note("left", subject, reason, match.end)
        else:
            done.update(match.products)
            note("fused", subject, match.products[0].name if len(match.products) == 1 else "gated_linear", match.end)
    if done:
        _inductor.stable_topological_sort(graph)
