"""Plots a scenario's results against the number of rows, on logarithmic axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from benchmarks.report.cells import fastest, speed, where
from benchmarks.report.tables import calls_to_repay
from benchmarks.results import Result

if TYPE_CHECKING:  # running a benchmark does not need matplotlib
    from matplotlib.figure import Figure

# Each contender's label and colour.
_OURS = {
    "GPU, fast_math": ("ptxexpr GPU, fast_math", "#2da44e"),
    "GPU": ("ptxexpr GPU", "#2f81f7"),
    "GPU, float64": ("ptxexpr GPU, float64", "#a371f7"),
    "CPU": ("ptxexpr CPU", "#1b9aaa"),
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
    points: list[tuple[int, float]]  # (rows, y)
    dashed: bool = False


class Plot(NamedTuple):
    scenario: str
    title: str
    y_label: str
    select: Callable[[Sequence[Result]], list[Series]]

    def series(self, results: Sequence[Result]) -> list[Series]:
        """Return the series that have at least one point."""
        return [each for each in self.select(results) if each.points]

    def describe(self, results: Sequence[Result], subtitle: str) -> str:
        """Return the plotted points as text, for the image's description."""
        lines = (
            f"{each.label}: " + ", ".join(f"{y:.4g} at {rows} rows" for rows, y in each.points)
            for each in self.series(results)
        )
        return "\n".join([subtitle, self.y_label, *lines])

    def draw(self, results: Sequence[Result], subtitle: str) -> "Figure":
        """Draw the series, with a tick at each number of rows that was measured."""
        from matplotlib import style, ticker
        from matplotlib.figure import Figure

        series = self.series(results)
        with style.context(_STYLE, after_reset=True):
            figure = Figure(figsize=(8, 4.2), layout="constrained")
            axes = figure.subplots()
            for label, colour, points, dashed in series:
                x, y = zip(*points, strict=True)
                axes.loglog(x, y, "o--" if dashed else "o-", color=colour, label=label)
            rows = sorted({x for each in series for x, _ in each.points})
            axes.set_xticks(rows, [f"{x:,}" for x in rows])
            axes.set_xticks([], minor=True)
            axes.yaxis.set_major_formatter(lambda y, _: _power_of_ten(y))
            axes.yaxis.set_minor_formatter(ticker.NullFormatter())
            exponents = [math.log10(y) for each in series for _, y in each.points]
            lowest, highest = math.floor(min(exponents)), math.floor(max(exponents)) + 1
            axes.set_ylim(10.0**lowest, 10.0**highest)
            axes.set(xlabel="Rows", ylabel=self.y_label)
            axes.grid()
            axes.set_title(subtitle, fontsize="medium", loc="left")
            figure.suptitle(self.title, fontweight="bold", x=0.075, ha="left")
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return figure

    def save(self, results: Sequence[Result], subtitle: str, path: Path) -> None:
        """Write the plot to `path` as SVG."""
        from matplotlib import style

        description = self.describe(results, subtitle)
        metadata = {"Title": self.title, "Description": description, "Date": None, "Creator": None}
        with style.context(_STYLE, after_reset=True):
            self.draw(results, subtitle).savefig(path, metadata=metadata)


def _power_of_ten(value: float) -> str:
    exponent = round(math.log10(value))
    return f"{value:,g}" if abs(exponent) < 5 else f"1e{exponent}"


def _contenders(value: Callable[[Result], float], results: Sequence[Result]) -> list[Series]:
    """Return a series for each contender, in its fastest mode. Peers are dashed."""
    best, series = fastest(results, "contender", "rows"), []
    for name, (label, colour) in (_OURS | _PEERS).items():
        points = [(each["rows"], value(each)) for each in where(best, contender=name)]
        series.append(Series(label, colour, points, dashed=name in _PEERS))
    return series


def _one_formula(results: Sequence[Result]) -> list[Series]:
    return _contenders(lambda result: 1e3 * result["seconds"], where(results, formulas=1))


def _break_even(results: Sequence[Result]) -> list[Series]:
    points = [(each["rows"], calls) for each in results if (calls := calls_to_repay(each))]
    return [Series("waves", _OURS["GPU"][1], points)]


PLOTS = {
    "throughput.svg": Plot(
        "throughput",
        "Scoring the standard population",
        "GPops/s (nodes × rows a second)",
        partial(_contenders, speed),
    ),
    "one-formula.svg": Plot("few", "Scoring one formula", "ms a call", _one_formula),
    "break-even.svg": Plot(
        "break_even", "Calls that repay compiling one formula", "Calls", _break_even
    ),
}
