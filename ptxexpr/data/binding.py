"""Binds formulas' names to columns, parameters and constants, and checks `out`."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ptxexpr.cuda.interop import borrow
from ptxexpr.data.adapters import ColumnSource, Naming
from ptxexpr.data.alignment import check_order, index_of
from ptxexpr.data.broadcasting import broadcast, format_of, home_of
from ptxexpr.data.columns import to_column
from ptxexpr.data.params import Scalar, to_scalar
from ptxexpr.data.scope import Scope
from ptxexpr.errors import DataError, InputTypeError, PtxExprError
from ptxexpr.frontend.source import Source
from ptxexpr.ops.machine import Format
from ptxexpr.passes.bind_names import Role
from ptxexpr.util.scalars import to_float
from ptxexpr.util.strided import Array, Shape, View


class Binding(NamedTuple):
    roles: tuple[Role, ...]  # one for each of the formulas' names
    columns: list[Array]
    places: tuple[int, ...]  # of the columns in the data
    parameters: list[Scalar]
    shape: Shape
    format: Format  # that the data calls for
    home: int | None  # the GPU that has the columns, or None for the host
    table: ColumnSource
    by_place: frozenset[str]  # the names that mean a column of another name, by its number


def bind(
    source: Source,
    opener: Callable[[Naming], ColumnSource],
    given: Mapping[str, object],
    variables: tuple[str, ...] | None,
) -> Binding:
    """Give each name its role. `given` is what `named_params` returns.

    The result holds for any formulas with the same names that pass `Scope.check_members`.
    """
    names = source.program.variables
    unbound = [name for name in names if name not in given]
    table = opener(Naming(variables, source.dialect, unbound, source.constants))
    scope = Scope(source, table, given, variables)

    roles: list[Role] = []
    columns: list[Array] = []
    places: list[int] = []
    scalars: list[Scalar] = []
    typed: list[Array] = []  # the values that have a say in the dtype
    by_place, indexes = [], []
    for name in names:
        place = scope.column(name)
        if name in given:
            if place is not None:
                raise DataError(f"{name!r} is both a column of the data and a parameter")
            roles.append(Role.PARAMETER)
            scalars.append(to_scalar(given[name], name, len(source.program)))
        elif place is not None:
            value = table[place]
            column = to_column(value, f"column {name!r}")
            if table.find(name) is None:
                by_place.append(name)
            if not table.ordered:
                indexes.append((f"column {name!r}", index_of(value)))
            if column.shape or hasattr(value, "dtype") or isinstance(column, View):
                typed.append(column)
            if column.shape or isinstance(column, View):
                roles.append(Role.VARIABLE)
                columns.append(column)
                places.append(place)
            else:
                roles.append(Role.PARAMETER)
                scalars.append(to_float(column))
        else:
            scope.check_constant(name)
            roles.append(Role.CONSTANT)

    check_order(indexes)
    shape = broadcast(table.shapes(), columns)
    if not columns:  # the formula is the same on every row, so the rest of the data decides
        typed += _usable_columns(table)
    found = tuple(roles), columns, tuple(places), scalars, shape
    return Binding(*found, format_of(typed), home_of(typed), table, frozenset(by_place))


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


def _usable_columns(table: ColumnSource) -> list[Array]:
    usable = []
    for place in range(len(table)):
        try:
            column = to_column(table[place], "")
        except PtxExprError:
            continue
        if column.shape:
            usable.append(column)
    return usable
