"""Contests of host time: warm calls, new shapes, and the first call of a process."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from .. import dequantize, ops
from . import peers, user_op
from .case import OURS, Contest, Rival, random, random_weight
from .dense import BY_ROW_PIECE, BY_TILE

CALLS, ROUNDS, NEW_SHAPES = 300, 9, 31
TINY = (64, 256, 256)


def _wall_clock(device: str, call: Callable[[int], object], indices: list[int]) -> float:
    """Seconds per call, starting from an idle device and not waiting for it at the end."""
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for i in indices:
        call(i)
    return (time.perf_counter() - start) / len(indices)


def _warm(device: str, rivals: list[Rival], reference: Callable[[], torch.Tensor]) -> Contest:
    return Contest(
        rivals, reference, timer=lambda rival, _: _wall_clock(device, rival.call, [0] * CALLS), rounds=ROUNDS
    )


def warm_gemm(device: str, gradient: bool) -> Contest:
    m, n, k = TINY
    a, b = random(device, m, k), random_weight(device, n, k).t().requires_grad_(gradient)
    rivals = [Rival(OURS, lambda _: torch.ops.dgjit.gemm(a, b)), Rival(peers.TORCH, lambda _: torch.mm(a, b))]
    return _warm(device, rivals, lambda: a.float() @ b.float())


def warm_scaled_gemm(device: str) -> Contest:
    m, n, k = TINY
    a, a_scale = ops.quantize(random(device, m, k), BY_ROW_PIECE)
    w, w_scale = ops.quantize(random_weight(device, n, k), BY_TILE)
    b, b_scale = w.t(), w_scale.t()
    rivals = [Rival(OURS, lambda _: torch.ops.dgjit.scaled_gemm(a, b, a_scale, b_scale))]
    if peers.has_deep_gemm():
        wrapped = peers.deep_gemm_op()
        rivals.append(Rival(peers.DEEPGEMM, lambda _: wrapped(a, a_scale, w, w_scale)))
    return _warm(device, rivals, lambda: dequantize(a, a_scale) @ dequantize(b, b_scale))


def warm_user_op(device: str) -> Contest:
    x, y = random(device, 4, 1024), random(device, 4, 1024)
    ours, custom = user_op.ours(), user_op.custom_op()
    rivals = [Rival(OURS, lambda _: ours(x, y)), Rival("custom_op", lambda _: custom(x, y))]
    return _warm(device, rivals[: 1 + x.is_cuda], lambda: x.float() + y.float())


def new_shape(device: str) -> Contest:
    """Each round calls the op on row counts that it has not seen, after a neighbouring one has loaded their kernel."""
    first, each = 256, NEW_SHAPES + 1
    rows, b = random(device, first + ROUNDS * each, 1024), random_weight(device, 1024, 1024).t()
    inputs = [rows[: first + 1 + i] for i in range(ROUNDS * each)]

    def timer(rival: Rival, turn: int) -> float:
        rival.call(turn * each)
        return _wall_clock(device, rival.call, list(range(turn * each + 1, (turn + 1) * each)))

    rivals = [Rival(OURS, lambda i: torch.ops.dgjit.gemm(inputs[i], b))]
    return Contest(rivals, lambda: inputs[0].float() @ b.float(), timer=timer, rounds=ROUNDS)


def print_first_call(device: str) -> None:
    """Run in a new process. Making the operands starts CUDA, so that is not timed."""
    a, b = random(device, 1024, 1024), random_weight(device, 1024, 1024).t()

    def call(_: int) -> None:
        torch.ops.dgjit.gemm(a, b)
        torch.get_device_module(device).synchronize()

    print(_wall_clock(device, call, [0]))


def from_empty_caches(source: str, runs: int) -> list[float]:
    """The seconds that `source` prints in each of `runs` processes. The first finds every cache empty."""
    paths = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    command, seconds = [sys.executable, "-c", source], []
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: f"{folder}/{name}" for name in ("DGJIT_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}
        settings = {**os.environ, **caches, "PATH": "", "DGJIT_DISABLE_CACHE": "", "PYTHONPATH": os.pathsep.join(paths)}
        for _ in range(runs):
            child = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=300)
            if child.returncode:
                raise RuntimeError(f"the timed process failed: {child.stderr.strip().rpartition(os.linesep)[2]}")
            seconds.append(float(child.stdout.split()[-1]))
    return seconds


@functools.cache
def _first_calls(device: str) -> list[float]:
    return from_empty_caches(f"import {__name__} as host; host.print_first_call({device!r})", 2)


def first_call(device: str, warm_disk: bool) -> Contest:
    contest = warm_gemm(device, gradient=False)
    return replace(contest, rivals=contest.rivals[:1], timer=lambda *_: _first_calls(device)[warm_disk], rounds=1)
