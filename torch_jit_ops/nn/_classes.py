"""Changing a module's class in place, which keeps its identity, children, hooks and mode."""

import functools
import types
from typing import Any

from torch import nn

# accelerate moves `forward` to the second name, and puts its wrapper in the first.
_FORWARDS = ("forward", "_old_forward")


def _bound_forwards(module: nn.Module) -> list[str]:
    return [name for name in _FORWARDS if getattr(vars(module).get(name), "__func__", None) is type(module).forward]


def follows_class(module: nn.Module) -> bool:
    """Whether calling the module would reach the `forward` of a new class."""
    return "forward" not in vars(module) or bool(_bound_forwards(module))


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    bound = _bound_forwards(module)
    module.__class__ = kind
    for name in bound:
        vars(module)[name] = types.MethodType(kind.forward, module)


@functools.cache
def _joined(ours: type, theirs: Any) -> type[nn.Module]:
    def reduce(self: nn.Module, _: int) -> Any:  # Pickle cannot find this class by name.
        return _blank, (ours, theirs), self.__getstate__()

    members = {"__module__": ours.__module__, "__reduce_ex__": reduce, "__init__": theirs.__init__, "_theirs": theirs}
    return type(theirs.__name__, (ours, theirs), members)


def _blank(ours: type, theirs: type) -> nn.Module:
    return object.__new__(_joined(ours, theirs))


def adopt(module: nn.Module, ours: type) -> None:
    """Put the methods of `ours` before the module's own. It stays an instance of its class, under that name."""
    theirs: type = type(module)
    set_class(module, _joined(ours, theirs))


def is_adopted(module: nn.Module) -> bool:
    return "_theirs" in vars(type(module))


def release(module: nn.Module) -> None:
    set_class(module, vars(type(module))["_theirs"])
