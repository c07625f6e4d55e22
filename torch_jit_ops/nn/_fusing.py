"""What a fused call has to know about the modules that it skips."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn import functional
from torch.nn.modules import module as _modules

_LIBRARIES = ("torch.nn.modules.activation", "transformers.activations")
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
}


def is_hooked(module: nn.Module) -> bool:
    """Whether calling the module runs anything but its class's `forward`, apart from global hooks."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def has_global_hooks() -> bool:
    if _modules._global_forward_hooks or _modules._global_backward_hooks or _modules._global_backward_pre_hooks:
        return True
    if not _modules._global_forward_pre_hooks:
        return False
    # `warmup` has one, and must see the calls that the model makes without it.
    hooks = _modules._global_forward_pre_hooks.values()
    return any(not getattr(hook, "__module__", "").startswith("torch_jit_ops.") for hook in hooks)


def activation_of(function: Callable[..., Any] | None) -> str | None:
    """The ops' name for an activation, or None if it is unknown or if a hook would miss its call."""
    if not isinstance(function, nn.Module):
        return "silu" if function is functional.silu else "gelu" if function is functional.gelu else None
    kind = type(function)
    if kind.__module__ not in _LIBRARIES or is_hooked(function) or has_global_hooks():
        return None
    if kind is nn.GELU:
        return "gelu" if function.approximate == "none" else "gelu_tanh"
    return _ACTIVATIONS.get(kind.__name__)
