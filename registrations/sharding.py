"""Sends calls with DTensors to `dtensors`. Importing DTensor is slow, so that waits until the first one comes."""

import sys
from collections.abc import Callable
from typing import Any

from ..runtime.op import OPS


def _rule_for(kind: type) -> Callable[..., Any] | None:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if dtensor is None or not issubclass(kind, dtensor):
        return None
    from .dtensors import run

    return run


def register() -> None:
    for name, op in OPS.items():
        if name.startswith("dgjit::"):
            op.register_subclasses(_rule_for)
