"""The one module that imports Gluon, whose names change between Triton's releases."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

__all__ = ["barrier", "gl", "gluon", "hopper", "tma", "tma_store"]


def _renamed(module: Any, new: str, old: str) -> Any:
    return getattr(module, new if hasattr(module, new) else old)


barrier = _renamed(gl, "barrier", "thread_barrier")
tma_store = _renamed(tma, "async_store", "async_copy_shared_to_global")
