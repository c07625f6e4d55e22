"""PyTorch's FP8 tensors do not survive plain `pickle`, so a layer's FP8 weights travel as bytes."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..registrations.scales import FP8


def _from_bytes(data: Tensor, dtype: torch.dtype, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(data.view(dtype), requires_grad)


class _Packed:
    def __init__(self, weight: nn.Parameter) -> None:
        self.weight = weight

    def __reduce__(self) -> Any:
        return _from_bytes, (self.weight.data.view(torch.uint8), self.weight.dtype, self.weight.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return copy.deepcopy(self.weight, memo)


# One for each weight, for as long as a pickler remembers it, so that tied weights stay tied.
_PACKED: weakref.WeakValueDictionary[int, _Packed] = weakref.WeakValueDictionary()


def packed(parameters: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _PACKED.setdefault(id(x), _Packed(x)) if type(x) is nn.Parameter and x.dtype in FP8 else x
        for name, x in parameters.items()
    }


def unpacked(parameters: dict[str, Any]) -> dict[str, Any]:
    """Only a shallow copy still has anything to unpack."""
    return {name: x.weight if isinstance(x, _Packed) else x for name, x in parameters.items()}
