"""A plan: the launches of one call, made from metadata alone, and its binding to a thread and a stream."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings.driver import cuLaunchKernelEx, cuTensorMapReplaceAddress

from . import counters, driver
from ._torch import empty_cuda
from .arguments import Counters, TensorMap
from .launch import Launch
from .spec import Memory, TensorSpec

SCRATCH_ALIGNMENT = 512
_ADDRESSES = (TensorSpec, Counters)


@dataclass(slots=True)
class Plan:
    """`inputs` are the op's tensor arguments in order, and `outputs` the tensors that it returns."""

    inputs: Sequence[TensorSpec | None]
    outputs: Sequence[TensorSpec]
    launches: Sequence[Launch]


class _Places:
    """Says where a call finds each memory: in which slot of its list of addresses, and how far in.

    The list holds the inputs, the outputs, one block for all scratch, and the counters.
    """

    def __init__(self, plan: Plan) -> None:
        owned = [*plan.inputs, *plan.outputs]
        self.known: dict[Memory, tuple[int, int]] = {spec.memory: (i, 0) for i, spec in enumerate(owned) if spec}
        self.scratch_slot = len(owned)
        self.scratch_bytes = 0
        self.has_counters = False

    def of(self, value: TensorSpec | Counters) -> tuple[int, int]:
        if isinstance(value, Counters):
            self.has_counters = True
            return -1, 0
        if value.memory not in self.known:
            size = value.memory.scratch_bytes
            if size is None:
                raise ValueError("a launch uses a tensor of another call")
            self.known[value.memory] = self.scratch_slot, self.scratch_bytes
            self.scratch_bytes += size + SCRATCH_ALIGNMENT - size % SCRATCH_ALIGNMENT
        slot, start = self.known[value.memory]
        return slot, start + value.offset


def _prepare(launch: Launch, places: _Places, device: int, stream: int) -> tuple[Any, ...]:
    """Fill a parameter buffer, and list the addresses in it that change with each call."""
    function = driver.load(launch.variant, device)
    offsets, boxes = function.offsets, iter(function.binary.tensor_maps)
    words = array("Q", bytes(function.parameters.size + driver.MAP_ALIGNMENT))
    base = words.buffer_info()[0]
    padding = -base % driver.MAP_ALIGNMENT
    base += padding

    numbers: list[Any] = []
    pointers, described = [], []
    for value in launch.values:
        if type(value) is TensorMap:
            described.append((base + offsets[len(numbers) + len(described)], value))
            numbers += value.tensor.shape + value.tensor.strides
        elif isinstance(value, _ADDRESSES):
            pointers.append(((padding + offsets[len(numbers) + len(described)]) // 8, *places.of(value)))
            numbers.append(0)
        else:
            numbers.append(value)
    function.parameters.pack_into(words, padding, *numbers)
    maps = [(driver.encode_map(at, value, *next(boxes)), *places.of(value.tensor)) for at, value in described]
    table = array("Q", [base + offset for offset in offsets])
    config = driver.launch_config(function, launch.grid, stream, launch.dependent)
    return words, pointers, maps, config, function.handle, table.buffer_info()[0], table


def bind(plan: Plan, device: int, stream: int) -> Callable[[list[int]], Any]:
    """Return a function from the inputs' addresses to the outputs. Only the calling thread may use it."""
    driver.activate(device)
    places = _Places(plan)
    steps = [_prepare(launch, places, device, stream) for launch in plan.launches if 0 not in launch.grid]
    layouts = [(spec.shape, spec.strides, spec.dtype) for spec in plan.outputs]
    only = layouts[0] if len(layouts) == 1 else None
    scratch_layout = ((places.scratch_bytes,), (1,), torch.uint8) if places.scratch_bytes else None
    find_counters = counters.finder(device, stream) if places.has_counters else None

    def run(addresses: list[int]) -> Any:
        if only:
            result = empty_cuda(*only)
            addresses.append(result.data_ptr())
        else:
            result = tuple([empty_cuda(*layout) for layout in layouts]) or None
            addresses += [output.data_ptr() for output in result or ()]
        if scratch_layout:
            scratch = empty_cuda(*scratch_layout)
            addresses.append(scratch.data_ptr())
        if find_counters:
            addresses.append(find_counters())
        for words, pointers, maps, config, function, table, _ in steps:
            for word, slot, offset in pointers:
                words[word] = addresses[slot] + offset
            for tensor_map, slot, offset in maps:
                if (status := cuTensorMapReplaceAddress(tensor_map, addresses[slot] + offset))[0]:
                    driver.check(status)
            if (status := cuLaunchKernelEx(config, function, table, 0))[0]:
                driver.check(status)
        return result

    return run
