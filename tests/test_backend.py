"""What the compile backend does to a graph, and what it must leave."""

import logging
import math
from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from torch_jit_ops import dequantize, fp8_linear, gemm, quantize
from torch_jit_ops.integrations.compile.policy import Candidate, objection
from torch_jit_ops.runtime import Target

from .support.backends import DEVICE, HAS_GPU, needs_hopper
from .support.compare import assert_near
from .support.compiling import compiled, without_codegen
from .support.samples import BF16, E4M3, F16, F32, F64, randn, scales, weight

linear, silu, gelu = functional.linear, functional.silu, functional.gelu
B, S, K, N = 2, 5, 32, 48
# Of the largest element. Eager code rounds after each step of a formula, where a fused op rounds once.
PRECISION = {F64: 1e-12, F32: 2.0**-17, BF16: 2.0**-5}
cpu_only = pytest.mark.skipif(HAS_GPU, reason="which of these forms PyTorch takes depends on the GPU")


def outcome(function, tensors):
    """The results, the gradients, and the arguments afterwards."""
    tensors = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
    results = function(*tensors)
    results = list(results) if isinstance(results, tuple) else [results]
    leaves = [x for x in tensors if x.requires_grad]
    loss = sum((x * torch.linspace(-1, 2, x.numel(), device=DEVICE).view(x.shape)).sum() for x in results)
    return results, torch.autograd.grad(loss, leaves) if leaves else (), tensors


def run(function, *tensors, options=None, precision=None, **how):
    """Compile, and check values, dtypes and strides against eager."""
    with without_codegen() as found:
        got = outcome(compiled(function, options, **how), tensors)
    wanted = outcome(function, tensors)
    for ours, theirs in zip(got, wanted, strict=True):
        for x, y in zip(ours, theirs, strict=True):
            assert x.dtype == y.dtype
            assert_near(x, y, precision or PRECISION[tensors[0].dtype])
    assert [x.stride() for x in got[0]] == [x.stride() for x in wanted[0]]
    return found


def layer(dtype=F32, learns=False):
    """An input, a weight and a bias."""
    tensors = randn(B, S, K, dtype=dtype), weight(N, K, dtype=dtype), randn(N, dtype=dtype)
    return [x.requires_grad_(learns) for x in tensors]


def mlp_tensors(dtype=F32, learns=False):
    tensors = randn(B, S, K, dtype=dtype), *[weight(*shape, dtype=dtype) for shape in ((N, K), (N, K), (K, N))]
    return [x.requires_grad_(learns) for x in tensors]


def mlp(x, gate, up, down):
    return x + linear(silu(linear(x, gate)) * linear(x, up), down)


def new_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


SPELLINGS = [
    ("relu", torch.relu),
    ("relu2", lambda x: x.relu().square()),
    ("gelu", gelu),
    ("gelu", lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
    ("gelu_tanh", lambda x: gelu(x, approximate="tanh")),
    ("gelu_tanh", new_gelu),
    ("gelu_tanh", lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x)))),
    ("silu", lambda x: silu(x, inplace=True)),
    ("silu", lambda x: x.sigmoid() * x),
    (None, lambda x: x * torch.sigmoid(1.702 * x)),
    (None, lambda x: 0.5 * x * (1.0 + torch.tanh(0.7978845608 * (x + 0.0447 * x * x * x)))),
]


def test_activations_are_fused_however_they_are_spelled_and_their_lookalikes_are_not():
    found = run(lambda x, w, b: tuple(f(linear(x, w, b)) for _, f in SPELLINGS), *layer(BF16))
    names = ["+".join(filter(None, ["gemm+bias", name])) for name, _ in SPELLINGS]
    assert found.calls() == {name: names.count(name) for name in names}


