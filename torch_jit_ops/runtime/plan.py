"""A plan: the launches of one call, made from metadata alone, and its binding to a thread and a stream."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings.driver import CUtensorMap, cuLaunchKernelEx, cuTensorMapReplaceAddress

from . import counters, driver, parameters
from ._torch import empty_cuda
from .arguments import Counters, TensorMap
from .launch import Launch
from .scalars import RunTimeScalar
from .spec import Memory, TensorSpec

SCRATCH_ALIGNMENT = 512


@dataclass(slots=True)
class Plan:
    """`inputs` are the op's tensor arguments in order, and `outputs` the tensors that it returns."""

    inputs: Sequence[TensorSpec | None]
    outputs: Sequence[TensorSpec]
    launches: Sequence[Launch]
    has_scalars: bool = False


class Places:
    """Says where a call finds each tensor: in which slot of its list of addresses, and how far in.

    The list holds the inputs, the outputs, one block for all scratch, and the counters.
    """

    def __init__(self, plan: Plan) -> None:
        self.scratch_slot = len(plan.inputs) + len(plan.outputs)
        self.scratch: dict[Memory, int] = {}
        self.scratch_bytes = 0
        self.has_counters = False

    def of(self, value: TensorSpec | Counters) -> tuple[int, int]:
        if isinstance(value, Counters):
            self.has_counters = True
            return -1, 0
        memory = value.memory
        if memory.slot is not None:
            return memory.slot, value.offset
        if memory not in self.scratch:
            self.scratch[memory] = self.scratch_bytes
            self.scratch_bytes += memory.scratch_bytes + SCRATCH_ALIGNMENT - memory.scratch_bytes % SCRATCH_ALIGNMENT
        return self.scratch_slot, self.scratch[memory] + value.offset


def _prepare(launch: Launch, places: Places, device: int, stream: int, patches: list[Any] | None) -> tuple[Any, ...]:
    """Fill a parameter block, and list the addresses in it that change with each call.

    The places of its run-time scalars are added to `patches`.
    """
    function = driver.load(launch.variant, device)
    words, header, start = driver.blank_parameters(function)
    numbers = launch.args.numbers
    if patches is not None:
        for number, place in zip(numbers, function.number_slots, strict=True):
            if isinstance(number, RunTimeScalar) and place:
                patches.append((struct.Struct(f"={place[1]}").pack_into, words, start + place[0], number, place))
        numbers = [0 if isinstance(number, RunTimeScalar) else number for number in numbers]
    function.numbers.pack_into(words, start, *numbers)

    pointers, maps, boxes = [], [], iter(function.binary.tensor_maps)
    for value, offset in zip(launch.args.addressed, function.address_offsets, strict=True):
        at = start + offset
        if isinstance(value, TensorMap):
            compiled = next(boxes)
            if not value.block:
                continue
            driver.encode_map(header + at, value, compiled)
            value = value.tensor
            if not driver.maps_start_with_their_address():
                maps.append((CUtensorMap(_ptr=header + at), *places.of(value)))
                continue
        slot, skip = places.of(value)
        pointers.append((at // 8, slot, skip))
    config = driver.launch_config(function, launch.grid, stream, launch.attributes)
    return words, pointers, maps, config, function.handle, header


def bind(plan: Plan, device: int, stream: int) -> Callable[..., Any]:
    """Return a function from the inputs' addresses, followed by the run-time scalars, to the outputs.

    Its second argument may be the outputs to fill. Only the calling thread may use it.
    """
    driver.activate(device)
    places = Places(plan)
    patches: list[Any] | None = [] if plan.has_scalars else None
    steps = [_prepare(launch, places, device, stream, patches) for launch in plan.launches if 0 not in launch.grid]
    if len(steps) == len(plan.outputs) == 1 and not (places.scratch_bytes or places.has_counters or steps[0][2]):
        run = _one_launch(plan.outputs[0], steps[0])
    else:
        run = _launches(plan, places, steps, device, stream)
    return run if patches is None else _with_scalars(run, patches, len(plan.inputs))


def _with_scalars(run: Callable[..., Any], patches: list[Any], count: int) -> Callable[..., Any]:
    def patched(values: list[Any], out: Any = None) -> Any:
        for pack_into, words, offset, scalar, slot in patches:
            try:
                pack_into(words, offset, values[count + scalar.index])
            except (struct.error, OverflowError):
                parameters.check_numbers(f"as {scalar.name}, the kernel", [slot], [values[count + scalar.index]])
                raise
        return run(values[:count], out)

    return patched


def _launches(plan: Plan, places: Places, steps: list[Any], device: int, stream: int) -> Callable[..., Any]:
    layouts = [(spec.shape, spec.strides, spec.dtype) for spec in plan.outputs]
    scratch_layout = ((places.scratch_bytes,), (1,), torch.uint8) if places.scratch_bytes else None
    find_counters = counters.finder(device, stream) if places.has_counters else None

    def run(addresses: list[int], out: Any = None) -> Any:
        outputs = [empty_cuda(*layout) for layout in layouts] if out is None else [out] if len(layouts) == 1 else out
        addresses += [output.data_ptr() for output in outputs]
        if scratch_layout:
            scratch = empty_cuda(*scratch_layout)
            addresses.append(scratch.data_ptr())
        if find_counters:
            addresses.append(find_counters())
        for words, pointers, maps, config, function, header in steps:
            for word, slot, offset in pointers:
                words[word] = addresses[slot] + offset
            for tensor_map, slot, offset in maps:
                driver.check(cuTensorMapReplaceAddress(tensor_map, addresses[slot] + offset))
            driver.check(cuLaunchKernelEx(config, function, 0, header))
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    return run


def _one_launch(result: TensorSpec, step: tuple[Any, ...]) -> Callable[..., Any]:
    """`bind`'s function for the most common plan, where every tenth of a microsecond shows."""
    shape, strides, dtype = result.shape, result.strides, result.dtype
    words, pointers, _, config, function, header = step

    def run(addresses: list[int], output: Any = None) -> Any:
        if output is None:
            output = empty_cuda(shape, strides, dtype)
        addresses.append(output.data_ptr())
        for word, slot, offset in pointers:
            words[word] = addresses[slot] + offset
        if (status := cuLaunchKernelEx(config, function, 0, header))[0]:
            driver.check(status)
        return output

    return run
