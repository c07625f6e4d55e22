"""The ops of `torch.ops.dgjit` as typed, documented functions."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from . import registrations  # noqa: F401  Defines the ops.

GatedActivation = Literal["swiglu", "geglu", "geglu_tanh"]
Activation = Literal["relu", "relu2", "gelu", "gelu_tanh", "silu", GatedActivation]

_ops = torch.ops.dgjit


def gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `activation(a @ b + bias) + residual`, accumulated in fp32 (fp64 for fp64) and rounded once.

    `a @ b` follows `torch.matmul`: vectors, batches, broadcasting, any strides and empty dimensions.
    A linear layer is `gemm(x, weight.t(), bias)`. fp32 follows PyTorch's matmul precision setting.

    Args:
        a: `[..., M, K]` in bf16, fp16, fp32 or fp64.
        b: `[..., K, N]` in the same dtype.
        bias: `[N]`, which may be fp32.
        residual: Broadcasts to the result, and may be fp32.
        activation: A gated one takes the first N/2 columns for the gate, and gives N/2 columns.
        out_dtype: By default the promotion of `a`'s and `residual`'s dtypes.
    """
    return _ops.gemm.default(a, b, bias, residual, activation=activation, out_dtype=out_dtype)


def gemm_out(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation | None = None,
) -> None:
    """Write `gemm`'s result into `out`, which may be a strided view. There is no gradient.

    `residual` may be `out` itself, which accumulates. Any other input that overlaps `out` is copied first.
    """
    _ops.gemm_out.default(out, a, b, bias, residual, activation=activation)


def gated_linear(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    gate_scale: Tensor | None = None,
    up_scale: Tensor | None = None,
    *,
    activation: GatedActivation = "swiglu",
) -> Tensor:
    """Return `f(x @ w_gate.T) * (x @ w_up.T)` for `x [..., K]` and two weights `[N, K]`, in one product.

    `f` is SiLU for "swiglu" and GELU for the others. FP8 weights come with their scales, and then
    `x` is quantised as in `fp8_linear`.
    """
    return _ops.gated_linear.default(x, w_gate, w_up, gate_scale, up_scale, activation=activation)


def quantize(
    x: Tensor, block: Sequence[int], *, dtype: torch.dtype | None = None, power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    """Return FP8 data and fp32 scales with `x ≈ data * scale`, laid out as `scaled_gemm` reads them fastest.

    A block's scale is its largest magnitude over the format's largest value, and at least 2^-126.
    A block of zeros stays zero, and one with a NaN or an infinity dequantises to NaN.
    The results are constants to autograd.

    Args:
        x: bf16, fp16 or fp32. A vector counts as one row.
        block: `(rows, cols)` over the last two dimensions, each 1, 128, or -1 for the whole extent.
        dtype: `torch.float8_e4m3fn`, the default, or `torch.float8_e5m2`.
        power_of_two: Round each scale up to a power of two before it is used.
    """
    return _ops.quantize.default(x, block, dtype=dtype, power_of_two=power_of_two)


def scaled_gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`gemm` of FP8 operands whose real values are `data * scale`. The result is bf16 by default.

    A scale is laid out like its operand, and its shape gives the block: along K it has size 1 or
    `ceil(K / 128)`, and along M or N it may also have the extent itself. A 0-d scale covers the tensor.
    A checkpoint's weight `[N, K]` goes in as `weight.t()` with `scale.t()`. Only `bias` and `residual`
    have gradients.
    """
    return _ops.scaled_gemm.default(a, b, a_scale, b_scale, bias, residual, activation=activation, out_dtype=out_dtype)


def scaled_gemm_out(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation | None = None,
) -> None:
    """Write `scaled_gemm`'s result into `out`, by the rules of `gemm_out`."""
    _ops.scaled_gemm_out.default(out, a, b, a_scale, b_scale, bias, residual, activation=activation)


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation | None = None,
) -> Tensor:
    """Return `activation(x @ weight.T + bias) + residual` in `x`'s dtype, with the product in FP8.

    The 16-bit `x [..., K]` is quantised in 1x128 blocks. An FP8 `weight [N, K]` comes with its scale and
    is a constant, while `x` still gets its gradient. A 16- or 32-bit weight takes no scale and is
    quantised in 128x128 blocks; then both gradients are FP8 products too, and `x` is saved in FP8.
    """
    return _ops.fp8_linear.default(x, weight, weight_scale, bias, residual, activation=activation)


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A product for each of up to 4,096 groups, whose cumulative ends `offsets [G]` stay on the device.

    `a [M, K]` with `b [G, K, N]` groups the rows and gives `[M, N]`; rows past the last offset are zero,
    plus `residual`. With `b [K, N]` it groups K and gives `[G, M, N]`, where an empty group's product is
    zero and scale blocks count from column 0. Groups have any size. Each offset is clamped between the
    one before it and the extent. `bias` is `[G, N]`, and the rest is as in `gemm` and `scaled_gemm`.
    Beside an FP8 `b [G, K, N]`, a 16-bit `a` is quantised as in `fp8_linear` and gets its gradient.
    """
    return _ops.grouped_gemm.default(
        a, b, offsets, a_scale, b_scale, bias, residual, activation=activation, out_dtype=out_dtype
    )


def grouped_gemm_out(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation | None = None,
) -> None:
    """Write `grouped_gemm`'s result into `out`, by the rules of `gemm_out`."""
    _ops.grouped_gemm_out.default(out, a, b, offsets, a_scale, b_scale, bias, residual, activation=activation)


