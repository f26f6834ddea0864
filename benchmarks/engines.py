"""What compiling costs and what it saves: `python -m benchmarks.engines`.

All in float32, with no help from the caches. The constants in ptxexpr/engines/choice.py rest on
these tables.
"""

import os
from collections.abc import Iterator, Sequence
from functools import partial

import ptxexpr as px
from benchmarks import forms, workloads
from benchmarks.harness import installed, median_seconds, print_table, processor, seconds
from ptxexpr.cuda import discovery
from ptxexpr.engines.choice import MOST_TO_COMPILE
from ptxexpr.engines.job import Plan
from ptxexpr.passes.resolve import Role

ENGINES = "compiled", "interpreted"
Rows = Iterator[Sequence[object]]


def plan_of(population: px.Population) -> Plan:
    formulas = population._formulas
    return formulas.plan((Role.VARIABLE,) * len(formulas.source.program.variables))


def by_size(trees: Sequence[workloads.Tree]) -> Rows:
    """One formula that sums members of the standard population, on 100,000 host rows."""
    yield "nodes", "instructions", "cpu: first / later call, s", *ENGINES
    table, _ = workloads.table(100_000)
    choices = [{"device": "cpu"}, *({"engine": engine} for engine in ENGINES)]
    for options in choices:
        startup = seconds(partial(px.evaluate, "sin(x0)", table, **options))
        print(f"{options}: {startup:.2f} s for the first formula of a process")
    for count in 1, 10, 40, 150, 5000:
        text = " + ".join(map(workloads.text, trees[:count]))
        whole = px.Population([text])
        [cost] = plan_of(whole).compile_costs
        row = [f"{whole.sizes[0]:,}", f"{cost:,}"]
        for options in choices:
            if options.get("engine") == "compiled" and cost > MOST_TO_COMPILE:
                row.append("refused")
                continue
            reading = seconds(partial(px.compile, text))
            call = partial(px.compile(text, **options), table)
            row.append(f"{reading + seconds(call):.3f} / {seconds(call):.4f}")
        yield row


def by_rows() -> Rows:
    """Later calls of `waves` on a row-major table on the GPU."""
    yield "rows", "compiled, ms", "interpreted, ms"
    if cupy := installed("cupy"):
        for rows in 1000, 100_000, 8_000_000:
            table = cupy.asarray(workloads.table(rows)[0])
            calls = (
                partial(px.evaluate, workloads.SINGLE["waves"], table, engine=e) for e in ENGINES
            )
            yield f"{rows:,}", *(f"{1e3 * median_seconds(call, 31):.3f}" for call in calls)


def batches(trees: Sequence[workloads.Tree]) -> Rows:
    """Scores of 512 formulas on 1,048,576 rows."""
    population = px.Population.from_prefix(*forms.prefix_arrays(trees[:512]))
    plan, data = plan_of(population), px.Dataset(*workloads.table(2**20))
    words = len(plan.encoding(plan.in_order).code.words)
    print(f"\n{plan.compile_costs.sum():,} instructions, {words:,} words of bytecode")
    yield "engine", "first call, s", "later, ms", "GPops/s"
    for fast_math in False, True:
        for engine in ENGINES:
            call = partial(px.score, population, data, engine=engine, fast_math=fast_math)
            first, later = seconds(call), median_seconds(call, 9)
            speed = population.sizes.sum() * len(data) / later
            yield (
                engine + ", fast_math" * fast_math,
                f"{first:.2f}",
                f"{1e3 * later:.2f}",
                f"{speed:.2e}",
            )


def main() -> None:
    os.environ |= {"CUDA_CACHE_DISABLE": "1", "PTXEXPR_CACHE_MB": "0"}
    machine, trees = f"{processor()}; {discovery.SYSTEM.device(0).name}", workloads.population(5000)
    for rows in by_size(trees), by_rows(), batches(trees):
        print_table(machine, [str(title) for title in next(rows)], rows)


if __name__ == "__main__":
    main()
