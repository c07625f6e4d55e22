"""Keeps the config of a transformers model true, so that FP8 data is never saved as if it needed no scales."""

import functools
from typing import Any

from torch import nn

from ..registrations.scales import FP8
from ._foreign_experts import AdoptedExperts, is_foreign_experts
from ._storage import SCALE, Weights


def _has_fp8(module: nn.Module, recurse: bool) -> bool:
    return any(parameter.dtype in FP8 for parameter in module.parameters(recurse))


def _float_layers(model: nn.Module) -> list[str]:
    """The modules that a loader would take for FP8 ones, but that are not."""
    layers = {
        name.replace(".base_layer", ""): _has_fp8(module, False)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, (nn.Linear, AdoptedExperts)) or is_foreign_experts(module) or name.endswith(".experts")
    }
    # The loader takes each name for a prefix.
    quantized = [name for name, fp8 in layers.items() if fp8]
    return [name + "$" * any(x.startswith(name) for x in quantized) for name, fp8 in layers.items() if not fp8]


def _split_scales_too(model: Any) -> None:
    """`save_pretrained` splits stacked experts into a weight for each, and has to do the same to their scales."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, WeightConverter

    if not hasattr(WeightConverter, "copy"):  # In these releases the rule for a weight also matches its scale.
        return
    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = [x for x in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(x, PrefixChange)]
    converters: list[Any] = [rule for rule in rules if isinstance(rule, WeightConverter)]
    known = [rule._original_target_patterns for rule in converters]
    model._weight_conversions = list(rules)
    for rule in converters:
        sources, targets = [
            [pattern.removesuffix("$") + SCALE for pattern in patterns]
            for patterns in (rule._original_source_patterns, rule._original_target_patterns)
        ]
        if targets not in known and "experts" in targets[0] and all(x.endswith(".weight" + SCALE) for x in sources):
            copy = rule.copy(sources, targets, operations=list(rule.operations))
            model._weight_conversions.insert(model._weight_conversions.index(rule) + 1, copy)


def _record_untied_head(model: Any) -> None:
    """A head that was quantised alone has left its embedding, and loading must not tie the two again."""
    tied = getattr(model, "all_tied_weights_keys", {})
    if len(tied) == 1:  # With more ties, the one flag stands for the others too.
        ((head, embedding),) = tied.items()
        dtypes = {name: x.dtype for name, x in model.named_parameters(remove_duplicate=False)}
        if dtypes.get(head) in FP8 and dtypes.get(embedding) not in FP8:
            model.config.tie_word_embeddings = False
            tied.clear()


def record_quantization(model: nn.Module) -> None:
    """Describe the FP8 layers in the `quantization_config` of the outermost transformers models."""
    if "config" not in vars(model) or not hasattr(model, "save_pretrained"):
        for child in model.children():
            record_quantization(child)
        return
    config: Any = model.config
    known = getattr(config, "quantization_config", None)
    settings = known if isinstance(known, dict) else vars(known) if known is not None else None
    if settings is not None and settings.get("quant_method") != "fp8":
        return
    if _has_fp8(model, True):
        if settings is None:
            settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
            config.quantization_config = settings
        settings["modules_to_not_convert"] = _float_layers(model)
        _record_untied_head(model)
        if any(isinstance(module, AdoptedExperts) for module in model.modules()):
            _split_scales_too(model)
    elif "hf_quantizer" in vars(model):
        vars(model)["hf_quantizer"].remove_quantization_config(model)
    elif settings is not None:
        del config.quantization_config


def record_when_saving(modeling_utils: Any) -> None:
    """A layer that is converted or replaced alone cannot reach its model's config, so `save_pretrained` looks again."""
    save = modeling_utils.PreTrainedModel.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(module, Weights) for module in self.modules()):
            record_quantization(self)
        return save(self, *args, **kwargs)

    modeling_utils.PreTrainedModel.save_pretrained = save_pretrained
