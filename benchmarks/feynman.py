"""Reads the formulas of Udrescu and Tegmark's AI Feynman, which are not part of the repository."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np

_NUMPY = {name: getattr(np, name) for name in ["exp", "sqrt", "sin", "cos", "tanh", "arcsin", "pi"]}


class Law(NamedTuple):
    name: str
    formula: str
    ranges: dict[str, tuple[float, float]]

    def sample(self, rows: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {name: rng.uniform(*ends, rows) for name, ends in self.ranges.items()}

    def by_numpy(self, columns: dict[str, np.ndarray]) -> np.ndarray:
        return eval(self.formula, {"__builtins__": {}, "ln": np.log, **_NUMPY}, columns)


def laws(folder: Path) -> list[Law]:
    """Read the formulas from `folder`. Return an empty list if it lacks their file."""
    if not (path := folder / "FeynmanEquations.csv").exists():
        return []
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["Formula"]]
    return [Law(row["Filename"], row["Formula"], _ranges(row)) for row in rows]


def _ranges(row: dict[str, str]) -> dict[str, tuple[float, float]]:
    return {
        name: (float(row[f"v{i}_low"]), float(row[f"v{i}_high"]))
        for i in range(1, 11)
        if (name := row[f"v{i}_name"])
    }
