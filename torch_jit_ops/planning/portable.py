"""The launch of the portable kernel."""

from ..kernels.portable import portable_gemm
from ..runtime import Launch
from . import arguments
from .problem import Problem
from .tiles import Choice, PortableTile

_RESERVED_BYTES = 2048  # For scales, and for what the compiler adds.


def launch(problem: Problem, choice: Choice, tile: PortableTile, precision: str) -> Launch:
    target, width = problem.out.target, tile.cols // len(problem.branches)
    schedule, count = arguments.schedule(problem, choice, pointers=True)
    a = arguments.operand(problem.a, pointers=True, quantize=problem.quantizes, sources=problem.sources)
    parts = [arguments.part(branch, arguments.operand(branch.b, pointers=True), width) for branch in problem.branches]
    row_bytes = tile.rows * problem.a.values.dtype.itemsize + tile.cols * problem.branches[0].b.values.dtype.itemsize
    room = (target.shared_memory - _RESERVED_BYTES) // (arguments.step_depth(problem, tile) * row_bytes)
    dependent = target.arch >= 90
    # Other GPUs than these keep the operands in registers too, beside the two sets of sums of FP8 and of planes.
    two_sums = problem.branches[0].b.values.dtype.itemsize == 1 or precision == "planes"
    crowded = target.arch not in (90, 100) and two_sums
    crowded |= target.arch == 100 and precision == "planes"  # The fallback's sums in fp64 would spill.
    warps = 8 if crowded and tile.rows * tile.cols >= 8192 else tile.warps
    return Launch(
        portable_gemm,
        count,
        (arguments.product(problem, a, tuple(parts)), schedule),
        num_warps=warps,
        num_stages=min(tile.stages, room),
        maxnreg=255 if target.arch == 100 and tile.resident == 1 else None,  # Or ptxas spills to fit two blocks.
        dependent=dependent,
        SWAP=tile.swap,
        PRECISION=precision,
        THREADS=32 * warps,
        DEPENDENT=dependent,
    )
