"""An op's parameters, read from the annotations of its output rule."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, get_origin

import torch


class Signature:
    """Inside the runtime a call is one tuple of all its arguments, keyword-only ones included."""

    def __init__(self, rule: Callable[..., Any], mutates: Sequence[str]) -> None:
        self.schema = torch.library.infer_schema(rule, mutates_args=mutates)
        parameters = inspect.signature(rule, eval_str=True).parameters.values()
        self.names = tuple(p.name for p in parameters)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.positional = sum(p.kind is not p.KEYWORD_ONLY for p in parameters)
        self.optional = {p.name for p in parameters if p.annotation == torch.Tensor | None}
        self.tensors = tuple(
            i for i, p in enumerate(parameters) if p.annotation is torch.Tensor or p.name in self.optional
        )
        self.lists = {p.name for p in parameters if get_origin(p.annotation) in (list, Sequence)}
        self.mutated = tuple(self.names.index(name) for name in mutates)

    def join(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Restore what the dispatcher drops: trailing arguments that equal their defaults."""
        return (*args, *[kwargs[name] if name in kwargs else self.defaults[name] for name in self.names[len(args) :]])

    def call(self, function: Callable[..., Any], args: Sequence[Any], *leading: Any) -> Any:
        count = self.positional
        return function(*leading, *args[:count], **dict(zip(self.names[count:], args[count:], strict=False)))

    def check_devices(self, args: Sequence[Any]) -> None:
        first = None
        for i in self.tensors:
            if args[i] is None:
                if self.names[i] not in self.optional:
                    raise TypeError(f"{self.names[i]} is None; expected a tensor")
            elif first is None:
                first = i
            elif args[i].device != args[first].device:
                raise ValueError(
                    f"{self.names[i]} is on {args[i].device}; expected {args[first].device}, like {self.names[first]}"
                )
