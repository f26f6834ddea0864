"""Bind the formulas' names to columns, parameters and constants, and validate `out`."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.cuda.interop import borrow
from ptxexpr.data.adapters import ColumnSource, Naming
from ptxexpr.data.alignment import check_order, index_of
from ptxexpr.data.broadcasting import broadcast, common_device, format_of
from ptxexpr.data.columns import to_array, to_column
from ptxexpr.data.params import Scalar, to_scalar
from ptxexpr.data.scope import Scope
from ptxexpr.errors import DataError, InputTypeError, PtxExprError
from ptxexpr.frontend.source import Source
from ptxexpr.ops.machine import Format
from ptxexpr.options import is_torch
from ptxexpr.passes.bind_names import Role
from ptxexpr.util.scalars import to_float
from ptxexpr.util.strided import Array, Shape, View


class Binding(NamedTuple):
    """Records what each of the formulas' names means for one set of data."""

    roles: tuple[Role, ...]  # one for each of the formulas' names
    columns: list[Array]  # one for each name whose role is VARIABLE
    column_indices: tuple[int, ...]  # each column's index in `table`
    parameters: list[Scalar]  # one for each name whose role is PARAMETER
    shape: Shape  # the broadcast shape of all the data
    format: Format  # float32 or float64, as inferred from the data
    home: int | None  # the GPU that has the columns, or None for the host
    table: ColumnSource
    positional: frozenset[str]  # names such as x0 that were bound by position and not by name


def bind(
    source: Source,
    open_data: Callable[[Naming], ColumnSource],
    params: Mapping[str, object],
    variables: tuple[str, ...] | None,
) -> Binding:
    """Assign each name its role. `params` is the result of `named_params`.

    The binding is valid for any formulas with the same names that pass `Scope.check_formulas`.
    """
    names = source.program.variables
    unbound = [name for name in names if name not in params]
    table = open_data(Naming(variables, source.dialect, unbound, source.constants))
    scope = Scope(source, table, params, variables)

    roles: list[Role] = []
    columns: list[Array] = []
    column_indices: list[int] = []
    scalars: list[Scalar] = []
    typed: list[Array] = []  # the values that determine the dtype and the device
    positional, row_labels = [], []
    for name in names:
        index = scope.column(name)
        if name in params:
            if index is not None:
                raise DataError(f"{name!r} is both a column of the data and a parameter")
            roles.append(Role.PARAMETER)
            scalars.append(to_scalar(params[name], name, len(source.program)))
        elif index is not None:
            value = table[index]
            column = to_column(value, f"column {name!r}")
            if table.find(name) is None:
                positional.append(name)
            if not table.ordered:
                row_labels.append((f"column {name!r}", index_of(value)))
            if column.shape or hasattr(value, "dtype") or isinstance(column, View):
                typed.append(column)
            if column.shape or isinstance(column, View):
                roles.append(Role.VARIABLE)
                columns.append(column)
                column_indices.append(index)
            else:
                roles.append(Role.PARAMETER)
                scalars.append(to_float(column))
        else:
            scope.check_constant(name)
            roles.append(Role.CONSTANT)

    check_order(row_labels)
    shape = broadcast(table.shapes(), columns)
    if not columns:  # no column is used, so the unused ones determine the dtype and the device
        typed += _usable_columns(table)
    fields = tuple(roles), columns, tuple(column_indices), scalars, shape
    return Binding(*fields, format_of(typed), common_device(typed), table, frozenset(positional))


def check_out(out: object, shape: Shape, fmt: Format, home: int | None) -> Array:
    """Return `out` as an array, after checking that the result can be written to it."""
    array = out if isinstance(out, np.ndarray) else borrow(out, "out")
    if array is None and is_torch(out, "Tensor"):
        array = _tensor_to_write(out)
    if array is None or isinstance(array, np.ma.MaskedArray):
        raise InputTypeError(
            f"out must be a NumPy array, a tensor or a device array, not a {type(out).__name__}"
        )
    if array.shape != shape:
        raise DataError(f"out has shape {array.shape}, but the result has shape {shape}")
    if array.dtype != fmt.dtype:
        raise DataError(f"out holds {array.dtype}, but the result is {fmt.dtype}; see dtype=")
    if not (array.writable if isinstance(array, View) else array.flags.writeable):
        raise DataError("out is read-only")
    extent = 0 if 0 in shape else array.dtype.itemsize
    for stride, length in (
        sorted(zip(map(abs, array.strides), shape, strict=True)) if extent else ()
    ):
        if length > 1 and stride < extent:
            raise DataError("out is a broadcast view or the like, whose elements share memory")
        extent += (length - 1) * stride
    if isinstance(array, View) and home not in (None, array.device):
        raise DataError(f"out is on cuda:{array.device}, but the data is on cuda:{home}")
    return array if isinstance(array, View) else np.asarray(array)


def _tensor_to_write(tensor: Any) -> Array:
    """View a host tensor, and tell autograd that any value of it which it has saved is stale."""
    if tensor.requires_grad:
        raise DataError("out is read-only, as it requires grad; see ptxexpr.integrations.torch")
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)
    return to_array(tensor, "out")


def _usable_columns(table: ColumnSource) -> list[Array]:
    usable = []
    for index in range(len(table)):
        try:
            column = to_column(table[index], "")
        except PtxExprError:
            continue
        if column.shape:
            usable.append(column)
    return usable
