"""Samples and judges the SRSD-Feynman problems of Matsubara and others (arXiv:2206.10540).

Their variables have realistic magnitudes, so their constants run from 1e-83 to 1e87. `laws.judge`
rounds constants to 3 decimals, which would erase many of them. This judge rounds nothing.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sympy

from benchmarks.laws import ROWS, Verdict, _values

_TOLERANCE = 1e-5  # relative, which leaves room for constants that were fitted in float32
_SHARE = 0.99  # of the rows, as on some the terms cancel


class Law(NamedTuple):
    name: str
    formula: str  # over x0, x1, ...
    variables: list[dict[str, Any]]

    def expression(self) -> sympy.Expr:
        return sympy.sympify(self.formula)

    def sample(self, seed: int, noise: float = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return X and y. As in SRSD, a row is drawn again unless its y is a normal float32."""
        rng, single = np.random.default_rng(seed), np.finfo(np.float32)
        x, y = np.empty((0, len(self.variables))), np.empty(0)
        while len(y) < ROWS:
            drawn = np.column_stack([_draw(variable, rng) for variable in self.variables])
            with np.errstate(all="ignore"):
                values = _values(self.expression(), drawn)
            valid = (single.tiny <= abs(values)) & (abs(values) <= single.max)
            if not valid.any():
                raise ValueError(f"no row of {self.name} has a target within float32's range")
            x, y = np.vstack([x, drawn[valid]])[:ROWS], np.append(y, values[valid])[:ROWS]
        return x, y + rng.normal(0, noise * np.sqrt(np.mean(y**2)), ROWS)


def laws(path: Path) -> list[Law]:
    problems = json.loads(path.read_text(encoding="utf-8"))
    return [Law(each["name"], each["formula"], each["variables"]) for each in problems]


def judge(law: Law, model: sympy.Expr) -> Verdict:
    """Call a model solved if it is a multiple of the law, row by row, to five digits.

    Its constant term may be left out. A term of the law that the rows hardly show is not required.
    """
    x, y = law.sample(seed=2**31)
    with np.errstate(all="ignore"):
        r2 = 1 - np.mean((_values(model, x) - y) ** 2) / y.var()
        ratios = (_values(form, x) / y for form in (model, model.as_coeff_Add()[1]))
        shares = [np.mean(abs(ratio / np.median(ratio) - 1) < _TOLERANCE) for ratio in ratios]
    return Verdict(bool(r2 > 0.999), bool(r2 > 0.5 and max(shares) >= _SHARE))


def _draw(variable: dict[str, Any], rng: np.random.Generator) -> np.ndarray:
    low, high = variable["min"], variable["max"]
    if variable["law"] == "log-uniform":
        values = np.exp(rng.uniform(np.log(low), np.log(high), ROWS))
    elif variable["law"] == "integer":
        values = rng.integers(int(low), int(high), ROWS)  # as in SRSD, never `high` itself
    else:
        values = rng.uniform(low, high, ROWS)
    return values * rng.choice([1.0] * variable["positive"] + [-1.0] * variable["negative"], ROWS)
