"""Fits a population: draws its restarts, sends it to the solver in groups, and keeps the best."""

import math
from collections.abc import Iterator
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.transfer import to_host
from ptxexpr.calls.derivatives import by_parameters
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.scorer import Scorer
from ptxexpr.calls.scores import scores as compute_scores
from ptxexpr.errors import DataError, OptionError
from ptxexpr.fitting import lm_loop
from ptxexpr.fitting.lm_step import FitStatus
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.losses.builtin import Objective
from ptxexpr.losses.gram import Gram, Problems
from ptxexpr.ops.machine import FLOAT32, FLOAT64
from ptxexpr.options import check_count
from ptxexpr.passes.bind_names import Role
from ptxexpr.runtime.plan import Plan
from ptxexpr.util.scalars import is_real, to_float
from ptxexpr.util.tuning import TUNING

# One thread solves a formula's equations, in a time that grows as the cube of this.
MAX_PARAMETERS = 128
_TOLERANCES = {FLOAT32: 1e-7, FLOAT64: 1e-15}
# A restart must beat the given start's fit by this share, which is more than rounding.
_HANDICAP = 1e-6


class FitOptions(NamedTuple):
    iterations: int
    tolerance: float | None
    # What each restart multiplies a formula's first parameter by, its second, and so on. All
    # formulas have the same factors, so that a fit depends on neither its index nor the others.
    # A quarter of them are negative, and one in sixteen is beyond 10.
    factors: Floats
    scaled: bool

    @staticmethod
    def of(
        iterations: object, restarts: object, tolerance: object, seed: Any, scaled: bool
    ) -> "FitOptions":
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
            steps, None if tolerance is None else to_float(tolerance), factors, scaled
        )

    @property
    def restarts(self) -> int:
        return len(self.factors)


class Fits(NamedTuple):
    values: Floats  # (formulas, parameters)
    scores: tuple[Floats, ...]  # as `calls.scores.scores` gives them, centred
    status: NDArray[np.int8]
    iterations: Integers
    held: tuple[list[str], Floats]  # the names that were held still, and each formula's values
    constants: list[str]  # the names that meant constants
    dtype: np.dtype[Any]
    target_size: float  # the root of the targets' weighted mean square


def fit(
    options: FitOptions, scorer: Scorer, params: object, free: Formulas, written: Formulas
) -> Fits:
    """Fit `free`, which is `written` with its parameters declared, and which the scorer has bound.

    The solver's own losses only steer it. The start and the end are judged as `score` would judge
    them, so that the caller finds the same bits, and never a result that is worse than its start.
    """
    plan, given, objective = (
        scorer.job.plan,
        scorer.parameters,
        Objective.of("mse", None, options.scaled),
    )
    # Without CSE, whose temporaries are O(rows), and from which only the two scores would gain.
    scorer = scorer.under(plan, given, cse=False)
    if written.parameters is None and free.named and free.count and not given.size:
        raise DataError(f"no formula uses {free.named[0]!r} or another key of params, to fit")
    derived = by_parameters(free, plan, strict=False)
    start = np.broadcast_to(given, (free.count, given.shape[1]))
    end, status, iterations = _best_of_starts(scorer.under(derived, start), options, free)

    if written.parameters is not None or free.named is not None:
        before, after = scorer, scorer.under(plan, end)
    else:  # `score` folds constants that were not declared, in float64, which rounds otherwise
        first = written if params is None else written.holding(params)
        plans = (each.plan(plan.resolver.roles) for each in (first, written.holding(end)))
        before, after = (scorer.under(each, np.empty((1, 0))) for each in plans)
    starting, ending = (
        [*map(to_host, compute_scores(each, objective, centred=True))] for each in (before, after)
    )
    no_better = ~(ending[0] < starting[0])
    end[no_better] = start[no_better]
    scores = tuple(np.where(no_better, *pair) for pair in zip(starting, ending, strict=True))
    # With `.value`, as NumPy drops a Ctrl-C that strikes while it probes an enum.
    status[status == FitStatus.NOT_FINITE.value] = (
        FitStatus.NO_DERIVATIVE.value
    )  # if only its sums were not
    status[scores[0] == math.inf] = FitStatus.NOT_FINITE.value

    columns = _columns(derived)
    if free.named is None:
        values = end[:, end.shape[1] - free.width :]
        if params is not None:  # whose padding may be anything
            values = np.where(np.arange(free.width) < free.constant_counts[:, None], values, 0)
    else:
        values = free.values(params).copy()
        values[:, columns[columns >= 0]] = end[:, columns >= 0]
    names = list(compress(plan.resolver.parameters, columns < 0))
    roles = zip(free.source.program.variables, plan.resolver.roles, strict=True)
    constants = [name for name, role in roles if role is Role.CONSTANT]
    held = names, end[:, columns < 0]
    size = math.sqrt(scorer.sample.squares / scorer.sample.weight_sum)
    return Fits(
        values, scores, status, iterations, held, constants, scorer.batch.format.dtype, size
    )


