"""LoRA through peft, over converted models."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from torch_jit_ops.nn import FP8Linear, convert

from .support.compare import gradients
from .support.layers import E4M3, FP8_NETWORK, IN_BF16, counted, distance, needs_fp8
from .support.models import logits, tiny_model, token_ids

pytestmark = needs_fp8

TARGETS = {
    "llama": {"target_modules": "all-linear"},
    "qwen3_moe": {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
}


def adapted(model, family="llama", **options):
    """Both factors are random, so that each has a gradient from the first step."""
    model = get_peft_model(model, LoraConfig(r=4, **TARGETS[family], **options))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in adapters(model).values():
            parameter.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model


def adapters(model):
    return {name: x for name, x in model.named_parameters() if "lora_" in name}


@pytest.mark.parametrize("first", ["convert", "peft"])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("family", TARGETS)
def test_every_adapter_gets_its_gradient(family, fp8, first):
    base = tiny_model(family)
    stock = adapted(copy.deepcopy(base), family)
    model = adapted(convert(base, fp8=fp8), family) if first == "convert" else convert(adapted(base, family), fp8=fp8)
    with counted() as calls:
        result = model(token_ids()).logits
    assert calls["fp8_linear" if fp8 else "gemm"] >= 4
    assert fp8 == any(x.dtype == E4M3 for name, x in model.named_parameters() if "mlp" in name)
    assert {name for name, x in model.named_parameters() if x.requires_grad} == set(adapters(stock))
    found, wanted = gradients(result, adapters(model)), gradients(stock(token_ids()).logits, adapters(stock))
    assert len(wanted) == (14 if family == "llama" else 6)
    # A gradient has been through the network twice.
    assert all(distance(found[name], wanted[name]) < 2 * (FP8_NETWORK if fp8 else IN_BF16) for name in wanted)


def test_adapters_over_fp8_start_unrounded_and_learn():
    model = get_peft_model(convert(tiny_model("llama"), fp8=True), LoraConfig(r=4, **TARGETS["llama"]))
    before = copy.deepcopy(adapters(model))
    assert all(not torch.equal(x, x.to(E4M3).float()) for name, x in before.items() if "lora_A" in name)
    optimizer, losses = torch.optim.Adam(adapters(model).values(), 0.01), []
    for _ in range(4):
        losses.append(model(token_ids(), labels=token_ids()).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    assert all(not torch.equal(x, before[name]) for name, x in adapters(model).items())


@pytest.mark.parametrize("family", TARGETS)
def test_a_reverted_model_merges(family):
    model = adapted(convert(tiny_model(family), fp8=True), family)
    in_fp8 = logits(model)
    unmerged = logits(convert(model, revert=True))
    merged = model.merge_and_unload()
    assert not any(isinstance(x, FP8Linear) for x in merged.modules())
    assert distance(unmerged, in_fp8) < FP8_NETWORK
    assert distance(logits(merged), unmerged) < IN_BF16


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("family", TARGETS)
def test_merging_into_fp8_data_raises(family, safe_merge):
    model = adapted(convert(tiny_model(family), fp8=True), family)
    with pytest.raises(RuntimeError, match=r"(?i)float8"):
        model.merge_and_unload(safe_merge=safe_merge)


def test_dora_over_fp8_data_raises():
    with pytest.raises(RuntimeError, match=r"(?i)float8"):
        logits(adapted(convert(tiny_model("llama"), fp8=True), use_dora=True))


def test_modules_that_peft_trains_whole_are_not_frozen():
    stock = adapted(tiny_model("llama"), modules_to_save=["lm_head", "mlp"])
    model = convert(copy.deepcopy(stock), fp8=True)
    learning = [{name for name, x in each.named_parameters() if x.requires_grad} for each in (model, stock)]
    assert learning[0] == learning[1]
    assert model.lm_head.original_module.weight.dtype == torch.bfloat16
    assert any(x.dtype == E4M3 for x in model.parameters())


def test_reverting_reaches_the_copies_that_peft_has_made():
    model = convert(adapted(convert(tiny_model("llama"), fp8=True), modules_to_save=["mlp"]), revert=True)
    assert not any(x.dtype == E4M3 for x in model.parameters())
