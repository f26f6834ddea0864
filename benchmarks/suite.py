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
    cards,
    derivatives,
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
    cost: int  # its seconds with a large GPU, 16 cores and every peer: as published, or a guess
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


DEFAULT = "page"
GROUPS = {
    # All that docs/performance.md shows.
    DEFAULT: [
        Scenario(new.new_populations, 21),
        Scenario(scoring.throughput, 40),
        Scenario(reading.reading, 10),
        Scenario(fitting.fits, 15, (GPU,)),
        Scenario(fitting.cpu_fits, 16),
        Scenario(fitting.certified, 5),
        Scenario(fitting.quality, 32, ("scipy",)),
        Scenario(small.small_calls, 8),
        Scenario(single.single, 19, (GPU, "cupy")),
        Scenario(startup.startup, 19, (GPU,)),
        Scenario(startup.cpu_startup, 16),
    ],
    # With those, all that the targets are judged by.
    "targets": [
        Scenario(small.small_scores, 1),
        Scenario(runtime.bus, 6, (GPU,)),
        Scenario(search.generation, 10),
        Scenario(training.training, 60, ("torch",)),
        Scenario(outputs.outputs, 35),
        Scenario(cards.other_cards, 25, (GPU,)),
    ],
    "details": [
        Scenario(evolved.evolved, 6),
        Scenario(scoring.losses, 4),
        Scenario(derivatives.derivatives, 20),
        Scenario(engines.break_even, 11, (GPU, "cupy")),
        Scenario(engines.sizes, 8, (GPU,)),
        Scenario(runtime.calls, 5, (GPU, "cupy")),
        Scenario(outputs.scalars, 4),
        Scenario(memory.queued, 28, (GPU, "cupy")),
        Scenario(accuracy.accuracy, 38),
        Scenario(integrations.deap, 44, ("deap",)),
        Scenario(integrations.gplearn, 279, ("gplearn",)),
    ],
}
SCENARIOS = {scenario.name: scenario for group in GROUPS.values() for scenario in group}


def select(names: Collection[str]) -> list[Scenario]:
    """Return these scenarios and groups in the suite's order."""
    return [
        scenario
        for group, scenarios in GROUPS.items()
        for scenario in scenarios
        if group in names or scenario.name in names
    ]
