"""The compile backend on models from transformers."""

import collections

import pytest
import torch
from torch._inductor import config
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_jit_ops.bench.architectures import settle_routing
from torch_jit_ops.integrations.compile import products, report
from torch_jit_ops.runtime import Target

from .support.backends import DEVICE, HAS_GPU
from .support.compare import assert_near
from .support.compiling import without_codegen
from .support.processes import QUICK_INDUCTOR

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_key_value_heads": 2}
# The configuration, and the calls of a forward without gradients.
MODELS = {
    "llama": (
        {"intermediate_size": 128, "num_key_value_heads": 2},
        {"gemm": 3, "gemm+residual": 2, "gated_linear+swiglu": 1},
    ),
    "gpt2": (
        {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0},
        {"gemm+bias": 1, "gemm+bias+residual": 2, "gemm+bias+gelu_tanh": 1},
    ),
    "bert": ({"intermediate_size": 128, **NO_DROPOUT}, {"gemm+bias": 3, "gemm+bias+residual": 2, "gemm+bias+gelu": 1}),
    "qwen3_moe": (EXPERTS, {"gemm": 4, "gemm+residual": 1, "grouped_gemm": 2}),
}


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(products, "target_of", lambda _: Target.named("sm_90"))


def compiled(function):
    return torch.compile(function, backend="dgjit", fullgraph=True)


def tiny(name):
    """PyTorch traces grouped products in bf16 only."""
    dtype = torch.bfloat16 if name == "qwen3_moe" else torch.float32
    settings = transformers.AutoConfig.for_model(
        name, **SIZES, **MODELS[name][0], initializer_range=0.1, use_cache=False
    )
    model = transformers.AutoModel.from_config(settings, dtype=dtype).to(DEVICE)
    with torch.no_grad():
        for bias in (x for name, x in model.named_parameters() if name.endswith("bias")):
            bias.normal_(std=0.1)
        if name == "qwen3_moe":
            settle_routing(model)
    ids = torch.randint(SIZES["vocab_size"], (2, 8)).to(DEVICE)
    return model, lambda: model(ids).last_hidden_state, 2.0**-5 if dtype == torch.bfloat16 else 2.0**-15


def forward_products(found):
    """Without the rotary embedding's outer product. Some releases mask the experts' product before its activation.

    Attention is left out too. It is two plain products where no fused kernel takes its mask, as BERT's on a GPU.
    """
    calls = collections.Counter(found.calls(0))
    if not any("_scaled_dot_product" in str(node.target) for node in found.graphs[0].nodes):
        calls["gemm"] -= 2
    calls["grouped_gemm"] += calls.pop("grouped_gemm+swiglu", 0)
    return {name: count for name, count in calls.items() if count and name != "aten.bmm"}


@pytest.mark.parametrize("name", MODELS)
def test_inference(name):
    model, forward, precision = tiny(name)
    model.eval()
    with torch.no_grad(), without_codegen() as found:
        assert_near(compiled(forward)(), forward(), precision)
    assert forward_products(found) == MODELS[name][1]
    assert name == "gpt2" or 3 in found.families()


def test_inference_with_unfused_attention():
    with sdpa_kernel(SDPBackend.MATH):
        test_inference("bert")


def gradients_of(model, result):
    grad = torch.linspace(-1, 1, result.numel(), device=DEVICE).view(result.shape).sin().to(result.dtype)
    found = torch.autograd.grad(result, list(model.parameters()), grad, allow_unused=True, materialize_grads=True)
    return torch.cat([x.flatten() for x in found])


@pytest.mark.parametrize("name", MODELS)
def test_training(name):
    model, forward, precision = tiny(name)
    with without_codegen() as found:
        result, wanted = compiled(forward)(), forward()
        assert_near(result, wanted, precision)
        assert_near(gradients_of(model, result), gradients_of(model, wanted), precision)
    assert name == "qwen3_moe" or sum(count for call, count in found.calls(0).items() if "saving" in call) == 1
    assert not [call for call in forward_products(found) if call.startswith("aten")]
    assert not [call for call in found.calls(1) if call.startswith("aten")]


def test_llama_fuses_the_backward_of_its_gate():
    model, forward, _ = tiny("llama")
    model.bfloat16()
    with without_codegen() as found:
        assert_near(gradients_of(model, compiled(forward)()), gradients_of(model, forward()), 2.0**-5)
    assert found.calls(1)["_gate_gradients"] == 1


def test_llama_trains_under_autocast_through_inductor():
    model, forward, _ = tiny("llama")
    torch.compiler.reset()
    with config.patch(QUICK_INDUCTOR), report() as found:
        with torch.autocast(DEVICE, torch.bfloat16):
            result, wanted = compiled(forward)(), forward()
        assert result.dtype == wanted.dtype
        assert_near(result, wanted, 2.0**-5)
        assert_near(gradients_of(model, result), gradients_of(model, wanted), 2.0**-5)
    assert "gated_linear" in [each.outcome for each in found.decisions]


@pytest.mark.skipif(HAS_GPU, reason="downloads a model, and is about the CPU")
def test_a_pretrained_model_keeps_its_logits():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    ids = transformers.AutoTokenizer.from_pretrained(name)("One, two, three, four,", return_tensors="pt").input_ids
    with torch.no_grad(), without_codegen() as found:
        logits = compiled(model)(ids, use_cache=False).logits
        assert_near(logits, model(ids, use_cache=False).logits, 2.0**-15)
    assert found.calls() == {"gemm+bias": 6, "gemm+bias+residual": 12, "gemm+bias+gelu_tanh": 6, "gemm": 1}
