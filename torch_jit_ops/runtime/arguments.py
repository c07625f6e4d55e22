"""Kernel arguments, and their split into a type, which picks the binary, and run-time values."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from .scalars import RunTimeScalar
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


class _NegativeZero(float):
    """It equals zero, yet compiles to other code."""


def kind_of(constant: object) -> type:
    """With the value, this tells a compile-time constant from all others, as 1 from True."""
    kind = type(constant)
    return _NegativeZero if kind is float and repr(constant) == "-0.0" else kind


class Constant:
    """A compile-time value among the arguments. `None` needs no wrapper."""

    __slots__ = ("type", "value")

    def __init__(self, value: Hashable) -> None:
        self.value, self.type = value, ("constant", kind_of(value), value)


class TensorMap(NamedTuple):
    """A TMA descriptor that moves `block`-shaped pieces of `tensor`, whose last stride is 1.

    With a `swizzle`, in bytes, it is for a Triton kernel's inline PTX. The compiler then sees neither the block nor
    the tensor, so any block goes with the same binary. A map with an empty block is left blank.
    """

    tensor: TensorSpec
    block: tuple[int, ...]
    swizzle: int | None = None
    tf32: bool = False  # Loads round fp32 to TF32.


@dataclass(frozen=True)
class Counters:
    """A pointer to `SIZE` int32 zeros that no other stream or graph uses. The kernel leaves them zero."""

    SIZE: ClassVar[int] = 1024


Addressed = TensorSpec | TensorMap | Counters

_NONE = ("constant", type(None), None)
_OPAQUE_MAP = ("map", torch.uint8, (16,))
_adapters: dict[type, Callable[[Any], Any]] = {}


def register_adapter(kind: type, convert: Callable[[Any], Any]) -> None:
    """Let kernels take instances of `kind` and its subclasses: `convert` turns one into what a kernel can take.

    That is a tensor, a number, a `Constant`, or a tuple of them, which is how a C++ kernel gets several parameters.
    """
    if not isinstance(kind, type) or issubclass(kind, _BUILT_IN) or any(issubclass(x, kind) for x in _BUILT_IN):
        raise TypeError(f"kind is {kind!r}; expected a class that kernels cannot take already")
    _adapters[kind] = convert


def adapted(argument: object) -> Any:
    """What the nearest adapter makes of `argument`, or `argument` itself."""
    convert = next((_adapters[kind] for kind in type(argument).__mro__ if kind in _adapters), None)
    return convert(argument) if convert else argument


class Packed:
    """A tuple of arguments, split into its type, its plain numbers, and the values that hold an address.

    It may stand for the tuple among other arguments, so a planner can keep those that do not change.
    """

    __slots__ = ("addressed", "numbers", "type")

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.numbers: list[Any] = []
        self.addressed: list[Addressed] = []
        self.type = self._add(arguments)

    def _add(self, arguments: tuple[Any, ...]) -> Type:
        types: list[Any] = ["tuple", type(arguments)]
        for argument in arguments:
            if argument is None:
                types.append(_NONE)
            elif (kind := type(argument)) is Int:
                self.numbers.append(argument.value)
                types.append(argument.type)
            elif kind is Constant:
                types.append(argument.type)
            elif kind is Packed:
                self.numbers += argument.numbers
                self.addressed += argument.addressed
                types.append(argument.type)
            elif kind is TensorMap:
                self.addressed.append(argument)
                opaque = argument.swizzle is not None
                self.numbers += (0, 0) if opaque else argument.tensor.shape + argument.tensor.strides
                types.append(_OPAQUE_MAP if opaque else ("map", argument.tensor.dtype, argument.block))
            elif isinstance(argument, tuple):
                types.append(self._add(argument) if argument else ("tuple", kind))
            else:
                types.append(self._add_other(argument))
        return tuple(types)

    def _add_other(self, argument: object) -> Type:
        if isinstance(argument, TensorSpec):
            self.addressed.append(argument)
            return ("pointer", argument.dtype, ALIGNMENT if argument.aligned else 1)
        if isinstance(argument, Counters):
            self.addressed.append(argument)
            return ("pointer", torch.int32, ALIGNMENT)
        if isinstance(argument, float):
            self.numbers.append(argument)
            return ("float",)
        if type(argument) is int:
            self.numbers.append(argument)
            return Int(argument, 16, 32 if argument.bit_length() < 32 else 64).type
        if isinstance(argument, RunTimeScalar):
            self.numbers.append(argument)
            return argument.type
        if type(converted := adapted(argument)) is not type(argument):
            return self._add((converted,))[2]
        raise TypeError(
            f"a kernel cannot take a {type(argument).__name__}; expected a tensor, number, tuple or Constant, "
            "or a type given to register_adapter"
        )


_BUILT_IN = (tuple, int, float, torch.Tensor, TensorSpec, Counters, Int, Constant, Packed)


def parameter_codes(described: Type) -> list[str]:
    """The `struct` code of each parameter that Triton makes of an argument. Addresses are padding here."""
    match described:
        case ("tuple", _, *members):
            return [code for member in members for code in parameter_codes(member)]
        case ("map", _, block):  # The descriptor, then its sizes and its strides.
            return ["128x", *"i" * len(block), *"q" * len(block)]
        case ("pointer", *_):
            return ["8x"]
        case ("int", bits, _):
            return ["i" if bits == 32 else "q"]
        case ("float",):
            return ["f"]
    return []
