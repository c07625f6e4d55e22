"""`torch.compile` through Inductor, and its CUDA graphs."""

import pytest
import torch
import torch._inductor.config
from torch._dynamo.testing import CompileCounterWithBackend

import torch_jit_ops
from torch_jit_ops import fp8_linear, gated_linear, gemm, gemm_out, quantize, scaled_gemm
from torch_jit_ops.runtime import Counters, Target

from .support.accuracy import assert_within, expected
from .support.backends import DEVICE, forget_plans, needs_gpu
from .support.compare import assert_near, assert_same, copied, gradients
from .support.processes import QUICK_INDUCTOR
from .support.samples import BF16, F32, K, M, N, randn, weight


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._inductor.config.patch(QUICK_INDUCTOR):
        yield


def block(x, tensors):
    """Every op that returns its result, chained through views."""
    hidden = gemm(x, tensors["w"].t(), tensors["bias"], activation="gelu")
    hidden = gated_linear(hidden, tensors["gate"], tensors["up"])
    hidden = fp8_linear(hidden, tensors["down"], None, None, x, activation="silu")
    (a, a_scale), (b, b_scale) = quantize(hidden, (1, 128)), quantize(tensors["w"], (128, 128))
    return scaled_gemm(a, b.t(), a_scale, b_scale.t(), tensors["bias"], gemm(hidden, tensors["w"].t()))


def test_inductor_trains_a_block_under_autocast_with_one_graph_from_a_cold_start():
    shapes = {"w": (N, K), "bias": (N,), "gate": (N, N), "up": (N, N), "down": (K, N)}
    weights = {name: weight(*shape, dtype=F32).requires_grad_() for name, shape in shapes.items()}
    backend = CompileCounterWithBackend("inductor")
    compiled = torch.compile(block, fullgraph=True, backend=backend)
    forget_plans()
    for rows in (M, 3, 200):
        x = randn(rows, K).requires_grad_()
        torch._dynamo.mark_dynamic(x, 0)
        with torch.autocast(DEVICE, BF16):
            result, wanted = compiled(x, weights), block(x, weights)
        assert_same(result, wanted)
        found, eager = gradients(result, weights | {"x": x}), gradients(wanted, weights | {"x": x})
        for name in found:  # A change in the last 16-bit place can move an FP8 value by a whole step.
            assert_near(found[name], eager[name], 2.0**-4)
    assert backend.frame_count == 1


def test_inductor_keeps_writes_to_slices_and_reads_what_they_overwrite():
    def function(wide, square, total, a, b, turn):
        gemm_out(wide[:, 8 : 8 + N], a, b)
        gemm_out(square, square.clone(), turn)  # Inductor drops the clone.
        gemm_out(total, a, b, None, total)
        gemm_out(total[1:], a[1:], b, None, total[:-1])

    tensors = {"wide": randn(M, N + 16), "square": randn(M, N), "total": randn(M, N)}
    operands, twins = (randn(M, K), weight(N, K).t(), weight(N, N).t()), copied(tensors)
    compiled = torch.compile(function, fullgraph=True)
    for _ in range(2):  # The second round finds its plans.
        before = copied(tensors)
        compiled(*tensors.values(), *operands)
        function(*twins.values(), *operands)
        assert_same(tensors, twins)
        assert_same(tensors["wide"][:, :8], before["wide"][:, :8])
        assert_within(tensors["wide"][:, 8 : 8 + N], expected(*operands[:2]))
        assert_within(tensors["square"], expected(before["square"], operands[2]))


def test_graph_inputs_may_overlap():
    rows, turn = randn(M + 8, N), weight(N, N).t()
    before = rows.clone()
    torch.compile(gemm_out, fullgraph=True, backend="aot_eager")(rows[8:], rows[:-8], turn)
    assert_within(rows[8:], expected(before[:-8], turn))
    assert_same(rows[:8], before[:8])


def test_inductor_gives_the_op_the_strides_that_it_traced():
    def function(x):
        return [*quantize((x * 2).t(), (128, 128)), *quantize(x + x, (128, 1)), *quantize(x[:, 1:], (1, 128))]

    x = randn(N, K)
    torch.testing.assert_close(
        torch.compile(function, fullgraph=True)(x), function(x), rtol=0, atol=0, check_stride=True
    )


def assert_graphs_were_recorded():
    from torch._inductor.cudagraph_trees import get_manager

    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert any(get_manager(0, create_if_none_exists=False).roots.values())


def test_the_shape_that_is_replayed_splits_k():
    args = randn(4, 8192), weight(512, 8192).t(), None, None, None, None
    op = torch_jit_ops.registrations.gemm.gemm
    (launch,) = op.plan(args, op.allocate(args), Target.named("sm_90")).launches
    assert any(isinstance(value, Counters) for value in launch.args.addressed)


@needs_gpu
def test_reduce_overhead_replays_a_product_that_splits_k():
    b, turn = weight(512, 8192).t(), weight(8192, 512).t()

    def function(a):
        return gemm(gemm(gemm(a, b), turn), b, activation="silu")

    forget_plans()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for _ in range(5):  # Warm-up, capture, and replays.
        a = randn(4, 8192)
        torch.compiler.cudagraph_mark_step_begin()
        result = compiled(a).clone()
        assert_same(result, function(a))
    assert_graphs_were_recorded()


@needs_gpu
def test_reduce_overhead_trains():
    w, down = weight(512, 8192).requires_grad_(), weight(N, 512, dtype=F32).requires_grad_()

    def function(x):
        return fp8_linear(gemm(x, w.t()), down)

    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        tensors = {"x": randn(4, 8192).requires_grad_(), "w": w, "down": down}
        torch.compiler.cudagraph_mark_step_begin()
        found = {name: grad.clone() for name, grad in gradients(compiled(tensors["x"]), tensors).items()}
        assert_same(found, gradients(function(tensors["x"]), tensors))
    assert_graphs_were_recorded()
