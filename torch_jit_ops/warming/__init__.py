"""`warmup`: `models` or `layers` give calls, `sweeps` plans them for every size, and `workers` compile."""

import os
import random
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..runtime import Target, binaries, driver, store, via_triton
from ..runtime.launch import Variant
from ..runtime.target import device_target
from .layers import Layer
from .sweeps import Sweep, variants_of
from .workers import parallel

__all__ = ["Layer", "Warmed", "warmup"]

MAX_JOBS = 32


class Warmed(NamedTuple):
    """How many kernels the range needs, how many of them were compiled now, and how long it all took."""

    kernels: int
    compiled: int
    seconds: float


def _sizes(name: str, given: int | Iterable[int]) -> list[int]:
    sizes = list(range(1, given + 1) if type(given) is int else given if isinstance(given, Iterable) else ())
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"{name} is {given!r}; expected a positive integer, or a range or list of them")
    return sorted(set(sizes))


def choose_target(target: str | Target | None, sms: int | None, device: int | None = None) -> Target:
    """The named GPU, or else the one that is here, with `sms` SMs if that is given."""
    if sms is not None and (type(sms) is not int or sms < 1):
        raise ValueError(f"sms is {sms!r}; expected a positive integer")
    if target is None:
        if not torch.cuda.is_available():
            raise ValueError("there is no GPU here; expected a target such as sm_90")
        if sms is not None:
            raise ValueError("sms describes a named target, and there is none; for this GPU, use the option max_sms")
        return device_target(torch.cuda.current_device() if device is None else device)
    named = target if isinstance(target, Target) else Target.named(target)
    return named._replace(sms=sms or named.sms)


def _bars(shown: bool) -> Callable[..., Any]:
    from tqdm import tqdm

    return lambda title, total, unit: tqdm(desc=title, total=total, unit=unit, disable=not (shown and total))


def _build(variants: Sequence[Variant], arch: int, jobs: int, bar: Callable[..., Any]) -> int:
    missing, compiled = [variant for variant in variants if not binaries.is_built(variant, arch)], 0
    random.Random().shuffle(missing)  # Ranks that warm up together then share the work instead of queueing for it.
    with bar("compiling", len(missing), "kernel") as shown:
        for i, (built, seconds) in parallel(lambda i: binaries.build(missing[i], arch), len(missing), jobs):
            binaries.keep(missing[i], arch, built, seconds)
            compiled += seconds is not None
            shown.update()
    return compiled


def warmup(
    model: Callable[..., Any] | Layer | Iterable[Layer],
    example: Any = None,
    *,
    rows: int | Iterable[int],
    batches: int | Iterable[int] | None = None,
    backward: bool = False,
    target: str | Target | None = None,
    sms: int | None = None,
    folder: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    progress: bool = True,
) -> Warmed:
    """Build and load every kernel that `model` can need for these numbers of rows, under the options in force.

    The model only runs on fake tensors, so it may live on any device, `meta` included.

    Args:
        model: A module or a function, which needs an `example`; or `Layer`s, which name ops and weight shapes.
        example: A tensor, a tuple of arguments or a dict of keyword arguments. Its first tensor is tokens
            `[..., features]` or integer ids `[...]`. Every tensor that starts with those dimensions varies with them.
        rows: The numbers of tokens in a call, over the whole batch. An integer n stands for 1 to n.
        batches: Likewise, the sizes of a leading batch dimension. By default 1 and the example's.
        backward: Cover training, and not calls under `torch.no_grad()`.
        target: Build for this GPU, such as "sm_90", and load nothing. No GPU is needed.
        sms: The target's SM count, which changes the choice of tiles.
        folder: Also write all of the kernels here, for another machine's `DGJIT_CACHE_DIR`.
        jobs: Processes that plan and compile. By default one for each core, up to 32.
        progress: Show progress bars.
    """
    start, counts, bar = time.perf_counter(), _sizes("rows", rows), _bars(progress)
    sizes = None if batches is None else _sizes("batches", batches)
    jobs = min(len(os.sched_getaffinity(0)), MAX_JOBS) if jobs is None else jobs
    if type(jobs) is not int or jobs < 1:
        raise ValueError(f"jobs is {jobs!r}; expected a positive integer")
    chosen = choose_target(target, sms)
    if folder is not None:
        Path(folder).mkdir(parents=True, exist_ok=True)
    sweeps, device = _sweeps(model, example, counts, sizes, backward, bar)
    if not sweeps:
        raise ValueError("model calls no op made by jit_op for these rows, so there is nothing to warm up")
    if device is not None:
        chosen = choose_target(target, sms, device)

    with bar("planning", sum(len(sweep.points) for sweep in sweeps), "call") as shown:
        variants = variants_of(sweeps, chosen, jobs, shown.update)
    if chosen.gfx:
        if folder is not None or target is not None:
            raise ValueError(f"kernels for {chosen.gfx} live in Triton's cache; expected no folder and no target")
        with torch.cuda.device(device):
            for variant in variants:
                via_triton.load(variant, torch.cuda.current_device())
        return Warmed(len(variants), 0, time.perf_counter() - start)
    compiled = _build(variants, chosen.arch, jobs, bar)
    for variant in variants:
        built = binaries.binary(variant, chosen)
        if folder is not None:
            store.publish(Path(folder), binaries.disk_key(variant, chosen.arch), built)
    if target is None:
        device = torch.cuda.current_device() if device is None else device
        with torch.cuda.device(device):
            driver.activate(device)
            for variant in variants:
                driver.load(variant, device)
    return Warmed(len(variants), compiled, time.perf_counter() - start)


def _sweeps(
    model: Any, example: Any, rows: list[int], batches: list[int] | None, backward: bool, bar: Callable[..., Any]
) -> tuple[list[Sweep], int | None]:
    """The calls, and the GPU that the example is on. `models` is imported late, as symbolic shapes take seconds."""
    if callable(model):
        from .models import Traced

        traced = Traced(model, example)
        points = traced.points(rows, batches)
        with bar("tracing", len(points), "size") as shown:
            return traced.sweeps(points, backward, shown.update), traced.gpu
    layers = list(model) if isinstance(model, Iterable) else [model]
    if not all(isinstance(layer, Layer) for layer in layers):
        raise TypeError(f"model is {model!r}; expected a module, a function, or Layers")
    if example is not None or batches is not None:
        raise ValueError("example and batches describe a model's input; Layers take neither")
    sweeps = [layer.sweep([(m,) for m in rows]) for layer in layers]
    if not backward:
        return sweeps, None
    from .models import with_gradients

    with bar("tracing", len(rows) * len(sweeps), "size") as shown:
        return [each for sweep in sweeps for each in with_gradients(sweep, shown.update)], None
