"""Small kernels of each kind that a user may bring."""

import triton
import triton.language as tl

from torch_jit_ops.kernels.hopper._gluon import gl, gluon
from torch_jit_ops.runtime import CudaKernel

SOURCE = r"""
#include <cstdint>
#include <cuda.h>

extern "C" __global__ void fill(float* out, int n, float value) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = value;
}

__global__ void scalars(double* out, int a, std::int64_t b, float c, double d, const float* absent, bool e, uint8_t f) {
    out[0] = a; out[1] = b; out[2] = c; out[3] = d; out[4] = absent == nullptr; out[5] = e; out[6] = f;
}

namespace lib {
template <typename From, typename To> __global__ void convert(const From* __restrict__ x, To* out) {
    out[threadIdx.x] = To(float(x[threadIdx.x]));
}
}

__global__ void reverse(const int* x, int* out, int n) {
    extern __shared__ int staged[];
    __shared__ int last[64];
    for (int i = threadIdx.x; i < n; i += blockDim.x) staged[i] = x[i];
    if (threadIdx.x < 64) last[threadIdx.x] = n - 1;
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = staged[last[i % 64] - i];
}

#if __CUDA_ARCH__ >= 900
__global__ void ranks(int* out) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    out[blockIdx.x] = rank;
}

__global__ void tile(float* out, const __grid_constant__ CUtensorMap map, int row) {
    __shared__ alignas(1024) float block[8 * 32];
    __shared__ uint64_t arrived;
    const uint32_t to = __cvta_generic_to_shared(block), barrier = __cvta_generic_to_shared(&arrived);
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(barrier) : "memory");
        asm volatile("fence.proxy.async;" ::: "memory");
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 1024;" :: "r"(barrier) : "memory");
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
            :: "r"(to), "l"(&map), "r"(0), "r"(row), "r"(barrier) : "memory");
    }
    __syncthreads();
    for (int done = 0; !done;)
        asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.b32 %0, 1, 0, p;}"
                     : "=r"(done) : "r"(barrier) : "memory");
    out[threadIdx.x] = block[threadIdx.x];
}
#endif
"""
FILL, SCALARS, CONVERT, REVERSE, RANKS, TILE = [
    CudaKernel(SOURCE, name) for name in ("fill", "scalars", "lib::convert<From, To>", "reverse", "ranks", "tile")
]


@triton.jit
def triton_fill(out, n, value, bias=None, block: tl.constexpr = 128):
    i = tl.program_id(0) * block + tl.arange(0, block)
    if bias is not None:
        value += tl.load(bias)
    tl.store(out + i, value, i < n)


@gluon.jit
def gluon_fill(out, n, value):
    i = gl.program_id(0) * 128 + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(out + i, value, i < n)


@triton.jit
def triton_tile(out, tiles, row):
    tl.store(out + 32 * tl.arange(0, 8)[:, None] + tl.arange(0, 32)[None, :], tiles.load([row, 0]))


@triton.jit
def triton_accumulate(tiles):
    tiles.atomic_add([0, 0], tl.full((8, 32), 1, tl.float32))
