"""Contests of whole models: `backend="dgjit"` against eager and stock `torch.compile`, by the wall clock."""

import copy
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from ..nn import convert
from . import architectures
from .case import OURS, QUANTIZED, Contest, Rival
from .peers import COMPILED

Task = Literal["prefill", "decoding", "training"]

EAGER = "eager"
BATCH_SECONDS, FEWEST_CALLS, MOST_CALLS, REST_FACTOR = 0.02, 2, 100, 2
CONTEXT, CAPACITY = 512, 1024  # Of the static cache. The room between them takes a batch of calls.
WARM_CALLS = 4  # CUDA graphs replay from the third call on, and it is the last that is checked.
# The error allowed in a row, over its norm. The reference is the eager model, which rounds too.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.04}
# `mode="reduce-overhead"`, but a rival that cannot be captured fails instead of losing.
GRAPHS = {"triton.cudagraphs": True, "triton.cudagraph_or_error": True}


@dataclass(frozen=True)
class Workload:
    """Training is the forward and the backward, without an optimiser. `sizes` change the model's own."""

    model: str
    task: Task
    layers: int
    batch: int = 1
    tokens: int = 1
    dtype: torch.dtype = torch.bfloat16
    fp8: bool = False
    graphs: bool = False
    sizes: Mapping[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        what = {"prefill": "", "decoding": f", cache of {CAPACITY}", "training": ", forward and backward"}[self.task]
        return f"{self.layers} layers, {self.batch} x {self.tokens} tokens{what}{', CUDA graphs' * self.graphs}"


class _Work:
    """The inputs, which all rivals share. `step` takes a model, and `rewind` undoes the steps so far."""

    def __init__(self, workload: Workload, model: Any, device: str) -> None:
        self.device, self.cache, self.grad = device, None, None
        self.ids = torch.randint(architectures.VOCABULARY, (workload.batch, workload.tokens), device=device)
        if workload.task == "training":
            self.grad = torch.randn(*self.ids.shape, model.config.hidden_size, dtype=workload.dtype, device=device)
            self.weights = [weight for name, weight in model.named_parameters() if "pooler" not in name]
        if workload.task == "decoding":
            self.cache = architectures.transformers().StaticCache(config=model.config, max_cache_len=CAPACITY)
            prompt = torch.randint(architectures.VOCABULARY, (workload.batch, CONTEXT), device=device)
            with torch.no_grad():
                model(prompt, past_key_values=self.cache, use_cache=True)

    def step(self, model: Callable[..., Any]) -> list[Tensor]:
        with torch.set_grad_enabled(self.grad is not None):
            hidden = model(self.ids, past_key_values=self.cache, use_cache=self.cache is not None).last_hidden_state
        return [hidden] if self.grad is None else [hidden, *torch.autograd.grad(hidden, self.weights, self.grad)]

    def rewind(self) -> None:
        for layer in () if self.cache is None else self.cache.layers:
            layer.cumulative_length.fill_(CONTEXT)

    def once(self, model: Callable[..., Any], _: int = 0) -> list[Tensor]:
        self.rewind()
        return self.step(model)

    def seconds_per_step(self, model: Callable[..., Any], calls: int) -> float:
        synchronize = torch.get_device_module(self.device).synchronize
        self.rewind()
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            self.step(model)
        synchronize()
        return (time.perf_counter() - start) / calls


def _read(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A gradient is one row, and the vectors' are one together: that of a key's bias is nothing but rounding."""
    hidden, *grads = (x.detach().float() for x in tensors)
    vectors = [x for x in grads if x.dim() == 1]
    return [hidden, *[x.flatten() for x in grads if x.dim() > 1], *([torch.cat(vectors)] if vectors else [])]


def _contenders(workload: Workload, model: Any) -> tuple[Any, dict[str, Any]]:
    """Our model, and the variants of the peers' model."""
    if workload.fp8:
        ours = convert(copy.deepcopy(model), fp8=True)
        model.load_state_dict(convert(copy.deepcopy(ours), revert=True).state_dict())  # The same weights, in 16 bits.
        return ours, {"": model}
    if workload.model != "qwen3_moe":
        return model, {"": model}
    stock = ["grouped_mm", *["batched_mm"] * (workload.task == "decoding")]  # `generate` decodes with the second.
    return architectures.with_experts(model, "dgjit"), {name: architectures.with_experts(model, name) for name in stock}


def contest(device: str, workload: Workload, variants: Sequence[Mapping[str, Any]] = ({},)) -> Contest:
    """Each of `variants` gives the backend's options for one rival of ours."""
    model = architectures.build(workload.model, workload.layers, workload.dtype, device, **workload.sizes)
    (ours, theirs), work = _contenders(workload, model), _Work(workload, model, device)
    mode: dict[str, Any] = GRAPHS if workload.graphs and device == "cuda" else {}
    compiled = functools.partial(torch.compile, dynamic=False)
    models: dict[tuple[str, str], Any] = {}
    for options in variants:
        models[OURS, " ".join(f"{name}={x}" for name, x in options.items())] = compiled(
            ours, backend="dgjit", options={**mode, **options}
        )
    models |= {(COMPILED, variant): compiled(each, options=dict(mode)) for variant, each in theirs.items()}
    models |= {(EAGER, variant): each for variant, each in theirs.items()}
    estimate = functools.cache(lambda key: work.seconds_per_step(models[key], FEWEST_CALLS))

    def timer(rival: Rival, _: int) -> float:
        key = rival.name, rival.variant
        calls = min(max(math.ceil(BATCH_SECONDS / estimate(key)), FEWEST_CALLS), MOST_CALLS)
        time.sleep(REST_FACTOR * calls * estimate(key))
        return work.seconds_per_step(models[key], calls)

    rivals = [Rival(name, functools.partial(work.once, x), variant, _read) for (name, variant), x in models.items()]
    tolerance = QUANTIZED if workload.fp8 else TOLERANCE[workload.dtype]
    return Contest(rivals, lambda: _read(work.once(model)), WARM_CALLS, tolerance, timer)
