"""Reads and writes the JSON file, which has a record for each scenario, by name."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NotRequired, TypeAlias, TypedDict

import numpy as np

# One measurement: what it is of, and raw numbers in seconds, bytes and counts.
Result: TypeAlias = dict[str, Any]
Results: TypeAlias = Iterator[Result]


class Record(TypedDict):
    date: str
    quick: bool
    seconds: float  # that the scenario took
    hardware: dict[str, Any]
    versions: dict[str, str]
    skipped: dict[str, str]  # why, by name
    errors: list[str]  # tracebacks
    results: list[Result]
    note: NotRequired[str]  # added to a published record, for its captions


Records: TypeAlias = dict[str, Record]


def plain(result: Result) -> Result:
    """Convert NumPy's numbers to Python's, and drop those that JSON cannot hold."""
    items = ((k, v.item() if isinstance(v, np.generic) else v) for k, v in result.items())
    return {k: v for k, v in items if not isinstance(v, float) or math.isfinite(v)}


def merged(old: Records, new: Records) -> Records:
    """Replace old records with new ones, except where the new run skipped the whole scenario."""
    return old | {
        name: record
        for name, record in new.items()
        if record["results"] or record["errors"] or name not in old
    }


def load(path: Path) -> Records:
    records: Records = json.loads(path.read_text(encoding="utf-8"))
    return records


def add(path: Path, records: Records) -> None:
    """Merge the records into the file atomically, so that a killed run leaves it whole."""
    records = merged(load(path) if path.exists() else {}, records)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".new")
    draft.write_text(json.dumps(records, indent=1, allow_nan=False) + "\n", encoding="utf-8")
    draft.replace(path)
