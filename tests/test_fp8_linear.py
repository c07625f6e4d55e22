"""`fp8_linear` and FP8 `gated_linear` against products of operands that the tests quantise themselves."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_jit_ops

from .support import checked, plans, strategies
from .support.accuracy import COARSE, GATED, assert_within, dequantized, expected
from .support.backends import needs_gpu
from .support.checked import WHOLE, fp8_weight, rounded
from .support.strategies import E4M3, HALF, examples, extents, laid_out, normal, poison_free_memory, same_bits

BF16 = torch.bfloat16
WEIGHT_BLOCKS = st.sampled_from([(128, 128), (1, 128), (1, WHOLE), None])


@pytest.mark.parametrize("rows", [(), (1,), (2, 4), (16,), (17,), (2, 65)], ids=str)
def test_fp8_weight_with_few_and_many_rows(backend, rows):
    checked.fp8_linear(normal((*rows, 400), BF16, backend.device), *fp8_weight(200, 400, backend.device))


@pytest.mark.parametrize(("rows", "count"), [(1, 1), (16, 1), (17, 2)])
def test_few_rows_are_quantised_in_the_products_own_launch(rows, count):
    weight, scale = plans.meta(4096, 7168, dtype=E4M3), plans.meta(32, 56, dtype=torch.float32)
    assert len(plans.launches("fp8_linear", plans.meta(rows, 7168), weight, scale)) == count


@examples(cpu=40, gpu=6)
@given(st.data(), strategies.batches, extents(33), extents(140), extents(400), st.sampled_from(HALF), WEIGHT_BLOCKS)
def test_any_layout_scale_form_and_epilogue(backend, data, batch, m, n, k, dtype, block):
    epilogue, device = data.draw(strategies.epilogues(dtype)), backend.device
    n = 128 if epilogue.activation in GATED and block == (128, 128) else n  # No block may hold both gate and up.
    x = laid_out(normal((*batch, m, k), dtype, device), data.draw(strategies.layouts))
    weight = fp8_weight(epilogue.widened(n), k, device, block, layout=data.draw(strategies.layouts))
    checked.fp8_linear(x, *weight, **epilogue.terms((*batch, m, n), device))


@pytest.mark.parametrize(
    ("m", "dtype", "activation"), [(5, BF16, None), (130, torch.float32, None), (5, BF16, "geglu")]
)
def test_high_precision_weight_is_quantised_in_blocks(backend, m, dtype, activation):
    weight = normal((400, 400), dtype, backend.device, 0.05)
    checked.fp8_linear(normal((m, 400), BF16, backend.device), weight, activation=activation)


@pytest.mark.parametrize("m", [7, 130])
def test_rows_of_extreme_sizes_do_not_disturb_each_other(backend, m):
    x, weight = normal((m, 400), BF16, backend.device), fp8_weight(200, 400, backend.device)
    x[0], x[1], x[2], x[3, :128] = 0, x[1] * 1e-30, x[2] * 1e30, 0
    clean = checked.fp8_linear(x, *weight)
    x[4, 399], x[5, 0], clean[4:6] = math.nan, math.inf, math.nan
    torch.testing.assert_close(torch_jit_ops.fp8_linear(x, *weight), clean, rtol=0, atol=0, equal_nan=True)


@needs_gpu
def test_batch_invariant_rows_keep_their_bits_wherever_they_are_quantised(backend):
    x, weight = normal((1500, 2048), BF16, backend.device), fp8_weight(1024, 2048, backend.device)
    with torch_jit_ops.options(batch_invariant=True):
        whole = checked.fp8_linear(x, *weight)
        for rows in (slice(0, 1), slice(3, 19), slice(5, 22), slice(1400, 1500)):
            assert same_bits(torch_jit_ops.fp8_linear(x[rows], *weight), whole[rows]), rows


@pytest.mark.parametrize(
    ("m", "up_block", "activation"), [(5, (128, 128), "swiglu"), (130, (128, 128), "geglu"), (20, None, "geglu_tanh")]
)
def test_gated_linear_scales_gate_and_up_apart(backend, m, up_block, activation):
    gate, gate_scale = fp8_weight(200, 400, backend.device)
    up, up_scale = fp8_weight(200, 400, backend.device, up_block)
    checked.gated_linear(normal((m, 400), BF16, backend.device), gate, up, gate_scale, up_scale, activation)


@pytest.mark.parametrize(("m", "n", "k", "dtype"), [(300, 144, 272, BF16), (5, 130, 70, torch.float32)], ids=str)
def test_training_runs_all_three_products_in_fp8(backend, m, n, k, dtype):
    x, grad = normal((m, k), BF16, backend.device).requires_grad_(), normal((m, n), BF16, backend.device)
    weight = normal((n, k), dtype, backend.device).requires_grad_()
    result = checked.fp8_linear(x, weight)
    poison_free_memory(x.device)
    result.backward(grad)
    assert_within(x.grad, expected(rounded(grad, (1, 128)), rounded(weight, (128, 128)), c=COARSE))
    assert_within(weight.grad, expected(rounded(grad, (128, 1)).t(), rounded(x, (128, 128)), c=COARSE))


def test_weight_gradient_alone_from_a_gradient_without_strides(backend):
    x, weight = normal((300, 272), BF16, backend.device), normal((144, 272), BF16, backend.device).requires_grad_()
    checked.fp8_linear(x, weight).sum().backward()
    assert_within(weight.grad, expected(x.new_ones(144, 300), rounded(x, (128, 128)), c=COARSE))


def test_input_gradient_through_a_frozen_fp8_weight(backend):
    x, grad = normal((130, 400), BF16, backend.device).requires_grad_(), normal((130, 208), BF16, backend.device)
    weight = fp8_weight(208, 400, backend.device)
    checked.fp8_linear(x, *weight).backward(grad)
    assert_within(x.grad, expected(rounded(grad, (1, 128)), dequantized(*weight), c=COARSE))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 144, 272), (5, 0, 272), (5, 144, 0)])
def test_training_with_an_empty_dimension_gives_zeros(backend, m, n, k):
    x, weight = [normal((rows, k), BF16, backend.device).requires_grad_() for rows in (m, n)]
    poison_free_memory(x.device)
    result = torch_jit_ops.fp8_linear(x, weight)
    result.backward(torch.ones_like(result))
    for tensor, shape in ((result, (m, n)), (x.grad, (m, k)), (weight.grad, (n, k))):
        assert torch.equal(tensor, x.new_zeros(shape))
