"""A suite's results as a Markdown page and as JSON."""

import json
import platform
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch

from .. import __version__
from . import peers
from .case import Result
from .figures import names_in, summarize
from .suites import Suite
from .timing import describe


def environment() -> dict[str, str]:
    """The GPU and the versions that a figure holds for."""
    found = peers.deep_gemm()
    return {
        "GPU": torch.cuda.get_device_name(),
        "torch-jit-ops": __version__,
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "CUDA": str(torch.version.cuda),
        "Triton": metadata.version("triton"),
        "DeepGEMM": getattr(found, "__version__", "installed")
        if peers.has_deep_gemm()
        else f"none ({describe(found)})",
    }


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]]
    return "\n".join(lines) if len(lines) > 2 else ""


def _number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits if value < 1000 else 0}f}"


def _cell(result: Result, name: str) -> str:
    reasons = [reason for title, reason in result.dropped.items() if title.partition(":")[0] == name]
    return reasons[0].partition(":")[0] if reasons and name not in result.times else _number(result.time(name), 1)


def full_label(result: Result) -> str:
    return f"{result.group}: {result.label}" if result.group else result.label


def _notes(results: Sequence[Result]) -> str:
    """Our errors one by one, and each reason for dropping a peer once."""
    lines = [f"- **Error** in {full_label(result)}: {error}" for result in results for error in result.errors]
    dropped: dict[str, list[str]] = {}
    for result in results:
        for title, reason in result.dropped.items():
            if f"{title} {reason}" not in result.errors:
                dropped.setdefault(f"{title} {reason}", []).append(full_label(result))
    return "\n".join(lines + [f"- {note} ({'; '.join(labels)})" for note, labels in dropped.items()])


def markdown(suite: Suite, results: Sequence[Result], machine: Mapping[str, str]) -> str:
    names = names_in(results)
    times = [
        [full_label(result), *[_cell(result, name) for name in names], _number(result.ratio())] for result in results
    ]
    figures = [
        [
            each.subject,
            each.group or "all",
            each.peer,
            each.cases,
            *map(_number, (each.mean, each.worst)),
            each.worst_case,
        ]
        for each in summarize(results)
        if each.cases > 1
    ]
    goals = [
        [
            goal,
            f"{'at most' if goal.statistic == 'time' else 'at least'} {_number(goal.bound, 2)}",
            _number(goal.measured(results)),
            goal.verdict(results),
        ]
        for goal in suite.goals
    ]
    parts = [
        f"## {suite.title}",
        ", ".join(f"{name} {version}" for name, version in machine.items()) + ".",
        "Times are median microseconds. A ratio is the best peer's time over ours, so above 1 ours is faster.",
        _table(["case", *names, "ratio"], times),
        _table(["of", "group", "against", "cases", "geometric mean", "worst", "worst case"], figures),
        _table(["goal on an H100", "target", "measured", "verdict"], goals),
        _notes(results),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def write(stem: Path, suite: Suite, results: Sequence[Result], machine: Mapping[str, str]) -> str:
    """Write `stem`.md and `stem`.json, and return the former's text."""
    goals = [
        {**asdict(goal), "measured": goal.measured(results), "verdict": goal.verdict(results)} for goal in suite.goals
    ]
    record = {
        "title": suite.title,
        "environment": machine,
        "unit": "microseconds",
        "results": [{**asdict(result), "ratio": result.ratio()} for result in results],
        "figures": [asdict(each) for each in summarize(results)],
        "goals": goals,
    }
    page = markdown(suite, results, machine)
    stem.with_suffix(".json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    stem.with_suffix(".md").write_text(page, encoding="utf-8")
    return page
