"""First calls in new processes, and where the time of a cold or a warm call goes.

A new process imports this module, so it must import nothing that ptxexpr would load only later.
"""

import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import checks, workloads
from benchmarks.harness import Call, Check, in_new_process, timed
from benchmarks.peers.arrays import by_numpy
from benchmarks.results import Results
from benchmarks.scenarios.fitting import fit_check
from benchmarks.stages import split
from benchmarks.work import Work, dataset, table
from ptxexpr.cuda import discovery

_ROWS, _FEW = 1024, 100
_Cases = Iterator[tuple[str, Call, Check]]


def startup(work: Work) -> Results:
    """The first result of a new process, with an empty kernel cache and a filled one."""
    for label, call, check in _first_calls(work):
        times: dict[str, list[float]] = {}
        for cache, (result, taken) in _in_new_processes(partial(_whole, call), work.size(3, 1)):
            check(result)
            times.setdefault(cache, []).append(taken)
        for cache, each in times.items():
            where = {"device": work.devices[0], "cache": cache}
            yield {"work": label, **where, "seconds": statistics.median(each)}


def stages(work: Work) -> Results:
    """Cold and warm calls, split into parse, encode, link, transfer, kernel and the rest."""
    first_calls = list(_first_calls(work))
    for label, call, check in first_calls[: work.size(None, 1)]:
        for cache, (result, spent) in _in_new_processes(partial(_split, call), 1):
            check(result)
            yield {"work": label, "call": f"first, {cache} cache", **spent}
    for label, call, check in *first_calls, *_later_calls(work):
        check(call())
        splits = []
        for _ in range(work.size(9, 1)):
            result, spent = _split(call)
            splits.append(spent)
        check(result)
        medians = {stage: statistics.median(each[stage] for each in splits) for stage in spent}
        yield {"work": label, "call": "warm", **medians}


def _first_calls(work: Work) -> _Cases:
    """They start from host arrays and can be pickled. Each has been run here, for Numba's cache."""
    (x, y), waves = table(_ROWS), workloads.SINGLE["waves"]
    few = work.texts[:_FEW]
    for label, call, check in [
        (
            "One formula evaluated",
            partial(px.evaluate, waves, x),
            checks.repeats(by_numpy(waves, x)),
        ),
        (
            f"{len(few)} strings scored",
            partial(_score_texts, few, x, y),
            work.reference(_ROWS, len(few)).losses(),
        ),
        (
            f"{len(work.trees):,} formulas from prefix arrays scored",
            partial(_score_arrays, work.arrays, x, y),
            work.reference(_ROWS).losses(),
        ),
    ]:
        check(call())
        yield label, call, check


def _score_texts(texts: list[str], x: np.ndarray, y: np.ndarray) -> Any:
    return px.score(texts, px.Dataset(x, y))


def _score_arrays(arrays: tuple[Any, ...], x: np.ndarray, y: np.ndarray) -> Any:
    return px.score(px.Population.from_prefix(*arrays), px.Dataset(x, y))


def _later_calls(work: Work) -> _Cases:
    """Of the whole population, on a resident Dataset."""
    population, data, check = work.population(), dataset(_ROWS), work.reference(_ROWS).losses()
    yield "Scored again", partial(px.score, population, data), check
    yield "New from host arrays", lambda: px.score(work.population(), data), check
    if work.gpu and (cupy := work.installed("cupy")):
        there = *map(cupy.asarray, work.arrays[:3]), work.arrays[3]
        read = partial(px.Population.from_prefix, *there)
        yield "New from device arrays", lambda: px.score(read(), data), check
    yield "New from strings", partial(px.score, work.texts, data), check
    new = partial(work.population, parameters="constants")
    yield "Fitted again", partial(px.fit, new(), data), fit_check(work.trees, _ROWS)
    yield "New and fitted", lambda: px.fit(new(), data), fit_check(work.trees, _ROWS)


def _in_new_processes(call: Call, warm: int) -> Iterator[tuple[str, Any]]:
    """One with an empty cache, and then so many with what it has left there."""
    with tempfile.TemporaryDirectory() as folder:
        yield "empty", in_new_process(call, PTXEXPR_CACHE_DIR=folder, CUDA_CACHE_DISABLE="1")
        for _ in range(warm):
            yield "filled", in_new_process(call, PTXEXPR_CACHE_DIR=folder)


def _whole(call: Call) -> tuple[Any, float]:
    discovery.SYSTEM.default_device()  # creates the context
    return timed(call)


def _split(call: Call) -> tuple[Any, dict[str, float]]:
    with split(discovery.SYSTEM.default_device()) as spent:
        result = call()
    return result, spent
