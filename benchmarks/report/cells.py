"""Formats numbers, and arranges results into captioned tables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from benchmarks.results import Record, Result

Grid: TypeAlias = list[list[str]]  # whose first row is the header
Cell: TypeAlias = Callable[[Result], str]


def figure(value: float) -> str:
    """Format with three significant digits, or with all those before the point."""
    if value and not 1e-3 <= abs(value) < 1e8:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{mantissa}e{int(exponent)}"
    rounded = f"{value:#.3g}"
    return f"{value:,.0f}" if abs(float(rounded)) >= 100 else rounded


def times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.2f}x"


def field(key: str, spec: str = "") -> Cell:
    """Return a cell that formats `key` by `spec`, and is empty for a result that lacks it."""
    return lambda result: format(result[key], spec) if key in result else ""


def scaled(key: str, factor: float = 1) -> Cell:
    return lambda result: figure(factor * result[key]) if key in result else ""


def speed(result: Result) -> float:
    """Return the throughput in nodes × rows a second."""
    return float(result["nodes"] * result["rows"] / result["seconds"])


def where(results: Sequence[Result], **wanted: Any) -> list[Result]:
    return [each for each in results if wanted.items() <= each.items()]


def fastest(results: Sequence[Result], *keys: str) -> list[Result]:
    """Keep the fastest of the results that agree on `keys`, such as the modes of one peer."""
    groups: dict[tuple[Any, ...], list[Result]] = {}
    for result in results:
        groups.setdefault(tuple(result[key] for key in keys), []).append(result)
    return [min(group, key=lambda result: result["seconds"]) for group in groups.values()]


def listing(results: Sequence[Result], columns: Mapping[str, Cell]) -> Grid:
    """Make a table with a row for each result."""
    return [list(columns), *([cell(result) for cell in columns.values()] for result in results)]


def pivot(results: Sequence[Result], corner: str, row: Cell, column: Cell, cell: Cell) -> Grid:
    """Make a table with a cell for each result. Rows and columns are in order of appearance."""
    cells = {(row(result), column(result)): cell(result) for result in results}
    rows, columns = (dict.fromkeys(key[axis] for key in cells) for axis in (0, 1))
    return [[corner, *columns], *([r, *(cells.get((r, c), "") for c in columns)] for r in rows)]


def origin(record: Record) -> str:
    """Return the card, the host and the date of a record, and whatever qualifies its figures."""
    hardware = record["hardware"]
    host = f"{hardware['cpu']}, {hardware['threads']} threads"
    notes = [
        f"{hardware['gpu'] or 'No GPU'}; {host}; {record['date'][:10]}",
        record.get("note"),
        record["quick"] and "A quick run, whose times mean nothing",
        record["skipped"] and f"Skipped: {', '.join(record['skipped'])}",
        record["errors"] and "Incomplete: a check or a call failed",
    ]
    return " ".join(f"{note}." for note in notes if note)


def markdown(grid: Grid) -> str:
    header, *rows = grid
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
