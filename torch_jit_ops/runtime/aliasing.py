"""Keeps an op that writes to an argument from reading what it has already overwritten."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from . import _torch
from .signature import Signature
from .spec import TensorSpec


def _same_elements(first: TensorSpec, second: TensorSpec) -> bool:
    """Whether the two are the same view, given that they start at the same address."""
    return (first.shape, first.strides, first.dtype) == (second.shape, second.strides, second.dtype)


def check_written_apart(signature: Signature, args: Sequence[Any]) -> None:
    """Refuse a written tensor that starts inside a contiguous one. Views with gaps may interleave."""
    written = [(signature.names[i], args[i]) for i in signature.mutated if args[i] is not None and args[i].numel()]
    for (name, x), (other, y) in itertools.permutations(written, 2):
        if 0 <= x.data_ptr() - y.data_ptr() < y.nbytes and y.is_contiguous():
            raise ValueError(f"{name} overlaps {other}; expected separate memory, since both are written")


def _overlap(x: torch.Tensor, y: torch.Tensor) -> bool:
    def end(z: torch.Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(z.shape, z.stride(), strict=True))
        return z.data_ptr() + (last + 1) * z.itemsize

    return bool(x.numel() and y.numel()) and x.data_ptr() < end(y) and y.data_ptr() < end(x)


def with_inputs_apart(signature: Signature, args: Sequence[Any], may_alias: Mapping[str, str]) -> tuple[Any, ...]:
    """`guard`'s copies, for a call that has no plan."""
    apart, names = list(args), signature.names
    for i, o in itertools.product(signature.tensors, signature.mutated):
        x, out = apart[i], args[o]
        if i not in signature.mutated and x is not None and out is not None and _overlap(x, out):
            same = x.dtype == out.dtype and x.is_set_to(out)
            apart[i] = x if same and may_alias.get(names[i]) == names[o] else x.clone()
    return tuple(apart)


def guard(
    run: Callable[[list[int]], Any],
    retry: Callable[..., Any],
    signature: Signature,
    inputs: Sequence[TensorSpec | None],
    may_alias: Mapping[str, str],
) -> Callable[[list[int], Sequence[Any]], Any]:
    """Wrap a bound plan. An input that overlaps a written tensor is copied, and the call goes to `retry`.

    Addresses differ from call to call, so this is checked on plan hits too.
    """
    slots = [(slot, i, spec) for slot, (i, spec) in enumerate(zip(signature.tensors, inputs, strict=True)) if spec]
    names = signature.names
    written = [i for _, i, _ in slots if i in signature.mutated]
    pairs = [
        (i, slot, spec.span, out_slot, out.span, may_alias.get(names[i]) == names[o] and _same_elements(spec, out))
        for out_slot, o, out in slots
        if o in signature.mutated
        for slot, i, spec in slots
        if i not in signature.mutated
    ]

    def guarded(addresses: list[int], args: Sequence[Any]) -> Any:
        for i, slot, span, out_slot, out_span, may_coincide in pairs:
            distance = addresses[slot] - addresses[out_slot]
            if -span < distance < out_span and span and (distance or not may_coincide):
                return retry(*args[:i], args[i].clone(), *args[i + 1 :])
        if len(written) > 1:
            check_written_apart(signature, args)
        _torch.increment_version([args[i] for i in written])
        return run(addresses)

    return guarded
