"""An op's node in the autograd graph, for reverse mode, forward mode and `torch.func`.

`torch.library.register_autograd` is slower, and silently drops forward-mode tangents.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import _torch
from ._torch import eager_tangents_active, tangents_active, transforms_active

__all__ = ["Gradient", "is_differentiated", "tangents_active", "transforms_active"]

Args = tuple[Any, ...]


@dataclass(frozen=True)
class Gradient:
    """How to differentiate an op. The functions follow `torch.autograd.Function`'s, but that:

    - `save(ctx, needs, output, *args)` returns the tensors to keep as `ctx.saved_tensors`. `needs`
      says for each argument whether it may be differentiated.
    - `backward` may leave out trailing gradients, and an absent gradient or tangent arrives as None.
    - `jvp` finds the shape and dtype of the first output in `ctx.like`.
    """

    save: Callable[..., Sequence[torch.Tensor | None]]
    backward: Callable[..., Sequence[torch.Tensor | None]]
    jvp: Callable[..., Any] | None = None


def missing_gradient(name: str) -> Gradient:
    def backward(*_: Any) -> Any:
        raise NotImplementedError(f"{name} has no backward")

    return Gradient(lambda *_: (), backward)


def _without_tangent(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Drops the innermost level's tangent only."""
    if tensor is None:
        return None
    primal, tangent = torch.autograd.forward_ad.unpack_dual(tensor, level=0)
    return tensor if tangent is None else primal


def recorder(
    name: str,
    gradient: Gradient,
    call: Callable[..., Any],
    redispatch: Callable[[Any, Args], Any],
    instead: Callable[..., Any] | None = None,
) -> Callable[[Any, Args], Any]:
    """Return `record(keys, args)`, which runs the op and records its node."""
    save = gradient.save

    def forward(ctx: Any, *given: Any) -> Any:
        args, detour = given[:-1], given[-1]
        ctx.set_materialize_grads(False)
        if detour is None:
            output = call(*args)
            ctx.save_for_backward(*save(ctx, ctx.needs_input_grad, output, *args))
            return output
        keys, modes = detour
        with _torch.restored_grad_modes(modes):  # Outer levels of `torch.func` still have to record.
            output = redispatch(keys, args)
        tangents = tangents_active()
        saved = save(ctx, (True,) * len(args) if tangents else ctx.needs_input_grad, output, *args)
        ctx.save_for_backward(*saved)
        if tangents:
            first = output if isinstance(output, torch.Tensor) else output[0]
            ctx.like = first.shape, first.dtype
            with _torch.restored_grad_modes(modes):
                ctx.save_for_forward(*map(_without_tangent, saved))
        return output

    @_torch.hidden_from_dynamo
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        found = gradient.backward(ctx, *grads) if any(grad is not None for grad in grads) else ()
        return (*found, *[None] * (len(ctx.needs_input_grad) - len(found)))

    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        if gradient.jvp is None:
            raise NotImplementedError(f"{name} has no forward-mode derivative")
        with _torch.tangents_enabled():  # PyTorch turns them off here, which makes `jvp` of `jvp` zero.
            return gradient.jvp(ctx, *tangents[:-1])

    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
    title = name.partition("::")[2].title().replace("_", "")
    apply = _torch.single_level_apply(title, methods)

    def record(keys: Any, args: Args) -> Any:
        if instead and (result := instead(*args)) is not None:
            return result
        if keys.raw_repr() in _torch.PLAIN_CUDA and not eager_tangents_active() and not transforms_active():
            return apply(*args, None)
        with _torch.single_level():
            return apply(*args, (keys, _torch.grad_modes()))

    return record


def is_differentiated(tensor: torch.Tensor) -> bool:
    """Whether a gradient or a tangent of `tensor` is being recorded."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return tangents_active() and torch.autograd.forward_ad.unpack_dual(tensor, level=0).tangent is not None
