"""Read the command's table from a file. Whatever is left out is named, and nothing is guessed."""

import io
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pandas as pd

from ptxexpr.errors import DataError, did_you_mean, listing

_GAPS = ["", "na", "n/a", "#n/a", "nan", "null"]
# Patterns for a whole cell, in which {0} is the decimal mark.
_NUMBER = r"[+-]?(?:[0-9]+[{0}]?[0-9]*|[{0}][0-9]+)(?:[eE][+-]?[0-9]+)?"
_THOUSANDS = r"[+-]?[1-9][0-9]{{0,2}}[{0}][0-9]{{3}}"


class Notation(NamedTuple):
    """Holds what the user has said of a text file. None leaves it to the file."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"


class Table(NamedTuple):
    X: Any  # a frame of float64, with its columns in the order of their names
    y: Any  # a Series, named as in the file
    weights: Any  # a Series, or None


def read_table(
    path: Path,
    target: str,
    *,
    weights: str | None,
    ignore: Sequence[str],
    has_labels: bool,
    notation: Notation,
    note: Callable[[str], None],
) -> Table:
    """Read a CSV, TSV or Parquet file, and pass `note` a sentence on each thing that is left out.

    With `has_labels`, a target that is written as text stays text.
    """
    if path.suffix.lower() in (".parquet", ".pq"):
        cells, usual_mark = _read_parquet(path), True
    else:
        text = _read_text(path, notation.encoding)
        cells = _under_header(_split(text, notation.separator), target, note)
        _check_quotes(cells)
        usual_mark = set(text).isdisjoint(";\t|")  # where commas separate, points are decimal

    target, weights = _find(target, cells), weights and _find(weights, cells)
    roles = [target, weights] if weights else [target]
    ignored = [_find(name, cells) for name in ignore]
    if target == weights or set(roles) & set(ignored):
        raise DataError("--target, --weights and --ignore must name different columns")
    cells = cells.drop(columns=ignored)
    if len(repeated := cells.columns[cells.columns.duplicated()]):
        raise DataError(f"several columns are named {repeated[0]!r}; rename or --ignore them")
    if cells.empty:
        raise DataError("there are no rows under the header")

    texts = [name for name in cells if not pd.api.types.is_numeric_dtype(cells[name])]
    for name in texts:
        cells[name] = cells[name].mask(cells[name].str.lower().isin(_GAPS))
    empty = [name for name in cells if cells[name].isna().all()]
    filled = [name for name in texts if name not in empty]
    wordy = [name for name in filled if (has_labels and name == target) or _is_text(cells[name])]
    if target in empty or weights in empty:
        raise DataError(f"the column {target if target in empty else weights!r} is empty")
    if weights in wordy or (target in wordy and not has_labels):
        advice = "" if weights in wordy else "; to classify two labels, pass --loss log_loss"
        raise DataError(f"the column {weights if weights in wordy else target!r} is text{advice}")
    for kind, names in ("empty", empty), ("text", wordy):
        if names := [name for name in names if name != target]:
            note(f"left out the {kind} columns: {', '.join(map(repr, names))}")
            cells = cells.drop(columns=names)

    numeric = [name for name in filled if name not in wordy]
    mark = notation.decimal or _decimal_mark(cells[numeric], usual_mark)
    for name in cells.columns.difference(wordy, sort=False):
        cells[name] = _to_numbers(cells[name], mark)
    cells = _without_gaps(cells, note)
    if not (inputs := sorted(cells.columns.difference(roles), key=lambda x: (_fold(x), x))):
        raise DataError(f"there is no column of numbers from which to predict {target!r}")
    return Table(cells[inputs], cells[target], cells[weights] if weights else None)


def _read_parquet(path: Path) -> Any:
    """Return a frame whose columns are numbers or else text, with its rows numbered from 1."""
    with path.open("rb") as file:
        try:
            frame = pd.read_parquet(file)
        except ValueError as error:
            raise DataError(f"it cannot be read as Parquet: {error}") from None
    frame = frame.reset_index(drop=not any(frame.index.names)).rename(columns=str)
    frame.index += 1
    return frame.astype(
        {name: "string" for name, kind in frame.dtypes.items() if kind.kind not in "biuf"}
    )


def _read_text(path: Path, encoding: str) -> str:
    try:
        return path.read_text(encoding).removeprefix("\ufeff")
    except LookupError:
        raise DataError(f"--encoding {encoding} is not a known encoding") from None
    except UnicodeError:
        raise DataError(
            f"it is not text in {encoding}; save it as CSV in UTF-8, or pass its --encoding, such "
            "as cp1252 or utf-16"
        ) from None


def _split(text: str, separator: str | None) -> Any:
    """Return every cell as stripped text, in a frame that has no header and no blank rows."""
    try:
        with duckdb.connect() as connection:
            cells = connection.read_csv(
                io.StringIO(text),  # a path would be taken for a glob or a URL
                sep=separator,
                # Free to skip the header, it would take decimal commas for separators.
                skiprows=None if separator else 0,
                header=False,  # or a column M that follows m would be renamed
                comment="",  # or a row that begins with #N/A would be dropped
                quotechar='"',
                escapechar='"',
                all_varchar=True,
                null_padding=True,
                parallel=False,
                sample_size=-1,
            ).df()
    except duckdb.Error as error:
        reason = "; ".join(str(error).split("Possible fixes")[0].strip().splitlines())
        if "sniffing" in reason:
            reason = (
                "close any open quote, and pass --separator if some rows are longer than others"
            )
        raise DataError(f"it cannot be split into columns; {reason}") from None
    cells = cells.astype("string").fillna("").apply(lambda column: column.str.strip())
    return cells[(cells != "").any(axis=1)]


def _under_header(cells: Any, target: str, note: Callable[[str], None]) -> Any:
    """Take as the header the first row that names the target, and number those below from 1."""
    if cells.empty:
        raise DataError("it is empty")
    rows = cells.itertuples(index=False)
    at = next((i for i, row in enumerate(rows) if _fold(target) in map(_fold, row)), None)
    if at is None:
        first = [cell for cell in cells.iloc[0] if cell]
        raise DataError(
            f"no column is named {target!r}"
            + (
                did_you_mean(target, first) * (len(first) > 1)
                or f"; the first row reads as {listing(map(repr, first))}. If that is a title or "
                "is split wrongly, as by a row with a cell too many, pass --separator, such as "
                "',' or ';'"
            )
        )
    if at:
        note(f"left out {at} row{'s' * (at > 1)} above the header")
    header, body = cells.iloc[at], cells.iloc[at + 1 :].reset_index(drop=True)
    body.index += 1
    for place, (column, name) in enumerate(header.items(), 1):
        if name or (filled := body[column][body[column] != ""]).empty:
            continue
        if place > 1:
            raise DataError(
                f"column {place} has no name, but holds {filled.iloc[0]!r} in row "
                f"{filled.index[0]}; name it, or look for a stray separator"
            )
        note("left out the first column, which has no name")
    return body.loc[:, header != ""].set_axis(list(header[header != ""]), axis=1)


def _check_quotes(cells: Any) -> None:
    """Refuse a cell that holds what looks like a row, as two stray quotes swallow those between."""
    row = rf"(?m)^(?:\s*[-+\d.][^,;\t|\n]*[,;\t|]){{{max(cells.shape[1] - 1, 2)}}}"
    for _, column in cells.items():
        if len(swallowing := column[column.str.contains(row) & column.str.contains(r"\n|[,;|]$")]):
            raise DataError(
                f"a quoted cell in row {swallowing.index[0]} holds what looks like another row; "
                "close any stray quote"
            )


def _fold(name: str) -> str:
    return " ".join(name.casefold().split())


def _find(name: str, columns: Iterable[str]) -> str:
    """Return the column of this name, or else the one that differs only in case and spaces."""
    names = list(columns)
    alike = [name] if name in names else [each for each in names if _fold(each) == _fold(name)]
    if len(set(alike)) > 1:
        raise DataError(f"{name!r} could be any of the columns {listing(map(repr, alike))}")
    if not alike:
        advice = did_you_mean(name, names) or f"; there are {listing(map(repr, names))}"
        raise DataError(f"no column is named {name!r}{advice}")
    return alike[0]


def _is_text(column: Any) -> bool:
    """Tell whether no cell begins as a number might, as 12 kg, $3 and (8) do."""
    # `re` knows the digits and letters of every script, where Arrow's patterns do not.
    return not column.dropna().astype(object).str.match(r"\W*\d").any()


def _decimal_mark(cells: Any, point_is_usual: bool) -> str:
    """Return the mark that the numbers prove to be decimal, as 0,5 does and 1,500 does not."""
    doubtful = None
    for mark in ".,":
        for name, column in cells.items():
            marked = column[column.str.contains(mark, regex=False, na=False)]
            marked = marked[marked.str.fullmatch(_NUMBER.format(mark))]
            if marked.empty:
                continue
            is_proved = not marked.str.fullmatch(_THOUSANDS.format(mark)).all()
            if is_proved or (mark == "." and point_is_usual):
                return mark
            doubtful = doubtful or f"{marked.iloc[0]!r} in row {marked.index[0]} of {name!r}"
    if doubtful:
        raise DataError(
            f"{doubtful} could have a decimal mark or a thousands separator; pass --decimal with "
            "the mark, or save the file without thousands separators"
        )
    return "."


def _to_numbers(column: Any, mark: str) -> Any:
    """Convert a column to float64, with NaN for its gaps. Any other cell must be finite."""
    numbers = column
    if not pd.api.types.is_numeric_dtype(column):
        signed = column.str.replace("−", "-")
        numbers = signed.where(signed.str.fullmatch(_NUMBER.format(mark), na=False))
        numbers = numbers.str.replace(mark, ".", regex=False)
    values = numbers.to_numpy(object, na_value=np.nan).astype(np.float64)
    if len(bad := column[column.notna() & ~np.isfinite(values)]):
        cell = str(bad.iloc[0])
        advice = "correct it, or pass --ignore with the column's name"
        if set(cell) <= set("0123456789+-.,' \xa0\u202f") and set(cell) & set(".,' \xa0\u202f"):
            advice = f"the decimal mark is {mark!r}, and thousands may have no separator"
        raise DataError(
            f"{cell!r} in row {bad.index[0]} of {column.name!r} is not a finite number; {advice}"
        )
    return values


def _without_gaps(cells: Any, note: Callable[[str], None]) -> Any:
    gaps = cells.isna()
    if not len(rows := cells.index[gaps.any(axis=1)]):
        return cells
    columns = ", ".join(map(repr, cells.columns[gaps.any()]))
    if len(rows) == len(cells):
        raise DataError(f"every row has a gap, in {columns}; --ignore some of these")
    listed = f"row{'s' * (len(rows) > 1)} {listing(map(str, rows))}"
    note(f"left out {len(rows)} of {len(cells)} rows, for gaps in {columns}: {listed}")
    return cells.drop(index=rows)
