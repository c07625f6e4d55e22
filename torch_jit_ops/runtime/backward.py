"""From the `backward` function that `jit_op` takes to a `Gradient`."""

from collections.abc import Callable
from typing import Any

import torch

from .autograd import Gradient
from .signature import Signature, parameter_names

RESULT = "out"


def gradient_of(name: str, backward: Callable[..., Any], signature: Signature) -> Gradient:
    """After the result's gradient, `backward` names the arguments that it wants, or `out`. Only those are kept."""
    wanted = parameter_names(backward)[1:]
    if unknown := [x for x in wanted if x not in (*signature.names, RESULT)]:
        raise TypeError(f"the backward of {name} takes {unknown[0]!r}; expected {RESULT} or one of {signature.names}")
    tensors = [signature.names[i] for i in signature.tensors]
    kept = [x for x in wanted if x in tensors]
    keeps_result = RESULT in wanted and RESULT not in signature.names

    def save(ctx: Any, _: Any, output: Any, *args: Any) -> list[torch.Tensor | None]:
        named = dict(zip(signature.names, args, strict=True))
        outputs = [output] if isinstance(output, torch.Tensor) else list(output)
        ctx.others = {x: named[x] for x in wanted if x in named and x not in tensors}
        ctx.results = [(x.shape, x.dtype, x.device) for x in outputs]
        return [named[x] for x in kept] + outputs * keeps_result

    def differentiate(ctx: Any, *grads: Any) -> list[torch.Tensor | None]:
        saved = ctx.saved_tensors
        given = {**ctx.others, **dict(zip(kept, saved, strict=False))}
        if keeps_result:
            given[RESULT] = saved[-1] if len(grads) == 1 else saved[len(kept) :]
        full = tuple(
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype, device) in zip(grads, ctx.results, strict=True)
        )
        found = backward(full[0] if len(full) == 1 else full, **given)
        found = found if isinstance(found, tuple | list) else (found,)
        if len(found) != len(tensors):
            raise ValueError(f"the backward of {name} gave {len(found)} gradients; expected one for each of {tensors}")
        placed: list[torch.Tensor | None] = [None] * len(signature.names)
        for i, grad in zip(signature.tensors, found, strict=True):
            if ctx.needs_input_grad[i]:
                if grad is None:
                    raise NotImplementedError(f"{name} has no gradient for {signature.names[i]}; detach it")
                placed[i] = grad
        return placed

    return Gradient(save, differentiate)
