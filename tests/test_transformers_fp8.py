"""`from_pretrained` and `save_pretrained` with block-FP8 checkpoints."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, FineGrainedFP8Config
from transformers.integrations import finegrained_fp8
from transformers.integrations.moe import use_experts_implementation

from torch_jit_ops import dequantize, quantize
from torch_jit_ops.integrations.transformers import enable_fp8
from torch_jit_ops.integrations.transformers_fp8 import _GroupedLinear
from torch_jit_ops.nn import Experts, FP8Linear, convert
from torch_jit_ops.nn._classes import adopt

from .support.backends import DEVICE
from .support.compare import assert_same
from .support.layers import (
    BF16,
    E4M3,
    EXPERTS,
    FP8_NETWORK,
    HIDDEN,
    IN_BF16,
    INNER,
    ONE_FP8_PRODUCT,
    counted,
    distance,
    needs_fp8,
    randn,
    routing,
)
from .support.models import generate, logits, tiny_config, tiny_model, token_ids

pytestmark = needs_fp8

PROJECTION = re.compile(r"(_proj|_with_mqa|\.w[123])\.weight$")
FIRST = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(autouse=True)
def _enabled(monkeypatch):
    def refuse(*_):
        raise AssertionError("transformers asked for its own kernels")

    monkeypatch.setattr(finegrained_fp8, "load_finegrained_fp8_kernel", refuse)
    enable_fp8()
    yield
    enable_fp8(False)


def publish(model, folder, block=(128, 128), scale_dtype=torch.float32, edit=None, **settings):
    """Write the model as published checkpoints are: each projection of each expert with a scale of its own."""
    model.save_pretrained(folder)
    state = load_file(folder / "model.safetensors")
    for key in list(filter(PROJECTION.search, state)):
        data, scale = quantize(state[key], block or (-1, -1), power_of_two=scale_dtype != torch.float32)
        state[key], state[key + "_scale_inv"] = data, (scale if block else scale.reshape(())).to(scale_dtype)
    if edit:
        edit(state)
    save_file({key: x.contiguous() for key, x in state.items()}, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"} | settings
    config["quantization_config"] = {"weight_block_size": block} | settings
    (folder / "config.json").write_text(json.dumps(config))
    return state


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE, attn_implementation="eager", **options)


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "mixtral", "deepseek_v3"])
def test_a_published_checkpoint_loads_and_generates_in_fp8(family, tmp_path):
    stock = tiny_model(family)
    publish(stock, tmp_path)
    model, has_experts = load(tmp_path), family not in ("llama", "qwen3")
    for name, parameter in model.named_parameters():
        assert (parameter.dtype == E4M3) == bool(PROJECTION.search(name) or ".experts." in name)
    assert distance(logits(model), logits(stock)) < FP8_NETWORK
    with counted() as calls:
        assert generate(model).shape == (2, 11)
    assert calls["fp8_linear"] >= 3 * 4
    assert calls["moe"] == 3 * has_experts
    assert calls["gated_linear"] == 3 * (family not in ("qwen3_moe", "mixtral"))


@pytest.mark.parametrize(
    "options",
    [
        {"block": None},
        {"scale_dtype": torch.bfloat16},
        {"scale_dtype": torch.float8_e8m0fnu, "scale_fmt": "ue8m0"},
        {"scale_dtype": torch.float16, "scale_fmt": "ue8m0"},
    ],
)
def test_other_kinds_of_scale_keep_their_values(options, tmp_path):
    state = publish(tiny_model("llama"), tmp_path, **options)
    layer = load(tmp_path).model.layers[0].self_attn.q_proj
    assert layer.weight_scale_inv.dtype == torch.float32
    assert_same(layer.weight_scale_inv.cpu(), state[FIRST + "_scale_inv"].float())


@pytest.mark.parametrize("block", [(1, 128), None])
def test_experts_load_with_other_blocks(block, tmp_path):
    def as_matrices(state):
        state.update({key: x.view(1, 1) for key, x in state.items() if ".experts." in key and x.dim() == 0})

    stock = tiny_model("qwen3_moe")
    publish(stock, tmp_path, block, edit=as_matrices)
    assert distance(logits(load(tmp_path)), logits(stock)) < FP8_NETWORK


@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "mixtral", "gpt_oss", "llama4_text"])
def test_converting_saving_and_quantising_on_load_agree(family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "float")
    convert(model, fp8=True).save_pretrained(tmp_path / "converted")
    quantized = load(tmp_path / "float", quantization_config=FineGrainedFP8Config())
    quantized.save_pretrained(tmp_path / "quantized")
    for other in quantized, load(tmp_path / "converted"), load(tmp_path / "quantized"):
        assert_same(*[{key: x.float() for key, x in each.state_dict().items()} for each in (other, model)])
        assert distance(logits(other), logits(model)) < IN_BF16
    for folder in "converted", "quantized":
        state = load_file(tmp_path / folder / "model.safetensors")
        assert all((key + "_scale_inv" in state) == (x.dtype == E4M3) for key, x in state.items())


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_stock_loader_reads_a_converted_model(family, tmp_path):
    sizes = {"intermediate_size": HIDDEN, "moe_intermediate_size": HIDDEN}  # It takes whole blocks only.
    model = convert(tiny_model(family, **sizes), fp8=True, filter=lambda name, _: "k_proj" not in name)
    model.save_pretrained(tmp_path)
    wanted = convert(model, revert=True).state_dict()
    for enabled in False, True:
        enable_fp8(enabled)
        config = FineGrainedFP8Config(dequantize=True)
        assert_same(load(tmp_path, quantization_config=config).state_dict(), wanted)


@pytest.mark.parametrize("tied", [False, True])
def test_float_layers_load_when_the_config_does_not_list_them(tied, tmp_path):
    model = tiny_model("llama", tie_word_embeddings=tied)
    convert(model, fp8=True, filter=lambda name, _: "k_proj" not in name).save_pretrained(tmp_path)
    model.config.quantization_config["modules_to_not_convert"] = []
    model.config.save_pretrained(tmp_path)
    for loaded, wanted in (load(tmp_path), model), (AutoModel.from_pretrained(tmp_path), model.model):
        assert_same(*[{key: x.float().cpu() for key, x in each.state_dict().items()} for each in (loaded, wanted)])


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda model: convert(model.model.layers[0], fp8=True), id="a block"),
        pytest.param(lambda model: convert(model.model.layers[0].mlp.experts, fp8=True), id="experts"),
        pytest.param(lambda model: convert(model.lm_head, fp8=True), id="a tied head"),
        pytest.param(lambda model: convert(convert(model, fp8=True).model.layers[0].self_attn, revert=True), id="back"),
        pytest.param(
            lambda model: setattr(model, "lm_head", FP8Linear(*model.lm_head.weight.shape[::-1], False, **BF16)),
            id="a new layer",
        ),
    ],
)
def test_a_model_that_was_changed_in_part_reloads_as_it_is(change, tmp_path):
    change(model := tiny_model("qwen3_moe", tie_word_embeddings=True))
    model.save_pretrained(tmp_path)
    assert_same(*[{key: x.float() for key, x in each.state_dict().items()} for each in (load(tmp_path), model)])
    listed = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    for name, layer in model.named_modules():
        assert not isinstance(layer, torch.nn.Linear) or (name in listed) == (layer.weight.dtype != E4M3)


def test_a_new_head_on_an_fp8_checkpoint_is_a_float_layer_that_learns(tmp_path):
    convert(tiny_model("llama"), fp8=True).save_pretrained(tmp_path)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path, device_map=DEVICE)
    assert model.model.layers[0].mlp.up_proj.weight.dtype == E4M3
    model(token_ids()).logits.sum().backward()
    assert model.score.weight.grad.any()


def test_a_tied_head_that_is_quantised_alone_stays_untied(tmp_path):
    model = tiny_model("llama", tie_word_embeddings=True)
    convert(model.lm_head, fp8=True)
    convert(model, fp8=True).save_pretrained(tmp_path)
    model.tie_weights()
    assert model.lm_head.weight.dtype == E4M3
    assert_same(logits(load(tmp_path)), logits(model))


def test_a_loaded_model_dequantises(tmp_path):
    state = publish(tiny_model("qwen3_moe"), tmp_path)
    model = load(tmp_path).dequantize()
    assert not hasattr(model.config, "quantization_config")
    assert not any(isinstance(x, FP8Linear) for x in model.modules())
    up = "model.layers.0.mlp.experts.3.up_proj.weight"
    wanted = dequantize(state[up], state[up + "_scale_inv"], torch.bfloat16)
    assert_same(model.model.layers[0].mlp.experts.gate_up_proj[3, INNER:].cpu(), wanted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modules_to_not_convert": ["lm_head", "q_proj"]}, "q_proj.weight in FP8; expected floats"),
        ({"weight_block_size": [64, 64]}, r"weight_block_size is \[64, 64\]"),
        ({"edit": lambda state: state.pop(FIRST + "_scale_inv")}, "q_proj.weight but not its scale"),
        ({"edit": lambda state: state.update({FIRST + "_scale_inv": torch.ones(4, 4)})}, r"\[4, 4\]|mismatched"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(options, message, tmp_path):
    publish(tiny_model("llama"), tmp_path, **options)
    with pytest.raises((ValueError, RuntimeError), match=message):
        load(tmp_path)


def test_the_stock_fp8_experts_take_the_implementation():
    class Stock(finegrained_fp8.FP8Experts):
        pass

    config = tiny_config("qwen3_moe")
    config._experts_implementation = "dgjit"
    interface = finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS
    stock = use_experts_implementation(Stock, experts_interface=interface)(config, block_size=(128, 128))
    ours, inputs = Experts(EXPERTS, HIDDEN, INNER, **BF16, fp8=True), (randn(16, HIDDEN), *routing())
    for name, tensor in ours.state_dict().items():
        setattr(stock, name, torch.nn.Parameter(tensor))
    assert_same(stock(*inputs), ours(*inputs))


def test_a_block_diagonal_layer_multiplies_each_group_by_its_rows():
    layer, x = finegrained_fp8.FP8GroupedLinear(HIDDEN, 2 * INNER, 2, (128, 128)), randn(2, 8, 2, HIDDEN)
    weight = randn(2 * INNER, HIDDEN) * torch.linspace(0.1, 3, 2 * INNER, **BF16)[:, None]
    data, scale = quantize(weight, (128, 128))
    adopt(layer, _GroupedLinear)
    layer._store("weight", torch.nn.Parameter(data, requires_grad=False), scale)
    assert distance(layer(x), torch.einsum("btgk,gnk->btgn", x, weight.view(2, INNER, -1))) < ONE_FP8_PRODUCT
    twin = copy.copy(layer)
    twin._parameters = dict(layer._parameters)
    with pytest.raises(ValueError, match="not all the layers tied"):
        convert(torch.nn.Sequential(layer, twin), revert=True, filter=lambda name, _: name == "0")
