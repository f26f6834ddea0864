"""The plots of each scenario."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from benchmarks.report.cells import fastest, speed, where
from benchmarks.report.svg import Line
from benchmarks.report.tables import calls_to_repay
from benchmarks.results import Result

_BLUE, _GREEN, _PURPLE = "#2f81f7", "#2da44e", "#a371f7"
_TEAL, _ORANGE, _PINK = "#1b9aaa", "#e16f24", "#db61a2"
# A contender's label and colour. Peers are dashed.
_OURS = {
    "GPU, fast_math": ("ptxexpr GPU, fast_math", _GREEN),
    "GPU": ("ptxexpr GPU", _BLUE),
    "GPU, float64": ("ptxexpr GPU, float64", _PURPLE),
    "CPU": ("ptxexpr CPU", _TEAL),
}
_PEERS = {"EvoGP": ("EvoGP, its best mode", _ORANGE), "pyoperon": ("pyoperon", _PINK)}


class Plot(NamedTuple):
    """Against rows."""

    scenario: str
    title: str
    y_label: str
    lines: Callable[[Sequence[Result]], list[Line]]


def _contenders(value: Callable[[Result], float], results: Sequence[Result]) -> list[Line]:
    best = fastest(results, "contender", "rows")
    return [
        Line(*style, name in _PEERS, [(r["rows"], value(r)) for r in where(best, contender=name)])
        for name, style in (_OURS | _PEERS).items()
    ]


def _one_formula(results: Sequence[Result]) -> list[Line]:
    return _contenders(lambda result: 1e3 * result["seconds"], where(results, formulas=1))


def _repayment(results: Sequence[Result]) -> list[Line]:
    lines, works = [], dict.fromkeys(each["work"] for each in results)
    for work, colour in zip(works, (_BLUE, _PURPLE, _GREEN), strict=False):
        points = [(r["rows"], n) for r in where(results, work=work) if (n := calls_to_repay(r))]
        lines.append(Line(work, colour, False, points))
    return lines


PLOTS = {
    "throughput.svg": Plot(
        "throughput",
        "Scoring the standard population",
        "GPops/s (nodes × rows a second)",
        partial(_contenders, speed),
    ),
    "one-formula.svg": Plot("few", "Scoring one formula", "ms a call", _one_formula),
    "break-even.svg": Plot("break_even", "Calls that repay compiling", "Calls", _repayment),
}
