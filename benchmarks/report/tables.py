"""Builds the tables of docs/performance.md, each from the results of one scenario or two."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from benchmarks.report.cells import (
    Grid,
    fastest,
    field,
    figure,
    listing,
    pivot,
    scaled,
    speed,
    where,
)
from benchmarks.results import Result

Rows: TypeAlias = Sequence[Result]
Build: TypeAlias = Callable[[Rows], Grid]


class Table(NamedTuple):
    scenarios: tuple[str, ...]
    build: Build


TABLES: dict[str, Table] = {}

_MS, _US, _CONTENDER = scaled("seconds", 1e3), scaled("seconds", 1e6), field("contender")


def _table(*scenarios: str) -> Callable[[Build], Build]:
    """Register a table of these scenarios under its function's name."""

    def enter(build: Build) -> Build:
        TABLES[build.__name__] = Table(scenarios, build)
        return build

    return enter


def _row_count(result: Result) -> str:
    return "1 row" if result["rows"] == 1 else f"{result['rows']:,} rows"


def _ms(results: Rows, **wanted: object) -> str:
    """Format the milliseconds of the fastest result that matches, or return "" if none does."""
    return "".join(map(_MS, fastest(where(results, **wanted))))


@_table("new_populations", "throughput")
def scores(results: Rows) -> Grid:
    def row(device: str, new: Result, *others: str) -> list[str]:
        race = where(results, formulas=new["formulas"], rows=new["rows"])
        size = f"{device}, {new['formulas']:,} × {_row_count(new)}"
        return [size, _MS(new), *(_ms(race, contender=name) for name in others), figure(speed(new))]

    on_gpu = sorted(where(results, contender="Device arrays"), key=speed, reverse=True)
    on_cpu = where(results, contender="CPU, host arrays")
    inputs = "New from host arrays", "New from strings"
    return [
        ["ms", "New", "Again", *inputs, "EvoGP", "pyoperon", "New, in nodes × rows a second"],
        *(row("GPU", new, "GPU", "Host arrays", "Strings", "EvoGP", "") for new in on_gpu),
        *(row("CPU", new, "CPU, again", "", "", "", "pyoperon") for new in on_cpu),
    ]


@_table("throughput")
def throughput(results: Rows) -> Grid:
    return pivot(fastest(results, "contender", "rows"), "Again, ms", _CONTENDER, _row_count, _MS)


@_table("reading")
def reading(results: Rows) -> Grid:
    whole = [each for each in results if each["formulas"] > 1]
    each = {"µs a formula": lambda r: figure(1e6 * r["seconds"] / r["formulas"])}
    return listing(whole, {"Reading on the host": field("reader")} | each)


@_table("fits")
def fits(results: Rows) -> Grid:
    return listing(
        where(results, work="new from device arrays"),
        {
            "GPU": _row_count,
            "New, ms": _MS,
            "Again, ms": lambda r: _ms(results, work="again", rows=r["rows"]),
            "New, fits a second": lambda r: figure(r["fits"] / r["seconds"]),
            "Iterations run": field("iterations", ".1f"),
        },
    )


@_table("cpu_fits")
def cpu_fits(results: Rows) -> Grid:
    return listing(
        sorted(results, key=lambda result: result["contender"] != "ptxexpr, new"),
        {
            f"CPU, {_row_count(results[0])}": _CONTENDER,
            "Fits a second": scaled("fits_per_second"),
            "Iterations run": field("iterations", ".1f"),
            "Median loss, of the start's": field("loss_ratio", ".3f"),
        },
    )


@_table("certified")
def certified(results: Rows) -> Grid:
    def row(device: str) -> list[str]:
        own = where(results, device=device)
        good, count = (sum(each[key] for each in own) for key in ("with_5_digits", "problems"))
        return [device, f"{good} of {count}", f"{min(each['fewest_digits'] for each in own):.1f}"]

    devices = dict.fromkeys(each["device"] for each in results)
    return [["Device", "Fits with 5 digits or more", "Fewest digits"], *map(row, devices)]


@_table("quality")
def quality(results: Rows) -> Grid:
    return listing(
        results,
        {
            f"Of {results[0]['formulas']:,} formulas": field("solver"),
            "Against SciPy's `trf`, its default": field("trf", ".1%"),
            "Against its `lm`": field("lm", ".1%"),
        },
    )


@_table("small_calls")
def small_calls(results: Rows) -> Grid:
    def race(ours: Result) -> str:
        case = {key: ours[key] for key in ("formula", "dtype", "rows")}
        return f"{_US(ours)} / {_US(*where(results, contender='lambdify', **case))}"

    compiled = where(results, contender="compile", dtype="float32")
    return pivot(compiled, "µs, ptxexpr / sympy", field("formula"), _row_count, race)


@_table("single")
def single(results: Rows) -> Grid:
    def bandwidth(result: Result) -> str:
        rate = result["bytes"] / result["seconds"]
        return f"{rate / 1e12:.2f} ({rate / result['copy_bytes_per_second']:.0%})"

    corner = f"{_row_count(results[0])}, TB/s (share of a copy's)"
    return pivot(results, corner, _CONTENDER, field("formula"), bandwidth)


@_table("startup", "cpu_startup")
def startup(results: Rows) -> Grid:
    def when_filled(key: str) -> Callable[[Result], str]:
        return lambda r: scaled(key)(
            where(results, work=r["work"], device=r["device"], cache="filled")[0]
        )

    return listing(
        where(results, cache="empty"),
        {
            "Seconds": field("work"),
            "Device": field("device"),
            "Empty caches": scaled("seconds"),
            "Filled caches": when_filled("seconds"),
            "Of which the import": when_filled("import_seconds"),
        },
    )
