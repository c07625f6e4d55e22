"""What is timed: cases, the contests that they build, and the results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

OURS, OURS_MASKED = "ours", "ours (masked)"
OWN = (OURS, OURS_MASKED)

ROTATION_BYTES = 1_000_000_000  # Twenty times an H100's L2. At four times, it still held a part of the weights.
MOST_COPIES = 512  # Bounds a graph's length. Weights under 2 MB therefore rotate among less.

# The error allowed in a row, over its norm: where only the result is rounded, and where the operands become FP8.
ROUNDED, QUANTIZED = 0.015, 0.12


@dataclass(frozen=True)
class Rival:
    """One way to do the work. `call(i)` uses copy `i` of the weights.

    Rivals of one `name` are variants, of which the fastest counts. `read` brings a result to the
    reference's form, untimed. It is None for a yardstick that computes something else.
    """

    name: str
    call: Callable[[int], Any]
    variant: str = ""
    read: Callable[[Any], Any] | None = lambda result: result

    @property
    def title(self) -> str:
        return f"{self.name}: {self.variant}" if self.variant else self.name


@dataclass(frozen=True)
class Contest:
    """Rivals on the same data, ours first. `reference` gives the result for the last of the `copies`.

    Without a `timer` the device is timed. With one, `timer(rival, round)` gives the seconds of one call.
    """

    rivals: Sequence[Rival]
    reference: Callable[[], Any]
    copies: int = 1
    tolerance: float = ROUNDED
    timer: Callable[[Rival, int], float] | None = None
    rounds: int = 7


@dataclass(frozen=True)
class Case:
    """`build(device, *args)` makes the contest. Figures are summed up over the cases of one `group`."""

    label: str
    build: Callable[..., Contest]
    args: tuple[Any, ...] = ()
    group: str = ""

    def contest(self, device: str) -> Contest:
        torch.manual_seed(0)
        return self.build(device, *self.args)


@dataclass
class Result:
    """Median microseconds by rival and variant, why some rivals have none, and what went wrong on our side."""

    label: str
    group: str = ""
    times: dict[str, dict[str, float]] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    def time(self, name: str) -> float | None:
        return min(self.times.get(name, {}).values(), default=None)

    def ratio(self, peer: str | None = None, subject: str = OURS) -> float | None:
        """The time of `peer`, or else of the best peer, over that of `subject`."""
        peers = [peer] if peer else [name for name in self.times if name not in OWN]
        theirs, ours = min(filter(None, map(self.time, peers)), default=None), self.time(subject)
        return theirs / ours if theirs and ours else None


def random(device: str, *shape: int, dtype: torch.dtype = torch.bfloat16, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device).normal_(std=std)


def random_weight(device: str, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """`[..., N, K]`, scaled so that products are about 1 in size and activations matter."""
    return random(device, *shape, dtype=dtype, std=shape[-1] ** -0.5)


def copies_needed(size: int, device: torch.device) -> int:
    """How many sets of `size` bytes keep L2 cold. A CPU is never timed."""
    return min(-(-ROTATION_BYTES // size), MOST_COPIES if device.type == "cuda" else 2)


def rotation(*weights: Tensor) -> list[tuple[Tensor, ...]]:
    """`weights` and enough copies of them that a call never finds its own in L2."""
    count = copies_needed(sum(weight.nbytes for weight in weights), weights[0].device)
    return [weights, *[tuple(weight.clone() for weight in weights) for _ in range(count - 1)]]


def tensors_in(result: Any) -> list[Tensor]:
    return [tensor.detach() for tensor in ([result] if isinstance(result, Tensor) else result)]


def worst_row_error(result: Any, reference: Any) -> float:
    """The largest error of a row over its norm, or over a typical row's if that is larger. NaN stays NaN."""
    errors = []
    for got, wanted in zip(tensors_in(result), tensors_in(reference), strict=True):
        if got.shape != wanted.shape:
            return float("inf")
        norms = wanted.norm(dim=-1)
        errors.append(((got - wanted).norm(dim=-1) / norms.maximum(norms.mean())).max())
    return float(torch.stack(errors).max())