def test_training_takes_the_pre_activation_from_the_same_launch():
    def function(x, w, b):
        return gelu(linear(x, w, b)), new_gelu(linear(x, w * 2, b)), linear(x, w * 3).relu()

    found = run(function, *layer(learns=True))
    assert found.calls(0) == {"_gemm_saving+bias+gelu": 1, "_gemm_saving+bias+gelu_tanh": 1, "gemm+relu": 1}
    assert found.calls(1) == {"gemm": 4, "gemm+residual": 2}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_gated_mlp_trains_with_two_launches_forward(dynamic):
    found = run(mlp, *mlp_tensors(learns=True), dynamic=dynamic)
    assert found.calls(0) == {"_gated_linear_saving+swiglu": 1, "gemm+residual": 1}
    assert found.calls(1) == {"gemm": 4, "gemm+residual": 2}
    assert not any("cat" in str(node.target) for graph in found.graphs for node in graph.nodes)
    assert not any("clone" in str(node.target) for node in found.graphs[0].nodes)


def test_autocast_keeps_an_fp32_stream():
    found = run(torch.autocast(DEVICE, BF16)(mlp), *mlp_tensors(learns=True), precision=PRECISION[BF16])
    assert found.calls(0) == {"_gated_linear_saving+swiglu": 1, "gemm+residual": 1}


def test_one_graph_serves_every_number_of_rows():
    _, *weights = mlp_tensors()
    with without_codegen() as found:
        function = compiled(mlp)
        for shape in (2, 5), (3, 1000), (7, 2):
            x = randn(*shape, K, dtype=F32)
            torch._dynamo.mark_dynamic(x, (0, 1))
            assert_near(function(x, *weights), mlp(x, *weights), PRECISION[F32])
    assert found.calls() == {"gated_linear+swiglu": 1, "gemm+residual": 1}


def test_rows_may_depend_on_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        found = run(lambda x, *weights: mlp(x[x[..., 0] > 0], *weights), *mlp_tensors())
    assert found.calls() == {"gated_linear+swiglu": 1, "gemm+residual": 1}


def test_checkpointing_repeats_the_fused_call():
    found = run(lambda *tensors: checkpoint(mlp, *tensors, use_reentrant=False), *mlp_tensors(learns=True))
    assert [found.calls(i)["_gated_linear_saving+swiglu"] for i in range(2)] == [1, 1]


def test_a_memory_budget_is_met_with_the_products_that_the_partitioner_knows():
    with torch._functorch.config.patch(aggressive_recomputation=True):
        found = run(mlp, *mlp_tensors(learns=True))
    assert [sum(found.calls(i).values()) for i in range(2)] == [3, 6]
    assert not any(name.startswith("aten") for name in found.calls())


def test_halves_of_one_product_are_a_gate():
    def function(x, w, b):
        (gate, up), (first, second) = linear(x, w, b).chunk(2, -1), linear(x, w).chunk(2, -1)
        return up * gelu(gate), silu(second) * first

    assert run(function, *layer(learns=True)).calls(0) == {"_gemm_saving+bias+geglu": 1, "gemm": 1}


def test_projections_that_are_no_pair_stay_apart():
    def function(x, w, b):
        biased = silu(linear(x, w, b)) * linear(x, w * 2)
        other_input = silu(linear(x, w)) * linear(x + 1, w)
        return biased, other_input

    found = run(function, *layer())
    assert set(found.reasons()) == {"gated_linear takes no bias", "the two read different inputs"}
    assert found.calls() == {"gemm+bias+silu": 1, "gemm+silu": 1, "gemm": 2}


def test_projections_with_biases_train_apart():
    found = run(lambda x, w, b: silu(linear(x, w, b)) * linear(x, w * 2, b * 3), *layer(learns=True))
    assert found.calls(0) == {"gemm+bias": 2}


def test_a_region_without_autocast_stays_in_fp32():
    def function(x, w, b):
        with torch.autocast(DEVICE, enabled=False):
            return linear(x, w, b).relu()

    with torch.autocast(DEVICE, BF16):
        assert run(function, *layer()).calls() == {"gemm+bias+relu": 1}


