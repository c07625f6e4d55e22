"""FP8 data with scales: the checks, and quantising and dequantising in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..planning.problem import BLOCK
from ..planning.quantize import WHOLE
from ..runtime.autograd import is_differentiated
from .activations import GATED
from .checks import FLOATS, check_broadcasts, check_dtype, known, require, surely

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALES = (*FLOATS, torch.float8_e8m0fnu)


def blocks_in(extent: int) -> int:
    return (extent + BLOCK - 1) // BLOCK


def _is_one_of(size: int, options: Sequence[int]) -> Any:
    """A match that is known already comes first: trying the other options would put a guard on M."""
    matches = [size == option for option in reversed(options)]
    return any(map(known, matches)) or any(map(surely, matches)) or matches[0]


def check_scale(name: str, scale: Tensor | None, operand: Tensor, k_dim: int | None = -1) -> None:
    """`k_dim` is the operand's K dimension, which never has a scale for each element."""
    if scale is None:
        raise ValueError(f"{name} is None; expected the scale of a {operand.dtype} tensor")
    check_dtype(name, scale.dtype, SCALES)
    if scale.dim() == 0:
        return
    dims = range(-min(operand.dim(), 2), 0)
    allowed = [
        (1, blocks_in(operand.shape[d]), *[operand.shape[d]] * (k_dim is None or (d != k_dim and len(dims) > 1)))
        for d in dims
    ]

    def message() -> str:
        sizes = ", ".join(" or ".join(dict.fromkeys(map(str, sizes))) for sizes in allowed)
        return f"{name} has shape {list(scale.shape)}; expected [] or [..., {sizes}] for data of {list(operand.shape)}"

    require(len(dims) <= scale.dim() <= operand.dim(), message)
    for dim, sizes in zip(dims, allowed, strict=True):
        size = scale.shape[dim]
        require(_is_one_of(size, sizes), message)
    check_broadcasts(f"the batch of {name}", scale.shape[:-2], operand.shape[:-2])


def check_no_scale(name: str, scale: Tensor | None, operand: Tensor) -> None:
    if scale is not None:
        raise ValueError(
            f"{name} is given; expected None, since only FP8 tensors have scales and this one is {operand.dtype}"
        )


def check_gated_blocks(name: str, scale: Tensor, weight: Tensor, n_dim: int, activation: str | None) -> None:
    if activation not in GATED or scale.dim() < 2:
        return
    cols, count = weight.shape[n_dim], scale.shape[n_dim]
    require(
        surely(count == 1) or surely(count == cols) or cols % (2 * BLOCK) == 0,
        lambda: (
            f"{name} has blocks of 128 over gate and up halves of {cols // 2}, which is ambiguous; expected "
            "halves that are multiples of 128. Pass the two to gated_linear, or to moe as [E, 2, I, H]"
        ),
    )


def refuse_gradients(**constants: Tensor | None) -> None:
    for name, tensor in constants.items():
        if tensor is not None and is_differentiated(tensor):
            raise RuntimeError(
                f"{name} is being differentiated, but FP8 data and scales are constants to autograd; detach it, "
                "or train a 16- or 32-bit weight through fp8_linear"
            )


def dequantize(data: Tensor, scale: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return `data * scale` in `dtype`, the inverse of `quantize`. The scale's shape gives its blocks."""
    check_dtype("data", data.dtype, FP8)
    check_dtype("dtype", dtype, (*FLOATS, torch.float64))
    if not isinstance(scale, Tensor):
        raise TypeError(f"scale is a {type(scale).__name__}; expected a tensor")
    check_scale("scale", scale, data, None)
    wide = torch.promote_types(dtype, torch.float32)
    scale = scale.float().to(wide)
    for dim in range(-min(scale.dim(), 2), 0):
        if not (surely(scale.shape[dim] == data.shape[dim]) or surely(scale.shape[dim] == 1)):
            scale = scale.repeat_interleave(BLOCK, dim).narrow(dim, 0, data.shape[dim])
    return (data.to(wide) * scale).to(dtype)


def quantize_reference(
    x: Tensor, block: Sequence[int], dtype: torch.dtype = torch.float8_e4m3fn, power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    """`x` has at least two dimensions."""
    *batch, rows, cols = x.shape
    height, width = [
        max(extent, 1) if size == WHOLE else size for extent, size in zip((rows, cols), block, strict=True)
    ]
    down, across = [
        1 if size == WHOLE else -(-extent // size) for extent, size in zip((rows, cols), block, strict=True)
    ]
    padded = functional.pad(x.float(), (0, across * width - cols, 0, down * height - rows))
    blocks = padded.reshape(*batch, down, height, across, width)
    largest = blocks.abs().amax((-3, -1), keepdim=True)
    scale = (largest / torch.finfo(dtype).max).clamp_min(torch.finfo(torch.float32).tiny)
    if power_of_two:
        rounded = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        scale = torch.where(scale.isfinite(), rounded, scale)
    return (blocks / scale).reshape(padded.shape)[..., :rows, :cols].to(dtype), scale[..., 0, :, 0]


def through_fp8(x: Tensor, block: Sequence[int]) -> Tensor:
    """`x` in fp32 as a product sees it, once it is quantised in `block`s."""
    return dequantize(*quantize_reference(torch.atleast_2d(x), block)).reshape(x.shape)
