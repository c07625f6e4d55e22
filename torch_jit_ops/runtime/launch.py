"""One kernel launch, described without data and without a GPU."""

import math
import operator
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from .arguments import Packed, Type, kind_of
from .cuda_source import CudaKernel
from .store import Binary

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_THREADS, MAX_CLUSTER = (1024, 1024, 64), 16


class Variant(NamedTuple):
    """A kernel with all that shapes its binary, except the GPU."""

    kernel: Any
    arguments: Type
    constants: tuple[tuple[str, type, Hashable], ...]
    num_warps: int
    num_stages: int
    maxnreg: int | None
    num_ctas: int = 1

    def __hash__(self) -> int:
        """Triton's own hash of a kernel would parse all of its helpers."""
        return hash((getattr(self.kernel, "fn", self.kernel), self[1:]))


class Attributes(NamedTuple):
    """How a kernel is started. None of it changes the binary."""

    dependent: bool = False
    cluster: tuple[int, ...] | None = None
    shared_memory: int = 0  # Dynamic bytes beyond those that the compiler asks for.
    threads: tuple[int, ...] | None = None


class Compiler(Protocol):
    def identity(self, variant: Variant, arch: int) -> str: ...
    def compile_binary(self, variant: Variant, arch: int) -> Binary: ...
    def source(self, variant: Variant) -> str: ...
    def listings(self, variant: Variant, arch: int) -> dict[str, str]: ...


def compiler_of(variant: Variant) -> Compiler:
    """The module that compiles this kind of kernel. NVRTC is imported only by programs that use it."""
    if isinstance(variant.kernel, CudaKernel):
        from . import _nvrtc

        return _nvrtc
    from . import _triton

    return _triton


@dataclass(init=False, slots=True)
class Launch:
    """A call of a `@triton.jit` function, a `@gluon.jit` function or a `CudaKernel` on `grid` blocks.

    `args` fill the kernel's leading parameters, and further keywords are its compile-time constants.

    Args:
        threads: A `CudaKernel`'s block, in up to three dimensions. By default it is `32 * num_warps`.
        shared_memory: Bytes of dynamic shared memory, beyond those that Triton asks for.
        cluster: Blocks in a cluster, in up to three dimensions that divide the grid's (sm_90 and newer).
        num_ctas: Triton's option: each program of the grid is a cluster of this many blocks.
        dependent: The kernel may start before the previous one ends, so it must call `gdc_wait`
            (`griddepcontrol.wait`) before it touches global memory. Ignored below sm_90.
    """

    variant: Variant
    grid: tuple[int, ...]
    args: Packed
    attributes: Attributes

    def __init__(
        self,
        kernel: Any,
        grid: int | tuple[int, ...],
        args: tuple[Any, ...],
        *,
        num_warps: int = 4,
        num_stages: int = 3,
        maxnreg: int | None = None,
        num_ctas: int = 1,
        threads: int | tuple[int, ...] | None = None,
        shared_memory: int = 0,
        cluster: int | tuple[int, ...] | None = None,
        dependent: bool = False,
        **constants: Hashable,
    ) -> None:
        self.grid = (grid, 1, 1) if isinstance(grid, int) else (*grid, *(1,) * (3 - len(grid)))
        if len(self.grid) > 3 or self.grid[0] > MAX_GRID[0] or self.grid[1] > MAX_GRID[1] or self.grid[2] > MAX_GRID[2]:
            raise ValueError(f"grid is {self.grid}; CUDA allows at most {MAX_GRID}")
        self.args = Packed(args)
        typed = tuple([(name, kind_of(value), value) for name, value in constants.items()])
        self.variant = Variant(kernel, self.args.type, typed, num_warps, num_stages, maxnreg, num_ctas)
        if threads is None and cluster is None and type(shared_memory) is int and shared_memory >= 0 and num_ctas == 1:
            self.attributes = Attributes(dependent, None, shared_memory)
            return
        if type(shared_memory) is not int or shared_memory < 0:
            raise ValueError(f"shared_memory is {shared_memory!r}; expected a number of bytes")
        if threads is not None and not isinstance(kernel, CudaKernel):
            raise ValueError("threads is for a CudaKernel; give a Triton kernel num_warps")
        if num_ctas != 1 and (cluster is not None or isinstance(kernel, CudaKernel)):
            raise ValueError("num_ctas is how a Triton kernel makes its own clusters; give only cluster")
        if num_ctas not in (1, 2, 4, 8, 16):
            raise ValueError(f"num_ctas is {num_ctas!r}; expected 1, 2, 4, 8 or 16")
        cluster = _extents("cluster", cluster, (MAX_CLUSTER,) * 3)
        self.attributes = Attributes(dependent, cluster, shared_memory, _extents("threads", threads, MAX_THREADS))
        if cluster and any(map(operator.mod, self.grid, cluster)):
            checked_grid(grid, cluster)


def _extents(name: str, given: int | tuple[int, ...] | None, limits: tuple[int, ...]) -> tuple[int, ...] | None:
    """Three sizes within `limits`, whose product is within the first."""
    if given is None:
        return None
    if type(given) is int and 0 < given <= limits[0]:
        return given, 1, 1
    sizes = tuple(given) if isinstance(given, tuple | list) else (given,)
    within = all(type(size) is int and 0 < size <= limit for size, limit in zip(sizes, limits, strict=False))
    if not (within and 0 < len(sizes) <= 3 and math.prod(sizes) <= limits[0]):
        raise ValueError(f"{name} is {given!r}; expected up to three sizes within {limits}, and {limits[0]} in all")
    return (*sizes, 1, 1)[:3]


def checked_grid(grid: int | tuple[int, ...], cluster: tuple[int, ...] | None) -> tuple[int, ...]:
    """The grid in three dimensions."""
    sizes = (grid, 1, 1) if isinstance(grid, int) else (*grid, *[1] * (3 - len(grid)))
    if len(sizes) > 3 or not all(0 <= size <= limit for size, limit in zip(sizes, MAX_GRID, strict=True)):
        raise ValueError(f"grid is {grid}; CUDA allows at most {MAX_GRID}")
    if cluster and any(size % blocks for size, blocks in zip(sizes, cluster, strict=True)):
        raise ValueError(f"grid is {sizes}; expected a multiple of the cluster, {cluster}")
    return sizes
