"""Run an island on each worker of a Dask cluster, in rounds between which they share their fronts.

A round is an ordinary task. All that a lost worker takes with it is its island's population: the
front is on the client, and seeds whichever island comes next.
"""

import threading
import time
from functools import partial
from typing import Any

from ptxexpr.distributed.broadcast import Broadcast, run, workers_of
from ptxexpr.distributed.waiting import gather, using_cluster
from ptxexpr.errors import ClusterError
from ptxexpr.search.island import Island
from ptxexpr.search.model import Model, pareto
from ptxexpr.search.problem import Problem
from ptxexpr.search.run import Limits, Outcome, Report, Start, evolve, reason_to_stop
from ptxexpr.util import forks

# A round lasts so many generations if those are counted, so that it repeats; or else so long.
_ROUND_GENERATIONS = 40
_ROUND_SECONDS = 2.0
_MIN_ROUND_SECONDS = 0.5  # a shorter one would do little but polish its front
_TRIP_SECONDS = 0.1  # allowed for a round's task and result to travel


def current_client() -> Any:
    """Return Dask's current client, or None if there is none or this is one of its tasks."""
    if not forks.imported("distributed"):
        return None
    partitions = forks.load("ptxexpr.distributed.partitions")
    return None if partitions.in_a_task() else partitions.client()


class _Habitat:
    """Holds a worker's island from one round to the next, for as long as the client wants it."""

    def __init__(self, problem: Problem, device: str | None) -> None:
        self._problem, self._device = problem, device
        self._island: Island | None = None
        self._lock = threading.Lock()  # the rounds of several lost workers can share a habitat

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it without the island, whose memory may be a GPU's."""
        return _Habitat, (self._problem, self._device)

    def run_round(
        self, seed: int, start: Start, seconds: float, generations: int | None
    ) -> Outcome:
        limits = Limits(time.monotonic() + seconds, generations)
        with self._lock:
            self._island = self._island or Island(self._problem, seed, self._device)
            return evolve(self._island, start, limits, lambda *_: None)


def evolve_on_cluster(
    client: Any,
    problem: Problem,
    seed: int,
    device: str | None,
    start: Start,
    limits: Limits,
    report: Report,
) -> Outcome:
    """Search as `evolve` does, with `limits.generations` counting those of each island."""
    habitats, seeds = Broadcast(client, _Habitat(problem, device)), dict[str | None, int]()
    front, done, reason = list[Model](), 0, None
    try:
        while not reason:
            with using_cluster(client):
                for worker in (workers := workers_of(client)):
                    seeds.setdefault(worker, seed + len(seeds))
                alive = {worker: seeds[worker] for worker in workers}
                outcomes = _run_round(habitats, alive, start, limits, done)
            front = pareto([*front, *(model for each in outcomes for model in each.front)])
            done += min(each.generations for each in outcomes)
            start = Start((), [model.formula for model in front])
            report(done, partial(min, front, key=lambda model: model.description_length))
            is_exact = any(each.reason == "exact" for each in outcomes)
            reason = reason_to_stop(limits, done, is_exact, _MIN_ROUND_SECONDS)
        return Outcome(front, done, reason)
    except (KeyboardInterrupt, ClusterError) as error:
        if not front:
            raise
        return Outcome(front, done, "workers_lost" if isinstance(error, Exception) else "interrupt")
    finally:
        habitats.release()


def _run_round(
    habitats: Broadcast,
    seeds: dict[str | None, int],
    start: Start,
    limits: Limits,
    done: int,
) -> list[Outcome]:
    """Run a round on each of the workers in `seeds`, after `done` generations."""
    client, own_seeds = habitats.client, list(seeds.values())
    generations = limits.generations and min(limits.generations - done, _ROUND_GENERATIONS)

    def submit(chosen: dict[int, str | None]) -> list[Any]:
        left = limits.deadline - time.monotonic() - _TRIP_SECONDS
        is_last = generations or left < _ROUND_SECONDS + _MIN_ROUND_SECONDS
        seconds = left if is_last else _ROUND_SECONDS
        task = partial(_Habitat.run_round, start=start, seconds=seconds, generations=generations)
        return [
            run(client, worker, partial(task, seed=own_seeds[i]), habitats.on(worker))
            for i, worker in chosen.items()
        ]

    return gather(client, submit, list(seeds), had_workers=done > 0)
