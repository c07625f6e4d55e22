"""How each op's work may be split among ranks. Dimensions are named as in `einsum`; `dtensors` applies the rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..planning.problem import BLOCK
from ..planning.quantize import WHOLE
from .activations import GATED
from .checks import surely

Labels = Sequence[str | None]  # None is a dimension that is never split.
Call = dict[str, Any]  # The arguments by name.


@dataclass
class Splits:
    """The labels of a call's dimensions. Splitting one that the results lack leaves each rank a partial sum."""

    call: Call
    results: Labels = ()
    terms: Sequence[str] = ()  # The arguments that are added to such a sum, which only one rank may do.
    labels: dict[str, Labels] = field(default_factory=dict)  # In order of who gets to stay in place.
    barred: set[str] = field(default_factory=set)
    steps: list[tuple[str | None, int, int]] = field(default_factory=list)  # A label, an extent and a shard's unit.

    def label(self, name: str, labels: Labels) -> None:
        """`labels` count from the last dimension. One of size 1 broadcasts, so every rank needs it."""
        if (x := self.call.get(name)) is not None:
            own = labels[len(labels) - x.dim() :]
            self.labels[name] = [None if surely(n == 1) else label for n, label in zip(x.shape, own, strict=True)]

    def scale(self, name: str, operand: str) -> None:
        """A scale follows its operand, whose shards must then hold whole blocks."""
        if (scale := self.call.get(name)) is not None:
            self.label(name, self.labels[operand])
            sizes = zip(self.labels[name][::-1], scale.shape[::-1], self.call[operand].shape[::-1], strict=False)
            self.steps += [(label, extent, BLOCK) for label, count, extent in sizes if not surely(count == extent)]

    def epilogue(self) -> "Splits":
        """An activation needs the whole sum, and a gated one both halves of the columns."""
        activation = self.call["activation"]
        self.barred |= {"K", "N"} if activation in GATED else {"K"} if activation else set()
        self.label("residual", self.results)
        self.terms = ("bias", "residual")
        return self

    def allows(self, label: str, shards: int) -> bool:
        units = [(extent, unit) for other, extent, unit in self.steps if other == label and shards > 1]
        return label not in self.barred and all(surely(extent % (unit * shards) == 0) for extent, unit in units)


def _batch(count: int) -> list[str]:
    return [f"batch {i}" for i in range(count, 0, -1)]


def _product(call: Call) -> Splits:
    a, b = call["a"].dim(), call["b"].dim()
    batch = _batch(max(a, b) - 2)
    splits = Splits(call, [*batch, *"M" * (a > 1), *"N" * (b > 1)])
    splits.label("b", [*batch, *"KN"] if b > 1 else "K")
    splits.label("a", [*batch, *"MK"])
    splits.scale("b_scale", "b")
    splits.scale("a_scale", "a")
    splits.label("bias", "N")
    return splits.epilogue()


def _layer(call: Call, **scales: str) -> Splits:
    rows = _batch(call["x"].dim() - 1)
    splits = Splits(call, [*rows, "N"])
    for weight in scales:
        splits.label(weight, "NK")
    splits.label("x", [*rows, "K"])
    for weight, scale in scales.items():
        splits.scale(scale, weight)
    splits.label("bias", "N")
    return splits


def _gated_linear(call: Call) -> Splits:
    splits = _layer(call, w_gate="gate_scale", w_up="up_scale")
    splits.barred.add("K")
    return splits


def _quantize(call: Call) -> Splits:
    x: Tensor = call["x"]
    splits = Splits(call, _batch(x.dim()))
    splits.label("x", splits.results)
    for label, extent, size in zip(_batch(2)[::-1], x.shape[::-1], call["block"][::-1], strict=False):
        if size == WHOLE:
            splits.barred.add(label)
        elif size == BLOCK:
            splits.steps.append((label, extent, BLOCK))
    return splits


def _grouped(call: Call) -> Splits:
    """`offsets` count over all ranks, so each rank gets them whole."""
    by_rows = call["b"].dim() == 3
    splits = Splits(call, "MN" if by_rows else (None, "M", "N"))
    splits.label("b", "GKN")
    splits.label("a", "MK")
    splits.scale("b_scale", "b")
    splits.scale("a_scale", "a")
    splits.label("bias", ("G" if by_rows else None, "N"))
    if any(label == "M" for label, *_ in splits.steps):  # A rank's first group starts anywhere in a block of rows.
        splits.barred.add("G")
    return splits.epilogue()


def _masked(call: Call) -> Splits:
    splits = Splits(call, ("G", None, "N"))
    splits.label("b", ("G", None, "N"))
    splits.label("a", ("G", None, None))
    splits.label("out", splits.results)
    for operand in ("b", "a", "out"):
        splits.scale(f"{operand}_scale", operand)
    splits.label("counts", "G")
    splits.label("bias", "GN")
    if call["out_scale"] is not None:  # Even a single block is one scale, which two ranks cannot both write.
        splits.steps.append(("N", call["out"].shape[-1], BLOCK))
    return splits.epilogue()


def _moe(call: Call) -> Splits:
    """Tokens, experts or the inner width. `w_up [E, 2I, H]` cut in two would part the gate from the up half."""
    splits = Splits(call, ("T", None), terms=("down_bias",))
    up = ("E", None, "I") if call["w_up"].dim() == 4 else ("E", "I")
    splits.label("w_up", (*up, None))
    splits.label("w_down", ("E", None, "I"))
    for name in ("x", "expert_ids", "expert_weights"):
        splits.label(name, splits.results)
    splits.scale("up_scale", "w_up")
    splits.scale("down_scale", "w_down")
    splits.label("up_bias", up)
    splits.label("down_bias", ("E", None))
    if call["interleaved"]:
        splits.steps.append(("I", call["w_down"].shape[-1], 1))
    elif call["activation"] in GATED and len(up) == 2:
        splits.barred.add("I")
    return splits


# An op that is not here runs whole on every rank. Those are the private ones, which autograd calls on local shards:
# they meet a DTensor only in a graph that was traced with plain tensors.
RULES: dict[str, Callable[[Call], Splits]] = {
    "dgjit::gemm": _product,
    "dgjit::scaled_gemm": _product,
    "dgjit::fp8_linear": lambda call: _layer(call, weight="weight_scale").epilogue(),
    "dgjit::gated_linear": _gated_linear,
    "dgjit::quantize": _quantize,
    "dgjit::grouped_gemm": _grouped,
    "dgjit::masked_gemm_out": _masked,
    "dgjit::moe": _moe,
}
