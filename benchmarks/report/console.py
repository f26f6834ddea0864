"""Formats for a terminal what the page leaves out: every figure of a scenario, and the targets."""

from collections.abc import Sequence

from benchmarks.report import targets
from benchmarks.report.cells import Grid, field, figure, markdown, origin, pivot, where
from benchmarks.results import Record, Records, Result


def figures(scenario: str, record: Record) -> str:
    """Return a table of all of a scenario's results, and the machine that they are from."""
    build, results = _accuracy if scenario == "accuracy" else _raw, record["results"]
    return f"{markdown(build(results))}\n{origin(record)}" if results else origin(record)


def summary(records: Records) -> str:
    """Return the targets beside the figures reached, or "" if none was measured.

    A number in brackets says which run a row is from.
    """
    origins = {name: origin(record) for name, record in targets.sources(records).items()}
    marks = {each: f"[{number}]" for number, each in enumerate(dict.fromkeys(origins.values()), 1)}
    grid = targets.targets(records, {name: marks[each] for name, each in origins.items()})
    footnotes = "".join(f"{mark} {each}\n" for each, mark in marks.items())
    return f"{markdown(grid)}\n{footnotes}\n" if origins else ""


def _raw(results: Sequence[Result]) -> Grid:
    def cell(value: object) -> str:
        return figure(value) if isinstance(value, float) else str(value)

    keys = list(dict.fromkeys(key for result in results for key in result))
    return [keys, *([cell(result.get(key, "")) for key in keys] for result in results)]


def _accuracy(results: Sequence[Result]) -> Grid:
    """Arrange the errors as the table of docs/numerics.md has them."""

    def bounds(function: str) -> str:
        return " / ".join(str(r["bound"]) for r in where(results, function=function, device="cpu"))

    header, *rows = pivot(
        sorted(results, key=lambda result: result["device"]),
        "",
        field("function"),
        lambda r: f"{r['device']} {r['dtype']}",
        field("ulps", ".2f"),
    )
    return [["", "bound", *header[1:]], *([name, bounds(name), *rest] for name, *rest in rows)]
