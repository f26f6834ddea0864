"""Runs the passes that a score takes."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.boxes import Box
from ptxexpr.data.binding import check_out
from ptxexpr.data.dataset import Dataset
from ptxexpr.engines import results
from ptxexpr.engines.job import Plan, Request, Table
from ptxexpr.engines.packing import columns_of
from ptxexpr.engines.predictions import predict
from ptxexpr.engines.totals import total
from ptxexpr.errors import InputTypeError
from ptxexpr.formulas import Formulas, check_reach, public
from ptxexpr.ir import Floats
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.options import Settings
from ptxexpr.progress import SILENT
from ptxexpr.strided import Shape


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
        tail: Shape = (),
    ) -> None:
        """`tail` is the shape of each formula's part of `out`."""
        if not isinstance(data, Dataset):
            kind = type(data).__name__
            raise InputTypeError(f"the data must be a px.Dataset(X, y), with targets, not a {kind}")
        job, self._home, store, *_ = formulas.job(data, params, variables, settings)
        assert store
        self.device, self._engine = store.device, settings.engine
        self._shape = (formulas.count,) if batch else ()
        self._out = None if out is None else check_out(out, self._shape + tail, FLOAT64, self._home)
        check_reach(self._out, self.device)
        self.sample = sample = store.sample(rows, job.budget)
        if (table := sample.table) and (table is not job.table or len(job.shape) > 1):
            columns = columns_of(table, (table.rows,), job.places)
            job = job._replace(shape=(table.rows,), columns=columns, table=table)
        elif not table:
            job = job._replace(places=job.plan.in_order, table=None)
        self.job = job._replace(budget=job.budget - sample.size) if job.budget else job

    def under(self, plan: Plan, parameters: Floats) -> "Scorer":
        """For as many formulas, over the same columns."""
        other = copy.copy(self)
        other.job = self.job._replace(plan=plan, parameters=parameters)
        return other

    def first_row(self) -> Floats:
        """Each formula's prediction there."""
        job, values = self.job, np.empty((self.job.plan.count, 1), self.job.format.dtype)
        if job.table:
            table = Table(job.table.array, 1)
            job = job._replace(shape=(1,), columns=columns_of(table, (1,), job.places), table=table)
        else:
            places = self.sample.observed.places
            corner = np.unravel_index(0 if places is None else places[0], job.shape)
            job = job.part(Box(tuple(map(int, corner)), (1,) * len(corner), 0))
        lines = values.reshape(len(values), *job.shape)
        predict(job._replace(progress=SILENT), self.device, "interpreted", lines)
        return values[:, 0].astype(np.float64)

    def total(self, request: Request, *, again: bool = False) -> Floats:
        """`again` is for a pass that is seldom needed, and so is not worth a compile."""
        if not self.job.plan.count:
            return np.empty((0, request.reduction.count))
        engine = "interpreted" if again else self._engine
        return total(self.job, self.device, engine, request, self.sample.observed)

    def deliver(self, values: NDArray[Any], out: object = None) -> Any:
        """A number or a line for each formula, as the caller gets them."""
        values = values.reshape(self._shape + values.shape[1:])
        result = None if out is None else self._out
        if result is None and self._home is None:
            return values[()]
        if result is None:
            result = results.empty(values.shape, values.dtype, self._home)
        results.copy(values, result)
        return public(result, out)
