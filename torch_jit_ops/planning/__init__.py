"""From a problem's metadata to launches: `problem` -> `choice` -> `launches`."""

import torch

from ..runtime import Launch, get_options
from ..runtime._torch import fp32_matmul_precision
from . import choice, planes
from .launches import launches_for
from .problem import Factor, Problem, simplify
from .quantize import quantized, require_fp8
from .tiles import ALONE, Overlap


def _precision(problem: Problem) -> str:
    """How fp32 is multiplied: as "tf32", on bf16 "planes", or by "ieee" arithmetic."""
    if problem.a.values.dtype != torch.float32:
        return "ieee"
    return "tf32" if fp32_matmul_precision() == "tf32" else "planes" if planes.pay(problem) else "ieee"


def plan_product(problem: Problem, overlap: Overlap = ALONE) -> list[Launch]:
    """The launches that compute `problem` under the options in force."""
    out = problem.out
    launches: list[Launch] = []
    fp8 = problem.branches[0].b.values.dtype.itemsize == 1
    if fp8:
        require_fp8(out)
    if 0 in out.shape:
        return []
    problem, options = simplify(problem), get_options()
    if fp8 and problem.extents[2] == 0:  # The sums are zero, and the scales may be empty.
        branches = tuple(branch._replace(b=Factor(branch.b.values)) for branch in problem.branches)
        problem = problem._replace(a=Factor(problem.a.values), branches=branches)
    elif problem.quantizes and (problem.groups or not choice.quantizes_in_place(problem)):
        problem = problem._replace(a=quantized(problem.a.values, 1, launches))
    sms = min(out.target.sms, options.max_sms or out.target.sms)
    precision = _precision(problem)
    apart = precision == "planes" and choice.is_hopper(problem, options) and planes.pay_apart(problem, options)
    pieces = list(planes.pieces(problem)) if apart else [problem]
    if overlap != ALONE and (launches or apart or options.max_sms or not choice.is_hopper(problem, options)):
        overlap = ALONE
    if len(pieces) > 1:  # K is not split, as each piece would take scratch memory of its own.
        options = options._replace(batch_invariant=True)
    for piece in planes.with_planes(pieces, launches) if apart else pieces:
        if overlap.widths:
            chosen = choice.choose_together(piece, sms, options, precision, overlap.widths)
        else:
            chosen = choice.choose(piece, sms, options, precision)
        launches += launches_for(piece, chosen, sms, precision, overlap)
    return launches
