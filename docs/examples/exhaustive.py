"""Fits every formula up to a size, and prints the best of each size.

    python exhaustive.py [table.csv] [--size 7]

The table has a line of names, and its last column is the target. Without one, the data is
2.5·exp(-0.8·x) with noise. A size that has no room for a useful constant may do worse than a
smaller one.
"""

import argparse
import csv
import itertools
import time
from collections.abc import Iterator

import numpy as np

import ptxexpr as px

UNARY, BINARY = ["exp", "log", "sqrt"], ["add", "mul", "sub", "div", "pow"]
OPERATORS = UNARY + BINARY
CONSTANT = ((px.CONSTANT, 0.5),)  # not 1, where a product or a power would have no effect

Formula = tuple[tuple[int, float], ...]  # codes and values, each operator before its operands


def read(path: str | None) -> tuple[list[str], np.ndarray, np.ndarray]:
    if path is None:
        rng = np.random.default_rng(0)
        x = rng.uniform(0.5, 5, 300)
        return ["x"], x[:, None], 2.5 * np.exp(-0.8 * x) + rng.normal(0, 0.01, len(x))
    with open(path, newline="", encoding="utf-8-sig") as file:
        names, *lines = filter(None, csv.reader(file))
    table = np.array(lines, float)
    return names[:-1], table[:, :-1], table[:, -1]


def formulas_by_size(columns: int) -> Iterator[list[Formula]]:
    """Those of 1 node, of 2 and so on. It leaves out a + b beside b + a, and f(constants)."""
    known = [[], [CONSTANT, *(((px.VARIABLE, column),) for column in range(columns))]]
    while True:
        yield known[-1]
        size, formulas = len(known), []
        for code, name in enumerate(OPERATORS):
            if name in UNARY:
                formulas += [((code, 0), *a) for a in known[-1] if a != CONSTANT]
                continue
            for left in range(1, size - 1):
                for a, b in itertools.product(known[left], known[size - 1 - left]):
                    if not (a == b == CONSTANT or (name in ("add", "mul") and a > b)):
                        formulas.append(((code, 0), *a, *b))
        known.append(formulas)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("csv", nargs="?", help="names, then numbers; the target comes last")
    parser.add_argument("--size", type=int, default=7, help="the most nodes in a formula")
    parser.add_argument("--restarts", type=int, default=4, help="random starts for each formula")
    args = parser.parse_args()
    try:
        names, X, y = read(args.csv)
        data = px.Dataset(X, y, variables=names)
    except (OSError, IndexError, ValueError) as error:
        parser.error(f"cannot use {args.csv}: {error}")

    print(f"{'size':>4} {'formulas':>9} {'mse':>10}  best")
    began = time.perf_counter()
    for size, formulas in zip(range(1, args.size + 1), formulas_by_size(len(names)), strict=False):
        codes, values = np.array(formulas).transpose(2, 0, 1)
        arrays = codes.astype(int), values, np.full(len(formulas), size), OPERATORS
        population = px.Population.from_prefix(*arrays, variables=names, parameters="constants")
        result = px.fit(population, data, iterations=30, restarts=args.restarts, seed=0)
        best = result.loss.argmin()
        text = result.population.to_text(best)
        print(f"{size:4} {len(formulas):9,} {result.loss[best]:10.3e}  {text}", flush=True)
    print(f"took {time.perf_counter() - began:.1f} s on {data.device}")


if __name__ == "__main__":
    main()
