"""A suite's ratios as a picture. Needs matplotlib, the `plot` extra."""

from collections.abc import Sequence
from pathlib import Path

from .case import OWN, Result
from .figures import names_in
from .report import full_label

_MARKERS = "osD^v"


def plot(path: Path, title: str, results: Sequence[Result]) -> None:
    """One line for each case, with a mark for each peer at its time over ours."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.8 + 0.22 * len(results)), layout="constrained")
    axes = figure.subplots()
    for i, peer in enumerate(name for name in names_in(results) if name not in OWN):
        ratios = [result.ratio(peer) or float("nan") for result in results]
        axes.plot(ratios, range(len(results)), _MARKERS[i % len(_MARKERS)], label=peer, alpha=0.8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(results)), [full_label(result) for result in results], fontsize=8)
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xlabel("peer's time over ours (right of 1, ours is faster)")
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=len(_MARKERS))
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=120)
