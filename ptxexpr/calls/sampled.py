"""What `score`, `gradient` and `fit` share: a sample of a Dataset, and results by formula."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends import transfer
from ptxexpr.backends.gpu.backend import GpuBackend
from ptxexpr.backends.selection import backend_at
from ptxexpr.calls.bound import Bound, bind_source, check_reach, destination, public
from ptxexpr.calls.formulas import Formulas, Prepared
from ptxexpr.calls.group_scorer import Grouping, GroupScorer, check_groups
from ptxexpr.calls.scorer import Scorer
from ptxexpr.calls.tree_binding import Derivatives, bind_to_store, tree_arguments
from ptxexpr.cuda import mapped, streams
from ptxexpr.data.binding import check_out
from ptxexpr.data.groups import Groups
from ptxexpr.data.store import ColumnStore
from ptxexpr.errors import DataError
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.options import DeviceSpec, Settings
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.util.progress import SILENT
from ptxexpr.util.strided import Array, Shape, address_of, device_of, host_address, reshaped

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
    differentiated: Derivatives = Derivatives.NONE
    grouping: Grouping | None = None

    def by_group(self, keyword: str = "by_group") -> "Sampled":
        """Take each formula over every group. `keyword` is what asked for that."""
        check_groups(self.store, keyword)
        return self._replace(grouping=Grouping())

    def on_groups(self, labels: object, count: int) -> "Sampled":
        """Take each of so many formulas over the group that `group=` gives it."""
        return self._replace(grouping=Grouping.of(self.store, labels, count))

    @property
    def groups(self) -> Groups:
        assert self.store.groups
        return self.store.groups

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
        if self.grouping is None:
            return function(self._scorer(formulas[0], params), params, *formulas)
        whole, store = self._scorer(formulas[0], params), self.store.under(self.settings)
        scorer = GroupScorer.within(
            store, self.rows, self.grouping, whole.job, whole.batch, whole.arguments
        )
        return function(scorer, params, *formulas)

    def bind_on_host(self, formulas: Formulas, params: object) -> Bound:
        """Bind them for a cluster, whose devices the client need not have."""
        settings = self.settings._replace(device=DeviceSpec("cpu"))
        return bind_source(formulas, self.store, params, self.variables, settings)

    def _scorer(self, formulas: Formulas, params: object) -> Scorer:
        """Bind the formulas; or reuse a binding, if nothing that it read can differ."""
        store, _, variables, rows, settings, differentiated, grouping = self
        store = store.under(settings)
        count = store.rows if rows is None else _max_count(rows, store.rows)
        if grouping:  # which selects the rows later, and gains nothing from shared subexpressions
            rows, count = None, 1
        if formulas.forest and (
            trees := bind_to_store(
                formulas, store, params, variables, settings, count, differentiated
            )
        ):
            streams.hold(store)
            arguments = tree_arguments(formulas, params, store.backend, settings, differentiated)
            return Scorer.of(store, rows, trees.prepared, arguments)
        key, last = (store.token, variables, settings), formulas.prepared
        is_fixed = params is None and store.table and settings.progress is SILENT
        if not (is_fixed and last and last[0] == key):
            streams.hold(store)
            job, batch, arguments, *_ = bind_source(formulas, store, params, variables, settings)
            job = job._replace(cse=True)
            if not is_fixed:
                return Scorer.over(store, rows, job, batch, arguments)
            last = formulas.prepared = key, Prepared(job, batch.column_indices, {}), arguments
        _, prepared, arguments = last
        streams.hold(store, prepared.job.plan)
        return Scorer.of(store, rows, prepared, arguments)


def _max_count(rows: object, count: int) -> int:
    """Bound how many rows `rows=` names, without reading it. It is checked later."""
    try:
        return len(range(count)[rows] if isinstance(rows, slice) else rows)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return count


class Delivery:
    """Waits for a result with an entry for each formula, and puts it where the caller wants it."""

    _mapped: NDArray[Any] | None = None  # the results, if a GPU writes them to the host

    def __init__(self, call: Sampled, count: int, out: object, *, many: bool, tail: Shape) -> None:
        """Check `out`, in which each formula's entry has the shape `tail`."""
        self._shape, home, self._out = (count,) if many else (), call.store.home, None
        self._home = home
        if out is not None:
            self._out = check_out(out, self._shape + tail, FLOAT64, home)
        if not call.cluster:
            backend = call.store.under(call.settings).backend
            self._home = destination(home, backend)
            if self._out is not None:
                check_reach(self._out, backend)

    def allocate(self, local: LocalBackend, shape: Shape) -> Array:
        """Allocate the call's results. A GPU writes small ones for the host straight to it."""
        is_for_host = self._home is None and self._out is None
        if (
            is_for_host
            and isinstance(local, GpuBackend)
            and 8 * math.prod(shape) <= mapped.MAX_BYTES
        ):
            try:
                view, self._mapped = mapped.scratch(local.device, shape, FLOAT64.dtype)
            except MemoryError:  # as nothing can be pinned
                return local.empty(shape, FLOAT64.dtype)
            self._unfinished: LocalBackend | None = local
            return view
        return local.empty(shape, FLOAT64.dtype)

    def __call__(self, values: Array, out: object = None) -> Any:
        shape = values.shape if self._shape else values.shape[1:]
        if self._mapped is not None:
            if self._unfinished:
                with self._unfinished:
                    self._unfinished.synchronize()
                self._unfinished = None
            if shape == self._mapped.shape:
                return self._mapped.copy()
            offset = address_of(values) - host_address(self._mapped)
            return np.ndarray(shape, values.dtype, self._mapped, offset).copy()[()]
        values = values if self._shape else reshaped(values, shape)
        result = None if out is None else self._out
        if result is None and self._home is None:
            return transfer.to_host(values)[()]
        if result is None and device_of(values) == self._home and not streams.may_wait():
            return public(values)
        with (backend := backend_at(self._home)):
            if result is None and device_of(values) == self._home:
                backend.synchronize()
                return public(values)
            result = backend.empty(values.shape, values.dtype) if result is None else result
        transfer.copy(values, result)
        return public(result, out)
