"""One kernel launch, described without data and without a GPU."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .arguments import Packed, Type

MAX_GRID = (2**31 - 1, 65535, 65535)


class Variant(NamedTuple):
    """A kernel with all that shapes its binary, except the GPU."""

    kernel: Any
    arguments: Type
    constants: tuple[tuple[str, type, Hashable], ...]
    num_warps: int
    num_stages: int
    maxnreg: int | None


@dataclass(init=False, slots=True)
class Launch:
    """A call of a `@triton.jit` or `@gluon.jit` function on `grid` blocks.

    `args` fill the kernel's leading parameters, and further keywords are its `constexpr` ones.
    With `dependent`, it may start before the previous kernel ends (sm_90 and newer), so it must
    call `gdc_wait` before it touches global memory.
    """

    variant: Variant
    grid: tuple[int, ...]
    args: Packed
    dependent: bool

    def __init__(
        self,
        kernel: Any,
        grid: int | tuple[int, ...],
        args: tuple[Any, ...],
        *,
        num_warps: int = 4,
        num_stages: int = 3,
        maxnreg: int | None = None,
        dependent: bool = False,
        **constants: Hashable,
    ) -> None:
        self.grid = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[:3]
        if self.grid[0] > MAX_GRID[0] or self.grid[1] > MAX_GRID[1] or self.grid[2] > MAX_GRID[2]:
            raise ValueError(f"grid is {self.grid}; CUDA allows at most {MAX_GRID}")
        self.args, self.dependent = Packed(args), dependent
        typed = tuple([(name, type(value), value) for name, value in constants.items()])
        self.variant = Variant(kernel, self.args.type, typed, num_warps, num_stages, maxnreg)
