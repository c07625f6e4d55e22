"""`experts_implementation="dgjit"` and `convert` on transformers' models, against their eager code."""

import copy
import importlib
import inspect
import pickle
import types

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

import torch_jit_ops.integrations.transformers  # noqa: F401  Registers "dgjit".
from torch_jit_ops.nn import convert
from torch_jit_ops.nn._fusing import activation_of
from torch_jit_ops.registrations.activations import POINTWISE

from .support.backends import HAS_GPU
from .support.compare import assert_same, gradients
from .support.layers import (
    BF16,
    EXPERTS,
    FP8_NETWORK,
    HIDDEN,
    IN_BF16,
    IN_FP32,
    INNER,
    counted,
    distance,
    needs_fp8,
    randn,
    routing,
)
from .support.models import generate, logits, tiny_config, tiny_model, token_ids

MIXTURES = ["qwen3_moe", "qwen2_moe", "mixtral", "gpt_oss", "deepseek_v3", "glm4_moe", "olmoe", "granitemoe"]
DENSE = {"llama": 1, "mistral": 1, "qwen2": 1, "qwen3": 1, "gemma2": 1, "olmo2": 1, "phi3": 0, "gpt_neox": 0}


@pytest.mark.parametrize("family", MIXTURES)
def test_expert_models_take_one_moe_call(family):
    model = tiny_model(family, torch.float32, num_experts_per_tok=2)
    wanted = logits(model)
    model.set_experts_implementation("dgjit")
    with counted() as calls:
        assert distance(logits(model), wanted) < IN_FP32
    assert calls["moe"] == 1


def test_generate_keeps_the_implementation_while_decoding():
    model = tiny_model("qwen3_moe", experts="dgjit")
    with counted() as calls:
        generate(model)
    assert calls["moe"] == 3


@pytest.mark.skipif(HAS_GPU, reason="is about the model, and needs no kernel")
def test_an_fp8_mixture_is_close_to_the_original_when_routed_like_it():
    stock, routes = tiny_model("phimoe", num_experts_per_tok=2), []
    model = convert(copy.deepcopy(stock), fp8=True)
    stock.model.layers[0].mlp.router.register_forward_hook(lambda _, __, result: routes.append(result))
    model.model.layers[0].mlp.router.register_forward_hook(lambda *_: routes[0])
    wanted = logits(stock)
    assert distance(logits(model), wanted) < FP8_NETWORK


@needs_fp8
@pytest.mark.parametrize(("fp8", "op", "bound"), [(False, "gemm", IN_BF16), ("training", "fp8_linear", FP8_NETWORK)])
def test_conv1d_layers_convert_and_keep_their_state_dict(fp8, op, bound):
    stock = tiny_model("gpt2")
    model, before = convert(copy.deepcopy(stock), fp8=fp8), logits(stock)
    with counted() as calls:
        assert distance(logits(model), before) < bound
    assert (calls[op], calls["aten.addmm"]) == (4 + (op == "gemm"), 0)  # The head is a `gemm` too.
    found, wanted = [gradients(m(token_ids()).logits, dict(m.named_parameters())) for m in (model, stock)]
    assert all(distance(found[name], wanted[name]) < bound for name in wanted if name.endswith("weight"))
    assert_same(model.state_dict(), stock.state_dict())
    assert_same(logits(pickle.loads(pickle.dumps(model))), logits(model))
    convert(model, revert=True)
    assert [(type(x), set(vars(x))) for x in model.modules()] == [(type(x), set(vars(x))) for x in stock.modules()]


def test_convert_says_that_it_does_not_quantise_conv1d():
    model = tiny_model("gpt2")
    with pytest.warns(UserWarning, match="not quantise 4 Conv1D layers, such as 'transformer.h.0.attn.c_attn'"):
        convert(model, fp8=True)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert not hasattr(model.config, "quantization_config")
    with counted() as calls:
        logits(model)
    assert calls["gemm"] == 5


