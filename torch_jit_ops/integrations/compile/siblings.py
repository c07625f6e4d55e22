"""FP8 layers that read one input, such as an attention's three projections, quantise it once."""

import collections
import math
import operator

import torch
from torch.fx import Graph, Node

from ...planning.choice import QUANTIZING_ROWS
from ...planning.problem import BLOCK
from . import graphs
from .calls import emit
from .graphs import Builder, value
from .reporting import note


def _siblings(graph: Graph) -> list[list[Node]]:
    """A few rows are quantised inside the product, for less than a launch. A symbolic number may be a few."""
    readers = collections.defaultdict(list)
    for node in sorted(graph.find_nodes(op="call_function", target=torch.ops.dgjit.fp8_linear.default)):
        given = graphs.arguments(node)
        sizes = [*value(given["x"]).shape, value(node).shape[-1]]
        many = all(isinstance(size, int) for size in sizes) and math.prod(sizes[:-2]) > QUANTIZING_ROWS
        if many and node.users and given["weight_scale"] is not None and given["residual"] is None:
            readers[graphs.origin(given["x"]), sizes[-2]].append(node)
    return [nodes for nodes in readers.values() if len(nodes) > 1 and graphs.can_move(nodes[0], nodes[-1])]


def share_quantized_inputs(graph: Graph) -> None:
    for nodes in _siblings(graph):
        add, x = Builder(nodes[0]), graphs.arguments(nodes[0])["x"]
        note("fused", f"quantising {graphs.describe(x)} for {len(nodes)} layers", "quantize", nodes[0])
        both = add(torch.ops.dgjit.quantize.default, add.reshape(x, [-1, value(x).shape[-1]]), [1, BLOCK])
        shared = {"a": add(operator.getitem, both, 0), "a_scale": add(operator.getitem, both, 1)}
        for node in nodes:
            add, given, result = Builder(node), graphs.arguments(node), value(node)
            given |= {"b": add.turned(given["weight"]), "b_scale": add.turned(given["weight_scale"])}
            given["out_dtype"] = None if result.dtype == torch.bfloat16 else result.dtype
            graphs.replace(node, add.reshape(emit(add, "scaled_gemm", given | shared), result.shape))
