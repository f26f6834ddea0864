"""Waits for a Dask cluster's results, and gives up once the cluster has lost all its workers.

Dask's own waits would block for ever. Dask also parks ready tasks while all workers are gone or
paused. It later resumes only those that name no worker or the one that has returned, even if they
allow others. So a task whose preferred worker has gone is resubmitted with no preference.
"""

import contextvars
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias, TypeVar

from ptxexpr.errors import ClusterError
from ptxexpr.util import forks

T = TypeVar("T")
# Submits the tasks with these indices, each preferring its worker if any, and returns the futures.
Submit: TypeAlias = Callable[[dict[int, str | None]], list[Any]]

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 30  # ample time for a nanny to restart a worker


@contextmanager
def using_cluster(client: Any) -> Iterator[None]:
    """Make the client current, and turn the failures of its cluster into a `ClusterError`."""
    _check_running(client)
    try:
        with client.as_current():
            yield
    except CancelledError as error:
        _check_running(client)
        raise ClusterError(
            "the cluster has dropped the Dataset, as it does when it is restarted or loses "
            "scattered data; make another"
        ) from error
    except forks.load("distributed").KilledWorker as error:
        raise ClusterError(
            "one Dask worker after another died while it had a task of this call; see their logs "
            "for why, and if they ran out of memory use smaller chunks or memory_budget="
        ) from error


def gather(
    client: Any, submit: Submit, workers: Sequence[str | None], *, had_workers: bool
) -> list[Any]:
    """Run task i on `workers[i]`, or on any if that one is gone; return the results in order."""
    monitor = _WorkerMonitor(client, had_workers or any(workers))
    preferred = dict(enumerate(workers))
    futures = submit(preferred)
    results = _in_background(partial(client.gather, list(futures)))
    try:
        while not wait([results], _POLL_SECONDS).done:
            alive = {None, *monitor.workers()}
            orphans = {i: futures[i] for i, worker in preferred.items() if worker not in alive}
            if resubmitted := dict[int, str | None].fromkeys(_not_started(client, orphans)):
                for i, future in zip(resubmitted, submit(resubmitted), strict=True):
                    futures[i], preferred[i] = future, None
                # This also ends the earlier gather.
                client.cancel([orphans[i] for i in resubmitted])
                results = _in_background(partial(client.gather, list(futures)))
    finally:
        if not results.done() and client.status == "running":
            client.cancel(futures)
    return list(results.result())


def run_monitored(client: Any, call: Callable[[], T]) -> T:
    """Run a Dask computation on another thread and return its result; raise if all workers die."""
    monitor, result = _WorkerMonitor(client, False), _in_background(call)
    while not wait([result], _POLL_SECONDS).done:
        monitor.workers()
    return result.result()


def require_a_worker(client: Any) -> None:
    """Wait until the cluster has a worker; raise if none joins within the grace period."""
    monitor = _WorkerMonitor(client, True)
    while not monitor.workers():
        time.sleep(_POLL_SECONDS)


class _WorkerMonitor:
    """Distinguishes a cluster that has lost its workers from one that is still scaling up."""

    def __init__(self, client: Any, had_workers: bool) -> None:
        self._client, self._had_workers = client, had_workers
        self._deadline: float | None = None

    def workers(self) -> Collection[str]:
        """Return the workers' addresses; raise if all were lost and the grace period has passed."""
        _check_running(self._client)
        workers: Collection[str] = self._client.nthreads()
        if workers:
            self._had_workers, self._deadline = True, None
        elif self._deadline is None:
            if self._had_workers or _last_worker_died(self._client):
                self._deadline = time.monotonic() + _GRACE_SECONDS
        elif time.monotonic() > self._deadline:
            raise ClusterError(
                "the Dask cluster has lost all its workers, and none has joined in "
                f"{_GRACE_SECONDS} s; start new ones, wait for them with "
                "client.wait_for_workers(1), and repeat the call"
            )
        return workers


def _last_worker_died(client: Any) -> bool:
    """Return whether the last worker to leave died, and was not retired by adaptive scaling."""
    events = [event for _, event in client.get_events("all") if isinstance(event, dict)]
    removals = [event for event in events if event.get("action") == "remove-worker"]
    return bool(removals) and not removals[-1].get("expected")


def _not_started(client: Any, futures: dict[int, Any]) -> list[int]:
    """Return the indices of the futures that are neither done nor assigned to a worker."""
    if not (pending := [i for i, future in futures.items() if not future.done()]):
        return []
    assigned = set().union(*client.processing().values())
    return [i for i in pending if futures[i].key not in assigned]


def _check_running(client: Any) -> None:
    if client.status != "running":
        raise ClusterError(f"the Dataset's Dask client is {client.status}; make another Dataset")


def _in_background(call: Callable[[], T]) -> Future[T]:
    """Start the call on a daemon thread, as an executor's would keep the process from exiting."""
    result = Future[T]()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return result
