"""`convert` on plain PyTorch models."""

import copy

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.nn import functional

from torch_jit_ops import dequantize
from torch_jit_ops.nn import FP8Linear, GatedMLP, Linear, convert

from .support.backends import needs_lazy_annotations
from .support.compare import assert_same
from .support.layers import BF16, E4M3, FP8_NETWORK, HIDDEN, IN_BF16, LlamaStyle, counted, distance, needs_fp8, randn

pytestmark = needs_fp8


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mlp = nn.Embedding(HIDDEN, HIDDEN, **BF16), LlamaStyle()
        self.first, self.second, self.tied, self.lm_head = [nn.Linear(HIDDEN, HIDDEN, False, **BF16) for _ in range(4)]
        self.second.weight, self.tied.weight = self.first.weight, self.embedding.weight

    def forward(self, x):
        return self.lm_head(self.tied(self.second(self.mlp(hidden_states=self.first(x)))))


@pytest.mark.parametrize("fp8", [False, True, "training"])
def test_modules_keep_their_names_hooks_modes_and_ties(fp8):
    model, x, calls = Model(), randn(16, HIDDEN), []
    wanted, modules = model(x), dict(model.named_modules())
    model.mlp.eval().up_proj.requires_grad_(False)
    for module in model.first, model.mlp:
        module.register_forward_hook(lambda module, *_: calls.append(module))
    parameters = dict(model.named_parameters())

    assert convert(model, fp8=fp8) is model
    assert dict(model.named_modules()) == modules
    assert [model.first.training, model.mlp.training, model.mlp.up_proj.training] == [True, False, False]
    assert model.second.weight is model.first.weight
    assert model.tied.weight is model.embedding.weight
    assert isinstance(model.mlp, LlamaStyle)
    assert isinstance(model.mlp, GatedMLP)
    assert type(model.lm_head) is Linear
    assert type(model.tied) is (FP8Linear if fp8 == "training" else Linear)
    assert type(model.first) is type(model.second) is (FP8Linear if fp8 else Linear)
    for name, parameter in model.named_parameters():
        assert parameter is parameters[name] or (fp8 is True and parameter.dtype == E4M3)
        assert parameter.requires_grad == (parameter.dtype != E4M3 and "up_proj" not in name)
    assert distance(model(x), wanted) < (FP8_NETWORK if fp8 else IN_BF16)
    assert calls == [model.first, model.mlp]


@pytest.mark.parametrize("fp8", [False, True, "training"])
def test_revert_restores_the_classes_and_the_real_weights(fp8):
    model = Model()
    kinds, keys, attributes = [type(x) for x in model.modules()], list(model.state_dict()), set(vars(model.first))
    first = convert(convert(model, fp8=fp8), fp8=fp8).first
    weight = dequantize(first.weight, first.weight_scale_inv, torch.bfloat16) if fp8 is True else first.weight
    convert(model, revert=True)
    assert [type(x) for x in model.modules()] == kinds
    assert (list(model.state_dict()), set(vars(first))) == (keys, attributes)
    assert model.second.weight is first.weight
    assert_same(first.weight, weight)


def test_a_layer_moves_between_the_precisions():
    layer = nn.Linear(8, 8)
    assert convert(layer, fp8="training").trainable
    assert not convert(layer, fp8=True).trainable
    assert convert(layer).weight.dtype == E4M3
    assert convert(layer, fp8="training").weight.dtype == torch.float32
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_a_quantised_layer_learns_once_it_is_converted_for_training():
    layer = convert(FP8Linear(HIDDEN, HIDDEN, False, **BF16), fp8="training")
    layer(randn(16, HIDDEN)).sum().backward()
    assert layer.weight.grad.any()
    assert not convert(nn.Linear(8, 8).requires_grad_(False), fp8="training").weight.requires_grad


@pytest.mark.parametrize("wrap", [lambda model: torch.compile(model, backend="eager"), nn.Sequential])
def test_the_head_of_a_wrapped_model_keeps_its_precision(wrap):
    convert(wrap(model := Model()), fp8=True)
    assert (type(model.first), type(model.lm_head)) == (FP8Linear, Linear)


