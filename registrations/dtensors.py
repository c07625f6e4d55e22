"""Runs an op on DTensors: chooses a split for each mesh dimension, and calls the op on this rank's shards.

The shards are taken above autograd, so the backward is the op's own, on plain tensors. `register_sharding` would not
do: it cannot renumber experts and offsets, and would gather the saved halves of a gated product.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..runtime import JitOp, _torch
from ..runtime.op import OPS
from .scales import FP8
from .shards import FromShard, Placements, Spread, ToShard, moved, watch_for_changes
from .splits import RULES, Call, Labels, Splits


class Layout(NamedTuple):
    """All that a rule sees of a DTensor."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    placements: Placements


class Division(NamedTuple):
    """How a call is split."""

    inputs: dict[str, Spread]
    output: Spread
    results: list[tuple[torch.Size, tuple[int, ...]]]  # Their whole shapes and strides.
    starts: dict[str, int]  # Where this rank's part begins, for each label that is split.


def _choose(splits: Splits, layouts: dict[str, Layout], mesh: DeviceMesh) -> list[str | None]:
    """For each mesh dimension, the first label that an argument is sharded along already and that may be split."""
    chosen: list[str | None] = []
    for dim in range(mesh.ndim):
        placed = [(labels, layouts[name].placements[dim]) for name, labels in splits.labels.items()]
        for label in [labels[p.dim] for labels, p in placed if type(p) is Shard]:
            earlier = [mesh.size(i) for i, other in enumerate(chosen) if other == label]
            if label and splits.allows(label, mesh.size(dim) * math.prod(earlier)):
                chosen.append(label)
                break
        else:
            chosen.append(None)
    return chosen


def _start(label: str, extent: Any, chosen: list[str | None], mesh: DeviceMesh) -> int:
    """Shards are cut like `torch.chunk`'s, by one mesh dimension after another."""
    start: Any = 0
    for dim in [dim for dim, other in enumerate(chosen) if other == label]:
        size = (extent + mesh.size(dim) - 1) // mesh.size(dim)
        before = torch.sym_min(size * mesh.get_local_rank(dim), extent)
        start, extent = start + before, torch.sym_min(size, extent - before)
    return start


@functools.lru_cache(maxsize=2048)
def _divide(op: JitOp, mesh: DeviceMesh, args: tuple[Any, ...]) -> Division:
    call = dict(zip(op.signature.names, args, strict=True))
    layouts = {name: x for name, x in call.items() if isinstance(x, Layout)}
    call |= {name: torch.empty_strided(x.shape, x.stride, dtype=x.dtype, device="meta") for name, x in layouts.items()}
    results = op.allocate(tuple(call.values()))  # Every rank raises the same error, about the whole shapes.
    splits = RULES.get(op.name, Splits)(call)
    chosen = _choose(splits, layouts, mesh)

    def spread(labels: Labels, added: bool) -> Spread:
        def place(label: str | None) -> tuple[Placement, Placement]:
            if label is None:
                return Replicate(), Replicate()
            if label in labels:
                return Shard(labels.index(label)), Shard(labels.index(label))
            return (Partial(), Replicate()) if added and label not in splits.results else (Replicate(), Partial())

        return Spread(mesh, *zip(*map(place, chosen), strict=True))

    extents: dict[str | None, int] = {}
    for name, labels in splits.labels.items():
        extents = dict(zip(labels, call[name].shape, strict=True)) | extents
    return Division(
        {name: spread(splits.labels.get(name, ()), name in splits.terms) for name in layouts},
        spread(splits.results, True),
        [(x.shape, x.stride()) for x in ([results] if isinstance(results, Tensor) else results or ())],
        {label: _start(label, extents[label], chosen, mesh) for label in chosen if label},
    )


def _rolled(x: Tensor, rows: Tensor) -> Tensor:
    if x.dtype in (*FP8, torch.float8_e8m0fnu):
        return x.view(torch.uint8).index_select(0, rows).view(x.dtype)
    return x.index_select(0, rows)


