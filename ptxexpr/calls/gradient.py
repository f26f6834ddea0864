"""Differentiates scores by the formulas' parameters."""

import numpy as np

from ptxexpr.backends.transfer import to_host
from ptxexpr.calls.derivatives import by_parameters
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.linear_scaling import CORRELATION, DEVIATION, SLOPE
from ptxexpr.calls.scorer import Scorer
from ptxexpr.calls.scores import score_with_lines
from ptxexpr.ir.program import Floats
from ptxexpr.losses.builtin import Objective, run_on_host
from ptxexpr.losses.gram import Gram, Problems
from ptxexpr.losses.reductions import L2, UNSCALED, Reduction
from ptxexpr.losses.statistics import VARIATION


def gradient(scorer: Scorer, objective: Objective, formulas: Formulas) -> tuple[Floats, Floats]:
    """Return the scores, and their derivatives as (formulas, parameters).

    Any line is held still, as it is at its best, where moving it changes nothing.
    """
    (queued, *_), lines = score_with_lines(scorer, objective)
    values, loss, reduction = to_host(queued), objective.loss, objective.loss.reduction
    with scorer.backend:
        statistics = to_host(scorer.statistics(moments=bool(lines or loss.uses_variation)))
    table, scaling = map(to_host, lines) if lines else (None, None)
    with np.errstate(all="ignore"):
        if loss.d_finish:
            factors = run_on_host(loss.d_finish, values, statistics)
            factors = factors * (1.0 if table is None else table[:, SLOPE])
        else:  # the correlation grows as the residuals about the line shrink
            assert table is not None
            reduction, sizes = L2, table[:, DEVIATION] * np.sqrt(statistics[0, VARIATION])
            signs = np.sign(table[:, CORRELATION]) if objective.scaled else 1
            factors = np.where(sizes > 0, -0.5 * signs / sizes, 0)
    factors = np.where(np.isfinite(values), factors, np.nan)
    return values, _gradient(scorer, formulas, reduction, objective.setting, scaling, factors)


def _gradient(
    scorer: Scorer,
    formulas: Formulas,
    reduction: Reduction,
    setting: float,
    scaling: Floats | None,
    factors: Floats,
) -> Floats:
    """Differentiate each formula's total, as `Gram` has it, and multiply that by its factor."""
    count, result = formulas.count, np.zeros((formulas.count, formulas.width))
    if not result.size:
        return result
    parameters = scorer.parameters
    derived = scorer.under(
        by_parameters(formulas, scorer.job.plan, marks_constant_rows=True), parameters
    )
    occurs, gram = derived.output_map() > 0, Gram(gradient=reduction)
    problems = Problems.of(
        gram,
        np.arange(count),
        occurs.sum(1),
        np.array(np.broadcast_to(parameters, (count, parameters.shape[1])), order="C"),
        np.tile(UNSCALED, (count, 1)) if scaling is None else scaling,
    )
    scorer.arguments.progress.expect(count * scorer.sample.rows)
    sums = np.delete(derived.products(gram, problems, setting), problems.offsets[1:] - 1)
    with np.errstate(all="ignore"):
        result[occurs] = sums * factors.repeat(problems.widths)
    return result
