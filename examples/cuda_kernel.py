"""A templated CUDA C++ kernel as a PyTorch op. Run it with `python -m examples.cuda_kernel`."""

import torch
from torch import Tensor

from torch_jit_ops import CudaKernel, Launch, TensorSpec, compile_kernel, jit_op

SOURCE = """
template <typename T, int BLOCK>
__global__ void axpy(const T* __restrict__ x, const T* __restrict__ y, T* __restrict__ out, int64_t n, float a) {
    const int64_t i = int64_t(blockIdx.x) * BLOCK + threadIdx.x;
    if (i < n) out[i] = T(a * float(x[i]) + float(y[i]));
}
"""
KERNEL = CudaKernel(SOURCE, "axpy<T, BLOCK>")
BLOCK = 256


def like_x(x: Tensor, y: Tensor, a: float) -> Tensor:
    if x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(f"x is {x.dtype}; expected float32, float16 or bfloat16")
    if (y.shape, y.dtype) != (x.shape, x.dtype):
        raise ValueError(f"y is {y.dtype} {tuple(y.shape)}; expected {x.dtype} {tuple(x.shape)}, like x")
    return x.new_empty(x.shape)


def reference(out: Tensor, x: Tensor, y: Tensor, a: float) -> None:
    out.copy_(a * x.float() + y.float())


@jit_op("example::axpy", output=like_x, reference=reference)
def axpy(out: TensorSpec, x: TensorSpec, y: TensorSpec, a: float) -> list[Launch]:
    """`a * x + y`, computed in fp32."""
    n = x.numel()
    return [Launch(KERNEL, -(-n // BLOCK), (x, y, out, n, a), threads=BLOCK, T=x.dtype, BLOCK=BLOCK)]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.arange(4, dtype=torch.bfloat16, device=device)
    print(f"2 * x + x on {device}: {torch.ops.example.axpy(x, x, 2.0).tolist()}")
    compiled = compile_kernel(KERNEL, (x, x, x, 4, 2.0), target="sm_90", threads=BLOCK, T=x.dtype, BLOCK=BLOCK)
    print(f"For sm_90 it is {compiled.name}, with {compiled.registers} registers.")


if __name__ == "__main__":
    main()
