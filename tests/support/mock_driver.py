"""A CUDA driver that records launches. It reads each kernel's parameter layout from the real cubin."""

import contextlib
import ctypes
import struct
from types import SimpleNamespace
from unittest import mock

import torch
from cuda.bindings import driver as cuda

from torch_jit_ops.runtime import Target, cubin, driver, standalone

from .backends import HAS_GPU

OK = cuda.CUresult.CUDA_SUCCESS
_PARAMETER = 0x17


def _layout(image, name):
    records, at, found = cubin._sections(image)[f".nv.info.{name}"], 0, {}
    while at < len(records):
        form, attribute, size = struct.unpack_from("<BBH", records, at)
        if attribute == _PARAMETER:
            _, position, offset, bits = struct.unpack_from("<IHHI", records, at + 4)
            found[position] = offset, bits >> 18
        at += 4 + size * (form == 4)
    return [found[position] for position in sorted(found)]


class MockDriver:
    def __init__(self):
        self.images, self.layouts, self.launches, self.unloaded, self.limits = [], [], [], [], {}
        self.capturing = False

    def calls(self):
        status = cuda.CUstreamCaptureStatus
        return {
            "cuLibraryLoadData": self._load,
            "cuLibraryGetKernel": self._kernel,
            "cuKernelGetFunction": lambda kernel: (OK, cuda.CUfunction(int(kernel))),
            "cuFuncGetParamInfo": self._parameter,
            "cuFuncSetAttribute": lambda _, name, value: (OK, self.limits.update({name.name: value}))[:1],
            "cuFuncGetAttribute": lambda name, function: (OK, 0),
            "cuOccupancyMaxActiveBlocksPerMultiprocessor": lambda _, threads, shared: (OK, 2048 // threads),
            "cuStreamIsCapturing": lambda stream: (OK, status(int(self.capturing))),
            "cuTensorMapReplaceAddress": self._readdress,
            "cuLaunchKernelEx": self._launch,
            "cuLibraryUnload": lambda library: (OK, self.unloaded.append(int(library)))[:1],
        }

    def _load(self, image, *_):
        self.images.append(image)
        return OK, cuda.CUlibrary(len(self.images))

    def _kernel(self, library, name):
        self.layouts.append(_layout(self.images[int(library) - 1], name.decode()))
        return OK, cuda.CUkernel(len(self.layouts))

    def _parameter(self, function, position):
        layout = self.layouts[int(function) - 1]
        return (OK, *layout[position]) if position < len(layout) else (cuda.CUresult.CUDA_ERROR_INVALID_VALUE, 0, 0)

    def _readdress(self, tensor_map, address):
        assert tensor_map.getPtr() % 64 == 0
        ctypes.c_uint64.from_address(tensor_map.getPtr()).value = address
        return (OK,)

    def _launch(self, config, function, _, extra):
        _, start, _, size_at, _ = struct.unpack("5Q", ctypes.string_at(extra, 40))
        block = ctypes.string_at(start, ctypes.c_uint64.from_address(size_at).value)
        values = [block[offset : offset + size] for offset, size in self.layouts[int(function) - 1]]
        self.launches.append(SimpleNamespace(config=config, values=values))
        return (OK,)


def _typed(real, fake):
    """The bindings convert their arguments before they look for a driver, so they still refuse wrong types."""

    def call(*args):
        if not HAS_GPU:
            with contextlib.suppress(RuntimeError):
                real(*args)
        return fake(*args)

    return call


@contextlib.contextmanager
def mock_driver(target="sm_90"):
    """Inside, CPU tensors pass for those of the loaded kernel's device."""
    fake, check_call = MockDriver(), standalone.check_call
    patches = [
        mock.patch.multiple(cuda, **{name: _typed(getattr(cuda, name), call) for name, call in fake.calls().items()}),
        mock.patch.multiple(driver, activate=lambda device: None, encode_map=lambda at, *_: ctypes.memset(at, 7, 128)),
        mock.patch.multiple(
            standalone,
            device_target=lambda device: Target.named(target),
            check_call=lambda variant, _, *rest: check_call(variant, torch.device("cpu"), *rest),
        ),
        mock.patch.multiple(
            torch.cuda,
            device=contextlib.nullcontext,
            synchronize=lambda device: None,
            is_current_stream_capturing=lambda: fake.capturing,
        ),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        try:
            yield fake
        finally:
            driver.launch_config.cache_clear()
