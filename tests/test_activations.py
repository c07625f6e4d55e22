"""Activations over the whole range of their inputs. The product is with the identity, so these are exact."""

import pytest
import torch

from .support import checked
from .support.accuracy import POINTWISE

BF16 = torch.bfloat16


def sweep(dtype):
    sizes = torch.cat([torch.linspace(0, 16, 1536), torch.linspace(16, 110, 256), torch.logspace(-30, 15, 256)])
    return torch.cat([sizes, -sizes]).view(64, 64).to(dtype)


def check(backend, x, **epilogue):
    checked.gemm(x.to(backend.device), torch.eye(64, dtype=x.dtype, device=backend.device), **epilogue)


@pytest.mark.parametrize("dtype", [BF16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", POINTWISE)
def test_relative_accuracy_holds_into_the_tails(backend, activation, dtype):
    check(backend, sweep(dtype), activation=activation)


def test_residual_that_cancels_the_activation_bares_no_error(backend):
    x = torch.linspace(-4, 4, 4096).view(64, 64).half()
    residual = -POINTWISE["gelu"](x.double()).half()
    check(backend, x, residual=residual.to(backend.device), activation="gelu")
