"""Fits a population: draws its restarts, sends it to the solver in groups, and keeps the best."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr import losses
from ptxexpr.derivatives import by_parameters
from ptxexpr.engines import descent
from ptxexpr.engines.job import Job, Question
from ptxexpr.errors import DataError, OptionError
from ptxexpr.formulas import Formulas
from ptxexpr.ir import Floats, Integers
from ptxexpr.ops.machine import FLOAT32, FLOAT64
from ptxexpr.products import NORMAL, SCALED_NORMAL, Members
from ptxexpr.scalars import is_real, to_float
from ptxexpr.scoring import Scorer
from ptxexpr.solver import FitStatus

# One thread solves a formula's equations, in a time that grows as the cube of this.
MOST_PARAMETERS = 128
_TOLERANCES = {FLOAT32: 1e-7, FLOAT64: 1e-15}
_GROUP_BYTES = 64 * 2**20
_MOST_REPEATS = 10**9
# A restart must beat the given start's fit by this share, which is more than rounding.
_HANDICAP = 1e-6


class Recipe(NamedTuple):
    iterations: int
    restarts: int
    tolerance: float | None
    rng: np.random.Generator | None  # if there are restarts
    scaled: bool

    @staticmethod
    def of(
        iterations: object, restarts: object, tolerance: object, seed: Any, scaled: bool
    ) -> "Recipe":
        if tolerance is not None and not (is_real(tolerance) and 0 <= to_float(tolerance) < 1):
            raise OptionError(f"tolerance must be a number from 0 to below 1, not {tolerance!r}")
        steps, draws = _check_count(iterations, "iterations"), _check_count(restarts, "restarts")
        try:
            rng = np.random.default_rng(seed) if draws or seed is not None else None
        except (TypeError, ValueError):
            raise OptionError(
                f"seed must be an integer from 0 or a NumPy Generator, not {seed!r}"
            ) from None
        return Recipe(steps, draws, None if tolerance is None else to_float(tolerance), rng, scaled)


class Fits(NamedTuple):
    values: Floats  # (formulas, parameters)
    scores: tuple[Floats, ...]  # as `losses.scores` gives them
    status: NDArray[np.int8]
    iterations: Integers


def fit(written: Formulas, free: Formulas, scorer: Scorer, params: object, recipe: Recipe) -> Fits:
    """`free` is `written` with its parameters declared. The scorer has bound it to `params`.

    The solver's own losses only steer it. The start and the end are judged as `score` would judge
    them, so that the caller finds the same bits, and never a result that is worse than its start.
    """
    job, start = scorer.job, free.values(params)
    loss, used = losses.check_loss("mse", None, recipe.scaled), job.plan.resolver.parameters
    if written.parameters is None and free.named and not used and free.count:
        raise DataError(f"no formula uses {free.named[0]!r} or another key of params, to fit")

    def scores(values: Floats) -> tuple[Floats, ...]:
        if free is written or free.named is not None:
            return losses.scores(scorer.under(job.plan, _among(job, free, values)), loss)
        # Constants that were not declared are folded, in float64, and so round otherwise.
        fixed = written if values is start and params is None else written.holding(values)
        plan = fixed.plan(job.plan.resolver.roles)
        return losses.scores(scorer.under(plan, job.parameters[:1, :0]), loss)

    values, status, iterations = _descend(free, scorer, start, recipe)
    before, after = scores(start), scores(values)
    no_better = ~(after[0] < before[0])
    values[no_better] = start[no_better]
    final = tuple(np.where(no_better, *pair) for pair in zip(before, after, strict=True))
    status[status == FitStatus.NOT_FINITE] = FitStatus.NO_DERIVATIVE  # if only its sums were not
    status[final[0] == math.inf] = FitStatus.NOT_FINITE
    return Fits(values, final, status, iterations)


def _descend(
    formulas: Formulas, scorer: Scorer, start: Floats, recipe: Recipe
) -> tuple[Floats, NDArray[np.int8], Integers]:
    count, sample, starts = len(start), scorer.sample, 1 + recipe.restarts
    values, iterations = start.copy(), np.zeros(count, np.int64)
    status = np.full(count, FitStatus.NO_PARAMETERS, np.int8)
    if not start.size:
        return values, status, iterations

    job = by_parameters(formulas, scorer.job, strict=False)
    occurs = job.outputs(on_gpu=scorer.device is not None) > 0
    widths = occurs.sum(1)
    status[widths > MOST_PARAMETERS] = FitStatus.TOO_MANY_PARAMETERS
    # The widest go first: a warp's solves are then alike, and a pass ends with its shortest tasks.
    chosen = np.flatnonzero((widths > 0) & (widths <= MOST_PARAMETERS))
    chosen = chosen[np.argsort(-widths[chosen].astype(np.int16), kind="stable")]
    columns, places = _columns(occurs, widths), _places(job)
    factors = 1 + recipe.rng.standard_cauchy((starts - 1, MOST_PARAMETERS)) if recipe.rng else None

    products = SCALED_NORMAL if recipe.scaled else NORMAL
    level = sample.moments[0] if recipe.scaled else 0.0
    tolerance = _TOLERANCES[job.format] if recipe.tolerance is None else recipe.tolerance
    passes, least = 1 + recipe.scaled + recipe.iterations, np.full(count, math.nan)
    job.progress.expect(passes * len(chosen) * starts * len(sample.y))
    sizes = descent.bytes_for(products, widths[chosen], job.parameters.shape[1])
    for numbers in _groups(sizes, starts, min(_GROUP_BYTES, (job.budget or 2**62) // 4)):
        own, restart = chosen[numbers // starts], numbers % starts
        own_columns = columns[own, : widths[own[0]]]
        parameters = job.parameters[own if len(job.parameters) > 1 else 0 * own]
        members = Members.of(products, own, widths[own], parameters, np.zeros((len(own), 3)))
        if factors is not None:
            _scatter(members, places[own_columns], restart, factors)
        question = Question(products, members, level=level)
        ended = descent.descend(
            job, scorer.device, question, sample.observed, places[own_columns], passes, tolerance
        )

        ranked = ended.losses * np.where(restart, 1 + _HANDICAP, 1)
        best = _least_of_each(own, ranked) if recipe.restarts else np.arange(len(own))
        best = best[~(least[own[best]] <= ranked[best])]  # which an earlier group may have had
        winners, real = own[best], np.arange(own_columns.shape[1]) < widths[own[best], None]
        lines = winners.repeat(widths[winners])
        values[lines, own_columns[best][real]] = ended.best[best][real]
        least[winners], status[winners] = ranked[best], ended.status[best]
        iterations[winners] = ended.iterations[best]
    return values, status, iterations


def _check_count(value: object, keyword: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise OptionError(f"{keyword} must be an integer, not {value!r}")
    if not 0 <= value <= _MOST_REPEATS:
        raise OptionError(f"{keyword} must be from 0 to {_MOST_REPEATS:,}, not {value}")
    return int(value)


def _columns(occurs: NDArray[np.bool_], widths: Integers) -> NDArray[np.int32]:
    """For each formula, the columns that occur in it, padded with 0."""
    columns = np.zeros((len(widths), widths.max()), np.int32)
    columns[np.arange(columns.shape[1]) < widths[:, None]] = occurs.nonzero()[1]
    return columns


def _places(job: Job) -> NDArray[np.int32]:
    """Of each column among the job's parameters; 0 if no formula has it."""
    assert job.plan.wrt
    columns, places = np.array(job.plan.wrt.parameters), np.zeros(job.plan.wrt.width, np.int32)
    wanted = np.flatnonzero(columns >= 0)
    places[columns[wanted].astype(int)] = wanted
    return places


