"""Summing results up, and holding them against goals."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .case import OURS, OWN, Result

BEST = "best peer"


@dataclass(frozen=True)
class Figure:
    """The ratios of one peer's times to ours, over the `cases` where both have one."""

    subject: str
    group: str
    peer: str
    cases: int
    mean: float
    worst: float
    worst_case: str


def figure(results: Sequence[Result], group: str, peer: str | None = None, subject: str = OURS) -> Figure | None:
    """`peer` None is the best peer of each case."""
    ratios = [(ratio, each.label) for each in results if each.group == group and (ratio := each.ratio(peer, subject))]
    if not ratios:
        return None
    mean = statistics.geometric_mean([ratio for ratio, _ in ratios])
    return Figure(subject, group, peer or BEST, len(ratios), mean, *min(ratios))


def names_in(results: Sequence[Result]) -> list[str]:
    """Every rival that was timed or dropped, ours first."""
    titles = [title for result in results for title in (*result.times, *result.dropped)]
    return sorted(dict.fromkeys(title.partition(":")[0] for title in titles), key=lambda name: name not in OWN)


def summarize(results: Sequence[Result]) -> list[Figure]:
    """For each group, against the best peer and, if there are several, against each alone."""
    names = names_in(results)
    peers = [name for name in names if name not in OWN]
    figures = [
        figure(results, group, peer, subject)
        for subject in OWN
        for group in dict.fromkeys(result.group for result in results)
        for peer in ([None, *peers] if len(peers) > 1 else peers)
    ]
    return list(filter(None, figures))


@dataclass(frozen=True)
class Goal:
    """A least geometric mean or worst case of a group's ratios, or a most time in microseconds, on an H100."""

    statistic: Literal["mean", "worst", "time"]
    bound: float
    group: str = ""
    peer: str | None = None
    subject: str = OURS

    def __str__(self) -> str:
        ratio = "geometric mean" if self.statistic == "mean" else "worst case"
        what = "µs" if self.statistic == "time" else f"{ratio} against {self.peer or BEST}"
        return ", ".join(filter(None, [self.subject * (self.subject != OURS), self.group, what]))

    def measured(self, results: Sequence[Result]) -> float | None:
        if self.statistic == "time":
            return max(
                filter(None, [each.time(self.subject) for each in results if each.group == self.group]), default=None
            )
        found = figure(results, self.group, self.peer, self.subject)
        return getattr(found, self.statistic) if found else None

    def verdict(self, results: Sequence[Result]) -> str:
        """A goal is never met by leaving out a case that we got wrong."""
        value = self.measured(results)
        if any(result.errors for result in results if result.group == self.group):
            return "error"
        if value is None:
            return "not measured"
        return "met" if (value <= self.bound if self.statistic == "time" else value >= self.bound) else "missed"
