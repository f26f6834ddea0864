"""Plots the speed of scores against the number of rows, on logarithmic axes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from benchmarks.report.cells import fastest, speed, where
from benchmarks.results import Result

if TYPE_CHECKING:  # running a benchmark does not need matplotlib
    from matplotlib.figure import Figure

FILE = "plots/throughput.svg"
TITLE = "Scoring 10,000 formulas"
_Y_LABEL = "Nodes × rows a second"

# Each contender's label and colour. Peers are dashed.
_OURS = {
    "Device arrays": ("ptxexpr GPU, new", "#2f81f7"),
    "GPU": ("ptxexpr GPU, again", "#8cb4e8"),
    "GPU, fast_math": ("again with fast_math", "#2da44e"),
    "GPU, float64": ("again in float64", "#a371f7"),
    "CPU": ("ptxexpr CPU, again", "#1b9aaa"),
}
_PEERS = {"EvoGP": ("EvoGP, its best mode", "#e16f24"), "pyoperon": ("pyoperon", "#db61a2")}

# There is no background, and this grey has enough contrast with both white and near black.
_INK = "#78828c"
_STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "grid.color"], _INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], _INK),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.alpha": 0.25,
    "lines.markersize": 4,
    "savefig.transparent": True,
    "svg.fonttype": "none",  # keeps text as text
    "svg.hashsalt": "ptxexpr",  # fixes the ids, so that an unchanged plot is an unchanged file
}


class Series(NamedTuple):
    label: str
    colour: str
    points: list[tuple[int, float]]  # (rows, nodes × rows a second)
    dashed: bool


def _series(results: Sequence[Result]) -> list[Series]:
    """Return a series for each contender that was measured, in its fastest mode."""
    whole = where(results, formulas=max(each["formulas"] for each in results))
    best = sorted(fastest(whole, "contender", "rows"), key=lambda result: result["rows"])
    return [
        Series(label, colour, [(each["rows"], speed(each)) for each in own], name in _PEERS)
        for name, (label, colour) in (_OURS | _PEERS).items()
        if (own := where(best, contender=name))
    ]


def describe(results: Sequence[Result], subtitle: str) -> str:
    """Return the plotted points as text, for the image's description."""
    lines = (
        f"{each.label}: " + ", ".join(f"{y:.4g} at {rows} rows" for rows, y in each.points)
        for each in _series(results)
    )
    return "\n".join([subtitle, _Y_LABEL, *lines])


def draw(results: Sequence[Result], subtitle: str) -> "Figure":
    """Draw the series, with a tick at each number of rows that was measured."""
    from matplotlib import style, ticker
    from matplotlib.figure import Figure

    series = _series(results)
    with style.context(_STYLE, after_reset=True):
        figure = Figure(figsize=(8, 4.2), layout="constrained")
        axes = figure.subplots()
        for label, colour, points, dashed in series:
            x, y = zip(*points, strict=True)
            axes.loglog(x, y, "o--" if dashed else "o-", color=colour, label=label)
        rows = sorted({x for each in series for x, _ in each.points})
        axes.set_xticks(rows, [f"{x:,}" for x in rows])
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter(lambda y, _: f"1e{round(math.log10(y))}")
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
        exponents = [math.log10(y) for each in series for _, y in each.points]
        lowest, highest = math.floor(min(exponents)), math.floor(max(exponents)) + 1
        axes.set_ylim(10.0**lowest, 10.0**highest)
        axes.set(xlabel="Rows", ylabel=_Y_LABEL)
        axes.grid()
        axes.set_title(subtitle, fontsize="medium", loc="left")
        figure.suptitle(TITLE, fontweight="bold", x=0.075, ha="left")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def save(results: Sequence[Result], subtitle: str, path: Path) -> None:
    """Write the plot to `path` as SVG."""
    from matplotlib import style

    description = describe(results, subtitle)
    metadata = {"Title": TITLE, "Description": description, "Date": None, "Creator": None}
    path.parent.mkdir(exist_ok=True)
    with style.context(_STYLE, after_reset=True):
        draw(results, subtitle).savefig(path, metadata=metadata)
