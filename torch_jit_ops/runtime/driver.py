"""The CUDA driver, through cuda-python: contexts, loaded kernels and tensor maps."""

import ctypes
import functools
import math
import operator
import struct
from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings import driver as cuda

from . import binaries, parameters
from .arguments import TensorMap, Type
from .cuda_source import SWIZZLES
from .launch import Attributes, Variant
from .spec import SMALL_TENSOR, Memory, TensorSpec
from .store import Binary
from .target import Target, device_target

MAP_BYTES, MAP_ALIGNMENT = parameters.MAP_BYTES, parameters.MAP_ALIGNMENT
_PORTABLE_CLUSTER = 8
_DYNAMIC_LIMIT = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_LARGE_CLUSTERS = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
_WORD, _HEADER = array("Q", [0]), struct.Struct("6Q")
_BLOCK_FOLLOWS, _SIZE_FOLLOWS = cuda.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, cuda.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT
_SOME_ADDRESS = ctypes.c_void_p(512)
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
    """A kernel on one device."""

    handle: Any  # A `CUfunction`: the bindings would make one of an integer on every launch.
    library: Any
    binary: Binary
    target: Target
    numbers: parameters.Numbers  # Packs `Packed.numbers` into the parameter block, skipping the addresses.
    number_slots: tuple[parameters.Slot, ...]  # The offset and `struct` code of each, or None if it is not passed.
    address_offsets: tuple[int, ...]  # Where each pointer and each tensor map starts.
    lead: int  # Bytes from an aligned address to a block whose tensor maps are aligned.


_latest: dict[Hashable, tuple[Variant, Function]] = {}  # By constants and device.


def load(variant: Variant, device: int) -> Function:
    """Load a kernel on `device`, whose context must be current. It is never unloaded: a CUDA graph may refer to it."""
    latest = _latest.get((variant.constants, device))
    if latest is None or latest[0] != variant:  # Comparing the arguments' types is faster than hashing them.
        latest = _latest[variant.constants, device] = variant, _load(variant, device)
    return latest[1]


@functools.cache
def _load(variant: Variant, device: int) -> Function:
    target = device_target(device)
    return load_binary(binaries.binary(variant, target), variant.arguments, target)


def load_binary(binary: Binary, arguments: Type, target: Target) -> Function:
    """Load a copy of the kernel that nothing else shares, in the current context."""
    library = check(cuda.cuLibraryLoadData(binary.cubin, [], [], 0, [], [], 0))
    function = check(cuda.cuKernelGetFunction(check(cuda.cuLibraryGetKernel(library, binary.name.encode()))))
    check(cuda.cuFuncSetAttribute(function, _DYNAMIC_LIMIT, binary.shared_memory))
    if binary.parameters is not None and target.arch >= 90:  # C++ source may fix a cluster's size itself.
        check(cuda.cuFuncSetAttribute(function, _LARGE_CLUSTERS, 1))
    layout = parameters.lay_out(binary.name, arguments, binary.parameters, _parameters(function))
    return Function(function, library, binary, target, *layout)


def _parameters(function: Any) -> list[tuple[int, int]]:
    """The offset and size of each parameter."""
    found: list[tuple[int, int]] = []
    while not (info := cuda.cuFuncGetParamInfo(function, len(found)))[0]:
        found.append(info[1:])
    return found


