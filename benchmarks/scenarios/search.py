"""Times a generation of a search that is made of the building blocks, beside EvoGP's."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import checks, forms, workloads
from benchmarks.peers import evogp
from benchmarks.results import Results
from benchmarks.work import Contenders, Work, dataset, table, who
from benchmarks.workloads import Tree

_BURST = 50  # generations that are queued before one wait


def generation(work: Work) -> Results:
    """Time selecting, breeding and scoring a generation, beside EvoGP.

    Ours is two tournaments, `breed`, `read` and `score`, until the host has the losses. EvoGP
    breeds the same trees by its default selection, crossover and mutation.
    """
    size = {"formulas": len(work.trees), "rows": (rows := work.size(1024, 64))}
    races = [_ours(work, rows, "cpu")]
    if work.has_gpu():
        races += [_ours(work, rows, "cuda"), _evogp(work, rows)]
    for race in races:
        for result in work.race(race, size):
            yield result | {"seconds": result["seconds"] / result.get("generations", 1)}


def _ours(work: Work, rows: int, device: str) -> Contenders:
    """Breed every generation from the standard trees, so that their sizes do not drift."""
    from ptxexpr.search import Grammar, Trees, tournament

    count, data, seeds = len(work.trees), dataset(rows, device=device), itertools.count()
    arrays, where = work.narrow_arrays(count), None if device == "cpu" else device
    grammar = Grammar(forms.OPERATORS, workloads.COLUMNS, max_size=arrays[0].shape[1])
    population = px.Population.from_prefix(*arrays, forms.OPERATORS, device=where)
    trees = Trees(*population.to_prefix(forms.OPERATORS)[:3])
    losses = px.score(population, data, wait=False)

    def run(generations: int) -> tuple[Any, np.ndarray]:
        for _ in range(generations):
            parents, mates = (tournament(losses, count, seed=next(seeds)) for _ in range(2))
            children = grammar.breed(trees, parents, mates, seed=next(seeds))
            scores = px.score(grammar.read(children), data, wait=False)
        return children, _on_host(scores)

    def check(result: tuple[Any, np.ndarray]) -> None:
        _check(work.trees, forms.from_prefix(*map(_on_host, result[0])), result[1], rows)

    yield who("CPU" if device == "cpu" else "GPU"), partial(run, 1), check
    if device != "cpu":
        burst = work.size(_BURST, 2)
        yield who("GPU, queued", generations=burst), partial(run, burst), check


def _evogp(work: Work, rows: int) -> Contenders:
    def check(result: tuple[Any, np.ndarray]) -> None:
        _check(work.trees, evogp.trees_of(result[0]), result[1], rows)

    if work.installed("evogp.algorithm"):
        for mode, call in evogp.generations(evogp.forest(work.trees), *table(rows)):
            yield who("EvoGP", mode=mode), call, check


def _on_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.to_numpy()


def _check(parents: Sequence[Tree], children: Sequence[Tree], losses: Any, rows: int) -> None:
    """Require that most children have a new shape, and that NumPy finds their losses."""
    old = set(map(_shape, parents))
    share = np.mean([_shape(child) not in old for child in children])
    checks.require(len(children) == len(parents) and share > 0.5, f"{share:.0%} of trees are new")
    checks.Reference(children, rows).losses(share=checks.MIN_SHARE)(losses)


def _shape(tree: Tree) -> Tree:
    return forms.with_constants(tree, itertools.repeat(0))
