"""Where a launch's numbers and addresses go in a kernel's parameter block."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from .arguments import Type, parameter_codes

# A parameter's code is `struct`'s. Addresses are padding, and so is a null pointer, which stays zero.
POINTER, MAP, NULL = "8x", "128x", "4x4x"
MAP_BYTES, MAP_ALIGNMENT = 128, 64

Slot = tuple[int, str] | None


def leaves(described: Type) -> list[Type]:
    """The types of the arguments, with tuples flattened."""
    return [leaf for member in described[2:] for leaf in leaves(member)] if described[0] == "tuple" else [described]


def check_numbers(name: str, slots: Sequence[Slot], numbers: Sequence[Any]) -> None:
    """Raise for the first number that its parameter cannot hold."""
    for slot, number in zip(slots, numbers, strict=True):
        try:
            if slot:
                struct.pack(f"={slot[1]}", number)
        except (struct.error, OverflowError):
            code = slot[1] if slot else ""
            kind = "float" if code in "fd" else "unsigned integer" if code.isupper() else "integer"
            bits = 8 * struct.calcsize(f"={code}")
            raise ValueError(
                f"{name} was given {number} for a parameter ({bits}-bit {kind}) that cannot hold it"
            ) from None


class _SomeNumbers:
    """Like a `Struct`, for a C++ kernel: it takes no sizes after a tensor map, and chooses its own widths."""

    def __init__(self, name: str, layout: str, slots: Sequence[Slot]) -> None:
        self._name, self._struct, self._slots = name, struct.Struct(layout), slots
        self._passed = [i for i, slot in enumerate(slots) if slot]
        self.size = self._struct.size

    def pack_into(self, buffer: Any, offset: int, *numbers: Any) -> None:
        try:
            self._struct.pack_into(buffer, offset, *[numbers[i] for i in self._passed])
        except (struct.error, OverflowError):
            check_numbers(self._name, self._slots, numbers)
            raise


Numbers = struct.Struct | _SomeNumbers


class Layout(NamedTuple):
    numbers: Numbers
    number_slots: tuple[Slot, ...]
    address_offsets: tuple[int, ...]
    lead: int


def lay_out(name: str, arguments: Type, declared: list[str] | None, real: list[tuple[int, int]]) -> Layout:
    """`declared` are a C++ kernel's codes, and `real` the offset and size of each parameter that the driver found."""
    codes = [*parameter_codes(arguments), NULL, NULL] if declared is None else declared  # Triton's scratch pointers.
    sizes = [struct.calcsize(f"={code}") for code in codes]
    if sizes != [size for _, size in real]:
        raise RuntimeError(f"{name} takes parameters of {[s for _, s in real]} bytes; its arguments have {sizes}")
    layout, end = "=", 0
    for code, (offset, size) in zip(codes, real, strict=True):
        layout, end = f"{layout}{offset - end}x{code}", offset + size
    placed = [(offset, code) for code, (offset, _) in zip(codes, real, strict=True)]
    addresses = tuple(offset for offset, code in placed if code in (POINTER, MAP))
    lead = next((-offset % MAP_ALIGNMENT for offset, code in placed if code == MAP), 0)
    if declared is None:
        return Layout(struct.Struct(layout), tuple(slot for slot in placed if slot[1][-1] != "x"), addresses, lead)
    slots: list[Slot] = []
    for leaf, slot in zip(leaves(arguments), placed, strict=True):
        if leaf[0] == "map":
            slots += [None] * (2 * len(leaf[2]))
        elif leaf[0] in ("int", "float"):
            slots.append(slot)
    return Layout(_SomeNumbers(name, layout, slots), tuple(slots), addresses, lead)


def refuse_map_reductions(name: str, ptx: str) -> None:
    """Tensor maps are encoded as unsigned integers, so arithmetic through one would be silently wrong."""
    if "cp.reduce.async.bulk.tensor" in ptx:
        raise NotImplementedError(f"{name} reduces through a TensorMap, which can only load and store")
