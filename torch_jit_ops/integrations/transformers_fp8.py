"""The quantizer through which transformers loads block-FP8 checkpoints into our layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import finegrained_fp8 as stock
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import get_module_from_name, should_convert_module

from .. import ops
from ..nn import FP8Linear, Linear, convert
from ..nn._calls import is_plain_fp32
from ..nn._checkpoints import record_quantization
from ..nn._classes import adopt, set_class
from ..nn._foreign_experts import AdoptedExperts, is_foreign_experts
from ..nn._selection import sensitive_layers
from ..nn._storage import SCALE, Weights, scale_by_rows
from ..registrations.scales import FP8
from .transformers_stored import Stored

_STOCK_WAY = "Load it with FineGrainedFP8Config(dequantize=True), or with transformers' own kernels"


def check_block_size(block_size: Sequence[int] | None) -> None:
    if block_size is not None and (block_size[0] not in (1, 128) or block_size[1] != 128):
        raise ValueError(f"weight_block_size is {block_size}; expected [128, 128], [1, 128] or None. {_STOCK_WAY}")


class _GroupedLinear(Weights):
    """A block-diagonal layer: each of the `n_groups` runs of the weight's rows has its own slice of the input."""

    def forward(self: Any, x: Tensor) -> Tensor:
        groups, weight = self.n_groups, self.weight
        rows = x.movedim(-2, 0).reshape(-1, x.shape[-1])
        ends = torch.arange(1, groups + 1, device=x.device) * (rows.shape[0] // groups)
        scale = None
        if weight.dtype in FP8:
            rows = rows.bfloat16() if is_plain_fp32(rows) else rows
            scale = scale_by_rows(self.weight_scale_inv, weight.shape[0], groups)
            if scale.dim():
                scale = (scale if scale.shape[0] == 1 else scale.unflatten(0, (groups, -1))).mT
        bias = None if self.bias is None else self.bias.view(groups, -1)
        result = ops.grouped_gemm(rows, weight.unflatten(0, (groups, -1)).mT, ends, None, scale, bias)
        return result.view(groups, *x.shape[:-2], result.shape[-1]).movedim(0, -2).to(x.dtype)


class _Quantize(stock.Fp8Quantize):
    """Quantises a float checkpoint while it loads. Unlike the stock one, it takes partial blocks."""

    def convert(self, input_dict: Any, **context: Any) -> dict[str, Tensor]:
        result: dict[str, Tensor] = {}
        for key, value in input_dict.items():
            layer, name = get_module_from_name(context["model"], key)
            result[key], result[key + SCALE] = layer._quantized(name, value[0] if isinstance(value, list) else value)
        return result


def _fp8_layers(model: nn.Module) -> dict[str, Weights]:
    return {name: x for name, x in model.named_modules() if isinstance(x, Weights) and "compute_dtype" in vars(x)}


def _expect_fp8(experts: Weights, block_size: Sequence[int] | None) -> None:
    """Give experts on the meta device the placeholders that the checkpoint will fill."""
    experts._set_fp8(True)
    for name, parts in experts._weight_parts().items():
        weight, scale = getattr(experts, name), getattr(experts, name + SCALE)
        if block_size is None:
            experts._store(name, weight, scale.new_empty(weight.shape[0], parts, 1))
        elif block_size[0] == 1:
            experts._store(name, weight, scale.new_empty(*weight.shape[:2], scale.shape[2]))


def _settle(path: str, layer: Weights, name: str) -> None:
    """Check what the loader has put in place, which it does not, and freeze it."""
    weight, scale = getattr(layer, name), getattr(layer, name + SCALE)
    if weight.itemsize > 1 and not hasattr(scale, "_is_hf_initialized"):  # Stored in 16 bits, and loaded so.
        layer._store(name, weight, None)
        return
    if weight.dtype not in FP8:
        raise ValueError(f"{path}.{name} is {weight.dtype} beside a scale; expected FP8 data. {_STOCK_WAY}")
    if hasattr(weight, "_is_hf_initialized") and not hasattr(scale, "_is_hf_initialized") and not scale.is_meta:
        raise ValueError(
            f"the checkpoint has {path}.{name} but not its scale; expected {path}.{name}{SCALE}, or the layer "
            "among the modules_to_not_convert of its quantization_config"
        )
    weight.requires_grad_(False)
    scale.requires_grad_(False)
    if type(scale) is nn.Parameter and type(weight) is nn.Parameter and not scale.is_meta:  # Not sharded or offloaded.
        stored = scale.data.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale.data
        layer._store(name, weight, layer._checked_scale(name, f"{path}.{name}{SCALE}", weight, stored))


class FP8Quantizer(FineGrainedFP8HfQuantizer):
    """With `dequantize=True`, or on a GPU without FP8, it is the stock quantizer."""

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        config = self.quantization_config
        if torch.cuda.is_available():
            super().validate_environment(*args, **kwargs)  # Without a GPU it would turn to dequantising.
        if config.dequantize:
            return
        check_block_size(config.weight_block_size)
        settings = tuple(config.weight_block_size or ()), config.scale_fmt, config.activation_scheme
        if not self.pre_quantized and settings != ((128, 128), "float", "dynamic"):
            raise ValueError(f"a float checkpoint cannot be quantised with {settings}; expected the default settings")

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if self.quantization_config.dequantize:
            super()._process_model_before_weight_loading(model, **kwargs)
            return
        for config in (self.quantization_config, model.config.get_text_config()):
            if getattr(config, "expert_dtype", None) == "fp4":
                raise ValueError(f"expert_dtype is 'fp4'; expected FP8 experts. {_STOCK_WAY}")
        dtype = next(parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
        # The stock replacement would drop each expert module's own gate, biases and layout, so it does not see them.
        hidden = {name: module for name, module in model.named_modules() if is_foreign_experts(module)}
        if not self.pre_quantized:
            kept = {module for module in sensitive_layers(model) if type(module) is nn.Linear}
            hidden |= {name: x for name, x in model.named_modules() if x in kept or name.endswith(".experts")}
        stored = Stored(model, (kwargs.get("checkpoint_files") or ()) if self.pre_quantized else ())
        restored = hidden | stored.float_layers()
        slots = {name: get_module_from_name(model, name) for name in restored}
        for parent, key in map(slots.__getitem__, hidden):
            parent._modules[key] = None
        try:
            super()._process_model_before_weight_loading(model, **kwargs)
        finally:
            for name, (parent, key) in slots.items():
                parent._modules[key] = restored[name]
        for name, module in model.named_modules():
            if type(module) is stock.FP8Linear:
                set_class(module, FP8Linear)
            elif type(module) is stock.FP8GroupedLinear:
                adopt(module, _GroupedLinear)
            elif is_foreign_experts(module) and should_convert_module(name, self.modules_to_not_convert):
                adopt(module, AdoptedExperts)
                _expect_fp8(module, self.quantization_config.weight_block_size)
                module._hf_quantized_needs_local_tp = True
            else:
                continue
            module.compute_dtype = dtype
            # The loader shards and offloads only parameters, and casts what it reads to the placeholder's dtype.
            for key in module._weight_parts():
                setattr(module, key + SCALE, nn.Parameter(getattr(module, key + SCALE).float()))
                if not self.pre_quantized:
                    setattr(module, key, nn.Parameter(getattr(module, key).to(dtype)))
        stored.check_fp8_is_expected()
        convert(model)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        layer, name = get_module_from_name(model, param_name)
        is_fp8 = isinstance(layer, Weights) and "compute_dtype" in vars(layer)
        return not self.pre_quantized and is_fp8 and name in layer._weight_parts()

    def get_quantize_ops(self) -> Any:
        return _Quantize(self)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for path, layer in _fp8_layers(model).items():
            for name in layer._weight_parts():
                _settle(path, layer, name)
            if not layer._is_fp8():
                del layer.compute_dtype
                if type(layer) is FP8Linear:
                    set_class(layer, Linear)
        if not self.quantization_config.dequantize:
            record_quantization(model)
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for layer in _fp8_layers(model).values():
            layer.compute_dtype = dtype or layer.compute_dtype
        return convert(model, revert=True)

    @property
    def is_trainable(self) -> bool:
        """Adapters can be trained around the frozen layers."""
        return True
