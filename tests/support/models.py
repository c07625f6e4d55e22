"""Tiny transformers models with random weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from .backends import DEVICE
from .layers import EXPERTS, HIDDEN, INNER

SIZES = {
    "vocab_size": HIDDEN,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "num_hidden_layers": 1,
    "hidden_size": HIDDEN,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "initializer_range": 0.05,
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], INNER),
    # Every token takes every expert, so that rounding cannot change the routing.
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"], EXPERTS),
    "first_k_dense_replace": 0,
    "n_group": 1,
    "topk_group": 1,
}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 64}
_SPECIAL = {
    "deepseek_v3": _LATENT | {"head_dim": 32, "initializer_range": 0.02},
    "llama4_text": {"intermediate_size_mlp": INNER},
}


def tiny_config(family, **changes):
    known = AutoConfig.for_model(family)
    sizes = {name: size for name, size in SIZES.items() if hasattr(known, name)}
    return AutoConfig.for_model(family, **sizes | _SPECIAL.get(family, {}) | changes)


def tiny_model(family, dtype=torch.bfloat16, experts="eager", **changes):
    config = tiny_config(family, **changes)
    model = AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation="eager", experts_implementation=experts
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
    return model.to(DEVICE).eval()


def token_ids():
    return torch.randint(3, HIDDEN, (2, 8), generator=torch.Generator().manual_seed(0)).to(DEVICE)


@torch.no_grad()
def logits(model):
    return model(token_ids(), use_cache=False).logits


def generate(model):
    ids = token_ids()
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)
