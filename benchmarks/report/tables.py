"""Builds the tables of each scenario."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from benchmarks.report.cells import (
    Cell,
    Grid,
    fastest,
    field,
    figure,
    listing,
    pivot,
    scaled,
    speed,
    times,
    where,
)
from benchmarks.results import Result

Rows: TypeAlias = Sequence[Result]


class Table(NamedTuple):
    scenario: str
    build: Callable[[Rows], Grid]


TABLES: dict[str, Table] = {}

_MS, _ROWS, _CONTENDER = scaled("seconds", 1e3), field("rows", ","), field("contender")


def _table(scenario: str) -> Callable[[Callable[[Rows], Grid]], Callable[[Rows], Grid]]:
    """Register a table of this scenario under its function's name."""

    def enter(build: Callable[[Rows], Grid]) -> Callable[[Rows], Grid]:
        TABLES[build.__name__] = Table(scenario, build)
        return build

    return enter


def _gpops(result: Result) -> str:
    return figure(speed(result))


def _row_count(result: Result) -> str:
    return "1 row" if result["rows"] == 1 else f"{result['rows']:,} rows"


def _stage_columns(result: Result, *labels: str) -> list[str]:
    return [key for key in result if key not in labels]


@_table("throughput")
def throughput(results: Rows) -> Grid:
    return pivot(fastest(results, "contender", "rows"), "GPops/s", _CONTENDER, _row_count, _gpops)


@_table("throughput")
def throughput_times(results: Rows) -> Grid:
    def contender(result: Result) -> str:
        return ", ".join(result[key] for key in ("contender", "mode") if key in result)

    return pivot(results, "ms", contender, _row_count, _MS)


@_table("new_populations")
def new_populations(results: Rows) -> Grid:
    best = fastest(results, "contender", "formulas", "rows")
    return pivot(best, "ms", _CONTENDER, lambda r: f"{r['formulas']:,} × {_row_count(r)}", _MS)


@_table("few")
def few(results: Rows) -> Grid:
    best = fastest(results, "formulas", "contender", "rows")
    corner = "Formulas: contender, in ms"
    return pivot(best, corner, lambda r: f"{r['formulas']}: {r['contender']}", _row_count, _MS)


def _faster(results: Rows, rival: str, ours: str) -> list[str]:
    """Return the row counts where the rival wins and its best gain; [] if they share none."""
    theirs, own = (
        {each["rows"]: each["seconds"] for each in fastest(where(results, contender=name), "rows")}
        for name in (rival, ours)
    )
    if not (gains := {rows: own[rows] / theirs[rows] for rows in own if rows in theirs}):
        return []
    wins = [f"{rows:,}" for rows, gain in gains.items() if gain > 1]
    if not wins:
        return [rival, ours, f"None up to {max(gains):,}", ""]
    rows = f"All up to {max(gains):,}" if len(wins) == len(gains) else "; ".join(wins)
    return [rival, ours, rows, times(max(gains.values()))]


def _choices(results: Rows, key: str, title: str, pairs: Sequence[tuple[str, str]]) -> Grid:
    grid = [[title, "This", "Is faster than", "On these numbers of rows", "By up to"]]
    for value in dict.fromkeys(each[key] for each in results):
        label = f"{value:,}" if isinstance(value, int) else value
        rows = (_faster(where(results, **{key: value}), *pair) for pair in pairs)
        grid += ([label, *row] for row in rows if row)
    return grid


_RIVALS = [("CPU", "GPU"), ("EvoGP", "GPU"), ("pyoperon", "GPU"), ("pyoperon", "CPU")]


@_table("throughput")
def choices(results: Rows) -> Grid:
    return _choices(results, "formulas", "Formulas", _RIVALS)


@_table("few")
def few_choices(results: Rows) -> Grid:
    return choices(results)


@_table("options")
def options(results: Rows) -> Grid:
    what = {"Work": field("work"), "Formulas": field("formulas", ","), "Rows": _ROWS}
    return listing(results, what | {"ms": _MS, "GPops/s": _gpops})