def test_a_value_with_another_user_is_kept():
    def function(x, w, b):
        y, z, twice = linear(x, w, b), linear(x, w), linear(x, w * 2)
        return gelu(y), y, z + x[..., :1], z.sum(), twice + twice

    assert run(function, *layer()).calls() == {"gemm+bias": 1, "gemm": 2}


def test_sums_that_are_no_residual_are_left():
    def function(x, w, b, turned):
        scaled, wider = torch.add(linear(x, w), b, alpha=2), linear(x[:, :1], w) + turned.mT
        return scaled, wider, turned.mT + linear(x, w), linear(x, w) + b.long(), linear(x, w) + b.double()

    assert run(function, *layer(), randn(B, N, S, dtype=F32)).calls() == {"gemm": 5}


def test_a_product_reads_its_operand_before_that_is_overwritten():
    def function(x, w, stream):
        y = linear(x, w)
        x.mul_(2)
        stream += y
        return stream * 1

    assert run(function, *layer()[:2], randn(B, S, N, dtype=F32)).calls() == {"gemm+residual": 1}


def test_matmul_in_its_other_forms():
    def function(x, w, b, c):
        return (
            linear(x.transpose(0, 1), w, b).relu(),
            x @ x.mT,
            torch.baddbmm(c, x, x.mT),
            torch.addmm(b[None], x[0], w.t()),
            torch.addmm(b, x[0], w.t(), beta=2),
        )

    found = run(function, *layer(), randn(B, S, S, dtype=F32))
    assert found.calls() == {"gemm+bias+relu": 1, "gemm": 1, "gemm+residual": 2, "aten.addmm": 1}
    assert found.reasons() == ["alpha or beta is not 1"]


def test_grouped_products_forward_and_backward():
    offsets = torch.tensor([8, 16, 24], dtype=torch.int32, device=DEVICE)

    def function(x, w):
        gate, up = functional.grouped_mm(x, w.mT, offs=offsets).chunk(2, -1)
        return silu(gate) * up

    found = run(function, randn(24, K).requires_grad_(), weight(3, N, K).requires_grad_())
    assert found.calls() == {"_grouped_gemm_saving+swiglu": 1, "grouped_gemm": 2}


@pytest.mark.parametrize("shapes", [((), ()), ((1,), (1,)), pytest.param(((16, 1), (1, N)), marks=needs_hopper)])
def test_scaled_products(shapes):
    def function(bias, a, b, a_scale, b_scale):
        return torch._scaled_mm(a, b.t(), a_scale, b_scale, bias, out_dtype=BF16).relu()

    tensors = randn(N), randn(16, K).to(E4M3), randn(N, K).to(E4M3), *[scales(math.prod(x)).view(x) for x in shapes]
    assert run(function, *tensors).calls() == {"scaled_gemm+bias+relu": 1}


@cpu_only
def test_scaled_products_with_blocks_and_with_row_scales_in_a_column():
    a, b = randn(16, 256), weight(256, 256)
    (x, x_scale), (w, w_scale) = quantize(a, (1, 128)), quantize(b, (128, 128))
    (y, y_scale), (v, v_scale) = quantize(a, (1, -1)), quantize(b, (1, -1))
    by_row = [functional.ScalingType.RowWise.value], [functional.SwizzleType.NO_SWIZZLE.value]
    x_scale, recipe = x_scale.t().contiguous().t(), ([y_scale], *by_row, [v_scale], *by_row, None, BF16)
    with without_codegen() as found:
        blocks = compiled(lambda: torch._scaled_mm(x, w.t(), x_scale, w_scale.t(), out_dtype=BF16))()
        rows = compiled(lambda: torch.ops.aten._scaled_mm_v2(y, v.t(), *recipe))()
    assert_near(blocks, dequantize(x, x_scale) @ dequantize(w, w_scale).t(), 2.0**-7)
    assert_near(rows, dequantize(y, y_scale) @ dequantize(v, v_scale).t(), 2.0**-7)
    assert found.calls() == {"scaled_gemm": 2}


