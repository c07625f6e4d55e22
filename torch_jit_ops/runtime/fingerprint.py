"""A hash of the Python code behind an op, for the caches of `torch.compile`."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


@functools.cache
def _module_hash(name: str) -> str:
    """Hashes a script alone, and a package's module with its siblings, which hold its helpers."""
    module = sys.modules[name]
    path = Path(module.__file__ or "")
    files = sorted(path.parent.glob("*.py")) if module.__package__ else [path]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def fingerprint(functions: Iterable[Callable[..., Any]]) -> str:
    parts = []
    for given in functions:
        function = given.func if isinstance(given, functools.partial) else given
        in_file = Path(getattr(sys.modules.get(function.__module__), "__file__", None) or "").is_file()
        parts.append(_module_hash(function.__module__) if in_file else inspect.getsource(function))
    return hashlib.sha256("".join(parts).encode()).hexdigest()