@_table("losses")
def losses(results: Rows) -> Grid:
    return listing(
        results,
        {
            "Loss": lambda r: f"`{r['loss']}`",
            "Targets": field("targets"),
            "Rows": _ROWS,
            "ms": _MS,
            "Times the first": lambda r: times(r["seconds"] / results[0]["seconds"]),
        },
    )


@_table("reading")
def reading(results: Rows) -> Grid:
    return listing(
        results,
        {
            "On the host": field("reader"),
            "Formulas a call": field("formulas", ","),
            "µs a formula": lambda r: figure(1e6 * r["seconds"] / r["formulas"]),
        },
    )


@_table("evolved")
def evolved(results: Rows) -> Grid:
    return listing(
        results,
        {
            "Evolved by": field("tool"),
            "Formulas": field("formulas", ","),
            "Nodes": field("nodes", ","),
            "Device": field("device"),
            "Rows": _ROWS,
            "Again, ms": _MS,
            "GPops/s": _gpops,
            "New from strings, ms": scaled("new_seconds", 1e3),
        },
    )


@_table("fast_math")
def fast_math(results: Rows) -> Grid:
    errors = {
        f"{title}, {rank}": field(f"{key}_p{percent}", ".1e")
        for title, key in [("Predictions", "prediction"), ("Losses", "loss")]
        for rank, percent in [("median", 50), ("90th", 90), ("99th", 99)]
    }
    same = {f"Same best {n}%": field(f"same_best_{n}", ".1%") for n in (1, 10)}
    return listing(results, {"Relative error": field("arithmetic")} | errors | same)


@_table("accuracy")
def accuracy(results: Rows) -> Grid:
    def bounds(function: str) -> str:
        return " / ".join(str(r["bound"]) for r in where(results, function=function, device="cpu"))

    by_device = sorted(results, key=lambda result: result["device"])
    header, *rows = pivot(
        by_device,
        "",
        field("function"),
        lambda r: f"{r['device']} {r['dtype']}",
        field("ulps", ".2f"),
    )
    return [["", "bound", *header[1:]], *([name, bounds(name), *rest] for name, *rest in rows)]


@_table("startup")
def startup(results: Rows) -> Grid:
    filled = {each["work"]: each for each in where(results, cache="filled")}

    def when_filled(key: str) -> Cell:
        return lambda result: scaled(key)(filled[result["work"]])

    columns = {
        "From `import ptxexpr` to the result, s": field("work"),
        "Empty caches": scaled("seconds"),
        "Filled caches": when_filled("seconds"),
        "Of which the import": when_filled("import_seconds"),
    }
    if where(results, device="cuda"):
        columns["And the CUDA context"] = when_filled("context_seconds")
    return listing(where(results, cache="empty"), columns)


@_table("cpu_startup")
def cpu_startup(results: Rows) -> Grid:
    return startup(results)


@_table("stages")
def stages(results: Rows) -> Grid:
    names = _stage_columns(results[0], "work", "call")
    order = list(dict.fromkeys(each["work"] for each in results))
    return listing(
        sorted(results, key=lambda result: order.index(result["work"])),
        {
            "ms": field("work"),
            "Call": field("call"),
            **{name.capitalize(): lambda r, name=name: f"{1e3 * r[name]:,.2f}" for name in names},
            "In all": lambda r: f"{1e3 * sum(r[name] for name in names):,.2f}",
        },
    )


def calls_to_repay(result: Result) -> float | None:
    """Return the number of calls that repay compiling, or None if compiling saves nothing."""
    saved = result["interpreted_seconds"] - result["compiled_seconds"]
    return max(result["compile_seconds"] / saved, 1) if saved > 0 else None


