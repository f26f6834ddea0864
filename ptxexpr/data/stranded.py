"""Keeps tasks alive through the loss of all of a cluster's workers at once. Imports Dask."""

from typing import Any

from distributed import SchedulerPlugin


class _Unpin(SchedulerPlugin):  # type: ignore[misc]
    """While a cluster has no worker, Dask sets its tasks aside. It then takes up only those that
    name the worker that has come, even if they allow others, and the rest wait for ever.
    """

    name, idempotent = "ptxexpr-unpin", True

    def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        if finish == "no-worker" and self._scheduler.tasks[key].loose_restrictions:
            self._scheduler.set_restrictions({key: None})


def prevent(client: Any) -> None:
    client.register_plugin(_Unpin())
