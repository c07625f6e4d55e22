"""State dicts, copies and casts."""

import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from torch_jit_ops import dequantize, quantize
from torch_jit_ops.nn import Experts, FP8Linear, GatedMLP, Linear, convert

from .support.backends import DEVICE
from .support.compare import assert_same
from .support.layers import BF16, E4M3, EXPERTS, HIDDEN, INNER, LlamaStyle, distance, needs_fp8, randn, routing

pytestmark = needs_fp8


def snapshot(module):
    """Each entry's dtype, shape and values."""
    return {key: (x.dtype, x.shape, x.float().tolist()) for key, x in module.state_dict().items()}


def bits(module):
    return save({key: x.cpu() for key, x in module.state_dict().items()})


def test_the_stored_format_is_pinned():
    def layout(module):
        assert all(type(x) is torch.Tensor and x.is_contiguous() for x in module.state_dict().values())
        return {key: (x.dtype, *x.shape) for key, x in module.state_dict().items()}

    bf16, fp32 = torch.bfloat16, torch.float32
    plain = {"weight": (bf16, 130, 300), "bias": (bf16, 130)}
    assert layout(Linear(300, 130, dtype=bf16)) == layout(FP8Linear(300, 130, dtype=bf16, trainable=True)) == plain
    assert layout(FP8Linear(300, 130, dtype=bf16)) == {
        "weight": (E4M3, 130, 300),
        "weight_scale_inv": (fp32, 2, 3),
        "bias": (bf16, 130),
    }
    assert list(layout(GatedMLP(8, 8))) == ["gate_proj.weight", "up_proj.weight", "down_proj.weight"]
    assert layout(Experts(2, 300, 130, activation="relu")) == {
        "up_proj": (fp32, 2, 130, 300),
        "down_proj": (fp32, 2, 300, 130),
    }
    assert layout(Experts(2, 300, 130, bias=True, dtype=bf16, fp8=True)) == {
        "gate_up_proj": (E4M3, 2, 260, 300),
        "gate_up_proj_scale_inv": (fp32, 2, 4, 3),
        "gate_up_proj_bias": (bf16, 2, 260),
        "down_proj": (E4M3, 2, 300, 130),
        "down_proj_scale_inv": (fp32, 2, 3, 2),
        "down_proj_bias": (bf16, 2, 300),
    }


def test_the_meaning_of_stored_scales_is_pinned():
    """They multiply, by blocks of 128 that start again at the up half."""
    real = Experts(1, 1, 130)
    real.load_state_dict(
        {
            "gate_up_proj": torch.full((1, 260, 1), 2.0).to(E4M3),
            "gate_up_proj_scale_inv": torch.tensor([[[1.0], [3.0], [5.0], [7.0]]]),
            "down_proj": torch.full((1, 1, 130), -1.0).to(E4M3),
            "down_proj_scale_inv": torch.tensor([[[3.0, 0.5]]]),
        }
    )
    assert real.gate_up_proj.flatten().tolist() == [2] * 128 + [6] * 2 + [10] * 128 + [14] * 2
    assert real.down_proj.flatten().tolist() == [-3] * 128 + [-0.5] * 2


@pytest.mark.parametrize(
    ("block", "dtype"),
    [
        ((128, 128), torch.float32),
        ((128, 128), torch.bfloat16),
        ((128, 128), torch.float8_e8m0fnu),
        ((1, -1), torch.float32),
        ((-1, -1), torch.float32),
    ],
)
def test_published_checkpoints_load_into_every_linear(block, dtype):
    data, scale = quantize(torch.randn(INNER, HIDDEN), block, power_of_two=True)
    state = {"weight": data, "weight_scale_inv": (scale.reshape(1) if scale.numel() == 1 else scale).to(dtype)}
    fp8 = FP8Linear(HIDDEN, INNER, False, **BF16)
    fp8.load_state_dict(state)
    assert fp8.weight_scale_inv.dtype == torch.float32
    assert_same(dequantize(fp8.weight, fp8.weight_scale_inv).cpu(), dequantize(data, scale))
    for layer in Linear(HIDDEN, INNER, False), FP8Linear(HIDDEN, INNER, False, trainable=True):
        layer.load_state_dict(state)
        assert_same(layer.weight, dequantize(data, scale))
    assert list(state) == ["weight", "weight_scale_inv"]


