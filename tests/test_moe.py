"""`moe` against a token-by-token layer in float64, and the gradients of the grouped ops."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_jit_ops as ops
from torch_jit_ops.registrations.routing import sort_pairs

from .support.accuracy import GATED, Bounded, activated, assert_within, expected, unit
from .support.backends import DEVICE, needs_gpu
from .support.groups import GPT_OSS, ends_of, gate_of, in_fp8, plain_grouped, plain_moe, randn
from .support.plans import launches, scratch_bytes
from .support.strategies import poison_free_memory

GATES = [GPT_OSS, {"limit": 0.5}, {"limit": 0.5, "limit_after": True}, {"interleaved": True, "activation": "geglu"}]


def layer(device, tokens=9, experts=4, top_k=2, hidden=40, inner=24, gated=True, dtype=torch.bfloat16):
    like = {"device": device, "dtype": dtype}
    ids = torch.randint(-1, experts + 1, (tokens, top_k), device=device)  # Both ends are invalid.
    w_up = randn(experts, inner * (1 + gated), hidden, **like) / max(hidden, 1) ** 0.5
    w_down = randn(experts, hidden, inner, **like) / max(inner, 1) ** 0.5
    return (
        randn(tokens, hidden, **like),
        ids,
        torch.rand(ids.shape, device=device).to(torch.promote_types(dtype, torch.float32)),
        w_up,
        w_down,
    )


def bounded_moe(x, ids, weights, w_up, w_down, up_bias, down_bias, activation):
    """The accuracy rule through both products. The values between them are rounded to x's dtype."""
    valid, eps = (ids >= 0) & (ids < len(w_up)), torch.finfo(x.dtype).eps / 2
    ids, weights = ids.where(valid, 0), weights.double().where(valid, 0)[..., None]

    def product(rows, w, bias):
        with_ones = torch.cat([rows.double(), rows.new_ones(*rows.shape[:-1], 1)], -1)[..., None, :]
        both = expected(with_ones, torch.cat([w, bias[..., None]], -1)[ids].mT, c=unit(w.shape[-1], x.dtype))
        return Bounded(both.value.squeeze(-2), both.slack.squeeze(-2))

    middle = activated(product(x[:, None], w_up, up_bias), activation)
    y, slack = product(middle.value, w_down, down_bias)
    slack = slack + torch.einsum("tji,tjhi->tjh", middle.slack + eps * middle.value.abs(), w_down.double().abs()[ids])
    slack = slack + (eps + unit(ids.shape[1], x.dtype)) * (y.abs() + slack)
    return Bounded((y * weights).sum(1), (slack * weights).sum(1))


def assert_rows_close(result, wanted, tolerance):
    """Row by row, so that no wrong token hides among the others."""
    error, size = [x.flatten(1).norm(dim=1) for x in (result.double() - wanted, wanted.double())]
    assert (error <= tolerance * size).all(), (error / size).nan_to_num(0).max()


