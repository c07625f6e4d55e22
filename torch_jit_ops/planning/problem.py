"""Every dense product in one form: a batch of [M, K] x [N, K] with an epilogue."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..kernels.arguments import Gate
from ..runtime import TensorSpec

if TYPE_CHECKING:
    from .groups import Groups

PLAIN_GATE = Gate()
BLOCK = 128  # The extent of a scale block.
MAX_EXTENT = 2**31 - 1


class Factor(NamedTuple):
    """An operand as [..., rows, K], and its scales laid out alike."""

    values: TensorSpec
    scale: TensorSpec | None = None
    shared_by: int = BLOCK  # The rows in a block, where a scale has blocks of rows.
    planes: TensorSpec | None = None  # fp32 values as three bf16 terms, side by side along K.

    @property
    def loaded(self) -> TensorSpec:
        """What the main loop reads."""
        return self.planes or self.values

    @property
    def block(self) -> int:
        """How many rows share a scale. Where all do, the scale's row stride is 0 and this is moot."""
        return 1 if self.scale is None or self.scale.shape[-2] == self.values.shape[-2] > 1 else self.shared_by

    @property
    def stepped(self) -> bool:
        """Whether the scales vary along K."""
        return self.scale is not None and self.scale.shape[-1] > 1

    @property
    def mT(self) -> "Factor":  # noqa: N802
        """Swap the last two dimensions, unless this is a vector."""
        return Factor(self.values.mT, self.scale and self.scale.mT) if len(self.values.shape) > 1 else self

    def as_row(self) -> "Factor":
        """A vector as a matrix of one row."""
        return Factor(self.values.unsqueeze(0), self.scale and self.scale.unsqueeze(0))

    def narrow(self, start: int, length: int) -> "Factor":
        """Some of the rows. With blocks of rows, `start` is a multiple of the block."""
        scale, block = self.scale, self.block
        if scale is not None and scale.shape[-2] > 1:
            scale = scale.narrow(-2, start // block, math.ceil(length / block))
        return Factor(self.values.narrow(-2, start, length), scale)

    def every_other(self, start: int) -> "Factor":
        """Rows `start`, `start` + 2 and so on."""
        scale = self.scale and (self.scale.every_other(-2, start) if self.block == 1 else self.scale)
        return Factor(self.values.every_other(-2, start), scale, self.shared_by // 2)


class Branch(NamedTuple):
    """A weight with its bias [..., 1, N] and the place for its pre-activation."""

    b: Factor
    bias: TensorSpec | None = None
    saved: TensorSpec | None = None


def branches_of(
    weights: Sequence[Factor], bias: TensorSpec | None, saved: TensorSpec | None, gated: bool
) -> tuple[Branch, ...]:
    """One branch, or gate and up: from two weights or from the halves of one."""
    if not gated:
        return (Branch(weights[0], bias, saved),)
    half = weights[0].values.shape[-2] * len(weights) // 2
    if len(weights) == 1:
        weights = [weights[0].narrow(start, half) for start in (0, half)]
    return tuple(Branch(b, *[x and x.narrow(-1, i * half, half) for x in (bias, saved)]) for i, b in enumerate(weights))


@dataclass(slots=True)  # Never changed. Slots are faster to read than a tuple's names, and to fill if not frozen.
class Problem:
    """out = activation(a @ b.T + bias) + residual. With two branches, the second multiplies the activation."""

    out: TensorSpec
    a: Factor
    branches: tuple[Branch, ...]
    residual: TensorSpec | None = None
    activation: str | None = None
    gate: Gate = PLAIN_GATE
    groups: "Groups | None" = None  # They take the place of a batch, and only some tensors have that dimension.
    sources: TensorSpec | None = None  # With groups of rows: the row of a 16-bit `a` behind each row of the result.
    out_scale: TensorSpec | None = None  # For an FP8 `out`,
    rounds_to: torch.dtype | None = None  # whose values pass through this dtype first.
    up: TensorSpec | None = None  # See `Product`. There is then no batch.

    extents: tuple[int, int, int] = field(init=False)
    has_row_groups: bool = field(init=False)
    quantizes: bool = field(init=False)  # `a` is 16-bit beside FP8 weights, and has to be quantised in 1x128 blocks.

    def __post_init__(self) -> None:
        a, shape = self.a.values, self.out.shape
        self.extents = shape[-2], shape[-1], a.shape[-1]
        self.has_row_groups = self.groups is not None and not self.groups.along_k
        self.quantizes = a.dtype.itemsize > self.branches[0].b.values.dtype.itemsize

    def _replace(self, **changes: Any) -> "Problem":
        return replace(self, **changes)

    def map(self, by_row: Callable[[TensorSpec], TensorSpec], by_col: Callable[[TensorSpec], TensorSpec]) -> "Problem":
        """Change every tensor: `by_row` those that have the result's rows, `by_col` the rest."""
        (a, a_scale, *_), residual = self.a, self.residual
        branches = [
            Branch(Factor(by_col(b), scale and by_col(scale)), bias and by_col(bias), saved and by_row(saved))
            for (b, scale, *_), bias, saved in self.branches
        ]
        a_factor = Factor(by_row(a), a_scale and by_row(a_scale))
        return Problem(by_row(self.out), a_factor, tuple(branches), residual and by_row(residual), self.activation)


def _coalesce(sizes: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """Merge neighbouring dimensions that every tensor steps through evenly. Gives (size, innermost dim)."""
    merged: list[tuple[int, int]] = []
    for dim, size in enumerate(sizes):
        if size == 1:
            continue
        if merged and merged[-1][0] * size <= MAX_EXTENT and all(s[merged[-1][1]] == s[dim] * size for s in strides):
            size *= merged.pop()[0]
        merged.append((size, dim))
    return merged


def fold_rows(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Fold the batch into the rows as far as all the tensors allow. They differ only in their last extent."""
    merged = _coalesce(specs[0].shape[:-1], [spec.strides for spec in specs]) or [(1, 0)]
    sizes, dims = zip(*merged, strict=True)
    return [
        spec.as_strided((*sizes, spec.shape[-1]), (*[spec.strides[d] for d in dims], spec.strides[-1]))
        for spec in specs
    ]


def simplify(problem: Problem) -> Problem:
    """Broadcast every tensor over the batch, and fold as much of the batch as possible into M."""
    *batch, m, _ = problem.out.shape
    if not batch or problem.groups:
        return problem
    row_strides: list[tuple[int, ...]] = []
    col_strides: list[tuple[int, ...]] = []

    def by_row(spec: TensorSpec) -> TensorSpec:
        rows = spec.shape[-2]
        spec = spec.expand((*batch, *spec.shape[-2:]))
        # Rows that share a scale in blocks are not evenly spaced; -1 merges with nothing.
        row_strides.append((*spec.strides[:-2], 0 if rows == 1 else spec.strides[-2] if rows == m else -1))
        return spec

    def by_col(spec: TensorSpec) -> TensorSpec:
        spec = spec.expand((*batch, *spec.shape[-2:]))
        col_strides.append((*spec.strides[:-2], 0))
        return spec

    problem = problem.map(by_row, by_col)
    merged = _coalesce([*batch, m], row_strides + col_strides)
    if not merged or any(strides[merged[-1][1]] for strides in col_strides):
        merged.append((1, len(batch)))
    *outer, (folded, row_dim) = merged
    sizes = tuple([size for size, _ in outer])

    def with_rows(spec: TensorSpec, rows: int, dim: int) -> TensorSpec:
        strides = (*[spec.strides[d] for _, d in outer], spec.strides[dim], spec.strides[-1])
        return spec.as_strided((*sizes, rows, spec.shape[-1]), strides)

    def keep_rows(spec: TensorSpec) -> TensorSpec:
        return with_rows(spec, spec.shape[-2], -2)

    return problem.map(lambda x: with_rows(x, folded, row_dim) if x.shape[-2] == m else keep_rows(x), keep_rows)
