"""Establishes what a short method computes, by running it on symbols.

The method may name nothing outside a small vocabulary and its object's settings, so it has no other state to branch
on. Whatever a symbol cannot do raises, and the method then counts as unknown.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ..runtime.signature import parameter_names

MLP_CHILDREN = ("gate_proj", "up_proj", "down_proj", "act_fn")
_GATE_WORDS = {"act_fn", "chunk", "clamp", "float", "to", "dtype", "torch", "nn", "F", "functional"}
_GATE_WORDS |= {"sigmoid", "silu", "tanh"}

NUMBER, OTHER = "number", "other"
# Interleaved, "act_fn" or "silu", the names of alpha and of the limit, limit_after, and up_offset.
GateForm = tuple[bool, str, str | None, str | None, bool, float]


class _Symbol:
    """A formula as text, in which the order of a product's or a sum's operands does not show."""

    def __init__(self, name: str, *operands: Any) -> None:
        texts = [str(float(x)) if isinstance(x, int) else str(x) for x in operands]
        self.text = f"{name}({', '.join(sorted(texts) if name in ('*', '+') else texts)})"

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value")

    def __eq__(self, other: object) -> bool:
        raise TypeError("a symbol has no value")

    def __call__(self, x: "_Symbol") -> "_Symbol":
        return _Symbol("call", self, x)

    def __mul__(self, other: Any) -> "_Symbol":
        return _Symbol("*", self, other)

    def __add__(self, other: Any) -> "_Symbol":
        return _Symbol("+", self, other)

    __rmul__, __radd__ = __mul__, __add__

    def __neg__(self) -> "_Symbol":
        return _Symbol("-", self)

    def __getitem__(self, index: Any) -> "_Symbol":
        dots, part = index
        return _Symbol("slice", self, dots, part.start or 0, part.stop, part.step)

    def chunk(self, chunks: int, dim: int) -> list["_Symbol"]:
        return [_Symbol("chunk", self, chunks, dim, i) for i in range(chunks)]

    def clamp(self, min: Any = None, max: Any = None) -> "_Symbol":  # noqa: A002
        return _Symbol("clamp", self, min, max)

    def sigmoid(self) -> "_Symbol":
        return _Symbol("sigmoid", self)

    dtype = "dtype"

    def to(self, dtype: Any) -> "_Symbol":  # The ops compute a gate in fp32, and round it to its input's dtype.
        return self if dtype is self.dtype else _Symbol("to", self, dtype)

    def float(self) -> "_Symbol":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> "_Symbol":
        return _Symbol({torch.sigmoid: "sigmoid", functional.silu: "silu"}[function], *args)


class _Self:
    def __init__(self, members: dict[str, Any]) -> None:
        vars(self).update(members)


def _formula(method: Any, members: dict[str, Any]) -> str | None:
    if not inspect.isfunction(method) or method.__closure__ or len(parameter_names(method)) != 2:
        return None
    if any(inspect.iscode(constant) for constant in method.__code__.co_consts):  # It could name anything.
        return None
    try:
        result = method(_Self(members), _Symbol("x"))
    except Exception:
        return None
    return result.text if isinstance(result, _Symbol) else None


def _constant[Function: Callable[..., Any]](function: Function) -> Function:
    """Cache a pure function, and have `torch.compile` call it while tracing instead of looking inside."""
    cached = functools.cache(function)

    def call(*args: Any) -> Any:
        return cached(*args)

    call._dynamo_marked_constant = True  # type: ignore[attr-defined]  # The decorator for this imports Dynamo.
    return call  # type: ignore[return-value]


@functools.cache
def is_gated_mlp(forward: Any) -> bool:
    """Whether `forward(self, x)` is `down_proj(act_fn(gate_proj(x)) * up_proj(x))`, and nothing else."""
    if not inspect.isfunction(forward) or set(forward.__code__.co_names) != set(MLP_CHILDREN):
        return False
    children, x = {name: _Symbol(name) for name in MLP_CHILDREN}, _Symbol("x")
    gate, up, down, act = children.values()
    return _formula(forward, children) == down(act(gate(x)) * up(x)).text


@_constant
def gate_settings(method: Any) -> tuple[str, ...]:
    """The names in an expert layer's gate that have to be attributes of the layer."""
    names = method.__code__.co_names if inspect.isfunction(method) else ()
    return tuple(name for name in names if name not in _GATE_WORDS)


def _gate(form: GateForm) -> _Symbol:
    interleaved, function, alpha, limit, limit_after, up_offset = form
    x = _Symbol("x")
    gate, up = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    if limit:
        gate, up = gate if limit_after else gate.clamp(max=_Symbol(limit)), up.clamp(-_Symbol(limit), _Symbol(limit))
    if alpha:
        gate = gate * (gate * _Symbol(alpha)).sigmoid()
    else:
        gate = _Symbol("silu", gate) if function == "silu" else _Symbol("act_fn")(gate)
    if limit and limit_after:
        gate = gate.clamp(max=_Symbol(limit))
    return gate * (up + up_offset if up_offset else up)


@_constant
def gate_form(method: Any, kinds: tuple[Any, ...]) -> GateForm | None:
    """Which of `moe`'s gates `method(self, gate_up)` is. Each of its settings is None, a bool, NUMBER or OTHER."""
    if OTHER in kinds:
        return None
    settings = dict(zip(gate_settings(method), kinds, strict=True))
    numbers = [name for name, kind in settings.items() if kind == NUMBER]
    found = _formula(method, settings | {name: _Symbol(name) for name in (*numbers, "act_fn")})
    names, flags = (None, *numbers), (False, True)
    forms = itertools.product(flags, ("silu", "act_fn"), names, names, flags, (0.0, 1.0))
    return next((form for form in forms if _gate(form).text == found), None)
