"""A C++ kernel's real parameters, as the compiler sees them, matched with a launch's arguments.

Beside the kernel, NVRTC is asked for the name of an empty one whose template arguments are a number for
each parameter. Those numbers can be read from the mangled name.
"""

import re

import torch

from .arguments import Type
from .cuda_source import CPP_TYPES, SWIZZLES, CudaKernel
from .parameters import MAP, NULL, POINTER, leaves

# A parameter's number is its type's place here, plus `_POINTS` for a pointer to it.
_KINDS: list[torch.dtype | str] = ["other", "CUtensorMap", "char", *CPP_TYPES]
_POINTS = 100
_SPELLINGS = [
    *[(CPP_TYPES[kind] if isinstance(kind, torch.dtype) else kind, kind) for kind in _KINDS[1:]],
    ("long", torch.int64),
    ("unsigned long", torch.uint64),
]
_INTEGERS = {
    "char": "b",
    torch.bool: "?",
    torch.int8: "b",
    torch.uint8: "B",
    torch.int16: "h",
    torch.uint16: "H",
    torch.int32: "i",
    torch.uint32: "I",
    torch.int64: "q",
    torch.uint64: "Q",
}
_FLOATS = {torch.float32: "f", torch.float64: "d"}
_ANY_TENSOR = ("other", "char", torch.uint8)  # Pointers to void, to vectors and structures, and to raw bytes.

PROBE = """
#line 1 "<parameter probe>"
struct __half; struct __nv_bfloat16; struct __nv_fp8_e4m3; struct __nv_fp8_e5m2;
namespace dgjit_probe {
template <class T_> struct kind { static constexpr int value = 0; };
template <class T_> struct kind<const T_> : kind<T_> {};
template <class T_> struct kind<volatile T_> : kind<T_> {};
template <class T_> struct kind<const volatile T_> : kind<T_> {};
template <class T_> struct kind<T_* __restrict__> : kind<T_*> {};
template <class T_> struct kind<T_*> { static constexpr int value = POINTS + kind<T_>::value; };
KINDS
template <int... N_> struct numbers {};
template <class... P_> __device__ numbers<kind<P_>::value...> describe(void (*)(P_...));
template <class T_> __global__ void report() {}
}
""".replace("POINTS", str(_POINTS)).replace(
    "KINDS",
    "\n".join(
        f"template <> struct kind<{spelling}> {{ static constexpr int value = {_KINDS.index(kind)}; }};"
        for spelling, kind in _SPELLINGS
    ),
)


def probe_of(expression: str) -> str:
    """The name expression that describes the kernel `expression`."""
    return f"dgjit_probe::report<decltype(dgjit_probe::describe(&{expression}))>"


def essentials(arguments: Type) -> list[Type]:
    """The arguments' types without the widths and multiples that only Triton compiles in."""
    return [leaf[: {"pointer": 2, "int": 1}.get(leaf[0], 3)] for leaf in leaves(arguments)]


def match(name: str, lowered_probe: str, arguments: Type) -> list[str]:
    """Return the code of each parameter, or raise if an argument does not suit it."""
    numbers, given = list(map(int, re.findall(r"Li(\d+)E", lowered_probe))), essentials(arguments)
    if len(numbers) != len(given):
        raise TypeError(
            f"{name} takes {len(numbers)} arguments ({', '.join(map(_parameter_text, numbers))}); "
            f"got {len(given)} ({', '.join(map(_argument_text, given))})"
        )
    codes = []
    for position, (number, argument) in enumerate(zip(numbers, given, strict=True)):
        if (code := _code(number, argument)) is None:
            raise TypeError(
                f"args[{position}] of {name} is {_argument_text(argument)}, "
                f"but the kernel's parameter is {_parameter_text(number)}"
            )
        codes.append(code)
    return codes


def _code(number: int, argument: Type) -> str | None:
    depth, kind = number // _POINTS, _KINDS[number % _POINTS]
    match argument:
        case ("pointer", dtype) if depth == 1 and (kind == dtype or kind in _ANY_TENSOR):
            return POINTER
        case ("pointer", torch.int64 | torch.uint64) if depth > 1:  # A table of addresses.
            return POINTER
        case ("constant", _, None) if depth:
            return NULL
        case ("map", *_) if not depth and kind == "CUtensorMap":
            return MAP
        case ("int",) if not depth and kind in _INTEGERS:
            return _INTEGERS[kind]
        case ("int" | "float",) if not depth and isinstance(kind, torch.dtype):
            return _FLOATS.get(kind)
    return None


def _parameter_text(number: int) -> str:
    depth, kind = number // _POINTS, _KINDS[number % _POINTS]
    if kind == "other":
        return "a pointer" if depth else "a structure or an enum, which cannot be passed"
    return (CPP_TYPES[kind] if isinstance(kind, torch.dtype) else kind) + "*" * depth


def _argument_text(argument: Type) -> str:
    match argument:
        case ("pointer", dtype):
            return f"a {dtype} tensor"
        case ("constant", _, value):
            return "None" if value is None else "a Constant, which C++ takes as a keyword"
    return {"map": "a TensorMap", "int": "an int", "float": "a float"}[argument[0]]


def tensor_maps(kernel: CudaKernel, arguments: Type, arch: int) -> list[tuple[list[int], int]]:
    """The box and the swizzle mode of each `TensorMap`. The driver would only call a wrong one invalid."""
    maps = [leaf[1:] for leaf in leaves(arguments) if leaf[0] == "map"]
    swizzles = kernel.swizzles or (0,) * len(maps)
    if len(swizzles) != len(maps):
        raise ValueError(f"{kernel.name} has {len(swizzles)} swizzles; expected {len(maps)}, one for each TensorMap")
    if maps and arch < 90:
        raise NotImplementedError(f"{kernel.name} takes a TensorMap, which needs sm_90 or newer; got sm_{arch}")
    for (dtype, block), swizzle in zip(maps, swizzles, strict=True):
        row = block[-1] * dtype.itemsize
        if len(block) > 5 or not all(0 < size <= 256 for size in block) or row % 16 or 0 < swizzle < row:
            raise ValueError(
                f"a TensorMap of {kernel.name} has the block {block} of {dtype}; expected up to 5 sizes from 1 to 256, "
                f"and rows of a multiple of 16 bytes{f', at most {swizzle}' * bool(swizzle)}"
            )
    return [(list(block), SWIZZLES.index(swizzle)) for (_, block), swizzle in zip(maps, swizzles, strict=True)]
