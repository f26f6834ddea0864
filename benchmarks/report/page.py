"""Fills the marked regions of docs/performance.md, and writes the plot that it shows."""

import re
from pathlib import Path

from benchmarks.report import plot
from benchmarks.report.cells import markdown, origin
from benchmarks.report.tables import TABLES
from benchmarks.results import Records, Result

PAGE = "performance.md"
REGION = re.compile(r"(?ms)^<!-- generated: (\S+) -->\n.*?^<!-- end -->$")


def write(records: Records, docs: Path) -> None:
    """Rewrite the page and its plot in the folder `docs`."""
    page = docs / PAGE
    page.write_text(filled(page.read_text(encoding="utf-8"), records), encoding="utf-8")
    results, caption = sources("scores", records)
    if results:
        plot.save(results, caption, docs / plot.FILE)


def filled(page: str, records: Records) -> str:
    """Regenerate the page's marked regions. One whose scenarios have no results stays as it is."""

    def region(found: re.Match[str]) -> str:
        results, caption = sources(name := found[1], records)
        if not results:
            return found[0]
        table = markdown(TABLES[name].build(results))
        return f"<!-- generated: {name} -->\n{table}\n<sub>{caption}</sub>\n<!-- end -->"

    return REGION.sub(region, page)


def sources(table: str, records: Records) -> tuple[list[Result], str]:
    """Return the results that a table is built from, and a caption that names their machines."""
    used = [records[name] for name in TABLES[table].scenarios if name in records]
    caption = " ".join(dict.fromkeys(map(origin, used)))
    return [result for record in used for result in record["results"]], caption
