"""Checks that an output rule only allocates. A plan keeps the results' layouts and nothing else of them.

Filling them is left to the kernels, or to the reference.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_READS = {"item", "tolist", "numpy", "equal", "__bool__", "__int__", "__index__", "__float__"}


class _Watch(TorchFunctionMode):
    """Collects the storages that come from one of the `empty` functions, and are not written afterwards."""

    def __init__(self) -> None:
        super().__init__()
        self.untouched: list[tuple[torch.Tensor, int]] = []
        self.reads_values = False

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        self.reads_values |= name in _READS
        if "empty" in name and isinstance(result, torch.Tensor):
            self.untouched.append((result, id(result.untyped_storage())))
        elif "out" in kwargs or name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            target = kwargs.get("out", args[0] if args else kwargs.get("tensor"))  # `nn.init` passes a keyword.
            written = id(target.untyped_storage()) if isinstance(target, torch.Tensor) else None
            self.untouched = [pair for pair in self.untouched if pair[1] != written]
        return result


def checked_allocation(name: str, allocate: Callable[[], Any], device: torch.device) -> Any:
    """Return `allocate()`, unless it reads values or a result is filled, shared or on another device."""
    with _Watch() as watch:
        result = allocate()
    if watch.reads_values:
        raise ValueError(
            f"the output rule of {name} reads a tensor's values, which a plan would keep for later calls; "
            "pass the number as a static argument"
        )
    fresh = {storage for _, storage in watch.untouched}
    for tensor in [result] if isinstance(result, torch.Tensor) else result or ():
        storage = id(tensor.untyped_storage())
        if storage not in fresh:
            raise ValueError(
                f"the output rule of {name} returns a tensor that is filled or shares memory; "
                "expected a new one from new_empty or the like, which only the kernels write"
            )
        fresh.remove(storage)
        if tensor.device != device:
            raise ValueError(f"the output rule of {name} returns a tensor on {tensor.device}; expected {device}")
    return result


def check_filled(name: str, returned: Any, written: Sequence[torch.Tensor | None]) -> None:
    """A reference may return what it has written, as `out.copy_` does. Any other tensor would be dropped."""
    storages = [x.untyped_storage() for x in written if x is not None]
    for tensor in returned if isinstance(returned, tuple | list) else [returned]:
        if isinstance(tensor, torch.Tensor) and not any(tensor.untyped_storage() is x for x in storages):
            raise ValueError(f"the reference of {name} returns a new tensor; expected it to fill the result in place")
