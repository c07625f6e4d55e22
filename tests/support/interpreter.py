"""Runs an op's plan in Triton's interpreter, on CPU tensors, with every access checked against their bounds.

As it comes, the interpreter computes bf16 on the raw bits, misrounds casts to bf16 and FP8, does not fuse `fma`, and
keeps some masks as integers. `_like_a_gpu` mends these.
"""

import contextlib
import functools
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language import core
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from torch_jit_ops.kernels import groups, portable, quantize, routing, split
from torch_jit_ops.runtime import Counters, Target, _triton
from torch_jit_ops.runtime.scalars import RunTimeScalar

TARGET = Target.named("sm_89")  # The oldest with FP8, and without dependent launches, which are assembly.

_NARROW = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
    tl.float8e5: (torch.float8_e5m2, torch.uint8),
}


def _widen(handle):
    if handle.dtype.scalar not in _NARROW:
        return handle
    values = torch.from_numpy(np.array(handle.data)).view(_NARROW[handle.dtype.scalar][0])
    return TensorHandle(values.float().numpy(), tl.float32)


def _convert(handle, target):
    data = _widen(handle).data
    if target not in _NARROW:
        return TensorHandle(data.astype(interpreter._get_np_dtype(target)), target)
    dtype, bits = _NARROW[target]
    values = torch.from_numpy(np.array(data, dtype=np.float32))
    if dtype.itemsize == 1:  # The hardware's cast saturates.
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return TensorHandle(values.to(dtype).view(bits).numpy(), target)


def _erfc(x):
    return tl.tensor(TensorHandle(torch.special.erfc(torch.from_numpy(x.handle.data)).numpy(), x.dtype), x.type)


def _checked(access, mask_position, spans):
    def checked(self, pointers, *args):
        mask = np.broadcast_to(args[mask_position].data, pointers.data.shape).astype(bool)
        addresses = pointers.data[mask]
        inside = np.zeros(addresses.shape, bool)
        for start, end in spans:
            inside |= (addresses >= start) & (addresses < end)
        assert inside.all(), "a kernel reaches outside the memory of its arguments"
        return access(self, pointers, *args[:mask_position], TensorHandle(mask, tl.int1), *args[mask_position + 1 :])

    return checked


@contextlib.contextmanager
def _like_a_gpu(spans):
    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def rounded_cast(self, value, target):
        narrow = value.dtype.scalar in _NARROW or target.scalar in _NARROW
        return _convert(value, target.scalar) if narrow else cast(self, value, target)

    def fma(_, x, y, z):
        return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)

    mended = mock.patch.multiple(
        InterpreterBuilder,
        create=True,
        create_dot=lambda self, a, b, *rest: dot(self, _widen(a), _widen(b), *rest),
        create_fp_to_fp=lambda _, value, target, __: _convert(value, target.scalar),
        cast_impl=rounded_cast,
        create_fma=fma,
        create_masked_load=_checked(InterpreterBuilder.create_masked_load, 0, spans),
        create_masked_store=_checked(InterpreterBuilder.create_masked_store, 1, spans),
    )
    calls = mock.patch.object(JITFunction, "__call__", lambda kernel, *args, **kw: _rewritten(kernel.fn)(*args, **kw))
    scope = interpreter._patch_lang(_widen)  # Patches the language modules among that function's globals.
    scope.set_attr(core.tensor, "__index__", lambda self: int(self.handle.data.item()))
    scope.set_attr(core.constexpr, "__len__", lambda self: len(self.value))
    scope.set_attr(libdevice, "erfc", _erfc)
    for module in (groups, portable, quantize, routing, split):
        scope.set_attr(module, "range", _range)
    try:
        with mended, calls, np.errstate(all="ignore"):
            yield
    finally:
        scope.restore()


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _scalar(value, dtype, numpy_type):
    return tl.tensor(TensorHandle(np.array([value], numpy_type), dtype), dtype)


def _range(*bounds):
    """A loop's counter is a tensor on a GPU."""
    return (_scalar(i, tl.int32, np.int32) for i in range(*bounds))


def _argument(described, numbers, addresses):
    match described:
        case ("tuple", kind, *members):
            return getattr(kind, "_make", tuple)([_argument(member, numbers, addresses) for member in members])
        case ("constant", _, value):
            return value
        case ("pointer", dtype, multiple):
            address = next(addresses)
            assert address % multiple == 0
            return _scalar(address, tl.str_to_ty("*" + _triton._ELEMENTS[dtype], None), np.uint64)
        case ("int", bits, _):
            return _scalar(next(numbers), *((tl.int32, np.int32) if bits == 32 else (tl.int64, np.int64)))
    return _scalar(next(numbers), tl.float32, np.float32)


def run(op, args, result):
    """Fill `result`, or the arguments that the op writes, as the op's kernels would."""
    plan = op.plan(args, result, TARGET)
    results = [result] if isinstance(result, torch.Tensor) else list(result or ())
    tensors = [args[i] for i in op.signature.tensors] + results
    specs = [*plan.inputs, *plan.outputs]
    spans = [(x.data_ptr(), x.data_ptr() + spec.span) for x, spec in zip(tensors, specs, strict=True) if spec]
    counters, scratch = torch.zeros(Counters.SIZE, dtype=torch.int32), {}
    spans.append((counters.data_ptr(), counters.data_ptr() + counters.nbytes))
    for x in results:  # All ones is a NaN in every float format.
        x.untyped_storage().fill_(255)

    def address(value):
        if isinstance(value, Counters):
            return counters.data_ptr()
        memory = value.memory
        if memory.slot is not None:
            return tensors[memory.slot].data_ptr() + value.offset
        if memory not in scratch:
            scratch[memory] = block = torch.full((memory.scratch_bytes,), 255, dtype=torch.uint8)
            spans.append((block.data_ptr(), block.data_ptr() + block.nbytes))
        return scratch[memory].data_ptr() + value.offset

    builder, scalars = interpreter.interpreter_builder, [args[i] for i in op.signature.scalars]
    with _like_a_gpu(spans):
        for launch in plan.launches:
            numbers = (scalars[x.index] if isinstance(x, RunTimeScalar) else x for x in launch.args.numbers)
            arguments = _argument(launch.args.type, numbers, map(address, launch.args.addressed))
            builder.set_grid_dim(*launch.grid)
            for block in reversed(list(np.ndindex(*launch.grid))):  # Blocks may run in any order.
                builder.set_grid_idx(*block)
                launch.variant.kernel(*arguments, **{name: value for name, _, value in launch.variant.constants})
    assert not counters.any(), "a kernel left its counters set"
