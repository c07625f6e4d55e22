"""Plans made without running them, and the list of kernel configurations."""

from typing import NamedTuple

import torch

from torch_jit_ops.planning import choice, tiles
from torch_jit_ops.runtime import Counters, Target, TensorMap, TensorSpec

from .backends import OPS
from .strategies import E4M3

H100 = Target.named("sm_90")


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches(name, *args, target=H100, **keywords):
    """The launches of a call of `torch.ops.dgjit.<name>`."""
    (op,) = [op for op in OPS if op.name == f"dgjit::{name}"]
    args = op.signature.join(args, keywords)
    return op.plan(args, op.allocate(args), target).launches


def splits(planned):
    return any(isinstance(value, Counters) for launch in planned for value in launch.args.addressed)


def scratch_bytes(planned):
    values = [x.tensor if isinstance(x, TensorMap) else x for launch in planned for x in launch.args.addressed]
    return sum(memory.scratch_bytes for memory in {x.memory for x in values if isinstance(x, TensorSpec)})


class Configuration(NamedTuple):
    """A tile with the dtype of the `b` that it serves. With `quantizes`, `a` is bf16 beside an FP8 `b`."""

    tile: tiles.Tile
    dtype: torch.dtype
    quantizes: bool = False
    planes: bool = False  # fp32 on bf16 planes.

    @property
    def hopper(self):
        return isinstance(self.tile, tiles.HopperTile)

    @property
    def fp8(self):
        return self.dtype == E4M3

    def allows(self, gated=False, scales_each_col=False, transposed=False, plain=True):
        """Whether the planner may choose the tile for such a problem. A `plain` one is 16-bit and has no residual."""
        size, unit = 2 if self.planes and self.hopper else self.dtype.itemsize, 32 if transposed else 16
        traits = self.quantizes, gated, scales_each_col, False, min(self.tile.rows, 128), self.planes
        return self.tile in choice.candidates(choice.Kind(self.hopper, size, *traits, unit * plain, unit))

    def __str__(self):
        words = ["hopper" if self.hopper else "portable", str(self.dtype).removeprefix("torch.")]
        words += [f"{self.tile.rows}x{self.tile.cols}", *["quantizing"] * self.quantizes, *["planes"] * self.planes]
        return "-".join(words + (["sharing"] * self.tile.shares_sm if self.hopper else [f"{self.tile.stages}-stages"]))


_BY_SIZE = {1: E4M3, 2: torch.bfloat16, 4: torch.float32, 8: torch.float64}
HOPPER = [
    *[Configuration(tile, torch.bfloat16) for tile in tiles.HOPPER_16],
    *[Configuration(tile, E4M3) for tile in tiles.HOPPER_8],
    *[Configuration(tile, E4M3, True) for tile in tiles.HOPPER_QUANTIZING],
    *filter(Configuration.allows, [Configuration(tile, torch.float32, planes=True) for tile in tiles.HOPPER_16]),
]
PORTABLE = [
    *[Configuration(tile, _BY_SIZE[size]) for size, table in tiles.PORTABLE.items() for tile in table],
    *[Configuration(tile, E4M3, True) for tile in tiles.PORTABLE[1] if tile.rows <= choice.QUANTIZING_ROWS],
    *[Configuration(tile, torch.float32, planes=True) for tile in tiles.PORTABLE_PLANES],
]