@pytest.mark.parametrize("block", [(128, 128), (-1, -1)])
def test_experts_take_scales_whose_blocks_span_both_halves(block):
    real, fp8 = [Experts(EXPERTS, HIDDEN, INNER, **BF16, fp8=each) for each in (False, True)]
    state = {}
    for name, weight in real.state_dict().items():
        weight = weight.cpu() * torch.linspace(0.1, 3, weight.shape[1])[:, None]
        state[name], state[name + "_scale_inv"] = quantize(weight, block)
    for layer in real, fp8:
        layer.load_state_dict(state)
    assert_same(real.gate_up_proj.cpu(), dequantize(state["gate_up_proj"], state["gate_up_proj_scale_inv"]).bfloat16())
    inputs = randn(16, HIDDEN), *routing()
    with torch.no_grad():
        assert distance(fp8(*inputs), real(*inputs)) < 0.07  # Only the two inputs are rounded.


DATA, SCALES = torch.ones(INNER, HIDDEN).to(E4M3), torch.ones(2, 2)


@pytest.mark.parametrize("kind", [Linear, FP8Linear])
@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weight": DATA}, "weight_scale_inv is missing"),
        ({"weight": DATA, "weight_scale": SCALES}, "weight_scale_inv is missing"),
        ({"weight": DATA.view(torch.float8_e4m3fnuz), "weight_scale": SCALES}, "weight is torch.float8_e4m3fnuz"),
        ({"weight": DATA.view(torch.int8), "weight_scale": SCALES}, "weight is torch.int8"),
        ({"weight": DATA.view(torch.uint8)}, "weight is torch.uint8"),
        ({"weight_scale_inv": SCALES}, "weight is missing"),
        ({"weight": DATA.bfloat16(), "weight_scale_inv": SCALES}, "weight is torch.bfloat16"),
        ({"weight": DATA, "weight_scale_inv": torch.ones(3, 4)}, r"weight_scale_inv has shape \[3, 4\]"),
        ({"weight": DATA, "weight_scale_inv": torch.ones(4)}, r"weight_scale_inv has shape \[4\]"),
        ({"weight": DATA, "weight_scale_inv": SCALES.byte()}, "weight_scale_inv is torch.uint8"),
        ({"weight": DATA[1:], "weight_scale_inv": SCALES}, r"weight has shape \[191, 256\]"),
    ],
)
def test_data_and_scale_load_together_or_not_at_all(kind, state, message):
    layer = kind(HIDDEN, INNER)
    before = bits(layer)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state | {"bias": torch.ones(INNER)}, strict=False)
    assert bits(layer) == before


def test_torch_linear_takes_float_state_and_refuses_fp8_state():
    stock, layer = nn.Linear(8, 8), Linear(8, 8)
    stock.load_state_dict(layer.state_dict())
    assert bits(stock) == bits(layer)
    with pytest.raises(RuntimeError, match="weight_scale_inv"):
        stock.load_state_dict(FP8Linear(8, 8).state_dict())


def build(fp8, device=DEVICE):
    with torch.device(device):
        experts = Experts(EXPERTS, HIDDEN, INNER, dtype=torch.bfloat16)
        return convert(nn.ModuleList([LlamaStyle().to(device), experts]), fp8=fp8)


@torch.no_grad()
def run(model):
    torch.manual_seed(1)
    return model[1](model[0](randn(16, HIDDEN)), *routing())


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_float_layers_dequantise_an_fp8_state_dict(strict, assign):
    fp8, model = build(True), build(False)
    assert model.load_state_dict(fp8.state_dict(), strict, assign) == ([], [])
    assert bits(model) == bits(convert(fp8, revert=True))


def test_no_layer_takes_fp8_data_without_its_scales():
    model, state = build(False), {key: x for key, x in build(True).state_dict().items() if x.dtype == E4M3}
    before = bits(model)
    with pytest.raises(RuntimeError, match=r"(?s)0\.up_proj\.weight is torch.*1\.gate_up_proj is torch"):
        model.load_state_dict(state, strict=False)
    assert bits(model) == before


def test_a_gated_mlp_keeps_fp8_data_from_a_projection_that_is_not_converted():
    mlp = convert(LlamaStyle(), filter=lambda name, _: name != "up_proj")
    before = bits(mlp.up_proj)
    with pytest.raises(RuntimeError, match="since up_proj is not converted"):
        mlp.load_state_dict(GatedMLP(HIDDEN, INNER, **BF16, fp8=True).state_dict(), strict=False)
    assert bits(mlp.up_proj) == before


