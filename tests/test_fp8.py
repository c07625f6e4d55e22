"""`scaled_gemm` and `scaled_gemm_out` against the accuracy rule."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_jit_ops

from .support import checked, strategies
from .support.accuracy import COARSE, GATED, assert_within, dequantized, expected
from .support.backends import needs_gpu
from .support.checked import WHOLE, fp8_operand, fp8_weight
from .support.strategies import E4M3, E5M2, FLOATS, FP8, Epilogue, examples, extents, integers, laid_out, nans, normal

BF16 = torch.bfloat16
SCALE_DTYPES = (*FLOATS, torch.float8_e8m0fnu)
BLOCKS = [*itertools.product((1, 128, WHOLE), (128, WHOLE)), None]  # Over [rows, K]. None is a 0-d scale.
FORMS = {
    "tensor": (None, None),
    "row": ((1, WHOLE), (1, WHOLE)),
    "block": ((1, 128), (128, 128)),
    "1x128-both": ((1, 128), (1, 128)),
    "128x128-by-row": ((128, 128), (1, WHOLE)),
}


def turned(x):
    return x.mT if x.dim() else x


def operands(m, n, k, device, form="block"):
    a, a_scale = fp8_operand((m, k), FORMS[form][0], device)
    weight, scale = fp8_weight(n, k, device, FORMS[form][1])
    return a, weight.t(), a_scale, turned(scale)


@pytest.mark.parametrize("m", [5, 130])
@pytest.mark.parametrize("form", FORMS)
def test_every_scale_form_with_ragged_n_and_k(backend, form, m):
    checked.scaled_gemm(*operands(m, 200, 300, backend.device, form))


@examples(cpu=60, gpu=8)
@given(st.data(), strategies.batches, extents(140), extents(200), extents(400), st.sampled_from(FLOATS))
def test_any_scales_formats_layouts_and_batches(backend, data, batch, m, n, k, out_dtype):
    def draw(rows, size):
        shape = (*data.draw(strategies.broadcasting_to(batch)), rows, k)
        block, dtype, layout = [data.draw(st.sampled_from(x)) for x in (BLOCKS, FP8, strategies.LAYOUTS)]
        values, scale = fp8_operand(shape, block, "cpu", dtype, "contiguous", size)
        scale = scale[:1] if scale.dim() > 2 and data.draw(st.booleans()) else scale
        scale = scale.to(data.draw(st.sampled_from(SCALE_DTYPES))).to(backend.device)
        return laid_out(values.to(backend.device), layout), laid_out(scale, data.draw(strategies.layouts))

    (a, a_scale), (b, b_scale) = draw(m, 1), draw(n, k**-0.5)
    checked.scaled_gemm(a, b.mT, a_scale, turned(b_scale), out_dtype=out_dtype)


@examples(cpu=25, gpu=5)
@given(extents(140), extents(140), st.sampled_from(list(FORMS)), strategies.epilogues(BF16), st.sampled_from(FLOATS))
def test_any_epilogue(backend, m, n, form, epilogue, out_dtype):
    n = 128 if epilogue.activation in GATED and form == "block" else n  # No block may hold both gate and up.
    tensors = operands(m, epilogue.widened(n), 272, backend.device, form)
    checked.scaled_gemm(*tensors, **epilogue.terms((m, n), backend.device), out_dtype=out_dtype)


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "padded", "padded_offset", "stepped"])
def test_square_scale_matrices_are_read_by_their_strides(backend, layout):
    a, b, a_scale, b_scale = operands(3, 384, 384, backend.device)
    checked.scaled_gemm(a, b, laid_out(a_scale, layout), laid_out(b_scale, layout))


@pytest.mark.parametrize("dtype", SCALE_DTYPES[:2] + SCALE_DTYPES[3:], ids=str)
def test_narrow_scales_are_widened(backend, dtype):
    a, b, *scales = operands(5, 200, 300, backend.device)
    checked.scaled_gemm(a, b, *[scale.cpu().to(dtype).to(backend.device) for scale in scales])


@pytest.mark.parametrize("layouts", list(itertools.product(strategies.ALIGNED_LAYOUTS, repeat=2)), ids="-".join)
def test_all_four_operand_layouts(backend, layouts):
    m = 300 if backend.device == "cuda" else 70
    a, b, *scales = operands(m, 200, 300, backend.device)
    checked.scaled_gemm(laid_out(a, layouts[0]), laid_out(b, layouts[1]), *scales)


@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)], ids=str)
def test_small_integers_multiply_exactly(backend, dtypes):
    a, b = integers((70, 400), dtypes[0], backend.device), integers((136, 400), dtypes[1], backend.device).t()
    a_scale, b_scale = [(2.0 ** torch.randint(-2, 3, shape)).to(backend.device) for shape in ((70, 4), (4, 2))]
    result = torch_jit_ops.scaled_gemm(a, b, a_scale, b_scale, out_dtype=torch.float32)
    assert torch.equal(result.double(), dequantized(a, a_scale) @ dequantized(b, b_scale))


def test_long_sums_move_to_fp32(backend):
    """Beside the first product, tensor cores that kept the sum would drop each later one."""
    a = torch.ones(8, 8192)
    a[:, :128], a[:, 0] = 0, 448
    a, one = a.to(E4M3).to(backend.device), torch.ones((), device=backend.device)
    with torch_jit_ops.options(batch_invariant=True):
        result = torch_jit_ops.scaled_gemm(a, a.t(), one, one, out_dtype=torch.float32)
    assert (result == 448**2 + 8192 - 128).all()


@pytest.mark.parametrize("form", ["row", "block"])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 24, 128), (5, 0, 128), (5, 24, 0)])
def test_empty_dimension_leaves_the_epilogue(backend, m, n, k, form):
    checked.scaled_gemm(*operands(m, n, k, backend.device, form), **Epilogue(BF16).terms((m, n), backend.device))


def test_vector_operands(backend):
    a, b, a_scale, b_scale = operands(5, 200, 300, backend.device)
    real_a, real_b = dequantized(a, a_scale), dequantized(b, b_scale)
    assert_within(torch_jit_ops.scaled_gemm(a[0], b, a_scale[0], b_scale), expected(real_a[0], real_b, c=COARSE))
    result = torch_jit_ops.scaled_gemm(a, b[:, 0], a_scale, b_scale[:, 0])
    assert_within(result, expected(real_a, real_b[:, 0], c=COARSE))


def test_nan_in_data_or_scale_reaches_its_own_row_only(backend):
    a, b, a_scale, b_scale = operands(130, 200, 300, backend.device)
    clean = checked.scaled_gemm(a, b, a_scale, b_scale)
    strategies.bits(a)[3, 299] = -1
    a_scale[129, 1] = clean[3] = clean[129] = math.nan
    result = torch_jit_ops.scaled_gemm(a, b, a_scale, b_scale)
    torch.testing.assert_close(result, clean, rtol=0, atol=0, equal_nan=True)


def test_results_of_quantize_go_straight_in(backend):
    a, a_scale = torch_jit_ops.quantize(normal((2, 65, 272), BF16, backend.device), (1, 128))
    weight, scale = torch_jit_ops.quantize(normal((200, 272), BF16, backend.device), (128, 128))
    checked.scaled_gemm(a, weight.t(), a_scale, scale.t())


@needs_gpu
@pytest.mark.parametrize(("m", "n", "k"), [(1, 4544, 7168), (48, 576, 7168), (2100, 4544, 576)])
def test_layers_that_fill_the_gpu(backend, m, n, k):
    checked.scaled_gemm(*operands(m, n, k, backend.device))


@pytest.mark.parametrize(("n", "layout"), [(200, "padded"), (201, "padded"), (200, "padded_transposed")])
def test_scaled_gemm_out_writes_only_out(backend, n, layout):
    a, b, a_scale, b_scale = operands(130, n, 300, backend.device)
    out = laid_out(nans((130, n), BF16, backend.device), layout)
    torch_jit_ops.scaled_gemm_out(out, a, b, a_scale, b_scale)
    assert_within(out, expected(dequantized(a, a_scale), dequantized(b, b_scale), c=COARSE))
    assert strategies.padding_is_intact(out)


def test_scaled_gemm_out_accumulates(backend):
    a, b, a_scale, b_scale = operands(130, 200, 300, backend.device, "1x128-both")
    out = normal((130, 200), torch.float32, backend.device)
    reference = expected(dequantized(a, a_scale), dequantized(b, b_scale), residual=out, c=COARSE)
    torch_jit_ops.scaled_gemm_out(out, a, b, a_scale, b_scale, residual=out)
    assert_within(out, reference)
