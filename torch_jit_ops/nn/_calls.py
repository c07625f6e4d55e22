"""What the layers do on every call, where host time counts."""

from typing import Any

import torch
from torch import Tensor, nn


def member(module: nn.Module, name: str) -> Any:
    """`getattr` for a parameter or a buffer, several times faster than through `Module.__getattr__`."""
    if name in module._parameters:
        return module._parameters[name]
    return module._buffers[name] if name in module._buffers else getattr(module, name)


def is_plain_fp32(x: Tensor) -> bool:
    """FP8 products take 16-bit inputs, so a layer casts fp32 ones unless autocast will."""
    return x.dtype is torch.float32 and (x.is_meta or not torch.is_autocast_enabled(x.device.type))