@_table("break_even")
def break_even(results: Rows) -> Grid:
    return listing(
        results,
        {
            "Rows": _ROWS,
            "Compiling, s": scaled("compile_seconds"),
            "Compiled, ms": scaled("compiled_seconds", 1e3),
            "Interpreted, ms": scaled("interpreted_seconds", 1e3),
            "Calls to repay": lambda r: f"{n:,.0f}" if (n := calls_to_repay(r)) else "never",
        },
    )


@_table("sizes")
def sizes(results: Rows) -> Grid:
    def both(engine: str) -> Callable[[Result], str]:
        first, later = (scaled(f"{engine}{call}_seconds", 1e3) for call in ("_first", ""))
        return lambda result: f"{first(result)} / {later(result)}" if first(result) else "refused"

    engines = {f"{name}, ms": both(name.lower()) for name in ("CPU", "Compiled", "Interpreted")}
    return listing(results, {"Nodes": field("nodes", ",")} | engines)


@_table("fits")
def fits(results: Rows) -> Grid:
    return listing(
        sorted(results, key=lambda result: result["rows"]),
        {
            "Rows": _ROWS,
            "Work": field("work"),
            "ms": _MS,
            "Fits/s": lambda r: figure(r["fits"] / r["seconds"]),
            "Iterations run": field("iterations", ".1f"),
        },
    )


@_table("cpu_fits")
def cpu_fits(results: Rows) -> Grid:
    [ours] = where(results, contender="ptxexpr, new")
    return listing(
        results,
        {
            _row_count(ours): _CONTENDER,
            "Fits/s": scaled("fits_per_second"),
            "ptxexpr, new, is": lambda r: times(ours["fits_per_second"] / r["fits_per_second"]),
            "Iterations run": field("iterations", ".1f"),
            "Median loss, of the start's": field("loss_ratio", ".3f"),
        },
    )


@_table("fit_memory")
def fit_memory(results: Rows) -> Grid:
    return listing(
        results,
        {
            "Rows": _ROWS,
            "Most device memory in a fit, MB": scaled("peak_bytes", 1e-6),
            "The Jacobian would be, MB": scaled("jacobian_bytes", 1e-6),
        },
    )


@_table("derivatives")
def derivatives(results: Rows) -> Grid:
    return listing(results, {"Call": field("work"), "Rows": _ROWS, "ms": _MS})


@_table("certified")
def certified(results: Rows) -> Grid:
    return listing(
        results,
        {
            "Start": field("start"),
            "Device": field("device"),
            "With 5 digits or more": lambda r: f"{r['with_5_digits']} of {r['problems']}",
            "Fewest digits": field("fewest_digits", ".1f"),
            "Median iterations": field("median_iterations", ".0f"),
            "Most": field("most_iterations"),
        },
    )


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


def _by_formula(results: Rows, unit: str, cell: Callable[[Result], str]) -> Grid:
    corner = f"{_row_count(results[0])}, {unit}"
    return pivot(results, corner, _CONTENDER, field("formula"), cell)


@_table("single")
def single(results: Rows) -> Grid:
    def bandwidth(result: Result) -> str:
        rate = result["bytes"] / result["seconds"]
        return f"{rate / 1e12:.2f} ({rate / result['copy_bytes_per_second']:.1%})"

    unit = f"TB/s (share of a copy's {results[0]['copy_bytes_per_second'] / 1e12:.2f})"
    extra = map(field("extra_bytes", ","), where(results, contender="ptxexpr"))
    return [*_by_formula(results, unit, bandwidth), ["Bytes that ptxexpr takes besides", *extra]]


@_table("single")
def single_first(results: Rows) -> Grid:
    return _by_formula(results, "first call, s", scaled("first_seconds"))


@_table("cpu_single")
def cpu_single(results: Rows) -> Grid:
    return _by_formula(results, "ms", _MS)


@_table("outputs")
def outputs(results: Rows) -> Grid:
    def share(result: Result) -> str:
        copy = result.get("copy_bytes_per_second")
        return f"{result['bytes'] / result['seconds'] / copy:.1%}" if copy else ""

    what = {"Device": field("device"), "Contender": _CONTENDER, "Rows": _ROWS}
    return listing(results, what | {"ms": _MS, "Share of a copy's bandwidth": share})


