"""`quantize`. Its results are constants to autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..planning.problem import BLOCK, fold_rows
from ..planning.quantize import WHOLE, Quantized, plan_quantize
from ..runtime import Launch, TensorSpec
from .checks import FLOATS, check_dtype, check_operand, surely
from .definition import define
from .scales import FP8, blocks_in, quantize_reference


def allocate(x: Tensor, block: Sequence[int], dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    """Data and scales as a product reads them fastest, taking the longer side of a block for K.

    Data runs along K. A step of K has its scales side by side, over the whole batch.
    """
    rank, sizes = x.dim(), block[-x.dim() :]
    counts = [
        1 if size == WHOLE else n if size == 1 else blocks_in(n) for n, size in zip(x.shape[-2:], sizes, strict=True)
    ]
    data_order = scale_order = list(range(rank))
    if rank > 1:
        follows_x = surely(x.stride(-2) == 1) and not surely(x.stride(-1) == 1) and not surely(x.shape[-2] == 1)
        if (block[1] == 1) if (block[0] == 1) != (block[1] == 1) else follows_x:
            data_order = [*range(rank - 2), rank - 1, rank - 2]
        if tuple(block) == (1, BLOCK):
            scale_order = [rank - 1, *range(rank - 1)]
    data = torch.empty_permuted(x.shape, data_order, dtype=dtype, device=x.device)
    return data, torch.empty_permuted((*x.shape[:-2], *counts), scale_order, dtype=torch.float32, device=x.device)


def _output(
    x: Tensor, block: Sequence[int], *, dtype: torch.dtype | None = None, power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    check_operand("x", x, FLOATS)
    if len(block) != 2 or any(size not in (1, BLOCK, WHOLE) for size in block):
        raise ValueError(f"block is {tuple(block)}; expected (rows, cols), each 1, 128 or -1")
    check_dtype("dtype", dtype or FP8[0], FP8)
    return allocate(x, block, dtype or FP8[0])


def _reference(out: tuple[Tensor, Tensor], x: Tensor, block: Sequence[int], *, power_of_two: bool, **_: Any) -> None:
    for target, value in zip(
        out, quantize_reference(torch.atleast_2d(x), block, out[0].dtype, power_of_two), strict=True
    ):
        target.copy_(value.reshape(target.shape))


@define("dgjit::quantize", output=_output, reference=_reference)
def quantize(
    out: tuple[TensorSpec, TensorSpec], x: TensorSpec, block: Sequence[int], *, power_of_two: bool, **_: Any
) -> list[Launch]:
    x, data, scale = [spec if len(spec.shape) > 1 else spec.unsqueeze(0) for spec in (x, *out)]
    if block[0] == 1 and len(x.shape) > 2:
        x, data, scale = fold_rows([x, data, scale])
    return plan_quantize(x, [Quantized(data, scale, (block[0], block[1]))], power_of_two)


def _vmap(_: Any, dims: Sequence[int], x: Tensor, block: Sequence[int], **keywords: Any) -> Any:
    x = x.movedim(dims[0], 0)
    return quantize(x, block if x.dim() > 2 else (1, block[1]), **keywords), (0, 0)


quantize.register_constant()
quantize.register_vmap(_vmap)