def _best_of_starts(
    scorer: Scorer, options: FitOptions, free: Formulas
) -> tuple[Floats, NDArray[np.int8], Integers]:
    """Return the parameters, the status and the iterations of each formula's best fit."""
    plan, start = scorer.job.plan, scorer.parameters
    count, sample, starts = len(start), scorer.sample, 1 + options.restarts
    end, iterations = start.copy(), np.zeros(count, np.int64)
    status, least = np.full(count, FitStatus.NO_PARAMETERS.value, np.int8), np.full(count, math.nan)
    if not (start.size and _columns(plan).max() >= 0):
        return end, status, iterations

    outputs = scorer.output_map()
    widths = np.einsum("ij->i", outputs > 0, dtype=np.int64)  # a sum, but faster over a short axis
    status[widths > MAX_PARAMETERS] = FitStatus.TOO_MANY_PARAMETERS.value
    # The widest go first: a warp's solves are then alike, and a pass ends with its shortest tasks.
    chosen = np.flatnonzero((widths > 0) & (widths <= MAX_PARAMETERS))
    chosen = chosen[np.argsort(-widths[chosen].astype(np.int16), kind="stable")]

    gram = Gram(options.scaled)
    line = 0.0, 0.0, 0.0, float(sample.moments.mean) if options.scaled else 0.0
    tolerance = _TOLERANCES[scorer.batch.format] if options.tolerance is None else options.tolerance
    lm_options = lm_loop.LMOptions(options.iterations, tolerance, float(sample.squares))
    passes = lm_loop.max_passes(gram, options.iterations)
    scorer.arguments.progress.expect(passes * len(chosen) * starts * sample.rows)
    if options.restarts:
        outputs = np.where(_whole_exponents(free), 0, outputs)
    for numbers in _groups(scorer, gram, widths[chosen], starts):
        own, restart = chosen[numbers // starts], numbers % starts
        parameters = start.take(own, axis=0)
        if options.restarts:
            columns = _columns(plan)
            _perturb(
                parameters, outputs[own][:, columns] * (columns >= 0), restart, options.factors
            )
        problems = Problems.of(gram, own, widths[own], parameters, np.tile(line, (len(own), 1)))
        ended = lm_loop.minimize(scorer, gram, problems, lm_options)

        best: Integers | slice = slice(None)
        if options.restarts:
            ranks = ended.losses * np.where(restart, 1 + _HANDICAP, 1)
            best = _least_of_each(own, ranks)
            best = best[~(least[own[best]] <= ranks[best])]  # as an earlier group may have had
            least[own[best]] = ranks[best]
        _rows(end)[own[best]], status[own[best]] = _rows(parameters)[best], problems.status[best]
        iterations[own[best]] = ended.iterations[best]
    return end, status, iterations


def _whole_exponents(free: Formulas) -> NDArray[np.bool_]:
    """Mark the constants that a restart must not move, as a negative base would then give NaN."""
    if free.named is not None:
        return np.zeros((free.count, free.width), np.bool_)
    marks = np.zeros(free.source.program.size, np.bool_)
    marks[free.source.whole_exponents()] = True
    return free.source.numbers(marks) > 0


def _rows(table: Floats) -> NDArray[np.void]:
    """View each row as one element, which NumPy moves several times faster."""
    return table.view(f"V{table[0].nbytes}").reshape(len(table))


def _columns(plan: Plan) -> Integers:
    """Return each parameter's index among those that are fitted, or -1."""
    assert plan.wrt
    return np.array(plan.wrt.parameters, np.int64)


def _groups(scorer: Scorer, gram: Gram, widths: Integers, starts: int) -> Iterator[Integers]:
    """Yield ranges of problems, which are numbered by formula and start. The widths descend."""
    first, count, limit = (
        0,
        len(widths) * starts,
        min(TUNING.fit_group_bytes, (scorer.job.budget or 2**62) // 4),
    )
    while first < count:
        size = lm_loop.bytes_for(gram, widths[first // starts], scorer.parameters.shape[1])
        stop = min(first + max(limit // size, 1), count)
        yield np.arange(first, stop)
        first = stop


def _perturb(
    parameters: Floats, outputs: NDArray[np.int32], restart: Integers, factors: Floats
) -> None:
    """Move the restarts away from the given start. `outputs` is in the parameters' shape."""
    moves = (outputs > 0) & (restart > 0)[:, None]
    values = parameters[moves]
    values[(values == 0) | ~np.isfinite(values)] = 1
    with np.errstate(over="ignore"):
        parameters[moves] = values * factors[restart.repeat(moves.sum(1)) - 1, outputs[moves] - 1]


def _least_of_each(formulas: Integers, ranks: Floats) -> Integers:
    """Return the index of each formula's least loss; of the first, if several are equal."""
    order = np.lexsort((ranks, formulas))
    return order[np.flatnonzero(np.diff(formulas[order], prepend=-1))]
