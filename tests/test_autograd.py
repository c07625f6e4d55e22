"""Reverse mode: a gradient is right or the op raises."""

import pytest
import torch
from torch.utils import checkpoint

from torch_jit_ops import gemm

from .support.accuracy import ACTIVATIONS
from .support.backends import DEVICE
from .support.compare import assert_near, assert_same, copied, gradients, saved_by
from .support.samples import EXACT, LEARNING, SAMPLES, TOP_K, G, K, M, N, Sample, each, named, randn, weight

WRITING = [sample for sample in SAMPLES if sample.writes]


def assert_gradients_follow_the_formula(sample, tensors):
    found, wanted = gradients(sample(tensors), tensors), gradients(sample.formula(tensors), tensors)
    for name, grad in found.items():
        assert grad.dtype == tensors[name].dtype
        assert_near(grad, wanted[name], sample.precision(tensors))


@each(LEARNING + EXACT)
def test_gradients_follow_the_formula(sample):
    assert_gradients_follow_the_formula(sample, sample.tensors(grad=True))


@each(LEARNING + EXACT)
def test_each_gradient_is_right_when_it_is_the_only_one(sample):
    for name in sample.learns.split():
        tensors = sample.tensors()
        tensors[name].requires_grad_()
        assert_gradients_follow_the_formula(sample, tensors)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_has_its_gradient_in_16_bits_and_keeps_its_bits(activation):
    sample = Sample("gemm", "", named("gemm", "plain").make, "a b", {"activation": activation})
    tensors = sample.tensors(grad=True)
    assert_gradients_follow_the_formula(sample, tensors)
    assert_same(sample(tensors), sample({name: x.detach() for name, x in tensors.items()}))


@each(LEARNING)
@pytest.mark.parametrize("extents", [(0, N, K), (M, 0, K), (M, N, 0)], ids=["M", "N", "K"])
def test_gradients_with_an_empty_dimension_follow_the_formula(sample, extents):
    assert_gradients_follow_the_formula(sample, sample.tensors(*extents, grad=True))


@each(LEARNING)
def test_a_gradient_with_zero_strides_acts_like_its_copy(sample):
    tensors = sample.tensors(grad=True)
    sample(tensors).sum().backward()
    result = sample(tensors)
    for name, grad in gradients(result, tensors, torch.ones_like(result)).items():
        assert_near(tensors[name].grad, grad, 2 * torch.finfo(torch.bfloat16).eps)


@each(EXACT)
def test_first_and_second_derivatives_match_finite_differences(sample):
    tensors = sample.tensors(grad=True)

    def function(*values):
        return sample(dict(zip(tensors, values, strict=True)))

    inputs = tuple(tensors.values())
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@each(LEARNING)
def test_a_gradient_penalty_follows_the_formula(sample):
    tensors = sample.tensors(grad=True)

    def second(function):
        first = gradients(function(tensors).double().square().mean(), tensors, create_graph=True)
        penalty = sum((grad.double() * M * N).square().mean() for grad in first.values())
        return gradients(penalty, tensors)

    found, wanted = second(sample), second(sample.formula)
    for name in found:  # Two backward passes round twice as often.
        assert_near(found[name], wanted[name], 2 * sample.precision(tensors))


@each([sample for sample in LEARNING if sample.keeps_its_bits_when_recorded])
def test_recording_and_inference_mode_leave_the_bits_alone(sample):
    tensors = sample.tensors(grad=True)
    recorded = sample(tensors)
    assert recorded.requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            result = sample(tensors)
        assert not result.requires_grad
        assert_same(result, recorded)


@each(LEARNING)
def test_the_result_may_be_changed_in_place(sample):
    tensors = sample.tensors(grad=True)
    assert_same(gradients(sample(tensors).mul_(2), tensors), gradients(sample(tensors) * 2, tensors))


