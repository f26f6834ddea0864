"""The scenarios in the order that they run, and how one is run."""

import datetime
import gc
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from benchmarks import machine
from benchmarks.results import Record, Results, plain
from benchmarks.scenarios import (
    accuracy,
    engines,
    evolved,
    fitting,
    integrations,
    memory,
    reading,
    runtime,
    scoring,
    search,
    single,
    startup,
)
from benchmarks.work import Work

GPU = "GPU"


class Scenario(NamedTuple):
    measure: Callable[[Work], Results]
    cost: int  # a guess at its seconds on a large GPU with 16 cores and every peer
    needs: tuple[str, ...] = ()  # `GPU` or modules, without which it is skipped whole

    @property
    def name(self) -> str:
        return self.measure.__name__

    @property
    def summary(self) -> str:
        return (self.measure.__doc__ or "").partition("\n")[0]

    def run(self, work: Work) -> Record:
        """If it raises, the record has the traceback and what was measured until then."""
        gc.collect()
        work.skipped, work.errors = {}, []
        results, start = [], time.perf_counter()
        with work.apart():
            met = [work.has_gpu() if need == GPU else work.installed(need) for need in self.needs]
            for result in self.measure(work) if all(met) else ():
                results.append(plain(result))
        return Record(
            date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            quick=work.quick,
            seconds=time.perf_counter() - start,
            hardware=machine.hardware(work.gpu),
            versions=machine.versions(),
            skipped=work.skipped,
            errors=work.errors,
            results=results,
        )


GROUPS = {
    # All that the table of targets is made from.
    "targets": [
        Scenario(scoring.throughput, 45),
        Scenario(reading.reading, 20),
        Scenario(fitting.fits, 7, (GPU,)),
        Scenario(fitting.cpu_fits, 10),
        Scenario(startup.startup, 30),
        Scenario(single.single, 15, (GPU, "cupy")),
    ],
    "details": [
        Scenario(scoring.few, 30),
        Scenario(scoring.options, 6),
        Scenario(scoring.losses, 8),
        Scenario(evolved.evolved, 8),
        Scenario(accuracy.fast_math, 4),
        Scenario(startup.stages, 30),
        Scenario(engines.break_even, 35, (GPU, "cupy")),
        Scenario(engines.sizes, 10, (GPU,)),
        Scenario(fitting.derivatives, 5),
        Scenario(fitting.certified, 4),
        Scenario(single.cpu_single, 4),
        Scenario(runtime.bus, 7, (GPU,)),
        Scenario(runtime.calls, 3, (GPU, "cupy")),
        Scenario(memory.budget, 3, (GPU,)),
        Scenario(memory.fit_memory, 2, (GPU,)),
        Scenario(search.generation, 10),
    ],
    # Their time goes to peers, to references or to sheer repetition.
    "slow": [
        Scenario(memory.generations, 15),
        Scenario(integrations.dask, 15, ("distributed",)),
        Scenario(fitting.quality, 15, ("scipy",)),
        Scenario(integrations.ties, 20, ("gplearn",)),
        Scenario(integrations.deap, 40, ("deap",)),
        Scenario(search.laws, 55),
        Scenario(memory.rounds, 50, (GPU,)),
        Scenario(accuracy.accuracy, 70),
        Scenario(integrations.gplearn, 105, ("gplearn",)),
    ],
}
SCENARIOS = {scenario.name: scenario for group in GROUPS.values() for scenario in group}


def select(names: Collection[str]) -> list[Scenario]:
    """These scenarios and groups, in the suite's order. All if there are no names."""
    return [
        scenario
        for group, scenarios in GROUPS.items()
        for scenario in scenarios
        if not names or group in names or scenario.name in names
    ]
