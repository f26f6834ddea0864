"""`fit`, which fits formulas' parameters to a Dataset."""

from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

import numpy as np

from ptxexpr import options
from ptxexpr.api.call import Call
from ptxexpr.api.dataset import Dataset
from ptxexpr.api.fit_origin import Origin
from ptxexpr.api.fit_result import FitResult
from ptxexpr.api.group_fit_result import GroupFitResult
from ptxexpr.api.keywords import Keywords, documented
from ptxexpr.calls.derivatives import count_parameters
from ptxexpr.calls.free_names import FreeFormulas
from ptxexpr.calls.sampled import Delivery, Sampled
from ptxexpr.calls.tree_binding import Derivatives
from ptxexpr.cuda import streams
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.errors import OptionError
from ptxexpr.fitting import group_options, results
from ptxexpr.fitting.bounds import Bounds
from ptxexpr.fitting.group_options import PerGroup
from ptxexpr.fitting.options import FitOptions
from ptxexpr.fitting.per_group import fit as fit_per_group
from ptxexpr.fitting.results import Fits
from ptxexpr.fitting.status import FitStatus
from ptxexpr.losses.builtin import Objective
from ptxexpr.util.strided import View


@documented
def fit(
    formulas: object,
    data: Dataset,
    *,
    loss: object = "mse",
    delta: float | None = None,
    bounds: object = None,
    iterations: int = 10,
    restarts: int = 0,
    tolerance: float | None = None,
    seed: "int | np.random.Generator | None" = None,
    linear_scaling: bool = False,
    rows: object = None,
    group: object = None,
    per_group: object = None,
    group_params: object = None,
    **keywords: Unpack[Keywords],
) -> FitResult:
    """Fit every formula's parameters to a Dataset's y, all at once.

    Args:
        formulas: A `Population` or a list of formulas; or one formula.
        data: A `Dataset` that has a y.
        loss: What to optimise, and to report: any of `score`'s but "max". "pearson" needs
            `linear_scaling`, which only it, "mse", "rmse" and "r2" can have.
        delta: As for `score`.
        bounds: A mapping from names to (low, high); or one (low, high), each a number or an array
            like `params`. None leaves a side open. A start outside them is moved to the nearest.
        iterations: The most Levenberg-Marquardt steps to try. Each is one pass over the rows.
        restarts: So many more fits of each formula, from random starts. The best is kept.
        tolerance: A fit ends once no step promises to lower its loss by this share. The default is
            1e-7 in float32 and 1e-15 in float64.
        seed: For the restarts.
        linear_scaling: Fit slope·formula + intercept, with the least-squares line at every step.
        rows, group: As for `score`.
        per_group: The parameters that each of the Dataset's groups has its own value of: a list of
            names or of constants' numbers, or True for all. The groups share the rest.
        group_params: Where those start, as (groups, len(per_group)) or (formulas, groups,
            len(per_group)). By default every group starts from `params`.

    `params` is where to start. By default constants start as written, and named parameters at 1. If
    no parameters are declared, the keys of a mapping are fitted, or else the constants. `out` is
    for the result's `params`. No formula's result is worse than its start, and none depends on the
    other formulas.
    """
    is_scaled = options.check_flag(linear_scaling, "linear_scaling")
    call = Call.of("fit", formulas, data, keywords, group)
    with call.scope as settings:
        objective = Objective.of(loss, delta, is_scaled, call.formulas.dialect)
        how = FitOptions.of(iterations, restarts, tolerance, seed, objective)
        sampled = call.sample(data, rows, settings._replace(engine="interpreted"), group)
        sampled = sampled._replace(differentiated=Derivatives.FAST)
        sampled.check_one_target("fit")
        problem = partial(_Problem, call, data, objective, (loss, delta), bounds)
        if per_group is not None:
            keys = group_options.check_keys(per_group, group, is_scaled)
            params = group_options.with_defaults(call.formulas, call.params, keys)
            return problem(sampled.by_group("per_group"), params).fit_groups(
                how, keys, group_params
            )
        if group_params is not None:
            raise OptionError("group_params needs per_group, to say which parameters they are")
        return problem(sampled, call.params).fit(how)


class _Problem:
    """Holds formulas with their parameters declared, where those start, and their bounds."""

    def __init__(
        self,
        call: Call,
        data: Dataset,
        objective: Objective,
        scoring: tuple[object, float | None],
        bounds: object,
        sampled: Sampled,
        params: object,
    ) -> None:
        self._call, self._scoring, self._sampled = call, scoring, sampled
        self._free = free = call.formulas.with_parameters(params)
        self._start = np.ones(free.width) if params is None and free.named else params
        self._width = width = count_parameters(free, params)
        self._deliver = Delivery(sampled, free.count, call.out, many=call.many, tail=(width,))
        self._box: Any = () if bounds is None else (Bounds.of(bounds, free, width),)
        self._data, self._objective = data, objective

    def fit(self, how: FitOptions) -> FitResult:
        return self._result(FitResult, self._run(partial(results.fit, how), self._call.formulas))

    def fit_groups(self, how: FitOptions, keys: Any, starts: object) -> FitResult:
        free, deliver, labels = self._free, self._deliver, self._sampled.groups.labels
        own = PerGroup.of(keys, starts, free, self._width, len(labels))
        fits = self._run(partial(fit_per_group, how), own)
        assert fits.group_values is not None and fits.group_at_bounds is not None
        values = deliver(fits.group_values)
        fits = fits._replace(group_at_bounds=deliver(fits.group_at_bounds))
        keys = tuple(free.named[i] for i in own.columns) if free.named else own.columns
        return self._result(
            GroupFitResult, fits, group_params=values, per_group=keys, groups=labels
        )

    def _run(self, solve: Callable[..., Fits], argument: Any) -> Fits:
        return self._sampled.run(solve, self._start, self._free, argument, *self._box)

    def _result(self, kind: type[FitResult], fits: Fits, **fields: object) -> FitResult:
        call, free, deliver = self._call, self._free, self._deliver
        status, steps = deliver(fits.status), deliver(fits.iterations)
        if not call.many and (streams.may_wait() or not isinstance(status, DeviceArray)):
            status, steps = FitStatus(int(status)), int(steps)
        if isinstance(fits.parameters, View):  # to outlast the call as its results do
            fits = fits._replace(
                parameters=deliver(fits.parameters),
                lines=deliver(fits.lines),
                at_bounds=None if fits.at_bounds is None else deliver(fits.at_bounds),
            )
        return kind(
            Origin.of(call.formulas, free, fits, self._data, self._sampled, self._objective),
            self._scoring,
            params=deliver(fits.values, call.out),
            parameters=free.as_given if isinstance(free, FreeFormulas) else free.parameters,
            loss=deliver(fits.loss),
            status=status,
            iterations=steps,
            slope=None if fits.slope is None else deliver(fits.slope),
            intercept=None if fits.intercept is None else deliver(fits.intercept),
            **fields,
        )