@needs_fp8
@pytest.mark.parametrize("family", [*DENSE, *MIXTURES])
def test_convert_matches_eager_in_16_bits_and_fp8(family):
    model = tiny_model(family)
    wanted, kinds = logits(model), [type(x) for x in model.modules()]
    for fp8, bound in (False, IN_BF16), (True, FP8_NETWORK):
        with counted() as calls:
            assert distance(logits(convert(model, fp8=fp8)), wanted) < bound
        assert calls["aten.mm"] + calls["aten.addmm"] <= (family in MIXTURES)  # Only a router is left.
        assert calls["moe"] == (family in MIXTURES)
        assert calls["gated_linear"] == DENSE.get(family, family in ("qwen2_moe", "deepseek_v3", "glm4_moe"))
    assert calls["fp8_linear"] >= 2
    assert model.get_output_embeddings().weight.dtype == torch.bfloat16
    assert distance(logits(convert(model, revert=True)), wanted) < FP8_NETWORK
    assert [type(x) for x in model.modules()] == kinds
    assert not hasattr(model.config, "quantization_config")


def _stock(family, name, **changes):
    config = tiny_config("qwen3_moe", **changes)
    config._experts_implementation = "eager"
    return getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)(config)


def _custom(gate, **layout):
    """Experts with another gate. transformers' batched products are their reference."""

    @use_experts_implementation(**layout)
    class Custom(torch.nn.Module):
        _apply_gate = gate

        def __init__(self, config):
            super().__init__()
            self.num_experts, self.limit, self.act_fn = EXPERTS, 0.5, torch.nn.SiLU()
            for name, shape in ("gate_up_proj", (2 * INNER, HIDDEN)), ("down_proj", (HIDDEN, INNER)):
                shape = shape[::-1] if layout.get("is_transposed") else shape
                setattr(self, name, torch.nn.Parameter(torch.empty(EXPERTS, *shape)))

    return Custom(types.SimpleNamespace(_experts_implementation="batched_mm"))


def _up_first(self, both):
    up, gate = both.chunk(2, dim=-1)
    return self.act_fn(gate) * up


def _clamped_after(self, both):
    gate, up = both.chunk(2, dim=-1)
    return self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


def _clamped_on_one_side(self, both):
    gate, up = both.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=self.limit)) * up.clamp(max=self.limit)


def _hooked():
    experts = _stock("qwen3_moe", "Qwen3MoeExperts")
    experts.act_fn.register_forward_hook(lambda _, __, y: 2 * y)
    return experts


CLAMPED = {"swiglu_limit": 0.5, "swiglu_alpha": 1.702}
GATES = {
    "gpt-oss": (lambda: _stock("gpt_oss", "GptOssExperts", **CLAMPED), True),
    "clamped": (lambda: _stock("deepseek_v4", "DeepseekV4Experts", **CLAMPED), True),
    "clamped after": (lambda: _custom(_clamped_after), True),
    "not gated": (lambda: _stock("nemotron_h", "NemotronHExperts", mlp_hidden_act="relu2", **NEMOTRON), True),
    "unknown activation": (lambda: _stock("qwen3_moe", "Qwen3MoeExperts", hidden_act="mish"), False),
    "hooked activation": (_hooked, False),
    "up first": (lambda: _custom(_up_first, is_transposed=True), False),
    "clamped on one side": (lambda: _custom(_clamped_on_one_side), False),
}
NEMOTRON = {"n_routed_experts": EXPERTS, "moe_latent_size": None}


def _filled(name):
    experts = GATES[name][0]().to(**BF16)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.2 if name == "gpt-oss" else 0.06)  # Large enough to be clamped.
    return experts


@needs_fp8
@pytest.mark.parametrize("name", GATES)
def test_any_gate_gets_the_right_answer(name):
    stock, inputs = _filled(name), (randn(16, HIDDEN), *routing())
    ours = copy.deepcopy(stock)
    ours.config._experts_implementation = "dgjit"
    with torch.no_grad():
        wanted = stock(*inputs)
        for bound in IN_BF16, FP8_NETWORK:
            with counted() as calls:
                assert distance(ours(*inputs), wanted) < bound
            assert (calls["moe"], calls["grouped_gemm"]) == ((1, 0) if GATES[name][1] else (0, 2))
            convert(ours, fp8=True)