@settings(max_examples=12)
@given(
    tokens=st.sampled_from([1, 3, 17, 150]),
    experts=st.sampled_from([1, 3, 6]),
    top_k=st.sampled_from([1, 2, 9]),
    widths=st.sampled_from([(64, 32), (136, 72), (50, 27)]),
    activation=st.sampled_from(["swiglu", "swiglu", "relu2", "geglu_tanh"]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_any_routing_matches_the_rule(backend, tokens, experts, top_k, widths, activation, dtype):
    args = layer(backend.device, tokens, experts, top_k, *widths, activation in GATED, dtype)
    biases = [randn(*w.shape[:2], device=backend.device, dtype=dtype) for w in args[3:]]
    args[2][(args[1] < 0) | (args[1] >= experts)] = float("nan")
    result = ops.moe(*args, None, None, *biases, activation=activation)
    assert_within(result, bounded_moe(*args, *biases, activation))


@pytest.mark.parametrize("pairs", [(5, 3), (3000, 3)])
def test_the_sort_gives_each_pair_a_row_among_its_expert_s(backend, pairs):
    ids = torch.randint(-1, 4, pairs[::-1], device=backend.device, dtype=torch.int32).t()
    positions, ends = sort_pairs(ids, 3)
    valid = ((ids >= 0) & (ids < 3)).flatten()
    rows, chosen = positions.flatten().where(valid, ~positions.flatten()), ids.flatten().where(valid, 3)
    assert torch.equal(positions.flatten() >= 0, valid)
    assert rows.sort().values.tolist() == list(range(ids.numel()))
    assert torch.equal(chosen[rows.argsort()], chosen.sort().values)
    assert ends.tolist() == [int(((ids >= 0) & (ids <= expert)).sum()) for expert in range(3)]


@pytest.mark.parametrize(("tokens", "experts"), [(85, 3), (86, 3), (1500, 3), (5, 128), (5, 256), (5, 257)])
def test_many_pairs_or_many_experts(backend, tokens, experts):
    args = layer(backend.device, tokens, experts, 3, 16, 8, dtype=torch.float16)
    args[1][0] = torch.tensor([0, experts - 1, experts])
    biases = [randn(*w.shape[:2], device=backend.device, dtype=torch.float16) for w in args[3:]]
    assert_within(ops.moe(*args, None, None, *biases), bounded_moe(*args, *biases, "swiglu"))


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("recorded", [False, True])
def test_clamped_and_interleaved_gates(backend, gate, recorded):
    args = layer(backend.device, 20, hidden=128, inner=64, dtype=torch.float16)
    biases = [randn(*w.shape[:2], device=backend.device, dtype=torch.float16) / 4 for w in args[3:]]
    args[0].requires_grad_(recorded)
    assert_rows_close(ops.moe(*args, None, None, *biases, **gate), plain_moe(*args, *biases, **gate), 2e-3)


def test_a_gate_s_constants_keep_their_precision_in_fp64(backend):
    args = layer(backend.device, dtype=torch.float64)
    assert_rows_close(ops.moe(*args, **GPT_OSS), plain_moe(*args, **GPT_OSS), 1e-14)


@pytest.mark.parametrize("tokens", [1, 12, 140])
@pytest.mark.parametrize(("inner", "form"), [(128, "stacked"), (192, "apart"), (256, "apart"), (192, "interleaved")])
def test_fp8_experts_equal_their_steps(backend, tokens, inner, form):
    x, ids, weights, w_up, w_down = layer(backend.device, tokens, 3, 2, 320, inner)
    w_up, up_scale, real_up = in_fp8(w_up.unflatten(1, (2, inner)) if form == "apart" else w_up, (128, 128))
    w_down, down_scale, real_down = in_fp8(w_down, (128, 128))
    gate, real_up = GPT_OSS if form == "interleaved" else {}, real_up.flatten(1, -2)
    result = ops.moe(x, ids, weights, w_up, w_down, up_scale, down_scale, **gate)

    valid = (ids >= 0) & (ids < 3)
    pre = torch.einsum("th,tjih->tji", in_fp8(x, (1, 128))[2], real_up[ids.where(valid, 0)])
    middle = in_fp8(gate_of(pre, **gate).to(x.dtype), (1, 128))[2]
    y = torch.einsum("tji,tjhi->tjh", middle, real_down[ids.where(valid, 0)])
    wanted = (y * weights.where(valid, 0)[..., None]).sum(1)
    # A value near a tie may round to the neighbouring e4m3, up to an eighth away, and one value may carry a row.
    # Few are near a tie: a wrong quantisation would put the typical row 0.04 away.
    assert_rows_close(result, wanted, 2**-3)
    assert tokens == 1 or ((result - wanted).norm(dim=1) / wanted.norm(dim=1)).nanmedian() < 2**-6


@pytest.mark.sanitize
@pytest.mark.parametrize("fp8", [False, True])
def test_a_small_layer_is_finite_whatever_memory_held(backend, fp8):
    x, ids, weights, *experts = layer(backend.device, 70, 3, 2, 136, 128)
    parts = [part for both in zip(*[in_fp8(w, (128, 128))[:2] for w in experts], strict=True) for part in both]
    poison_free_memory(backend.device)
    assert_rows_close(
        ops.moe(x, ids, weights, *(parts if fp8 else experts)),
        plain_moe(x, ids, weights, *experts),
        0.2 if fp8 else 0.02,
    )


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"top_k": 0}, {"inner": 0}, {"experts": 0}])
@pytest.mark.parametrize("recorded", [False, True])
def test_an_empty_layer_gives_zeros(backend, sizes, recorded):
    args = layer(backend.device, **sizes)
    leaves = [x.requires_grad_(recorded) for x in args if x.is_floating_point()]
    result = ops.moe(*args)
    assert result.shape == args[0].shape
    for x in (result, *(torch.autograd.grad(result.sum(), leaves) if recorded else ())):
        assert not x.any()


def gradients(function, leaves, seed):
    leaves = [x.detach().requires_grad_() for x in leaves]
    result = function(*leaves)
    return result, *torch.autograd.grad(result, leaves, seed.to(result.dtype))


@pytest.mark.parametrize("gate", [{}, {"activation": "gelu"}])
def test_moe_gradients_in_16_bits(backend, gate):
    x, ids, weights, w_up, w_down = layer(backend.device, 70, 5, 2, 136, 72, not gate, torch.float16)
    ids[ids == 2] = 3  # An expert without tokens.
    leaves = x, weights, w_up, w_down, *[randn(*w.shape[:2], device=x.device, dtype=x.dtype) for w in (w_up, w_down)]
    seed = torch.randn_like(x)
    ours = gradients(lambda x, w, *rest: ops.moe(x, ids, w, *rest[:2], None, None, *rest[2:], **gate), leaves, seed)
    plain = gradients(lambda x, *rest: plain_moe(x, ids, *rest, **gate), [leaf.double() for leaf in leaves], seed)
    for i, (got, wanted) in enumerate(zip(ours, plain, strict=True)):
        assert_rows_close(*[x.t() if i == 2 else x for x in (got, wanted)], 4e-3)  # A weight's gradient is one dot.


