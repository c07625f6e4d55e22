"""Weights that may be held as FP8 data with a scale: quantising, casting and loading them."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import ops
from ..planning.problem import BLOCK
from ..registrations.checks import FLOATS, check_dtype, check_shape
from ..registrations.scales import FP8, SCALES, blocks_in, check_scale, dequantize
from ._pickling import packed, unpacked

SCALE = "_scale_inv"  # What checkpoints append to a weight's name. Despite the name, it is a multiplier.


def scaled_by_part(scale: Tensor, rows: int, parts: int) -> bool:
    """Whether each of `parts` equal runs of the `rows` has scales of its own, counted from the run's start."""
    return scale.dim() >= 2 and scale.shape[-2] in (parts, parts * blocks_in(rows // parts), rows)


def scale_by_rows(scale: Tensor, rows: int, parts: int) -> Tensor:
    """The scale in a form that needs no knowledge of the parts, and that can be split into them."""
    if parts == 1 or scale.dim() < 2 or scale.shape[-2] in (1, rows):
        return scale
    if rows % (parts * BLOCK) == 0 and scale.shape[-2] == rows // BLOCK:
        return scale
    if not scaled_by_part(scale, rows, parts):
        if scale.shape[-2] != blocks_in(rows):
            return scale  # It fits no layout, and whatever reads it says so.
        parts = 1
    runs = scale.float().unflatten(-2, (parts, -1))
    repeats = rows // parts if runs.shape[-2] == 1 else BLOCK
    return runs.repeat_interleave(repeats, -2)[..., : rows // parts, :].flatten(-3, -2)


def _in_place_of(old: Tensor, new: Tensor) -> Tensor:
    """`new`, as the object `old` where that can be. Layers that share FP8 data then go on sharing its scale."""
    if all(type(x) is Tensor and (x.is_cpu or x.is_cuda) and not x.is_inference() for x in (old, new)):
        old.data = new
        return old
    return new


class Weights(nn.Module):
    """A module whose weights `[..., N, K]` are either floats, or FP8 data beside `<name>_scale_inv`."""

    compute_dtype: torch.dtype
    """Only while the weights are FP8: the dtype that they stand for. peft gives it to adapters."""

    def _weight_parts(self) -> dict[str, int]:
        """Each weight's name, and the number of matrices stacked in its rows, which share no block."""
        return {"weight": 1}

    def _turned(self, weight: Tensor) -> Tensor:
        """Between `[..., N, K]` and the layout of the module's float weights, in either direction."""
        return weight

    def _is_fp8(self) -> bool:
        return any(getattr(self, name).dtype in FP8 for name in self._weight_parts())

    def _scale_shape(self, name: str, data: Tensor) -> tuple[int, ...]:
        (*batch, rows, depth), parts = data.shape, self._weight_parts()[name]
        return *batch, parts * blocks_in(rows // parts), blocks_in(depth)

    def _quantized(self, name: str, weight: Tensor) -> tuple[Tensor, Tensor]:
        check_dtype(name, weight.dtype, FLOATS)
        weight, parts = self._turned(weight.detach()), self._weight_parts()[name]
        data = weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn)
        scale = weight.new_empty(self._scale_shape(name, weight), dtype=torch.float32)
        if not weight.is_meta:
            # An expert at a time, which bounds the temporaries.
            for matrices in zip(weight, data, scale, strict=True) if weight.dim() > 2 else [(weight, data, scale)]:
                for source, *targets in zip(*[matrix.chunk(parts) for matrix in matrices], strict=True):
                    for target, value in zip(targets, ops.quantize(source, (BLOCK, BLOCK)), strict=True):
                        target.copy_(value)
        return data, scale

    def _dequantized(self, name: str, data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        scale = scale_by_rows(scale.detach(), data.shape[-2], self._weight_parts()[name])
        if data.dim() == 2:
            return dequantize(data.detach(), scale, dtype)
        weight = data.new_empty(self._turned(data).shape, dtype=dtype)
        scales = scale.expand(data.shape[0], *(scale.shape[-2:] or (1, 1)))
        for target, matrix, blocks in zip(self._turned(weight), data.detach(), scales, strict=True):
            target.copy_(dequantize(matrix, blocks, dtype))
        return weight

    def _store(self, name: str, weight: nn.Parameter, scale: Tensor | None) -> None:
        """A scale is a buffer, so that optimisers, mixed precision and sharding by rows leave it whole."""
        setattr(self, name, weight)
        if hasattr(self, name + SCALE):
            delattr(self, name + SCALE)
        if scale is not None:
            self.register_buffer(name + SCALE, scale)

    def _set_fp8(self, fp8: bool, done: dict[int, Any] | None = None) -> None:
        """Quantise or dequantise the weights. `done` holds the results for weights that other modules share."""
        for name in self._weight_parts():
            old = getattr(self, name)
            if (old.dtype in FP8) == fp8:
                continue
            new = None if done is None else done.get(id(old))
            if new is None and fp8:
                data, scale = self._quantized(name, old)
                new = nn.Parameter(data, requires_grad=False), scale
            elif new is None:
                weight = self._dequantized(name, old, getattr(self, name + SCALE), self.compute_dtype)
                new = nn.Parameter(weight, requires_grad=False), None
            if done is not None and id(old) in done:
                done[id(old)] = new
            if fp8:
                self.compute_dtype = old.dtype
            self._store(name, *new)
        if not fp8:
            vars(self).pop("compute_dtype", None)

    def _initialize(self, name: str, fill: Callable[[Tensor], object]) -> None:
        weight = getattr(self, name)
        if weight.dtype not in FP8:
            fill(weight)
            return
        fill(real := torch.empty(weight.shape, dtype=self.compute_dtype, device=weight.device))
        data, scale = self._quantized(name, real)
        with torch.no_grad():
            weight.copy_(data)
        self._store(name, weight, _in_place_of(getattr(self, name + SCALE), scale))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """FP8 data and scales follow a move, but not a cast."""
        if "compute_dtype" not in vars(self):
            return super()._apply(fn, recurse)
        kept = [getattr(self, name + end, None) for name in self._weight_parts() for end in ("", SCALE)]

        def without_cast(tensor: Tensor) -> Tensor:
            if not any(tensor is other for other in kept):
                return fn(tensor)
            probe = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            moved = fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)
            return _in_place_of(tensor, moved)

        device = next(tensor.device for tensor in kept if tensor is not None)
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device=device)).dtype
        return super()._apply(without_cast, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_parameters": packed(self._parameters)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_parameters": unpacked(state["_parameters"])})

    def _checked_scale(self, name: str, key: str, weight: Tensor, scale: Tensor) -> Tensor:
        """A checkpoint's scale in fp32, with no dimensions or with the weight's number."""
        check_dtype(key, scale.dtype, SCALES)
        if scale.dim() < weight.dim():
            blocks = self._scale_shape(name, weight)
            squeezed = 1 in blocks and scale.numel() == math.prod(blocks)  # As transformers 5.17 saves experts.
            if scale.numel() != 1 and not squeezed:
                raise ValueError(f"{key} has shape {list(scale.shape)}; expected {list(blocks)}")
            scale = scale.reshape(blocks if squeezed else ())
        check_scale(key, scale_by_rows(scale, weight.shape[-2], self._weight_parts()[name]), weight)
        return scale.detach().float()  # Never the caller's own object, which a move would change.

    def _adapted(self, name: str, key: str, weight: Tensor | None, scale: Tensor | None) -> dict[str, Tensor]:
        """A checkpoint's entries for one weight, in the form that this module holds."""
        own = getattr(self, name)
        if weight is None or (weight.dtype in FP8) != (scale is not None):
            found = "missing" if weight is None else weight.dtype
            raise ValueError(
                f"{key} is {found} and {key}{SCALE} is {'missing' if scale is None else 'given'}; expected "
                "FP8 data together with its scale, or a float weight without one"
            )
        if weight.dtype not in FP8:  # Other quantised formats have scales too, under names that are not ours.
            check_dtype(key, weight.dtype, (*FLOATS, torch.float64))
        if scale is None and own.dtype not in FP8:
            return {key: weight}
        check_shape(key, weight, (own if (own.dtype in FP8) == (scale is not None) else self._turned(own)).shape)
        if scale is None:
            weight, scale = self._quantized(name, weight if own.is_meta else weight.to(own.device))
            return {key: weight, key + SCALE: scale}
        scale = self._checked_scale(name, key + SCALE, weight, scale)
        if own.dtype not in FP8:
            return {key: self._dequantized(name, weight, scale, own.dtype)}
        check_dtype(key, weight.dtype, (own.dtype,))
        return {key: weight, key + SCALE: scale}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        entries: dict[str, Tensor] = {}
        for name in self._weight_parts():
            key = prefix + name
            if key in state_dict or key + SCALE in state_dict:
                try:
                    entries |= self._adapted(name, key, state_dict.get(key), state_dict.pop(key + SCALE, None))
                except (TypeError, ValueError) as error:
                    rest[-1].append(str(error))  # `load_state_dict` raises these, strict or not.
                    return
        for name in self._weight_parts():
            scale, own = entries.get(prefix + name + SCALE), getattr(self, name + SCALE, None)
            if scale is not None and own is not None and (scale.shape, scale.dtype) != (own.shape, own.dtype):
                room = own.new_empty(scale.shape, dtype=scale.dtype)
                unties = metadata.get("assign_to_params_buffers")
                self._store(name, getattr(self, name), room if unties else _in_place_of(own, room))
        state_dict.update(entries)  # This is the loader's own copy.
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
