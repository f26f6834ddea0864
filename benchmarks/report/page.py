"""Fills the marked regions of docs/performance.md, and writes the plots that it shows."""

import re
from collections.abc import Iterable
from pathlib import Path

from benchmarks.report import targets
from benchmarks.report.cells import markdown
from benchmarks.report.plots import PLOTS
from benchmarks.report.tables import TABLES
from benchmarks.results import Record, Records

PAGE = "performance.md"
REGION = re.compile(r"(?ms)^<!-- generated: (\S+) -->\n.*?^<!-- end -->$")
_ABSENT = "Not measured.\n"


def write(records: Records, docs: Path) -> None:
    """Rewrite the page and its plots in the folder `docs`. Delete plots that have no data."""
    page, folder = docs / PAGE, docs / "plots"
    page.write_text(filled(page.read_text(encoding="utf-8"), records), encoding="utf-8")
    for name, plot in PLOTS.items():
        if record := _plotted(name, records):
            folder.mkdir(exist_ok=True)
            plot.save(record["results"], machine_of(record), folder / name)
        else:
            (folder / name).unlink(missing_ok=True)


def filled(page: str, records: Records) -> str:
    """Regenerate the page's marked regions, and leave the text between them as it is."""
    return REGION.sub(
        lambda found: (
            f"<!-- generated: {found[1]} -->\n\n{_region(found[1], records)}\n<!-- end -->"
        ),
        page,
    )


def _plotted(name: str, records: Records) -> Record | None:
    """Return the record that the plot shows, or None if there is nothing to draw."""
    record = records.get(PLOTS[name].scenario)
    return record if record and PLOTS[name].series(record["results"]) else None


def tables_of(scenario: str, record: Record) -> str:
    """Return a scenario's tables, for the console."""
    names = [name for name, table in TABLES.items() if table.scenario == scenario]
    return "".join(_table(name, record) + "\n" for name in names if record["results"])


def summary(records: Records) -> str:
    """Return the table of targets for the console, or "" if none was measured."""
    return _region("targets", records) + "\n" if targets.sources(records) else ""


def _region(name: str, records: Records) -> str:
    if name == "targets":
        return _targets(records) if targets.sources(records) else _ABSENT
    if name == "versions":
        return _versions(records) if records else _ABSENT
    if name in PLOTS:
        return f"![{PLOTS[name].title}](plots/{name})\n" if _plotted(name, records) else _ABSENT
    record = records.get(TABLES[name].scenario)
    return _table(name, record) if record else _ABSENT


def _table(name: str, record: Record) -> str:
    grid = TABLES[name].build(record["results"]) if record["results"] else []
    body = markdown(grid) if len(grid) > 1 else _ABSENT
    return f"{body}\n{_caption([_origin(record)], [record])}"


def _targets(records: Records) -> str:
    """Return the table of targets. If its rows come from several runs, footnotes say which."""
    used = targets.sources(records)
    origins = _distinct(map(_origin, used.values()))
    marks = {origin: f"[{number}]" for number, origin in enumerate(origins, 1)}
    if len(origins) > 1:
        origins = [f"{mark} {origin}" for origin, mark in marks.items()]
        grid = targets.targets(records, {name: marks[_origin(used[name])] for name in used})
    else:
        grid = targets.targets(records)
    return f"{markdown(grid)}\n{_caption(origins, list(used.values()))}"


def _origin(record: Record) -> str:
    return f"{machine_of(record)}; {record['date'][:10]}"


def _caption(origins: list[str], records: list[Record]) -> str:
    notes = list(origins)
    if skipped := _distinct(name for record in records for name in record["skipped"]):
        notes.append(f"Skipped: {', '.join(skipped)}")
    if any(record["errors"] for record in records):
        notes.append("Incomplete: a check or a call failed")
    return f"<sub>{'. '.join(notes)}.</sub>\n"


def machine_of(record: Record) -> str:
    hardware = record["hardware"]
    name = f"{hardware['gpu'] or 'No GPU'}; {hardware['cpu']}, {hardware['threads']} threads"
    return name + "; a quick run, whose times mean nothing" * record["quick"]


def _versions(records: Records) -> str:
    """Return a table with a row for each combination of machine and software."""
    setups: dict[tuple[str, str], list[str]] = {}
    for scenario, record in records.items():
        software = [f"{name} {version}" for name, version in record["versions"].items()]
        if driver := record["hardware"]["cuda_driver"]:
            software.insert(0, f"CUDA driver {driver // 1000}.{driver % 1000 // 10}")
        setups.setdefault((machine_of(record), ", ".join(software)), []).append(scenario)
    rows = ([", ".join(of) if len(setups) > 1 else "All", *setup] for setup, of in setups.items())
    return markdown([["Scenarios", "Machine", "Software"], *rows])


def _distinct(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))
