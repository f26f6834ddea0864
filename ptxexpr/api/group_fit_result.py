"""The result of `fit` under `per_group=`."""

from functools import partial
from typing import Any, cast

import numpy as np

from ptxexpr import options
from ptxexpr.api import evaluation
from ptxexpr.api.call import Call
from ptxexpr.api.dataset import Dataset
from ptxexpr.api.fit_origin import Origin
from ptxexpr.api.fit_result import FitResult, Names, statistic
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.group_scorer import check_groups
from ptxexpr.calls.sampled import Delivery
from ptxexpr.data.groups import Groups, host_labels
from ptxexpr.data.params import on_host
from ptxexpr.data.sample import to_indices
from ptxexpr.errors import DataError, OptionError
from ptxexpr.fitting import model, per_group
from ptxexpr.fitting.group_options import PerGroup
from ptxexpr.fitting.uncertainty import Estimates
from ptxexpr.ir.program import Floats, Indices
from ptxexpr.losses.builtin import Objective
from ptxexpr.losses.reductions import MOMENTS

_MAX_TASKS = 2**16  # formulas × groups, to evaluate in one call


class GroupFitResult(FitResult):
    """Holds a fit in which each group has its own values of some parameters.

    Those are the `parameters` of its `population`, and `predict` and `score` find their values by
    the groups' labels.
    """

    group_stderr = statistic("group_stderr", "The standard errors of `group_params`.")

    @property
    def description_length(self) -> Any:
        """Refuse it, as it is not defined for parameters that groups have their own of."""
        raise OptionError("a fit with per_group has no description_length; compare its bic")

    def predict(self, X: object, *, groups: object = None, **keywords: Any) -> Any:
        """Evaluate the fitted formulas, with each row's group's values.

        `groups` is as for `Dataset`, and is not needed if X is one that has groups. Or it is a
        list of just one label, for all the rows. X and the other keywords are as for `evaluate`.
        """
        if groups is not None and not isinstance(groups, str):
            groups = host_labels(groups, "groups")
            if groups.size == 1:
                [number] = self._numbers(groups.ravel())
                return self._call(partial(self._evaluate, self._values()[:, number]), X, keywords)
        return self._call(partial(self._predict, groups), X, keywords)

    def score(
        self, data: Dataset, *, loss: object = None, delta: float | None = None, **keywords: Any
    ) -> Any:
        """Score the fitted formulas on a Dataset that has groups, by default by the fit's loss.

        The keywords, such as `rows` and `by_group`, are as for `px.score`.
        """
        loss, delta = self._scoring(loss, delta)
        return self._call(partial(self._score, loss, delta), data, keywords)

    def _values(self) -> Floats:
        values: Floats = self._rows_of("group_params")
        return values

    def _numbers(self, labels: Any) -> Indices:
        """Return the places of these labels among the fit's."""
        try:
            return Groups(self.groups, np.empty(0, np.int32)).find(labels)
        except DataError as error:
            raise DataError(f"a fit has values only for the groups it had; {error}") from None

    def _evaluate(self, values: Floats, formulas: object, X: object, **keywords: Any) -> Any:
        return evaluation.evaluate(formulas, X, params=values, **keywords)

    def _predict(self, groups: object, _: object, X: object, **keywords: Any) -> Any:
        for name in sorted(keywords.keys() & {"out", "group", "wait"}):
            raise OptionError(f"predict takes no {name}= for the rows of several groups")
        if not isinstance(X, Dataset):
            given: Any = {name: keywords.get(name) for name in ("variables", "dtype", "device")}
            X = Dataset(X, groups=groups, memory_budget=keywords.get("memory_budget"), **given)
        elif groups is not None:
            raise OptionError("a Dataset has its own groups; give them when it is made")
        if (found := (store := X._open()).groups) is None:
            raise DataError("predict needs to know each row's group; pass groups=labels")
        if store.rows != len(X):
            raise DataError("predict takes a Dask collection one group at a time: groups=[label]")
        rows, population, values = keywords.get("rows"), self.population, self._values()
        numbers = found.numbers if rows is None else found.numbers[to_indices(rows, len(X), "rows")]
        order, sizes = np.argsort(numbers, kind="stable"), np.bincount(numbers)
        firsts, count = sizes.cumsum() - sizes, len(population)
        out = np.empty((count, len(numbers)), keywords.get("dtype") or X.dtype)
        step = max(_MAX_TASKS // max(count, 1), 1)
        for size in np.unique(sizes[sizes > 0]).tolist():  # as `evaluate` takes equal groups
            alike = np.flatnonzero(sizes == size)
            for some in np.split(alike, range(step, len(alike), step)):
                params = values[:, self._numbers(labels := found.labels[some])]
                given = keywords | {"group": np.tile(labels, count)}
                copies = population[np.arange(count).repeat(len(some))]
                part = self._evaluate(
                    params.reshape(len(copies), values.shape[2]), copies, X, **given
                )
                places = order[(firsts[some, None] + np.arange(size)).ravel()]
                out[:, places] = on_host(part, "predictions").reshape(count, len(places))
        return out.reshape(*self.loss.shape, *(store.shape if rows is None else numbers.shape))

    def _score(
        self, loss: object, delta: object, formulas: object, data: Dataset, **keywords: Any
    ) -> Any:
        for name in sorted(keywords.keys() & {"group", "by_row", "return_scaling"}):
            raise OptionError(f"the score of a fit with per_group takes no {name}=")
        rows = keywords.pop("rows", None)
        is_by_group = options.check_flag(keywords.pop("by_group", False), "by_group")
        held, many, _, _, out, scope = call = Call.of("score", formulas, data, cast(Any, keywords))
        objective = Objective.of(loss, delta, False, held.dialect)
        if objective.loss.reduction is MOMENTS and not is_by_group:
            raise OptionError("a fit with per_group has a 'pearson' only with by_group=True")
        with scope as settings:
            sampled = call.sample(data, rows, settings).by_group("a fit with per_group")
            sampled.check_one_target("the score of a fit")
            labels = check_groups(sampled.store, "score").labels
            values = np.ascontiguousarray(self._values()[:, self._numbers(labels)])
            tail = (len(labels),) if is_by_group else ()
            deliver = Delivery(sampled, held.count, out, many=many, tail=tail)
            own: Any = PerGroup(tuple(range(held.width)), values)
            function = partial(per_group.score, objective, is_by_group)
            return deliver(sampled.run(function, np.ones(held.width), held, own)[0], out)

    def _model(self, origin: Origin) -> Formulas:
        _, free, fits, columns, *_ = origin.frozen()
        return model.with_own_parameters(free, fits, columns, self.per_group)

    def _estimate(self) -> Estimates:
        if (origin := self._state.origin) is None:
            return super()._estimate()
        named = origin.free.named
        columns = [named.index(key) if named else key for key in self.per_group]
        return origin.estimate(PerGroup(tuple(columns), self._values()))

    def _naming(self) -> Names:
        """Leave out the names that have no one value."""
        names, table = super()._naming()
        shared = tuple(name for name in names if name not in self.per_group)
        places = [shared.index(name) if name in shared else -1 for name in names]
        return shared, np.array([*places, -1])[table]
