"""A small case for each kind of kernel: `compute-sanitizer --report-api-errors no python -m pytest -m sanitize`.

Set PYTORCH_NO_CUDA_MEMORY_CACHING=1, or an access past a tensor's end still lands in the allocator's memory.
"""

import pytest
import torch

import torch_jit_ops
from torch_jit_ops.planning.tiles import HOPPER_16, Choice

from .support import checked
from .support.backends import forced, needs_hopper
from .support.checked import fp8_operand, fp8_weight
from .support.strategies import Epilogue, normal, same_bits

pytestmark = pytest.mark.sanitize
BF16 = torch.bfloat16
LINEAR = ("contiguous", "transposed")


@pytest.mark.parametrize(
    ("m", "n", "k", "layouts", "epilogue"),
    [
        pytest.param(5, 72, 4104, LINEAR, Epilogue(BF16), id="few-rows-split"),
        pytest.param(70, 77, 136, LINEAR, Epilogue(BF16, BF16, "gelu"), id="masked-stores"),
        pytest.param(72, 72, 136, LINEAR[::-1], Epilogue(None, None, "swiglu"), id="gated-transposed"),
    ],
)
def test_gemm(backend, m, n, k, layouts, epilogue):
    a, b = checked.operands(m, epilogue.widened(n), k, BF16, backend.device, layouts)
    checked.gemm(a, b, **epilogue.terms((m, n), backend.device))


def test_batch_in_one_block_with_copied_operands(backend):
    with torch_jit_ops.options(max_sms=1, batch_invariant=True):
        checked.gemm(normal((2, 250, 67), BF16, backend.device), normal((2, 67, 248), BF16, backend.device))


@needs_hopper
def test_cluster_of_four_in_which_some_blocks_run_out_of_work():
    with forced(Choice(HOPPER_16[-1], cluster=4)), torch_jit_ops.options(max_sms=4):
        checked.gemm(*checked.operands(400, 264, 520, BF16, "cuda"))


def test_scaled_gemm_in_one_block(backend):
    a, a_scale = fp8_operand((250, 272), (1, 128), backend.device)
    weight, scale = fp8_weight(248, 272, backend.device)
    with torch_jit_ops.options(max_sms=1):
        checked.scaled_gemm(a, weight.t(), a_scale, scale.t())


def test_fp32_with_a_lost_sum(backend):
    size = 416 if backend.device == "cuda" else 24
    a, b = checked.operands(size, size, 416, torch.float32, backend.device)
    a[-1, -1] = 2.0**110
    checked.gemm(a, b)


def test_quantising_inside_the_product(backend):
    checked.fp8_linear(normal((5, 2064), BF16, backend.device), *fp8_weight(72, 2064, backend.device))


def test_quantising_both_ways_for_training(backend):
    weight = normal((144, 272), BF16, backend.device).requires_grad_()
    checked.fp8_linear(normal((300, 272), BF16, backend.device), weight)


def test_quantising_in_two_passes(backend):
    x = normal((130, 272), BF16, backend.device)
    assert all(map(same_bits, torch_jit_ops.quantize(x, (-1, -1)), checked.quantized(x, (-1, -1))))
