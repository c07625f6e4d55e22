"""Recognises an activation however it is spelled, by multiplying its formula out.

Inductor's graphs hold activations in pieces, which differ between releases, and models write their own.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

aten = torch.ops.aten

Term = frozenset[tuple[Hashable, int]]  # Factors with their powers.
DIGITS = 7  # Coefficients that agree as fp32 numbers are the same.


@dataclass(frozen=True)
class Formula:
    """A polynomial whose factors are variables, or functions of other formulas."""

    terms: tuple[tuple[Term, float], ...]

    @staticmethod
    def of(x: "Formula | float") -> "Formula":
        return x if isinstance(x, Formula) else Formula(((frozenset(), float(x)),))

    @staticmethod
    def variable(name: Hashable) -> "Formula":
        return Formula(((frozenset({(name, 1)}), 1.0),))

    @property
    def key(self) -> Hashable:
        return frozenset((term, f"{factor:.{DIGITS - 1}e}") for term, factor in self.terms)

    def through(self, function: str) -> "Formula":
        return Formula.variable((function, self.key))

    def __add__(self, other: "Formula | float") -> "Formula":
        total = dict(self.terms)
        for term, factor in Formula.of(other).terms:
            total[term] = total.get(term, 0) + factor
        return Formula(tuple(total.items()))  # A term that cancels stays, since it may hold an infinity.

    def __mul__(self, other: "Formula | float") -> "Formula":
        total = Formula(())
        for left, x in self.terms:
            for right, y in Formula.of(other).terms:
                total += Formula(((frozenset((Counter(dict(left)) + Counter(dict(right))).items()), x * y),))
        return total


def _sigmoid(x: Formula) -> Formula:
    return ((x * -1).through("exp") + 1).through("reciprocal")


def _divide(x: Formula, y: Formula | float) -> Formula | None:
    return x * y.through("reciprocal") if isinstance(y, Formula) else x * (1 / y) if y else None


def _gelu(x: Formula, approximate: str = "none") -> Formula:
    if approximate == "tanh":
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).through("tanh") + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).through("erf") + 1)


ACTIVATIONS: dict[str, Callable[[Formula], Formula]] = {
    "relu": lambda x: x.through("relu"),
    "relu2": lambda x: x.through("relu") * x.through("relu"),
    "gelu": _gelu,
    "gelu_tanh": lambda x: _gelu(x, "tanh"),
    "silu": lambda x: x * _sigmoid(x),
}

# Each takes an op's arguments, the first a formula and the others formulas or numbers.
RULES: dict[Any, Callable[..., Formula | None]] = {
    **dict.fromkeys([aten.add.Tensor, aten.add.Scalar], lambda x, y, alpha=1: x + Formula.of(y) * alpha),
    aten.sub.Tensor: lambda x, y, alpha=1: x + Formula.of(y) * -alpha,
    **dict.fromkeys([aten.mul.Tensor, aten.mul.Scalar], lambda x, y: x * y),
    **dict.fromkeys([aten.div.Tensor, aten.div.Scalar], _divide),
    aten.pow.Tensor_Scalar: lambda x, power: x * x if power == 2 else x * x * x if power == 3 else None,
    aten.neg.default: lambda x: x * -1,
    aten.exp.default: lambda x: x.through("exp"),
    aten.erf.default: lambda x: x.through("erf"),
    aten.tanh.default: lambda x: x.through("tanh"),
    aten.reciprocal.default: lambda x: x.through("reciprocal"),
    aten.sigmoid.default: _sigmoid,
    aten.relu.default: ACTIVATIONS["relu"],
    aten.silu.default: ACTIVATIONS["silu"],
    aten.gelu.default: _gelu,
}


def activation_in(formula: Formula, x: Hashable, times: Hashable | None = None) -> str | None:
    """The activation for which `formula` is `activation(x)`, or `activation(x) * times`."""
    factor, key = 1 if times is None else Formula.variable(times), formula.key
    return next((name for name, f in ACTIVATIONS.items() if (f(Formula.variable(x)) * factor).key == key), None)


def swiglu_gradients(grad: Formula, gate: Formula, up: Formula) -> tuple[Formula, Formula]:
    sigmoid = _sigmoid(gate)
    return grad * up * sigmoid * (gate * (sigmoid * -1 + 1) + 1), grad * gate * sigmoid
