"""A whole symbolic regression search, by genetic programming on arrays.

    python search.py [--generations 30] [--size 4000] [--seed 0] [--plot search.png]

It is given noisy periods of orbits, and finds Kepler's third law, T = 2π·sqrt(a³/M). A formula is
a line of codes and a line of values, with each operator before its operands, so NumPy breeds a
whole generation at once.
"""

import argparse
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import sympy
from tqdm import tqdm

import ptxexpr as px

DIALECT = px.Dialect({"square(x)": "x*x"})
UNARY, BINARY = ["square", "sqrt", "exp", "log", "sin", "cos"], ["add", "sub", "mul", "div"]
OPERATORS = UNARY + BINARY
ODDS = np.array([2, 2, 1, 0.5, 1, 1, 4, 4, 8, 8]) / 31.5
ARITY = np.array([1] * len(UNARY) + [2] * len(BINARY) + [0, 0], np.int8)  # leaves count from -1
WIDTH = 30  # the most nodes in a formula
PLACES = np.arange(WIDTH, dtype=np.int8)
PARSIMONY = 0.03  # a node must lower the loss by this share to be worth having


class Trees(NamedTuple):
    codes: np.ndarray  # (trees, WIDTH)
    values: np.ndarray
    lengths: np.ndarray  # (trees,)

    def take(self, members: np.ndarray) -> "Trees":
        return Trees(*(array.take(members, axis=0) for array in self))

    def read(self, names: list[str]) -> px.Population:
        options = {"variables": names, "parameters": "constants", "dialect": DIALECT}
        return px.Population.from_prefix(*self, OPERATORS, **options)


Generation = tuple[Trees, np.ndarray]  # with each one's mean squared error


def join(*parts: Trees) -> Trees:
    return Trees(*map(np.concatenate, zip(*parts, strict=True)))


def ends(trees: Trees, starts: np.ndarray) -> np.ndarray:
    """Of the subtrees that begin there: where the operators so far have all their operands."""
    lacking = ((ARITY[trees.codes] - 1) * (starts[:, None] <= PLACES)).cumsum(1, dtype=np.int8)
    return (lacking < 0).argmax(1) + 1


def graft(hosts: Trees, cuts: np.ndarray, donors: Trees, starts: np.ndarray) -> Trees:
    """The hosts, with the donors' subtrees in place of their own if there is room."""
    removed, added = ends(hosts, cuts) - cuts, ends(donors, starts) - starts
    fits = hosts.lengths - removed + added <= WIDTH
    removed, added = removed * fits, added * fits
    after, shift = cuts + added, np.where(fits, removed - added, 0)
    first = np.arange(0, 2 * WIDTH * len(cuts), 2 * WIDTH)[:, None]
    moves = np.where(after[:, None] > PLACES, (WIDTH + starts - cuts)[:, None], shift[:, None])
    sources = first + PLACES + moves * (cuts[:, None] <= PLACES)
    codes, values = (
        np.hstack(pair).take(sources, mode="clip")
        for pair in zip(hosts[:2], donors[:2], strict=True)
    )
    return Trees(codes, values, hosts.lengths - shift)


class Breeder:
    def __init__(self, columns: int, seed: int) -> None:
        self.columns, self.rng = columns, np.random.default_rng(seed)

    def vote_any(self, trees: Trees) -> np.ndarray:
        return self.rng.integers(trees.lengths)

    def sprouts(self, count: int) -> Trees:
        """An operator over leaves."""
        codes, values = np.zeros((count, WIDTH), np.int8), np.zeros((count, WIDTH), np.float32)
        codes[:, 0] = self.rng.choice(len(OPERATORS), count, p=ODDS)
        constant = self.rng.random((count, 2)) < 0.25
        codes[:, 1:3] = np.where(constant, px.CONSTANT, px.VARIABLE)
        columns = self.rng.integers(self.columns, size=(count, 2))
        values[:, 1:3] = np.where(constant, self.rng.normal(1, 0.5, (count, 2)), columns)
        return Trees(codes, values, 1 + ARITY[codes[:, 0]].astype(int))

    def grow(self, trees: Trees) -> Trees:
        """Makes a subtree of each the operand of a new operator."""
        cuts, sprouts = self.vote_any(trees), self.sprouts(len(trees.lengths))
        wrapped = graft(sprouts, self.rng.integers(1, sprouts.lengths), trees, cuts)
        return graft(trees, cuts, wrapped, 0 * cuts)

    def cross(self, hosts: Trees, donors: Trees) -> Trees:
        return graft(hosts, self.vote_any(hosts), donors, self.vote_any(donors))

    def children(self, trees: Trees, count: int) -> Trees:
        """The trees are in order, the best first, so a tournament's winner is its least index."""

        def parents(share: float) -> Trees:
            entrants = self.rng.integers(len(trees.lengths), size=(4, int(share * count)))
            return trees.take(entrants.min(0))

        return join(
            self.cross(parents(0.3), parents(0.3)),
            self.cross(parents(0.2), self.sprouts(int(0.2 * count))),
            self.grow(parents(0.35)),
            self.grow(self.grow(parents(0.15))),
        )


