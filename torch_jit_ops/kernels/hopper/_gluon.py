"""The one module that imports Gluon, whose names change between Triton's releases."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

__all__ = ["async_copy", "barrier", "copy_async", "gl", "gluon", "hopper", "mbarrier", "tma", "tma_load", "tma_store"]


def _renamed(module: Any, new: str, old: str) -> Any:
    return getattr(module, new if hasattr(module, new) else old)


barrier = _renamed(gl, "barrier", "thread_barrier")
copy_async = _renamed(async_copy, "async_load", "async_copy_global_to_shared")
tma_load = _renamed(tma, "async_load", "async_copy_global_to_shared")
tma_store = _renamed(tma, "async_store", "async_copy_shared_to_global")
