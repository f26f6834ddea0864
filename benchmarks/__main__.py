"""Runs benchmarks, prints their tables and merges their raw numbers into a JSON file."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import ptxexpr as px
from benchmarks import results, suite
from benchmarks.report import console
from benchmarks.work import Work


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=[suite.DEFAULT], help="scenarios or groups; by default, page"
    )
    parser.add_argument("--quick", action="store_true", help="small sizes, for correctness only")
    parser.add_argument("--list", action="store_true", help="name the scenarios, with their costs")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="by default build/performance.json or quick.json"
    )
    args = parser.parse_args(arguments)
    if unknown := set(args.names) - {*suite.SCENARIOS, *suite.GROUPS}:
        parser.error(f"no scenario or group is named {', '.join(sorted(unknown))}; see --list")
    if args.list:
        _list()
        return 0
    out = args.out or Path("build", "quick.json" if args.quick else "performance.json")
    return _run(suite.select(args.names), Work(args.quick), out)


def _list() -> None:
    for group, scenarios in suite.GROUPS.items():
        print(f"{group}, an estimated {sum(each.cost for each in scenarios)} s on a large GPU")
        for each in scenarios:
            print(f"  {each.name:15} {each.cost:4} s  {each.summary}")


def _run(scenarios: Sequence[suite.Scenario], work: Work, out: Path) -> int:
    results.add(out, {})  # so that a file that cannot be used is found at once
    print(f"Measuring ptxexpr {px.__version__} in {Path(px.__file__).parent}")
    records: results.Records = {}
    for scenario in scenarios:
        print(f"\n## {scenario.name}\n", flush=True)
        record = records[scenario.name] = scenario.run(work)
        results.add(out, {scenario.name: record})
        with work.apart():
            print(console.figures(scenario.name, record))
        for name, reason in record["skipped"].items():
            print(f"skipped {name}: {reason}")
        print(*record["errors"], sep="\n", end="")
        print(f"{scenario.name} took {record['seconds']:.1f} s", flush=True)

    print(f"\n{console.summary(records)}The results are in {out}")
    if failed := [name for name, record in records.items() if record["errors"]]:
        print(f"FAILED: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
