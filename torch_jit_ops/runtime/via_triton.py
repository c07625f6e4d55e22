"""Binds a plan where CUDA's driver does not exist, as on ROCm: Triton compiles, caches and launches."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import binaries
from .arguments import Counters, TensorMap, Type
from .cuda_source import CudaKernel
from .launch import Launch, Variant
from .plan import Places, Plan
from .scalars import RunTimeScalar

_loaded: dict[tuple[Variant, int], Any] = {}


def load(variant: Variant, device: int) -> Any:
    """Triton's compiled kernel for the current GPU, which is `device`."""
    from . import _triton

    if (variant, device) not in _loaded:
        if isinstance(variant.kernel, CudaKernel):
            raise NotImplementedError(f"{variant.kernel.__name__} is CUDA C++, which needs an NVIDIA GPU")
        _loaded[variant, device] = _triton.compile_for_launcher(variant)
    return _loaded[variant, device]


def _values(described: Type, numbers: Iterator[Any], addresses: Iterator[int]) -> Any:
    match described:
        case ("tuple", _, *members):
            return tuple([_values(member, numbers, addresses) for member in members])
        case ("constant", *_):
            return None  # The launcher skips it.
        case ("pointer", *_):
            return next(addresses)
    return next(numbers)


def _prepare(launch: Launch, places: Places, device: int, stream: int) -> Callable[[list[int], list[Any]], None]:
    variant, pointers = launch.variant, []
    for value in launch.args.addressed:
        if isinstance(value, TensorMap) or launch.attributes.cluster:
            raise NotImplementedError(f"{variant.kernel.__name__} has a TensorMap or a cluster, which need sm_90")
        pointers.append(places.of(value))
    if (variant, device) not in _loaded:
        binaries.before_compiling(variant.kernel.__name__)
    start = load(variant, device)[launch.grid]
    constants = [None] * (len(variant.kernel.arg_names) - len(variant.arguments[2:]))

    def step(addresses: list[int], scalars: list[Any]) -> None:
        numbers = (scalars[x.index] if isinstance(x, RunTimeScalar) else x for x in launch.args.numbers)
        given = _values(variant.arguments, numbers, (addresses[slot] + offset for slot, offset in pointers))
        start(*given, *constants, stream=stream)

    return step


def bind(plan: Plan, device: int, stream: int) -> Callable[..., Any]:
    """As `plan.bind`."""
    places, count = Places(plan), len(plan.inputs)
    steps = [_prepare(launch, places, device, stream) for launch in plan.launches if 0 not in launch.grid]

    def run(values: list[Any], out: Any = None) -> Any:
        outputs = [out] if isinstance(out, torch.Tensor) else out
        if out is None:
            outputs = [torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=device) for x in plan.outputs]
        scratch = torch.empty(places.scratch_bytes, dtype=torch.uint8, device=device)
        counters = torch.zeros(Counters.SIZE * places.has_counters, dtype=torch.int32, device=device)
        addresses = values[:count] + [x.data_ptr() for x in (*outputs, scratch, counters)]
        for step in steps:
            step(addresses, values[count:])
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    return run
