"""Reading and editing Inductor's ATen graphs. Nothing here adds a guard on a symbolic size."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ...registrations.checks import known
from . import _inductor

aten, prims = torch.ops.aten, torch.ops.prims

RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)
CONVERT = prims.convert_element_type.default
# What describes a node's own value, and so is not handed on to a node made in its place.
_OWN_META = ("val", "tensor_meta", "eager_input_vals", "unbacked_bindings", "example_value")


def value(x: Any) -> Any:
    """The fake value of a node. Anything else is its own value."""
    return x.meta.get("val") if isinstance(x, Node) else x


def is_tensor(x: Any) -> bool:
    return isinstance(value(x), Tensor)


def arguments(node: Node) -> dict[str, Any]:
    """All of an op's arguments by name."""
    declared = _inductor.schema_of(node).arguments
    given = dict(zip([each.name for each in declared], node.args, strict=False)) | dict(node.kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def same_sizes(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(known(x == y) for x, y in zip(left, right, strict=True))


def is_contiguous(x: Tensor) -> bool:
    reach: Any = 1
    for size, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        if not (known(size == 1) or known(stride == reach)):
            return False
        reach = reach * size
    return True


def keeps_rows(node: Node) -> bool:
    """Whether `node` is its first argument again: contiguous, with the same rows under any leading dimensions."""
    if node.target not in (*RESHAPES, *COPIES):
        return False
    before, after = value(node.args[0]), value(node)
    return is_contiguous(after) and after.dim() > 0 and same_sizes(before.shape[-1:], after.shape[-1:])


def origin(x: Node) -> tuple[Any, ...]:
    """Equal for two operands of one shape that are the same values, reshaped and cast separately."""
    source: Any = x.args[0] if x.args else None
    if x.target in (*RESHAPES, *COPIES):
        return origin(source)
    return (*origin(source), x.args[1]) if x.target is CONVERT else (x,)


def is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_fusible(node: Node) -> bool:
    """Whether Inductor writes this node's kernel itself, and so can merge it with its neighbours."""
    tags = getattr(node.target, "tags", ())
    return node.target is CONVERT or torch.Tag.pointwise in tags or torch.Tag.reduction in tags


def readers(node: Node) -> Iterator[Node]:
    """The users of `node`, looking through reshapes and copies."""
    for user in node.users:
        yield from readers(user) if user.target in (*RESHAPES, *COPIES) else [user]


def between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def can_move(first: Node, last: Node) -> bool:
    """Whether `first` would read the same values in the place of `last`: nothing between them writes in place."""
    return not any((schema := _inductor.schema_of(node)) and schema.is_mutable for node in between(first, last))


def are_independent(nodes: Sequence[Node]) -> bool:
    """Whether none of `nodes` needs another's result."""
    reached = {min(nodes)}
    for node in [*between(min(nodes), max(nodes)), max(nodes)]:
        waits = not reached.isdisjoint(node.all_input_nodes)
        if waits and node in nodes:
            return False
        if waits or node in nodes:
            reached.add(node)
    return True


def describe(x: Any) -> str:
    return f"[{', '.join(map(str, value(x).shape))}]"


def evaluate(target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _inductor.evaluate(target, map_arg(args, value), map_arg(kwargs, value))


class Builder:
    """Adds nodes before `place`. They take their source line and their checkpointing marks from `origin`."""

    def __init__(self, place: Node, origin: Node | None = None) -> None:
        self.place = place
        self.meta = {key: x for key, x in (origin or place).meta.items() if key not in _OWN_META}

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        result = value(args[0])[args[1]] if target is operator.getitem else evaluate(target, *args, **kwargs)
        with self.place.graph.inserting_before(self.place):
            node = self.place.graph.call_function(target, args, kwargs)
        node.meta.update(self.meta, val=result)
        return node

    def size(self, x: Node, dim: int) -> Node | int:
        size = value(x).shape[dim]
        return size if isinstance(size, int) else self(aten.sym_size.int, x, dim % value(x).dim())

    def turned(self, x: Any) -> Node:
        """The transpose of a matrix. A 0-d scale is its own."""
        if x.target is aten.permute.default and list(x.args[1]) == [1, 0]:
            return x.args[0]
        return self(aten.permute.default, x, [1, 0]) if value(x).dim() else x

    def reshape(self, x: Node, sizes: Sequence[Any] | None) -> Node:
        return x if sizes is None else self(aten.reshape.default, x, list(sizes))


def erase(node: Node) -> None:
    """Remove `node` if nothing uses it, and then the pure nodes that only it used."""
    if node.users or node.op != "call_function" or node.is_impure() or node.meta.get("unbacked_bindings"):
        return
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    node.op = "erased"  # It may be reached again through another of its users.
    for each in inputs:
        erase(each)


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    erase(old)