def blank_parameters(function: Function) -> tuple["array[int]", int, int]:
    """Memory for a launch, its address, which is the `extra` argument, and the offset of the parameters in it."""
    size = function.numbers.size
    words = _WORD * ((_HEADER.size + MAP_ALIGNMENT + size) // 8 + 1)
    at = words.buffer_info()[0]
    start = _HEADER.size + (function.lead - at - _HEADER.size) % MAP_ALIGNMENT
    _HEADER.pack_into(words, 0, _BLOCK_FOLLOWS, at + start, _SIZE_FOLLOWS, at + 40, 0, size)
    return words, at, start


def dynamic_shared_memory(binary: Binary, attributes: Attributes) -> int:
    """A Triton kernel finds what it was given beyond its own at the end, so that is aligned for any swizzle."""
    size = binary.shared_memory + attributes.shared_memory
    return size + -size % 1024 if attributes.shared_memory and binary.parameters is None else size


def check_attributes(binary: Binary, target: Target, attributes: Attributes) -> None:
    """Raise if the target cannot start the kernel like this. Needs no GPU."""
    needed = binary.static_shared_memory + dynamic_shared_memory(binary, attributes)
    if needed > target.shared_memory:
        raise ValueError(
            f"{binary.name} needs {needed} bytes of shared memory; sm_{target.arch} has {target.shared_memory}"
        )
    if attributes.cluster and math.prod(attributes.cluster) > 1 and target.arch < 90:
        raise ValueError(f"cluster is {attributes.cluster}, but sm_{target.arch} has none; they need sm_90 or newer")


@functools.lru_cache(maxsize=4096)
def launch_config(function: Function, grid: tuple[int, ...], stream: int, attributes: Attributes) -> Any:
    binary, (dependent, cluster, shared_memory, threads) = function.binary, attributes
    if shared_memory or cluster:
        check_attributes(binary, function.target, attributes)
    if shared_memory:
        _allow_all_shared_memory(function)
    if binary.ctas > 1:
        grid, cluster = (grid[0] * binary.ctas, *grid[1:]), (binary.ctas, 1, 1)
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads or (binary.threads, 1, 1)
    config.sharedMemBytes = dynamic_shared_memory(binary, attributes)
    config.hStream = stream
    if (dependent or cluster) and function.target.arch >= 90:
        chosen = [_dependent_launch()] if dependent else []
        if cluster:
            chosen.append(_clusters_of(cluster))
            if math.prod(cluster) > _PORTABLE_CLUSTER:
                check(cuda.cuFuncSetAttribute(function.handle, _LARGE_CLUSTERS, 1))
        config.attrs, config.numAttrs = chosen, len(chosen)
    return config


def _allow_all_shared_memory(function: Function) -> None:
    """Raise the limit as far as it goes, so that no launch lowers it under another."""
    attribute = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
    static = check(cuda.cuFuncGetAttribute(attribute, function.handle))
    check(cuda.cuFuncSetAttribute(function.handle, _DYNAMIC_LIMIT, function.target.shared_memory - static))


def occupancy(function: Function, threads: int, shared_memory: int) -> int:
    """The blocks that fit on one SM, each with this much dynamic shared memory."""
    if shared_memory > function.binary.shared_memory:
        _allow_all_shared_memory(function)
    return int(check(cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(function.handle, threads, shared_memory)))


def is_capturing(stream: int) -> bool:
    return bool(check(cuda.cuStreamIsCapturing(stream)) != cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)


@functools.cache
def _clusters_of(blocks: tuple[int, ...]) -> Any:
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = blocks
    return attribute


@functools.cache
def _dependent_launch() -> Any:
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


_TF32 = int(cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32)
# Otherwise TMA only moves bits, so an element's size is all that its type has to say.
_MAP_TYPES = {
    1: int(cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8),
    2: int(cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16),
    4: int(cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32),
    8: int(cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT64),
}
_SIZES = [struct.Struct(f"{rank}Q").pack for rank in range(6)]
_EVERY_ELEMENT = array("I", [1] * 5).tobytes()  # For a map of any rank.
_NOT_INTERLEAVED = int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE)
_PROMOTION = int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B)  # 256 measured 1 to 4% slower.
_ZERO_FILL = int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)


@functools.cache
def _encoder() -> Callable[..., int]:
    """`cuTensorMapEncodeTiled` itself, as the bindings want an object for each size.

    It has no `argtypes`, so an `int` passes as C's, and a pointer has to be `bytes` or a `c_void_p`.
    """
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled


@functools.lru_cache(maxsize=1024)  # These come again with each new number of rows.
def _form(strides: tuple[int, ...], size: int, box: tuple[int, ...], mode: int) -> tuple[Any, ...]:
    """The encoder's arguments after the sizes. Dimensions go from the innermost on, which has no stride."""
    steps = array("Q", [stride * size for stride in strides[-2::-1] or (0,)]).tobytes()
    return steps, array("I", box[::-1]).tobytes(), _EVERY_ELEMENT, _NOT_INTERLEAVED, mode, _PROMOTION, _ZERO_FILL


@functools.cache
def _version() -> int:
    return int(check(cuda.cuDriverGetVersion()))


def encode_map(at: int, value: TensorMap, compiled: tuple[list[int], int]) -> None:
    """Write a tensor map at the aligned address `at`. The address in it is set before each launch.

    `compiled` is the box and the swizzle mode that the compiler chose.
    """
    tensor, block, swizzle, tf32 = value
    box, mode = compiled if swizzle is None else (block, SWIZZLES.index(swizzle))
    shape, strides, size = tensor.shape, tensor.strides, tensor.dtype.itemsize
    rank, kind, form = len(shape), _TF32 if tf32 else _MAP_TYPES[size], _form(strides, size, tuple(box), mode)
    if status := _encoder()(ctypes.c_void_p(at), kind, rank, _SOME_ADDRESS, _SIZES[rank](*shape[::-1]), *form):
        check((cuda.CUresult(status),))
    if (shape[0] - 1) * strides[0] * size >= SMALL_TENSOR:  # The first dimension mostly settles it.
        return
    if (sum(map(operator.mul, shape, strides)) - sum(strides)) * size + 1 < SMALL_TENSOR and _version() <= 13010:
        # These drivers set a bit that is wrong for small tensors; Triton clears it too.
        ctypes.c_uint8.from_address(at + 10).value &= ~32


@functools.cache
def maps_start_with_their_address() -> bool:
    """Whether `cuTensorMapReplaceAddress` only sets a map's first word, which takes a tenth of the time to do here.

    CUDA calls the map opaque, so the driver at hand is asked.
    """
    aligned = ctypes.create_string_buffer(MAP_BYTES + MAP_ALIGNMENT)
    at = ctypes.addressof(aligned) + -ctypes.addressof(aligned) % MAP_ALIGNMENT
    square = TensorSpec(Memory(Target.named("sm_90")), (64, 64), (64, 1), torch.float16)
    encode_map(at, TensorMap(square, square.shape), ([64, 64], 3))
    words = _MapWords.from_buffer_copy(ctypes.string_at(at, MAP_BYTES))
    words[0] = 0x7F12_3456_7890
    check(cuda.cuTensorMapReplaceAddress(cuda.CUtensorMap(_ptr=at), words[0]))
    return ctypes.string_at(at, MAP_BYTES) == bytes(words)
