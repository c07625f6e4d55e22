"""What the tests of the layers share. They keep to a few sizes, so that a GPU compiles few kernels."""

import collections
import contextlib

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from .backends import DEVICE, HAS_GPU

HIDDEN, INNER, EXPERTS = 256, 192, 4  # INNER ends in a partial block.
BF16 = {"device": DEVICE, "dtype": torch.bfloat16}
E4M3 = torch.float8_e4m3fn

# Bounds on `distance`. e4m3 rounds by up to 2^-4, or 2.7% in the mean square, so a product of two is 3.8% off.
IN_FP32, IN_BF16, ONE_FP8_PRODUCT, FP8_NETWORK = 1e-4, 0.02, 0.05, 0.12

needs_fp8 = pytest.mark.skipif(HAS_GPU and torch.cuda.get_device_capability() < (8, 9), reason="FP8 needs sm_89")


def randn(*shape, **options):
    return torch.randn(shape, **BF16 | options)


def distance(result, wanted):
    assert result.shape == wanted.shape
    return ((result.double() - wanted.double()).norm() / wanted.double().norm()).item()


@contextlib.contextmanager
def counted():
    """Counts the calls of each op by name. Those that also save for a backward count as the op itself."""
    counts = collections.Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            name = op.overloadpacket.__name__
            counts[name.removeprefix("_").removesuffix("_saving") if op.namespace == "dgjit" else f"aten.{name}"] += 1
            return op(*args, **kwargs or {})

    with Counting():
        yield counts


class LlamaStyle(nn.Module):
    def __init__(self, act_fn=None, bias=False):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(HIDDEN, INNER, bias, **BF16), nn.Linear(HIDDEN, INNER, bias, **BF16)
        self.down_proj, self.act_fn = nn.Linear(INNER, HIDDEN, bias, **BF16), act_fn or nn.SiLU()

    def forward(self, hidden_states):
        up = self.up_proj(hidden_states)
        return self.down_proj(up * self.act_fn(self.gate_proj(hidden_states)))


def routing(tokens=16):
    shares, ids = torch.randn(tokens, EXPERTS, device=DEVICE).softmax(-1).topk(2)
    return ids, shares
