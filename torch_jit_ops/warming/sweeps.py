"""From calls whose sizes vary to the kernels that they need, by planning every single size."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..runtime import JitOp, Launch, Target
from ..runtime.launch import Variant
from .workers import parallel

Point = tuple[int, ...]  # The sizes that vary: the rows, or a batch and a length.

PLANS_PER_TASK = 1024


class Sweep(NamedTuple):
    """Calls of `op`. `arguments(*point)` gives all of its arguments in order, with tensors on the meta device."""

    op: JitOp
    arguments: Callable[..., tuple[Any, ...]]
    points: Sequence[Point]

    def launches(self, point: Point, target: Target) -> list[Launch]:
        args = self.arguments(*point)
        return [x for x in self.op.plan(args, self.op.allocate(args), target).launches if 0 not in x.grid]


def variants_of(sweeps: Sequence[Sweep], target: Target, jobs: int, advance: Callable[[int], object]) -> list[Variant]:
    """A planner may branch on anything, so no size is skipped. `advance` is told how many more are planned."""
    tasks = [
        sweep._replace(points=sweep.points[start : start + PLANS_PER_TASK])
        for sweep in sweeps
        for start in range(0, len(sweep.points), PLANS_PER_TASK)
    ]

    def witnesses(index: int) -> set[Point]:
        """A point for each variant. Variants hold kernels, which cannot be sent between processes."""
        task = tasks[index]
        return set({x.variant: point for point in task.points for x in task.launches(point, target)}.values())

    found: dict[Variant, None] = {}
    worthwhile = 1 + sum(len(task.points) for task in tasks) // PLANS_PER_TASK
    for index, points in parallel(witnesses, len(tasks), min(jobs, worthwhile)):
        found.update((x.variant, None) for point in points for x in tasks[index].launches(point, target))
        advance(len(tasks[index].points))
    return list(found)
