"""What PyTorch asks of every op: schema, fakes, autocast, FLOP counts and the profiler."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from torch_jit_ops import gemm, gemm_out

from .support.backends import DEVICE, OPS
from .support.compare import assert_same, copied, gradients
from .support.processes import run_python
from .support.samples import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    LEARNING,
    PRIVATE,
    SAMPLES,
    TOP_K,
    K,
    M,
    N,
    each,
    named,
    randn,
)

CAST_BY_AUTOCAST = {"gemm": "a b bias", "gemm_out": "a b bias", "gated_linear": "x w_gate w_up", "fp8_linear": "x bias"}
CAST_BY_AUTOCAST |= dict.fromkeys(["grouped_gemm", "grouped_gemm_out", "masked_gemm_out"], "a b bias")
CAST_BY_AUTOCAST |= {"moe": "x w_up w_down up_bias down_bias"}


def layouts(results):
    return [(x.shape, x.stride(), x.dtype) for x in tree_leaves(results)]


def test_every_op_has_a_sample():
    assert {op.name for op in OPS} == {f"dgjit::{sample.op}" for sample in SAMPLES + PRIVATE}


def _widening(function):
    """opcheck compares and sums tensors, which PyTorch cannot do in FP8."""
    return lambda *args, **kwargs: function(
        *[x.float() if isinstance(x, torch.Tensor) and x.dtype in (E4M3, E5M2) else x for x in args], **kwargs
    )


@each(SAMPLES + PRIVATE)
def test_opcheck_passes(sample, monkeypatch):
    monkeypatch.setattr(torch, "allclose", _widening(torch.allclose))
    monkeypatch.setattr(torch.Tensor, "sum", _widening(torch.Tensor.sum))
    report = torch.library.opcheck(sample.overload, (), sample.tensors(grad=True) | sample.options)
    assert set(report.values()) == {"SUCCESS"}


@each(SAMPLES + PRIVATE)
@pytest.mark.parametrize("rows", [0, M])
def test_fake_and_meta_results_are_laid_out_like_the_real_one(sample, rows):
    tensors = sample.tensors(rows)
    real = layouts(sample(tensors))
    assert layouts(sample({name: x.to("meta") for name, x in tensors.items()})) == real
    with FakeTensorMode() as mode:
        fakes = sample({name: mode.from_tensor(x) for name, x in tensors.items()})
    assert layouts(fakes) == real
    assert {x.device.type for x in tree_leaves(fakes)} == {DEVICE}


@each(SAMPLES)
def test_autocast_casts_the_operands_and_nothing_else(sample):
    assert_autocast_casts_the_operands(sample, BF16)


@each([sample for sample in SAMPLES if not sample.grouped or sample.label == "rows"])
def test_autocast_casts_to_fp16_too(sample):
    assert_autocast_casts_the_operands(sample, F16)


def assert_autocast_casts_the_operands(sample, dtype):
    wide = {name: x.float() if x.dtype in (BF16, F16) else x for name, x in sample.tensors().items()}
    names = CAST_BY_AUTOCAST.get(sample.op, "").split()
    expected = sample(
        {name: x.to(dtype) if name in names and x.dtype == F32 else x for name, x in copied(wide).items()}
    )
    with torch.autocast(DEVICE, dtype):
        assert_same(sample(wide), expected)


def test_autocast_gives_fp32_weights_the_gradients_of_their_casts():
    sample = named("gemm", "plain")
    narrow = sample.tensors(grad=True)
    wide = {name: x.detach().float().requires_grad_() for name, x in narrow.items()}
    with torch.autocast(DEVICE, BF16):
        result = sample(wide)
    assert_same(gradients(result, wide), {name: x.float() for name, x in gradients(sample(narrow), narrow).items()})


def test_autocast_leaves_a_float64_product_alone():
    a, b, bias = randn(3, 2, dtype=F64), randn(2, 4, dtype=F64), randn(4, dtype=F32)
    expected = gemm(a, b, bias)
    with torch.autocast(DEVICE, BF16):
        assert_same(gemm(a, b, bias), expected)


def test_autocast_accumulates_into_an_fp32_out():
    a, b, out = torch.ones(M, K, device=DEVICE), torch.ones(N, K, device=DEVICE).t(), torch.ones(M, N, device=DEVICE)
    with torch.autocast(DEVICE, BF16):
        gemm_out(out, a, b, None, out)
    assert_same(out, torch.full_like(out, K + 1))


def flops(function):
    with FlopCounterMode(display=False) as counter:
        result = function()
    return result, counter.get_total_flops()


def without_tail(tensors):
    """The count cannot read the offsets, so it takes every row to be in a group."""
    if "offsets" in tensors:
        tensors["offsets"][-1] = max(tensors["a"].shape)
    return tensors


@each([sample for sample in SAMPLES if sample.op != "quantize"])
def test_counting_flops_leaves_m_symbolic(sample):
    tensors, dims, mode = sample.tensors(), sample.row_dims(), FakeTensorMode(shape_env=ShapeEnv())
    with mode:
        rows = mode.shape_env.create_unbacked_symint()
        shapes = {
            name: [rows if i == dims.get(name) else size for i, size in enumerate(x.shape)]
            for name, x in tensors.items()
        }
        fakes = {name: torch.empty(shapes[name], dtype=x.dtype, device=DEVICE) for name, x in tensors.items()}
        count = flops(lambda: sample(fakes))[1]
    assert count.node.expr.subs(rows.node.expr, M) == flops(lambda: sample(tensors))[1]


@each([sample for sample in SAMPLES if sample.op != "quantize"])
def test_flops_of_the_forward_are_those_of_the_formula(sample):
    tensors = without_tail(sample.tensors())
    assert flops(lambda: sample(tensors))[1] == flops(lambda: sample.formula(tensors))[1] >= 2 * M * N * K


@each(LEARNING)
def test_flops_of_training_are_those_of_the_formula(sample):
    for name in [None, *sample.learns.split()]:
        tensors = without_tail(sample.tensors(grad=name is None))
        if name:
            tensors[name].requires_grad_()
        counts = [flops(lambda f=f, t=tensors: gradients(f(t), t))[1] for f in (sample, sample.formula)]
        # The gradient of a bias for each group of rows is a product with a row of ones.
        rows = M * TOP_K if sample.op == "moe" else M * (sample.op == "grouped_gemm" and tensors["b"].dim() == 3)
        sums = sum(2 * rows * x.shape[-1] for key, x in tensors.items() if "bias" in key and x.requires_grad)
        assert counts[0] == counts[1] + sums, name


@each(SAMPLES)
def test_the_profiler_sees_the_op_and_its_shapes(sample):
    tensors = sample.tensors()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        sample(tensors)
    event = next(event for event in profile.events() if event.name == f"dgjit::{sample.op}")
    assert event.input_shapes[0] == list(next(iter(tensors.values())).shape)


def test_eager_calls_import_neither_sympy_nor_dynamo():
    script = """
import sys
from tests.support.samples import SAMPLES
for sample in SAMPLES:
    result = sample(sample.tensors(grad=True))
    if sample.learns:
        result.sum().backward()
print(*[name for name in ("sympy", "torch._dynamo") if name in sys.modules], end="")
"""
    assert run_python("-c", script) == ""
