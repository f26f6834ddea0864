"""Compares the laws that SymbolicRegressor and pyoperon recover, and their fits to real tables."""

import argparse
import itertools
import json
import os
import statistics
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import sympy

from benchmarks import checks, laws, machine, srsd
from benchmarks.applied_laws import held_out, tuning
from benchmarks.harness import timed
from benchmarks.peers import operon
from benchmarks.report.cells import Grid, field, markdown, pivot, where
from benchmarks.results import Result
from ptxexpr.cuda import discovery
from ptxexpr.search import SymbolicRegressor
from ptxexpr.search.problem import DEFAULT_OPERATORS

_WARM_UP = laws.Law("warm-up", "a*exp(-b/3) + 2", {"a": (1, 5), "b": (1, 5)})


class Table(NamedTuple):
    name: str
    path: Path  # a CSV file with a header, whose last column is the target


class Set(NamedTuple):
    problems: Callable[[], Sequence[Any]]
    noises: tuple[float, ...] = (0,)


class Linear:
    """Fits linear regression by least squares."""

    def fit(self, x: np.ndarray, y: np.ndarray) -> Self:
        self._slopes = np.linalg.lstsq(x - x.mean(0), y - y.mean())[0]
        self._intercept = y.mean() - x.mean(0) @ self._slopes
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return x @ self._slopes + self._intercept

    def sympy(self) -> sympy.Expr:
        return self.predict(np.array(sympy.symbols(f"x:{len(self._slopes)}")))


def _corpus(pattern: str) -> list[Path]:
    folder = os.environ.get("PTXEXPR_CORPUS")
    if not (paths := sorted(Path(folder).glob(pattern)) if folder else []):
        sys.exit(f"{pattern} is not in PTXEXPR_CORPUS; set that, or choose other --sets")
    return paths


def _tables(folder: str) -> list[Table]:
    return [Table(path.stem, path) for path in _corpus(f"{folder}/*.csv")]


SETS = {
    "feynman": Set(lambda: [*laws.feynman(*_corpus("FeynmanEquations.csv"))], (0, 0.01, 0.1)),
    "bonus": Set(lambda: [*laws.feynman(*_corpus("BonusEquations.csv"))]),
    "srsd": Set(lambda: srsd.laws(*_corpus("srsd_feynman.json"))),
    "tuning": Set(lambda: tuning.LAWS, (0, 0.01)),
    # Nothing that a run prints or writes says what these laws are.
    "held_out": Set(
        lambda: [law._replace(name=str(i)) for i, law in enumerate(held_out.LAWS)], (0, 0.01)
    ),
    "data": Set(partial(_tables, "data")),
    "pmlb": Set(partial(_tables, "pmlb")),
}
TOOLS = "ptxexpr", "pyoperon", "linear"


def _model(tool: str, args: argparse.Namespace) -> Any:
    ours = SymbolicRegressor(
        time_limit=args.time_limit, random_state=args.seed, device=args.device, progress=False
    )
    if tool == "pyoperon":
        return operon.Regressor(DEFAULT_OPERATORS, ours.max_size, args.time_limit, args.seed)
    return ours if tool == "ptxexpr" else Linear()


def _warm_up(tool: str, args: argparse.Namespace) -> None:
    """Run a search that ends exactly and one that uses all its time, so that all is compiled."""
    for noise in 0, 0.1:
        _model(tool, args).fit(*_WARM_UP.sample(args.seed, noise))


