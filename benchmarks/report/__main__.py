"""Rewrites the tables and the plot of docs/performance.md from results, and prints the targets."""

import argparse
import functools
import inspect
from collections.abc import Sequence
from pathlib import Path

from benchmarks import results, suite
from benchmarks.report import console, page

_DOCS = Path(__file__).parents[2] / "docs"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        default=[_DOCS / "performance.json"],
        metavar="FILE",
        help="later ones prevail; by default, the published results",
    )
    parser.add_argument("--docs", type=Path, default=_DOCS, help=f"the folder with {page.PAGE}")
    parser.add_argument("--out", type=Path, metavar="FILE", help="merge the results into this too")
    parser.add_argument("--show", metavar="SCENARIO", help="only print its method and its figures")
    args = parser.parse_args(arguments)
    records = functools.reduce(results.merged, map(results.load, args.files))
    if name := args.show:
        if name not in (known := sorted(records.keys() & suite.SCENARIOS.keys())):
            parser.error(f"there are no results for {name}, only for {', '.join(known)}")
        method = inspect.getdoc(suite.SCENARIOS[name].measure)
        print(method, console.figures(name, records[name]), sep="\n\n")
        return
    if args.out:
        results.add(args.out, records)
        records = results.load(args.out)
    page.write(records, args.docs)
    print(console.summary(records), end="")


if __name__ == "__main__":
    main()
