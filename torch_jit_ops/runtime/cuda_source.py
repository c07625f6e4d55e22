"""A kernel in CUDA C++, and the text that is compiled for a set of constants."""

import math
import os
import re
import struct
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

CPP_TYPES = {
    torch.bool: "bool",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.uint16: "uint16_t",
    torch.int16: "int16_t",
    torch.uint32: "uint32_t",
    torch.int32: "int32_t",
    torch.uint64: "uint64_t",
    torch.int64: "int64_t",
    torch.float8_e4m3fn: "__nv_fp8_e4m3",
    torch.float8_e5m2: "__nv_fp8_e5m2",
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}
SWIZZLES = (0, 32, 64, 128)  # In bytes, in the order of the driver's modes.

_HEADER_OF: dict[Hashable, str] = {
    torch.float8_e4m3fn: "cuda_fp8.h",
    torch.float8_e5m2: "cuda_fp8.h",
    torch.float16: "cuda_fp16.h",
    torch.bfloat16: "cuda_bf16.h",
}
_WORD = r"[A-Za-z_][A-Za-z0-9_]*"
_NAME = re.compile(rf"{_WORD}(::{_WORD})*(<[A-Za-z0-9_:, <>-]*>)?")
# A false match only adds files to the key, so a directive counts anywhere in a line.
_INCLUDE = re.compile(r'#(?:[ \t]|/\*.*?\*/)*include[ \t]*(?:["<]([^">\n]+)[">])?')
_PATH_FLAGS = ("-I", "--include-path", "-include", "--pre-include")

Constants = Sequence[tuple[str, type, Hashable]]


@dataclass(frozen=True, init=False)
class CudaKernel:
    """The `__global__` function `name` of the CUDA C++ text `source`, for `Launch` and `compile_kernel`.

    A launch's constants are bools, ints, floats and dtypes. Those that `name` lists, as in "scale<T, BLOCK>",
    are template arguments. The others are declared before the source, as `constexpr` values and type aliases.

    Args:
        include: Folders that `#include` searches.
        flags: Options for NVRTC, such as "--use_fast_math".
        swizzles: For each `TensorMap` argument, its swizzle in bytes: 0, 32, 64 or 128. By default none has one.
    """

    source: str
    name: str
    include: tuple[Path, ...]
    flags: tuple[str, ...]
    swizzles: tuple[int, ...]

    def __init__(
        self,
        source: str,
        name: str,
        *,
        include: Sequence[str | os.PathLike[str]] = (),
        flags: Sequence[str] = (),
        swizzles: Sequence[int] = (),
    ) -> None:
        if not isinstance(source, str):
            raise TypeError(f"source is a {type(source).__name__}; expected CUDA C++ text")
        if not _NAME.fullmatch(name):
            raise ValueError(f"name is {name!r}; expected a kernel's name, such as 'scale' or 'lib::scale<T, BLOCK>'")
        if isinstance(include, str | os.PathLike) or isinstance(flags, str):
            raise TypeError("include or flags is a single value; expected a list")
        folders = tuple(Path(folder).absolute() for folder in include)
        if missing := [folder for folder in folders if not folder.is_dir()]:
            raise ValueError(f"include has {missing[0]}; expected folders that exist")
        if hidden := [flag for flag in flags if flag.lstrip().startswith(_PATH_FLAGS)]:
            raise ValueError(f"flags has {hidden[0]!r}, whose files the cache would not follow; use include")
        if not set(swizzles) <= set(SWIZZLES):
            raise ValueError(f"swizzles is {swizzles}; expected each to be one of {SWIZZLES}")
        source = source.removeprefix("\ufeff")  # `Path.read_text` keeps a byte order mark, which NVRTC rejects.
        vars(self).update(source=source, name=name, include=folders, flags=tuple(flags), swizzles=tuple(swizzles))

    @property
    def __name__(self) -> str:
        return self.name.partition("<")[0]

    def instantiate(self, constants: Constants) -> tuple[str, str]:
        """Return the source with its constants declared, and the C++ expression that names the kernel."""
        spelled = {name: _spell(name, value) for name, _, value in constants}
        function, bracket, listed = self.name.partition("<")
        arguments = set(re.findall(_WORD, listed))
        lines = sorted({f"#include <{_HEADER_OF[value]}>" for _, _, value in constants if value in _HEADER_OF})
        for name, (kind, text) in sorted(spelled.items()):
            if name not in arguments:
                lines.append(f"constexpr {kind} {name} = {text};" if kind else f"using {name} = {text};")
        listed = re.sub(rf"\b{_WORD}", lambda word: spelled[word[0]][1] if word[0] in spelled else word[0], listed)
        return "\n".join([*lines, f'#line 1 "{function}.cu"', self.source]), function + bracket + listed

    def included(self) -> list[tuple[str, bytes]]:
        """The name and content of each file in `include` that the source may read, whatever its `#if`s say."""
        found: dict[Path, tuple[str, bytes]] = {}
        pending: list[tuple[str, tuple[Path, ...]]] = [(self.source, ())]
        while pending:
            text, beside = pending.pop()
            for written in _INCLUDE.findall(re.sub(r"\\\r?\n", "", text)):
                for name, file in self._candidates(written, beside):
                    if file.is_file() and (real := file.resolve()) not in found:
                        found[real] = name, (content := file.read_bytes())
                        pending.append((content.decode(errors="replace"), (file.parent,)))
        return list(found.values())

    def _candidates(self, written: str, beside: tuple[Path, ...]) -> Iterator[tuple[str, Path]]:
        if written:
            yield from ((written, folder / written) for folder in (*beside, *self.include))
        else:  # A macro names the file, so it may be any.
            for folder in self.include:
                yield from ((str(file.relative_to(folder)), file) for file in sorted(folder.rglob("*")))


def _spell(name: str, value: object) -> tuple[str | None, str]:
    """A constant's C++ type, which is None for a dtype, and its value. Subclasses could print anything."""
    if not re.fullmatch(_WORD, name):
        raise ValueError(f"a constant is named {name!r}; expected a C++ identifier")
    if type(value) is bool:
        return "bool", str(value).lower()
    if type(value) is int:
        if not -(2**63) <= value < 2**64:
            raise ValueError(f"{name} is {value}; expected an integer that fits in 64 bits")
        if value.bit_length() < 32:
            return "int", str(value)
        if value < 0:  # The least integer has no literal.
            return "int64_t", f"({value + 1}LL - 1)"
        return ("int64_t", f"{value}LL") if value < 2**63 else ("uint64_t", f"{value}ULL")
    if type(value) is float:
        if math.isfinite(value):
            return "double", value.hex()
        return "double", f"__builtin_bit_cast(double, 0x{struct.pack('>d', value).hex()}ULL)"
    if type(value) is torch.dtype and value in CPP_TYPES:
        return None, CPP_TYPES[value]
    raise TypeError(f"{name} is {value!r}; expected a bool, an int, a float or a dtype that CUDA C++ has")
