"""Turns kernels into PyTorch ops. Knows nothing of GEMM.

A call goes `op` -> `dispatch` -> `plan` -> `driver`; a kernel that is not loaded yet comes from
`binaries`, which asks `store` and then `_triton`.
"""

from .arguments import Constant, Counters, Int, Packed, TensorMap
from .autograd import Gradient
from .launch import Launch
from .op import JitOp, jit_op
from .settings import Options, get_options
from .spec import TensorSpec
from .target import Target

__all__ = [
    "Constant",
    "Counters",
    "Gradient",
    "Int",
    "JitOp",
    "Launch",
    "Options",
    "Packed",
    "Target",
    "TensorMap",
    "TensorSpec",
    "get_options",
    "jit_op",
]
