"""A compiled kernel used alone: no op, no plan cache, and a load of its own that can be undone."""

import functools
import math
import threading
import time
from typing import Any

import torch
from cuda.bindings import driver as cuda

from . import binaries, cubin, driver
from .arguments import Packed
from .launch import Launch, checked_grid, compiler_of
from .standalone_arguments import check_call, describe, parameter_block
from .target import Target, device_target


def compile_kernel(
    kernel: Any, args: tuple[Any, ...], *, target: Target | str | None = None, **options: Any
) -> "CompiledKernel":
    """Compile a Triton, Gluon or CUDA C++ kernel for arguments like `args`, whose tensors may be meta tensors.

    `target` is the current GPU by default; with a name such as "sm_90" none is needed. `options` are
    `Launch`'s keywords, constants included. Only an `Int` promises the compiler that a number is a multiple.
    """
    if target is None:
        if not torch.cuda.is_available():
            raise RuntimeError("there is no GPU to compile for; name one, as in target='sm_90'")
        target = device_target(torch.cuda.current_device())
    elif isinstance(target, str):
        target = Target.named(target)
    if target.gfx:
        raise NotImplementedError(f"this GPU is {target.gfx}; on ROCm, call a Triton kernel directly or through jit_op")
    return CompiledKernel(Launch(kernel, (0, 0, 0), describe(tuple(args), target, []), **options), target)


class CompiledKernel:
    """A kernel's binary for one GPU model. Made by `compile_kernel`.

    `shared_memory` is a block's bytes, static and dynamic. `compile_seconds` is the time that getting the binary
    took, which is short if a cache had it.
    """

    def __init__(self, launch: Launch, target: Target) -> None:
        self.variant, self.attributes, self.target = launch.variant, launch.attributes, target
        start = time.perf_counter()
        self.binary = binaries.binary(launch.variant, target)
        self.compile_seconds = time.perf_counter() - start
        driver.check_attributes(self.binary, target, self.attributes)
        self.name, self.cubin = self.binary.name, self.binary.cubin
        self.threads = math.prod(self.attributes.threads or (self.binary.threads,))
        self.dynamic_shared_memory = driver.dynamic_shared_memory(self.binary, self.attributes)
        self.shared_memory = self.binary.static_shared_memory + self.dynamic_shared_memory

    @property
    def source(self) -> str:
        return compiler_of(self.variant).source(self.variant)

    @functools.cached_property
    def ir(self) -> dict[str, str]:
        """The text of each of the compiler's stages, by name. The cache keeps none, so this compiles again."""
        return compiler_of(self.variant).listings(self.variant, self.target.arch)

    @property
    def ptx(self) -> str:
        return self.ir["ptx"]

    @property
    def registers(self) -> int:
        """For each thread."""
        return cubin.registers(self.cubin, self.name)

    def load(self, device: torch.device | str | int = "cuda") -> "LoadedKernel":
        """Load the kernel on a GPU of the architecture that it was compiled for."""
        place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if place.type != "cuda":
            raise ValueError(f"device is {place}; expected a CUDA device")
        return LoadedKernel(self, torch.cuda.current_device() if place.index is None else place.index)


class LoadedKernel:
    """A compiled kernel on one device, until `unload`. Calls from any thread are safe."""

    def __init__(self, compiled: CompiledKernel, device: int) -> None:
        self.compiled, self.device, self._target = compiled, torch.device("cuda", device), device_target(device)
        self._title = compiled.variant.kernel.__name__
        if self._target.arch != compiled.target.arch:
            raise ValueError(
                f"{self.device} is sm_{self._target.arch}; {self._title} was compiled for sm_{compiled.target.arch}"
            )
        self._lock, self._captured = threading.Lock(), False
        with torch.cuda.device(device):
            driver.activate(device)
            start = time.perf_counter()
            function = driver.load_binary(compiled.binary, compiled.variant.arguments, self._target)
            self.load_seconds = time.perf_counter() - start
        self._function: driver.Function | None = function

    def __call__(self, grid: int | tuple[int, ...], *args: Any, stream: torch.cuda.Stream | int | None = None) -> None:
        """Launch on `stream`, by default the device's current one. The caller keeps the tensors alive and in order."""
        tensors: list[torch.Tensor] = []
        packed = Packed(describe(args, self._target, tensors))
        check_call(self.compiled.variant, self.device, packed.type, tensors)
        grid = checked_grid(grid, self.compiled.attributes.cluster)
        if stream is None:
            stream = torch.cuda.current_stream(self.device)
        if not isinstance(stream, int):
            if stream.device != self.device:
                raise ValueError(f"stream is on {stream.device}; expected {self.device}")
            stream = int(stream.cuda_stream)
        with self._lock, torch.cuda.device(self.device):
            function = self._activated()
            if 0 not in grid:
                _memory, header = parameter_block(function, packed, tensors)
                config = driver.launch_config(function, grid, stream, self.compiled.attributes)
                self._captured |= driver.is_capturing(stream)
                driver.check(cuda.cuLaunchKernelEx(config, function.handle, 0, header))

    @property
    def occupancy(self) -> int:
        """How many blocks fit on one SM at a time."""
        with self._lock, torch.cuda.device(self.device):
            return driver.occupancy(self._activated(), self.compiled.threads, self.compiled.dynamic_shared_memory)

    def unload(self) -> None:
        """Wait for the device and free the kernel's code. Refused if a CUDA graph has captured the kernel."""
        with self._lock, torch.cuda.device(self.device):
            if self._function is None:
                return
            if self._captured:
                raise RuntimeError(f"{self._title} was captured in a CUDA graph, which may still run it")
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(f"unloading {self._title} waits for the device, which would break the graph capture")
            function = self._activated()
            torch.cuda.synchronize(self.device)
            driver.check(cuda.cuLibraryUnload(function.library))
            self._function = None

    def _activated(self) -> driver.Function:
        if self._function is None:
            raise RuntimeError(f"{self._title} was unloaded; load it again")
        driver.activate(self.device.index)
        return self._function