@_table("scalars")
def scalars(results: Rows) -> Grid:
    return pivot(results, "µs a call", _CONTENDER, field("formula"), scaled("seconds", 1e6))


@_table("calls")
def calls(results: Rows) -> Grid:
    return _by_formula(results, "µs", scaled("seconds", 1e6))


@_table("small_calls")
def small_calls(results: Rows) -> Grid:
    def case(result: Result) -> str:
        return f"{result['formula']}, {result['dtype']}: `{result['contender']}`"

    return pivot(results, "µs", case, _row_count, scaled("seconds", 1e6))


@_table("small_scores")
def small_scores(results: Rows) -> Grid:
    def case(result: Result) -> str:
        return f"{result['device']}, a {result['form']}"

    corner = f"{_row_count(results[0])}, µs"
    return pivot(results, corner, case, field("formula"), scaled("seconds", 1e6))


@_table("bus")
def bus(results: Rows) -> Grid:
    return pivot(results, "ms", lambda r: f"{r['contender']}, {r['layout']}", _row_count, _MS)


@_table("bus")
def bus_choices(results: Rows) -> Grid:
    return _choices(
        results, "layout", "Host data", [("numexpr", "ptxexpr"), ("cupy.fuse", "ptxexpr")]
    )


@_table("budget")
def budget(results: Rows) -> Grid:
    return listing(
        results,
        {
            "Call": field("work"),
            **{f"{n.title()}, MB": scaled(f"{n}_bytes", 1e-6) for n in ("table", "budget", "peak")},
            "ms": _MS,
            "Table, GB/s": lambda r: figure(r["table_bytes"] / r["seconds"] / 1e9),
        },
    )


_MEMORY = {f"{side.title()}, MB": scaled(f"{side}_bytes", 1e-6) for side in ("host", "device")}


@_table("queued")
def queued(results: Rows) -> Grid:
    when = {"Stream": field("stream"), "After generation": field("after", ",")}
    return listing(results, when | _MEMORY)


@_table("rounds")
def rounds(results: Rows) -> Grid:
    return listing(results, {"After round": field("after", ",")} | _MEMORY)


def _gain(result: Result) -> str:
    return times(result["stock_seconds"] / result["seconds"])


@_table("gplearn")
def gplearn(results: Rows) -> Grid:
    what = {"Rows": _ROWS, "Fit by": field("fit_by")}
    return listing(results, what | {"Seconds": scaled("seconds"), "Gain": _gain})


@_table("ties")
def ties(results: Rows) -> Grid:
    return listing(
        results,
        {
            "Settings": field("settings"),
            "Seeds that end in stock's program": lambda r: f"{r['same']} of {r['seeds']}",
        },
    )


@_table("deap")
def deap(results: Rows) -> Grid:
    seconds = {"NumPy, s": scaled("stock_seconds"), "`BatchMap`, s": scaled("seconds")}
    return listing(results, {"Rows": _ROWS} | seconds | {"Gain": _gain})


@_table("dask")
def dask(results: Rows) -> Grid:
    what = {"Call": field("call"), "Rows": _ROWS, "Shared out": field("shared")}
    seconds = {"In one process, ms": scaled("local_seconds", 1e3), "On the cluster, ms": _MS}
    return listing(results, what | seconds)


@_table("generation")
def generation(results: Rows) -> Grid:
    columns = {"Contender": _CONTENDER, "Formulas": field("formulas", ","), "Rows": _ROWS}
    return listing(fastest(results, "contender"), columns | {"A generation, ms": _MS})


@_table("training")
def training(results: Rows) -> Grid:
    what = {"Device": field("device"), "By": field("by"), "Parameters": field("parameters", ",")}
    cost = {"Contender": _CONTENDER, "ms": _MS, "Most memory, MB": scaled("peak_bytes", 1e-6)}
    return listing(results, what | cost)
