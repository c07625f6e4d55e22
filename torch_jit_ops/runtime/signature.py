"""An op's parameters, read from the annotations of its output rule."""

import inspect
import sys
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import torch

from .scalars import RunTimeScalar


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """Leaves the annotations unresolved, as they may name what only a type checker imports."""
    if sys.version_info < (3, 14):
        return list(inspect.signature(function).parameters)
    from annotationlib import Format

    return list(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters)


def _kinds(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _is_list(kind: Any) -> bool:
    return get_origin(kind) in (list, Sequence)


def _caller(positional: int, names: Sequence[str]) -> Callable[..., Any]:
    """`call(function, args, *leading)`, which passes `leading` and then `args`, the keyword-only ones by name."""
    passed = ", ".join(f"{name}=" * (i >= positional) + f"args[{i}]" for i, name in enumerate(names))
    return eval(f"lambda function, args, *leading: function(*leading, {passed})")


class Signature:
    """Inside the runtime a call is one tuple of all its arguments, keyword-only ones included."""

    def __init__(self, rule: Callable[..., Any], mutates: Sequence[str], static: Sequence[str] | bool = True) -> None:
        self.schema = torch.library.infer_schema(rule, mutates_args=mutates)
        declared = inspect.signature(rule, eval_str=True)
        parameters = declared.parameters.values()
        self.names = tuple(p.name for p in parameters)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.positional = sum(p.kind is not p.KEYWORD_ONLY for p in parameters)
        self.call = _caller(self.positional, self.names)
        self.optional = {p.name for p in parameters if NoneType in _kinds(p.annotation)}
        kinds = {p.name: _only_kind(p) for p in parameters}
        self.tensors = tuple(i for i, kind in enumerate(kinds.values()) if kind is torch.Tensor)
        self.lists = {name for name, kind in kinds.items() if _is_list(kind)}
        self.floats = {name for name, kind in kinds.items() if kind is float}
        self.mutated = tuple(self.names.index(name) for name in mutates)
        self.required = tuple(i for i in self.tensors if self.names[i] not in self.optional)
        if not self.required:
            raise TypeError(f"{rule.__name__} needs a Tensor that is not optional, to say where the op runs")
        returned = declared.return_annotation
        results = get_args(returned) if get_origin(returned) is tuple else None
        if returned not in (None, torch.Tensor) and not (results and len(results) > 1 and {*results} == {torch.Tensor}):
            raise TypeError(f"{rule.__name__} returns {returned}; expected None, a Tensor or a tuple of several")
        self.results = len(results) if results else int(returned is not None)
        fixed = (self.names if static else ()) if isinstance(static, bool) else static
        if isinstance(fixed, str) or not set(fixed) <= set(self.names):
            raise ValueError(f"static is {static!r}; expected True or a list of names among {self.names}")
        free = [name for name, kind in kinds.items() if kind in (int, float) and name not in fixed]
        self.scalars = {self.names.index(name): RunTimeScalar(name, kinds[name], i) for i, name in enumerate(free)}

    def join(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Restore what the dispatcher drops: trailing arguments that equal their defaults."""
        return (*args, *[kwargs[name] if name in kwargs else self.defaults[name] for name in self.names[len(args) :]])

    def with_placeholders(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(x if x is None else self.scalars.get(i, x) for i, x in enumerate(args))

    def check_devices(self, args: Sequence[Any]) -> torch.device:
        """Return the device that all tensors are on."""
        first = -1
        for i in self.tensors:
            if args[i] is None:
                if self.names[i] not in self.optional:
                    raise TypeError(f"{self.names[i]} is None; expected a tensor")
            elif first < 0:
                first, device = i, args[i].device
            elif args[i].device != device:
                raise ValueError(f"{self.names[i]} is on {args[i].device}; expected {device}, like {self.names[first]}")
        return device


def _only_kind(parameter: inspect.Parameter) -> Any:
    kind, *others = [kind for kind in _kinds(parameter.annotation) if kind is not NoneType]
    if others or (_is_list(kind) and torch.Tensor in _kinds(get_args(kind)[0])):
        raise TypeError(f"{parameter.name} is {parameter.annotation}; expected one type, and no list of tensors")
    return kind
