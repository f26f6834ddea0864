"""Checks the keywords of `fit`, and draws the restarts."""

from typing import Any, NamedTuple

import numpy as np

from ptxexpr.errors import OptionError
from ptxexpr.ir.program import Floats
from ptxexpr.losses.builtin import Objective
from ptxexpr.losses.gram import Gram
from ptxexpr.options import check_count
from ptxexpr.util.scalars import is_real, to_float

# One thread solves a formula's equations, in a time that grows as the cube of this.
MAX_PARAMETERS = 128


class FitOptions(NamedTuple):
    iterations: int
    tolerance: float | None
    # What each restart multiplies a formula's first parameter by, its second, and so on. All
    # formulas have the same factors, so that a fit depends on neither its index nor the others.
    # A quarter of them are negative, and one in sixteen is beyond 10.
    factors: Floats
    objective: Objective

    @staticmethod
    def of(
        iterations: object, restarts: object, tolerance: object, seed: Any, objective: Objective
    ) -> "FitOptions":
        objective.check_fittable()
        if tolerance is not None and not (is_real(tolerance) and 0 <= to_float(tolerance) < 1):
            raise OptionError(f"tolerance must be a number from 0 to below 1, not {tolerance!r}")
        steps, draws = check_count(iterations, "iterations"), check_count(restarts, "restarts")
        try:  # NumPy's generators are slow to import
            rng = np.random.default_rng(seed) if draws or seed is not None else None
        except (TypeError, ValueError):
            raise OptionError(
                f"seed must be an integer from 0 or a NumPy Generator, not {seed!r}"
            ) from None
        shape = draws, MAX_PARAMETERS
        factors = 1 + rng.standard_cauchy(shape) if rng else np.empty(shape)
        return FitOptions(
            steps, None if tolerance is None else to_float(tolerance), factors, objective
        )

    @property
    def scaled(self) -> bool:
        return self.objective.scaled

    @property
    def gram(self) -> Gram:
        return Gram.fitting(self.objective)

    @property
    def restarts(self) -> int:
        return len(self.factors)

    @property
    def passes(self) -> int:
        """Return the most passes over the rows that the solver takes."""
        return self.iterations + 1 + self.scaled