@cpu_only
def test_a_product_that_the_ops_refuse_is_left_without_a_logged_error():
    with mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "exception") as logged:
        found = run(lambda x, w, b: (x[0].mul(9).long() @ w.mul(9).long().t()).float(), *layer())
    assert found.calls() == {"aten.mm": 1}
    assert "a is torch.int64" in found.reasons()[0]
    assert not logged.called


def test_scaled_products_by_recipe_and_in_groups():
    (a, a_scale), (b, b_scale) = quantize(randn(32, K), (1, -1)), quantize(weight(2, N, K), (1, -1))
    a_scale, b_scale = a_scale.flatten().view(32, 1), b_scale.flatten().view(2, N, 1)
    offsets = torch.tensor([16, 32], dtype=torch.int32, device=DEVICE)
    by_row = [functional.ScalingType.RowWise.value], [functional.SwizzleType.NO_SWIZZLE.value]
    recipe = [a_scale], *by_row, [b_scale[0].t()], *by_row, None, BF16
    real_a, real_b = dequantize(a, a_scale), dequantize(b, b_scale)
    with without_codegen() as found:
        one = compiled(lambda: torch.ops.aten._scaled_mm_v2(a, b[0].t(), *recipe))()
        two = compiled(
            lambda: torch._scaled_grouped_mm(a, b.mT, a_scale[:, 0], b_scale[..., 0], offsets, None, None, BF16)
        )()
    assert_near(one, real_a @ real_b[0].t(), 2.0**-7)
    assert_near(two, (real_a.view(2, 16, K) @ real_b.mT).flatten(0, 1), 2.0**-7)
    assert found.calls() == {"scaled_gemm": 1, "grouped_gemm": 1}


@pytest.mark.parametrize("learns", [False, True])
def test_fp8_layers_are_fused_like_plain_ones(learns):
    gate, up, down = (quantize(weight(*shape), (128, 128)) for shape in ((256, 128), (256, 128), (128, 256)))

    def function(x):
        return x + fp8_linear(silu(fp8_linear(x, *gate)) * fp8_linear(x, *up), *down)

    # A change in the last 16-bit place can move an FP8 value by a whole step.
    found = run(function, randn(B, S, 128).requires_grad_(learns), precision=2.0**-4)
    assert found.calls(0) == {
        f"{'_gated_linear_saving' if learns else 'gated_linear'}+swiglu": 1,
        "fp8_linear+residual": 1,
    }


@pytest.mark.parametrize("rows", [4, 200])
def test_fp8_layers_on_one_input_are_one_call(rows):
    (w, w_scale), (v, v_scale) = quantize(weight(256, 128), (128, 128)), quantize(weight(N, 128), (-1, -1))

    def function(x, bias):
        return fp8_linear(x, w, w_scale), fp8_linear(x, v, v_scale[0, 0], bias), fp8_linear(x * 3, w, w_scale)

    found = run(function, randn(2, rows, 128, dtype=F16), randn(N, dtype=F16), precision=2.0**-9)
    assert (found.calls(), found.families()) == ({"fp8_linear": 2, "fp8_linear+bias": 1}, [2])


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_layers_on_one_input_are_joined_in_threes(learns, dynamic):
    def function(x, w, b):
        return linear(x, w).tanh(), linear(x, w[:16], b[:16]), linear(x, 2 * w), linear(x, 3 * w, b)

    assert run(function, *layer(learns=learns), dynamic=dynamic).families() == [3]


def test_layers_that_wait_for_each_other_stay_apart():
    def function(x, w, _):
        return linear(x, w * linear(x, w).mean())

    assert run(function, *layer()).families() == []


