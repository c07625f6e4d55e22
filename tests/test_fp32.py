"""fp32 on bf16 planes is the default only because it is no less accurate than fp32 arithmetic."""

import math
from unittest import mock

import pytest
import torch

import torch_jit_ops
from torch_jit_ops.planning import planes

from .support import checked, plans
from .support.accuracy import COARSE, assert_within, expected
from .support.backends import HAS_GPU, forget_plans, needs_hopper, tf32
from .support.strategies import same_bits

FP32, INFO = torch.float32, torch.finfo(torch.float32)
M, N, K = (2048, 2048, 2048) if HAS_GPU else (20, 24, 160)


@pytest.fixture
def device(backend):
    """The interpreter's target would not use planes."""
    if backend.name == "reference":
        pytest.skip("the reference is torch.matmul")
    with mock.patch.object(planes, "pay", return_value=True):
        forget_plans()
        yield backend.device
    forget_plans()


def binades(shape, low, high):
    return (
        torch.randn(shape, dtype=torch.float64).clamp(-1.9, 1.9) * 2.0 ** torch.randint(low, high + 1, shape).double()
    )


def cancelling():
    a, b = torch.randn(M, K // 2), torch.randn(K // 2, N)
    return torch.cat([a, a], 1), torch.cat([b, -b * (1 + 1e-5 * torch.randn_like(b))])


def opposed():
    """Each product is about 1, while the factors span nearly all of fp32, subnormals included."""
    exponents = torch.randint(-140, 125, (K,)).double()
    return binades((M, K), 0, 0) * 2**exponents, binades((K, N), 0, 0) * 2 ** (-exponents[:, None] - 15)


OPERANDS = {
    "normal": lambda: (torch.randn(M, K), torch.randn(K, N)),
    "positive": lambda: (torch.rand(M, K), torch.rand(K, N)),
    "wide exponents": lambda: (binades((M, K), -35, 35), binades((K, N), -35, 35)),
    "opposed exponents": opposed,
    "cancellation": cancelling,
    "subnormal operands": lambda: (binades((M, K), -149, -127), binades((K, N), 40, 60)),
    "subnormal results": lambda: (binades((M, K), -72, -68), binades((K, N), -72, -68)),
    "largest operands": lambda: (torch.randn(M, K).sign() * INFO.max, binades((K, N), -40, -30)),
    "largest results": lambda: (binades((M, K), 58, 59), binades((K, N), 59, 60)),
    "sums that overflow only when lifted": lambda: (binades((M, K), 37, 39), binades((K, N), 37, 39)),
}


def errors(result, a, b):
    """The root mean square and the largest, each relative to the sum of the terms' magnitudes."""
    a, b = a.double(), b.double()
    relative = (result.double() - a @ b).abs() / (a.abs() @ b.abs())
    return relative.square().mean().sqrt().item(), relative.max().item()


@pytest.mark.parametrize("name", OPERANDS)
def test_no_less_accurate_than_matmul(device, name):
    torch.manual_seed(0)
    a, b = (x.to(device, FP32) for x in OPERANDS[name]())
    ours, theirs = errors(checked.gemm(a, b), a, b), errors(a @ b, a, b)
    assert ours[0] <= theirs[0]
    assert ours[1] <= theirs[1]


def in_order(a, b):
    total = a.new_zeros(len(a), b.shape[1])
    for k in range(len(b)):
        total = (total.double() + a[:, k, None].double() * b[k].double()).float()
    return total


@pytest.mark.parametrize("name", ["normal", "positive", "wide exponents"])
def test_small_products_are_no_less_accurate_than_a_chain_of_fp32_multiply_adds(device, name):
    """cuBLAS cuts K finely in these, which can make it more accurate than either."""
    torch.manual_seed(0)
    a, b = (x.to(device, FP32) for x in OPERANDS[name]())
    a, b = a[:256, :1024], b[:1024, :384]
    assert errors(checked.gemm(a, b), a, b)[0] <= errors(in_order(a, b), a, b)[0]


def test_infinities_and_nan_reach_what_they_reach_in_fp64(device):
    a, b = torch.randn(M, K, device=device), torch.randn(K, N, device=device)
    clean = torch_jit_ops.gemm(a, b)
    a[1, 5], a[2, 7], a[3, 9], a[3, 11], b[13, 4] = math.inf, math.nan, math.inf, -math.inf, -math.inf
    b[5, 0], b[5, 1], b[5, 2] = 0, 1, 2.0**-149  # Their lower planes are zero.
    a[4, :32], b[:, 6] = INFO.max, 2
    result, wanted = torch_jit_ops.gemm(a, b), (a.double() @ b.double()).float()
    for test in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(test(result), test(wanted))
    assert same_bits(result[5:, 7:], clean[5:, 7:])


def test_an_identity_returns_every_bit(device):
    a = binades((M, K), -149, 60).to(device, FP32)
    assert torch.equal(torch_jit_ops.gemm(a, torch.eye(K, device=device)), a)


@needs_hopper
@pytest.mark.parametrize("batch", [(), (3,)])
def test_pieces_give_the_whole_product(monkeypatch, batch):
    monkeypatch.setattr(planes, "MAX_SCRATCH_BYTES", 2**21)
    monkeypatch.setattr(planes, "MAX_DEPTH", 512)
    forget_plans()
    shapes = (*batch, 700, 1100), (*batch, 1100, 600), (600,), (*batch, 700, 600)
    checked.gemm(*[torch.randn(shape, device="cuda") for shape in shapes])
    forget_plans()


@pytest.mark.parametrize("shape", [(2**15, 2**15, 2**15), (2**20, 1024, 1024), (1024, 1024, 2**20)], ids=str)
def test_scratch_is_bounded(shape):
    m, n, k = shape
    launches = plans.launches("gemm", plans.meta(m, k, dtype=FP32), plans.meta(k, n, dtype=FP32))
    assert 0 < plans.scratch_bytes(launches) <= planes.MAX_SCRATCH_BYTES


@needs_hopper
@pytest.mark.parametrize("layouts", [("padded", "padded_transposed"), ("padded_transposed", "padded")], ids=str)
@pytest.mark.parametrize("m", [5, 300])
def test_tf32_in_any_layout(m, layouts):
    a, b = checked.operands(m, 520, 1000, FP32, "cuda", layouts)
    with tf32():
        assert_within(torch_jit_ops.gemm(a, b), expected(a, b, c=COARSE))
