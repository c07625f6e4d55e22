"""Runs the expert modules of transformers, which is never imported here: they describe their own layout."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..registrations.activations import GATED_FORMS
from ..registrations.routing import combine_pairs, scatter_tokens, sort_pairs
from ._calls import is_plain_fp32
from ._formulas import NUMBER, OTHER, gate_form, gate_settings
from ._fusing import activation_of
from ._storage import Weights, scale_by_rows
from .experts import Projection, projection, run_moe


def is_foreign_experts(module: nn.Module) -> bool:
    """Whether the module's `forward` is the one that picks an `experts_implementation`."""
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and "experts_interface" in code.co_freevars and hasattr(module, "has_gate")


def _kind(value: Any) -> Any:
    return value if value is None or isinstance(value, bool) else NUMBER if isinstance(value, (int, float)) else OTHER


def _options(module: Any) -> dict[str, Any] | None:
    """The options with which `moe` computes the module's gate, if there are any."""
    if not module.has_gate:
        activation = activation_of(module.act_fn)
        return None if activation is None else {"activation": activation}
    if "_apply_gate" in module.__dict__:
        return None
    method = type(module)._apply_gate
    form = gate_form(method, tuple([_kind(getattr(module, name, OTHER)) for name in gate_settings(method)]))
    if form is None:
        return None
    interleaved, function, alpha, limit, limit_after, up_offset = form
    activation = GATED_FORMS.get("silu" if function == "silu" else activation_of(module.act_fn) or "")
    if activation is None or (limit is not None and not getattr(module, limit) > 0):
        return None
    options: dict[str, Any] = {"activation": activation}
    if interleaved or up_offset:
        options.update(interleaved=interleaved, up_offset=up_offset)
    if alpha is not None:
        options["alpha"] = float(getattr(module, alpha))
    if limit is not None:
        options.update(limit=float(getattr(module, limit)), limit_after=limit_after)
    return options


def _parts(module: Any) -> int:
    return 2 if module.has_gate and module.is_concatenated else 1


def _product(rows: Tensor, ends: Tensor, operands: Projection, parts: int) -> Tensor:
    weight, scale, bias = operands
    if scale is None:
        return ops.grouped_gemm(rows.to(weight.dtype), weight.mT, ends, bias=bias)
    if is_plain_fp32(rows):
        return _product(rows.bfloat16(), ends, operands, parts).float()
    scale = scale_by_rows(scale, weight.shape[1], parts)
    return ops.grouped_gemm(rows, weight.mT, ends, None, scale.mT if scale.dim() else scale, bias)


def _step_by_step(module: Any, x: Tensor, ids: Tensor, shares: Tensor, up: Projection, down: Projection) -> Tensor:
    count = down[0].shape[0]
    positions, ends = sort_pairs(ids, count)
    rows = _product(scatter_tokens(x, None, positions), ends, up, _parts(module))
    rows = _product(module._apply_gate(rows) if module.has_gate else module.act_fn(rows), ends, down, 1)
    if module.__dict__.get("has_post_expert_norm"):
        owners = torch.searchsorted(ends, torch.arange(rows.shape[0], device=x.device, dtype=ends.dtype), right=True)
        rows = module._apply_post_expert_norm(rows, owners.clamp(max=count - 1))
    return combine_pairs(rows, shares, positions)


def _frozen(operands: Projection) -> Projection:
    """transformers loads FP8 data and scales as parameters that ask for gradients, and gives them none."""
    weight, scale, bias = operands
    if scale is not None and weight.requires_grad and weight.is_leaf:
        return weight.detach(), scale.detach(), bias
    return operands


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """One `moe` call if it has the module's gate, and otherwise grouped products around the module's own."""
    layout = module.has_bias, module.is_transposed
    up = _frozen(projection(module, "gate_up_proj" if module.has_gate else "up_proj", *layout))
    down = _frozen(projection(module, "down_proj", *layout))
    options = _options(module)
    if options is None or up[0].dtype != down[0].dtype or module.__dict__.get("has_post_expert_norm"):
        result = _step_by_step(module, hidden_states, top_k_index, top_k_weights, up, down)
    else:
        x = hidden_states if up[1] is not None or hidden_states.dtype == up[0].dtype else hidden_states.to(up[0].dtype)
        result = run_moe(x, top_k_index, top_k_weights, up, down, _parts(module), options)
    return result if result.dtype == hidden_states.dtype else result.to(hidden_states.dtype)


class AdoptedExperts(Weights):
    """Goes before an expert class of transformers, which then runs on the ops whatever its config says."""

    def _weight_parts(self) -> dict[str, int]:
        return {"gate_up_proj" if self.has_gate else "up_proj": _parts(self), "down_proj": 1}

    def _turned(self, weight: Tensor) -> Tensor:
        return weight.mT if self.is_transposed else weight

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return run_experts(self, *args, **kwargs)
