"""The gated MLP."""

import functools
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..ops import GatedActivation
from ..registrations.activations import GATED, GATED_FORMS, check_activation
from ._calls import is_plain_fp32, member
from ._fusing import activation_of, has_global_hooks, is_hooked
from ._storage import Weights
from .linear import FP8Linear, Linear

_gated_linear = torch.ops.dgjit.gated_linear.default


def check_fp8(fp8: object) -> None:
    if not isinstance(fp8, bool) and fp8 != "training":
        raise ValueError(f"fp8 is {fp8!r}; expected False, True or 'training'")


class GatedMLP(nn.Module):
    """`down_proj(act_fn(gate_proj(x)) * up_proj(x))`, with the first three in one `gated_linear`.

    Each call looks at the children. If one of those three is wrapped, replaced or hooked, or if the projections have
    biases or train in FP8, the children are called one by one. `fp8` is as in `convert`.
    """

    def __init__(
        self,
        hidden_features: int,
        inner_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: GatedActivation = "swiglu",
        fp8: bool | Literal["training"] = False,
    ) -> None:
        check_activation(activation, tuple(GATED))
        check_fp8(fp8)
        super().__init__()
        linear: Any = functools.partial(FP8Linear, trainable=fp8 == "training") if fp8 else Linear
        self.gate_proj: nn.Module = linear(hidden_features, inner_features, bias, device, dtype)
        self.up_proj: nn.Module = linear(hidden_features, inner_features, bias, device, dtype)
        self.down_proj: nn.Module = linear(inner_features, hidden_features, bias, device, dtype)
        self.act_fn = nn.SiLU() if activation == "swiglu" else nn.GELU("none" if activation == "geglu" else "tanh")

    def _fused(self, x: Tensor) -> Tensor | None:
        """The input of `down_proj`, or None if the children have to be called."""
        children: Any = self._modules
        gate, up = children.get("gate_proj"), children.get("up_proj")
        kind = type(gate)
        if kind is not type(up) or (kind is not Linear and kind is not FP8Linear):
            return None
        act_fn = children.get("act_fn")
        activation = GATED_FORMS.get(activation_of(self.act_fn if act_fn is None else act_fn) or "")
        if activation is None or is_hooked(gate) or is_hooked(up) or has_global_hooks():
            return None
        w_gate, w_up = member(gate, "weight"), member(up, "weight")
        if member(gate, "bias") is not None or member(up, "bias") is not None:
            return None
        if w_gate.dtype != w_up.dtype or w_gate.shape != w_up.shape:
            return None
        if kind is Linear:
            return _gated_linear(x, w_gate, w_up, activation=activation)
        gate_scale, up_scale = member(gate, "weight_scale_inv"), member(up, "weight_scale_inv")
        if gate_scale is None or up_scale is None:
            return None
        if is_plain_fp32(x):
            return _gated_linear(x.bfloat16(), w_gate, w_up, gate_scale, up_scale, activation=activation).float()
        return _gated_linear(x, w_gate, w_up, gate_scale, up_scale, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        inner = self._fused(x)
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x) if inner is None else inner)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A projection that `convert` has left alone would take quantised data for the real values."""
        for name, child in self.named_modules():
            if isinstance(child, nn.Linear) and not isinstance(child, Weights):
                given = state_dict.get(key := f"{prefix}{name}.weight")
                if isinstance(given, Tensor) and given.itemsize == 1 < child.weight.itemsize:
                    rest[-1].append(f"{key} is {given.dtype}; expected a float weight, since {name} is not converted")
                    del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *rest)


class AdoptedMLP(GatedMLP):
    """Goes before another class whose `forward` is the same formula, whatever it calls its argument."""

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return GatedMLP.forward(self, *args, *kwargs.values())
