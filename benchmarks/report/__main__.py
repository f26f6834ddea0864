"""Rewrites the tables of docs/performance.md and the plots in docs/plots from JSON results."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path

from benchmarks import results
from benchmarks.report import page

_DOCS = Path(__file__).parents[2] / "docs"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="later ones prevail")
    parser.add_argument("--docs", type=Path, default=_DOCS, help=f"the folder with {page.PAGE}")
    parser.add_argument("--out", type=Path, metavar="FILE", help="merge the results into this too")
    args = parser.parse_args(arguments)
    records = functools.reduce(results.merged, map(results.load, args.files))
    if args.out:
        results.add(args.out, records)
        records = results.load(args.out)
    page.write(records, args.docs)


if __name__ == "__main__":
    main()
