"""Fuses activations, and gate and up projections, into the products before them."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ...registrations.activations import GATED
from ...registrations.scales import FP8
from . import _inductor, graphs
from .calls import SAVING, Product, emit
from .graphs import Builder, aten, value
from .matching import Match, Traced, matches, other_users, trace
from .reporting import note


def _pair_objection(gate: Product, up: Product) -> str | None:
    (x, w, *_), (y, v, *_) = (list(each.given.values()) for each in (gate, up))
    first, last = sorted([gate.node, up.node])
    if graphs.origin(x) != graphs.origin(y) or not graphs.same_sizes(value(x).shape, value(y).shape):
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
    apart = graphs.are_independent([first, last]) and graphs.can_move(first, last)
    return None if apart else "one has to wait for the other"


def _fuse_pair(gate: Product, up: Product, activation: str, saving: bool) -> tuple[Node, list[Node]]:
    add = Builder(max(gate.node, up.node))
    given: dict[str, Any] = {"x": gate.operand, "activation": activation}
    for name, product in ("gate", gate), ("up", up):
        given[f"w_{name}"] = product.given.get("weight") or add.turned(product.given["b"])
        given[f"{name}_scale"] = product.given.get("weight_scale")
    if not saving:
        return emit(add, "gated_linear", given), []
    node = emit(add, SAVING["gated_linear"], given)
    result, saved = (add(operator.getitem, node, i) for i in range(2))
    width, end = add.size(result, -1), add.size(saved, -1)
    add.meta["partitioner_tag"] = "must_be_in_backward"  # Or the forward might copy the halves, to save them apart.
    halves = [add(aten.slice.Tensor, saved, -1, *ends) for ends in ((0, width), (width, end))]
    # The copies keep the strides that later nodes were traced with. Inductor merges them into their readers.
    return result, [add(aten.clone.default, half, memory_format=torch.contiguous_format) for half in halves]


def _fuse(match: Match, traced: dict[Node, Traced], may_save: bool) -> str | None:
    """Returns the reason, if it does not."""
    end, activation, products = match
    others = {user for each in products for user in other_users(each.result, end, traced)}
    if others and not (may_save and all(map(graphs.is_backward, others))):
        return "a value on the way has another user"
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


def fuse_activations(graph: Graph, *, may_save: bool) -> None:
    """With `may_save`, the backward is in the graph, and may go on using a pre-activation."""
    traced = trace(graph)
    done: set[Product] = set()
    for match in reversed(list(matches(traced))):  # The longest formula of a product comes last.
        if not done.isdisjoint(match.products):
            continue
        subject = f"{match.activation} after {match.products[0]}"
        if reason := _fuse(match, traced, may_save):
            note("left", subject, reason, match.end)
        else:
            done.update(match.products)
            note("fused", subject, match.products[0].name if len(match.products) == 1 else "gated_linear", match.end)
    if done:
        _inductor.stable_topological_sort(graph)
