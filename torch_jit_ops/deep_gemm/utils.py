"""DeepGEMM's settings, layout helpers and casts. The products take any layout, and need none of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..registrations.checks import check_dtype
from ..registrations.groups import check_rank
from ..runtime.settings import get_options, set_options
from .operands import check_blocks

__all__ = [
    "align",
    "ceil_div",
    "get_k_alignment_for_contiguous_layout",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_tensor",
    "get_num_sms",
    "get_pdl",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_token_cast_to_fp8",
    "set_mk_alignment_for_contiguous_layout",
    "set_num_sms",
    "set_pdl",
    "transform_sf_into_required_layout",
]

_ALIGNMENT, _TMA_BYTES, _LEAST_AMAX = 128, 16, 1e-4


@dataclass
class _Settings:
    alignment: int = _ALIGNMENT
    pdl: bool = False


_settings = _Settings()


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    """`x` rounded up to a multiple of `y`."""
    return x + -x % y


def get_mk_alignment_for_contiguous_layout() -> int:
    """The number of rows at whose multiples the groups of a contiguous layout start."""
    return _settings.alignment


get_m_alignment_for_contiguous_layout = get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """Any positive number will do; 1 means no padding."""
    if type(new_value) is not int or new_value < 1:
        raise ValueError(f"new_value is {new_value!r}; expected a positive integer")
    _settings.alignment = new_value


def get_theoretical_mk_alignment_for_contiguous_layout(expected_m: int | None = None) -> int:
    """128, as DeepGEMM answers on Hopper."""
    return _ALIGNMENT


def get_num_sms() -> int:
    """The SMs that the products plan for."""
    return get_options().max_sms or torch.cuda.get_device_properties().multi_processor_count


def set_num_sms(new_num_sms: int) -> None:
    """Set the option `max_sms`, which holds for all of this library's ops. 0 is every SM."""
    set_options(max_sms=new_num_sms or None)


def get_pdl() -> bool:
    return _settings.pdl


def set_pdl(new_enable_pdl: bool) -> None:
    """Only `get_pdl` sees this. The kernels use dependent launches wherever the GPU has them."""
    _settings.pdl = bool(new_enable_pdl)


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """`x` elements, rounded up to a multiple of 16 bytes."""
    if element_size < 1 or _TMA_BYTES % element_size:
        raise ValueError(f"element_size is {element_size}; expected a divisor of {_TMA_BYTES}")
    return align(x, _TMA_BYTES // element_size)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The scales with each column contiguous and starting on 16 bytes: `sf` itself, if it is so already."""
    check_dtype("sf", sf.dtype, (torch.float32,))
    check_rank("sf", sf, "M, blocks", "G, M, blocks")
    height = get_tma_aligned_size(sf.shape[-2], sf.element_size())
    strides = (height * sf.shape[-1], 1, height)[-sf.dim() :]
    if sf.stride() == strides:
        return sf
    return sf.new_empty((*sf.shape[:-2], sf.shape[-1], height)).mT[..., : sf.shape[-2], :].copy_(sf)


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
) -> Tensor:
    """The scales of `[mn, k]` data as DeepGEMM lays them out on Hopper. `is_sfa` picks from a recipe of three."""
    if len(recipe) == 3:
        if is_sfa is None:
            raise ValueError(f"is_sfa is None; expected True or False, to pick a's or b's blocks from {tuple(recipe)}")
        recipe = recipe[0 if is_sfa else 1], recipe[2]
    check_dtype("sf", sf.dtype, (torch.float32,))
    check_blocks("sf", sf, (mn, k) if num_groups is None else (num_groups, mn, k), recipe)
    return get_mn_major_tma_aligned_tensor(sf) if recipe[0] == 1 else sf


def _cast(x: Tensor, height: int, width: int, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """In plain PyTorch, for DeepGEMM's bits: `quantize` is faster, but has a lower floor for its scales."""
    check_rank("x", x, "rows, cols")
    (rows, cols), fp8 = x.shape, torch.float8_e4m3fn
    padded = functional.pad(x.float(), (0, -cols % width, 0, -rows % height))
    blocks = padded.reshape(ceil_div(rows, height), height, ceil_div(cols, width), width)
    scale = blocks.abs().amax((1, 3)).clamp_min(_LEAST_AMAX) / torch.finfo(fp8).max
    if use_ue8m0:
        fraction = torch.frexp(scale).mantissa  # In [0.5, 1), and 0.5 for a power of two.
        scale = torch.where(fraction == 0.5, scale, scale / fraction)
    data = (blocks * scale.reciprocal()[:, None, :, None]).reshape(padded.shape)[:rows, :cols]
    return data.contiguous().to(fp8), scale.contiguous()


def per_token_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """e4m3 data, and `max(amax, 1e-4) / 448` for each `1 x gran_k` block, up to a power of two with `use_ue8m0`."""
    return _cast(x, 1, gran_k, use_ue8m0)


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """`per_token_cast_to_fp8` for blocks of `gran_k x 1`."""
    return _cast(x, gran_k, 1, use_ue8m0)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """`per_token_cast_to_fp8` for blocks of `gran_k x gran_k`."""
    return _cast(x, gran_k, gran_k, use_ue8m0)
