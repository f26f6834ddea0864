"""Binds formulas' names to columns, parameters and constants, and checks `out`."""

from collections.abc import Callable, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from ptxexpr.cuda.interop import borrow
from ptxexpr.data.columns import to_column
from ptxexpr.data.layout import broadcast, format_of, home_of
from ptxexpr.data.params import Scalar, to_scalar
from ptxexpr.data.tables import Naming, Table
from ptxexpr.errors import DataError, InputTypeError, PtxExprError, did_you_mean, listing
from ptxexpr.frontend.source import Source
from ptxexpr.ops.machine import Format
from ptxexpr.passes.resolve import Role
from ptxexpr.scalars import to_float
from ptxexpr.strided import Array, Shape, View

_MOST_NAMES_COMPARED = 20_000


class Binding(NamedTuple):
    roles: tuple[Role, ...]  # one for each of the formulas' names
    columns: list[Array]
    places: tuple[int, ...]  # of the columns in the data
    parameters: list[Scalar]
    shape: Shape
    format: Format  # that the data calls for
    home: int | None  # the GPU that has the columns, or None for the host
    table: Table


def bind(
    source: Source,
    opener: Callable[[Naming], Table],
    given: Mapping[str, object],
    variables: tuple[str, ...] | None,
) -> Binding:
    """`given` is what `named_params` returns."""
    names = source.program.variables
    unbound = [name for name in names if name not in given]
    table = opener(Naming(variables, source.dialect, unbound, source.constants))

    roles: list[Role] = []
    columns: list[Array] = []
    places: list[int] = []
    scalars: list[Scalar] = []
    typed: list[Array] = []  # the values that have a say in the dtype
    for name in names:
        place = find(name, table, source)
        if name in given:
            if place is not None:
                raise DataError(f"{name!r} is both a column of the data and a parameter")
            roles.append(Role.PARAMETER)
            scalars.append(to_scalar(given[name], name, len(source.program)))
        elif place is not None:
            value = table[place]
            column = to_column(value, f"column {name!r}")
            if column.shape or hasattr(value, "dtype") or isinstance(column, View):
                typed.append(column)
            if column.shape or isinstance(column, View):
                roles.append(Role.VARIABLE)
                columns.append(column)
                places.append(place)
            else:
                roles.append(Role.PARAMETER)
                scalars.append(to_float(column))
        elif name in source.constants and name not in (variables or ()):
            roles.append(Role.CONSTANT)
        else:
            raise _missing(name, table, given, source)

    shape = broadcast(table.shapes(), columns)
    if not columns:  # the formula is the same on every row, so the rest of the data decides
        typed += _usable_columns(table)
    fmt, home = format_of(typed), home_of(typed)
    return Binding(tuple(roles), columns, tuple(places), scalars, shape, fmt, home, table)


def check_out(out: object, shape: Shape, fmt: Format, home: int | None) -> Array:
    array = out if isinstance(out, np.ndarray) else borrow(out, "out")
    if array is None or isinstance(array, np.ma.MaskedArray):
        raise InputTypeError(f"out must be a NumPy or a device array, not a {type(out).__name__}")
    if array.shape != shape:
        raise DataError(f"out has shape {array.shape}, but the result has shape {shape}")
    if array.dtype != fmt.dtype:
        raise DataError(f"out holds {array.dtype}, but the result is {fmt.dtype}; see dtype=")
    if not (array.writable if isinstance(array, View) else array.flags.writeable):
        raise DataError("out is read-only")
    reach = 0 if 0 in shape else array.dtype.itemsize
    for step, length in sorted(zip(map(abs, array.strides), shape, strict=True)) if reach else ():
        if length > 1 and step < reach:
            raise DataError("out is a broadcast view or the like, whose elements share memory")
        reach += (length - 1) * step
    if isinstance(array, View) and home not in (None, array.device):
        raise DataError(f"out is on cuda:{array.device}, but the data is on cuda:{home}")
    return array if isinstance(array, View) else np.asarray(array)


def find(name: str, table: Table, source: Source) -> int | None:
    """The place of the column that a name in the formulas means."""
    place = table.find(name)
    if not (table.ordered and name in source.numbered):
        return place
    number = source.dialect.place(name)
    assert number is not None
    if number >= len(table):
        user = source.users([name])[0]
        raise DataError(
            f"formula {user} uses column {number}, but the data has {len(table)} column(s), "
            "which are numbered from 0"
        )
    if place not in (None, number):
        raise DataError(
            f"{name!r} is column {number} to the formulas, but the name of the data's column "
            f"{place}; give from_prefix the columns' names as variables=[...]"
        )
    return number


def _missing(name: str, table: Table, given: Mapping[str, object], source: Source) -> DataError:
    known = [*islice(table.names(), _MOST_NAMES_COMPARED), *given]
    advice = "; for Euler's number write E" if name == "e" else did_you_mean(name, known)
    columns = listing(map(repr, table.names())) or "no named columns"
    user = f"formula {source.users([name])[0]}" if len(source.program) > 1 else "the formula"
    return DataError(
        f"{user} uses {name!r}, which is neither a column nor a parameter{advice}\n"
        f"The data has {columns}{table.hint}"
    )


def _usable_columns(table: Table) -> list[Array]:
    usable = []
    for place in range(len(table)):
        try:
            column = to_column(table[place], "")
        except PtxExprError:
            continue
        if column.shape:
            usable.append(column)
    return usable