def _among(job: Job, formulas: Formulas, values: Floats) -> Floats:
    """The job's parameters, with these values for those that are fitted."""
    plan = by_parameters(formulas, job, strict=False).plan
    assert plan.wrt
    columns = np.array(plan.wrt.parameters, int)
    if not values.size:
        return job.parameters
    return np.ascontiguousarray(np.where(columns >= 0, values[:, columns], job.parameters))


def _groups(sizes: Integers, starts: int, most: int) -> Iterator[Integers]:
    """Runs of members, who are counted through each formula's starts. The sizes descend."""
    first, count = 0, len(sizes) * starts
    while first < count:
        stop = min(first + max(most // int(sizes[first // starts]), 1), count)
        yield np.arange(first, stop)
        first = stop


def _scatter(
    members: Members, places: NDArray[np.int32], restart: Integers, factors: Floats
) -> None:
    """Moves the restarts from the given start. All formulas have the same factors, so that a
    formula's fit does not depend on its place or its company."""
    moves = (np.arange(places.shape[1]) < members.widths[:, None]) & (restart > 0)[:, None]
    member, number = moves.nonzero()
    values = members.parameters[member, places[moves]]
    values[(values == 0) | ~np.isfinite(values)] = 1
    with np.errstate(over="ignore"):
        members.parameters[member, places[moves]] = values * factors[restart[member] - 1, number]


def _least_of_each(formulas: Integers, ranks: Floats) -> Integers:
    """The place of each formula's least loss; of the first, if several are equal."""
    order = np.lexsort((ranks, formulas))
    return order[np.flatnonzero(np.diff(formulas[order], prepend=-1))]
