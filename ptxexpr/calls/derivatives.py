"""Says which column each name's derivative goes to, and takes Jacobians and gradients."""

from collections.abc import Callable

import numpy as np

from ptxexpr import options
from ptxexpr.calls.formulas import Bound, Formulas
from ptxexpr.calls.scorer import Scorer
from ptxexpr.errors import DataError, OptionError, did_you_mean
from ptxexpr.ir.program import Floats
from ptxexpr.losses.gram import Gram, Problems
from ptxexpr.losses.reductions import UNSCALED
from ptxexpr.passes.autodiff import Wrt
from ptxexpr.runtime.job import Job, Question, Request


def check_wrt(wrt: object) -> str | tuple[str, ...]:
    if isinstance(wrt, str) and wrt in ("parameters", "variables"):
        return wrt
    if wrt is None or options.name_of(wrt) is not None:
        raise OptionError(f"wrt must be 'parameters', 'variables' or a list of names, not {wrt!r}")
    return options.check_names(wrt, "wrt") or ()


def by_parameters(formulas: Formulas, job: Job, **how: bool) -> Job:
    """In the order of `params`. `formulas` must have declared them. `how` is for `Wrt`."""
    columns = {name: column for column, name in enumerate(formulas.named or ())}
    return _by(formulas, job, columns.get, formulas.width, constants=True, **how)


def by_columns(formulas: Formulas, bound: Bound) -> Job:
    """In the order of the data."""
    return _by(formulas, bound.job, bound.scope.column, len(bound.scope.table))


def by_names(formulas: Formulas, bound: Bound, names: tuple[str, ...]) -> Job:
    """A column may have another name in the formulas, as x0 is the first in a prefix array."""
    scope, by_place, by_name = bound.scope, dict[int, int](), dict[str, int]()
    for column, name in enumerate(names):
        if (place := scope.column(name)) is not None:
            if by_place.setdefault(place, column) != column:
                raise DataError(f"{name!r} and {names[by_place[place]]!r} are the same column")
        elif name in scope.parameters:
            by_name[name] = column
        else:
            advice = did_you_mean(name, [*scope.parameters, *bound.job.plan.resolver.variables])
            raise DataError(f"{name!r} is neither a column nor a parameter{advice}")

    def column_of(name: str) -> int | None:
        place = scope.column(name)
        return by_name.get(name) if place is None else by_place.get(place)

    return _by(formulas, bound.job, column_of, len(names))


def _by(
    formulas: Formulas,
    job: Job,
    column_of: Callable[[str], int | None],
    width: int,
    *,
    constants: bool = False,
    **how: bool,
) -> Job:
    """`constants` is whether those that are parameters are wanted. They have no names."""

    def columns(names: tuple[str, ...]) -> tuple[int, ...]:
        return tuple(-1 if (column := column_of(name)) is None else column for name in names)

    resolver, free = job.plan.resolver, formulas.most_constants
    named = resolver.parameters[: len(resolver.parameters) - free]
    parameters = *columns(named), *(range(free) if constants else [-1] * free)
    wrt = Wrt(columns(resolver.variables), parameters, width, **how)
    return job._replace(plan=job.plan.differentiated(wrt))


def gradient(formulas: Formulas, scorer: Scorer, request: Request, factors: Floats) -> Floats:
    """Of each formula's total, as `Gram` has it, times its factor: (formulas, parameters)."""
    result = np.zeros((formulas.count, formulas.width))
    if not result.size:
        return result
    job, count = by_parameters(formulas, scorer.job, marked=True), formulas.count
    derived = scorer.under(job.plan, job.parameters)
    occurs, kind = derived.outputs() > 0, Gram(gradient=request.reduction)
    members = Problems.of(
        kind,
        np.arange(count),
        occurs.sum(1),
        np.array(np.broadcast_to(job.parameters, (count, job.parameters.shape[1])), order="C"),
        np.tile(UNSCALED, (count, 1)) if request.scaling is None else request.scaling,
    )
    job.progress.expect(count * scorer.sample.rows)
    sums = derived.products(Question(kind, members, request.setting))
    with np.errstate(all="ignore"):
        result[occurs] = np.delete(sums, members.offsets[1:] - 1) * factors.repeat(members.widths)
    return result