def masked_gemm_out(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    counts: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    bias: Tensor | None = None,
    out_scale: Tensor | None = None,
    *,
    activation: Activation | None = None,
    expected_rows: int | None = None,
) -> None:
    """Write `activation(a[g] @ b[g] + bias[g])` to the first `counts[g]` rows of `out[g]`, and nothing else.

    `a` is `[G, capacity, K]` and `b` is `[G, K, N]`. `counts` stays on the device and is clamped to the
    capacity. An FP8 `out` is quantised in 1x128 blocks, whose fp32 scales go to `out_scale`, ready for
    the next product. `expected_rows`, the likely count, only affects speed.
    """
    _ops.masked_gemm_out.default(
        out, a, b, counts, a_scale, b_scale, bias, out_scale, activation=activation, expected_rows=expected_rows
    )


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: Activation = "swiglu",
    interleaved: bool = False,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    limit: float | None = None,
    limit_after: bool = False,
) -> Tensor:
    """An expert layer: token t gets the sum over j of `expert_weights[t, j]` times expert `expert_ids[t, j]`'s MLP.

    An id outside `[0, E)` adds nothing. FP8 weights come with their scales, and then both products'
    inputs are quantised in 1x128 blocks. gpt-oss is `interleaved=True, alpha=1.702, up_offset=1, limit=7`.
    While a gradient is recorded, a gate with such options is a step of its own, after rounding to `x`'s dtype.

    Args:
        x: `[T, H]`.
        expert_ids: Integers `[T, top_k]`.
        expert_weights: `[T, top_k]`, which may be fp32.
        w_up: `[E, 2I, H]` with the gate first, or `[E, 2, I, H]`; `[E, I, H]` when not gated.
        w_down: `[E, H, I]`.
        up_bias: Shaped like `w_up` without its last dimension, as `down_bias` is like `w_down`.
        interleaved: Rows of `w_up` alternate between gate and up.
        alpha: For "swiglu", the gate g becomes `g * sigmoid(alpha * g)`.
        up_offset: Added to the up half before it multiplies the gate.
        limit: The up half is clamped to `[-limit, limit]`, and the gate to at most `limit`:
            before its activation or, with `limit_after`, after it.
    """
    return _ops.moe.default(
        x,
        expert_ids,
        expert_weights,
        w_up,
        w_down,
        up_scale,
        down_scale,
        up_bias,
        down_bias,
        activation=activation,
        interleaved=interleaved,
        alpha=alpha,
        up_offset=up_offset,
        limit=limit,
        limit_after=limit_after,
    )
