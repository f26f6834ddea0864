"""Keeps what a fit was given, so that its result can return to the data when it is asked to."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.api.dataset import Dataset
from ptxexpr.backends import transfer
from ptxexpr.backends.selection import backend_at
from ptxexpr.calls.bound import public
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.free_names import FreeFormulas
from ptxexpr.calls.group_scorer import Grouping
from ptxexpr.calls.sampled import Sampled
from ptxexpr.data.columns import to_column
from ptxexpr.data.params import on_host
from ptxexpr.data.store import ColumnStore
from ptxexpr.distributed.backend import PartitionedRows
from ptxexpr.distributed.summary import summarise, summarise_groups
from ptxexpr.errors import ClosedError, DataError
from ptxexpr.fitting import group_uncertainty, model, uncertainty
from ptxexpr.fitting.group_options import PerGroup
from ptxexpr.fitting.likelihoods import Likelihood, Totals
from ptxexpr.fitting.results import Fits
from ptxexpr.fitting.uncertainty import Estimates, Evidence, Model, usage
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.losses.builtin import Objective
from ptxexpr.options import Settings
from ptxexpr.util.progress import SILENT
from ptxexpr.util.strided import Shape, View, extent

_BYTE = np.dtype(np.uint8)
_LOSS_ROUNDING = 1e-6  # allows for chunks of another size, which add in another order


class _Copy(NamedTuple):
    """Holds the bytes that a 1-D device array spans, as any strides are copied so in one step."""

    block: object  # a `DeviceArray`, which orders whoever reads it
    offset: int  # of the first element
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape

    @staticmethod
    def of(value: object) -> Any:
        """Copy an array where it is. On a GPU that is only queued, if the call may not wait."""
        if value is None or isinstance(value, slice):
            return value
        if not isinstance(array := to_column(value, "rows"), View) or not array.nbytes:
            return transfer.to_host(array).copy()
        low, high = extent(array)
        with (backend := backend_at(array.device)):
            block = backend.empty((high - low,), _BYTE)
        transfer.copy(View(low, _BYTE, block.shape, (1,), array.device, array.owner), block)
        return _Copy(public(block), array.address - low, array.dtype, array.shape, array.strides)

    def download(self) -> NDArray[Any]:
        block = on_host(self.block, "rows")
        return np.ndarray(self.shape, self.dtype, block, self.offset, self.strides)


class Rows(NamedTuple):
    """Says which rows a fit took. It holds the Dataset and not its memory, which `close` frees."""

    data: Dataset
    variables: tuple[str, ...] | None
    settings: Settings
    # Copies, as the caller may overwrite them: `rows=`, and each formula's group.
    index: Any
    groups: Any

    @staticmethod
    def of(data: Dataset, sampled: Sampled) -> "Rows":
        rows, groups = sampled.rows, sampled.grouping and sampled.grouping.chosen
        return Rows(data, sampled.variables, sampled.settings, _Copy.of(rows), _Copy.of(groups))

    def on_host(self) -> "Rows":
        index, groups = (
            each.download() if isinstance(each, _Copy) else each
            for each in (self.index, self.groups)
        )
        if isinstance(self.groups, _Copy):  # and so still labels
            known = self._open().groups
            assert known
            groups = known.find(groups)
        return self._replace(index=index, groups=groups)

    def sample(self, chosen: Integers) -> Sampled:
        """Return the rows again, for these formulas. Any copies on a cluster are not needed."""
        data, variables, settings, index, groups = self.on_host()
        cluster = data._cluster if isinstance(data._cluster, PartitionedRows) else None
        sampled = Sampled(
            self._open(), cluster, variables, index, settings._replace(progress=SILENT)
        )
        return sampled if groups is None else sampled._replace(grouping=Grouping(groups[chosen]))

    def _open(self) -> ColumnStore:
        if self.data._store is None:
            raise ClosedError(
                "the fit's Dataset was closed; ask for uncertainties and information criteria "
                "before it is, as they take more passes over its rows"
            )
        return self.data._open()


class Origin(NamedTuple):
    """Holds a fit's inputs and its own copy of the results, for all or some of its formulas."""

    written: Formulas
    free: Formulas  # the same, with their parameters declared
    fits: Fits
    columns: tuple[str, ...]  # the names of the data's columns, if they have an order
    rows: Rows
    objective: Objective
    streamed_loss: Floats | None  # if the Dataset sees changes to X
    chosen: Integers | None = None  # the formulas that indexing has left

    @staticmethod
    def of(
        written: Formulas,
        free: Formulas,
        fits: Fits,
        data: Dataset,
        sampled: Sampled,
        objective: Objective,
    ) -> "Origin":
        columns = sampled.store.schema.column_names(sampled.variables)
        cluster = sampled.cluster
        is_streamed = (
            cluster.shards.streamed
            if isinstance(cluster, PartitionedRows)
            else not sampled.store.table
        )
        loss = transfer.to_host(fits.loss).copy() if is_streamed else None
        return Origin(written, free, fits, columns, Rows.of(data, sampled), objective, loss)

    def model(self) -> Formulas:
        """Return all the formulas with their values written in."""
        return model.model(
            self.written if self.free.named is None else self.free, self.fits, self.columns
        )

    def naming(self) -> tuple[tuple[str, ...], Integers]:
        """Return the names, and all the formulas' (formulas, k) indices into them, or -1."""
        if isinstance(free := self.free, FreeFormulas):
            return free.names, free.table
        if free.named is None:
            return (), np.empty((free.count, 0), np.int64)
        return free.named, np.where(usage(free), np.arange(free.width), -1)

    def take(self, indices: Integers) -> "Origin":
        return self._replace(chosen=indices if self.chosen is None else self.chosen[indices])

    def frozen(self) -> "Origin":
        """Download all that a graph's next launch would change."""
        free, fits = self.free.current(), self.fits
        written = self.written.current()
        if free.forest:
            written, free = (each.like(free.source, each.parameters) for each in (written, free))
        parameters, lines = (on_host(each, "params") for each in (fits.parameters, fits.lines))
        flags = None if fits.at_bounds is None else on_host(fits.at_bounds, "bounds")
        fits = fits._replace(parameters=parameters, lines=lines, at_bounds=flags)
        if fits.group_at_bounds is not None:
            fits = fits._replace(group_at_bounds=on_host(fits.group_at_bounds, "bounds"))
        return self._replace(written=written, free=free, fits=fits, rows=self.rows.on_host())

    def estimate(self, own: PerGroup | None = None) -> Estimates:
        """Make the passes that the statistics take. `own` has the chosen formulas' group values."""
        likelihood = Likelihood.of(self.objective)
        chosen = np.arange(self.free.count) if self.chosen is None else self.chosen
        sampled, (_, free, fits, *_) = self.rows.sample(chosen), self.frozen()
        parameters, lines = (
            np.atleast_2d(transfer.to_host(each))[chosen] for each in (fits.parameters, fits.lines)
        )
        some = Formulas(free.source.take(chosen), free.variables, free.parameters)
        fitted = Model.of(some, fits.names, parameters)
        values = fitted.values()
        if self.streamed_loss is not None:
            self._check_unchanged(sampled, fitted, some, own, self.streamed_loss[chosen])
        at_bound = np.zeros(values.shape, np.bool_)
        if fits.at_bounds is not None:
            flags = np.atleast_2d(transfer.to_host(fits.at_bounds))[chosen, : values.shape[1]]
            at_bound[:, : flags.shape[1]] = flags
        epsilon = float(np.finfo(sampled.store.under(sampled.settings).format.dtype).eps)
        is_padded = free.named is None or isinstance(free, FreeFormulas)
        sampled = sampled._replace(settings=sampled.settings._replace(fast=False))
        with np.errstate(all="ignore"):
            evidence = Evidence(
                likelihood, _totals(sampled, likelihood), epsilon, at_bound, is_padded
            )
            if own is None:
                line = lines[:, 1:3] if self.objective.scaled else None
                return uncertainty.estimate(sampled, fitted, line, evidence)
            flags = on_host(fits.group_at_bounds, "bounds")
            flags = (flags if flags.ndim == 3 else flags[None])[chosen] != 0
            return group_uncertainty.estimate(sampled, fitted, own, flags, evidence)

    def _check_unchanged(
        self, sampled: Sampled, fitted: Model, some: Formulas, own: PerGroup | None, loss: Floats
    ) -> None:
        """Score the formulas again, just as the fit did."""
        if own is not None:
            now = group_uncertainty.score(sampled, fitted, own, self.objective)
        else:
            if self.written.parameters is None and some.named is None:  # so they were folded
                fitted = Model(some.like(some.source.with_numbers(fitted.values()), None), {})
            now = fitted.score(sampled, self.objective)
        if not np.allclose(now, loss, _LOSS_ROUNDING, 0):
            raise DataError(
                "X has changed since the fit, and its Dataset streams it; ask for uncertainties "
                "and information criteria before you change it"
            )


def _totals(sampled: Sampled, likelihood: Likelihood) -> Totals:
    """Sum over each formula's rows, wherever they are."""
    store, cluster, grouping = sampled.store, sampled.cluster, sampled.grouping
    add = partial(likelihood.sums, sampled.groups.labels if grouping else None)
    if isinstance(cluster, PartitionedRows):
        merged = (summarise_groups if grouping else summarise)(cluster.shards, sampled.rows)
        totals = likelihood.totals(merged, np.sum(cluster.shards.ask(add, None, merged.chunks), 0))
    else:
        summary = (store.select_grouped if grouping else store.select)(sampled.rows)
        assert summary
        totals = likelihood.totals(summary, add(store, None, sampled.rows))
    return Totals(*np.array(totals)[:, grouping.chosen]) if grouping else totals
