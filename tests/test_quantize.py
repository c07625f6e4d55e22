"""`quantize` gives exactly the bits of `x / scale`, and `dequantize` undoes it."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_jit_ops import dequantize, quantize

from .support import strategies
from .support.accuracy import dequantized
from .support.checked import WHOLE, fp8_operand, quantized, scale_shape
from .support.strategies import E4M3, E5M2, FLOATS, FP8, bits, examples, extents, laid_out, normal, poison_free_memory

BF16 = torch.bfloat16
BLOCKS = list(itertools.product((1, 128, WHOLE), repeat=2))
ONE_OF_EACH_KERNEL = [(1, 128), (128, 128), (1, WHOLE), (WHOLE, WHOLE)]


def varied(shape, dtype, device):
    """Neighbouring rows and columns differ in size, so that each block has a scale of its own."""
    x = torch.randn(shape) * 2 ** (3 * torch.randn(*shape[:-1], 1).clamp(-2, 2)) * 2 ** torch.randn(shape[-1])
    return x.to(dtype).to(device)


def check(x, block, dtype=E4M3, power_of_two=False):
    poison_free_memory(x.device)
    data, scale = quantize(x, block, dtype=dtype, power_of_two=power_of_two)
    wanted_data, wanted_scale = quantized(x, block, dtype, power_of_two)
    assert data.dtype == dtype
    torch.testing.assert_close(scale, wanted_scale, rtol=0, atol=0)
    torch.testing.assert_close(bits(data), bits(wanted_data), rtol=0, atol=0)
    return data, scale


@pytest.mark.parametrize(("dtype", "power_of_two"), [(E4M3, False), (E5M2, True)], ids=["e4m3", "e5m2-power-of-two"])
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_every_block_has_the_bits_of_a_true_division(backend, block, dtype, power_of_two):
    check(varied((130, 272), BF16, backend.device), block, dtype, power_of_two)


@examples(cpu=60, gpu=8)
@given(st.data(), strategies.batches, extents(140), extents(300), st.sampled_from(BLOCKS), st.sampled_from(FLOATS))
def test_any_shape_layout_and_format(backend, data, batch, rows, cols, block, dtype):
    x = laid_out(varied((*batch, rows, cols), dtype, backend.device), data.draw(st.sampled_from(strategies.LAYOUTS)))
    check(x, block, data.draw(st.sampled_from(FP8)), data.draw(st.booleans()))


def test_default_format_is_e4m3_and_a_vector_is_one_row(backend):
    x = normal((272,), BF16, backend.device)
    (data, scale), (row_data, row_scale) = quantize(x, (1, 128)), quantized(x[None], (1, 128))
    assert strategies.same_bits(data, row_data[0])
    assert torch.equal(scale, row_scale[0])


def test_row_too_long_for_one_block(backend):
    check(varied((2, 33000 + 8), BF16, backend.device), (1, WHOLE))


@pytest.mark.parametrize("size", [0.0, 1e-38, 1e-30, torch.finfo(BF16).max])
@pytest.mark.parametrize("block", ONE_OF_EACH_KERNEL, ids=str)
def test_extreme_values_survive(backend, block, size):
    x = (torch.randint(0, 2, (130, 272)) * 2.0 - 1).mul(size).to(backend.device, BF16)
    data, scale = check(x, block)
    torch.testing.assert_close(dequantized(data, scale), x.double(), rtol=2**-4, atol=0)
    check(x, block, E5M2, power_of_two=True)


def test_power_of_two_keeps_a_scale_that_is_one_already(backend):
    x = torch.full((130, 272), torch.finfo(E5M2).max / 8, dtype=BF16, device=backend.device)
    assert (check(x, (1, 128), E5M2, power_of_two=True)[1] == 1 / 8).all()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("block", ONE_OF_EACH_KERNEL, ids=str)
def test_nan_and_infinity_stay_visible_and_stay_in_their_block(backend, block, value):
    x = varied((130, 272), BF16, backend.device)
    marker = torch.zeros_like(x)
    marker[129, 200] = 1
    elsewhere = dequantized(torch.ones_like(x), quantized(marker, block)[1]) < 2**-100
    for dtype, power_of_two in ((E4M3, False), (E5M2, True)):
        clean = dequantized(*quantized(x, block, dtype, power_of_two))
        result = dequantized(
            *quantize(x.masked_fill(marker == 1, value), block, dtype=dtype, power_of_two=power_of_two)
        )
        assert result[~elsewhere].isnan().all()
        assert torch.equal(result[elsewhere], clean[elsewhere])


@pytest.mark.parametrize("shape", [(0, 272), (130, 0), (0, 130, 272)], ids=str)
@pytest.mark.parametrize("block", ONE_OF_EACH_KERNEL, ids=str)
def test_empty_tensor_has_the_least_scales(backend, block, shape):
    x = normal(shape, BF16, backend.device)
    poison_free_memory(x.device)
    data, scale = quantize(x, block)
    assert (data.shape, scale.shape) == (shape, scale_shape(shape, block))
    assert (scale == 2.0**-126).all()


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
@pytest.mark.parametrize("block", [None, *BLOCKS], ids=str)
def test_dequantize_multiplies_each_block_by_its_scale(block, dtype):
    data, scale = fp8_operand((2, 130, 272), block, "cpu")
    real = dequantized(data, scale)
    assert torch.equal(dequantize(data, scale, dtype), real if dtype == torch.float64 else real.float().to(dtype))


def test_dequantize_refuses_to_truncate():
    data, scale = quantize(torch.ones(2, 2), (-1, -1))
    with pytest.raises(TypeError, match=r"dtype .*int8"):
        dequantize(data, scale, torch.int8)
    with pytest.raises(TypeError, match="scale is a float; expected a tensor"):
        dequantize(data, 0.5)
