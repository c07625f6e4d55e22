"""What the layers compute, and when a gated MLP fuses."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils import parametrize

from torch_jit_ops.nn import Experts, FP8Linear, GatedMLP, Linear, convert
from torch_jit_ops.warming.models import Traced

from .support.backends import DEVICE
from .support.compare import assert_same, gradients
from .support.layers import (
    BF16,
    EXPERTS,
    FP8_NETWORK,
    HIDDEN,
    IN_BF16,
    INNER,
    ONE_FP8_PRODUCT,
    LlamaStyle,
    counted,
    distance,
    needs_fp8,
    randn,
    routing,
)

pytestmark = needs_fp8


@pytest.mark.parametrize(
    ("kind", "op", "bound", "learns"),
    [
        (Linear, "gemm", IN_BF16, {"x", "weight", "bias"}),
        (FP8Linear, "fp8_linear", ONE_FP8_PRODUCT, {"x", "bias"}),
        (functools.partial(FP8Linear, trainable=True), "fp8_linear", ONE_FP8_PRODUCT, {"x", "weight", "bias"}),
    ],
)
def test_a_linear_layer_matches_torch_forward_and_backward(kind, op, bound, learns):
    stock, layer = nn.Linear(HIDDEN, INNER, **BF16), kind(HIDDEN, INNER, **BF16)
    layer.load_state_dict(stock.state_dict())
    x = randn(2, 8, HIDDEN, requires_grad=True)
    with counted() as calls:
        result = layer(x)
    assert isinstance(layer, nn.Linear)
    assert calls[op] == 1
    assert distance(result, stock(x)) < bound
    found, wanted = [gradients(m(x), dict(m.named_parameters(), x=x)) for m in (layer, stock)]
    assert set(found) == learns
    assert all(distance(found[name], wanted[name]) < bound for name in learns)


def test_fp8_layers_take_fp32_inputs_with_and_without_autocast():
    layer, x = GatedMLP(HIDDEN, INNER, **BF16, fp8=True), randn(16, HIDDEN)
    assert_same(layer(x.float()), layer(x).float())
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same(layer(x.float()), layer(x))


def test_asking_for_the_gradient_of_fp8_data_raises():
    with pytest.raises(RuntimeError, match="constants to autograd"):
        FP8Linear(HIDDEN, INNER, **BF16).requires_grad_()(randn(16, HIDDEN))


@pytest.mark.parametrize(
    ("options", "fused", "bound"),
    [
        ({}, 1, IN_BF16),
        ({"activation": "geglu_tanh"}, 1, IN_BF16),
        ({"fp8": True}, 1, FP8_NETWORK),
        ({"fp8": "training"}, 0, FP8_NETWORK),
        ({"bias": True}, 0, IN_BF16),
    ],
)
def test_gated_mlp_matches_its_formula(options, fused, bound):
    stock = LlamaStyle(nn.GELU("tanh") if "activation" in options else None, "bias" in options)
    layer, x = GatedMLP(HIDDEN, INNER, **BF16, **options), randn(16, HIDDEN)
    layer.load_state_dict(stock.state_dict())
    with counted() as calls, torch.no_grad():
        result = layer(x)
    assert calls["gated_linear"] == fused
    assert calls["fp8_linear" if "fp8" in options else "gemm"] == 3 - 2 * fused
    assert distance(result, stock(x)) < bound


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


def _patch_forward(mlp, name):
    forward = getattr(mlp, name).forward
    getattr(mlp, name).forward = lambda x: 2 * forward(x)


CHANGES = {
    "hook": lambda mlp, name: getattr(mlp, name).register_forward_hook(lambda _, __, y: 2 * y),
    "pre-hook": lambda mlp, name: getattr(mlp, name).register_forward_pre_hook(lambda _, x: (2 * x[0],)),
    "backward hook": lambda mlp, name: getattr(mlp, name).register_full_backward_hook(lambda _, g, __: (4 * g[0],)),
    "wrapper": lambda mlp, name: setattr(mlp, name, nn.Sequential(getattr(mlp, name), Doubled())),
    "forward": _patch_forward,
}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("child", ["gate_proj", "up_proj", "act_fn", "down_proj"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_wrapped_or_hooked_child_is_called(change, child, late, recwarn):
    stock, x = LlamaStyle(), randn(16, HIDDEN, requires_grad=True)
    mlp = convert(copy.deepcopy(stock)) if late else copy.deepcopy(stock)
    for each in (stock, mlp):
        CHANGES[change](each, child)
    result, wanted = (mlp if late else convert(mlp))(x), stock(x)
    assert distance(result, wanted) < IN_BF16
    assert distance(gradients(result, {"x": x})["x"], gradients(wanted, {"x": x})["x"]) < IN_BF16


def test_a_parametrized_weight_is_used():
    stock, x = LlamaStyle(), randn(16, HIDDEN)
    mlp = convert(copy.deepcopy(stock))
    for each in (stock, mlp):
        parametrize.register_parametrization(each.up_proj, "weight", Doubled())
    assert distance(mlp(x), stock(x)) < IN_BF16


@pytest.mark.parametrize("register", [register_module_forward_hook, register_module_forward_pre_hook])
def test_global_hooks_see_every_child_and_fusing_resumes(register):
    mlp, x, seen = GatedMLP(HIDDEN, INNER, **BF16), randn(16, HIDDEN), set()
    with register(lambda module, *_: seen.add(module)):
        mlp(x)
    assert seen == set(mlp.modules())
    with counted() as calls:
        mlp(x)
    assert calls["gated_linear"] == 1


def test_warmup_sees_the_fused_call():
    traced = Traced(GatedMLP(HIDDEN, INNER, **BF16), randn(16, HIDDEN))
    assert any("gated_linear" in sweep.op.name for sweep in traced.sweeps([(16,)], False, lambda _: None))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("options", [{}, {"activation": "relu2"}, {"interleaved": True, "limit": 0.5, "bias": True}])
def test_experts_match_their_formula(options, fp8):
    real, layer = [Experts(EXPERTS, HIDDEN, INNER, **BF16, **options, fp8=each) for each in (False, fp8)]
    layer.load_state_dict(real.state_dict())
    x, (ids, shares), weights = randn(16, HIDDEN), routing(), {k: v.float() for k, v in real.state_dict().items()}

    def linear(name, rows):
        bias = weights[name + "_bias"][ids] if "bias" in options else 0
        return torch.einsum("tkh,tknh->tkn", rows, weights[name][ids]) + bias

    rows = x.float()[:, None].expand(-1, 2, -1)
    if "activation" in options:
        inner = linear("up_proj", rows).relu().square()
    elif options:
        both = linear("gate_up_proj", rows)
        inner = functional.silu(both[..., ::2].clamp(max=0.5)) * both[..., 1::2].clamp(-0.5, 0.5)
    else:
        gate, up = linear("gate_up_proj", rows).chunk(2, -1)
        inner = functional.silu(gate) * up
    with counted() as calls, torch.no_grad():
        result = layer(x.view(2, 8, -1), ids.view(2, 8, 2), shares.view(2, 8, 2))
    assert calls["moe"] == 1
    wanted = (linear("down_proj", inner) * shares[..., None]).sum(1).view(2, 8, -1)
    assert distance(result, wanted) < (FP8_NETWORK if fp8 else IN_BF16)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.experts = LlamaStyle(), Experts(EXPERTS, HIDDEN, INNER, **BF16)

    def forward(self, x, ids, shares):
        return self.experts(self.mlp(x) + x, ids, shares)


@pytest.mark.parametrize("fp8", [False, True, "training"])
def test_layers_compile_as_one_graph(fp8):
    torch.compiler.reset()
    model, inputs = convert(Block(), fp8=fp8), (randn(16, HIDDEN, requires_grad=True), *routing())
    results = model(*inputs), torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs)
    assert_same(*results)
    eager, compiled = [gradients(result, dict(model.named_parameters(), x=inputs[0])) for result in results]
    assert all(distance(compiled[name], eager[name]) < IN_BF16 for name in eager)


@pytest.mark.parametrize("fp8", [False, True])
def test_layers_export(fp8):
    model, inputs = convert(Block(), fp8=fp8).requires_grad_(False), (randn(16, HIDDEN), *routing())
    program = torch.export.export(model, inputs)
    assert set(program.state_dict) == set(model.state_dict())
    assert_same(program.module()(*inputs), model(*inputs))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: FP8Linear(8, 8, dtype=torch.float8_e4m3fn), TypeError, "dtype is torch.float8"),
        (lambda: GatedMLP(8, 8, activation="relu"), ValueError, "activation is 'relu'"),
        (lambda: GatedMLP(8, 8, fp8="yes"), ValueError, "fp8 is 'yes'"),
        (lambda: Experts(2, 8, 8, fp8="training"), ValueError, "cannot be trained in FP8"),
        (lambda: Experts(2, 8, 8)(torch.ones(2, 3, 8), torch.ones(3, 2, 1), torch.ones(2, 3, 1)), ValueError, "ids"),
        (lambda: Linear(8, 8)(torch.ones(2, 4)), ValueError, "expected K = 4"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
