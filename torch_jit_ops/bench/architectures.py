"""Models from transformers, a few layers deep, with random weights and no output head."""

import copy
import importlib
from typing import Any

import torch

VOCABULARY = 4096
CONFIGURATIONS: dict[str, dict[str, Any]] = {
    "llama": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8},
    "qwen3_moe": {
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "gpt2": {"hidden_size": 768, "num_attention_heads": 12, "bos_token_id": 0, "eos_token_id": 0},
    "bert": {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072},
}


def transformers() -> Any:
    return importlib.import_module("transformers")


def settle_routing(model: Any) -> None:
    """Give each token random experts that no rounding can change, so that two results can be compared.

    The routers read the first channels alone. These hold a shuffled ladder for each token, and no layer writes them.
    """
    count, embedding = model.config.num_experts, model.get_input_embeddings().weight
    order = torch.rand(len(embedding), count, device=embedding.device).argsort()
    embedding[:, :count] = torch.linspace(-1, 1, count, device=embedding.device)[order]
    for layer in model.layers:
        layer.self_attn.o_proj.weight[:count] = layer.mlp.experts.down_proj[:, :count] = 0
        layer.mlp.gate.weight.zero_()[torch.arange(count), torch.randperm(count)] = 1


def build(name: str, layers: int, dtype: torch.dtype, device: str, **sizes: Any) -> Any:
    """Products and embeddings are about 1 in size, so that every part shows in the result. Dropout is off."""
    settings = CONFIGURATIONS[name] | sizes
    settings |= {"num_hidden_layers": layers, "initializer_range": settings["hidden_size"] ** -0.5}
    config = transformers().AutoConfig.for_model(name, vocab_size=VOCABULARY, max_position_embeddings=4096, **settings)
    with torch.device(device), torch.no_grad():
        model = transformers().AutoModel.from_config(config, dtype=dtype).eval()
        model.get_input_embeddings().weight.normal_()
        if name == "qwen3_moe":
            settle_routing(model)
    return model


def with_experts(model: Any, implementation: str) -> Any:
    """The same weights under another implementation of the expert layers."""
    importlib.import_module("..integrations.transformers", __package__)
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    twin.set_experts_implementation(implementation)
    return twin
