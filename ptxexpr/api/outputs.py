"""Stores outputs for every row, as `evaluate` and `jacobian` do: now, or lazily for Dask's data."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ptxexpr.api.dataset import Dataset, check_no_stream
from ptxexpr.calls.bound import Outcome, public
from ptxexpr.data.alignment import check_mask, index_of, indexes_in
from ptxexpr.data.columns import holds_dask
from ptxexpr.distributed.backend import PartitionedRows
from ptxexpr.errors import DataError, OptionError
from ptxexpr.options import Settings
from ptxexpr.util import forks


def store_outputs(
    compute: Callable[[object, object, Settings, object, object], Outcome],
    data: object,
    params: object,
    settings: Settings,
    out: object,
    rows: object,
    *,
    many: bool,
    group: object = None,
) -> tuple[Any, Outcome | None]:
    """Return the result of `compute(data, params, settings, out, rows)`, and any outcome."""
    if index_of(rows) is not None:
        labels = (
            [("the data", data._index)] if isinstance(data, Dataset) else indexes_in(data, "data")
        )
        for owner, index in labels:
            check_mask(rows, "rows", owner, index)
    cluster = data._cluster if isinstance(data, Dataset) else None
    shards = cluster.shards if isinstance(cluster, PartitionedRows) else None
    if not (shards or holds_dask(data)):
        outcome = _on_store(compute, data, params, settings, out, rows)
        return public(outcome.result, out), outcome

    check_no_stream()
    if group is not None:
        raise OptionError(
            "group= cannot give a Dask array, as a group's rows may be in any of the chunks; "
            "select them with rows="
        )
    if out is not None:
        raise OptionError("the result is a Dask array, so there is no out=; use its store()")
    forks.load("ptxexpr.distributed.lazy_results")
    from ptxexpr.distributed import lazy_results, partitions

    if shards:
        parts = partitions.Partitions(shards.datasets(), shards.lengths, shards.rest, data)
    else:
        parts = partitions.cut(data)
    if rows is not None and parts.rest and not shards:
        raise DataError(f"rows= needs data with one axis of rows, not {parts.shape}")
    function = partial(_on_store, compute)
    result = lazy_results.map_partitions(function, parts, params, settings, many=many)
    return result if rows is None else lazy_results.take(result, parts, rows, many=many), None


def _on_store(compute: Callable[..., Outcome], data: object, *rest: object) -> Outcome:
    return compute(data._open() if isinstance(data, Dataset) else data, *rest)
