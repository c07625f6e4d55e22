"""What planning and compiling need to know of a GPU, whether or not it is present."""

import functools
from typing import Any, NamedTuple

import torch

KIB = 1024


class Target(NamedTuple):
    """A GPU model: its compute capability (90 for sm_90), SM count and shared memory per block.

    An AMD GPU has its name in `gfx`, and is planned for like sm_80: plain Triton, and no FP8.
    """

    arch: int
    sms: int
    shared_memory: int
    gfx: str = ""

    @staticmethod
    def amd(gfx: str, sms: int) -> "Target":
        return Target(80, sms, 64 * KIB, gfx)

    @staticmethod
    def named(name: str) -> "Target":
        """A typical GPU of an architecture such as "sm_90", for building without one."""
        if name not in _TYPICAL:
            raise ValueError(f"target is {name!r}; expected one of {', '.join(_TYPICAL)}")
        return Target(int(name.removeprefix("sm_")), *_TYPICAL[name])


_TYPICAL = {
    "sm_80": (108, 163 * KIB),
    "sm_86": (84, 99 * KIB),
    "sm_89": (128, 99 * KIB),
    "sm_90": (132, 227 * KIB),
    "sm_100": (148, 227 * KIB),
    "sm_120": (170, 99 * KIB),
    "sm_121": (48, 99 * KIB),
}


@functools.cache
def device_target(device: int) -> Target:
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target.amd(gpu.gcnArchName.partition(":")[0], gpu.multi_processor_count)
    if gpu.major < 8:
        raise RuntimeError(f"{gpu.name} is sm_{gpu.major}{gpu.minor}; torch_jit_ops needs sm_80 (Ampere) or newer")
    return Target(10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
