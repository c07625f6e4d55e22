"""Kernel arguments, and their split into a type, which picks the binary, and run-time values."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from .spec import ALIGNMENT, TensorSpec


class Int(NamedTuple):
    """An integer of which the compiler knows only its width and that `multiple_of` divides it.

    A plain `int` argument is 32 bits wide where it fits, and known as a multiple of 16 where it is one.
    """

    value: int
    multiple_of: int = 1
    bits: int = 32


class Constant(NamedTuple):
    """A compile-time value among the arguments. `None` needs no wrapper."""

    value: Hashable


class TensorMap(NamedTuple):
    """A TMA descriptor that moves `block`-shaped pieces of `tensor`, whose last stride is 1."""

    tensor: TensorSpec
    block: tuple[int, ...]


@dataclass(frozen=True)
class Counters:
    """A pointer to `SIZE` int32 zeros that no other stream or graph uses. The kernel leaves them zero."""

    SIZE: ClassVar[int] = 1024


# A type is a tuple that starts with its kind:
#   ("pointer", dtype, multiple of)   ("int", bits, multiple of)   ("float",)
#   ("map", dtype, block)   ("constant", class, value)   ("tuple", class, *the members' types)
Type = tuple[Any, ...]
Value = int | float | TensorSpec | TensorMap | Counters

_NONE = ("constant", type(None), None)


def describe(argument: Any, values: list[Value]) -> Type:
    """Return the type of `argument`, and append what the kernel receives for it to `values`."""
    kind = type(argument)
    if argument is None:
        return _NONE
    if kind is Int:
        value, multiple_of, bits = argument
        if value % multiple_of or value.bit_length() >= bits:
            raise ValueError(f"{value} is not a {bits}-bit multiple of {multiple_of}")
        values.append(value)
        return ("int", bits, multiple_of)
    if kind is Constant:
        return ("constant", type(argument.value), argument.value)
    if kind is not TensorMap and isinstance(argument, tuple):
        return ("tuple", kind, *[_NONE if member is None else describe(member, values) for member in argument])
    values.append(argument)
    if kind is TensorSpec:
        return ("pointer", argument.dtype, ALIGNMENT if argument.aligned else 1)
    if kind is TensorMap:
        return ("map", argument.tensor.dtype, argument.block)
    if kind is int:
        return ("int", 32 if argument.bit_length() < 32 else 64, 1 if argument % 16 else 16)
    if kind is float:
        return ("float",)
    if kind is Counters:
        return ("pointer", torch.int32, ALIGNMENT)
    raise TypeError(f"a kernel cannot take a {kind.__name__}; expected a tensor, number, tuple or Constant")


def parameter_codes(described: Type) -> list[str]:
    """The `struct` code of each parameter that Triton makes of an argument."""
    match described:
        case ("tuple", _, *members):
            return [code for member in members for code in parameter_codes(member)]
        case ("map", _, block):  # The descriptor, then its sizes and its strides.
            return ["128x", *"i" * len(block), *"q" * len(block)]
        case ("pointer", *_):
            return ["Q"]
        case ("int", bits, _):
            return ["i" if bits == 32 else "q"]
        case ("float",):
            return ["f"]
    return []
