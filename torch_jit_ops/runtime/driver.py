"""The CUDA driver, through cuda-python: contexts, loaded kernels and tensor maps."""

import ctypes
import functools
import struct
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cuda

from . import binaries
from .arguments import TensorMap, parameter_codes
from .launch import Variant
from .store import Binary
from .target import device_target

MAP_ALIGNMENT = 64
_SOME_ADDRESS = 512
_SMALL = 128 * 1024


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


@dataclass(frozen=True)
class Function:
    """A kernel on one device. It is never unloaded, as a CUDA graph may refer to it."""

    handle: int
    binary: Binary
    parameters: struct.Struct  # The parameters' layout in a host buffer,
    offsets: tuple[int, ...]  # and where each one starts.


@functools.cache
def load(variant: Variant, device: int) -> Function:
    """Load a kernel on `device`, whose context must be current."""
    binary = binaries.binary(variant, device_target(device))
    library = check(cuda.cuLibraryLoadData(binary.cubin, [], [], 0, [], [], 0))
    function = check(cuda.cuKernelGetFunction(check(cuda.cuLibraryGetKernel(library, binary.name.encode()))))
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    check(cuda.cuFuncSetAttribute(function, limit, binary.shared_memory))

    layout, offsets, sizes = "=", [], []
    for code in [*parameter_codes(variant.arguments), "8x", "8x"]:  # Triton adds two scratch pointers.
        sizes.append(struct.calcsize(code))
        layout += f"{-struct.calcsize(layout) % min(sizes[-1], MAP_ALIGNMENT)}x"
        offsets.append(struct.calcsize(layout))
        layout += code
    if sizes != (real := _parameter_sizes(function)):
        raise RuntimeError(f"{binary.name} takes parameters of {real} bytes; its arguments have {sizes}")
    return Function(int(function), binary, struct.Struct(layout), tuple(offsets))


def _parameter_sizes(function: Any) -> list[int]:
    sizes: list[int] = []
    while not (info := cuda.cuFuncGetParamInfo(function, len(sizes)))[0]:
        sizes.append(info[2])
    return sizes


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


def encode_map(at: int, described: TensorMap, box: list[int], swizzle: int) -> Any:
    """Write a tensor map at the host address `at`. Its data address is set before each launch."""
    tensor, _, rows = described
    size = tensor.dtype.itemsize
    shape = list(map(cuda.cuuint64_t, tensor.shape[::-1]))
    strides = [cuda.cuuint64_t(stride * size) for stride in tensor.strides[-2::-1] or (0,)]
    options = _map_options((*box[:-2], rows, box[-1]) if rows else tuple(box), swizzle)
    encoded = check(cuda.cuTensorMapEncodeTiled(_MAP_TYPES[size], len(shape), _SOME_ADDRESS, shape, strides, *options))
    ctypes.memmove(at, encoded.getPtr(), 128)
    if (tensor.shape[0] - 1) * tensor.strides[0] < _SMALL and tensor.span < _SMALL and _version() <= 13010:
        # These drivers set a bit that is wrong for small tensors; CUTLASS and Triton clear it too.
        ctypes.c_uint64.from_address(at + 8).value &= ~(1 << 21)
    return cuda.CUtensorMap(_ptr=at)
