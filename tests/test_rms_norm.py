"""The RMSNorm example."""

import pytest
import torch

from examples import rms_norm as example
from torch_jit_ops import Layer, warmup

from .support.backends import DEVICE, interpret_without_gpu
from .support.plans import meta


def _norm_and_gradients(norm, x, weight, grad):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = norm(x, weight, 1e-5)
    return y, *torch.autograd.grad(y, (x, weight), grad)


def _plain_norm(x, weight, eps):
    return torch.rms_norm(x, weight.shape, weight, eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 5, 100), (300, 16), (130,), (0, 8)])
def test_it_matches_pytorch(shape, dtype, monkeypatch):
    interpret_without_gpu(monkeypatch, example.rms_norm, example.rms_norm_backward)
    tensors = [torch.randn(size, device=DEVICE).to(dtype) for size in (shape, shape[-1:], shape)]
    wanted = _norm_and_gradients(_plain_norm, *[x.double() for x in tensors])
    torch.testing.assert_close(_norm_and_gradients(example.rms_norm, *tensors), [x.to(dtype) for x in wanted])


def test_it_compiles_whole_and_passes_opcheck(capsys):
    compiled = torch.compile(lambda *args: torch.ops.example.rms_norm(*args), fullgraph=True, backend="aot_eager")
    x, weight, grad = (torch.randn(shape, device=DEVICE).t() for shape in ((32, 6), (32,), (32, 6)))
    found, wanted = (_norm_and_gradients(norm, x, weight, grad) for norm in (compiled, example.rms_norm))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    torch.library.opcheck(example.rms_norm.op, (x.requires_grad_(), weight.requires_grad_()))
    example.main()
    assert "match" in capsys.readouterr().out


def test_it_builds_for_the_h100():
    layer = Layer(example.rms_norm, lambda m: (meta(m, 4096), meta(4096)))
    assert warmup(layer, rows=[1, 4096], backward=True, target="sm_90", jobs=1, progress=False).kernels >= 3
