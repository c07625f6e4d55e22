"""Which products to take. Pure functions of metadata."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...registrations.scales import FP8
from ...runtime import Target

FORCE = "dgjit.force"
LEAST_DEPTH = 8
FAST_ACCUMULATION_ROWS = 128  # Up to here reading the weight takes the time, whatever the accumulation.


@dataclass(frozen=True)
class Candidate:
    """Products of `m` rows and depth `k`. A size is None where it is symbolic."""

    dtype: torch.dtype
    m: int | None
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


def split_options(options: Mapping[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether to replace every product that the ops can compute, and the options that are Inductor's."""
    others = dict(options)
    if not isinstance(force := others.pop(FORCE, False), bool):
        raise ValueError(f"{FORCE} is {force!r}; expected True or False")
    if unknown := [name for name in others if name.startswith("dgjit.")]:
        raise ValueError(f"options has {unknown[0]}; expected {FORCE}, or one of Inductor's")
    return force, others
