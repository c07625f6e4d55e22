"""Compiled kernels on disk: one checksummed file each, published by a rename.

The store is disposable. Whatever cannot be read is a miss, and whatever cannot be written is skipped.
"""

import functools
import hashlib
import json
import logging
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import platformdirs

log = logging.getLogger("torch_jit_ops")

FORMAT = b"dgjit 1"
DEFAULT_LIMIT = 2**30
LOCK_SECONDS = 30.0  # Longer than nearly any compile. After it, the holder is taken to be stopped.
ABANDONED_SECONDS = 3600.0  # Allows for the clocks of machines that share a folder.

# A folder may hold anything else too, and that is never touched.
_ENTRY = re.compile(r"[0-9a-f]{64}\.kernel")
_LEFTOVER = re.compile(r"[0-9a-f]{64}\.(lock|[0-9a-f]{16}\.draft)")


@dataclass(frozen=True)
class Binary:
    """A cubin and what a launch needs to know of it."""

    name: str
    cubin: bytes
    threads: int
    shared_memory: int
    tensor_maps: list[tuple[list[int], int]]  # The box and the swizzle mode of each descriptor.
    parameters: list[str] | None = None  # The `struct` code of each parameter of a C++ kernel.
    static_shared_memory: int = 0
    ctas: int = 1  # Blocks for each program of a Triton kernel.


class File(NamedTuple):
    used: float
    size: int
    path: Path


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(FORMAT + key.encode() + body).digest()


def _file_mode(folder: Path) -> int:
    """Make the folder, private, if it is missing. Its files are for those who may read the folder."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return 0o600 | folder.stat().st_mode & 0o044


def read_entry(path: Path) -> Binary | None:
    """None if the entry is missing, damaged, or has other fields than this release knows."""
    with suppress(OSError, TypeError, ValueError):
        entry = path.read_bytes()
        checksum, body = entry[:32], entry[32:]
        if checksum == _checksum(path.stem, body):
            header, _, cubin = body.partition(b"\n")
            return Binary(cubin=cubin, **json.loads(header))
        log.debug("ignoring the damaged entry %s", path)
    return None


def publish(folder: Path, key: str, binary: Binary) -> None:
    """Write an entry, whole or not at all, or raise `OSError`."""
    header = {name: value for name, value in vars(binary).items() if name != "cubin"}
    body = json.dumps(header).encode() + b"\n" + binary.cubin
    draft = folder / f"{key}.{secrets.token_hex(8)}.draft"
    draft.touch(_file_mode(folder), exist_ok=False)
    try:
        draft.write_bytes(_checksum(key, body) + body)
        draft.replace(folder / f"{key}.kernel")
    finally:
        draft.unlink(missing_ok=True)


def entries(folder: Path, names: re.Pattern[str] = _ENTRY) -> list[File]:
    """The entries in `folder`, least recently used first."""
    found = []
    with suppress(OSError):
        for name in filter(names.fullmatch, os.listdir(folder)):
            with suppress(OSError):  # Another process has just removed it.
                status = (folder / name).lstat()
                found.append(File(status.st_mtime, status.st_size, folder / name))
    return sorted(found)


def prune(folder: Path, limit: float, abandoned_after: float = ABANDONED_SECONDS) -> list[File]:
    """Remove what killed writers left, and the least recently used entries beyond `limit` bytes. Return what went."""
    doomed = [file for file in entries(folder, _LEFTOVER) if time.time() - file.used >= abandoned_after]
    total = 0
    for file in reversed(entries(folder)):
        total += max(file.size, 1)
        if total > limit:
            doomed.append(file)
    removed = []
    for file in doomed:
        with suppress(OSError):
            file.path.unlink()
            removed.append(file)
    return removed


@dataclass(frozen=True)
class Store:
    """Reads from all of `folders` and writes to the first, which it keeps within `limit` bytes."""

    folders: tuple[Path, ...]
    limit: float = DEFAULT_LIMIT

    def read(self, key: str) -> Binary | None:
        for folder in self.folders:
            if found := read_entry(path := folder / f"{key}.kernel"):
                if folder == self.folders[0]:
                    with suppress(OSError):
                        os.utime(path)  # Most mounts keep no useful access time.
                return found
        return None

    def write(self, key: str, binary: Binary) -> None:
        for folder in self.folders[:1]:
            try:
                publish(folder, key, binary)
            except OSError as error:
                log.warning("%s stays in memory only, as the kernel cache cannot be written: %s", binary.name, error)
            prune(folder, self.limit)

    @contextmanager
    def turn(self, key: str) -> Iterator[None]:
        """Wait, for a while, until no other process is building `key`. This only saves work, so it may fail."""
        import filelock  # It brings asyncio, which a process that only reads need not wait for.

        with ExitStack() as stack:
            for folder in self.folders[:1]:
                path = folder / f"{key}.lock"
                try:
                    stack.enter_context(filelock.FileLock(path, timeout=LOCK_SECONDS, mode=_file_mode(folder)))
                except (OSError, NotImplementedError) as error:  # A timeout is an OSError.
                    log.debug("going on without the lock %s: %s", path, error)
                stack.callback(_remove, path)
            yield


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def flag(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false", "no", "off")


def parse_size(text: str, name: str) -> float:
    """Bytes, from text such as "500M" or "1.5GiB"."""
    if text.strip().lower() == "none":
        return float("inf")
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.strip().upper())):
        raise ValueError(f"{name} is {text!r}; expected a size such as 500M or 2G, or none")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


@functools.cache
def default_store() -> Store:
    """The store that the environment asks for, read at first use."""
    if flag("DGJIT_DISABLE_CACHE"):
        return Store(())
    listed = [folder for folder in os.environ.get("DGJIT_CACHE_DIR", "").split(os.pathsep) if folder]
    folders = listed or [platformdirs.user_cache_dir("torch-jit-ops")]
    limit = parse_size(os.environ.get("DGJIT_CACHE_LIMIT") or str(DEFAULT_LIMIT), "DGJIT_CACHE_LIMIT")
    return Store(tuple(Path(os.path.expanduser(folder)).absolute() for folder in folders), limit)
