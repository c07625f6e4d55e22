"""The arguments of a kernel that is called alone: from real tensors to a parameter block."""

import struct
from typing import Any

import torch
from cuda.bindings import driver as cuda

from . import driver
from .arguments import Counters, Int, Packed, TensorMap, Type, adapted
from .cuda_source import CudaKernel
from .launch import Variant
from .parameters import check_numbers, leaves
from .spec import TensorSpec
from .target import Target


def describe(value: Any, target: Target, tensors: list[torch.Tensor]) -> Any:
    """`value` as a planner would pass it. Its tensors are added to `tensors`, in the order of `Packed.addressed`."""
    value = adapted(value)
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return TensorSpec.of(value, target, len(tensors) - 1)
    if isinstance(value, TensorMap):
        spec, block = describe(value.tensor, target, tensors), tuple(value.block)
        steps = [stride * spec.dtype.itemsize for stride in spec.strides[:-1]]
        if len(block) != len(spec.shape) or spec.strides[-1] != 1 or not spec.aligned or any(s % 16 for s in steps):
            raise ValueError(
                f"a TensorMap has a tensor with strides {spec.strides} and the block {block}; expected as many "
                "dimensions, a last stride of 1, and an address and other strides that are multiples of 16 bytes"
            )
        return value._replace(tensor=spec, block=block)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([describe(member, target, tensors) for member in value])
    if isinstance(value, Counters | TensorSpec | Packed):
        raise TypeError(f"only an op's planner can pass a {type(value).__name__}; expected a tensor")
    if isinstance(value, int):
        return Int(int(value), 1, 32 if value.bit_length() < 32 else 64) if value.bit_length() < 64 else value
    return value


def check_call(variant: Variant, device: torch.device, arguments: Type, tensors: list[torch.Tensor]) -> None:
    """Raise unless the binary of `variant` can run on these arguments."""
    title = variant.kernel.__name__
    given, wanted = leaves(arguments), leaves(variant.arguments)
    if len(given) != len(wanted):
        raise TypeError(f"{title} was compiled for {len(wanted)} arguments; got {len(given)}")
    for position, (got, expected) in enumerate(zip(given, wanted, strict=True)):
        if not _suits(got, expected, assumes_alignment=not isinstance(variant.kernel, CudaKernel)):
            raise TypeError(f"args[{position}] is {_text(got)}; {title} was compiled for {_text(expected)}")
    for tensor in tensors:
        if tensor.device != device:
            raise ValueError(f"a tensor is on {tensor.device}; expected {device}, where {title} is")


def _suits(got: Type, expected: Type, assumes_alignment: bool) -> bool:
    match got, expected:
        case ("pointer", dtype, multiple), ("pointer", wanted, factor):
            return bool(dtype == wanted and not (assumes_alignment and multiple % factor))
        case ("int", _, multiple), ("int", _, factor):  # Whether it fits shows when it is packed.
            return bool(multiple % factor == 0)
        case ("int", *_), ("float",):
            return True
    return got == expected


def _text(described: Type) -> str:
    match described:
        case ("pointer", dtype, multiple):
            return f"a {dtype} tensor {'aligned' if multiple > 1 else 'not aligned'} to 16 bytes"
        case ("int", _, multiple):
            return f"an Int that is a multiple of {multiple}" if multiple > 1 else "an int"
        case ("map", dtype, block):
            return f"a TensorMap of {dtype} with the block {block}"
        case ("constant", _, value):
            return f"the constant {value!r}"
    return "a float"


def parameter_block(function: driver.Function, packed: Packed, tensors: list[torch.Tensor]) -> tuple[Any, int]:
    """Return the memory, which must outlive the launch call, and the address of the `extra` argument in it."""
    memory, header, start = driver.blank_parameters(function)
    check_numbers(function.binary.name, function.number_slots, packed.numbers)
    function.numbers.pack_into(memory, start, *packed.numbers)
    boxes = iter(function.binary.tensor_maps)
    for value, tensor, offset in zip(packed.addressed, tensors, function.address_offsets, strict=True):
        if not isinstance(value, TensorMap):
            struct.pack_into("Q", memory, start + offset, tensor.data_ptr())
            continue
        at = header + start + offset
        driver.encode_map(at, value, next(boxes))
        driver.check(cuda.cuTensorMapReplaceAddress(cuda.CUtensorMap(_ptr=at), tensor.data_ptr()))
    return memory, header
