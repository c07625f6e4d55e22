"""Contests again, under other conditions: with options in force, or under sustained load."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..runtime.settings import options
from .case import OURS, Contest, Rival

DEFAULTS = "ours by default"
SUSTAINED_SECONDS, CALLS_AT_ONCE = 2.0, 32


def _under(changes: dict[str, Any], rival: Rival) -> Rival:
    def call(i: int) -> Any:
        with options(**changes):
            return rival.call(i)

    return replace(rival, call=call)


def portable(build: Callable[..., Contest], device: str, *args: Any) -> Contest:
    """Against the first peer only."""
    contest = build(device, *args)
    return replace(contest, rivals=[_under({"portable": True}, contest.rivals[0]), contest.rivals[1]])


def batch_invariant(build: Callable[..., Contest], device: str, *args: Any) -> Contest:
    """Against ourselves without the option."""
    contest = build(device, *args)
    (ours,) = [rival for rival in contest.rivals if rival.name == OURS]
    return replace(contest, rivals=[_under({"batch_invariant": True}, ours), replace(ours, name=DEFAULTS)])


def _loaded(device: str, copies: int, rival: Rival, _: int) -> float:
    """Seconds per call in the second half of a run without rest, when the power limit has set the clocks."""
    for _half in range(2):
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < SUSTAINED_SECONDS / 2:
            for i in range(calls, calls + CALLS_AT_ONCE):
                rival.call(i % copies)
            calls += CALLS_AT_ONCE
            torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / calls


def sustained(build: Callable[..., Contest], device: str, *args: Any) -> Contest:
    """The rivals run back to back. Calls this long hide the host, and gain nothing by a dependent launch."""
    contest = build(device, *args)
    rivals = [rival for rival in contest.rivals if not rival.variant.endswith("PDL on")]
    return replace(contest, rivals=rivals, timer=functools.partial(_loaded, device, contest.copies), rounds=1)
