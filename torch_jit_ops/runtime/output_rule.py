"""Checks that an output rule only allocates. A plan keeps the results' layouts and nothing else of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _Watch(TorchFunctionMode):
    """Collects the storages that come from one of the `empty` functions, and are not written afterwards."""

    def __init__(self) -> None:
        super().__init__()
        self.untouched: list[tuple[torch.Tensor, int]] = []

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if "empty" in name and isinstance(result, torch.Tensor):
            self.untouched.append((result, id(result.untyped_storage())))
        elif name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            written = id(args[0].untyped_storage()) if args and isinstance(args[0], torch.Tensor) else None
            self.untouched = [pair for pair in self.untouched if pair[1] != written]
        return result


def checked_allocation(name: str, allocate: Callable[[], Any], device: torch.device) -> Any:
    """Return `allocate()`, unless a result is filled, shared or on another device."""
    with _Watch() as watch:
        result = allocate()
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
