"""RMSNorm in Triton as a PyTorch op with a backward. Run it with `python -m examples.rms_norm`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_jit_ops import Launch, TensorSpec, jit_op

MAX_WIDTH = 16384  # A row stays in one block's registers.
COLUMNS = 128


@triton.jit
def load_row(x: tl.tensor, row: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    return tl.load(x + row.to(tl.int64) * width + columns, columns < width, 0).to(tl.float32)


@triton.jit
def store_row(out: tl.tensor, row: tl.tensor, width: tl.tensor, values: tl.tensor, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    tl.store(out + row.to(tl.int64) * width + columns, values, columns < width)


@triton.jit
def forward_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, width: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    values = load_row(x, row, width, BLOCK)
    factor = tl.rsqrt(tl.sum(values * values) / width + eps)
    store_row(out, row, width, values * factor * load_row(weight, row * 0, width, BLOCK), BLOCK)


@triton.jit
def backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Each block takes every so many rows, and leaves its share of the weight's gradient in `partial`."""
    row = tl.program_id(0)
    weights, share = load_row(weight, row * 0, width, BLOCK), tl.zeros([BLOCK], tl.float32)
    while row < rows:
        values, upstream = load_row(x, row, width, BLOCK), load_row(grad, row, width, BLOCK)
        factor = tl.rsqrt(tl.sum(values * values) / width + eps)
        normal, scaled = values * factor, upstream * weights
        store_row(grad_x, row, width, (scaled - normal * (tl.sum(scaled * normal) / width)) * factor, BLOCK)
        share += upstream * normal
        row += tl.num_programs(0)
    store_row(partial, tl.program_id(0), width, share, BLOCK)


@triton.jit
def sum_kernel(partial: tl.tensor, out: tl.tensor, shares: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    columns, total = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
    for share in range(shares):
        total += tl.load(partial + share * width + columns, columns < width, 0)
    tl.store(out + columns, total, columns < width)


def like_x(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    for name, tensor in (("x", x), ("weight", weight)):
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise TypeError(f"{name} is {tensor.dtype}; expected float32, float16 or bfloat16")
    if weight.dim() != 1 or weight.shape != x.shape[-1:] or not 0 < weight.shape[0] <= MAX_WIDTH:
        raise ValueError(f"weight is {list(weight.shape)}; expected x's last dimension, of 1 to {MAX_WIDTH}")
    return x.new_empty(x.shape)


def like_both(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    if grad.shape != x.shape:
        raise ValueError(f"grad is {list(grad.shape)}; expected {list(x.shape)}, like x")
    return like_x(x, weight, eps), weight.new_empty(weight.shape)


def reference(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    out.copy_(torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps))


def backward_reference(out: tuple[Tensor, Tensor], grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    factor = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    normal, scaled = x * factor, grad * weight.float()
    out[0].copy_((scaled - normal * (scaled * normal).mean(-1, keepdim=True)) * factor)
    out[1].copy_((grad * normal).sum_to_size(weight.shape))


@jit_op("example::rms_norm_backward", output=like_both, reference=backward_reference)
def rms_norm_backward(
    out: tuple[TensorSpec, TensorSpec], grad: TensorSpec, x: TensorSpec, weight: TensorSpec, eps: float
) -> list[Launch]:
    (width,), (grad_x, grad_weight) = weight.shape, out
    rows, block = x.numel() // width, triton.next_power_of_2(width)
    shares = min(rows, 2 * x.target.sms)
    partial = x.new_empty((shares, width), torch.float32)
    return [
        Launch(backward_kernel, shares, (grad, x, weight, grad_x, partial, rows, width, eps), num_warps=8, BLOCK=block),
        Launch(sum_kernel, triton.cdiv(width, COLUMNS), (partial, grad_weight, shares, width), BLOCK=COLUMNS),
    ]


def backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return rms_norm_backward(grad, x, weight, eps)


@jit_op("example::rms_norm", output=like_x, reference=reference, backward=backward)
def rms_norm(out: TensorSpec, x: TensorSpec, weight: TensorSpec, eps: float) -> list[Launch]:
    (width,) = weight.shape
    block = triton.next_power_of_2(width)
    return [Launch(forward_kernel, x.numel() // width, (x, weight, out, width, eps), num_warps=8, BLOCK=block)]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((64, 1000), (1000,)))
    found = torch.autograd.grad(torch.ops.example.rms_norm(x, weight).square().sum(), (x, weight))
    wanted = torch.autograd.grad(torch.rms_norm(x, (1000,), weight, 1e-6).square().sum(), (x, weight))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    print(f"On {device}, the gradients of example::rms_norm match PyTorch's.")


if __name__ == "__main__":
    main()