@pytest.mark.skipif(
    "has_post_expert_norm" not in inspect.signature(use_experts_implementation).parameters, reason="a later feature"
)
def test_a_norm_after_each_expert_gets_the_right_rows():
    stock, inputs = _filled("clamped after"), (randn(16, HIDDEN), *routing())
    stock.has_post_expert_norm, stock._apply_post_expert_norm = True, lambda rows, ids: rows * (1 + ids[:, None])
    with torch.no_grad():
        assert distance(convert(copy.deepcopy(stock))(*inputs), stock(*inputs)) < IN_BF16


@pytest.mark.parametrize("name", ["gpt-oss", "up first"])
def test_gradients_match_and_remote_experts_add_nothing(name):
    """In fp32, since a value that bf16 rounds across a clamp's limit changes its gradient altogether."""
    stock, x, (ids, shares) = _filled(name).float(), randn(16, HIDDEN).float().requires_grad_(), routing()
    ours, remote = convert(copy.deepcopy(stock)), ids == 1
    results = ours(x, ids.masked_fill(remote, EXPERTS), shares), stock(x, ids, shares.masked_fill(remote, 0))
    assert distance(*results) < IN_FP32
    found, wanted = [gradients(y, dict(m.named_parameters(), x=x)) for y, m in zip(results, (ours, stock), strict=True)]
    assert all(distance(found[key], wanted[key]) < IN_FP32 for key in wanted)


@pytest.mark.parametrize("name", ["gpt-oss", "clamped", "up first"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_experts_compile_as_one_graph_on_their_first_call(name, dynamic):
    torch.compiler.reset()
    experts, inputs = _filled(name), (randn(16, HIDDEN), *routing())
    experts.config._experts_implementation = "dgjit"
    with torch.no_grad():
        result = torch.compile(experts, fullgraph=True, dynamic=dynamic, backend="aot_eager")(*inputs)
        assert_same(result, experts(*inputs))


@needs_fp8
def test_a_converted_model_compiles_as_one_graph():
    torch.compiler.reset()
    model = convert(tiny_model("qwen2_moe"), fp8=True)
    assert distance(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model)) < IN_BF16


def test_every_recognised_activation_is_the_one_that_it_is_taken_for():
    x = torch.linspace(-12, 12, 999, dtype=torch.float64)
    names = {name: activation_of(ACT2FN[name]) for name in ACT2FN if name != "xielu"}
    assert {"silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu2"} <= {x for x in names if names[x]}
    for name, ours in names.items():
        if ours:
            torch.testing.assert_close(POINTWISE[ours].apply(x), ACT2FN[name](x), rtol=0, atol=1e-9)


def test_a_training_step_gives_the_same_gradients():
    stock = tiny_model("qwen2_moe")
    models = convert(copy.deepcopy(stock)), stock
    found, wanted = [gradients(m(token_ids()).logits, dict(m.named_parameters())) for m in models]
    assert distance(*[torch.cat([x.flatten() for x in each.values()]) for each in (found, wanted)]) < IN_BF16


@pytest.mark.skipif(HAS_GPU, reason="downloads a model, and compares on the CPU")
def test_a_pretrained_model_keeps_its_logits():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)("The capital of France is Paris, and the capital of Italy is").input_ids
    steps = (lambda model: model, convert, lambda model: convert(model, fp8=True))
    with torch.no_grad():
        wanted, same, fp8 = [step(model)(torch.tensor([ids])).logits[0] for step in steps]
    assert distance(same, wanted) < IN_FP32
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert fp8[-1].argmax() == wanted[-1].argmax()
    divergence = (wanted.softmax(-1) * (wanted.log_softmax(-1) - fp8.log_softmax(-1))).sum(-1)
    assert 0 < divergence.mean() < 0.05