def scripted(model):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    return torch.jit.script(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("freeze", [scripted, lambda x: torch.export.export(x, (torch.ones(2, 8),)).module()])
def test_a_model_without_layers_to_convert_gets_a_warning(freeze):
    model = freeze(nn.Sequential(nn.Linear(8, 8)))
    with pytest.warns(UserWarning, match="found no layer"):
        convert(model, fp8=True)


def test_the_filter_narrows_the_choice():
    model = convert(Model(), fp8=True, filter=lambda name, _: name not in ("second", "mlp.up_proj"))
    assert type(model.second) is type(model.mlp.up_proj) is nn.Linear
    assert type(model.first) is type(model.lm_head) is Linear  # The first is tied to a layer that stays as it is.
    assert type(model.mlp.gate_proj) is FP8Linear
    assert type(convert(model.lm_head, fp8=True)) is FP8Linear


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.called, self.gate = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.experts = nn.ModuleList([nn.Linear(8, 8)])

    def project(self, x):
        return functional.linear(x, self.read.weight.float())

    def forward(self, x):
        return self.called(self.project(x).to(self.called.weight.device))


def test_routers_and_weights_that_others_read_keep_their_precision():
    model = convert(nn.ModuleList([Reader(), nn.TransformerEncoderLayer(8, 2, 8)]), fp8=True)
    assert [name for name, x in model.named_modules() if type(x) is FP8Linear] == ["0.called", "0.experts.0"]


def test_a_router_is_known_by_its_name_whatever_its_experts_are_called():
    layers = {"router": nn.Sequential(nn.Linear(8, 2)), "router_gate": nn.Linear(8, 2), "gate": nn.Linear(8, 8)}
    model = convert(nn.ModuleDict(layers), fp8=True)
    assert [name for name, x in model.named_modules() if type(x) is FP8Linear] == ["gate"]


class Scaled(LlamaStyle):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x) * 2)


class Swapped(LlamaStyle):
    def forward(self, x):
        return self.down_proj(self.gate_proj(x) * self.act_fn(self.up_proj(x)))


class Modal(LlamaStyle):
    def forward(self, x):
        y = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return y if self.training else -y


class Optional(LlamaStyle):
    def forward(self, x, residual=None):
        y = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return y if residual is None else y + residual


class Shifted(LlamaStyle):
    def forward(self, x):
        return super().forward(x) + x


class SiLU(nn.SiLU):
    def forward(self, x):
        return x.tanh()


@pytest.mark.parametrize(
    ("make", "fused"),
    [
        (LlamaStyle, True),
        (lambda: LlamaStyle(functional.silu), True),
        (lambda: LlamaStyle(SiLU()), False),
        *[(kind, False) for kind in (Scaled, Swapped, Modal, Optional, Shifted)],
    ],
)
def test_only_the_exact_formula_is_fused(make, fused):
    stock, x = make(), randn(16, HIDDEN)
    mlp = convert(copy.deepcopy(stock)).eval()
    with counted() as calls, torch.no_grad():
        result = mlp(x)
    assert (calls["gated_linear"], calls["gemm"]) == ((1, 1) if fused else (0, 3))
    assert distance(result, stock.eval()(x)) < IN_BF16


def test_subclasses_and_replaced_forwards_are_left_alone():
    class Custom(nn.Linear):
        pass

    model = nn.Sequential(Custom(8, 8), nn.Linear(8, 8), nn.Linear(8, 8, dtype=torch.complex64))
    model[1].forward = lambda x: x
    with pytest.warns(UserWarning, match=r"left \['1'\] alone"):
        convert(model, fp8=True)
    assert [type(x) for x in model] == [Custom, nn.Linear, nn.Linear]


def test_hooks_of_accelerate_reach_the_new_forward():
    layer = convert(add_hook_to_module(nn.Linear(HIDDEN, HIDDEN, False, **BF16), ModelHook()), fp8=True)
    with counted() as calls:
        layer(randn(16, HIDDEN))
    assert calls["fp8_linear"] == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fp8": "inference"}, ValueError, "fp8 is 'inference'"),
        ({"fp8": True, "revert": True}, ValueError, "since revert is True"),
        ({"filter": ["0"]}, TypeError, "filter is a list"),
        ({"filter": lambda name, _: {"0": True}[name]}, KeyError, "1"),
        ({"fp8": True}, TypeError, "the weight of 1 is torch.float64"),
        ({"fp8": "training"}, TypeError, "the weight of 1 is torch.float64"),
    ],
)
def test_a_refused_call_changes_nothing(options, error, message):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, dtype=torch.float64))
    with pytest.raises(error, match=message):
        convert(model, **options)
    assert [type(x) for x in model] == [nn.Linear, nn.Linear]


def test_reverting_half_of_a_tie_is_refused():
    with pytest.raises(ValueError, match="not all the layers tied"):
        convert(convert(Model(), fp8=True), revert=True, filter=lambda name, _: name == "first")


@needs_lazy_annotations
def test_an_mlp_may_be_annotated_with_names_that_only_a_type_checker_has():
    class Annotated(LlamaStyle):
        def forward(self, x: Unimported) -> Unimported:  # noqa: F821
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))

    assert isinstance(convert(Annotated()), GatedMLP)
