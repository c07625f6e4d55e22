"""`gemm` and 16-bit `gated_linear` against the accuracy rule."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_jit_ops

from .support import checked, plans, strategies
from .support.accuracy import ACTIVATIONS, COARSE, GATED, assert_within, expected
from .support.backends import needs_gpu, tf32
from .support.checked import operands
from .support.strategies import FLOATS, HALF, Epilogue, examples, extents, integers, laid_out, normal, same_bits

BF16 = torch.bfloat16
DTYPES = (*FLOATS, torch.float64)


@examples(cpu=80, gpu=14)
@given(strategies.matmul_shapes(), strategies.layouts, strategies.layouts, st.sampled_from((*HALF, *DTYPES)))
def test_product_follows_matmul_in_any_shape_and_layout(backend, shapes, a_layout, b_layout, dtype):
    a, b = [normal(shape, dtype, backend.device) for shape in shapes]
    checked.gemm(laid_out(a, a_layout), laid_out(b, b_layout))


@examples(cpu=10, gpu=60)
@given(extents(300), extents(300), extents(1200))
def test_linear_layer_of_any_extents(backend, m, n, k):
    checked.gemm(*operands(m, n, k, BF16, backend.device))


@examples(cpu=60, gpu=10)
@given(st.data(), strategies.matmul_shapes(70), st.sampled_from((*HALF, *DTYPES)), st.sampled_from(FLOATS))
def test_epilogue_terms_broadcast_in_any_layout(backend, data, shapes, dtype, out_dtype):
    (a_shape, b_shape), device = shapes, backend.device
    shape = (plans.meta(*a_shape) @ plans.meta(*b_shape)).shape
    matrix = len(b_shape) > 1
    activations = [name for name in ACTIVATIONS if matrix or name not in GATED]
    epilogue = data.draw(strategies.epilogues(dtype, activations))
    cols = epilogue.widened(b_shape[-1]) if matrix else 1
    a = normal(a_shape, dtype, device)
    b = normal((*b_shape[:-1], cols) if matrix else b_shape, dtype, device, a_shape[-1] ** -0.5)
    terms = [(epilogue.bias, (cols,)), (epilogue.residual, data.draw(strategies.broadcasting_to(shape)))]
    terms = [kind and laid_out(normal(size, kind, device), data.draw(strategies.layouts)) for kind, size in terms]
    checked.gemm(laid_out(a, "padded"), laid_out(b, "padded"), *terms, epilogue.activation, out_dtype)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "layout"),
    [
        ((2, 3, 20, 72), (72, 40), "padded"),
        ((2, 3, 20, 72), (72, 40), "padded_permuted"),
        ((2, 3, 20, 72), (2, 3, 72, 40), "padded_permuted"),
        ((2, 1, 70, 72), (3, 72, 40), "padded_transposed"),
        ((3, 1, 72), (3, 72, 1), "padded"),
        ((72,), (3, 72, 40), "padded"),
    ],
    ids=["folded", "unfoldable", "permuted", "broadcast", "dot-products", "vector"],
)
def test_batches(backend, a_shape, b_shape, layout):
    checked.gemm(*[laid_out(normal(shape, BF16, backend.device), layout) for shape in (a_shape, b_shape)])


@pytest.mark.parametrize(("m", "n", "k"), [(0, 24, 16), (5, 0, 16), (5, 24, 0), (0, 0, 0)])
def test_empty_dimension_leaves_the_epilogue(backend, m, n, k):
    terms = Epilogue(BF16, BF16, "relu").terms((m, n), backend.device)
    checked.gemm(*operands(m, n, k, BF16, backend.device), **terms)


def test_fp32_residual_promotes_the_result(backend):
    terms = Epilogue(None, torch.float32).terms((70, 72), backend.device)
    assert checked.gemm(*operands(70, 72, 64, BF16, backend.device), **terms).dtype == torch.float32


def test_empty_batch(backend):
    checked.gemm(normal((0, 5, 16), BF16, backend.device), normal((1, 16, 8), BF16, backend.device))


@pytest.mark.parametrize("layouts", list(itertools.product(strategies.ALIGNED_LAYOUTS, repeat=2)), ids="-".join)
def test_small_integers_multiply_exactly(backend, layouts):
    a, b = integers((130, 328), torch.float16, backend.device), integers((328, 136), torch.float16, backend.device)
    result = torch_jit_ops.gemm(laid_out(a, layouts[0]), laid_out(b, layouts[1]))
    assert torch.equal(result.double(), a.double() @ b.double())


def test_result_is_rounded_once(backend):
    """The product 257 and its sum with the bias both lie between two bf16 numbers."""
    a, b = torch.ones(8, 257, dtype=BF16, device=backend.device), torch.ones(257, 8, dtype=BF16, device=backend.device)
    result = torch_jit_ops.gemm(laid_out(a, "padded"), b, b[0] * 2, b[:8] * -256)
    assert (result == 3).all()


@pytest.mark.parametrize(("m", "n", "k"), [(3, 4544, 64), (70, 192, 576), (70, 576, 192)])
def test_real_widths(backend, m, n, k):
    checked.gemm(*operands(m, n, k, BF16, backend.device, ("contiguous", "transposed")))


@needs_gpu
@pytest.mark.parametrize(("m", "n", "k"), [(1, 4544, 4544), (48, 576, 7168), (2100, 4544, 576), (1031, 1001, 1003)])
def test_layers_that_fill_the_gpu(backend, m, n, k):
    checked.gemm(*operands(m, n, k, BF16, backend.device, ("contiguous", "transposed")))


@pytest.mark.parametrize("shifted", ["a", "b", "bias", "residual"])
def test_misaligned_view_after_an_aligned_call_of_the_same_strides(backend, shifted):
    size = 264 if backend.device == "cuda" else 40  # On a GPU, large enough that an operand is copied for TMA.
    wide = {name: normal((size, size + 8), BF16, backend.device) for name in ("a", "b", "residual")}
    wide["bias"] = normal((size + 8,), BF16, backend.device)
    aligned = {name: x[..., :size] for name, x in wide.items()}
    checked.gemm(**aligned)
    checked.gemm(**aligned | {shifted: wide[shifted][..., 1 : size + 1]})


@examples(cpu=20, gpu=4)
@given(st.data(), strategies.batches, extents(70), extents(140), extents(200), st.sampled_from((*HALF, *DTYPES)))
def test_gated_linear_takes_two_weights_in_any_layouts(backend, data, batch, m, n, k, dtype):
    tensors = [normal(shape, dtype, backend.device, k**-0.25) for shape in ((*batch, m, k), (n, k), (n, k))]
    tensors = [laid_out(x, data.draw(strategies.layouts)) for x in tensors]
    checked.gated_linear(*tensors, activation=data.draw(st.sampled_from(list(GATED))))


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "swiglu"])
def test_nan_reaches_its_own_row_and_column_only(backend, activation):
    a, b = operands(70, 80, 72, BF16, backend.device)
    clean = checked.gemm(a, b, activation=activation)
    a[3, 71] = b[0, 5] = math.nan
    clean[3] = clean[:, 5] = math.nan
    result = torch_jit_ops.gemm(a, b, activation=activation)
    torch.testing.assert_close(result, clean, rtol=0, atol=0, equal_nan=True)


def test_infinities_follow_ieee(backend):
    a, b = integers((70, 72), BF16, backend.device), integers((72, 80), BF16, backend.device)
    a[3, 71], a[69, 0] = math.inf, -math.inf
    reference = (a.double()[:, :, None] * b.double()).sum(1).to(BF16)
    result = torch_jit_ops.gemm(a, laid_out(b, "transposed"))
    torch.testing.assert_close(result, reference, rtol=0, atol=0, equal_nan=True)


def test_fp16_result_overflows_to_infinity(backend):
    a = torch.full((8, 8), 200.0, dtype=torch.float16, device=backend.device)
    assert torch_jit_ops.gemm(a, -a).isneginf().all()


def test_fp32_is_tf32_only_while_the_setting_says_so(backend):
    a, b = operands(70, 72, 96, torch.float32, backend.device)
    exact = checked.gemm(a, b)
    with tf32():
        coarse = torch_jit_ops.gemm(a, b)
    assert_within(coarse, expected(a, b, c=COARSE))
    assert backend.device == "cpu" or not torch.equal(coarse, exact)
    assert same_bits(torch_jit_ops.gemm(a, b), exact)


@needs_gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_batch_invariant_rows_keep_their_bits(backend, dtype):
    a, b = operands(1500, 1024, 2048, dtype, backend.device)
    with torch_jit_ops.options(batch_invariant=True):
        whole = checked.gemm(a, b, out_dtype=torch.float32)
        for rows in (slice(0, 1), slice(5, 22), slice(1400, 1500)):
            assert same_bits(torch_jit_ops.gemm(a[rows], b, out_dtype=torch.float32), whole[rows]), rows


def test_batch_invariant_never_splits_k():
    a, b = plans.meta(4, 16384), plans.meta(16384, 128)
    assert plans.splits(plans.launches("gemm", a, b))
    with torch_jit_ops.options(batch_invariant=True):
        assert not plans.splits(plans.launches("gemm", a, b))


@pytest.mark.parametrize("sms", [1, 5])
def test_max_sms_bounds_the_persistent_grid_and_keeps_the_result_right(backend, sms):
    with torch_jit_ops.options(max_sms=sms):
        checked.gemm(*operands(260, 264, 136, BF16, backend.device))
    with torch_jit_ops.options(max_sms=sms, portable=False):
        (launch,) = plans.launches("gemm", plans.meta(4096, 512), plans.meta(512, 4096))
    assert math.prod(launch.grid) == sms


def test_every_call_gives_the_same_bits(backend):
    """K is split here, so blocks finish in any order."""
    a, b = operands(9, 128, 8192, BF16, backend.device)
    first = checked.gemm(a, b, out_dtype=torch.float32)
    repeats = [torch_jit_ops.gemm(a, b, out_dtype=torch.float32) for _ in range(200 if a.is_cuda else 1)]
    assert all(same_bits(result, first) for result in repeats)
