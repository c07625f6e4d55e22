"""JIT-compiled GPU kernels as PyTorch ops. Importing registers `torch.ops.dgjit`, and touches no GPU."""

from . import nn as nn  # Not in `__all__`, where a star import would hide `torch.nn`.
from .integrations import _hooks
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
from .runtime import (
    CompiledKernel,
    Constant,
    Counters,
    CudaKernel,
    Gradient,
    Int,
    JitOp,
    Launch,
    LoadedKernel,
    Target,
    TensorMap,
    TensorSpec,
    compile_kernel,
    jit_op,
    register_adapter,
)
from .runtime.binaries import cache_info
from .runtime.settings import get_options, options, set_options
from .warming import Layer, warmup

__version__ = "0.1.0"

_hooks.install()

__all__ = [
    "CompiledKernel",
    "Constant",
    "Counters",
    "CudaKernel",
    "Gradient",
    "Int",
    "JitOp",
    "Launch",
    "Layer",
    "LoadedKernel",
    "Target",
    "TensorMap",
    "TensorSpec",
    "cache_info",
    "compile_kernel",
    "dequantize",
    "fp8_linear",
    "gated_linear",
    "gemm",
    "gemm_out",
    "get_options",
    "grouped_gemm",
    "grouped_gemm_out",
    "jit_op",
    "masked_gemm_out",
    "moe",
    "options",
    "quantize",
    "register_adapter",
    "scaled_gemm",
    "scaled_gemm_out",
    "set_options",
    "warmup",
]
