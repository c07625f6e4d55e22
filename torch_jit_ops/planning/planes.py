"""Plans an fp32 product on bf16 planes (see `kernels.planes`), piece by piece where they would take much memory."""

import itertools
import math
from collections.abc import Iterator

import torch

from ..kernels.planes import split_into_planes
from ..runtime import Launch, Options, TensorSpec
from . import layouts
from .copies import elementwise_schedule, without_repeats
from .problem import Branch, Factor, Problem

MAX_SCRATCH_BYTES = 512 * 2**20
MAX_DEPTH = 32768  # Of a piece. The scratch then holds over a thousand rows of each operand.
_STEP = 64  # Elements in the kernel's step and in a cache line.
_LEAST_DEPTH = 128  # With fewer terms to round, plain fp32 arithmetic is the more accurate.
_LEAST_SIDE, _LEAST_WORK = 96, 2**26
_FAST_IN_BF16 = (80, 90, 100)  # Where tensor cores have over six times the rate of fp32 arithmetic.


def pay(problem: Problem) -> bool:
    target = problem.out.target
    return target.arch in _FAST_IN_BF16 and not target.gfx and problem.extents[2] >= _LEAST_DEPTH


def pay_apart(problem: Problem, options: Options) -> bool:
    """Whether to split the operands in launches of their own, for the Hopper kernel. Few rows do not repay that."""
    m, n, k = problem.extents
    accumulates = problem.activation is None and len(problem.branches) == 1 and problem.out.dtype == torch.float32
    if problem.groups or n < _LEAST_SIDE or (k > MAX_DEPTH and not accumulates):
        return False
    return options.batch_invariant or (m >= _LEAST_SIDE and problem.out.numel() * k >= _LEAST_WORK)


def _padded(extent: int) -> int:
    return extent + -extent % _STEP


def _elements(operand: TensorSpec) -> int:
    *batch, rows, depth = without_repeats(operand).shape
    return math.prod(batch) * _padded(rows) * 3 * _padded(depth)


def _scratch_elements(problem: Problem) -> int:
    return _elements(problem.a.values) + sum([_elements(b.values) for b, _, _ in problem.branches])


def _narrow(problem: Problem, dim: int, start: int, length: int) -> Problem:
    """Part of a batch dimension, or of M, N or K for -3, -2 and -1."""

    def cut(spec: TensorSpec, *own: int) -> TensorSpec:
        """`own` says which of M, N and K its last two dimensions are."""
        if dim < 0 and dim not in own:
            return spec
        return spec.narrow(dim if dim >= 0 else own.index(dim) - 2, start, length)

    m, n, k = -3, -2, -1
    branches = [
        Branch(Factor(cut(b.values, n, k)), bias and cut(bias, 0, n), saved and cut(saved, m, n))
        for b, bias, saved in problem.branches
    ]
    out, residual = cut(problem.out, m, n), problem.residual and cut(problem.residual, m, n)
    if dim == k and start:
        branches, residual = [Branch(branches[0].b)], out
    return problem._replace(out=out, a=Factor(cut(problem.a.values, m, k)), branches=tuple(branches), residual=residual)


def pieces(problem: Problem) -> Iterator[Problem]:
    """Where K is cut depends on K alone, so that a row's bits do not depend on the others."""
    (m, n, k), batch = problem.extents, problem.out.shape[:-2]
    if k > MAX_DEPTH:
        dim, size = -1, k
    elif 2 * _scratch_elements(problem) <= MAX_SCRATCH_BYTES:
        yield problem
        return
    elif math.prod(batch) > 1:
        size, dim = max((size, dim) for dim, size in enumerate(batch))
    else:
        size, dim = max((m, -3), (n, -2))
    half = size // 2 if dim >= 0 else size // 2 + -(size // 2) % 256
    yield from pieces(_narrow(problem, dim, 0, half))
    yield from pieces(_narrow(problem, dim, half, size - half))


def _split(operand: TensorSpec, skip: int, scratch: TensorSpec, launches: list[Launch]) -> Factor:
    """The planes lie side by side along K, and memory runs the same way in them as in the operand."""
    source, transposed = without_repeats(operand), layouts.is_transposed(operand)
    *batch, rows, depth = source.shape
    depth, height = _padded(depth), _padded(rows)
    batch_strides = [math.prod(batch[dim + 1 :]) * height * 3 * depth for dim in range(len(batch))]
    strides = (*batch_strides, 1, height) if transposed else (*batch_strides, 3 * depth, 1)
    planes = scratch.as_strided((*batch, rows, 3 * depth), strides, skip)
    views = [source, *[planes.narrow(-1, i * depth, depth) for i in range(3)]]
    source, *targets = [view.mT if transposed else view for view in views]
    (extent, _), (schedule, count) = (elementwise_schedule(x.shape, 8, 256) for x in (source, targets[0]))
    arguments = layouts.matrix(source), extent, tuple(map(layouts.matrix, targets)), schedule
    launches.append(Launch(split_into_planes, count, arguments, dependent=True))
    return Factor(operand, planes=planes.expand((*operand.shape[:-1], 3 * depth)))


def with_planes(problems: list[Problem], launches: list[Launch]) -> Iterator[Problem]:
    """Append the launches that split a piece's operands, then yield the piece. All pieces share their scratch."""
    scratch = problems[0].out.new_empty((max(map(_scratch_elements, problems)),), torch.bfloat16)
    held: dict[tuple[TensorSpec, int], Factor] = {}  # What the previous piece left in the scratch, and where.
    for piece in problems:
        operands = piece.a.values, *[b.values for b, _, _ in piece.branches]
        places = zip(operands, itertools.accumulate(map(_elements, operands), initial=0), strict=False)
        held = {place: held.get(place) or _split(*place, scratch, launches) for place in places}
        factors = list(held.values())
        branches = [branch._replace(b=b) for branch, b in zip(piece.branches, factors[1:], strict=True)]
        yield piece._replace(a=factors[0], branches=tuple(branches))
