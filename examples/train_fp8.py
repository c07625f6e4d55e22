"""Train a small byte-level transformer twice from one seed, with bf16 linears and with `fp8_linear`.

    python examples/train_fp8.py

Both runs keep fp32 master weights under autocast, and see the same batches of Python's standard library.
The embeddings and the output layer are not in FP8. The plot needs matplotlib.
"""

import argparse
import math
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import torch_jit_ops

Linear = Callable[[Tensor, Tensor], Tensor]
LINEARS: dict[str, Linear] = {"bf16": functional.linear, "fp8": torch_jit_ops.fp8_linear}
HEAD_WIDTH = 64


class Block(nn.Module):
    def __init__(self, width: int, linear: Linear) -> None:
        super().__init__()
        self.linear = linear
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        shapes = (3 * width, width), (width, width), (4 * width, width), (width, 4 * width)
        self.qkv, self.out, self.up, self.down = [nn.Parameter(0.02 * torch.randn(shape)) for shape in shapes]

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        qkv = self.linear(self.attention_norm(x), self.qkv).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        q, k = functional.rms_norm(qkv[:2], (HEAD_WIDTH,)).to(qkv.dtype)
        mixed = functional.scaled_dot_product_attention(rotate(q, turns), rotate(k, turns), qkv[2], is_causal=True)
        x = x + self.linear(mixed.transpose(1, 2).flatten(2), self.out)
        return x + self.linear(functional.gelu(self.linear(self.mlp_norm(x), self.up)), self.down)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Rotary positions, with which a short run does not hinge on the step at which attention finds its neighbours."""
    return x * turns[0] + x.roll(HEAD_WIDTH // 2, -1) * turns[1]


class Model(nn.Module):
    turns: Tensor

    def __init__(self, layers: int, width: int, context: int, linear: Linear) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.ModuleList([Block(width, linear) for _ in range(layers)])
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        angles = torch.arange(context)[:, None] * torch.logspace(0, -3, HEAD_WIDTH // 2)
        cos, sin = angles.cos(), angles.sin()
        self.register_buffer("turns", torch.stack([torch.cat([cos, cos], 1), torch.cat([-sin, sin], 1)]).bfloat16())

    def forward(self, text: Tensor) -> Tensor:
        """The loss, in nats a byte, of predicting each byte of `text [batch, context + 1]` from those before it."""
        with torch.autocast(text.device.type, torch.bfloat16):
            x = self.embed(text[:, :-1])
            for block in self.blocks:
                x = block(x, self.turns)
            return functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())


def draw(files: list[Path], batches: int, args: argparse.Namespace) -> Tensor:
    """Random windows of the files' bytes, as [batches, batch, context + 1]."""
    text = torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8)
    windows = text.unfold(0, args.context + 1, 1)
    return windows[torch.randint(len(windows), (batches, args.batch))].to(args.device)


def train(linear: Linear, batches: Tensor, held_out: Tensor, args: argparse.Namespace) -> dict[int, float]:
    """Return the held-out loss by step."""
    torch.manual_seed(args.seed)
    model = Model(args.layers, args.width, args.context, linear).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    curve = {}
    for step, text in enumerate(batches, 1):
        warm_up, decay = min(10 * step / args.steps, 1), (1 + math.cos(math.pi * (step - 1) / args.steps)) / 2
        optimizer.param_groups[0]["lr"] = args.learning_rate * warm_up * decay
        model(text.long()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % max(args.steps // 10, 1) == 0 or step == args.steps:
            with torch.no_grad():
                curve[step] = torch.stack([model(text.long()) for text in held_out]).mean().item()
    return curve


def plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    from matplotlib.figure import Figure  # Optional, so the numbers come first.

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for (name, curve), style in zip(curves.items(), ("o-", "x--"), strict=True):
        axes.plot(list(curve), list(curve.values()), style, label=name)
    axes.set(xlabel="step", ylabel="held-out loss (nats a byte)")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sizes = {"layers": 4, "width": 512, "context": 256, "batch": 32, "steps": 400, "held-out-batches": 8, "seed": 0}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--learning-rate", type=float, default=1e-3, help="at its peak; default: %(default)s")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, default=Path("train_fp8.png"), help="default: %(default)s")
    args = parser.parse_args()
    if args.width % HEAD_WIDTH:
        parser.error(f"--width is {args.width}; expected a multiple of {HEAD_WIDTH}")

    torch.manual_seed(args.seed)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    held_out = draw(files[::10], args.held_out_batches, args)
    batches = draw([file for i, file in enumerate(files) if i % 10], args.steps, args)
    curves = {name: train(linear, batches, held_out, args) for name, linear in LINEARS.items()}

    print(f"{'step':>6} {'bf16':>8} {'fp8':>8}")
    for step, loss in curves["bf16"].items():
        print(f"{step:>6} {loss:>8.4f} {curves['fp8'][step]:>8.4f}")
    print(f"final gap: {curves['fp8'][args.steps] / curves['bf16'][args.steps] - 1:+.2%}")
    plot(curves, args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