def _attempt(model: Any, problem: Any, noise: float, seed: int) -> Result:
    """Fit the model to a law or a table, and judge it on rows that it has not seen."""
    if isinstance(problem, Table):
        rows = np.random.default_rng(seed).permutation(
            np.loadtxt(problem.path, delimiter=",", skiprows=1)
        )
        test, train = ((part[:, :-1], part[:, -1]) for part in np.split(rows, [len(rows) // 4]))
    else:
        train, test = problem.sample(seed, noise), problem.sample(seed=2**31)
    _, seconds = timed(partial(model.fit, *train))
    formula, (x, y) = model.sympy(), test
    r2 = float(1 - checks.mse(model.predict(x), y) / y.var())
    outcome = {
        "seconds": seconds,
        "r2": r2 if np.isfinite(r2) else -np.inf,
        "size": sum(1 for _ in sympy.preorder_traversal(formula)),
        "formula": str(formula),
    }
    if not isinstance(problem, Table):
        judge = srsd.judge if isinstance(problem, srsd.Law) else laws.judge
        outcome |= judge(problem, formula)._asdict()
    return outcome


def _law_table(outcomes: list[Result]) -> Grid:
    grid = [["Laws", "Noise", "Tool", "Solved", "R² above 0.999", "Median size", "Median seconds"]]
    for name, noise, tool in dict.fromkeys((o["set"], o["noise"], o["tool"]) for o in outcomes):
        group = where(outcomes, set=name, noise=noise, tool=tool)
        counts = (sum(each[key] for each in group) for key in ("solved", "accurate"))
        shares = (f"{count / len(group):.0%} ({count} of {len(group)})" for count in counts)
        size, seconds = (_median(group, key) for key in ("size", "seconds"))
        grid.append([name, f"{noise:g}", tool, *shares, f"{size:g}", f"{seconds:.2f}"])
    return grid


def _data_table(outcomes: list[Result]) -> Grid:
    medians = [
        {"problem": "**Median**", "tool": tool, **{k: _median(group, k) for k in ("r2", "size")}}
        for tool in TOOLS
        if (group := where(outcomes, tool=tool))
    ]
    cell = "{r2:.3f}; {size:g}".format_map
    return pivot(outcomes + medians, "Test R²; size", field("problem"), field("tool"), cell)


def _median(outcomes: list[Result], key: str) -> float:
    return statistics.median(each[key] for each in outcomes)


def _arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery", description=__doc__)
    add = parser.add_argument
    add("--sets", nargs="+", choices=SETS, default=list(SETS))
    add("--noises", nargs="+", type=float, help="for the laws; by default each set's own")
    add("--tools", nargs="+", choices=TOOLS, default=TOOLS, help="linear runs on tables only")
    add("--every", type=int, default=1, metavar="N", help="take every Nth problem of each set")
    add("--seed", type=int, default=0)
    add("--time-limit", type=int, default=3, metavar="SECONDS")
    add("--device", help="ptxexpr's; by default a GPU if there is one")
    add("--out", type=Path, default=Path("build/recovery.jsonl"), help="resumed if it exists")
    if (args := parser.parse_args(arguments)).every < 1 or args.time_limit < 1:
        parser.error("--every and --time-limit must be at least 1")
    return args


def main(arguments: Sequence[str] | None = None) -> int:
    args = _arguments(arguments)
    gpu = None if args.device == "cpu" else discovery.SYSTEM.default_device()
    hardware = machine.hardware(gpu)
    setup = {"seed": args.seed, "time_limit": args.time_limit, "hardware": hardware}
    cases = []
    for name in args.sets:
        problems = SETS[name].problems()[:: args.every]
        is_table = isinstance(problems[0], Table)
        noises = SETS[name].noises if is_table else args.noises or SETS[name].noises
        tools = [tool for tool in args.tools if is_table or tool != "linear"]
        cases += itertools.product([name], noises, problems, tools)

    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.touch()
    done = [json.loads(line) for line in args.out.read_text(encoding="utf-8").splitlines()]
    outcomes, warm, failures = [], {"linear"}, 0
    for name, noise, problem, tool in cases:
        case = {"set": name, "problem": problem.name, "noise": noise, "tool": tool, **setup}
        if earlier := where(done, **case):
            outcomes.append(earlier[-1])
            continue
        if tool not in warm:
            _warm_up(tool, args)
            warm.add(tool)
        try:
            outcome = _attempt(_model(tool, args), problem, noise, args.seed)
        except Exception:  # counts as a miss, and a resumed run tries it again
            traceback.print_exc()
            outcome, failures = _failure(problem, args.time_limit), failures + 1
        else:
            if name == "held_out":
                del outcome["formula"]
            with args.out.open("a", encoding="utf-8") as file:
                print(json.dumps(case | outcome), file=file)
        outcomes.append(case | outcome)
        shown = f"R² {outcome['r2']:.6f}" + ", solved" * outcome.get("solved", False)
        print(f"{name} {problem.name}, noise {noise:g}, {tool}: {shown}", file=sys.stderr)

    for table, of_laws in (_law_table, True), (_data_table, False):
        if chosen := [each for each in outcomes if ("solved" in each) == of_laws]:
            print(markdown(table(chosen)))
    host = f"{hardware['gpu'] or 'No GPU'}; {hardware['cpu']}, {hardware['threads']} threads"
    print(f"{host}; {args.time_limit} s a problem; seed {args.seed}; {failures} failed.")
    return int(failures > 0)


def _failure(problem: Any, seconds: int) -> Result:
    verdict = {} if isinstance(problem, Table) else laws.Verdict(False, False)._asdict()
    return {"seconds": seconds, "r2": -np.inf, "size": 0, **verdict}


if __name__ == "__main__":
    sys.exit(main())
