"""`convert`."""

import collections
import warnings
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..registrations.checks import FLOATS, check_dtype
from ..registrations.scales import FP8
from ._checkpoints import record_quantization
from ._classes import adopt, follows_class, is_adopted, release, set_class
from ._foreign_experts import AdoptedExperts, is_foreign_experts
from ._formulas import is_gated_mlp
from ._selection import adapter_layers, sensitive_layers
from ._storage import SCALE, Weights
from .experts import Experts
from .linear import AdoptedConv1D, FP8Linear, Linear
from .mlp import AdoptedMLP, GatedMLP, check_fp8

Filter = Callable[[str, nn.Module], bool]

_LINEARS = (nn.Linear, Linear, FP8Linear)


def _is_linear(module: nn.Module) -> bool:
    return type(module) in _LINEARS or _is_conv1d(module)


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, from transformers or already converted."""
    kind = type(module)
    return issubclass(kind, AdoptedConv1D) or (
        kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
    )


def _weights(layer: nn.Module) -> list[Tensor]:
    names = (
        ("weight",) if isinstance(layer, nn.Linear) or _is_conv1d(layer) else ("gate_up_proj", "up_proj", "down_proj")
    )
    return [getattr(layer, name) for name in names if getattr(layer, name, None) is not None]


def _is_layer(module: nn.Module) -> bool:
    """Whether it is a linear or an expert layer whose computation is known."""
    if type(module) in (Linear, FP8Linear, Experts) or (isinstance(module, Weights) and is_adopted(module)):
        return True
    if not _is_linear(module) and not is_foreign_experts(module):
        return False
    # Other libraries keep quantised weights in tensor subclasses.
    return all(
        weight.dtype in (*FLOATS, torch.float64) and type(weight).__module__.partition(".")[0] == "torch"
        for weight in _weights(module)
    )


def _is_mlp(module: nn.Module) -> bool:
    return isinstance(module, AdoptedMLP) or (not isinstance(module, GatedMLP) and is_gated_mlp(type(module).forward))


def _is_known(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule) and (_is_layer(module) or _is_mlp(module))


def _without_outside_ties(layers: set[nn.Module], holders: dict[int, list[nn.Module]]) -> set[nn.Module]:
    """The layers whose weights can be replaced, because every module that holds them is among the layers."""
    while True:
        free = {x for x in layers if all(layers.issuperset(holders[id(weight)]) for weight in _weights(x))}
        if free == layers:
            return free
        layers = free


def _check_replaceable(name: str, layer: nn.Module) -> None:
    for weight in _weights(layer):
        if type(weight) is not nn.Parameter or (weight.is_meta and hasattr(layer, "_hf_hook")):
            raise ValueError(
                f"the weight of {name or 'the model'} is sharded, offloaded or computed by a hook; expected a plain "
                "parameter. Convert the model first, or leave the layer out with the filter"
            )


def _set_layer(layer: Any, fp8: bool | str, revert: bool, shared: dict[int, Any]) -> None:
    if type(layer) is nn.Linear:
        set_class(layer, Linear)
    elif not isinstance(layer, Weights):
        adopt(layer, AdoptedConv1D if _is_conv1d(layer) else AdoptedExperts)
    if fp8 or revert:
        dequantizes = fp8 == "training" and layer._is_fp8()
        layer._set_fp8(fp8 is True, shared)
        if dequantizes:
            layer.weight.requires_grad_()
    if type(layer) not in _LINEARS:
        if fp8 == "training":
            layer.trains_in_fp8 = True
        elif revert and is_adopted(layer):
            vars(layer).pop("trains_in_fp8", None)
            release(layer)
    elif revert:
        layer._buffers.pop("weight" + SCALE, None)
        set_class(layer, nn.Linear)
    elif fp8:
        set_class(layer, FP8Linear)
        if fp8 == "training":
            layer.register_buffer("weight" + SCALE, None)


def convert[Model: nn.Module](
    model: Model,
    *,
    fp8: bool | Literal["training"] = False,
    filter: Filter | None = None,  # noqa: A002
    revert: bool = False,
) -> Model:
    """Make the linear layers, gated MLPs and expert layers of `model` run on the ops, in place, and return it.

    Each module stays the same object, with its name, children, hooks and mode. Parameters stay the same objects too,
    unless they are quantised or dequantised, which leaves them frozen except for training. Subclasses of
    `torch.nn.Linear` are left alone. GPT-2's `Conv1D` counts as a linear layer, but its weight is never quantised.

    Args:
        model: Any module, which may itself be a layer.
        fp8: False keeps each layer's precision. True quantises the weights for inference. "training" keeps the
            weights and runs the linear layers' products in FP8. Output heads, routers, layers whose weight another
            module reads, and layers tied to a module that is not quantised keep their precision.
        filter: Gets the name and the module of each candidate, and returns whether to change it.
        revert: Turn the layers back into the classes that they were, with FP8 weights dequantised.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    if filter is not None and not callable(filter):
        raise TypeError(f"filter is a {type(filter).__name__}; expected a function of a name and a module")
    check_fp8(fp8)
    if revert and fp8:
        raise ValueError(f"fp8 is {fp8!r}; expected False, since revert is True")

    known = {module: name for name, module in model.named_modules() if _is_known(module)}
    if not known and not revert:
        warnings.warn(
            "convert found no layer that it knows. It leaves alone subclasses of torch.nn.Linear, and scripted or "
            "exported modules",
            stacklevel=2,
        )
    adapters = set() if revert else adapter_layers(model)
    names = {
        module: name
        for module, name in known.items()
        if module not in adapters
        and (not revert or isinstance(module, (Weights, AdoptedMLP)))
        and (filter is None or filter(name, module))
    }
    if patched := [names.pop(module) for module in list(names) if not follows_class(module)]:
        warnings.warn(f"convert left {patched} alone, because their forward has been replaced", stacklevel=2)
    layers = [module for module in names if _is_layer(module)]

    holders = collections.defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            holders[id(parameter)].append(module)
    chosen = set(layers) - sensitive_layers(model) if fp8 else set(layers) if revert else set()
    if fp8 == "training":
        chosen = {layer for layer in chosen if _is_linear(layer)}
    elif fp8 and (turned := [layer for layer in layers if layer in chosen and _is_conv1d(layer)]):
        chosen.difference_update(turned)
        warnings.warn(
            f"convert did not quantise {len(turned)} Conv1D layers, such as {names[turned[0]]!r}, because their "
            "weights are transposed. They run on the ops in the precision that they had",
            stacklevel=2,
        )
    replaced = {x for x in chosen if any((weight.dtype in FP8) != (fp8 is True) for weight in _weights(x))}
    tied = replaced - _without_outside_ties(replaced, holders)
    if tied and fp8 is not True:
        raise ValueError(f"the filter takes {sorted(names[x] for x in tied)}, but not all the layers tied to them")
    for layer in chosen - tied if fp8 else ():
        for weight in _weights(layer):
            check_dtype(f"the weight of {names[layer] or 'the model'}", weight.dtype, (*FLOATS, *FP8))
    for layer in replaced - tied:
        _check_replaceable(names[layer], layer)

    # Only shared weights are remembered, so that each of the others is freed as soon as it is replaced.
    ties = [weight for layer in replaced for weight in _weights(layer) if len(holders[id(weight)]) > 1]
    shared: dict[int, Any] = dict.fromkeys(map(id, ties))
    try:
        for layer in layers:
            _set_layer(layer, fp8 if layer in chosen and layer not in tied else False, revert, shared)
    finally:
        record_quantization(model)
    for module in names.keys() - set(layers):
        if revert and is_adopted(module):
            release(module)
        elif not revert and not isinstance(module, AdoptedMLP):
            adopt(module, AdoptedMLP)
    return model