def _own_groups(op: JitOp, call: Call, first: int) -> Tensor:
    """The product of this rank's groups, and zero in other rows. Only the device knows where those groups begin."""
    count, rows = call["b"].shape[0], call["a"].shape[0]
    bounds = torch.nn.functional.pad(call["offsets"].long().clamp(0, rows), (1, 0)).cummax(0).values
    index, start = torch.arange(rows, device=bounds.device), bounds[first]
    call = call | {"offsets": bounds[first + 1 : first + 1 + count] - start}
    to_front, back = [(index + shift) % torch.sym_max(rows, 1) for shift in (start, -start)]
    for name in ("a", "a_scale", "residual"):
        if call[name] is not None and call[name].dim() == 2 and call[name].shape[0] != 1:
            call[name] = _rolled(call[name], to_front)
    return _rolled(op(**call), back)


def _on_shards(op: JitOp, call: Call, starts: dict[str, int]) -> Any:
    """Expert ids and offsets count over all ranks. Moved to this rank's start, those of other ranks fall outside."""
    if "expert_ids" in call and "E" in starts:
        call = call | {"expert_ids": call["expert_ids"].long() - starts["E"]}
    if "offsets" in call:
        if (grouped := "M" if call["b"].dim() == 3 else "K") in starts:
            call = call | {"offsets": call["offsets"].long().clamp(min=0) - starts[grouped]}
        if "G" in starts:
            return _own_groups(op, call, starts["G"])
    return op(**call)


def _on_one_mesh(op: JitOp, args: tuple[Any, ...]) -> tuple[DeviceMesh, Call]:
    op.signature.check_devices(args)
    call = dict(zip(op.signature.names, args, strict=True))
    first, mesh = next((name, x.device_mesh) for name, x in call.items() if isinstance(x, DTensor))
    if mesh.get_coordinate() is None:
        raise ValueError(f"{first} is on {mesh}; expected a mesh that holds this rank")
    for name, x in call.items():
        if isinstance(x, DTensor):
            if x.device_mesh != mesh:
                raise ValueError(f"{name} is on {x.device_mesh}; expected {mesh}, like {first}")
        elif isinstance(x, Tensor):
            if name.startswith("out") or (x.dim() and not _torch.replicates_implicitly()):
                raise TypeError(f"{name} is a plain tensor; expected a DTensor, like {first}")
            call[name] = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    return mesh, call


def _described(x: Any) -> Any:
    if isinstance(x, DTensor):
        return Layout(x.shape, x.stride(), x.dtype, x.placements)
    return tuple(x) if isinstance(x, list) else x


@_torch.hidden_from_dynamo
def run(op: JitOp, args: tuple[Any, ...]) -> Any:
    """`op(*args)`, where some of `args` are DTensors."""
    mesh, call = _on_one_mesh(op, args)
    divide, described = _divide, tuple(map(_described, call.values()))
    if tracing := _torch.is_tracing():  # Sizes may be symbolic, and the graph holds this rank's starts.
        divide = _divide.__wrapped__  # type: ignore[assignment]
        _torch.key_compile_caches(__name__, lambda: str(torch.distributed.get_rank()))
    division = divide(op, mesh, described)
    written = [op.signature.names[i] for i in op.signature.mutated if args[i] is not None]
    _torch.increment_version([call[name] for name in written])
    if (functional := OPS.get(op.name.removesuffix("_out"), op)) is not op:
        out = call.pop("out")
        out.copy_(moved(run(functional, (*call.values(), out.dtype)), out.placements))
        return None
    shards = {name: ToShard.apply(call[name], spread) for name, spread in division.inputs.items()}
    results = _on_shards(op, call | shards, division.starts)
    if results is None:
        for name in written:
            out, spread = call[name], division.inputs[name]
            if out.placements != spread.values:
                out.copy_(FromShard.apply(shards[name], spread, out.shape, out.stride(), out.placements))
        return None
    results = [results] if isinstance(results, Tensor) else results
    if not tracing:
        watch_for_changes(results[0], [(call[name], shard) for name, shard in shards.items()])
    wholes = [
        FromShard.apply(x, division.output, *layout, division.output.values)
        for x, layout in zip(results, division.results, strict=True)
    ]
    return wholes[0] if len(wholes) == 1 else tuple(wholes)
