"""Run the command line: `ptxexpr search FILE`, `ptxexpr ptx FORMULA` and `ptxexpr info`."""

import argparse
import sys
from collections.abc import Sequence

from ptxexpr import PtxExprError, to_ptx
from ptxexpr.api.info import report
from ptxexpr.ptx.architectures import DEFAULT_ARCH
from ptxexpr.search import command


def _split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _search(args: argparse.Namespace) -> int:
    try:
        command.run(args)
    except (PtxExprError, OSError, ValueError) as error:  # scikit-learn's checks raise the last
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="ptxexpr")
    commands = parser.add_subparsers(dest="command", required=True)
    search = commands.add_parser("search", help="find formulas for a column of a table")
    command.add_arguments(search)
    info = commands.add_parser("info", help="show versions and devices, and run a self-test")
    ptx = commands.add_parser("ptx", help="print a formula's PTX; needs no GPU", add_help=False)
    ptx.add_argument("formula", nargs="?", help="such as 'x*sin(y)', or - to read standard input")
    ptx.add_argument("--help", action="help", help="show this message")
    ptx.add_argument("--dtype", default="float64", help="float32 or float64 (the default)")
    ptx.add_argument("--arch", default=DEFAULT_ARCH, help=f"the target; {DEFAULT_ARCH} by default")
    ptx.add_argument(
        "--variables", type=_split_names, help="the columns' names, with commas between"
    )
    ptx.add_argument("--parameters", type=_split_names, help="the parameters' names, likewise")
    ptx.add_argument("--dialect", help="whose operators the formula uses, such as gplearn")
    ptx.add_argument("--fast-math", action="store_true", help="approximate float32 instructions")

    # argparse mistakes a formula such as -x**2 for an unknown option.
    args, unknown = parser.parse_known_args(argv)
    if args.command == "search":
        if unknown:
            search.error(f"unrecognized arguments: {' '.join(unknown)}")
        return _search(args)
    if args.command == "info":
        if unknown:
            info.error(f"it takes no arguments, but found {unknown}")
        return 0 if report() else 1
    formulas = unknown if args.formula is None else [args.formula, *unknown]
    if formulas == ["-h"]:
        ptx.print_help()
        return 0
    if len(formulas) != 1:
        ptx.error(f"expected one formula, in quotes, but found {formulas or 'none'}")
    formula = sys.stdin.read() if formulas == ["-"] else formulas[0]
    try:
        text = to_ptx(
            formula,
            variables=args.variables,
            parameters=args.parameters,
            dialect=args.dialect,
            dtype=args.dtype,
            fast_math=args.fast_math,
            arch=args.arch,
        )
    except PtxExprError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    sys.stdout.write(text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
