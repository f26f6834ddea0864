"""Reads the nonlinear regressions of NIST's Statistical Reference Datasets."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ptxexpr as px

_FIRST_DATA_LINE = 60


class Problem(NamedTuple):
    name: str
    model: str
    columns: dict[str, np.ndarray]
    y: np.ndarray
    starts: np.ndarray  # (2, parameters)
    certified: np.ndarray
    deviations: np.ndarray  # the certified standard deviations

    def fit(self, device: str | None) -> px.FitResult:
        """Fit from both starts, in float64, until they converge."""
        names = [f"b{i + 1}" for i in range(len(self.certified))]
        data = px.Dataset(self.columns, self.y, device=device)
        return px.fit([self.model] * 2, data, parameters=names, params=self.starts, iterations=5000)

    def jittered(self, share: float, rng: np.random.Generator) -> "Problem":
        return self._replace(starts=self.starts * rng.normal(1, share, self.starts.shape))

    def digits(self, params: np.ndarray) -> np.ndarray:
        """Count the correct digits of the worst parameter in each row. NIST certifies 11."""
        return -np.log10(np.maximum(abs(params / self.certified - 1).max(-1), 1e-11))


def problems(folder: Path) -> list[Problem]:
    return [_read(path) for path in sorted(folder.glob("*.dat"))]


def _read(path: Path) -> Problem:
    lines = path.read_text().splitlines()
    header = "\n".join(lines[:_FIRST_DATA_LINE])
    [(response, model)] = re.findall(r"(?s)Model:.*?(y|log\[y\])\s+=(.*?)\+\s+e\s", header)
    values = np.loadtxt(re.findall(r"(?m)^\s*b\d+\s*=(.*)", header))
    y, *xs = np.loadtxt(lines[_FIRST_DATA_LINE:]).T
    return Problem(
        path.stem,
        " ".join(model.split()).replace("[", "(").replace("]", ")"),
        dict(zip(["x"] if len(xs) == 1 else ["x1", "x2"], xs, strict=True)),
        y if response == "y" else np.log(y),
        values[:, :2].T,
        values[:, 2],
        values[:, 3],
    )
