"""Shares formulas out among workers that each have the whole Dataset, and joins their results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ptxexpr.calls.formulas import Formulas
from ptxexpr.data.params import portable
from ptxexpr.distributed.broadcast import Broadcast, run, workers_of
from ptxexpr.distributed.waiting import gather, reaching
from ptxexpr.ir.program import even_ranges


def share(
    replica: Broadcast, function: Callable[..., Any], params: object, *formulas: Formulas
) -> Any:
    """`function(params, *formulas, dataset)`, for the same formulas in any number of forms.

    `params` are for the first. It must give arrays with a line for each formula, or tuples of them.
    """
    client, whole, params = replica.client, formulas[0], portable(params)
    calls: list[Callable[..., Any]] = []

    def submit(chosen: dict[int, str | None]) -> list[Any]:
        return [run(client, worker, calls[i], replica.on(worker)) for i, worker in chosen.items()]

    with reaching(client):
        runs = even_ranges(whole.source.program.nodes.starts, len(workers := workers_of(client)))
        for first, stop in runs:
            some = _between(params, first, stop, whole.count)
            calls.append(partial(function, some, *(each.between(first, stop) for each in formulas)))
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
    """Runs differ in how many constants their formulas have, so matrices are padded with 0."""
    if isinstance(first := parts[0], tuple):
        return tuple.__new__(type(first), map(_join, zip(*parts, strict=True)))
    if not isinstance(first, np.ndarray):
        return first
    if first.ndim == 2:
        width = max(part.shape[1] for part in parts)
        parts = [np.pad(part, [(0, 0), (0, width - part.shape[1])]) for part in parts]
    return np.concatenate(parts)
