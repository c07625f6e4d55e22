"""Introduces the library to Dynamo, Inductor and transformers once the program imports them, as each takes seconds."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ..nn._checkpoints import record_when_saving


def _name_backend(registry: Any) -> None:
    """As installing the package does. `register_backend` would clash with Dynamo's loading of that entry point."""
    from importlib.metadata import EntryPoint

    entry = EntryPoint("dgjit", f"{__package__}.compile.backend:backend", "torch_dynamo_backends")
    registry._BACKENDS.setdefault(entry.name, entry)


def _add_lowerings(inductor: Any) -> None:
    from ..runtime.op import OPS

    def lowering_of(op: Any) -> Callable[..., Any]:
        def lower(*args: Any, **kwargs: Any) -> Any:
            from .compile.lowering import lower

            return lower(op, args, kwargs)

        return lower

    for name, op in OPS.items():
        if name.startswith("dgjit::") and not op.signature.mutated:
            inductor.register_lowering(op.op, type_promotion_kind=None)(lowering_of(op))
            inductor.add_needs_realized_inputs(op.op)


class _AfterImport:
    """A finder that leaves finding to Python's own, and calls an action when its module has run."""

    def __init__(self, actions: dict[str, Callable[[ModuleType], None]]) -> None:
        self.actions = actions

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.actions or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            run(module)
            if module.__name__ == name:  # The loader of an archive serves other modules too.
                self.actions[name](module)

        loader.exec_module = exec_module
        return spec


def install() -> None:
    waiting: dict[str, Callable[[ModuleType], None]] = {}
    for name, action in (
        ("torch._dynamo.backends.registry", _name_backend),
        ("torch._inductor.lowering", _add_lowerings),
        ("transformers.modeling_utils", record_when_saving),
    ):
        if name in sys.modules:
            action(sys.modules[name])
        else:
            waiting[name] = action
    if waiting:
        sys.meta_path.insert(0, _AfterImport(waiting))
