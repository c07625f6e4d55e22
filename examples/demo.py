"""A compiled transformer block whose linear layers run through `torch.ops.dgjit.gemm`. Run it with `make demo`."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import torch_jit_ops
from torch_jit_ops.registrations.gemm import gemm
from torch_jit_ops.runtime.binaries import binary
from torch_jit_ops.runtime.target import Target

HEAD = 64
GPU_SIZE, CPU_SIZE = (4096, 2048), (64, 256)  # Tokens and width.
TOLERANCE = 0.02  # Of a row's norm: both blocks round to bf16, at different places.

Linear = Callable[..., Tensor]


def fused_linear(x: Tensor, layer: nn.Linear, residual: Tensor | None = None, gelu: bool = False) -> Tensor:
    """The product, the bias, the activation and the residual in one kernel."""
    return torch.ops.dgjit.gemm(x, layer.weight.t(), layer.bias, residual, activation="gelu" if gelu else None)


def plain_linear(x: Tensor, layer: nn.Linear, residual: Tensor | None = None, gelu: bool = False) -> Tensor:
    y = torch.matmul(x, layer.weight.t()) + layer.bias
    y = functional.gelu(y) if gelu else y
    return y if residual is None else y + residual


class Block(nn.Module):
    """Causal attention and an MLP, for `x [batch, tokens, width]`."""

    def __init__(self, width: int, device: str) -> None:
        super().__init__()
        place: dict[str, Any] = {"device": device, "dtype": torch.bfloat16}
        self.qkv, self.mix = nn.Linear(width, 3 * width, **place), nn.Linear(width, width, **place)
        self.up, self.down = nn.Linear(width, 4 * width, **place), nn.Linear(4 * width, width, **place)

    def forward(self, x: Tensor, linear: Linear) -> Tensor:
        qkv = linear(functional.rms_norm(x, x.shape[-1:]), self.qkv)
        q, k, v = qkv.unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = linear(heads.transpose(1, 2).flatten(2), self.mix, residual=x)
        return linear(linear(functional.rms_norm(x, x.shape[-1:]), self.up, gelu=True), self.down, residual=x)


def make_block(size: tuple[int, int], device: str) -> tuple[Block, Tensor]:
    return Block(size[1], device), torch.randn(1, *size, device=device, dtype=torch.bfloat16)


def seconds(device: str, call: Callable[[], object], calls: int = 1) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / calls


def show(step: str, device: str, call: Callable[[], object]) -> None:
    """Run `call`, and print what it asked of the caches."""
    before, taken, after = torch_jit_ops.cache_info(), seconds(device, call), torch_jit_ops.cache_info()
    print(
        f"{step:<13} {taken:8.3f} s   {after.compiles - before.compiles} kernels compiled "
        f"({after.compile_seconds - before.compile_seconds:.1f} s), "
        f"{after.disk_hits - before.disk_hits} read from disk, {after.plans - before.plans} calls planned"
    )


def build_for_h100() -> None:
    """Plan each of the block's products from shapes alone, and fetch or compile the kernels of the plans."""
    target = Target.named("sm_90")

    def build(x: Tensor, layer: nn.Linear, residual: Tensor | None = None, gelu: bool = False) -> Tensor:
        args = x, layer.weight.t(), layer.bias, residual, "gelu" if gelu else None, None
        out: Tensor = gemm.allocate(args)
        for launch in gemm.plan(args, out, target).launches:
            binary(launch.variant, target)
        return out

    block, x = make_block(GPU_SIZE, "meta")
    block(x, build)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    device, size, backend = ("cuda", GPU_SIZE, "inductor") if on_gpu else ("cpu", CPU_SIZE, "aot_eager")
    where = torch.cuda.get_device_name() if on_gpu else "the CPU: there is no GPU, so the op runs its plain reference"
    print(f"A transformer block of {size[0]} tokens and width {size[1]} in bf16, on {where}.\n")

    block, x = make_block(size, device)
    ours = torch.compile(lambda: block(x, fused_linear), fullgraph=True, backend=backend)
    plain = torch.compile(lambda: block(x, plain_linear), fullgraph=True, backend=backend)
    show("first call", device, ours)
    show("second call", device, ours)

    got, wanted = ours().float(), plain().float()
    error = float(((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())
    if not error <= TOLERANCE:
        raise SystemExit(f"A row differs from torch.matmul's by {error:.2%} of its norm; allowed is {TOLERANCE:.0%}.")
    print(f"\nThe result matches torch.matmul's: no row differs by more than {error:.2%} of its norm.\n")

    rounds = [[seconds(device, call, 5) for call in (ours, plain)] for _ in range(7)]
    for name, times in zip(("dgjit.gemm", "torch.matmul"), zip(*rounds, strict=True), strict=True):
        print(f"{name:<13} {statistics.median(times) * 1e3:8.3f} ms for the compiled block")

    if not on_gpu:
        print(f"\nThe H100 kernels for {GPU_SIZE[0]} tokens and width {GPU_SIZE[1]} build without a GPU:\n")
        show("first build", device, build_for_h100)
        show("second build", device, build_for_h100)
    print("\nRun it again, and the kernels come from the disk cache.")


if __name__ == "__main__":
    main()
