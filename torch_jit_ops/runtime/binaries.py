"""The binary cache: memory, then disk, then the compiler. Needs no GPU."""

import functools
import hashlib
import logging
import os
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
_building: dict[tuple[Variant, int], threading.Lock] = {}  # Threads that need the same kernel compile it once.
os.register_at_fork(after_in_child=_building.clear)  # The threads that hold these do not exist in a child.


def cache_info() -> CacheInfo:
    """Return a snapshot of the cache counters."""
    return replace(counts)


def binary(variant: Variant, target: Target) -> Binary:
    """Return the binary of `variant` for `target`."""
    key = variant, target.arch
    if key not in _in_memory:
        with _building.setdefault(key, threading.Lock()):
            if key not in _in_memory:
                _in_memory[key] = _read_or_compile(*key)
    found = _in_memory[key]
    if found.shared_memory > target.shared_memory:
        raise RuntimeError(
            f"{found.name} needs {found.shared_memory} bytes of shared memory; "
            f"sm_{target.arch} has {target.shared_memory}"
        )
    return found


def disk_key(variant: Variant, arch: int) -> str:
    return hashlib.sha256(compiler_of(variant).identity(variant, arch).encode()).hexdigest()


def is_built(variant: Variant, arch: int) -> bool:
    """Whether the binary is in memory now, after a look at the disk."""
    if (variant, arch) not in _in_memory and (found := _read(variant, arch, disk_key(variant, arch))):
        _in_memory[variant, arch] = found
    return (variant, arch) in _in_memory


def build(variant: Variant, arch: int) -> tuple[Binary, float | None]:
    """Compile and publish, whatever `on_compile` says. The seconds are None if another process did it meanwhile.

    This may run in a worker process, so it leaves the memory and the counts to `keep`.
    """
    disk, key = store.default_store(), disk_key(variant, arch)
    with disk.turn(key):
        if found := disk.read(key):
            return found, None
        start = time.perf_counter()
        built = compiler_of(variant).compile_binary(variant, arch)
        seconds = time.perf_counter() - start
        disk.write(key, built)
    return built, seconds


def keep(variant: Variant, arch: int, built: Binary, seconds: float | None) -> Binary:
    """Take in what `build` returned."""
    if seconds is None:
        counts.disk_hits += 1
        log.debug("read %s from disk, after another process compiled it", _title(variant, arch))
    else:
        counts.compiles += 1
        counts.compile_seconds += seconds
        log.debug("compiled %s in %.2f s", _title(variant, arch), seconds)
    return _in_memory.setdefault((variant, arch), built)


def _title(variant: Variant, arch: int) -> str:
    constants = ", ".join(f"{name}={value}" for name, _, value in variant.constants)
    return f"{variant.kernel.__name__}({constants}) for sm_{arch}"


def _read(variant: Variant, arch: int, key: str) -> Binary | None:
    _start_logging()
    if found := store.default_store().read(key):
        counts.disk_hits += 1
        log.debug("read %s from disk", _title(variant, arch))
    return found


def _read_or_compile(variant: Variant, arch: int) -> Binary:
    if found := _read(variant, arch, disk_key(variant, arch)):
        return found
    before_compiling(_title(variant, arch))
    return keep(variant, arch, *build(variant, arch))


def before_compiling(title: str) -> None:
    """Do what the option `on_compile` asks."""
    if settings.current.on_compile == "error":
        raise RuntimeError(f"{title} is not in the kernel cache, and on_compile is 'error'")
    if settings.current.on_compile == "warn":
        warnings.warn(f"compiling {title}", RuntimeWarning, stacklevel=2)


@functools.cache
def _start_logging() -> None:
    if store.flag("DGJIT_DEBUG"):
        log.setLevel(logging.DEBUG)
        if not log.hasHandlers():
            log.addHandler(logging.StreamHandler())
