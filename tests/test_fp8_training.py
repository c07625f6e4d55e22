"""The products of `fp8_linear`'s backward, element by element, and a model trained with them."""

import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torch_jit_ops import fp8_linear, gated_linear

from .support.accuracy import COARSE, assert_within, dequantized, expected
from .support.backends import DEVICE
from .support.compare import assert_same, saved_by
from .support.formulas import rounded
from .support.processes import ROOT, run_python
from .support.samples import BF16, E4M3, E5M2, F16, F32, K, M, N, blocks, randn, scales, weight


@pytest.mark.parametrize(
    ("batch", "n", "k", "dtype", "weight_dtype"),
    [((M,), N, K, BF16, F32), ((3, 50), 72, 200, F16, F16), ((), N, K, BF16, BF16)],
)
def test_all_three_products_run_in_fp8(batch, n, k, dtype, weight_dtype):
    x, w = randn(*batch, k, dtype=dtype).requires_grad_(), weight(n, k, dtype=weight_dtype).requires_grad_()
    grad = randn(*batch, n, dtype=dtype)
    result = fp8_linear(x, w)
    result.backward(grad)
    rows, grad_rows, w_blocks = x.view(-1, k), grad.view(-1, n), rounded(w, 128, 128)
    assert_within(result.view(-1, n), expected(rounded(rows, 1, 128), w_blocks.t(), c=COARSE))
    assert_within(x.grad.view(-1, k), expected(rounded(grad_rows, 1, 128), w_blocks, c=COARSE))
    assert_within(w.grad, expected(rounded(grad_rows, 128, 1).t(), rounded(rows, 128, 128), c=COARSE))


def test_recording_leaves_the_bits_of_a_few_rows_alone():
    x, w = randn(4, 2048), weight(N, 2048, dtype=F32)
    assert_same(fp8_linear(x, w.clone().requires_grad_()), fp8_linear(x, w))


def test_a_graph_traced_with_a_frozen_weight_refuses_to_train_it():
    x, w = randn(M, K).requires_grad_(), weight(N, K, dtype=F32)
    graph = make_fx(lambda x, w: fp8_linear(x, w))(x, w)
    with pytest.raises(RuntimeError, match="weight needs a gradient, but was frozen"):
        graph(x, w.requires_grad_()).sum().backward()


def test_tiny_gradients_survive():
    x, w = randn(M, K).requires_grad_(), weight(N, K, dtype=F32).requires_grad_()
    grad = randn(M, N)
    plain, tiny = [torch.autograd.grad(fp8_linear(x, w), (x, w), grad * factor) for factor in (1, 2.0**-80)]
    torch.testing.assert_close([found * 2.0**80 for found in tiny], list(plain))


def test_an_overflow_reaches_both_gradients_so_that_loss_scaling_sees_it():
    x, w = randn(M, K).requires_grad_(), weight(N, K, dtype=F32).requires_grad_()
    grad = randn(M, N)
    grad[5, 7] = torch.inf
    fp8_linear(x, w).backward(grad)
    assert not x.grad[5].isfinite().any()
    assert not w.grad[7].isfinite().any()


@pytest.mark.parametrize("x_learns", [False, True])
def test_activations_are_saved_in_fp8_and_the_weight_is_not_copied(x_learns):
    x, w = randn(2, M // 2, K).requires_grad_(x_learns), weight(N, K, dtype=F32).requires_grad_()
    with torch.autocast(DEVICE, BF16):
        _, saved = saved_by(lambda: fp8_linear(x, w))
    others = [(tensor.dtype, tensor.shape) for tensor in saved if tensor.data_ptr() != w.data_ptr()]
    assert others == [(E4M3, (M, K)), (F32, (blocks(M) * blocks(K),))]


FORMS = {
    "tensor": (),
    "one": (1, 1),
    "blocks": (2, 3),
    "steps": (1, 3),
    "bands": (2, 1),
    "rows": (N, 1),
    "both": (N, 3),
}


@pytest.mark.parametrize(
    ("form", "dtype", "scale_dtype"),
    [*[(form, E4M3, F32) for form in FORMS], ("blocks", E5M2, BF16), ("blocks", E4M3, torch.float8_e8m0fnu)],
)
def test_a_frozen_fp8_weight_gives_the_inputs_gradient(form, dtype, scale_dtype):
    x, grad = randn(M, K).requires_grad_(), randn(M, N)
    w, scale = randn(N, K, dtype=dtype), scales(*FORMS[form]).cpu().to(scale_dtype).to(DEVICE)
    fp8_linear(x, w, scale).backward(grad)
    real = dequantized(w, scale.cpu().float().to(DEVICE))
    if form in ("rows", "both"):  # These scales vary with each step of the backward's sum, so it runs in 16 bits.
        assert_within(x.grad, expected(grad, real.float().to(BF16)))
    else:
        assert_within(x.grad, expected(rounded(grad, 1, 128), real, c=COARSE))


def test_an_adapter_learns_under_frozen_fp8_layers():
    x, gate, up, down = randn(M, K), *[randn(*shape, dtype=E4M3) for shape in ((N, K), (N, K), (K, N))]
    scale, shift = scales(2, 3), torch.zeros(K, device=DEVICE, requires_grad=True)

    def model(change):
        return fp8_linear(gated_linear((x + change).to(BF16), gate, up, scale, scale), down, scale.t().contiguous())

    target, optimizer, losses = model(randn(K, dtype=F32, std=0.5)), torch.optim.Adam([shift], lr=0.05), []
    for _ in range(25):
        optimizer.zero_grad()
        loss = (model(shift) - target).float().square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10


def test_the_example_trains_in_fp8_as_it_does_in_bf16(tmp_path):
    tiny = "--layers 1 --width 128 --context 32 --batch 8 --steps 30 --held-out-batches 1 --device cpu"
    printed = run_python(ROOT / "examples/train_fp8.py", *tiny.split(), "--plot", tmp_path / "curves.png")
    curves = [tuple(map(float, row)) for row in re.findall(r"^ +\d+ +(\S+) +(\S+)$", printed, re.MULTILINE)]
    assert curves[-1][1] < 0.75 * curves[0][1]
    assert any(bf16 != fp8 for bf16, fp8 in curves)
    assert abs(float(re.search(r"final gap: (\S+)%", printed)[1])) < 1
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
