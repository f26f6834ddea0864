"""Runs the passes that a score takes."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.data.binding import check_out
from ptxexpr.data.dataset import Dataset
from ptxexpr.engines import dispatch, results
from ptxexpr.engines.job import Request, Table
from ptxexpr.engines.packing import columns_of
from ptxexpr.errors import InputTypeError
from ptxexpr.formulas import Formulas, check_reach, public
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.options import Settings

Floats: TypeAlias = NDArray[np.float64]


class Scorer:
    """Formulas that are bound to a sample of a Dataset. Making one checks every argument."""

    def __init__(
        self,
        formulas: Formulas,
        data: object,
        params: object,
        variables: tuple[str, ...] | None,
        settings: Settings,
        rows: object,
        out: object,
        *,
        batch: bool,
    ) -> None:
        if not isinstance(data, Dataset):
            kind = type(data).__name__
            raise InputTypeError(f"the data must be a px.Dataset(X, y), with targets, not a {kind}")
        data = data._under(settings)
        job, self._home = formulas.job(data, params, variables, settings)
        self._device, self._engine = data._device, settings.engine
        self._shape = (formulas.count,) if batch else ()
        self._out = None if out is None else check_out(out, self._shape, FLOAT64, self._home)
        check_reach(self._out, self._device)
        self.sample = sample = data._sample(rows)
        self._job = job._replace(shape=(sample.table.rows,), table=sample.table)

    def first_row(self) -> Floats:
        """Each formula's prediction there."""
        job, table = self._job, Table(self.sample.table.array, 1)
        columns = columns_of(table, (1,), job.places)
        job = job._replace(shape=(1,), columns=columns, table=table)
        values = dispatch.predict(job, self._device, "interpreted", (job.plan.count,), None)
        return np.asarray(results.deliver(values, None, None), np.float64)

    def total(self, request: Request, *, again: bool = False) -> Floats:
        """`again` is for a pass that is seldom needed, and so is not worth a compile."""
        if not self._job.plan.count:
            return np.empty((0, request.reduction.count))
        engine = "interpreted" if again else self._engine
        return dispatch.total(self._job, self._device, engine, request)

    def deliver(self, values: Floats, out: object = None) -> Any:
        """A number for each formula, as the caller gets them."""
        target = None if out is None else self._out
        result = public(results.deliver(values.reshape(self._shape), target, self._home), out)
        return result[()] if isinstance(result, np.ndarray) and out is None else result
