"""Which products to take, and which fusions to make. Pure functions of metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch

from ...registrations.scales import FP8
from ...runtime import Target

PREFIX = "dgjit."
LEAST_DEPTH = 8
FAST_ACCUMULATION_ROWS = 128  # Up to here reading the weight takes the time, whatever the accumulation.


@dataclass(frozen=True)
class Candidate:
    """`batch` products `[m, k] x [k, n]`, or that many groups. A size is None where it is symbolic."""

    kind: Literal["dense", "batched", "grouped"]
    dtype: torch.dtype
    batch: int | None
    m: int | None
    n: int | None
    k: int | None
    target: Target | None  # None on a device where the kernels do not run.
    fast_accumulation: bool = False


def objection(product: Candidate) -> str | None:
    """Why `product` is better left to Inductor, if it is."""
    if product.target is None:
        return "the kernels do not run on this device"
    if product.dtype == torch.float64:
        return "fp64 is not tuned"
    if product.dtype in FP8 and product.target.arch < 89:
        return "FP8 needs sm_89"
    if product.k is not None and product.k < LEAST_DEPTH:
        return f"K is under {LEAST_DEPTH}, too little for tensor cores"
    if product.fast_accumulation and (product.m is None or product.m > FAST_ACCUMULATION_ROWS):
        return "use_fast_accum is faster than accumulating in fp32"
    return None


@dataclass(frozen=True)
class Settings:
    """The backend's own `options`, each under the prefix `dgjit.`."""

    force: bool = False  # Replace every product that the ops can compute, whatever `objection` says.
    activations: bool = True
    gates: bool = True  # Gate and up projections in one launch.
    saving: bool = True  # Both of these in training too, where the launch also stores the pre-activation.
    siblings: bool = True  # FP8 layers that read one input quantise it once.
    residuals: str = "always"  # Or "alone": only a sum that would be a kernel of its own. Or "never".
    accumulate: str = "always"  # The same, for the sum of two products, such as the input gradients of siblings.

    @staticmethod
    def split(options: Mapping[str, Any]) -> tuple["Settings", dict[str, Any]]:
        """Our settings, and the options that are Inductor's."""
        ours = {name.removeprefix(PREFIX): value for name, value in options.items() if name.startswith(PREFIX)}
        allowed = {f.name: (True, False) if f.type is bool else ("always", "alone", "never") for f in fields(Settings)}
        for name, value in ours.items():
            if name not in allowed:
                raise ValueError(f"options has {PREFIX}{name}; expected {', '.join(PREFIX + key for key in allowed)}")
            if value not in allowed[name]:
                raise ValueError(f"{PREFIX}{name} is {value!r}; expected {' or '.join(map(repr, allowed[name]))}")
        return Settings(**ours), {name: value for name, value in options.items() if not name.startswith(PREFIX)}
