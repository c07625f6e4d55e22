"""The ways an op can run. Tests that take the `backend` fixture run on each one that this machine has."""

import contextlib
import functools
import sys
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import torch_jit_ops
from torch_jit_ops import planning, registrations
from torch_jit_ops.planning import choice
from torch_jit_ops.planning.tiles import HopperTile
from torch_jit_ops.runtime import JitOp

from . import interpreter

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
ON_HOPPER = HAS_GPU and torch.cuda.get_device_capability() == (9, 0)

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs an H100 or H200")
needs_lazy_annotations = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")

_MODULES = [getattr(registrations, name) for name in registrations.__all__]
OPS = list({op.name: op for module in _MODULES for op in vars(module).values() if isinstance(op, JitOp)}.values())


def _interpret(op, *args, **kwargs):
    result, args = (None, args) if op.signature.mutated else (args[0], args[1:])
    interpreter.run(op, op.signature.join(args, kwargs), result)


def interpret_without_gpu(monkeypatch, *ops):
    for op in () if HAS_GPU else ops:
        monkeypatch.setattr(op, "reference", functools.partial(_interpret, op))


@dataclass(frozen=True)
class Backend:
    """ "tuned" and "portable" are the GPU's kernels, "interpreter" the portable ones, and "reference" plain PyTorch."""

    name: str

    @property
    def device(self):
        return "cuda" if self.name in ("tuned", "portable") else "cpu"

    @contextlib.contextmanager
    def active(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_jit_ops.options(portable=self.name == "portable"))
            for op in OPS if self.name == "interpreter" else ():
                stack.enter_context(mock.patch.object(op, "reference", functools.partial(_interpret, op)))
            yield self


BACKENDS = [Backend(name) for name in (("tuned", "portable") if HAS_GPU else ("interpreter", "reference"))]


def forget_plans():
    for op in OPS:
        op._cache.clear()


@contextlib.contextmanager
def forced(chosen, planes=False):
    """Plan every product with this `Choice`, and fp32 on planes or not."""
    forget_plans()
    try:
        with (
            mock.patch.object(choice, "choose", return_value=chosen),
            mock.patch.object(planning.planes, "pay", return_value=planes),
            mock.patch.object(planning.planes, "pay_apart", return_value=isinstance(chosen.tile, HopperTile)),
        ):
            yield
    finally:
        forget_plans()


@contextlib.contextmanager
def tf32():
    """`monkeypatch` cannot restore this setting, which is no real attribute."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before
