"""A hash of the Python code behind the ops, for the caches of `torch.compile`."""

import functools
import hashlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any


@functools.cache
def _files(name: str) -> str | None:
    """Hashes a script alone, and a package's module with its siblings, which hold its helpers."""
    module = sys.modules.get(name)
    path = Path(getattr(module, "__file__", None) or "")
    if module is None or not path.is_file():
        return None
    files = sorted(path.parent.glob("*.py")) if module.__package__ else [path]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@functools.cache
def bytecode(code: CodeType) -> str:
    constants = [bytecode(x) if isinstance(x, CodeType) else x for x in code.co_consts]
    constants = [sorted(map(repr, x)) if isinstance(x, frozenset) else x for x in constants]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()


def _describe(function: Any) -> list[str]:
    """The bytecode is what runs, even if the file has changed since. A notebook has only its functions to go by."""
    while isinstance(function, functools.partial):
        function = function.func
    module, files = function.__module__, _files(function.__module__)
    helpers = [] if files else getattr(function, "__globals__", {}).values()
    functions = [function, *[x for x in helpers if isinstance(x, FunctionType) and x.__module__ == module]]
    return [files or "", *[bytecode(x.__code__) for x in functions if hasattr(x, "__code__")]]


def fingerprint(functions: Iterable[Callable[..., Any]]) -> str:
    parts = [part for function in functions for part in _describe(function)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()
