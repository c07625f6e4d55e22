"""Turns kernels into PyTorch ops. Knows nothing of GEMM.

A call goes `op` -> `dispatch` -> `plan` -> `driver`; a kernel that is not loaded yet comes from
`binaries`, which asks `store` and then `_triton` or `_nvrtc`. On ROCm, `via_triton` takes the place of all three.
"""

from .arguments import Constant, Counters, Int, Packed, TensorMap, register_adapter
from .autograd import Gradient
from .cuda_source import CudaKernel
from .launch import Launch
from .op import JitOp, jit_op
from .settings import Options, get_options
from .spec import TensorSpec
from .standalone import CompiledKernel, LoadedKernel, compile_kernel
from .target import Target

__all__ = [
    "CompiledKernel",
    "Constant",
    "Counters",
    "CudaKernel",
    "Gradient",
    "Int",
    "JitOp",
    "Launch",
    "LoadedKernel",
    "Options",
    "Packed",
    "Target",
    "TensorMap",
    "TensorSpec",
    "compile_kernel",
    "get_options",
    "jit_op",
    "register_adapter",
]
