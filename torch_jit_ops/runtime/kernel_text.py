"""Text for all that a Triton kernel's code can reach: its helpers, and the values that they read.

Triton's `cache_key` misses a value that is read as `config.BLOCK`, through a default or by a constexpr function. It
also takes over 100 ms for a kernel of many helpers, since it disassembles and parses each.
"""

import functools
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
import triton.language as tl
from triton.runtime.jit import JITCallable

from .fingerprint import bytecode

_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch", "triton"}  # Their code goes by its name alone.
# Attributes that take effect without being named: those of any object, and those of a class.
_IMPLICIT = {"__call__", "__func__", "__getitem__", "__self__", "__wrapped__", "fget"}
_CONSTRUCTING = {"__init__", "__post_init__", "_fields", "hash_attrs"}
_NOT_AN_ATTRIBUTE = re.compile(r"(?<![.\w])\w+")
_ADDRESS = re.compile(r" at 0x\w+")


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> frozenset[str]:
    """Of globals and of attributes alike."""
    return frozenset(code.co_names).union(*[_names(x) for x in code.co_consts if isinstance(x, CodeType)])


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType, source: str | None) -> list[str]:
    """Where the source is known, `x.dtype` does not pass for a global named `dtype`."""
    return sorted(_names(code) if source is None else _names(code).intersection(_NOT_AN_ATTRIBUTE.findall(source)))


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


class _Walk:
    """An object may go from function to function, so a name that any of them uses counts as its attribute."""

    def __init__(self) -> None:
        self.names, self.seen = set(_IMPLICIT), dict[int, tuple[int, object]]()
        self.holders: list[tuple[object, set[str]]] = []  # Each with the names that it has been asked for.

    def text(self, value: Any) -> str:
        if isinstance(value, tl.constexpr):
            return self.text(value.value)
        if value is None or type(value) in (bool, int, float, str):
            return repr(value)
        if isinstance(value, tl.dtype):  # One that was pickled for a worker is no longer the global that it was.
            return repr(value)
        if isinstance(value, tuple | tl.tuple):
            return f"{self.text(type(value))}({', '.join(map(self.text, value))})"
        if id(value) in self.seen:
            return f"#{self.seen[id(value)][0]}"
        self.seen[id(value)] = len(self.seen), value  # Holding it keeps its id from being used again.
        return f"{type(value).__name__}<{', '.join(self._parts(value))}>"

    def _parts(self, value: Any) -> Iterator[str]:
        if isinstance(value, JITCallable) and hasattr(value, "fn"):
            yield f"{value.src}{value.fn.__code__.co_firstlineno}{getattr(value, 'noinline', None)}"
            yield from self._scope(value.fn, value.src)
        elif isinstance(value, FunctionType) and value.__code__.co_qualname.startswith("__create_fn__"):
            # A dataclass made it. Its bytecode would tie a folder of kernels to one release of Python.
            yield self.text((value.__code__.co_varnames, value.__defaults__, value.__kwdefaults__))
        elif isinstance(value, ModuleType | FunctionType | type):
            home = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if _is_library(home) and "hash_attrs" not in vars(value):
                yield f"{home}:{value.__name__}"
                return
            self.holders.append((value, set()))
            if isinstance(value, FunctionType):
                yield bytecode(value.__code__)
                yield from self._scope(value, None)
        elif isinstance(value, list):
            yield from map(self.text, value)
        elif isinstance(value, Mapping):
            yield from map(self.text, value.items())
        elif isinstance(value, set | frozenset):
            yield from map(self.text, sorted(value, key=repr))
        elif isinstance(value, functools.partial):
            yield from map(self.text, (value.func, value.args, value.keywords))
        elif isinstance(value, torch.Tensor):  # Printing it would wait for the GPU.
            yield f"{value.shape}{value.dtype}"
        else:
            yield _ADDRESS.sub("", repr(value))
            self.holders.append((value, set()))

    def _scope(self, function: FunctionType, source: str | None) -> Iterator[str]:
        self.names |= _names(function.__code__)
        scope = function.__globals__
        for name in _global_names(function.__code__, source):
            if name in scope:
                yield f"{name}={self.text(scope[name])}"
        yield self.text((function.__defaults__, function.__kwdefaults__))
        yield self.text(tuple(cell.cell_contents for cell in function.__closure__ or ()))

    def _attributes(self, value: Any, names: set[str]) -> Iterator[str]:
        """No code of the object runs: a property counts as its function."""
        for owner in value.__mro__ if isinstance(value, type) else (value, *type(value).__mro__):
            members = getattr(owner, "__dict__", {})
            for name in sorted(members.keys() & names):
                if isinstance(members[name], MemberDescriptorType):
                    yield f"{name}={self.text(getattr(value, name, None))}"
                elif owner is value or not _is_library(owner.__module__):
                    yield f"{name}={self.text(members[name])}"

    def new_attributes(self) -> Iterator[str]:
        for number, (value, asked) in enumerate(self.holders):
            names = (self.names | _CONSTRUCTING if isinstance(value, type) else self.names) - asked
            asked |= names
            yield from [f"{number}.{text}" for text in self._attributes(value, names)]


def kernel_text(*roots: object) -> str:
    """Differs whenever the code of the `roots`, or a value that it reads, does. It holds no path of a module."""
    walk = _Walk()
    texts = [walk.text(roots)]
    while more := list(walk.new_attributes()):
        texts += more
    return "\n".join(texts)
