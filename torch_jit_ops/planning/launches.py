"""The launches that carry out a choice: copies of what the kernel cannot read, then the kernel."""

import torch

from ..runtime import Launch
from . import hopper, layouts, portable
from .copies import aligned_copy
from .problem import Factor, Problem
from .tiles import Choice, HopperTile, Overlap, PortableTile


def _readable(factor: Factor, by_tma: bool, launches: list[Launch], along_k: bool = False) -> Factor:
    values, scale, _, planes = factor
    if planes:
        return factor
    transposed = layouts.is_transposed(values)
    along_k = along_k or values.dtype.itemsize == 1 or (by_tma and values.dtype.itemsize == 4)  # Only 16 bits turn.
    if (along_k and transposed) or (by_tma and not layouts.tma_reads(values)):
        values = aligned_copy(values.mT, launches).mT if transposed and not along_k else aligned_copy(values, launches)
    if scale is not None and scale.dtype != torch.float32:
        scale = aligned_copy(scale, launches, torch.float32)
    return factor if values is factor.values and scale is factor.scale else Factor(values, scale, factor.shared_by)


def launches_for(problem: Problem, choice: Choice, sms: int, precision: str, overlap: Overlap) -> list[Launch]:
    launches: list[Launch] = []
    tile = choice.tile
    by_tma = isinstance(tile, HopperTile)
    # TMA starts a run of memory only at a multiple of 16 bytes, while a group starts at any row.
    a = _readable(problem.a, by_tma, launches, by_tma and problem.has_row_groups)
    weights = [_readable(branch.b, by_tma, launches) for branch in problem.branches]
    if launches:
        branches = tuple(branch._replace(b=b) for branch, b in zip(problem.branches, weights, strict=True))
        problem, overlap = problem._replace(a=a, branches=branches), overlap._replace(previous=False)
    if isinstance(tile, HopperTile):
        return [*launches, hopper.launch(problem, choice, tile, sms, overlap)]
    assert isinstance(tile, PortableTile)
    return [*launches, portable.launch(problem, choice, tile, precision)]
