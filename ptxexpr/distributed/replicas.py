"""Shares formulas out among workers that each have the whole Dataset, and joins their results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ptxexpr.backends.transfer import to_host
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.group_scorer import Grouping
from ptxexpr.calls.sampled import Cluster, Sampled
from ptxexpr.data.params import portable
from ptxexpr.data.sample import to_indices
from ptxexpr.data.store import ColumnStore
from ptxexpr.distributed.broadcast import Broadcast, run, workers_of
from ptxexpr.distributed.waiting import gather, using_cluster
from ptxexpr.errors import host_memory
from ptxexpr.ir.program import even_ranges
from ptxexpr.options import Settings
from ptxexpr.util.strided import View

R = TypeVar("R")


class Replicas(Cluster):
    def __init__(self, dataset: Broadcast, store_of: Callable[[Any], ColumnStore]) -> None:
        """`store_of` opens a worker's copy of the Dataset."""
        self._dataset, self._store_of = dataset, store_of

    def run(
        self, call: Sampled, function: Callable[..., R], params: object, *formulas: Formulas
    ) -> R:
        call.bind_on_host(formulas[0], params)  # so that errors count formulas as the caller does
        store, _, variables, rows, settings, _, grouping = call
        grouping = grouping and grouping.on_host(store)
        rows = None if rows is None else to_indices(rows, store.rows, "rows")
        task = partial(_on_replica, function, self._store_of, variables, rows, settings)
        settings.progress.expect(values := formulas[0].count * store.rows)
        result: R = _scatter_gather(self._dataset, task, params, grouping, *formulas)
        settings.progress.advance(values)
        return result


def _on_replica(
    function: Callable[..., Any],
    store_of: Callable[[Any], ColumnStore],
    variables: tuple[str, ...] | None,
    rows: object,
    settings: Settings,
    params: object,
    grouping: Grouping | None,
    *arguments: Any,
) -> Any:
    *formulas, dataset = arguments
    with host_memory():
        call = Sampled(store_of(dataset), None, variables, rows, settings, grouping=grouping)
        result = call.run(function, params, *formulas)
        return tuple.__new__(
            type(result), (to_host(x) if isinstance(x, View) else x for x in result)
        )


def _scatter_gather(
    replica: Broadcast,
    function: Callable[..., Any],
    params: object,
    grouping: Grouping | None,
    *formulas: Formulas,
) -> Any:
    """Call `function(params, grouping, *formulas, dataset)` on each worker, for its formulas.

    `formulas` are forms of the same ones, and `params` are for the first. The function must return
    arrays with a row for each formula, or tuples of them.
    """
    client, whole, params = replica.client, formulas[0], portable(params)
    calls: list[Callable[..., Any]] = []

    def submit(chosen: dict[int, str | None]) -> list[Any]:
        return [run(client, worker, calls[i], replica.on(worker)) for i, worker in chosen.items()]

    with using_cluster(client):
        runs = even_ranges(whole.source.program.nodes.starts, len(workers := workers_of(client)))
        for first, stop in runs:
            some = _between(params, first, stop, whole.count)
            own = (each.between(first, stop) for each in formulas)
            calls.append(partial(function, some, grouping and grouping.between(first, stop), *own))
        parts = gather(client, submit, workers[: len(calls)], had_workers=replica.was_used)
    replica.was_used = True
    return _join(parts)


def _between(params: Any, first: int, stop: int, count: int) -> object:
    if isinstance(params, dict):
        return {
            name: value[first:stop] if getattr(value, "shape", ()) == (count,) else value
            for name, value in params.items()
        }
    if params is None:
        return None
    return np.broadcast_to(params, (count, params.shape[-1]))[first:stop]


def _join(parts: Sequence[Any]) -> Any:
    """Concatenate results. Matrices are padded with 0, as the ranges differ in their constants."""
    if isinstance(first := parts[0], tuple):
        return tuple.__new__(type(first), map(_join, zip(*parts, strict=True)))
    if not isinstance(first, np.ndarray):
        return first
    if first.ndim == 2:
        width = max(part.shape[1] for part in parts)
        parts = [np.pad(part, [(0, 0), (0, width - part.shape[1])]) for part in parts]
    return np.concatenate(parts)
