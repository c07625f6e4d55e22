"""From PyTorch's products to the ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.nn.functional import ScalingType

from ...registrations.checks import known
from ...runtime.op import OPS
from ...runtime.target import Target, device_target
from . import _inductor, graphs, policy
from .graphs import Builder, aten, value
from .reporting import note

ops = torch.ops.dgjit


class UnsupportedError(Exception):
    """No op computes this form of the product."""


class Call(NamedTuple):
    """`op(a, b, *rest)`. The result's dtype is added later."""

    op: Any
    a: Node
    b: Node
    rest: tuple[Any, ...] = ()


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def _plain(_: Builder, given: dict[str, Any]) -> Call:
    return Call(ops.gemm.default, given["self"], given["mat2"])


def _with_term(_: Builder, given: dict[str, Any]) -> Call:
    _require(given["alpha"] == 1 and given["beta"] == 1, "alpha or beta is not 1")
    term, a, b = list(given.values())[:3]
    is_bias = graphs.same_sizes(value(term).shape, value(b).shape[-1:])
    return Call(ops.gemm.default, a, b, (term,) if is_bias else (None, term))


def _grouped(_: Builder, given: dict[str, Any]) -> Call:
    a, b, offsets = given["self"], given["mat2"], given["offs"]
    _require(given["bias"] is None, "it has a bias")
    if offsets is None:
        return Call(ops.gemm.default, a, b)
    _require(value(a).dim() == 2, "its groups are columns")
    return Call(ops.grouped_gemm.default, a, b, (offsets,))


def _scaled(add: Builder, given: dict[str, Any]) -> Call:
    scales = [given["scale_a"], given["scale_b"]]
    _require(given.get("scale_result") is None, "it scales its result")
    _require(all(value(scale).dtype == torch.float32 for scale in scales), "its scales are not fp32")
    scales = [add.reshape(scale, [] if known(value(scale).numel() == 1) else None) for scale in scales]
    return Call(ops.scaled_gemm.default, given["self"], given["mat2"], (*scales, given["bias"]))


def _scaled_by_recipe(add: Builder, given: dict[str, Any]) -> Call:
    plain = [ScalingType.TensorWise.value], [ScalingType.RowWise.value]
    _require(all(list(given[f"recipe_{x}"]) in plain for x in "ab"), "its scales are neither per tensor nor per row")
    _require(not any([*given["swizzle_a"], *given["swizzle_b"]]), "its scales are swizzled")
    _require(not given["contraction_dim"], "it names its contraction")
    # The recipe says what a scale runs along, whatever its shape.
    shapes = {"scale_a": [-1, 1], "scale_b": [1, -1]}
    return _scaled(add, given | {name: add.reshape(given[name][0], shape) for name, shape in shapes.items()})


def _scaled_grouped(add: Builder, given: dict[str, Any]) -> Call:
    a, b, a_scale, b_scale = (given[name] for name in ("self", "mat2", "scale_a", "scale_b"))
    _require([value(x).dim() for x in (a, b, a_scale, b_scale)] == [2, 3, 1, 2], "it is not rows with row scales")
    _require(given["bias"] is None and given["scale_result"] is None, "it has a bias or scales its result")
    scales = [add(aten.unsqueeze.default, scale, 1) for scale in (a_scale, b_scale)]
    return Call(ops.grouped_gemm.default, a, b, (given["offs"], *scales))


Translation = Callable[[Builder, dict[str, Any]], Call]
BATCHED: dict[Any, Translation] = {
    **dict.fromkeys([aten.bmm.default, aten.bmm.dtype], _plain),
    **dict.fromkeys([aten.baddbmm.default, aten.baddbmm.dtype], _with_term),
}
TRANSLATIONS: dict[Any, Translation] = {
    **BATCHED,
    **dict.fromkeys([aten.mm.default, aten.mm.dtype], _plain),
    **dict.fromkeys([aten.addmm.default, aten.addmm.dtype], _with_term),
    aten._grouped_mm.default: _grouped,
    aten._scaled_mm.default: _scaled,
    aten._scaled_mm_v2.default: _scaled_by_recipe,
    aten._scaled_grouped_mm.default: _scaled_grouped,
}


def target_of(device: torch.device) -> Target | None:
    try:
        return device_target(device.index) if device.type == "cuda" else None
    except RuntimeError:  # The GPU is too old.
        return None


def _candidate(call: Call, fast_accumulation: bool) -> policy.Candidate:
    a = value(call.a)
    m, k = (x if isinstance(x, int) else None for x in a.shape[-2:])
    return policy.Candidate(a.dtype, m, k, target_of(a.device), fast_accumulation)


def _result(target: Any, args: tuple[Any, ...], **kwargs: Any) -> Any:
    """Asks the op's output rule itself. Through the dispatcher, a refusal is also logged as an error with its stack."""
    op = OPS[target.name()]
    try:
        return graphs.evaluate(op.allocate, op.signature.join(args, kwargs))
    except (TypeError, ValueError) as error:
        raise UnsupportedError(str(error)) from None


def _translate(node: Node, force: bool) -> Node:
    add, given, wanted = Builder(node), graphs.arguments(node), value(node)
    _require(not _inductor.needs_aten_products(), "another pass of Inductor's is looking for it")
    call = TRANSLATIONS[node.target](add, given)
    if not force and (reason := policy.objection(_candidate(call, given.get("use_fast_accum", False)))):
        raise UnsupportedError(reason)
    args = call.a, call.b, *call.rest
    dtype = {} if _result(call.op, args).dtype == wanted.dtype else {"out_dtype": wanted.dtype}
    _result(call.op, args, **dtype)
    _require(graphs.is_contiguous(wanted), "its result is padded")
    return add(call.op, *args, **dtype)


def _subject(node: Node) -> str:
    operands = node.args[1:3] if TRANSLATIONS[node.target] is _with_term else node.args[:2]
    dtype = str(value(operands[0]).dtype).removeprefix("torch.")
    return f"{str(node.target).split('.')[1]} {' x '.join(map(graphs.describe, operands))} {dtype}"


def replace_products(graph: Graph, force: bool, *, batched: bool = True, last: bool = True) -> None:
    """What is left comes up again in each later pass, so only the `last` one reports it."""
    for node in [node for node in graph.nodes if node.target in TRANSLATIONS and node.users]:
        if node.target in BATCHED and not batched:
            continue
        before = node.prev
        try:
            new = _translate(node, force)
        except UnsupportedError as reason:
            for unused in reversed(list(graphs.between(before, node))):
                graph.erase_node(unused)
            if last:
                note("left", _subject(node), str(reason), node)
        else:
            note("replaced", _subject(node), str(new.target).split(".")[1], node)
            graphs.replace(node, new)
