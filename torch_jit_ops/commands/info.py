"""Show what is supported on this machine and why not, with all that a bug report needs."""

import argparse
import os
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch
from cuda.bindings.driver import cuDriverGetVersion

from .. import __version__
from ..runtime import Target, driver, get_options, store
from ..runtime.target import device_target
from .cache import summary

_VARIABLES = ("DGJIT_", "TRITON_PTXAS", "TRITON_INTERPRET", "TRITON_OVERRIDE_ARCH", "CUDA_VISIBLE_DEVICES")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def support(target: Target) -> Iterator[str]:
    yield "16-, 32- and 64-bit ops: yes"
    yield "FP8 ops: " + ("yes" if target.arch >= 89 else "no, they need sm_89 (Ada) or newer")
    yield "tuned kernels: " + ("yes" if target.arch == 90 else "no, they need sm_90 (Hopper); the portable ones run")


def _gpus() -> Iterator[str]:
    if not torch.cuda.is_available():
        why = "PyTorch finds no driver or no device" if torch.backends.cuda.is_built() else "this PyTorch is CPU-only"
        yield f"GPU: none, as {why}. Ops run their CPU references; warmup and explain need --target."
        return
    if not torch.version.hip:
        version = driver.check(cuDriverGetVersion())
        yield f"driver: CUDA {version // 1000}.{version % 1000 // 10}"
    for device in range(torch.cuda.device_count()):
        yield f"GPU {device}: {torch.cuda.get_device_name(device)}"
        try:
            target = device_target(device)
        except RuntimeError as error:
            yield f"  not supported: {error}"
        else:
            if target.gfx:
                yield f"  {target.gfx}: Triton compiles, caches and launches the kernels; CUDA C++ is not available"
            else:
                yield f"  to build for it elsewhere: --target sm_{target.arch} --sms {target.sms}"
            yield from (f"  {line}" for line in support(target))


def _cache() -> Iterator[str]:
    try:
        disk = store.default_store()
    except ValueError as error:
        yield f"cache: {error}"
        return
    if not disk.folders:
        yield "cache: off, by DGJIT_DISABLE_CACHE"
    for i, folder in enumerate(disk.folders):
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        writable = nearest.is_dir() and os.access(nearest, os.W_OK)
        use = "only read" if i else f"limit {disk.limit / 2**20:.0f} MiB" if writable else "cannot be written"
        yield f"cache: {folder} ({summary(store.entries(folder))}; {use})"


def run(args: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    print(f"torch-jit-ops: {__version__} in {Path(__file__).parents[1]}")
    print(f"python: {platform.python_version()} on {platform.platform()}")
    print(f"torch: {torch.__version__} ({toolkit})")
    print(*[f"{package}: {_version(package)}" for package in ("triton", "cuda-bindings")], sep="\n")
    print(*_gpus(), *_cache(), f"options: {get_options()}", sep="\n")
    for name in sorted(os.environ):
        if name.startswith(_VARIABLES):
            print(f"{name}={os.environ[name]}")
    return 0
