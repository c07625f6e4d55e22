"""JIT-compiled GPU kernels as PyTorch ops. Importing registers `torch.ops.dgjit`, and touches no GPU."""

from .ops import (
    fp8_linear,
    gated_linear,
    gemm,
    gemm_out,
    grouped_gemm,
    grouped_gemm_out,
    masked_gemm_out,
    moe,
    quantize,
    scaled_gemm,
    scaled_gemm_out,
)
from .registrations.scales import dequantize
from .runtime.binaries import cache_info
from .runtime.settings import get_options, options, set_options
from .warming import Layer, warmup

__version__ = "0.1.0"

__all__ = [
    "Layer",
    "cache_info",
    "dequantize",
    "fp8_linear",
    "gated_linear",
    "gemm",
    "gemm_out",
    "get_options",
    "grouped_gemm",
    "grouped_gemm_out",
    "masked_gemm_out",
    "moe",
    "options",
    "quantize",
    "scaled_gemm",
    "scaled_gemm_out",
    "set_options",
    "warmup",
]
