"""What `score`, `gradient` and `fit` share: a sample of a Dataset, and results by formula."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from ptxexpr.backends import transfer
from ptxexpr.backends.cpu.backend import CPU
from ptxexpr.backends.deduplicated import Deduplicated
from ptxexpr.backends.selection import backend_at
from ptxexpr.calls.bound import Bound, bind, check_reach, public
from ptxexpr.calls.formulas import Formulas, PreparedScore
from ptxexpr.calls.scorer import Scorer
from ptxexpr.data.binding import check_out
from ptxexpr.data.store import ColumnStore
from ptxexpr.errors import DataError
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.options import DeviceSpec, Settings
from ptxexpr.util.progress import SILENT
from ptxexpr.util.strided import Array, Shape, device_of, reshaped

R = TypeVar("R")


class Cluster(Protocol):
    """The workers that hold a Dataset: a part of its rows each, or a copy each."""

    def run(
        self, call: "Sampled", function: Callable[..., R], params: object, *formulas: Formulas
    ) -> R:
        """Do what `Sampled.run` does, with the passes over the rows on the workers."""


class Sampled(NamedTuple):
    """A Dataset that has targets, and the keywords that say how to go over its rows."""

    store: ColumnStore
    cluster: Cluster | None
    variables: tuple[str, ...] | None
    rows: object
    settings: Settings

    @property
    def target_shape(self) -> Shape:
        return self.store.target_shape or ()

    def check_one_target(self, function: str) -> None:
        for count in self.target_shape:
            raise DataError(f"{function} takes one target, but the Dataset's y has {count} columns")

    def run(self, function: Callable[..., R], params: object, *formulas: Formulas) -> R:
        """Call `function(scorer, params, *formulas)`; the scorer has bound the first formulas."""
        formulas[0].check_no_equation()
        if self.cluster:
            return self.cluster.run(self, function, params, *formulas)
        return function(self._scorer(formulas[0], params), params, *formulas)

    def bind_on_host(self, formulas: Formulas, params: object) -> Bound:
        """Bind them for a cluster, whose devices the client need not have."""
        settings = self.settings._replace(device=DeviceSpec("cpu"))
        return bind(formulas, self.store, params, self.variables, settings)

    def _scorer(self, formulas: Formulas, params: object) -> Scorer:
        """Bind the formulas; or reuse the last binding, if nothing that it read can differ."""
        store, _, variables, rows, settings = self
        store = store.under(settings)
        key, last = (store.token, variables, settings), formulas.prepared
        is_fixed = params is None and rows is None and store.table and settings.progress is SILENT
        if is_fixed and last and last.key == key:
            (batch, sample), backend = (
                store.resident(last.column_indices),
                Deduplicated(store.backend),
            )
            local = store.backend if last.job.budget is None else CPU
            return Scorer(backend, last.job, batch, last.arguments, sample, local, last.executables)
        job, batch, arguments, *_ = bind(formulas, store, params, variables, settings)
        scorer = Scorer.over(store, rows, job._replace(cse=True), batch, arguments)
        if is_fixed:
            formulas.prepared = PreparedScore(
                key, scorer.job, batch.column_indices, arguments, scorer.executables
            )
        return scorer


class Delivery:
    """Waits for a result with an entry for each formula, and puts it where the caller wants it."""

    def __init__(self, call: Sampled, count: int, out: object, *, many: bool, tail: Shape) -> None:
        """Check `out`, in which each formula's entry has the shape `tail`."""
        self._shape, self._home, self._out = (count,) if many else (), call.store.home, None
        if out is not None:
            self._out = check_out(out, self._shape + tail, FLOAT64, self._home)
            if not call.cluster:
                check_reach(self._out, call.store.under(call.settings).backend)

    def __call__(self, values: Array, out: object = None) -> Any:
        if not self._shape:
            values = reshaped(values, values.shape[1:])
        result = None if out is None else self._out
        if result is None and self._home is None:
            return transfer.to_host(values)[()]
        with (backend := backend_at(self._home)):
            if result is None and device_of(values) == self._home:
                backend.synchronize()
                return public(values)
            result = backend.empty(values.shape, values.dtype) if result is None else result
        transfer.copy(values, result)
        return public(result, out)
