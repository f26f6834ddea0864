"""Binds a formula's names to columns, parameters and constants, and checks `out`."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.cuda.interop import borrow
from ptxexpr.data.columns import to_column
from ptxexpr.data.tables import Table, open_table
from ptxexpr.errors import DataError, InputTypeError, PtxExprError, did_you_mean, listing
from ptxexpr.frontend.source import Source
from ptxexpr.ops.machine import FLOAT32, FLOAT64, Format
from ptxexpr.options import name_of
from ptxexpr.passes.resolve import Role
from ptxexpr.scalars import to_float
from ptxexpr.strided import Array, Shape, View

_MOST_NAMES_COMPARED = 20_000


class Binding(NamedTuple):
    roles: tuple[Role, ...]  # one for each of the formula's names
    columns: list[Array]
    parameters: list[float]
    shape: Shape
    format: Format  # that the data calls for
    home: int | None  # the GPU that has the data, or None for the host


def bind(
    source: Source, data: object, given: Mapping[str, object], variables: tuple[str, ...] | None
) -> Binding:
    """`given` is what `named_params` returns."""
    names = source.program.variables
    unbound = [name for name in names if name not in given]
    table = open_table(data, variables, unbound, source.constants)

    roles: list[Role] = []
    columns: list[Array] = []
    scalars: list[float] = []
    typed: list[Array] = []  # the values that have a say in the dtype
    for name in names:
        if name in given:
            if name in table:
                raise DataError(f"{name!r} is both a column of the data and a parameter")
            roles.append(Role.PARAMETER)
            scalars.append(_parameter(given[name], name))
        elif name in table:
            value = table[name]
            column = to_column(value, f"column {name!r}")
            if column.shape or hasattr(value, "dtype") or isinstance(column, View):
                typed.append(column)
            if column.shape or isinstance(column, View):
                roles.append(Role.VARIABLE)
                columns.append(column)
            else:
                roles.append(Role.PARAMETER)
                scalars.append(to_float(column))
        elif name in source.constants and name not in (variables or ()):
            roles.append(Role.CONSTANT)
        else:
            raise _missing(name, table, given)

    shape = _broadcast(table.shapes(), columns)
    if not columns:  # the formula is the same on every row, so the rest of the data decides
        typed += _usable_columns(table)
    single = bool(typed) and all(array.dtype.char == "f" for array in typed)
    return Binding(
        tuple(roles), columns, scalars, shape, FLOAT32 if single else FLOAT64, _home(typed)
    )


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
    if 0 not in shape and any(
        n > 1 and not step for n, step in zip(shape, array.strides, strict=True)
    ):
        raise DataError("out is a broadcast view, whose elements share memory")
    if isinstance(array, View) and home not in (None, array.device):
        raise DataError(f"out is on cuda:{array.device}, but the data is on cuda:{home}")
    return array if isinstance(array, View) else np.asarray(array)


def named_params(params: object, parameters: tuple[str, ...] | None) -> dict[str, object]:
    """Each parameter's value; None for one that is declared and has none."""
    given: dict[str, object] = dict.fromkeys(parameters or ())
    if params is None:
        return given
    if hasattr(params, "items"):  # a mapping, or a pandas Series: its labels count, not its order
        named = {name_of(key): value for key, value in params.items()}
        if None in named or len(named) != len(params):  # type: ignore[arg-type]
            raise InputTypeError("the keys of params must be distinct strings or symbols")
        return given | {name: value for name, value in named.items() if name is not None}

    values = _on_host(params, "params")
    if parameters is None:
        raise DataError("params has no names; pass a mapping, or declare parameters=[...]")
    if values.shape != (len(parameters),):
        raise DataError(f"params has shape {values.shape}, but there are {len(given)} parameter(s)")
    # A list's own elements, since the array has made NaN of any None.
    return dict(
        zip(
            parameters, params if isinstance(params, list | tuple) else values.tolist(), strict=True
        )
    )


def _parameter(value: object, name: str) -> float:
    if type(value) is float:
        return value
    if value is None:
        raise DataError(f"parameter {name!r} has no value; give it one in params")
    array = _on_host(value, f"parameter {name!r}")
    if array.shape:
        raise DataError(f"parameter {name!r} must be one number; a column belongs in the data")
    return to_float(array)


def _on_host(value: object, label: str) -> np.ndarray[Any, Any]:
    array = to_column(value, label)
    if isinstance(array, View):
        raise InputTypeError(f"{label} is in device memory; pass it from the host")
    return array


def _missing(name: str, table: Table, given: Mapping[str, object]) -> DataError:
    known = [*islice(table.names(), _MOST_NAMES_COMPARED), *given]
    advice = "; for Euler's number write E" if name == "e" else did_you_mean(name, known)
    columns = listing(map(repr, table.names())) or "no named columns"
    return DataError(
        f"the formula uses {name!r}, which is neither a column nor a parameter{advice}\n"
        f"The data has {columns}{table.hint}"
    )


def _broadcast(shapes: Iterable[tuple[str, Shape]], columns: list[Array]) -> Shape:
    """The shape of all the data, so that the rows do not depend on which columns are used."""
    owners: dict[Shape, str] = {}
    for name, shape in shapes:
        owners.setdefault(shape, name)
    # Not np.broadcast_shapes, which is slow, and refuses to name the shapes that clash.
    axes: dict[int, Shape] = {}  # for each axis, the first shape that is not 1 along it
    for shape in owners:
        for axis in range(-len(shape), 0):
            if shape[axis] != 1 and (first := axes.setdefault(axis, shape))[axis] != shape[axis]:
                a, b = (f"{owners[s]!r} has {_size(s)}" for s in (first, shape))
                raise DataError(f"the columns have unequal lengths: {a}, but {b}")
    # Kernels trust the shapes, so no object may claim one and turn into an array of another.
    for column in columns:
        if column.shape not in owners:
            raise DataError(f"a column became an array of shape {column.shape}, unlike its rows")
    rank = max(map(len, owners), default=0)
    return tuple([axes[axis][axis] if axis in axes else 1 for axis in range(-rank, 0)])


def _size(shape: Shape) -> str:
    return f"{shape[0]} rows" if len(shape) == 1 else f"shape {shape}"


def _usable_columns(table: Table) -> list[Array]:
    usable = []
    for name in table.names():
        try:
            column = to_column(table[name], name)
        except PtxExprError:
            continue
        if column.shape:
            usable.append(column)
    return usable


def _home(arrays: Iterable[Array]) -> int | None:
    devices = {array.device for array in arrays if isinstance(array, View)}
    if len(devices) > 1:
        places = " and ".join(f"cuda:{ordinal}" for ordinal in sorted(devices))
        raise DataError(f"the columns are on {places}; copy them to one GPU")
    return devices.pop() if devices else None
