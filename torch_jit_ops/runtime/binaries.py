"""The binary cache: memory, then disk, then the compiler. Needs no GPU."""

import functools
import hashlib
import logging
import threading
import time
import warnings
from dataclasses import dataclass, replace

from . import settings, store
from .launch import Variant, compiler_of
from .store import Binary, log
from .target import Target


@dataclass
class CacheInfo:
    """What this process has done so far: kernels compiled, kernels read from disk, and plans made."""

    compiles: int = 0
    compile_seconds: float = 0.0
    disk_hits: int = 0
    plans: int = 0


counts = CacheInfo()
_in_memory: dict[tuple[Variant, int], Binary] = {}
_building = threading.Lock()  # Threads that need the same kernel compile it once.


def cache_info() -> CacheInfo:
    """Return a snapshot of the cache counters."""
    return replace(counts)


def binary(variant: Variant, target: Target) -> Binary:
    """Return the binary of `variant` for `target`."""
    key = variant, target.arch
    if key not in _in_memory:
        with _building:
            if key not in _in_memory:
                _in_memory[key] = _read_or_compile(*key)
    found = _in_memory[key]
    if found.shared_memory > target.shared_memory:
        raise RuntimeError(
            f"{found.name} needs {found.shared_memory} bytes of shared memory; "
            f"sm_{target.arch} has {target.shared_memory}"
        )
    return found


def _read_or_compile(variant: Variant, arch: int) -> Binary:
    _start_logging()
    key = hashlib.sha256(compiler_of(variant).identity(variant, arch).encode()).hexdigest()
    constants = ", ".join(f"{name}={value}" for name, _, value in variant.constants)
    title = f"{variant.kernel.__name__}({constants}) for sm_{arch}"
    if found := store.default_store().read(key):
        counts.disk_hits += 1
        log.debug("read %s from disk", title)
        return found
    if settings.current.on_compile == "error":
        raise RuntimeError(f"{title} is not in the kernel cache, and on_compile is 'error'")
    if settings.current.on_compile == "warn":
        warnings.warn(f"compiling {title}", RuntimeWarning, stacklevel=2)
    start = time.perf_counter()
    built = compiler_of(variant).compile_binary(variant, arch)
    seconds = time.perf_counter() - start
    counts.compiles += 1
    counts.compile_seconds += seconds
    log.debug("compiled %s in %.2f s", title, seconds)
    store.default_store().write(key, built)
    return built


@functools.cache
def _start_logging() -> None:
    if store.flag("DGJIT_DEBUG"):
        log.setLevel(logging.DEBUG)
        if not log.hasHandlers():
            log.addHandler(logging.StreamHandler())
