"""Learns a function's calls of ops as formulas of its sizes. The one module that uses PyTorch's symbolic shapes.

A trace on fake tensors holds for the sizes that pass its guards, and the other sizes get traces of their own.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.nn.utils.stateless import _reparametrize_module as holding
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.printers import PythonPrinter

from ..runtime import JitOp
from ..runtime.op import OPS
from ..runtime.spec import ALIGNMENT
from .layouts import strided
from .sweeps import Point, Sweep

__all__ = ["holding", "trace", "tree_leaves", "tree_map_only"]

MANY_TRACES = 32
_meta = functools.lru_cache(maxsize=64)(strided)  # Weights come again with each size.


class _Recorder(TorchDispatchMode):
    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__()
        self.mode = mode
        self.calls: list[tuple[JitOp, list[Any]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op := OPS.get(func.name()):
            self.calls.append((op, [_Layout.of(x) for x in op.signature.join(args, kwargs or {})]))
        if func is not torch.ops.aten.lift_fresh.default:  # A fake mode may really run an op on real tensors.
            args, kwargs = tree_map_only(torch.Tensor, self._fake, (args, kwargs))
        return func(*args, **kwargs or {})

    def _fake(self, x: torch.Tensor) -> torch.Tensor:
        return x if isinstance(x, FakeTensor) else self.mode.from_tensor(x)


class _Layout(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype

    @staticmethod
    def of(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return _Layout(tuple(x.shape), x.stride(), x.storage_offset() % (ALIGNMENT // x.itemsize), x.dtype)


class _Formulas:
    """Writes values as Python in the sizes, since evaluating them with SymPy would take far longer than planning."""

    def __init__(self, sizes: Sequence[Any]) -> None:
        self.names = [f"_{i}" if isinstance(size, int) else str(size.node.expr) for i, size in enumerate(sizes)]
        self.constants: list[Any] = []

    def is_known(self, expression: Any) -> bool:
        return {str(symbol) for symbol in expression.free_symbols} <= set(self.names)

    def text(self, value: Any, op: JitOp) -> str:
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            if not self.is_known(value.node.expr):
                raise ValueError(
                    f"an argument of {op.name} depends on the values in a tensor, which warmup cannot know; "
                    "warm up that op by its weight's shape"
                )
            return PythonPrinter().doprint(value.node.expr)
        if isinstance(value, tuple | list):
            members = "".join(f"{self.text(member, op)}, " for member in value)
            return f"meta({members})" if isinstance(value, _Layout) else f"({members})"
        if type(value) is int:
            return str(value)
        if (type(value), value) not in self.constants:
            self.constants.append((type(value), value))
        return f"constants[{self.constants.index((type(value), value))}][1]"

    def function(self, text: str) -> Callable[..., Any]:
        scope = {**SYMPY_INTERP, "meta": _meta, "constants": self.constants}
        return eval(f"lambda {', '.join(self.names)}: {text}", scope)


def _trace_at(run: Callable[..., None], point: Point) -> tuple[dict[Any, Callable[..., Any]], Callable[..., bool]]:
    """The distinct calls, and a test of whether they hold for other sizes."""
    env = ShapeEnv()
    mode = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True, static_shapes=True)
    sizes: list[Any] = list(point)
    for i, size in enumerate(point):
        if size > 1:  # PyTorch assumes this of every symbol, without a guard.
            symbol = env.create_symbol(size, ConstantSource(f"size{i}"), DimDynamic.DYNAMIC)
            sizes[i] = env.create_symintnode(symbol, hint=size)
    formulas, recorder = _Formulas(sizes), _Recorder(mode)
    with (
        torch.compiler.set_stance("force_eager"),
        torch.autograd.set_multithreading_enabled(False),
        enable_python_dispatcher(),  # Some of PyTorch's composites in C++ would fix the sizes.
        mode,
        recorder,
    ):
        run(mode.from_tensor, *sizes)
    texts = dict.fromkeys((op, formulas.text(args, op)) for op, args in recorder.calls)
    guards = [f"{name} {'>' if size > 1 else '=='} 1" for name, size in zip(formulas.names, point, strict=True)]
    guards += [f"({PythonPrinter().doprint(x.expr)})" for x in env.guards if formulas.is_known(x.expr)]
    return {call: formulas.function(call[1]) for call in texts}, formulas.function(" and ".join(guards))


def trace(run: Callable[..., None], points: Sequence[Point], advance: Callable[[int], object]) -> Iterator[Sweep]:
    """The calls that `run(to_fake, *point)` makes for all of `points`."""
    traces = 0
    while points:
        try:
            calls, holds = _trace_at(run, last := points[-1])
        except Exception as error:
            error.add_note(f"warmup was tracing on fake tensors, with {' x '.join(map(str, points[-1]))} rows")
            raise
        covered = dict.fromkeys(point for point in points if point == last or holds(*point))
        yield from (Sweep(op, arguments, list(covered)) for (op, _), arguments in calls.items())
        points = [point for point in points if point not in covered]
        advance(len(covered))
        if (traces := traces + 1) == MANY_TRACES and len(points) > MANY_TRACES:
            warnings.warn("the model's code depends on the exact size, so warmup has to trace each one", stacklevel=2)
