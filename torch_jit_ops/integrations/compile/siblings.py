"""Layers that read one input, such as an attention's three projections, become one call."""

import collections
import operator
from typing import Any

from torch.fx import Graph, Node

from ...registrations.sibling_linears import MOST_SIBLINGS, sibling_linears
from . import _inductor, graphs
from .calls import Product
from .graphs import Builder, value
from .reporting import note


def _is_layer(product: Product) -> bool:
    given = product.given
    if product.node is not product.result or not product.node.users or not product.lacks("residual", "activation"):
        return False
    if product.name == "gemm":
        return value(given["b"]).dim() == 2 and value(product.result).dtype == value(given["a"]).dtype
    return product.name == "fp8_linear" and given["weight_scale"] is not None


def _arguments(add: Builder, layer: Product) -> list[Any]:
    given = layer.given
    return [given.get("weight") or add.turned(given["b"]), given.get("weight_scale"), given["bias"]]


def _can_join(family: list[Product], layer: Product) -> bool:
    nodes = [each.node for each in (*family, layer)]
    return graphs.can_move(min(nodes), max(nodes)) and graphs.are_independent(nodes)


def _join(graph: Graph, family: list[Product]) -> None:
    add, x = Builder(max(each.node for each in family)), family[0].operand
    note("fused", f"{len(family)} layers on {graphs.describe(x)}", "one call", family[0].node)
    call: Node = add(sibling_linears.op, x, *[argument for each in family for argument in _arguments(add, each)])
    for each, result in [(each, add(operator.getitem, call, i)) for i, each in enumerate(family)]:
        graphs.replace(each.node, result)
    _inductor.stable_topological_sort(graph)


def join_siblings(graph: Graph) -> None:
    readers = collections.defaultdict(list)
    for layer in filter(_is_layer, filter(None, map(Product.at, graph.nodes))):
        readers[layer.name, graphs.origin(layer.operand), graphs.describe(layer.operand)].append(layer)
    for waiting in readers.values():
        while waiting:
            family = [waiting.pop(0)]
            while waiting and len(family) < MOST_SIBLINGS and _can_join(family, waiting[0]):
                family.append(waiting.pop(0))
            if len(family) > 1:
                _join(graph, family)
