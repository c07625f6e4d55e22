"""The CUDA driver, through cuda-python: contexts, loaded kernels and tensor maps."""

import ctypes
import functools
import operator
import struct
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cuda

from . import binaries
from .arguments import parameter_codes
from .launch import Variant
from .spec import SMALL_TENSOR
from .store import Binary
from .target import device_target

MAP_BYTES, MAP_ALIGNMENT = 128, 64
_SOME_ADDRESS = 512
_MapWords = ctypes.c_uint64 * (MAP_BYTES // 8)


def check(result: tuple[Any, ...]) -> Any:
    """Raise if a driver call failed, and return its first result otherwise."""
    if result[0]:
        raise RuntimeError(f"CUDA driver error: {result[0].name}")
    return result[1] if len(result) > 1 else None


@functools.cache
def _primary_context(device: int) -> Any:
    check(cuda.cuInit(0))
    return check(cuda.cuDevicePrimaryCtxRetain(check(cuda.cuDeviceGet(device))))


def activate(device: int) -> None:
    """Make the device's context current. A new thread has none until PyTorch happens to need one."""
    check(cuda.cuCtxSetCurrent(_primary_context(device)))


@dataclass(frozen=True, eq=False)
class Function:
    """A kernel on one device. It is never unloaded, as a CUDA graph may refer to it."""

    handle: int
    binary: Binary
    numbers: struct.Struct  # Packs the numbers into the parameter block, skipping the addresses.
    address_offsets: tuple[int, ...]  # Where each pointer and each tensor map starts.
    lead: int  # Bytes from an aligned address to a block whose tensor maps are aligned.


@functools.cache
def load(variant: Variant, device: int) -> Function:
    """Load a kernel on `device`, whose context must be current."""
    binary = binaries.binary(variant, device_target(device))
    library = check(cuda.cuLibraryLoadData(binary.cubin, [], [], 0, [], [], 0))
    function = check(cuda.cuKernelGetFunction(check(cuda.cuLibraryGetKernel(library, binary.name.encode()))))
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    check(cuda.cuFuncSetAttribute(function, limit, binary.shared_memory))

    codes = parameter_codes(variant.arguments)
    sizes, real = [*map(struct.calcsize, codes), 8, 8], _parameters(function)  # Triton adds two scratch pointers.
    if sizes != [size for _, size in real]:
        raise RuntimeError(
            f"{binary.name} takes parameters of {[s for _, s in real]} bytes; its arguments have {sizes}"
        )
    layout, end = "=", 0
    for code, (offset, size) in zip([*codes, "8x", "8x"], real, strict=True):
        layout, end = f"{layout}{offset - end}x{code}", offset + size
    addresses = [(offset, size) for code, (offset, size) in zip(codes, real, strict=False) if code.endswith("x")]
    lead = next((-offset % MAP_ALIGNMENT for offset, size in addresses if size == MAP_BYTES), 0)
    return Function(int(function), binary, struct.Struct(layout), tuple(offset for offset, _ in addresses), lead)


def _parameters(function: Any) -> list[tuple[int, int]]:
    """The offset and size of each parameter."""
    found: list[tuple[int, int]] = []
    while not (info := cuda.cuFuncGetParamInfo(function, len(found)))[0]:
        found.append(info[1:])
    return found


def parameter_header(at: int, block: int, size: int) -> tuple[int, ...]:
    """The words of a launch's `extra` argument at address `at`, for a block of `size` bytes at `block`."""
    return cuda.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, block, cuda.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT, at + 40, 0, size


@functools.lru_cache(maxsize=4096)
def launch_config(function: Function, grid: tuple[int, ...], stream: int, dependent: bool) -> Any:
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = function.binary.threads, 1, 1
    config.sharedMemBytes = function.binary.shared_memory
    config.hStream = stream
    if dependent:
        config.attrs, config.numAttrs = [_dependent_launch()], 1
    return config


@functools.cache
def _dependent_launch() -> Any:
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


# TMA only moves bits here, so an element's size is all that its type has to say.
_MAP_TYPES = {
    1: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
    8: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT64,
}


@functools.cache
def _map_options(box: tuple[int, ...], swizzle: int) -> tuple[Any, ...]:
    return (
        [cuda.cuuint32_t(size) for size in reversed(box)],
        [cuda.cuuint32_t(1)] * len(box),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle(swizzle),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


@functools.cache
def _version() -> int:
    return int(check(cuda.cuDriverGetVersion()))


@functools.lru_cache(maxsize=256)  # A weight comes again with each new batch size.
def encode_map(
    shape: tuple[int, ...], strides: tuple[int, ...], size: int, box: tuple[int, ...], swizzle: int
) -> bytes:
    """A tensor map for elements of `size` bytes. Its address is set before each launch."""
    extents = list(map(cuda.cuuint64_t, shape[::-1]))
    steps = [cuda.cuuint64_t(stride * size) for stride in strides[-2::-1] or (0,)]
    made = cuda.cuTensorMapEncodeTiled(
        _MAP_TYPES[size], len(shape), _SOME_ADDRESS, extents, steps, *_map_options(box, swizzle)
    )
    encoded = check(made)
    words = _MapWords.from_address(encoded.getPtr())
    if _version() <= 13010 and (sum(map(operator.mul, shape, strides)) - sum(strides)) * size + 1 < SMALL_TENSOR:
        words[1] &= ~(1 << 21)  # These drivers set a bit that is wrong for small tensors; Triton clears it too.
    return bytes(words)


@functools.cache
def maps_start_with_their_address() -> bool:
    """Whether `cuTensorMapReplaceAddress` only sets a map's first word, which takes a tenth of the time to do here.

    CUDA calls the map opaque, so the driver at hand is asked.
    """
    words = _MapWords.from_buffer_copy(encode_map((64, 64), (64, 1), 2, (64, 64), 3))
    aligned = ctypes.create_string_buffer(MAP_BYTES + MAP_ALIGNMENT)
    at = ctypes.addressof(aligned) + -ctypes.addressof(aligned) % MAP_ALIGNMENT
    ctypes.memmove(at, words, MAP_BYTES)
    words[0] = 0x7F12_3456_7890
    check(cuda.cuTensorMapReplaceAddress(cuda.CUtensorMap(_ptr=at), words[0]))
    return ctypes.string_at(at, MAP_BYTES) == bytes(words)
