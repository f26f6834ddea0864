"""Times scores of the standard population on a resident Dataset, until the host has the losses."""

from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import checks
from benchmarks.checks import MIN_SHARE, Loss, Reference
from benchmarks.peers import evogp
from benchmarks.peers.operon import Operon
from benchmarks.results import Results
from benchmarks.work import Contenders, Work, dataset, table, who

_ROWS = 64, 256, 1024, 4096, 16_384, 131_072, 1_310_720
_MAX_CPU_WORK = 5e10  # nodes × rows
_MAX_OPERON_WORK = 5e9  # nodes × rows; lower because pyoperon stores every prediction


def throughput(work: Work) -> Results:
    """Time 10,000 formulas against rows, on the GPU and the CPU, beside EvoGP and pyoperon."""
    race = _Race(work)
    for rows in work.size(_ROWS, _ROWS[:2]):
        size = {"formulas": len(work.trees), "nodes": race.nodes, "rows": rows}
        for contenders in race.on_gpu, race.on_cpu, race.evogp, race.operon:
            yield from work.race(contenders(rows, work.reference(rows)), size)


class _Race:
    """Holds the population in the form that each contender takes."""

    def __init__(self, work: Work) -> None:
        self._work, self._trees, self._texts = work, work.trees, work.texts
        self._population = work.population()
        self._forest: Any = None
        self._parsed: list[Any] = []
        self.nodes = int(work.arrays[2].sum())

    def on_gpu(self, rows: int, reference: Reference) -> Contenders:
        if not self._work.has_gpu():
            return
        data, exact = dataset(rows, device="cuda"), reference.losses()
        score = partial(px.score, self._population)
        yield who("GPU"), partial(score, data), exact
        fast = partial(score, data, fast_math=True)
        yield who("GPU, fast_math"), fast, reference.losses(share=MIN_SHARE)
        wide = dataset(rows, device="cuda", dtype="float64")
        yield who("GPU, float64"), partial(score, wide), exact

    def on_cpu(self, rows: int, reference: Reference) -> Contenders:
        if self.nodes * rows <= _MAX_CPU_WORK:
            data, exact = dataset(rows, device="cpu"), reference.losses()
            yield who("CPU"), partial(px.score, self._population, data), exact

    def evogp(self, rows: int, reference: Reference) -> Contenders:
        if not (self._work.installed("evogp.tree") and self._work.has_gpu()):
            return
        if self._forest is None:
            self._forest = evogp.forest(self._trees)
        for mode, call in evogp.scores(self._forest, *table(rows)):
            yield who("EvoGP", mode=mode), call, reference.losses(share=MIN_SHARE)

    def operon(self, rows: int, reference: Reference) -> Contenders:
        if self._work.installed("pyoperon") and self.nodes * rows <= _MAX_OPERON_WORK:
            peer = Operon(*table(rows))
            trees = self._parsed = self._parsed or peer.parse(self._texts)
            call = partial(peer.evaluate, trees, peer.allocate(trees))
            yield who("pyoperon"), call, reference.stored(MIN_SHARE)


_CUSTOM: dict[str, Loss] = {
    "mse": checks.mse,
    "(prediction - target)^2": checks.mse,
    "max(0.9*(target - prediction), 0.1*(prediction - target))": lambda p, y: np.mean(
        np.maximum(0.9 * (y - p), 0.1 * (p - y)), axis=1
    ),
    "log(1 + (prediction - target)^2)": lambda p, y: np.mean(np.log1p((p - y) ** 2), axis=1),
}


def losses(work: Work) -> Results:
    """Time scores with custom losses, and with several targets."""
    rows = work.size(131_072, 64)
    (x, y), score = table(rows), partial(px.score, work.population())
    data, reference = px.Dataset(x, y), work.reference(rows)
    for loss, by_numpy in _CUSTOM.items():
        taken = work.time(partial(score, data, loss=loss), reference.losses(by_numpy))
        yield {"loss": loss, "targets": 1, "rows": rows, "seconds": taken}
    for count in work.size([4, 16, 64], [4]):
        shifts = np.arange(count)
        several = px.Dataset(x, y[:, None] + shifts)
        taken = work.time(partial(score, several), reference.losses(partial(_shifted_mse, shifts)))
        yield {"loss": "mse", "targets": count, "rows": rows, "seconds": taken}


def _shifted_mse(shifts: np.ndarray, predicted: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the (formulas, shifts) mean squared errors against y plus each shift."""
    bias = np.mean(predicted - y, axis=1, keepdims=True)
    return checks.mse(predicted, y)[:, None] - 2 * bias * shifts + shifts**2
