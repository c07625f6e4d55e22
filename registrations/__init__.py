"""The ops under `torch.ops.dgjit`: one module for each family, which importing this package registers."""

from . import fp8_linear, gated_linear, gemm, quantize, scaled_gemm

__all__ = ["fp8_linear", "gated_linear", "gemm", "quantize", "scaled_gemm"]
