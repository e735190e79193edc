"""Draws evenfeed's speed over each peer's, from the tables of the benchmarks' page."""

import re
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

_RACE = re.compile(r"^\| (.*?) \|.*evenfeed over it \|\n((?:\|.*\n)+)", re.MULTILINE)
_RATIO = re.compile(r"^\| (.*?) \|.*\*\*([\d.]+)x\*\* \(([\d.]+) to ([\d.]+)\) \|$", re.MULTILINE)


class Race(NamedTuple):
    """evenfeed's speed over that of the fastest peer, with its range, and over the bare loop's."""

    work: str
    peer: str
    ratio: float
    low: float
    high: float
    bare: list[float]


def races(page: str) -> list[Race]:
    rows = []
    for work, table in _RACE.findall(page):
        entries = [(name, *map(float, figures)) for name, *figures in _RATIO.findall(table)]
        loaders = [entry for entry in entries if not entry[0].startswith(("Bare", "evenfeed"))]
        bare = [entry[1] for entry in entries if entry[0].startswith("Bare")]
        if loaders:
            rows.append(Race(work, *min(loaders, key=lambda entry: entry[1]), bare))
    return rows


def draw(page: str, path: Path) -> None:
    rows = races(page)
    figure = Figure(figsize=(10, 1 + 0.42 * len(rows)), layout="constrained")
    axes = figure.add_subplot(
        xscale="log", xlabel="Samples a second, as a multiple of the fastest peer's"
    )
    for y, (_, peer, ratio, low, high, bare) in enumerate(rows):
        colour, label = ("tab:blue", "ahead") if ratio >= 1 else ("tab:red", "behind")
        axes.barh(y, ratio - 1, 0.6, 1, color=colour, label=f"evenfeed, {label}")
        axes.plot([low, high], [y, y], color="black", label="range over the rounds")
        ceilings = [ratio / share for share in bare]
        axes.plot(
            ceilings, [y] * len(bare), "|", color="tab:orange", ms=16, mew=3, label="bare loop"
        )
        axes.text(max(high, 1, *ceilings) * 1.06, y, f"{ratio:.2f}x {peer}", va="center", size=9)
    ticks = [0.5, 1, 2, 5, 10, 20, 50, 100, 200]
    axes.set(yticks=range(len(rows)), yticklabels=[row.work for row in rows], xlim=(0.5, 600))
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.axvline(1, color="grey", linewidth=1)
    axes.invert_yaxis()
    handles = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    axes.legend(handles.values(), handles.keys(), loc="upper right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "evenfeed"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
