"""The named suites: their cases, and the goals that they are held to on an H100."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from . import conditions, dense, experts, grouped, host, layers, models, startup
from .case import OWN, Case, Contest
from .draw import draw
from .figures import Goal
from .peers import COMPILED

Shape = tuple[int, int, int]

ROWS = (1, 16, 64, 128, 512, 4096)
WEIGHTS = ((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048), (4096, 4096))
ODD = ((4096, 50257, 768), (4096, 4097, 4096), (4096, 4096, 4097))
GROUPED = (  # Groups, mean rows, N, K.
    (8, 4096, 4096, 7168),
    (8, 4096, 7168, 2048),
    (32, 192, 4096, 7168),
    (32, 20, 4096, 7168),
    (32, 20, 7168, 2048),
    (128, 256, 1536, 2048),
    (128, 32, 1536, 2048),
    (128, 256, 2048, 768),
    (128, 4, 1536, 2048),
)
MANY_SMALL, FEW_LARGE = experts.Model(128, 8, 2048, 768), experts.Model(8, 2, 4096, 14336)
TOKENS = (1, 16, 256, 4096)


@dataclass(frozen=True)
class Suite:
    title: str
    cases: Sequence[Case]
    goals: Sequence[Goal] = ()
    apart: bool = False  # Each case gets a process of its own.


def shaped(build: Callable[..., Contest], shapes: Iterable[Shape], group: str = "", *more: Any) -> list[Case]:
    return [Case(", ".join(map(str, shape)), build, (*shape, *more), group) for shape in shapes]


def _standard(build: Callable[..., Contest], rows: Sequence[int] = ROWS, group: str = "") -> list[Case]:
    return shaped(build, [(m, n, k) for n, k in WEIGHTS for m in rows], group)


def drawn_suites(seed: int) -> dict[str, Suite]:
    goals = [Goal("mean", 1.05), Goal("worst", 0.85)]
    cases = [Case(str(problem), dense.drawn_gemm, (problem,)) for problem in draw(seed, 200, fp8=False)]
    in_fp8 = shaped(dense.scaled_gemm, [problem[:3] for problem in draw(seed, 100, fp8=True)])
    return {
        "random": Suite(f"gemm in bf16 and fp16, draw {seed} (batch x M, N, K and layout)", cases, goals),
        "random-fp8": Suite(f"scaled_gemm with block scales, draw {seed} (M, N, K)", in_fp8, goals),
    }


def _grouped(build: Callable[..., Contest], *more: Any) -> list[Case]:
    return [Case("{} x {}, {}, {}".format(*shape), build, (*shape, *more)) for shape in GROUPED]


def _experts(title: str, fp8: bool, bounds: Sequence[float]) -> Suite:
    """The skewed cases repeat shapes, so that the peer compiles six times for both suites."""
    rows = [(f"T = {tokens}", MANY_SMALL, tokens, False) for tokens in TOKENS]
    rows += [("skewed", MANY_SMALL, tokens, True) for tokens in TOKENS[1:]]
    rows += [("large experts", FEW_LARGE, tokens, False) for tokens in (16, 4096)]
    cases = [
        Case("{} tokens, {} experts, top {}, H {}, I {}".format(n, *model), experts.layer, (model, n, skew, fp8), group)
        for group, model, n, skew in rows
    ]
    groups = dict.fromkeys(case.group for case in cases)
    return Suite(title, cases, [Goal("worst", *goal, COMPILED) for goal in zip([*bounds, 1, 1], groups, strict=True)])


def _models(title: str, *rows: tuple[str, models.Workload, float]) -> Suite:
    cases = [Case(str(workload), models.contest, (workload,), group) for group, workload, _ in rows]
    return Suite(f"{title}, without the output head", cases, [Goal("worst", x, group) for group, _, x in rows], True)


def _small_models(title: str, task: models.Task) -> Suite:
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
    rows = [
        (f"{model} {name}", models.Workload(model, task, 4, 8, 512, dtype), 1.0)
        for model in ("gpt2", "bert")
        for name, dtype in dtypes.items()
    ]
    return _models(title, *rows)


_GROUPED_GOALS = [goal for own in OWN for goal in (Goal("mean", 1, subject=own), Goal("worst", 0.9, subject=own))]
_HOST = [
    (Case("gemm", host.warm_gemm, (False,), "warm"), Goal("worst", 1 / 1.1, "warm")),
    (Case("gemm", host.warm_gemm, (True,), "recording a gradient"), Goal("worst", 1 / 1.6, "recording a gradient")),
    (Case("scaled_gemm", host.warm_scaled_gemm, (), "FP8"), Goal("worst", 3, "FP8")),
    (Case("add", host.warm_user_op, (), "own op"), Goal("worst", 2.5, "own op")),
    (Case("gemm", host.new_shape, (), "new shape"), Goal("time", 150, "new shape")),
    (Case("first gemm", host.first_call, (False,), "empty cache"), Goal("time", 2e6, "empty cache")),
    (Case("first gemm", host.first_call, (True,), "warm disk cache"), Goal("time", 50e3, "warm disk cache")),
]
_HOST_GOALS = [*[goal for _, goal in _HOST], Goal("time", 12, "own op")]
_WARMUP_SECONDS = {startup.WEIGHT: 9, startup.DENSE: 30, startup.SPARSE: 30}

SUITES = {
    "bf16": Suite("gemm in bf16 (M, N, K)", _standard(dense.gemm), [Goal("mean", 1.02), Goal("worst", 0.95)]),
    "fp8": Suite(
        "scaled_gemm with 1x128 and 128x128 scales (M, N, K)",
        _standard(dense.scaled_gemm),
        [Goal("mean", 1.03), Goal("worst", 0.93)],
    ),
    "decode": Suite(
        "fp8_linear against a quantising kernel and DeepGEMM (M, N, K)",
        _standard(dense.fp8_linear, (1, 16)),
        [Goal("mean", 1.2)],
    ),
    "rowwise": Suite(
        "scaled_gemm with row scales against torch._scaled_mm (M, N, K)",
        _standard(dense.rowwise, (1, 16), "M <= 16") + _standard(dense.rowwise, (4096,), "M = 4096"),
        [Goal("mean", 1.4, "M <= 16"), Goal("mean", 1, "M = 4096")],
    ),
    "quantize": Suite(
        "quantize of bf16 against a copy of as many bytes",
        [
            Case(f"{rows} x {cols} in blocks of {block}", dense.quantize, (rows, cols, block))
            for block in ((1, 128), (128, 128), (128, 1), (1, -1))
            for rows, cols in ((8192, 8192), (16384, 7168))
        ],
        [Goal("worst", 0.85)],
    ),
    "training": Suite(
        "forward and backward against bf16 torch.nn.Linear (tokens, N, K)",
        shaped(layers.train_fp8_linear, [(8192, 8192, 8192)], "fp8_linear")
        + shaped(layers.train_gemm, [(8192, 8192, 8192)], "gemm"),
        [Goal("worst", 1.35, "fp8_linear")],
    ),
    "fused": Suite(
        "fused epilogues in bf16 (M, N, K)",
        [
            Case(f"{name} {m}, {n}, {k}", build, (m, n, k))
            for name, build, shapes in (
                ("bias + GELU", layers.bias_gelu, [(4096, 16384, 4096), (8192, 3072, 768)]),
                ("SwiGLU", layers.swiglu, [(4096, 14336, 4096), (4096, 3072, 1024)]),
                ("residual", layers.residual, [(4096, 4096, 14336), (8192, 4096, 1024)]),
            )
            for m, n, k in shapes
        ],
        [Goal("mean", 1.12), Goal("worst", 1)],
    ),
    "odd": Suite(
        "gemm in bf16 on unaligned shapes (M, N, K)", shaped(dense.gemm, ODD), [Goal("mean", 3), Goal("worst", 1.5)]
    ),
    **drawn_suites(0),
    "fp32": Suite(
        "gemm in fp32 at the highest precision (M, N, K)",
        shaped(
            dense.gemm,
            [(2048,) * 3, (4096,) * 3, (8192,) * 3, (3000, 5120, 2560), (16384, 2304, 9216)],
            "",
            torch.float32,
        ),
        [Goal("mean", 2), Goal("worst", 1.5)],
    ),
    "portable": Suite(
        "the portable kernels in bf16 (M, N, K)",
        _standard(partial(conditions.portable, dense.gemm)),
        [Goal("mean", 0.85), Goal("worst", 0.6)],
    ),
    "invariant": Suite(
        "batch_invariant=True against the default (M, N, K)",
        _standard(partial(conditions.batch_invariant, dense.gemm), (1, 16, 128), "gemm")
        + _standard(partial(conditions.batch_invariant, dense.fp8_linear), (1, 16, 128), "fp8_linear")
        + [
            Case(
                f"{n} tokens", partial(conditions.batch_invariant, experts.layer), (MANY_SMALL, n, False, False), "moe"
            )
            for n in (1, 256)
        ],
    ),
    "sustained": Suite(
        "large products under sustained load (M, N, K)",
        shaped(partial(conditions.sustained, dense.gemm), [(4096, 7168, 16384)], "bf16")
        + shaped(partial(conditions.sustained, dense.scaled_gemm), [(4096, 7168, 16384)], "FP8"),
    ),
    "host": Suite("host time of a call", [case for case, _ in _HOST], _HOST_GOALS),
    "warmup": Suite(
        "warmup for M = 1 to 16,384 from an empty cache",
        [Case(name, startup.from_nothing, (name,), name) for name in _WARMUP_SECONDS],
        [Goal("time", seconds * 1e6, name) for name, seconds in _WARMUP_SECONDS.items()],
    ),
    "grouped": Suite(
        "grouped products in bf16 (groups x rows, N, K)", _grouped(grouped.forward, False), _GROUPED_GOALS
    ),
    "grouped-fp8": Suite(
        "grouped products in FP8 (groups x rows, N, K)", _grouped(grouped.forward, True), _GROUPED_GOALS
    ),
    "grouped-backward": Suite(
        "both gradients of grouped_gemm (groups x rows, N, K)", _grouped(grouped.backward), [Goal("mean", 1)]
    ),
    "moe": _experts("moe in bf16", False, (1.6, 1.15, 1.15, 1.4)),
    "moe-fp8": _experts("moe with FP8 weights against the bf16 layer", True, (2, 2, 2, 2)),
    "llama": _models(
        "the layers of Llama 3 8B in bf16",
        ("prefill", models.Workload("llama", "prefill", 2, 1, 4096), 1.03),
        ("decoding", models.Workload("llama", "decoding", 4, graphs=True), 1.03),
        ("decoding from the host", models.Workload("llama", "decoding", 2), 1.03),
        ("training", models.Workload("llama", "training", 2, 2, 2048), 1.03),
    ),
    "llama-fp8": _models(
        "the layers of Llama 3 8B in FP8 against bf16",
        ("prefill", models.Workload("llama", "prefill", 2, 1, 4096, fp8=True), 1.35),
        ("decoding", models.Workload("llama", "decoding", 4, fp8=True, graphs=True), 1.5),
    ),
    "qwen3-moe": _models(
        "the layers of Qwen3-30B-A3B in bf16",
        ("prefill", models.Workload("qwen3_moe", "prefill", 2, 1, 4096), 1.25),
        ("decoding", models.Workload("qwen3_moe", "decoding", 3, graphs=True), 1.25),
    ),
    "gpt2-bert": _small_models("GPT-2 and BERT", "prefill"),
    "gpt2-bert-training": _small_models("training GPT-2 and BERT", "training"),
}
