"""Fills the marked regions of docs/performance.md, and writes the plots that it shows."""

import re
from collections.abc import Iterable
from pathlib import Path

from benchmarks.report import svg, targets
from benchmarks.report.cells import markdown
from benchmarks.report.plots import PLOTS
from benchmarks.report.tables import TABLES
from benchmarks.results import Record, Records

PAGE = "performance.md"
REGION = re.compile(r"(?ms)^<!-- generated: (\S+) -->\n.*?^<!-- end -->$")
_ABSENT = "Not measured.\n"


def write(records: Records, docs: Path) -> None:
    page, folder = docs / PAGE, docs / "plots"
    page.write_text(filled(page.read_text(encoding="utf-8"), records), encoding="utf-8")
    for name in PLOTS:
        if drawing := plot(name, records):
            folder.mkdir(exist_ok=True)
            (folder / name).write_text(drawing, encoding="utf-8")
        else:
            (folder / name).unlink(missing_ok=True)


def filled(page: str, records: Records) -> str:
    """The text between the regions stays as it is."""
    return REGION.sub(
        lambda found: (
            f"<!-- generated: {found[1]} -->\n\n{_region(found[1], records)}\n<!-- end -->"
        ),
        page,
    )


def plot(name: str, records: Records) -> str | None:
    """None if there is nothing to draw."""
    scenario, title, y_label, lines_of = PLOTS[name]
    record = records.get(scenario)
    if record and (lines := [line for line in lines_of(record["results"]) if line.points]):
        return svg.chart(title, _machine(record), "Rows", y_label, lines)
    return None


def tables_of(scenario: str, record: Record) -> str:
    """For the console."""
    names = [name for name, table in TABLES.items() if table.scenario == scenario]
    return "".join(_table(name, record) + "\n" for name in names if record["results"])


def summary(records: Records) -> str:
    """For the console: the targets, if any was measured."""
    return _region("targets", records) + "\n" if targets.sources(records) else ""


def _region(name: str, records: Records) -> str:
    if name == "targets":
        used = list(targets.sources(records).values())
        return f"{markdown(targets.targets(records))}\n{_caption(used)}" if used else _ABSENT
    if name == "versions":
        return _versions(records) if records else _ABSENT
    if name in PLOTS:
        return f"![{PLOTS[name].title}](plots/{name})\n" if plot(name, records) else _ABSENT
    record = records.get(TABLES[name].scenario)
    return _table(name, record) if record else _ABSENT


def _table(name: str, record: Record) -> str:
    grid = TABLES[name].build(record["results"]) if record["results"] else []
    return f"{markdown(grid) if len(grid) > 1 else _ABSENT}\n{_caption([record])}"


def _caption(records: list[Record]) -> str:
    notes = _distinct(f"{_machine(record)}; {record['date'][:10]}" for record in records)
    if skipped := _distinct(name for record in records for name in record["skipped"]):
        notes.append(f"Skipped: {', '.join(skipped)}")
    if any(record["errors"] for record in records):
        notes.append("Incomplete: a check or a call failed")
    return f"<sub>{'. '.join(notes)}.</sub>\n"


def _machine(record: Record) -> str:
    hardware = record["hardware"]
    name = f"{hardware['gpu'] or 'No GPU'}; {hardware['cpu']}, {hardware['threads']} threads"
    return name + "; a quick run, whose times mean nothing" * record["quick"]


def _versions(records: Records) -> str:
    """A row for each setup, so one if all were measured together."""
    setups: dict[tuple[str, str], list[str]] = {}
    for scenario, record in records.items():
        software = [f"{name} {version}" for name, version in record["versions"].items()]
        if driver := record["hardware"]["cuda_driver"]:
            software.insert(0, f"CUDA driver {driver // 1000}.{driver % 1000 // 10}")
        setups.setdefault((_machine(record), ", ".join(software)), []).append(scenario)
    rows = ([", ".join(of) if len(setups) > 1 else "All", *setup] for setup, of in setups.items())
    return markdown([["Scenarios", "Machine", "Software"], *rows])


def _distinct(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))
