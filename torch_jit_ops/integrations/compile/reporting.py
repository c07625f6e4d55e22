"""What the backend did to the graphs that it compiled, and why."""

import collections
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from torch.fx import Node

Action = Literal["replaced", "fused", "left"]


@dataclass(frozen=True)
class Decision:
    """`subject` became `outcome`, or was left for that reason. `source` is the line that it was traced from."""

    action: Action
    subject: str
    outcome: str
    source: str = ""


@dataclass(eq=False)
class Report:
    """The decisions in the order that they were made. As text, equal ones are counted on one line."""

    decisions: list[Decision] = field(default_factory=list)

    def __str__(self) -> str:
        counts = collections.Counter((each.action, each.subject, each.outcome) for each in self.decisions)
        return "\n".join(
            f"{count:4} x {action} {subject}{':' if action == 'left' else ' ->'} {outcome}"
            for (action, subject, outcome), count in counts.items()
        )


OPEN: list[Report] = []  # For the whole process, as a backward graph compiles on autograd's thread.


@contextlib.contextmanager
def report() -> Iterator[Report]:
    """Collect the decisions for each graph that compiles inside the block. These graphs bypass the compile caches."""
    OPEN.append(found := Report())
    try:
        yield found
    finally:
        OPEN.remove(found)


def note(action: Action, subject: str, outcome: str, node: Node) -> None:
    for each in OPEN:
        frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
        each.decisions.append(Decision(action, subject, outcome, ":".join(frames[-1]) if frames else ""))
