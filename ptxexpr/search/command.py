"""Run `ptxexpr search`, from a file to the front of its formulas."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

from ptxexpr.errors import DataError, OptionError
from ptxexpr.search.extra import load

_FOR_THE_ESTIMATOR = (
    "operators dialect max_size loss delta time_limit generations guesses random_state device"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments. An option that is not given is None."""
    parser.add_argument("file", type=Path, help="a CSV, TSV or Parquet file with named columns")

    add = parser.add_argument_group("the table").add_argument
    add("--target", required=True, metavar="COLUMN", help="what to predict from the other columns")
    add("--weights", metavar="COLUMN", help="the rows' weights")
    add("--ignore", nargs="+", action="extend", metavar="COLUMN", help="columns to leave out")
    add("--separator", metavar="CHARACTER", help="found from the file by default")
    add("--decimal", choices=[".", ","], metavar="MARK", help="a point or a comma; likewise")
    add("--encoding", default="utf-8", help="such as cp1252; utf-8 by default")

    add = parser.add_argument_group("the search").add_argument
    add("--operators", type=_split, help="with commas between, such as add,mul,div,exp")
    add("--dialect", help="whose operators these are, such as gplearn")
    add("--max-size", type=int, metavar="NODES", help="of a formula; 30 by default")
    add("--loss", help="mse by default; log_loss classifies a target of two labels")
    add("--delta", type=float, help="for --loss huber")
    add("--time-limit", type=float, metavar="SECONDS", help="10 by default")
    add("--generations", type=int, metavar="COUNT", help="stop after so many")
    add("--guess", dest="guesses", action="append", metavar="FORMULA", help="one to start from")
    add("--seed", dest="random_state", type=int, metavar="SEED", help="repeats with --generations")
    add("--device", help="cpu, cuda or such as cuda:1; the GPU by default, if there is one")

    add = parser.add_argument_group("the results").add_argument
    add("--output", type=Path, metavar="FILE", help="write the front as CSV")
    add("--plot", type=Path, metavar="FILE", help="draw the front and the fit, as PNG, SVG or PDF")


def run(args: argparse.Namespace) -> None:
    """Search, print the front, and write the files that were asked for."""
    estimators, tables = load("estimators"), load("table")
    _check_outputs(args.file, args.output, args.plot)
    classifies = args.loss == "log_loss"
    try:
        table = tables.read_table(
            args.file,
            args.target,
            weights=args.weights,
            ignore=args.ignore or (),
            has_labels=classifies,
            notation=tables.Notation(args.separator, args.decimal, args.encoding),
            note=_note,
        )
    except DataError as error:
        raise DataError(f"{args.file}: {error}") from None

    given = {name: getattr(args, name) for name in _FOR_THE_ESTIMATOR.split()}
    kind = estimators.SymbolicClassifier if classifies else estimators.SymbolicRegressor
    model = kind(**{name: value for name, value in given.items() if value is not None})
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _note(str(message))
        model.fit(table.X, table.y, table.weights)
        if model.stop_reason_ == "interrupt":
            _note("interrupted; this is the front so far")
        print(f"{len(table.y):,} rows of {', '.join(table.X.columns)}\n")
        _print_front(model, table.y.name, classifies)
        if args.output:
            _write_front(model, args.output)
        if args.plot:
            model.plot().savefig(args.plot)


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _note(sentence: str) -> None:
    print(f"note: {sentence}", file=sys.stderr)


def _check_outputs(source: Path, output: Path | None, plot: Path | None) -> None:
    """Raise now for any file that could not be written after the search, or must not be."""
    if plot and plot.suffix[1:].lower() not in load("plot").FORMATS:
        raise OptionError(f"--plot must end in .png, .svg or .pdf, unlike {plot}")
    if output and plot and output.resolve() == plot.resolve():
        raise OptionError("--output and --plot are the same file")
    for path in filter(None, [output, plot]):
        existed = path.exists()
        if existed and path.samefile(source):
            raise OptionError(f"{path} is the input file, which would be overwritten")
        path.open("a").close()
        if not existed:
            path.resolve().unlink()


def _print_front(model: Any, target: str, classifies: bool) -> None:
    print(f"  size  {'loss':>11}  formula")
    for index, row in model.equations_.iterrows():
        mark = "*" if index == model.best_index_ else " "
        print(f"{mark} {row['size']:4}  {row['loss']:11.5g}  {row['formula']}")
    if classifies:
        target = f"logit P({target} = {model.classes_[1]})"
    print(f"\n{target} = {model.equations_['formula'][model.best_index_]}")


def _write_front(model: Any, path: Path) -> None:
    front = model.equations_
    # A spreadsheet would run a cell that begins with a sign. A name such as =A1 is in backticks.
    front["formula"] = [f"({text})" if text[0] in "+-" else text for text in front["formula"]]
    front["chosen"] = front.index == model.best_index_
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the BOM
        front.to_csv(file, index=False)
