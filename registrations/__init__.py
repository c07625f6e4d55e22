"""The ops under `torch.ops.dgjit`: one module for each family, which importing this package registers."""

from . import gated_linear, gemm

__all__ = ["gated_linear", "gemm"]
