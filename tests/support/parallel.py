"""Cases for every rank: each op under each placement, and the usual ways to split it."""

import functools

import torch
from torch.distributed.tensor import Shard
from torch.distributed.tensor.debug import CommDebugMode

from torch_jit_ops import gemm

from .backends import HAS_GPU
from .compare import copied
from .samples import F64, PRIVATE, SAMPLES, SHAPED, named, randn, weight
from .sharded import CASES, S0, S1, S2, P, R, assert_all_near, case, check, cpu_case, outcome, spread, spread_all


@case
def inference_mode():
    """It comes first: no call has been through autograd yet."""
    a, b = randn(6, 8), weight(8, 4)
    with torch.inference_mode():
        assert_all_near(gemm(spread(a, R), spread(b, S1)), gemm(a, b), 2**-7)


def _every_placement(sample, sizes, precision=None):
    """Each dimension of each tensor is sharded in turn, and each tensor with a gradient is a partial sum."""
    tensors = sample.tensors(*sizes, grad=True)
    expected = outcome(sample, copied(tensors))
    for name, x in tensors.items():
        for placement in [*map(Shard, range(x.dim())), *[P] * (x.requires_grad or (name == "out" and x.itemsize > 1))]:
            found = outcome(sample, spread_all(tensors, {name: placement}))
            try:
                assert_all_near(found, expected, sample.precision(tensors) if precision is None else precision)
            except AssertionError as error:
                raise AssertionError(f"with {name} as {placement}") from error


def _private(sample):
    tensors = sample.tensors()
    assert_all_near(sample(spread_all(tensors, dict.fromkeys(tensors, S0))), sample(tensors), 0)


# 256 is cut between two blocks and 384 within one. Five rows and three groups make uneven shards.
for _sample in [] if HAS_GPU else SAMPLES:
    _name = f"{_sample.op}-{_sample.label}"
    CASES[f"{_name}-whole-blocks"] = functools.partial(
        _every_placement, _sample, (256 if _sample.op == "quantize" else 5, 512, 256)
    )
    if any("scale" in name for name in _sample.tensors(0, 0, 0)) or _sample.op == "quantize":
        _rows, _cols = (384, 0) if _sample.op == "quantize" else (5, 768 if _sample.op == "masked_gemm_out" else 384)
        CASES[f"{_name}-cut-blocks"] = functools.partial(_every_placement, _sample, (_rows, _cols, 384))
for _sample in [] if HAS_GPU else SHAPED:
    CASES[f"{_sample.op}-{_sample.label}"] = functools.partial(_every_placement, _sample, ())
for _sample in [] if HAS_GPU else PRIVATE:
    CASES[f"{_sample.op}-{_sample.label}"] = functools.partial(_private, _sample)


def _stays_in_place(sample, placements, result_placement):
    tensors = sample.tensors(48, 512, 256, grad=True)
    with CommDebugMode() as traffic:
        result, *_ = found = outcome(sample, spread_all(tensors, placements))
    assert_all_near(found, outcome(sample, copied(tensors)), sample.precision(tensors))
    assert result.placements == (result_placement,)
    assert traffic.get_total_counts() == 0


USUAL = {
    "column": (named("gemm", "plain"), {"b": S1}, S1),
    "row": (named("gemm", "plain"), {"a": S1, "b": S0}, P),
    "sequence": (named("gemm", "fp32-terms"), {"a": S1, "residual": S0}, S1),
    "gated-column": (named("gated_linear", "bf16"), {"w_gate": S0, "w_up": S0}, S1),
    "fp8-column": (named("fp8_linear", "frozen"), {"weight": S0, "weight_scale": S0, "bias": S0}, S1),
    "fp8-row": (named("fp8_linear", "trained"), {"x": S1, "weight": S1}, P),
    "groups": (named("grouped_gemm", "tail"), {"b": S0, "bias": S0}, P),
    "masked": (named("masked_gemm_out", "bf16"), {"out": S0, "a": S0, "b": S0}, S0),
    "experts": (named("moe", "biases"), {"w_up": S0, "w_down": S0}, P),
    "expert-width": (named("moe", "frozen"), {"w_up": S2, "w_down": S2}, P),
}
for _name, _arguments in USUAL.items():
    CASES[f"{_name}-moves-nothing"] = functools.partial(_stays_in_place, *_arguments)


@case
def compiled_ops():
    samples = [USUAL[name] for name in ("row", "gated-column", "fp8-row", "groups", "masked", "experts")]
    for sample, placements, _ in [*samples, (named("gemm_out", "residual"), {"b": S0, "out": S0}, None)]:
        torch.compiler.reset()
        tensors, compiled = (
            sample.tensors(48, 512, 256, grad=True),
            torch.compile(sample, fullgraph=True, backend="aot_eager"),
        )
        check(sample, tensors, placements, sample.precision(tensors), compiled)


@case
def compiled_for_any_number_of_rows():
    for sample, placements in ((named("gemm", "plain"), {"b": S1}), (named("grouped_gemm", "rows"), {"a": S0})):
        torch.compiler.reset()
        compiled = torch.compile(sample, fullgraph=True, dynamic=True, backend="aot_eager")
        for rows in (48, 40):
            tensors = sample.tensors(rows, 512, 256, grad=True)
            with torch.compiler.set_stance("default" if rows == 48 else "fail_on_recompile"):
                check(sample, tensors, placements, sample.precision(tensors), compiled)


@cpu_case
def second_derivatives():
    def penalty(t):
        out = gemm(gemm(t["x"], t["up"], activation="silu"), t["down"], t["bias"], t["x"])
        (slope,) = torch.autograd.grad((out * out).sum(), t["x"], create_graph=True)
        return gemm(slope, t["up"])

    shapes = {"x": (5, 4), "up": (4, 7), "down": (7, 4), "bias": (4,)}
    tensors = {name: randn(*shape, dtype=F64).requires_grad_() for name, shape in shapes.items()}
    check(penalty, tensors, {"up": S1, "down": S0}, 2**-44)
