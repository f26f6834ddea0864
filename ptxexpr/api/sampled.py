"""What `score`, `gradient` and `fit` share: a sample of a Dataset, and results by formula."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from ptxexpr.api.dataset import Dataset, check_no_stream
from ptxexpr.backends import results
from ptxexpr.calls.formulas import Bound, Formulas, check_reach, public
from ptxexpr.calls.scorer import LocalScorer, Scorer
from ptxexpr.data.alignment import check_mask
from ptxexpr.data.binding import check_out
from ptxexpr.data.sample import to_places
from ptxexpr.distributed import replicas
from ptxexpr.distributed.backend import SpreadScorer
from ptxexpr.errors import DataError, InputTypeError, host_memory
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.options import DeviceSpec, Settings
from ptxexpr.util.strided import Shape

R = TypeVar("R")


class Call(NamedTuple):
    data: Dataset
    variables: tuple[str, ...] | None
    rows: object
    settings: Settings

    @staticmethod
    def of(
        data: object, variables: tuple[str, ...] | None, rows: object, settings: Settings
    ) -> "Call":
        if not isinstance(data, Dataset):
            kind = type(data).__name__
            raise InputTypeError(f"the data must be a px.Dataset(X, y), with targets, not a {kind}")
        if data._open().y is None:
            raise DataError("the Dataset has no y to score against; make it as Dataset(X, y)")
        if data._on_cluster:
            check_no_stream()
        if rows is not None:
            check_mask(rows, "rows", "the data", data._index)
        return Call(data, variables, rows, settings)

    @property
    def targets(self) -> Shape:
        y = self.data._open().y
        return () if y is None else y.shape[:-1]

    def check_one_target(self, function: str) -> None:
        for count in self.targets:
            raise DataError(f"{function} takes one target, but the Dataset's y has {count} columns")

    def run(self, function: Callable[..., R], params: object, *formulas: Formulas) -> R:
        """`function(scorer, params, *formulas)`, with the first formulas bound to the sample."""
        formulas[0].check_no_equation()
        if not self.data._replica:
            return function(self._scorer(formulas[0], params), params, *formulas)
        self._bind_here(formulas[0], params)  # so that errors count formulas as the caller does
        rows = None if self.rows is None else to_places(self.rows, len(self.data), "rows")
        task = partial(_on_replica, function, self.variables, rows, self.settings)
        self.settings.progress.expect(values := formulas[0].count * len(self.data))
        result: R = replicas.share(self.data._replica, task, params, *formulas)
        self.settings.progress.advance(values)
        return result

    def _scorer(self, formulas: Formulas, params: object) -> Scorer:
        if shards := self.data._shards:
            bound = self._bind_here(formulas, params)
            return SpreadScorer(bound.job, bound.places, shards, self.rows, self.settings)
        job, _, store, *_ = formulas.job(self.data, params, self.variables, self.settings)
        assert store
        return LocalScorer(job, store, self.rows, self.settings.engine)

    def _bind_here(self, formulas: Formulas, params: object) -> Bound:
        """For a cluster, whose devices the client need not have."""
        settings = self.settings._replace(place=DeviceSpec("cpu"))
        return formulas.job(self.data, params, self.variables, settings)


def _on_replica(
    function: Callable[..., R],
    variables: tuple[str, ...] | None,
    rows: object,
    settings: Settings,
    params: object,
    *arguments: Any,
) -> R:
    *formulas, data = arguments
    with host_memory():
        return Call(data, variables, rows, settings).run(function, params, *formulas)


class Delivery:
    """Gives a number or a line for each formula, where the caller wants it."""

    def __init__(self, call: Call, count: int, out: object, *, batch: bool, tail: Shape) -> None:
        """It checks `out`. `tail` is the shape of each formula's part of that."""
        data, self._shape = call.data, (count,) if batch else ()
        self._home = data._home
        self._out = None if out is None else check_out(out, self._shape + tail, FLOAT64, self._home)
        if out is not None and not data._on_cluster:
            check_reach(self._out, data._open().under(call.settings).device)

    def __call__(self, values: NDArray[Any], out: object = None) -> Any:
        values = values.reshape(self._shape + values.shape[1:])
        result = None if out is None else self._out
        if result is None and self._home is None:
            return values[()]
        if result is None:
            result = results.empty(values.shape, values.dtype, self._home)
        results.copy(values, result)
        return public(result, out)
