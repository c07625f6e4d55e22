"""`torch.compile`. These tests stop before Inductor, which takes seconds for each graph."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import torch_jit_ops
from torch_jit_ops import gemm
from torch_jit_ops.runtime import _torch

from .support.backends import DEVICE, OPS, forget_plans
from .support.compare import assert_same, copied, gradients
from .support.samples import BF16, LEARNING, SAMPLES, K, M, N, each, named, randn, weight


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def as_function(sample):
    overload, options, writes = sample.overload, sample.options, sample.writes

    def function(tensors):
        result = overload(**tensors, **options)
        return tensors["out"] if writes else result

    return function


def assert_runs_like_eager(compiled, sample, tensors):
    twins = copied(tensors)
    result, wanted = compiled(tensors), sample(twins)
    assert_same(result, wanted)
    assert_same(tensors, twins)
    if any(x.requires_grad for x in tensors.values()):
        assert_same(gradients(result, tensors), gradients(wanted, twins))


def assert_one_graph_serves_every_m(sample, grad):
    backend = CompileCounterWithBackend("aot_eager")
    compiled, dims = torch.compile(as_function(sample), fullgraph=True, backend=backend), sample.row_dims()
    for rows in (144, 384) if sample.counts_blocks_of_rows else (M, 2, sample.other_rows):
        tensors = sample.tensors(rows, grad=grad)
        for name, dim in dims.items():
            torch._dynamo.mark_dynamic(tensors[name], dim)
        assert_runs_like_eager(compiled, sample, tensors)
    assert backend.frame_count == 1


@each(SAMPLES)
def test_one_graph_serves_every_m_in_inference(sample):
    assert_one_graph_serves_every_m(sample, grad=False)


@each(LEARNING)
def test_one_graph_serves_every_m_in_training(sample):
    assert_one_graph_serves_every_m(sample, grad=True)


@each(SAMPLES)
def test_m_may_depend_on_data(sample):
    function, dims = as_function(sample), sample.row_dims()

    def pick(x, dim, rows):
        if x.dtype.itemsize == 1:  # Not every device indexes FP8.
            return x.view(torch.uint8).index_select(dim, rows).view(x.dtype)
        return x.index_select(dim, rows)

    def on_chosen_rows(tensors, mask):
        rows = mask.nonzero()[:, 0]
        return function(tensors | {name: pick(tensors[name], dim, rows) for name, dim in dims.items()})

    compiled = torch.compile(on_chosen_rows, fullgraph=True, backend="aot_eager")
    for count in (M, 2, 0):
        mask, tensors = torch.arange(M, device=DEVICE) < count, sample.tensors(grad=True)
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, error_on_recompile=count != M):
            result, wanted = compiled(tensors, mask), on_chosen_rows(tensors, mask)
        assert_same(result, wanted)
        if sample.learns:
            assert_same(gradients(result, tensors), gradients(wanted, tensors))


@each(SAMPLES)
def test_empty_inputs_compile(sample):
    compiled = torch.compile(as_function(sample), fullgraph=True, dynamic=False, backend="aot_eager")
    for extents in ((0, N, K), (M, 0, K), (M, N, 0)):
        assert_runs_like_eager(compiled, sample, sample.tensors(*extents, grad=True))


@each(SAMPLES)
def test_tracing_makes_no_plan_and_runs_nothing(sample, monkeypatch):
    tensors, function = sample.tensors(grad=True), as_function(sample)
    forget_plans()
    for op in OPS:
        monkeypatch.setattr(op, "reference", None)
    before = torch_jit_ops.cache_info()

    def step(given):
        result = function(given)
        return gradients(result, given, torch.ones_like(result)) if sample.learns else result

    graph = make_fx(step, tracing_mode="symbolic")(tensors)
    assert "dgjit" in graph.code
    assert torch_jit_ops.cache_info() == before


@each([named("gemm", "swiglu"), named("gemm_out", "residual"), named("fp8_linear", "trained")])
def test_dynamo_stays_out_of_a_cold_call_from_code_that_it_skips(sample):
    tensors, overload, options = sample.tensors(grad=True), sample.overload, sample.options

    @torch.compiler.disable(recursive=False)
    def skipped():
        with torch.autocast(DEVICE, BF16):
            result = overload(**tensors, **options)
        if result is not None:
            result.sum().backward()

    forget_plans()
    backend = CompileCounterWithBackend("eager")
    torch.compile(lambda: skipped(), backend=backend)()
    assert backend.frame_count == 0


@each([named("gemm", "swiglu"), named("fp8_linear", "trained"), named("grouped_gemm", "tail"), named("moe", "biases")])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_func_transforms_compile(sample, backend):
    op, base = as_function(sample), sample.tensors()
    tensors, tangents = [{name: given[name] for name in sample.learns.split()} for given in (base, sample.tensors())]

    def function(given):
        return op(base | given)

    def derivatives(given, change):
        grads = torch.func.grad(lambda x: function(x).float().square().sum())(given)
        return grads, torch.func.jvp(function, (given,), (change,))

    compiled = torch.compile(derivatives, fullgraph=True, backend=backend)
    assert_same(compiled(tensors, tangents), derivatives(tensors, tangents))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("grad", [False, True])
def test_a_dual_level_inside_a_graph_keeps_the_ops_share_of_a_tangent(backend, grad):
    def tangent_of(x, change, w):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, change)
            return forward_ad.unpack_dual(gemm(dual, w) + dual).tangent

    x, change, w = randn(M, N), randn(M, N), weight(N, N).t().requires_grad_(grad)
    wanted = gemm(change, w) + change  # The graph's calls find this plan.
    assert_same(torch.compile(tangent_of, fullgraph=True, backend=backend)(x, change, w), wanted)
    assert not _torch.tangents_active()


def test_graphs_without_a_dual_level_and_eager_tangents_keep_the_warm_path():
    x, w = randn(M, N), weight(N, N).t()
    torch.compile(gemm, fullgraph=True, backend="eager")(x, w)
    with forward_ad.dual_level():
        gemm(x.to("meta"), w.to("meta"))
    assert _torch.PLAIN_CUDA


@each([named("gemm", "swiglu"), named("gated_linear", "bf16"), named("fp8_linear", "trained"), named("moe", "biases")])
def test_compiled_autograd_takes_an_eager_forward(sample):
    tensors = sample.tensors(grad=True)
    twins, loss = copied(tensors), sample(tensors).float().square().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    sample(twins).float().square().sum().backward()
    assert_same([x.grad for x in tensors.values()], [x.grad for x in twins.values()])


@pytest.mark.parametrize(("key", "name"), [(("gemm_out", "residual"), "a"), (("fp8_linear", "frozen"), "weight_scale")])
def test_a_gradient_that_cannot_be_given_is_refused_when_compiled(key, name):
    tensors = named(*key).tensors()
    tensors[name].requires_grad_()
    with pytest.raises(RuntimeError, match=f"{name} is being differentiated"):
        torch.compile(as_function(named(*key)), fullgraph=True, backend="aot_eager")(tensors)