@pytest.mark.parametrize(
    ("inner", "apart", "block"), [(128, False, (128, 128)), (192, True, (128, 128)), (64, False, (1, -1))]
)
def test_frozen_fp8_experts_give_the_input_its_gradient(backend, inner, apart, block):
    x, ids, weights, w_up, w_down = layer(backend.device, 30, 3, 2, 256, inner)
    w_up, up_scale, real_up = in_fp8(w_up.unflatten(1, (2, inner)) if apart else w_up, block)
    (w_down, down_scale, real_down), seed = in_fp8(w_down, block), torch.randn_like(x)
    ours = gradients(lambda x: ops.moe(x, ids, weights, w_up, w_down, up_scale, down_scale), [x], seed)
    plain = gradients(lambda x: plain_moe(x, ids, weights, real_up.flatten(1, -2), real_down), [x.double()], seed)
    assert_rows_close(ours[1], plain[1], 2**-3)  # Three products' inputs are in e4m3.
    with pytest.raises(RuntimeError, match="w_down is being differentiated"):
        ops.moe(x, ids, weights, w_up, w_down.requires_grad_(), up_scale, down_scale)


def test_recording_leaves_the_bits_alone(backend):
    args = layer(backend.device, 40, 4, 2, 128, 64)
    result = ops.moe(*args)
    args[0].requires_grad_()
    assert torch.equal(ops.moe(*args), result)


@pytest.mark.parametrize("along_k", [False, True])
@pytest.mark.parametrize("turned", [False, True])
def test_grouped_gradients_in_16_bits(backend, along_k, turned):
    like, offsets = {"device": backend.device}, ends_of([5, 0, 70, 9], backend.device)
    a, b = randn(96, 96, **like), randn(*offsets.shape[along_k:], 96, 72, **like)
    leaves = a, b.mT.contiguous().mT if turned else b, randn(4, 72, **like, dtype=torch.float32)
    seed = randn(*offsets.shape[not along_k :], 96, 72, **like)
    ours = gradients(lambda a, b, bias: ops.grouped_gemm(a, b, offsets, bias=bias), leaves, seed)
    plain = gradients(lambda a, b, bias: plain_grouped(a, b, offsets, bias), [x.double() for x in leaves], seed)
    sizes = gradients(
        lambda a, b, bias: plain_grouped(a, b, offsets, bias), [x.double().abs() for x in leaves], seed.abs()
    )
    for got, wanted, size in zip(ours, plain, sizes, strict=True):
        assert_within(got, Bounded(wanted, unit(96, a.dtype) * size))
    assert along_k or ours[2].stride() == leaves[1].stride()


@pytest.mark.parametrize("along_k", [False, True])
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_grouped_derivatives_of_every_order(along_k, activation):
    like, offsets = {"device": DEVICE, "dtype": torch.float64}, ends_of([2, 0, 3], DEVICE)
    shapes = (6, 6), (*offsets.shape[along_k:], 6, 4), (3, 4), (6, 1)
    leaves = [randn(*shape, **like).requires_grad_() for shape in shapes]

    def function(a, b, bias, residual):
        return ops.grouped_gemm(a, b, offsets, None, None, bias, residual, activation=activation)

    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("gate", [{}, GPT_OSS])
def test_moe_derivatives_of_every_order(gate):
    x, ids, *rest = layer(DEVICE, 4, 3, 2, 6, 4, dtype=torch.float64)
    leaves = [leaf.requires_grad_() for leaf in (x, *rest)]

    def function(x, *rest):
        return ops.moe(x, ids, *rest, **gate)

    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)
    wanted = torch.func.jacrev(lambda x: plain_moe(x, ids, *rest, **gate))(x)
    torch.testing.assert_close(torch.func.jacrev(function)(x, *rest), wanted)


def test_memory_grows_with_the_pairs_and_not_with_the_experts():
    def scratch(tokens, experts):
        planned = launches("moe", *layer("meta", tokens, experts, 2, 256, 128))
        assert len(planned) == 5
        return scratch_bytes(planned)

    rows = 2 * 65536 * (128 + 256) * 2
    assert rows < scratch(65536, 8) < scratch(65536, 4096) < 1.02 * rows


@needs_gpu
def test_routing_may_change_between_graph_replays(backend):
    args, graph = layer(DEVICE, 300, 8, 2, 136, 72), torch.cuda.CUDAGraph()
    zeros = [w.new_zeros(w.shape[:2]) for w in args[3:]]
    with torch.cuda.graph(graph):
        result = ops.moe(*args)
    for high in (8, 1, 3):
        args[1].random_(-1, high)
        graph.replay()
        assert_within(result, bounded_moe(*args, *zeros, "swiglu"))
