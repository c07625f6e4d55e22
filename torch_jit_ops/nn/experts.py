"""The expert layer."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import Activation
from ..registrations.activations import GATED, POINTWISE, check_activation
from ..registrations.checks import FLOATS, check_dtype
from ._calls import is_plain_fp32, member
from ._storage import SCALE, Weights, scale_by_rows, scaled_by_part

_moe = torch.ops.dgjit.moe.default

Projection = tuple[Tensor, Tensor | None, Tensor | None]  # A weight [E, N, K], its scale and its bias.


def projection(module: Any, name: str, has_bias: bool, transposed: bool = False) -> Projection:
    """`transposed` says that float weights are `[E, K, N]`. FP8 ones never are, since they are read along K."""
    bias = member(module, name + "_bias") if has_bias else None
    if "parametrizations" in module._modules and "compute_dtype" in module.__dict__:
        # An adapter adds to real values, not to FP8 data, so the whole layer runs on dequantised weights.
        steps: Any = getattr(module.parametrizations, name, [])
        data = steps.original if steps else getattr(module, name)
        weight = module._dequantized(name, data, getattr(module, name + SCALE), module.compute_dtype)
        weight = weight.mT if transposed else weight
        for step in steps:
            weight = step(weight).to(module.compute_dtype)
        return weight, None, bias
    weight = member(module, name)
    if weight.itemsize > 1:
        return weight.mT if transposed else weight, None, bias
    return weight, member(module, name + SCALE), bias


def run_moe(
    x: Tensor, ids: Tensor, shares: Tensor, up: Projection, down: Projection, parts: int, options: dict[str, Any]
) -> Tensor:
    """`moe`, where `parts` is 2 if the up weight holds gate and up halves that were quantised apart."""
    (w_up, up_scale, up_bias), (w_down, down_scale, down_bias) = up, down
    if up_scale is None:
        return _moe(x, ids, shares, w_up, w_down, None, down_scale, up_bias, down_bias, **options)
    if is_plain_fp32(x):
        return run_moe(x.bfloat16(), ids, shares, up, down, parts, options).float()
    rows = w_up.shape[1]
    if parts == 2 and rows % 256 and scaled_by_part(up_scale, rows, 2) and not options.get("interleaved"):
        w_up, up_scale = w_up.unflatten(1, (2, -1)), up_scale.unflatten(1, (2, -1))
        up_bias = None if up_bias is None else up_bias.unflatten(1, (2, -1))
    else:
        up_scale = scale_by_rows(up_scale, rows, parts)
    return _moe(x, ids, shares, w_up, w_down, up_scale, down_scale, up_bias, down_bias, **options)


class Experts(Weights):
    """The experts of a mixture, as one `moe` call. The router is the caller's.

    It holds `gate_up_proj [E, 2I, H]` with the gate first, or `up_proj [E, I, H]` if `activation` is not gated, and
    `down_proj [E, H, I]`. Each may have a `<name>_bias`. With `fp8` the weights are frozen e4m3 data, each with a
    `<name>_scale_inv`. The arguments from `activation` on are `moe`'s.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_features: int,
        inner_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        fp8: bool = False,
        activation: Activation = "swiglu",
        interleaved: bool = False,
        alpha: float = 1.0,
        up_offset: float = 0.0,
        limit: float | None = None,
        limit_after: bool = False,
    ) -> None:
        check_activation(activation, (*POINTWISE, *GATED))
        check_dtype("dtype", dtype or torch.get_default_dtype(), FLOATS if fp8 else (*FLOATS, torch.float64))
        if not isinstance(fp8, bool):
            raise ValueError(f"fp8 is {fp8!r}; expected False or True, since experts cannot be trained in FP8")
        super().__init__()
        self.num_experts, self.hidden_features, self.inner_features = num_experts, hidden_features, inner_features
        self.has_bias, gated = bias, activation in GATED
        gate = {"interleaved": interleaved, "up_offset": up_offset, "limit": limit, "limit_after": limit_after}
        self.options: dict[str, Any] = {"activation": activation, **{name: x for name, x in gate.items() if x}}
        self.options |= ({"alpha": alpha} if alpha != 1 else {}) | ({} if limit is None else {"limit": limit})
        self._up_name, self._parts = "gate_up_proj" if gated else "up_proj", 2 if gated and not interleaved else 1
        shapes = ((1 + gated) * inner_features, hidden_features), (hidden_features, inner_features)
        empty = functools.partial(torch.empty, device=device, dtype=dtype)
        for name, (rows, depth) in zip(self._weight_parts(), shapes, strict=True):
            self.register_parameter(name, nn.Parameter(empty(num_experts, rows, depth)))
            self.register_parameter(name + "_bias", nn.Parameter(empty(num_experts, rows)) if bias else None)
        self.reset_parameters()
        self._set_fp8(fp8)

    def _weight_parts(self) -> dict[str, int]:
        return {self._up_name: self._parts, "down_proj": 1}

    def reset_parameters(self) -> None:
        """Initialise each expert as `torch.nn.Linear` would."""
        for name in self._weight_parts():
            bound = max(getattr(self, name).shape[-1], 1) ** -0.5
            self._initialize(name, functools.partial(nn.init.uniform_, a=-bound, b=bound))
            if self.has_bias:
                nn.init.uniform_(getattr(self, name + "_bias"), -bound, bound)

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """`x` is `[..., H]`, and the others are `[..., top_k]`. An id outside `[0, E)` adds nothing."""
        up, down = projection(self, self._up_name, self.has_bias), projection(self, "down_proj", self.has_bias)
        if x.dim() == 2:
            return run_moe(x, expert_ids, expert_weights, up, down, self._parts, self.options)
        for name, given in (("expert_ids", expert_ids), ("expert_weights", expert_weights)):
            if given.shape[:-1] != x.shape[:-1]:
                raise ValueError(f"{name} has shape {list(given.shape)}; expected {[*x.shape[:-1], 'top_k']}")
        rows, ids, shares = [tensor.reshape(-1, tensor.shape[-1]) for tensor in (x, expert_ids, expert_weights)]
        return run_moe(rows, ids, shares, up, down, self._parts, self.options).view(x.shape)

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts}, {self.hidden_features}, {self.inner_features}"
        settings = {"bias": self.has_bias, "fp8": self._is_fp8(), **self.options}
        return ", ".join([sizes, *[f"{name}={value!r}" for name, value in settings.items()]])
