"""Kernel arguments, and their split into a type, which picks the binary, and run-time values."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from .spec import ALIGNMENT, TensorSpec


# A type is a tuple that starts with its kind:
#   ("pointer", dtype, multiple of)   ("int", bits, multiple of)   ("float",)
#   ("map", dtype, block)   ("constant", class, value)   ("tuple", class, *the members' types)
Type = tuple[Any, ...]


class Int:
    """An integer of which the compiler knows only its width and, if it is one, that it is a multiple of `factor`.

    A plain `int` argument is `Int(value, 16)`, and 64 bits wide where it has to be.
    """

    __slots__ = ("type", "value")

    def __init__(self, value: int, factor: int = 1, bits: int = 32) -> None:
        if value.bit_length() >= bits:
            raise ValueError(f"{value} does not fit in {bits} bits")
        self.value, self.type = value, ("int", bits, 1 if value % factor else factor)


class Constant:
    """A compile-time value among the arguments. `None` needs no wrapper."""

    __slots__ = ("type", "value")

    def __init__(self, value: Hashable) -> None:
        self.value, self.type = value, ("constant", type(value), value)


class TensorMap(NamedTuple):
    """A TMA descriptor that moves `block`-shaped pieces of `tensor`, whose last stride is 1.

    With `rows`, it moves only that many of a block's rows. The binary does not depend on the number.
    """

    tensor: TensorSpec
    block: tuple[int, ...]
    rows: int | None = None


@dataclass(frozen=True)
class Counters:
    """A pointer to `SIZE` int32 zeros that no other stream or graph uses. The kernel leaves them zero."""

    SIZE: ClassVar[int] = 1024


Value = int | float | TensorSpec | TensorMap | Counters

_NONE = ("constant", type(None), None)


def describe(arguments: tuple[Any, ...], values: list[Value]) -> Type:
    """Return the type of a tuple of arguments, and append what the kernel receives for them to `values`."""
    types: list[Any] = ["tuple", type(arguments)]
    for argument in arguments:
        kind = type(argument)
        if argument is None:
            types.append(_NONE)
        elif kind is Constant:
            types.append(argument.type)
        elif kind is Int:
            values.append(argument.value)
            types.append(argument.type)
        elif kind is TensorMap:
            values.append(argument)
            types.append(("map", argument.tensor.dtype, argument.block))
        elif isinstance(argument, tuple):
            types.append(describe(argument, values))
        else:
            values.append(argument)
            types.append(_plain_type(argument))
    return tuple(types)


def _plain_type(argument: object) -> Type:
    if isinstance(argument, TensorSpec):
        return ("pointer", argument.dtype, ALIGNMENT if argument.aligned else 1)
    if isinstance(argument, Counters):
        return ("pointer", torch.int32, ALIGNMENT)
    if type(argument) is int:
        return Int(argument, 16, 32 if argument.bit_length() < 32 else 64).type
    if type(argument) is float:
        return ("float",)
    raise TypeError(f"a kernel cannot take a {type(argument).__name__}; expected a tensor, number, tuple or Constant")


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
