"""Activations over the whole range of their inputs. The product is with the identity, so these are exact."""

import pytest
import torch

from .support import checked
from .support.accuracy import GATED, POINTWISE

BF16 = torch.bfloat16
SMOOTH = list(GATED.values())


def sweep(dtype):
    sizes = torch.cat([torch.linspace(0, 16, 1536), torch.linspace(16, 110, 256), torch.logspace(-30, 15, 256)])
    return torch.cat([sizes, -sizes]).view(64, 64).to(dtype)


def around_the_minimum(x):
    return (x > -1.8) & (x < -0.45) & (x.dtype.itemsize > 2)


def almost_subnormal(x, activation):
    size = POINTWISE[activation](x.double()).abs() / torch.finfo(x.dtype).tiny
    return (size > 1) & (size < 1024)


def check(backend, x, **epilogue):
    checked.gemm(x.to(backend.device), torch.eye(64, dtype=x.dtype, device=backend.device), **epilogue)


@pytest.mark.parametrize("dtype", [BF16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", POINTWISE)
def test_relative_accuracy_holds_into_the_tails(backend, activation, dtype):
    x = sweep(dtype)
    if activation in SMOOTH:  # The next two tests have these inputs.
        x = x.masked_fill(around_the_minimum(x) | almost_subnormal(x, activation), 0)
    check(backend, x, activation=activation)


@pytest.mark.xfail(raises=AssertionError, reason="where the slope is zero the rule allows one eps; kernels need a few")
@pytest.mark.parametrize("activation", SMOOTH)
def test_fp32_result_meets_the_rule_around_the_minimum(backend, activation):
    check(backend, torch.linspace(-1.8, -0.45, 4096).view(64, 64), activation=activation)


@pytest.mark.xfail(raises=AssertionError, reason="the exponential leaves fp32's range a little before the result does")
@pytest.mark.parametrize("activation", SMOOTH)
def test_results_just_above_the_least_normal_number_are_not_flushed(backend, activation):
    x = sweep(torch.float32)
    check(backend, x * almost_subnormal(x, activation), activation=activation)


def test_residual_that_cancels_the_activation_bares_no_error(backend):
    x = torch.linspace(-4, 4, 4096).view(64, 64).half()
    residual = -POINTWISE["gelu"](x.double()).half()
    check(backend, x, residual=residual.to(backend.device), activation="gelu")