def test_two_families_of_layers_that_wait_for_each_other_are_not_both_joined():
    def function(x, w, _):
        y = x.tanh()
        first, second = linear(x, w), linear(y, w)
        return linear(x, w * second.mean()), linear(y, w * first.mean())

    assert run(function, *layer()).families() == [2]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_backward_of_swiglu_is_fused_into_the_product_before_it(dynamic):
    found = run(mlp, *mlp_tensors(BF16, learns=True), dynamic=dynamic)
    assert found.calls(1) == {"_gate_gradients": 1, "gemm": 3, "gemm+residual": 2}


def test_lookalikes_of_the_backward_of_swiglu_are_left():
    def function(a, w, gate, up):
        def gradients(slope):
            grad = a.roll(len(results), 0) @ w
            return grad, grad * up * slope, grad * silu(gate)

        sigmoid, results = gate.sigmoid(), []
        slope = sigmoid * (1 + gate * (1 - sigmoid))
        results += gradients(slope)[1:]
        results += gradients(slope)  # The product has another user.
        results += gradients(sigmoid * (1 - gate * (1 - sigmoid)))[1:]
        return *results, torch.cat(gradients(slope)[1:], -1)

    found = run(function, randn(9, K), weight(N, K).t(), randn(9, N), randn(9, N))
    assert found.calls() == {"_gate_gradients": 1, "gemm": 3}


def test_training_in_fp8_keeps_what_the_backward_needs():
    def function(x, up, down):
        return x + fp8_linear(gelu(fp8_linear(x, up)), down)

    tensors = [x.requires_grad_() for x in (randn(B, S, 128), weight(256, 128), weight(128, 256))]
    found = run(function, *tensors, precision=2.0**-4)
    assert found.calls(0) == {"_fp8_linear_saving+gelu": 1, "_fp8_linear_saving+residual": 1}


def test_an_epilogue_that_is_taken_is_not_reordered():
    def function(x, w, b):
        return gemm(x, w.t(), None, b).relu(), gemm(x, w.t(), activation="relu") + b

    assert run(function, *layer()).calls() == {"gemm+residual": 1, "gemm+relu+residual": 1}


def test_no_rounding_is_skipped_when_inductor_is_asked_to_keep_them():
    found = run(lambda *tensors: mlp(*tensors).tanh(), *mlp_tensors(), options={"emulate_precision_casts": True})
    assert found.calls() == {"gemm": 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dgjit.fuse": 1}, "expected dgjit.force"), ({"dgjit.force": "yes"}, "expected True or False")],
)
def test_a_wrong_option_is_explained(options, message):
    with without_codegen(), pytest.raises(Exception, match=message):
        compiled(mlp, options)(*mlp_tensors())


def test_the_report_says_what_was_left_and_where():
    found = run(lambda x, w, b: linear(x, w, b), *layer(F64), options={"dgjit.force": False})
    (decision,) = found.report.decisions
    assert found.calls() == {"aten.addmm": 1}
    assert str(found.report) == f"   1 x left addmm [10, 32] x [32, 48] float64: {decision.outcome}"
    assert decision.source.startswith(__file__)


def test_the_policy_takes_only_what_the_kernels_are_for():
    def takes(dtype=BF16, k=4096, target="sm_90", m=None, fast=False):
        return objection(Candidate(dtype, m, k, target and Target.named(target), fast)) is None

    assert all([takes(), takes(F32), takes(k=None), takes(E4M3), takes(E4M3, m=16, fast=True)])
    assert not any([takes(F64), takes(k=1), takes(target=None), takes(E4M3, target="sm_80"), takes(E4M3, fast=True)])


def test_a_users_passes_run_first():
    seen = []

    def spy(graph):
        seen.extend(str(node.target) for node in graph.nodes)

    with torch._inductor.config.patch(post_grad_custom_pre_pass=spy):
        found = run(lambda x, w, b: linear(x, w, b), *layer(), options={"joint_custom_pre_pass": spy})
    assert [name for name in seen if "mm" in name] == ["aten.addmm.default", "dgjit.gemm.default"]
    assert found.calls() == {"gemm+bias": 1}
