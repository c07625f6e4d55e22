"""The calls that a model makes, forward and backward, learnt from one example."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ._symbolic import holding, trace, tree_leaves, tree_map_only
from .layouts import resized
from .sweeps import Point, Sweep

Advance = Callable[[int], object]


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _leaves(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that `backward()` would give a gradient, including those that a function closes over."""
    seen: set[Any] = set()
    stack: list[Any] = [x.grad_fn for x in outputs]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def _differentiate(result: Any) -> None:
    outputs = [x for x in _tensors(result) if x.grad_fn is not None]
    if not outputs:
        raise ValueError("backward is True, but no result requires a gradient")
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        torch.autograd.grad(outputs, _leaves(outputs), [x.new_empty(x.shape) for x in outputs], allow_unused=True)


@contextmanager
def _keeping_no_fakes() -> Iterator[None]:
    """A module may keep tensors, such as a table of positions, and autocast keeps casts. These would be fake."""
    kept: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
    thread = threading.get_ident()

    def remember(module: nn.Module, _: Any) -> None:
        if threading.get_ident() == thread and id(vars(module)) not in kept:
            for attributes in map(vars, module.modules()):
                for table in (attributes, *[value for value in attributes.values() if type(value) is dict]):
                    kept.setdefault(id(table), (table, dict(table)))

    try:
        with nn.modules.module.register_module_forward_pre_hook(remember):
            yield
    finally:
        torch.clear_autocast_cache()
        for table, copy in kept.values():
            table.clear()
            table.update(copy)


class Traced:
    """A model with an example, whose first tensor is tokens `[..., features]` or integer ids `[...]`."""

    def __init__(self, model: Callable[..., Any], example: Any) -> None:
        self.model = model
        self.args = () if isinstance(example, Mapping) else example if isinstance(example, tuple) else (example,)
        self.kwargs = dict(example) if isinstance(example, Mapping) else {}
        first = next(iter(_tensors((self.args, self.kwargs))), None)
        if first is None or first.dim() <= first.is_floating_point() or not first.numel():
            found = "no tensor" if first is None else f"a first tensor of shape {list(first.shape)}"
            raise ValueError(f"example has {found}; expected tokens [..., rows, features] or integer ids [..., rows]")
        self.leading = tuple(first.shape[: first.dim() - first.is_floating_point()])
        self.gpu = first.device.index if first.is_cuda else None

    def points(self, rows: Sequence[int], batches: Iterable[int] | None) -> list[Point]:
        if len(self.leading) == 1:
            if batches is not None:
                raise ValueError("batches is given, but the example has no batch dimension")
            return [(m,) for m in rows]
        between = math.prod(self.leading[1:-1])
        sizes = sorted({1, self.leading[0]} if batches is None else batches)
        return [(size, m // (size * between)) for size in sizes for m in rows if m % (size * between) == 0]

    def sweeps(self, points: Sequence[Point], backward: bool, advance: Advance) -> list[Sweep]:
        model, count = self.model, len(self.leading)

        def run(to_fake: Callable[[Tensor], Tensor], *sizes: Any) -> None:
            leading = (*sizes[:-1], *self.leading[1:-1], sizes[-1])

            def like(x: Tensor) -> Tensor:
                varies = x.shape[:count] == self.leading and not isinstance(x, nn.Parameter)
                return resized(to_fake(x), (*leading, *x.shape[count:])) if varies else to_fake(x)

            args, kwargs = tree_map_only(Tensor, like, (self.args, self.kwargs))
            with ExitStack() as stack:
                if isinstance(model, nn.Module):
                    state = {name: to_fake(x) for name, x in (*model.named_parameters(), *model.named_buffers())}
                    stack.enter_context(holding(model, state, tie_weights=True))
                stack.enter_context(_keeping_no_fakes())
                result = model(*args, **kwargs)
                if backward:  # Checkpointing runs modules again.
                    _differentiate(result)

        with torch.inference_mode(False), torch.set_grad_enabled(backward):
            return list(trace(run, points, advance))


def with_gradients(sweep: Sweep, advance: Advance) -> list[Sweep]:
    """The calls of `sweep` when each argument of 16 bits or more records a gradient, and those of its backward."""
    signature = sweep.op.signature

    def run(_: object, rows: Any) -> None:
        args = list(sweep.arguments(rows))
        for i in signature.tensors:
            if args[i] is not None:
                learns = args[i].is_floating_point() and args[i].itemsize > 1 and "scale" not in signature.names[i]
                args[i] = args[i].detach().requires_grad_(learns)
        _differentiate(signature.call(sweep.op, args))

    with torch.inference_mode(False), torch.enable_grad():
        return list(trace(run, sweep.points, advance))
