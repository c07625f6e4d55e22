"""The ops under `torch.ops.dgjit`: one module for each family, which importing this package registers."""

from . import (
    fp8_linear,
    gate_gradients,
    gated_linear,
    gemm,
    grouped_gemm,
    masked_gemm,
    moe,
    quantize,
    routing,
    scaled_gemm,
    sharding,
    sibling_linears,
)

sharding.register()

__all__ = [
    "fp8_linear",
    "gate_gradients",
    "gated_linear",
    "gemm",
    "grouped_gemm",
    "masked_gemm",
    "moe",
    "quantize",
    "routing",
    "scaled_gemm",
    "sibling_linears",
]
