"""Compiled kernels on disk: one checksummed file each, published by a rename.

The store is disposable. Whatever cannot be read is a miss, and whatever cannot be written is skipped.
"""

import functools
import hashlib
import json
import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import platformdirs

log = logging.getLogger("torch_jit_ops")

FORMAT = b"dgjit 1"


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


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(FORMAT + key.encode() + body).digest()


@dataclass(frozen=True)
class Store:
    """Reads from all of `folders` and writes to the first."""

    folders: tuple[Path, ...]

    def read(self, key: str) -> Binary | None:
        for folder in self.folders:
            try:
                entry = (folder / f"{key}.kernel").read_bytes()
            except OSError:
                continue
            checksum, body = entry[:32], entry[32:]
            if checksum == _checksum(key, body):
                header, _, cubin = body.partition(b"\n")
                return Binary(cubin=cubin, **json.loads(header))
            log.debug("ignoring the damaged entry %s in %s", key, folder)
        return None

    def write(self, key: str, binary: Binary) -> None:
        header = {name: value for name, value in vars(binary).items() if name != "cubin"}
        body = json.dumps(header).encode() + b"\n" + binary.cubin
        for folder in self.folders[:1]:
            try:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=folder, prefix="writing-") as private:
                    draft = Path(private, "entry")
                    draft.write_bytes(_checksum(key, body) + body)
                    draft.replace(folder / f"{key}.kernel")
            except OSError as error:
                log.warning("%s stays in memory only, as the kernel cache cannot be written: %s", binary.name, error)


def flag(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false", "no", "off")


@functools.cache
def default_store() -> Store:
    """The store that the environment asks for, read at first use."""
    if flag("DGJIT_DISABLE_CACHE"):
        return Store(())
    listed = [folder for folder in os.environ.get("DGJIT_CACHE_DIR", "").split(os.pathsep) if folder]
    folders = listed or [platformdirs.user_cache_dir("torch-jit-ops")]
    return Store(tuple(Path(os.path.expanduser(folder)).absolute() for folder in folders))
