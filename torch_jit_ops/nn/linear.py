"""Linear layers."""

import math

import torch
from torch import Tensor, nn

from ..registrations.checks import FLOATS, check_dtype
from ._calls import is_plain_fp32, member
from ._storage import Weights

_gemm = torch.ops.dgjit.gemm.default
_fp8_linear = torch.ops.dgjit.fp8_linear.default


def _run_fp8(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    if is_plain_fp32(x):
        return _fp8_linear(x.bfloat16(), weight, scale, bias).float()
    return _fp8_linear(x, weight, scale, bias)


class Linear(Weights, nn.Linear):
    """`torch.nn.Linear` on `gemm`. It also loads an FP8 `weight` with its `weight_scale_inv`, by dequantising."""

    def forward(self, input: Tensor) -> Tensor:  # noqa: A002
        # Unlike `t()`, `mT` takes a DTensor parameter in inference mode.
        return _gemm(input, member(self, "weight").mT, member(self, "bias"))


class FP8Linear(Weights, nn.Linear):
    """`torch.nn.Linear` on `fp8_linear`. An fp32 input is rounded to bf16, and gives an fp32 result.

    By default it holds a frozen e4m3 `weight` and the fp32 `weight_scale_inv` of its 128x128 blocks, which casts
    of the module leave alone. `dtype` is the bias's. The input and the bias still get gradients.
    With `trainable`, it holds a `weight` in `dtype` and no scale, and all three products of training are in FP8.
    Either kind loads the other's state dict.
    """

    weight_scale_inv: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        trainable: bool = False,
    ) -> None:
        check_dtype("dtype", dtype or torch.get_default_dtype(), FLOATS)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.register_buffer("weight_scale_inv", None)
        self._set_fp8(not trainable)

    @property
    def trainable(self) -> bool:
        return self.weight_scale_inv is None

    def reset_parameters(self) -> None:
        self._initialize("weight", lambda weight: nn.init.kaiming_uniform_(weight, a=math.sqrt(5)))
        if self.bias is not None:
            bound = self.in_features**-0.5 if self.in_features else 0
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:  # noqa: A002
        return _run_fp8(input, member(self, "weight"), member(self, "weight_scale_inv"), member(self, "bias"))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, trainable={self.trainable}"


class AdoptedConv1D(Weights):
    """Goes before a `Conv1D`. It holds no FP8 data: peft and checkpoints need `[K, N]`, and FP8 needs `[N, K]`."""

    trains_in_fp8 = False

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = member(self, "weight"), member(self, "bias")
        return _run_fp8(x, weight.mT, None, bias) if self.trains_in_fp8 else _gemm(x, weight, bias)