def search(data: px.Dataset, names: list[str], size: int, seed: int) -> Iterator[Generation]:
    """Yields each generation's survivors, the fittest first."""
    breeder = Breeder(len(names), seed)
    trees, losses = breeder.sprouts(0), np.empty(0)
    children = breeder.grow(breeder.grow(breeder.sprouts(size)))
    while True:
        population = children.read(names)
        scores = px.score(population, data, linear_scaling=True)

        # A fit costs ten scores, so only the best of the children that have constants get one.
        candidates = np.flatnonzero(population.constant_counts > 0)
        chosen = candidates[scores[candidates].argsort()[: size // 8]]
        result = px.fit(best := population[chosen], data, linear_scaling=True, iterations=4)
        fitted = best.with_params(result.params)
        _, children.values[chosen], _ = fitted.to_prefix(OPERATORS, max_len=WIDTH)
        scores[chosen] = result.loss

        # Of those with about the same loss only the shortest survives, which keeps them diverse.
        trees, losses = join(trees, children), np.concatenate([losses, scores])
        levels = np.log(losses + 1e-30)
        order = np.argsort(levels + PARSIMONY * trees.lengths)
        _, firsts = np.unique(levels[order].round(3), return_index=True)
        survivors = order[np.sort(firsts)[: size // 2]]
        trees, losses = trees.take(survivors), losses[survivors]
        yield trees, losses
        children = breeder.children(trees, size)


def front(generations: list[Generation]) -> Generation:
    """The trees that are better than every shorter one."""
    parts, losses = zip(*generations, strict=True)
    trees, losses = join(*parts), np.concatenate(losses)
    order = np.lexsort((losses, trees.lengths))
    least = np.minimum.accumulate(np.append(np.inf, losses[order[:-1]]))
    kept = order[losses[order] < least]
    return trees.take(kept), losses[kept]


def plot(measured: np.ndarray, predicted: np.ndarray, title: str, path: str) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(layout="constrained")).subplots()
    axes.plot(predicted, measured, ".", markersize=3)
    axes.axline((0, 0), slope=1, color="black", linewidth=0.5)
    axes.set(xlabel=title, ylabel="measured period")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"generations": 30, "size": 4000, "seed": 0, "plot": "search.png"}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()
    if args.generations < 1 or args.size < 100:
        parser.error("it needs at least 1 generation of 100 formulas")

    rng, names = np.random.default_rng(args.seed), ["a", "M", "tilt"]  # the tilt is a decoy
    table = rng.uniform(1, 5, (1000, 3)).astype(np.float32)
    periods = 2 * np.pi * np.sqrt(table[:, 0] ** 3 / table[:, 1]) + rng.normal(0, 0.5, len(table))
    data, began, best = px.Dataset(table, periods, variables=names), time.perf_counter(), []
    generations = search(data, names, args.size, args.seed)
    for _ in (bar := tqdm(range(args.generations), unit=" generations")):
        best = [front([*best, next(generations)])]
        bar.set_postfix(mse=best[0][1][-1], refresh=False)
    seconds = time.perf_counter() - began
    print(f"{args.generations * args.size:,} formulas in {seconds:.1f} s on {data.device}")

    # The result's population has each formula's line written in.
    [(trees, _)] = best
    result = px.fit(trees.read(names), data, linear_scaling=True, iterations=50)
    winner = int(np.argmin(np.log(result.loss) + PARSIMONY * trees.lengths))
    texts = [str(sympy.nfloat(each.doit(), 4)) for each in result.population.to_sympy()]
    print("size      mse  formula")
    for size, loss, text in zip(trees.lengths, result.loss, texts, strict=True):
        print(f"{size:4} {loss:8.4g}  {text}")
    plot(periods, px.evaluate(result.population[winner], data)[0], texts[winner], args.plot)
    print(f"The best for its size, plotted in {args.plot}:\nT = {texts[winner]}")


if __name__ == "__main__":
    main()
