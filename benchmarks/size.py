"""What a formula's size costs: `python -m benchmarks.size`.

The formulas are sums of the standard population's members, on 100,000 float32 rows, with no help
from the caches. The thresholds in ptxexpr/engines/dispatch.py rest on this table.
"""

import os
import time
from functools import partial

import ptxexpr as px
from benchmarks import workloads
from benchmarks.harness import print_table, processor, seconds
from ptxexpr.cuda import discovery
from ptxexpr.engines.dispatch import MOST_TO_COMPILE
from ptxexpr.engines.job import Plan
from ptxexpr.frontend import read
from ptxexpr.passes.simplify import simplify


def main() -> None:
    os.environ |= {"CUDA_CACHE_DISABLE": "1", "PTXEXPR_CACHE_MB": "0"}
    gpu = discovery.SYSTEM.default_device()
    engines = [{"device": "cpu"}]
    if gpu:
        engines += [{"engine": "compiled"}, {"engine": "interpreted"}]
    table, _ = workloads.table(100_000)
    for options in engines:
        startup = seconds(partial(px.evaluate, "sin(x0)", table, **options))
        print(f"{options}: {startup:.2f} s for the first formula of a process")

    trees, rows = workloads.population(5000), []
    for count in 1, 10, 40, 150, 5000:
        text = " + ".join(map(workloads.text, trees[:count]))
        cost = Plan(simplify(read(text).program)).compile_cost
        nodes = sum(len(workloads.prefix(tree)) + 1 for tree in trees[:count]) - 1
        row = [f"{nodes:,}", f"{cost:,}"]
        for options in engines:
            if options.get("engine") == "compiled" and cost > MOST_TO_COMPILE:
                row.append("refused")
                continue
            start = time.perf_counter()
            f = px.compile(text, **options)
            f(table)
            first = time.perf_counter() - start
            row.append(f"{first:.3f} / {seconds(partial(f, table)):.4f}")
        rows.append(row)
    header = [
        "nodes",
        "instructions",
        *(value for options in engines for value in options.values()),
    ]
    print_table(
        f"{processor()}; {gpu.name if gpu else 'no GPU'}; first / later call, s", header, rows
    )


if __name__ == "__main__":
    main()
