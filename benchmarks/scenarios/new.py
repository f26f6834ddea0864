"""Times scores of a population that is built inside each call, as every generation's is."""

from functools import partial
from typing import Any

import ptxexpr as px
from benchmarks import checks, forms
from benchmarks.checks import MIN_SHARE, Reference
from benchmarks.harness import Call
from benchmarks.peers import evogp
from benchmarks.results import Results
from benchmarks.work import Contenders, Work, dataset, table, who
from ptxexpr.integrations.evogp import to_population

_SIZES = (10_000, 1024), (10_000, 64), (100, 1024), (10_000, 131_072)  # formulas and rows
_CPU_ROWS = 256
_MAX_QUEUED_ROWS = 1024  # beyond which calls would pile up, and each row's term take gigabytes
_BURST = 0.01  # seconds of queued calls, which are too few to fill the driver's queue


def new_populations(work: Work) -> Results:
    """Time a new population in each call, from every kind of input, beside EvoGP.

    The host's time to queue one is taken in a burst with no wait, so it leaves out the GPU's work.
    A replay is a launch of the graph, a synchronise and a download. Without EvoGP, a forest's three
    tensors are CuPy arrays.
    """
    sizes = work.size(_SIZES, [(len(work.trees), 64)]) if work.has_gpu() else []
    races = [(race, *size) for size in sizes for race in (_from_host, _from_device, _from_forest)]
    for race, count, rows in [*races, (_on_cpu, len(work.trees), _CPU_ROWS)]:
        size = {"formulas": count, "nodes": work.arrays[2][:count].sum(), "rows": rows}
        yield from work.race(race(work, count, rows, work.reference(rows, count)), size)


def _score(arrays: list[Any], data: px.Dataset, **options: Any) -> Any:
    return px.score(px.Population.from_prefix(*arrays, forms.OPERATORS, **options), data)


def queue(arrays: list[Any], data: px.Dataset, stream: Any = None, **options: Any) -> Any:
    """Queue the score of a new population from device arrays, and return its `DeviceArray`."""
    population = px.Population.from_prefix(*arrays, forms.OPERATORS, errors="nan", stream=stream)
    return px.score(population, data, wait=False, stream=stream, **options)


def _on_cpu(work: Work, count: int, rows: int, reference: Reference) -> Contenders:
    arrays, data = work.narrow_arrays(count), dataset(rows, device="cpu")
    again = partial(px.score, px.Population.from_prefix(*arrays, forms.OPERATORS), data)
    yield who("CPU, again"), again, reference.losses()
    yield who("CPU, host arrays"), partial(_score, arrays, data), reference.losses()


def _from_host(work: Work, count: int, rows: int, reference: Reference) -> Contenders:
    data, texts, check = dataset(rows, device="cuda"), work.texts[:count], reference.losses()
    score = partial(_score, work.narrow_arrays(count), data)
    yield who("Host arrays"), score, check
    yield who('Host arrays, `device="cuda"`'), partial(score, device="cuda"), check
    yield who("Strings"), lambda: px.score(px.Population(texts), data), check


def _from_device(work: Work, count: int, rows: int, reference: Reference) -> Contenders:
    if not (cupy := work.installed("cupy")):
        return
    arrays = list(map(cupy.asarray, work.narrow_arrays(count)))
    data, check = dataset(rows, device="cuda"), reference.losses()

    def scaled() -> Any:
        population = px.Population.from_prefix(*arrays, forms.OPERATORS)
        return px.score(population, data, linear_scaling=True)

    def fast() -> Any:
        return px.score(px.Population.from_prefix(*arrays, forms.OPERATORS), data, fast_math=True)

    def by_row() -> Any:
        terms = queue(arrays, data, by_row=True)
        cupy.cuda.Device().synchronize()
        return terms

    yield who("Device arrays"), partial(_score, arrays, data), check
    yield who('Device arrays, `errors="nan"`'), partial(_score, arrays, data, errors="nan"), check
    yield who("Device arrays, fast_math"), fast, reference.losses(share=MIN_SHARE)
    ids, values, from_tokens = forms.tokens(*work.narrow_arrays(count))
    ids, values = cupy.asarray(ids), cupy.asarray(values)
    yield who("Device token ids"), lambda: px.score(from_tokens(ids, values=values), data), check
    scaled_check = reference.losses(checks.scaled_mse, MIN_SHARE)
    yield who("Device arrays, linear scaling"), scaled, scaled_check
    if rows <= _MAX_QUEUED_ROWS:
        unreduced = who("Device arrays, `by_row`, left on the GPU")
        yield unreduced, by_row, lambda terms: check(terms.to_numpy().mean(1, float))
        queued = who("The host's time to queue one", budget=_BURST)
        yield queued, partial(queue, arrays, data), lambda losses: check(losses.to_numpy())
        yield who("A replay of its CUDA graph"), _captured(cupy, arrays, data), check


def _captured(cupy: Any, arrays: list[Any], data: px.Dataset) -> Call:
    """Capture a score of other trees; return a call that replays it on those in `arrays`."""
    with cupy.cuda.Stream(non_blocking=True) as stream:
        inputs = [cupy.roll(array, 1, axis=0) for array in arrays]
        queue(inputs, data, stream).to_numpy()  # loads the kernels
        stream.begin_capture()
        try:
            losses = queue(inputs, data, stream)
        finally:
            graph = stream.end_capture()
        for target, array in zip(inputs, arrays, strict=True):
            target[...] = array

    def replay(_used_by_the_graph: object) -> Any:
        graph.launch(stream)
        stream.synchronize()
        return losses.to_numpy()

    return partial(replay, (inputs, data))


def _from_forest(work: Work, count: int, rows: int, reference: Reference) -> Contenders:
    trees, data = work.trees[:count], dataset(rows, device="cuda")
    if work.installed("evogp.tree"):
        given = [forest := evogp.forest(trees)]
        for mode, call in evogp.scores(forest, *table(rows)):
            yield who("EvoGP", mode=mode), call, reference.losses(share=MIN_SHARE)
    elif cupy := work.installed("cupy"):
        given = list(map(cupy.asarray, evogp.tensors(trees)))
    else:
        return
    yield who("An EvoGP forest"), lambda: px.score(to_population(*given), data), reference.losses()