@pytest.mark.parametrize(
    ("op", "label", "learns", "kept", "others"),
    [
        ("gemm", "plain", "a", "b", []),
        ("gemm", "plain", "b", "a", []),
        ("gemm", "swiglu", "bias", "", [(M, N)]),
        ("gemm", "swiglu", "residual", "", []),
        ("gemm", "swiglu", "a b", "a b", [(M, N)]),
        ("gated_linear", "bf16", "x", "w_gate w_up", [(M, 2 * N)]),
        ("gated_linear", "bf16", "w_up", "x", [(M, 2 * N)]),
        ("scaled_gemm", "one-scale", "bias residual", "", []),
        ("scaled_gemm", "blocks", "residual", "", []),
        ("fp8_linear", "trained", "x", "weight", []),
        ("fp8_linear", "frozen", "residual", "", []),
        ("fp8_linear", "frozen", "x", "weight weight_scale", [(M, N)]),
        ("grouped_gemm", "rows", "a", "b offsets", []),
        ("grouped_gemm", "rows", "b", "a offsets", []),
        ("grouped_gemm", "tail", "bias", "offsets", [(M, N)]),
        ("grouped_gemm", "tail", "residual", "", []),
        ("grouped_gemm", "frozen", "a", "b b_scale offsets", []),
        ("grouped_gemm", "frozen", "bias", "offsets", []),
        ("moe", "biases", "expert_weights", "", [(M * TOP_K, K), (M, TOP_K)]),
        ("moe", "biases", "w_down", "expert_weights", [(M * TOP_K, N // 2), (G,), (M, TOP_K)]),
        ("moe", "biases", "x", "expert_weights w_down w_up", [(M, TOP_K), (G,), (M * TOP_K, N), (G,), (M, TOP_K)]),
    ],
)
def test_only_what_the_backward_needs_is_saved(op, label, learns, kept, others):
    sample = named(op, label)
    tensors = {name: x.requires_grad_(name in learns.split()) for name, x in sample.tensors().items()}
    names = {x.data_ptr(): name for name, x in tensors.items()}
    _, saved = saved_by(lambda: sample(tensors))
    assert sorted(names[x.data_ptr()] for x in saved if x.data_ptr() in names) == kept.split()
    assert [x.shape for x in saved if x.data_ptr() not in names] == others


@pytest.mark.parametrize(
    ("op", "label", "name"),
    [("gemm", "plain", "b"), ("gated_linear", "bf16", "w_up"), ("fp8_linear", "trained", "weight")],
)
@pytest.mark.parametrize("turned", [False, True])
def test_a_weights_gradient_comes_in_its_layout(op, label, name, turned):
    sample = named(op, label)
    tensors = sample.tensors()
    for each_weight in [key for key in tensors if key not in ("a", "x")]:
        rows = tensors[each_weight].contiguous()
        tensors[each_weight] = rows.t().contiguous().t() if turned else rows
    tensors[name].requires_grad_()
    assert gradients(sample(tensors), tensors)[name].stride() == tensors[name].stride()
    assert_gradients_follow_the_formula(sample, tensors)


def _saving_products():
    def policy(_, op, *args, **kwargs):
        keep = op.namespace == "dgjit"
        return checkpoint.CheckpointPolicy.MUST_SAVE if keep else checkpoint.CheckpointPolicy.PREFER_RECOMPUTE

    return checkpoint.create_selective_checkpoint_contexts(policy)


@each(LEARNING)
@pytest.mark.parametrize(
    "how",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": _saving_products}],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing_gives_the_same_gradients(sample, how):
    tensors = sample.tensors(grad=True)

    def block(*values):
        return sample(dict(zip(tensors, values, strict=True))).sin()

    checkpoint.checkpoint(block, *tensors.values(), **how).sum().backward()
    wanted = gradients(block(*tensors.values()).sum(), tensors, torch.ones(()).to(sample(tensors)))
    assert_same({name: tensors[name].grad for name in wanted}, wanted)


def test_changing_a_saved_operand_is_noticed():
    a, b = randn(M, K).requires_grad_(), weight(N, K).t()
    result = gemm(a, b)
    b.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@each(WRITING)
def test_writing_to_a_saved_tensor_is_noticed(sample):
    tensors = sample.tensors()
    for _ in range(2):  # The second call finds its plan.
        product = torch.ones((), device=DEVICE, requires_grad=True) * tensors["out"].view(torch.uint8)
        versions = {name: x._version for name, x in tensors.items()}
        sample(tensors)
        assert [name for name, x in tensors.items() if x._version != versions[name]] == sample.written
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


@each(WRITING)
def test_out_ops_write_inference_tensors(sample):
    tensors = sample.tensors()
    with torch.inference_mode():
        result = sample(copied(tensors))
    assert_same(result, sample(tensors))


@each(WRITING)
def test_out_ops_refuse_to_record(sample):
    for name in [name for name, x in sample.tensors().items() if x.is_floating_point()]:
        tensors = sample.tensors()
        tensors[name].requires_grad_()
        with pytest.raises(RuntimeError, match=f"^{name} is being differentiated"):
            sample(tensors)
        with torch.no_grad():
            assert_near(sample(tensors), sample.formula(tensors), sample.precision(tensors))


@each(LEARNING)
def test_fp8_data_and_scales_refuse_gradients_and_tangents(sample):
    tensors = sample.tensors()
    for name in [name for name, x in tensors.items() if x.is_floating_point() and name not in sample.learns.split()]:
        with pytest.raises(RuntimeError, match=f"^{name} is being differentiated"):
            sample(tensors | {name: tensors[name].detach().requires_grad_()})
        with pytest.raises(RuntimeError, match=f"^{name} is being differentiated"):
            torch.func.jvp(lambda x, name=name: sample(tensors | {name: x}), (tensors[name],), (tensors[name],))
    assert not sample(tensors).requires_grad


def test_quantized_results_are_constants():
    sample = named("quantize", "rows")
    assert [x.requires_grad for x in sample({"x": randn(M, K).requires_grad_()})] == [False, False]
