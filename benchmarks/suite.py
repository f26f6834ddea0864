"""Lists the scenarios in the order that they run, and runs one into a record."""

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
    new,
    outputs,
    reading,
    runtime,
    scoring,
    search,
    single,
    small,
    startup,
    training,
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
        """Run the scenario. If it raises, the record has the traceback and the results so far."""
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
        Scenario(scoring.throughput, 40),
        Scenario(new.new_populations, 20),
        Scenario(search.generation, 10),
        Scenario(training.training, 60, ("torch",)),
        Scenario(reading.reading, 15),
        Scenario(fitting.fits, 7, (GPU,)),
        Scenario(fitting.cpu_fits, 25),
        Scenario(startup.startup, 35, (GPU,)),
        Scenario(startup.cpu_startup, 20),
        Scenario(small.small_calls, 12),
        Scenario(small.small_scores, 2),
        Scenario(single.single, 20, (GPU, "cupy")),
        Scenario(outputs.outputs, 35),
    ],
    "details": [
        Scenario(scoring.few, 20),
        Scenario(scoring.options, 2),
        Scenario(scoring.losses, 4),
        Scenario(evolved.evolved, 6),
        Scenario(accuracy.fast_math, 4),
        Scenario(startup.stages, 20),
        Scenario(engines.break_even, 10, (GPU, "cupy")),
        Scenario(engines.sizes, 11, (GPU,)),
        Scenario(fitting.derivatives, 1),
        Scenario(fitting.certified, 1),
        Scenario(single.cpu_single, 6),
        Scenario(outputs.scalars, 4),
        Scenario(runtime.bus, 6, (GPU,)),
        Scenario(runtime.calls, 1, (GPU, "cupy")),
        Scenario(memory.budget, 3, (GPU,)),
        Scenario(memory.fit_memory, 1, (GPU,)),
    ],
    # Their time goes to peers, to references or to sheer repetition.
    "slow": [
        Scenario(memory.queued, 20, (GPU, "cupy")),
        Scenario(integrations.dask, 15, ("distributed",)),
        Scenario(fitting.quality, 55, ("scipy",)),
        Scenario(integrations.ties, 30, ("gplearn",)),
        Scenario(integrations.deap, 45, ("deap",)),
        Scenario(memory.rounds, 90, (GPU,)),
        Scenario(accuracy.accuracy, 40),
        Scenario(integrations.gplearn, 280, ("gplearn",)),
    ],
}
SCENARIOS = {scenario.name: scenario for group in GROUPS.values() for scenario in group}


def select(names: Collection[str]) -> list[Scenario]:
    """Return these scenarios and groups in the suite's order, or all if there are no names."""
    return [
        scenario
        for group, scenarios in GROUPS.items()
        for scenario in scenarios
        if not names or group in names or scenario.name in names
    ]
