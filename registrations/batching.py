"""Rules for `torch.vmap`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime import JitOp
from .product import apply_epilogue

Dims = Sequence[int | None]


def _in_front(x: Tensor, dim: int | None, rank: int = 0) -> Tensor:
    """`x` with its mapped dimension first, followed by at least `rank` others. An unmapped `x` broadcasts as it is."""
    if dim is None:
        return x
    x = x.movedim(dim, 0)
    return x[(slice(None), *[None] * (rank + 1 - x.dim()))]


def _check_one(op: JitOp, dims: Dims, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Apply the op's output rule to one entry without data, so that errors speak of the shapes that the user sees."""

    def entry(x: Any, dim: int | None) -> Any:
        if not isinstance(x, Tensor):
            return x
        return torch.empty([size for i, size in enumerate(x.shape) if i != dim], dtype=x.dtype, device="meta")

    return op.output(*map(entry, args, dims), **keywords)


def _check_written(op: JitOp, dims: Dims, args: Sequence[Any]) -> None:
    for i in op.signature.mutated:
        if args[i] is not None and dims[i] is None:
            name = op.signature.names[i]
            raise RuntimeError(f"{name} is not mapped by vmap; expected a mapped one, since every entry writes to it")


def _mapped_in_front(results: Any) -> tuple[Any, Any]:
    return results, (0,) * len(results) if isinstance(results, tuple) else 0


def _map_product(plain: JitOp, op: JitOp, info: Any, dims: Dims, *tensors: Any, **keywords: Any) -> Any:
    """The mapped dimension becomes the first batch dimension. `tensors` are a, b, any scales, bias and residual."""
    example = _check_one(op, dims, tensors, keywords)
    *operands, (bias, bias_dim), (residual, residual_dim) = zip(tensors, dims, strict=True)
    a_rank, b_rank = [x.dim() - (dim is not None) for x, dim in operands[:2]]
    rank, matrices = max(2, a_rank, b_rank), []
    for i, (x, dim) in enumerate(operands):
        x = _in_front(x, dim)
        if x.dim() - (dim is not None) == 1:
            x = x.unsqueeze(-1 if i % 2 else -2)
        matrices.append(_in_front(x, None if dim is None else 0, rank))
    for i in (0, 1):  # An operand is mapped if its scale is, and a is if nothing else of the product is.
        scale_mapped = len(operands) > 2 and dims[i + 2] is not None
        if dims[i] is None and (scale_mapped or (i == 0 and all(dim is None for dim in dims[:-2]))):
            matrices[i] = matrices[i].expand(info.batch_size, *[1] * (rank - matrices[i].dim()), *matrices[i].shape)
    if residual is not None:
        residual = _in_front(residual, residual_dim, rank - (a_rank == 1) - (b_rank == 1))
        residual = residual.unsqueeze(-1) if b_rank == 1 else residual
        residual = residual.unsqueeze(-2) if a_rank == 1 and residual.dim() else residual

    if bias_dim is None:
        results = op(*matrices, bias, residual, **keywords)
        results = results if isinstance(results, tuple) else (results,)
    else:  # The op takes one bias for all. Adding these in full precision still rounds once.
        total = plain(*matrices, out_dtype=torch.float64 if matrices[0].dtype == torch.float64 else torch.float32)
        results = apply_epilogue(total, _in_front(bias, bias_dim, rank), residual, keywords["activation"])
    vectors = [dim for dim, operand_rank in ((-2, a_rank), (-1, b_rank)) if operand_rank == 1]
    if isinstance(example, Tensor):
        return results[0].squeeze(vectors).to(example.dtype), 0
    return _mapped_in_front(tuple(x.squeeze(vectors).to(example[0].dtype) for x in results))


def register_product(plain: JitOp, saving: JitOp, out_op: JitOp) -> None:
    """For a family of `gemm`'s form: the op, its variant that saves the pre-activation, and its `_out` op."""

    def write(info: Any, dims: Dims, out: Tensor, *tensors: Any, activation: str | None) -> tuple[None, None]:
        _check_one(out_op, dims, (out, *tensors), {"activation": activation})
        _check_written(out_op, dims, (out, *tensors))
        result, _ = _map_product(plain, plain, info, dims[1:], *tensors, activation=activation, out_dtype=out.dtype)
        _in_front(out, dims[0]).copy_(result)
        return None, None

    plain.register_vmap(functools.partial(_map_product, plain, plain))
    saving.register_vmap(functools.partial(_map_product, plain, saving))
    out_op.register_vmap(write)


def _one_by_one(op: JitOp, info: Any, dims: Dims, *args: Any, **keywords: Any) -> Any:
    _check_written(op, dims, args)
    if info.batch_size == 0:
        raise RuntimeError(f"vmap has no entries; {op.name} needs at least one with these arguments mapped")
    entries = [
        op(*[x if dim is None else x.select(dim, i) for x, dim in zip(args, dims, strict=True)], **keywords)
        for i in range(info.batch_size)
    ]
    if entries[0] is None:
        return None, None
    return _mapped_in_front(
        torch.stack(entries) if isinstance(entries[0], Tensor) else tuple(map(torch.stack, zip(*entries, strict=True)))
    )


def register_one_by_one(op: JitOp) -> None:
    """One call for each entry."""
    op.register_vmap(functools.partial(_one_by_one, op))


def register_by_rows(op: JitOp) -> None:
    """For a layer of `x [..., K]`: one call where only `x` and the residual are mapped."""
    names = op.signature.names

    def rule(info: Any, dims: Dims, *args: Any, **keywords: Any) -> Any:
        _check_one(op, dims, args, keywords)
        if dims[0] is None or any(
            dim is not None and name not in ("x", "residual") for name, dim in zip(names, dims, strict=False)
        ):
            return _one_by_one(op, info, dims, *args, **keywords)
        rank = args[0].dim() - 1
        return _mapped_in_front(op(*[_in_front(x, dim, rank) for x, dim in zip(args, dims, strict=True)], **keywords))

    op.register_vmap(rule)
