"""`gemm_out` writes `out` and nothing else, and reads its inputs as they were before the call."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_jit_ops import gemm_out

from .support import strategies
from .support.accuracy import ACTIVATIONS, assert_within, expected
from .support.checked import operands
from .support.strategies import FLOATS, HALF, examples, extents, integers, laid_out, nans, normal, padding_is_intact

BF16 = torch.bfloat16


@examples(cpu=40, gpu=7)
@given(st.data(), strategies.batches, extents(70), extents(140), st.sampled_from(HALF), st.sampled_from(FLOATS))
def test_only_out_is_written_in_any_layout(backend, data, batch, m, n, dtype, out_dtype):
    shape, epilogue = (*batch, m, n), data.draw(strategies.epilogues(dtype, ACTIVATIONS))
    a, b = normal((*batch, m, 72), dtype, backend.device), normal((epilogue.widened(n), 72), dtype, backend.device, 0.1)
    out = laid_out(nans(shape, out_dtype, backend.device), data.draw(st.sampled_from(strategies.WRITABLE_LAYOUTS)))
    terms = epilogue.terms(shape, backend.device)
    gemm_out(out, a, b.t(), **terms)
    assert_within(out, expected(a, b.t(), **terms))
    assert padding_is_intact(out)


@pytest.mark.parametrize("cols", [1000, 1001])
@pytest.mark.parametrize("rows", [5, 70])
def test_neighbours_in_a_wider_buffer_are_kept(backend, rows, cols):
    a, b = operands(rows, cols, 64, BF16, backend.device)
    out = nans((rows + 130, 1024), BF16, backend.device)[:rows, :cols]
    gemm_out(out, a, b)
    assert_within(out, expected(a, b))
    assert padding_is_intact(out)


@pytest.mark.parametrize(("m", "k", "layout"), [(70, 72, "padded"), (70, 72, "transposed"), (5, 4096, "padded")])
def test_out_as_residual_accumulates(backend, m, k, layout):
    a, b = integers((m, k), BF16, backend.device), integers((k, 72), BF16, backend.device)
    out = laid_out(integers((m, 72), torch.float32, backend.device), layout)
    reference = out.double() + 2 * (a.double() @ b.double())
    for _ in range(2):
        gemm_out(out, a, b, residual=out)
    assert torch.equal(out.double(), reference)
    assert padding_is_intact(out)


@pytest.mark.parametrize("shift", [0, 8, -8], ids=["same-start", "later", "earlier"])
@pytest.mark.parametrize("name", ["a", "b", "bias", "residual"])
def test_input_that_overlaps_out_is_read_first_even_on_a_plan_hit(backend, name, shift):
    if backend.name == "interpreter":
        pytest.skip("the interpreter runs plans without the overlap guard")
    size = 2048 if backend.device == "cuda" else 32  # Enough tiles that some are written before others are read.
    memory = normal((size + 16, size), BF16, backend.device)
    out, overlapping = memory[8 : 8 + size], memory[8 + shift : 8 + shift + size]
    inputs = {key: normal((size, size), BF16, backend.device) for key in ("a", "b", "residual")}
    inputs["bias"] = normal((size,), BF16, backend.device)
    gemm_out(torch.empty_like(out), **inputs)
    inputs[name] = overlapping[8] if name == "bias" else overlapping
    reference = expected(**inputs)
    gemm_out(out, **inputs)
    assert_within(out, reference)


def test_transpose_of_out_as_residual_is_read_first(backend):
    if backend.name == "interpreter":
        pytest.skip("the interpreter runs plans without the overlap guard")
    size = 2048 if backend.device == "cuda" else 32
    a, b = operands(size, size, 64, BF16, backend.device)
    out = normal((size, size), BF16, backend.device)
    reference = expected(a, b, residual=out.t())
    gemm_out(out, a, b, residual=out.t())
    assert_within(out, reference)
