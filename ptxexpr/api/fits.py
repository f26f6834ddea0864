"""`fit`, which fits formulas' parameters to a Dataset."""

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
from ptxexpr.calls.sampled import Delivery
from ptxexpr.calls.tree_binding import Derivatives
from ptxexpr.cuda import streams
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.errors import OptionError
from ptxexpr.fitting import group_options, results
from ptxexpr.fitting.bounds import Bounds
from ptxexpr.fitting.group_options import PerGroup
from ptxexpr.fitting.options import FitOptions
from ptxexpr.fitting.per_group import fit as fit_per_group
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
    written, many, _, params, out, scope = call = Call.of("fit", formulas, data, keywords, group)
    with scope as settings:
        objective = Objective.of(loss, delta, is_scaled, written.dialect)
        how = FitOptions.of(iterations, restarts, tolerance, seed, objective)
        sampled = call.sample(data, rows, settings._replace(engine="interpreted"), group)
        sampled = sampled._replace(differentiated=Derivatives.FAST)
        sampled.check_one_target("fit")
        if per_group is not None:
            keys = group_options.check_keys(per_group, group, is_scaled)
            params = group_options.with_defaults(written, params, keys)
            sampled = sampled.by_group("per_group")
        elif group_params is not None:
            raise OptionError("group_params needs per_group, to say which parameters they are")
        free = written.with_parameters(params)
        start = np.ones(free.width) if params is None and free.named else params
        width = count_parameters(free, params)
        deliver = Delivery(sampled, free.count, out, many=many, tail=(width,))
        box: Any = () if bounds is None else (Bounds.of(bounds, free, width),)
        if per_group is None:
            fits = sampled.run(partial(results.fit, how), start, free, written, *box)
            kind, fields = FitResult, {}
        else:
            labels = sampled.groups.labels
            own: Any = PerGroup.of(keys, group_params, free, width, len(labels))
            fits = sampled.run(partial(fit_per_group, how), start, free, own, *box)
            assert fits.group_values is not None and fits.group_at_bounds is not None
            keys = tuple(free.named[i] for i in own.columns) if free.named else own.columns
            kind = GroupFitResult
            fields = {
                "group_params": deliver(fits.group_values),
                "per_group": keys,
                "groups": labels,
            }
            fits = fits._replace(group_at_bounds=deliver(fits.group_at_bounds))
        status, steps = deliver(fits.status), deliver(fits.iterations)
        if not many and (streams.may_wait() or not isinstance(status, DeviceArray)):
            status, steps = FitStatus(int(status)), int(steps)
        if isinstance(fits.parameters, View):  # to outlast the call as its results do
            fits = fits._replace(parameters=deliver(fits.parameters), lines=deliver(fits.lines))
            fits = fits._replace(
                at_bounds=None if fits.at_bounds is None else deliver(fits.at_bounds)
            )
        return kind(
            Origin.of(written, free, fits, data, sampled, objective),
            (loss, delta),
            params=deliver(fits.values, out),
            parameters=free.as_given if isinstance(free, FreeFormulas) else free.parameters,
            loss=deliver(fits.loss),
            status=status,
            iterations=steps,
            slope=None if fits.slope is None else deliver(fits.slope),
            intercept=None if fits.intercept is None else deliver(fits.intercept),
            **fields,
        )
