"""An op's node in the autograd graph, for reverse mode, forward mode and `torch.func`.

`torch.library.register_autograd` is slower, and silently drops forward-mode tangents.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import _torch
from ._torch import transforms_active

Args = tuple[Any, ...]


@dataclass(frozen=True)
class Gradient:
    """How to differentiate an op. The functions follow `torch.autograd.Function`'s, but that:

    - `save(ctx, needs, output, *args)` returns the tensors to keep as `ctx.saved_tensors`. `needs`
      says for each argument whether it may be differentiated.
    - `backward` may leave out trailing gradients, and an absent gradient or tangent arrives as None.
    """

    save: Callable[..., Sequence[torch.Tensor | None]]
    backward: Callable[..., Sequence[torch.Tensor | None]]
    jvp: Callable[..., Any] | None = None


def missing_gradient(name: str) -> Gradient:
    def backward(*_: Any) -> Any:
        raise NotImplementedError(f"{name} has no backward")

    return Gradient(lambda *_: (), backward)


def recorder(
    name: str, gradient: Gradient, call: Callable[..., Any], redispatch: Callable[[Any, Args], Any]
) -> Callable[[Any, Args], Any]:
    """Return `record(keys, args)`, which runs the op and records its node."""
    save = gradient.save

    def forward(ctx: Any, *given: Any) -> Any:
        *args, detour = given
        if detour is None:
            output = call(*args)
        else:
            keys, modes = detour
            with _torch.restored_grad_modes(modes):  # Outer levels of `torch.func` still have to record.
                output = redispatch(keys, tuple(args))
        ctx.set_materialize_grads(False)
        if detour is not None and _torch.tangents_active():
            saved = save(ctx, (True,) * len(args), output, *args)
            ctx.save_for_forward(*saved)
        else:
            saved = save(ctx, ctx.needs_input_grad, output, *args)
        ctx.save_for_backward(*saved)
        return output

    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        found = gradient.backward(ctx, *grads) if any(grad is not None for grad in grads) else ()
        return (*found, *[None] * (len(ctx.needs_input_grad) - len(found)))

    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        if gradient.jvp is None:
            raise NotImplementedError(f"{name} has no forward-mode derivative")
        return gradient.jvp(ctx, *tangents[:-1])

    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
    title = name.partition("::")[2].title().replace("_", "")
    apply = _torch.single_level_apply(type(title, (torch.autograd.Function,), methods))

    def record(keys: Any, args: Args) -> Any:
        if keys.raw_repr() in _torch.PLAIN_CUDA and not _torch.tangents_active() and not transforms_active():
            return apply(*args, None)
        with _torch.single_level():
            return apply(*args, (keys, _torch.grad_modes()))

    return record


def is_differentiated(tensor: torch.Tensor) -> bool:
    """Whether a gradient or a tangent of `tensor` is being recorded."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return _torch.tangents_active() and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
