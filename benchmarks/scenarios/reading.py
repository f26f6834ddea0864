"""Measures what the host spends on a formula before any row is computed."""

import statistics
from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import checks, forms, workloads
from benchmarks.harness import timed
from benchmarks.peers.operon import Operon
from benchmarks.results import Results
from benchmarks.work import Work, table

_ROWS = 1024


def reading(work: Work) -> Results:
    """Time reading each form of formula, beside Operon's parser and lambdify.

    A result for 1 formula is the median over formulas that are each met once, and `evaluate`
    includes 1,000 host rows.
    """
    (x, y), reference, count = table(_ROWS), work.reference(_ROWS), len(work.trees)
    data, expressions = px.Dataset(x, y), forms.expressions(work.trees)

    def check(population: px.Population) -> None:
        reference.losses()(px.score(population, data))

    ids, values, from_tokens = forms.tokens(*work.arrays[:3])
    for reader, build in {
        "Population from strings": partial(px.Population, work.texts),
        "Population from sympy": partial(px.Population, expressions),
        "Population from prefix arrays": work.population,
        "Population from token ids": partial(from_tokens, ids, values=values),
    }.items():
        yield {"reader": reader, "formulas": count, "seconds": work.time(build, check)}

    if work.installed("pyoperon"):
        peer, stored = Operon(x, y), reference.stored(checks.MIN_SHARE)
        taken = work.time(partial(peer.parse, work.texts), lambda ts: stored(peer.evaluate(ts)))
        yield {"reader": "Operon's parser", "formulas": count, "seconds": taken}
    yield from _one_at_a_time(work, expressions)


def _one_at_a_time(work: Work, expressions: list[Any]) -> Results:
    """Time each formula's first use, and yield the median over the formulas."""
    import sympy

    x, count = table(1000)[0], work.size(200, 20)
    expected = checks.predictions(work.trees[:count], x.astype(float))
    symbols = sympy.symbols(f"x:{workloads.COLUMNS}")

    def values_of(function: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*x.T.astype(float)) + 0 * x[:, 0]

    for reader, read, values in [
        ("evaluate of an unseen sympy formula", partial(px.evaluate, data=x), lambda v: v),
        ("lambdify of the same, not called", partial(sympy.lambdify, symbols), values_of),
    ]:
        found, times = zip(*(timed(partial(read, e)) for e in expressions[:count]), strict=True)
        checks.agree(list(map(values, found)), expected, 1e-3, share=checks.MIN_SHARE)
        yield {"reader": reader, "formulas": 1, "seconds": statistics.median(times)}
