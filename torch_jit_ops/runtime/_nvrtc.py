"""NVRTC as the compiler of a `CudaKernel`. It needs no GPU, and takes its headers from the installed wheels."""

import codecs
import functools
import hashlib
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from cuda import pathfinder
from cuda.bindings import nvrtc

from . import cuda_signature
from .launch import Variant
from .parameters import refuse_map_reductions
from .store import Binary, log

_PRELUDE = """\
typedef signed char int8_t; typedef unsigned char uint8_t;
typedef short int16_t; typedef unsigned short uint16_t;
typedef int int32_t; typedef unsigned int uint32_t;
typedef long long int64_t; typedef unsigned long long uint64_t;
typedef long long intptr_t; typedef unsigned long long uintptr_t;
typedef struct alignas(64) CUtensorMap_st { uint64_t opaque[16]; } CUtensorMap;
"""
_IN_STD = "".join(f"using ::{sign}int{bits}_t; " for sign in ("", "u") for bits in (8, 16, 32, 64, "ptr"))
# NVRTC cannot compile the real ones, and kernels include them for what the prelude has.
_STAND_INS = {b"cuda.h": b"\n", b"stdint.h": b"\n", b"cstdint": f"namespace std {{ {_IN_STD}}}\n".encode()}
# NVRTC also searches the program's folder, which must not be the working directory: no key would follow it.
_PROGRAM = b"/dev/null/generated.cu"


class _Built(NamedTuple):
    name: str
    probe: str
    ptx: str
    cubin: bytes
    log: str


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC error: {result[0].name}")
    return result[1] if len(result) > 1 else None


@functools.cache
def _headers() -> Path | None:
    """The CUDA headers of this Python environment. Those of a system toolkit may not suit the wheels' NVRTC."""
    found = pathfinder.find_nvidia_header_directory("cudart")
    if found and (Path(found).parent.parent.name == "nvidia" or Path(sys.prefix, "conda-meta").is_dir()):
        return Path(found)
    return None


@functools.cache
def _version() -> tuple[int, ...]:
    status, *version = nvrtc.nvrtcVersion()
    _check((status,))
    return tuple(version)


@functools.cache
def _compiler_identity() -> tuple[Any, ...]:
    """NVRTC reports no patch version. Sizes tell builds apart, and hold no path or date."""
    library, headers = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path, _headers()
    files = [*filter(None, [library]), *(sorted(headers.glob("cuda_[bf][fp][0-9]*.h*")) if headers else ())]
    return _version(), [os.path.getsize(file) for file in files]


def _flags(variant: Variant, arch: int) -> list[str]:
    given = variant.kernel.flags
    flags = [f"--gpu-architecture=sm_{arch}{'a' * (arch >= 90)}", "--ptxas-options=-v"]
    if not any(flag.startswith(("-std", "--std")) for flag in given):
        flags.append("--std=c++20")
    if variant.maxnreg:
        flags.append(f"--maxrregcount={variant.maxnreg:d}")
    if _version() >= (12, 9):
        flags.append("--no-cache")  # Its own cache starts the driver, and a hit has no report from ptxas.
    return [*flags, *given]


def source(variant: Variant) -> str:
    """The kernel's text after the generated declarations."""
    return _PRELUDE + variant.kernel.instantiate(variant.constants)[0]


def identity(variant: Variant, arch: int) -> str:
    """Text that differs whenever the binary may: source, included files, argument types, flags and compiler."""
    kernel = variant.kernel
    text = _PRELUDE, _STAND_INS, cuda_signature.PROBE, kernel.instantiate(variant.constants)
    files = [(name, hashlib.sha256(content).hexdigest()) for name, content in kernel.included()]
    launch = cuda_signature.essentials(variant.arguments), kernel.swizzles, variant.num_warps
    return repr((text, files, launch, _flags(variant, arch), _compiler_identity()))


def _fetch(program: Any, size_of: Any, get: Any) -> bytes:
    buffer = bytes(_check(size_of(program)) + 1)  # Python shares its one-byte strings, so none may be written to.
    _check(get(program, buffer))
    return buffer[:-1]


def _build(variant: Variant, arch: int) -> _Built:
    text, expression = variant.kernel.instantiate(variant.constants)
    names = [expression.encode(), cuda_signature.probe_of(expression).encode()]
    folders = [*variant.kernel.include, *filter(None, [_headers()])]
    flags = [os.fsencode(flag) for flag in (*_flags(variant, arch), *[f"-I{folder}" for folder in folders])]
    whole = f"{_PRELUDE}{text}\n{cuda_signature.PROBE}".encode()
    program = _check(nvrtc.nvrtcCreateProgram(whole, _PROGRAM, len(_STAND_INS), [*_STAND_INS.values()], [*_STAND_INS]))
    try:
        for name in names:
            _check(nvrtc.nvrtcAddNameExpression(program, name))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        report = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        printed = report.rstrip(b"\0").decode(errors="replace")
        if status:
            advice = "" if _headers() else "\nCUDA's headers were not found; install the nvidia-cuda-runtime wheel."
            for file, content in variant.kernel.included():
                if content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                    advice += f"\n{file} starts with a byte order mark; save it as UTF-8 without one."
            raise RuntimeError(f"{expression} does not compile for sm_{arch}:\n{printed or status.name}{advice}")
        lowered, probe = [_check(nvrtc.nvrtcGetLoweredName(program, name)).decode() for name in names]
        ptx = _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0").decode()
        return _Built(lowered, probe, ptx, _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), printed)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def listings(variant: Variant, arch: int) -> dict[str, str]:
    """The text of each stage of the compiler, by name. NVRTC shows nothing before PTX."""
    return {"ptx": _build(variant, arch).ptx}


def compile_binary(variant: Variant, arch: int) -> Binary:
    kernel = variant.kernel
    maps = cuda_signature.tensor_maps(kernel, variant.arguments, arch)
    built = _build(variant, arch)
    log.debug("NVRTC on %s:\n%s", kernel.name, built.log)
    codes = cuda_signature.match(kernel.name, built.probe, variant.arguments)
    if maps:
        refuse_map_reductions(kernel.name, built.ptx)
    usage = re.search(rf"entry function '{re.escape(built.name)}'.*?Used \d+ registers([^\n]*)", built.log, re.DOTALL)
    static = re.search(r"(\d+) bytes smem", usage[1]) if usage else None
    return Binary(
        built.name,
        built.cubin,
        32 * variant.num_warps,
        0,
        maps,
        parameters=codes,
        static_shared_memory=int(static[1]) if static else 0,
    )