def _loaded(state, model, **options):
    model.load_state_dict(state, **options)
    return model


def _through_torch_save(model, _):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "torch.save": _through_torch_save,
    "safetensors": lambda model, fp8: _loaded(load(bits(model)), build(fp8)),
    "assign": lambda model, fp8: _loaded(model.state_dict(), build(fp8, "meta"), assign=True),
    "to_empty": lambda model, fp8: _loaded(model.state_dict(), build(fp8, "meta").to_empty(device=DEVICE)),
}


@pytest.mark.parametrize("fp8", [False, True, "training"])
@pytest.mark.parametrize("way", COPIES)
def test_a_copy_is_the_same_model(way, fp8):
    model = build(fp8)
    twin = COPIES[way](model, fp8)
    assert bits(twin) == bits(model)
    assert [type(x) for x in twin.modules()] == [type(x) for x in model.modules()]
    assert [x.requires_grad for x in twin.parameters()] == [x.requires_grad for x in model.parameters()]
    assert_same(run(twin), run(model))


@pytest.mark.parametrize("fp8", [False, True])
def test_plain_pickle_works(fp8):
    model = build(fp8, "cpu")
    assert bits(pickle.loads(pickle.dumps(model))) == bits(model)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_keep_fp8_weights_tied(duplicate):
    layer = FP8Linear(8, 8)
    first, second = duplicate(nn.Sequential(layer, copy.copy(layer)))
    assert first is not second
    assert first.weight is second.weight
    assert bits(second) == bits(layer)


def _load_row_scales(layer, **options):
    data, scale = quantize(torch.randn(8, 8), (1, -1))
    layer.load_state_dict({"weight": data, "weight_scale_inv": scale}, **options)


TIED_CHANGES = {
    "load": lambda layer: layer.load_state_dict({"weight": torch.randn(8, 8)}),
    "load another shape of scale": _load_row_scales,
    "reset": FP8Linear.reset_parameters,
}


def _tied():
    model = nn.Sequential(nn.Linear(8, 8, False), nn.Linear(8, 8, False))
    model[0].weight = model[1].weight = nn.Parameter(100 * torch.randn(8, 8))
    return convert(model, fp8=True)


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("change", TIED_CHANGES)
def test_tied_fp8_weights_keep_one_scale(change, moved):
    first, second = _tied().to_empty(device=DEVICE) if moved else _tied()
    TIED_CHANGES[change](first)
    assert first.weight is second.weight
    assert bits(first) == bits(second)


def test_assigning_to_one_of_two_tied_layers_leaves_the_other_whole():
    first, second = _tied()
    before = bits(second)
    _load_row_scales(first, assign=True)
    assert bits(second) == before


def test_moving_a_layer_leaves_the_state_dict_that_it_was_assigned():
    state = FP8Linear(8, 8).state_dict()
    before = save(state)
    _loaded(state, FP8Linear(8, 8), assign=True).to_empty(device=DEVICE).reset_parameters()
    assert save(state) == before


def test_float_weights_are_quantised_when_assigned_to_a_meta_model():
    model = build(False)
    assert bits(_loaded(model.state_dict(), build(True, "meta"), assign=True)) == bits(convert(model, fp8=True))


def test_an_empty_fp8_layer_can_be_initialised():
    layer = FP8Linear(HIDDEN, INNER, device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    assert dequantize(layer.weight, layer.weight_scale_inv).abs().max().item() == pytest.approx(HIDDEN**-0.5, rel=0.01)


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (nn.Module.half, torch.float16),
        (nn.Module.float, torch.float32),
        (lambda model: model.to(DEVICE, torch.float16), torch.float16),
        (lambda model: model.type(torch.float16), torch.float16),
    ],
)
def test_casts_leave_fp8_data_and_scales_alone(cast, dtype):
    model = nn.ModuleList([FP8Linear(8, 8, dtype=torch.bfloat16), Experts(2, 8, 8, bias=True, fp8=True)])
    before, after = snapshot(model), snapshot(cast(model))
    for key in before:
        assert after[key][0] == dtype if key.endswith("bias") else after[key] == before[key]
    assert len({x.device for x in model.state_dict().values()}) == 1
    assert {x.dtype for x in convert(model.cpu(), revert=True).parameters()} == {dtype}
