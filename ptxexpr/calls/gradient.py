"""Differentiates scores by the formulas' parameters."""

import numpy as np

from ptxexpr.backends.transfer import to_host
from ptxexpr.calls.derivatives import by_parameters
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.scorer import Scorer
from ptxexpr.calls.scores import score_with_lines
from ptxexpr.ir.program import Floats
from ptxexpr.losses.builtin import Objective, run_on_host
from ptxexpr.losses.gram import Gram, Problems
from ptxexpr.losses.reductions import L2, UNSCALED, Reduction


def gradient(scorer: Scorer, objective: Objective, formulas: Formulas) -> tuple[Floats, Floats]:
    """Return the scores, and their derivatives as (formulas, parameters).

    Any line is held still, as it is at its best, where moving it changes nothing.
    """
    queued, lines, scaling = score_with_lines(scorer, objective)
    values, loss, reduction = to_host(queued), objective.loss, objective.loss.reduction
    with np.errstate(all="ignore"):
        if loss.d_finish:
            factors = run_on_host(loss.d_finish, values, scorer.normalizers(loss))
            factors = factors * (lines.slope if lines else 1.0)
        else:  # the correlation grows as the residuals about the line shrink
            assert lines
            reduction, sizes = L2, lines.deviation * np.sqrt(scorer.sample.moments.variation)
            signs = np.sign(lines.correlation) if objective.scaled else 1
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
