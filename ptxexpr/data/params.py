"""Every form of `params`, as the matrix that the engines take."""

import contextlib
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.gpu import gather
from ptxexpr.backends.transfer import to_host
from ptxexpr.cuda import copies, discovery
from ptxexpr.data.columns import to_column
from ptxexpr.errors import DataError, InputTypeError, PtxExprError
from ptxexpr.options import name_of
from ptxexpr.util.chunks import Chunk, broadcast_to
from ptxexpr.util.scalars import to_float
from ptxexpr.util.strided import Array, View, is_dense, with_leading_axis

# One number for all the formulas, or one for each.
Scalar: TypeAlias = float | Array


def is_named(params: object) -> bool:
    """Tell whether its labels count, as a mapping's or a pandas object's do, and not its order."""
    return hasattr(params, "items")


def named_params(params: Any, parameters: tuple[str, ...] | None, count: int) -> dict[str, object]:
    """Map each parameter to its value for `count` formulas, or to None if none was given."""
    given: dict[str, object] = dict.fromkeys(parameters) if parameters else {}
    if params is None:
        return given
    if is_named(params):
        items = [(name_of(key), value) for key, value in params.items()]
        named = {name: value for name, value in items if name is not None}
        if len(named) != len(items):
            raise InputTypeError("the keys of params must be distinct strings or symbols")
        return given | named

    if parameters is None:
        to_column(params, "params")
        raise DataError("params has no names; pass a mapping, or declare parameters=[...]")
    values = to_matrix(params, count, parameters)
    if isinstance(values, View):
        (rows, _), (pitch, step) = values.shape, values.strides
        first = values._replace(shape=(rows,) * (rows != 1), strides=(pitch,) * (rows != 1))
        return {
            name: first._replace(address=first.address + i * step)
            for i, name in enumerate(parameters)
        }
    if len(values) != 1:
        return dict(zip(parameters, values.T, strict=True))
    return dict(zip(parameters, values[0].tolist(), strict=True))


def to_matrix(
    params: object, count: int, names: Sequence[object] | None, *, or_wider: bool = False
) -> Array:
    """View an array of (k,) or (count, k) as one of (1, k) or (count, k), wherever it is.

    There are k `names`. Without them, any k will do.
    """
    values = to_column(params, "params")
    if names is None:
        if not values.shape or values.shape[:-1] not in ((), (count,)):
            raise DataError(f"params must have the shape (k,) or ({count}, k), not {values.shape}")
        names = range(values.shape[-1])
    width = len(names)
    # Rows of a larger population's constants may have more padding.
    padded = or_wider and values.shape[:-1] == (count,) and values.shape[1] > width
    if not padded and values.shape not in ((width,), (count, width)):
        each = f" for each of {count} formulas" if count != 1 else ""
        raise DataError(
            f"params has shape {values.shape}, but there are {width} parameter(s){each}"
        )
    if isinstance(params, list | tuple):  # in which the array has made NaN of any None
        for index, value in enumerate(np.array(params, object).flat):
            if value is None and index % values.shape[-1] < width:
                raise _no_value(names[index % values.shape[-1]])
    if padded:
        return Chunk.at_origin((width,)).of(values)
    return values if len(values.shape) == 2 else with_leading_axis(values)


def to_scalar(value: object, name: str, count: int) -> Scalar:
    if type(value) is float:
        return value
    if value is None:
        raise _no_value(name)
    array = to_column(value, f"parameter {name!r}")
    if array.shape not in ((), (count,)):
        each = f", or one for each of the {count} formulas" if count != 1 else ""
        raise DataError(
            f"parameter {name!r} must be one number{each}; a column belongs in the data"
        )
    return array if array.shape or isinstance(array, View) else to_float(array)


def portable(params: object) -> Any:
    """Convert them to plain values and host arrays, for another process."""
    if params is None or not is_named(params):
        return None if params is None else on_host(params, "params")
    given = named_params(params, None, 0)
    for name, value in given.items():
        with contextlib.suppress(PtxExprError):  # it may be anything, if no formula uses it
            given[name] = on_host(value, name)
    return given


def stack(
    scalars: Sequence[Scalar], free: Array | None, count: int, device: int | None = None
) -> Array:
    """Join the named parameters and the `free` ones into a dense float64 matrix.

    It has one row if all formulas share them. It is on the GPU `device` if any of them is.
    """
    if not scalars and free is not None and _is_ready(free, device):
        return free
    parts = [*map(_as_column, scalars), *([] if free is None else [free])]
    arrays = [part for part in parts if not isinstance(part, float)]
    rows = 1 if all(array.shape[0] == 1 for array in arrays) else count
    if rows and any(isinstance(a, View) and a.device == device and a.shape[1] for a in arrays):
        return _stack_on_gpu(parts, rows, device or 0)
    matrix = np.empty((rows, len(scalars) + (0 if free is None else free.shape[1])))
    for index, part in enumerate(parts):
        stop = index + 1 if index < len(scalars) else None
        matrix[:, index:stop] = part if isinstance(part, float) else to_host(part)
    return matrix


def _is_ready(matrix: Array, device: int | None) -> bool:
    """Tell whether the engines of that GPU, or of the host, can read it as it is."""
    if isinstance(matrix, View):
        return matrix.dtype == np.float64 and matrix.device == device and is_dense(matrix)
    return matrix.dtype == np.float64 and matrix.flags.carray


def _as_column(scalar: Scalar) -> Scalar:
    """View an array as (count or 1, 1)."""
    if isinstance(scalar, View):
        return scalar._replace(
            shape=(*(scalar.shape or [1]), 1), strides=(*(scalar.strides or [0]), 0)
        )
    return scalar if isinstance(scalar, float) else scalar[:, None]


def _stack_on_gpu(parts: Sequence[Scalar], rows: int, ordinal: int) -> View:
    with (device := discovery.SYSTEM.device(ordinal)):
        joined: list[View | float] = []
        for part in parts:
            if not isinstance(part, float):
                if not (isinstance(part, View) and part.device == ordinal):
                    part = copies.to_device(device, to_host(part).astype(np.float64))
                part = cast(View, broadcast_to(part, (rows, part.shape[1])))
                if joined and (wider := _widened(joined[-1], part)):
                    part, _ = wider, joined.pop()
            joined.append(part)
        if len(joined) == 1 and isinstance(only := joined[0], View) and _is_ready(only, ordinal):
            return only
        return gather.stack(device, joined, rows)


def _widened(left: View | float, right: View) -> View | None:
    """Return both as one matrix, if `right` is the next column of the array that has `left`."""
    if not isinstance(left, View) or left.owner is not right.owner or right.shape[1] != 1:
        return None
    (rows, width), (pitch, step) = left.shape, left.strides
    step = step if width > 1 else right.address - left.address
    if (right.dtype, right.strides[0], right.address) != (
        left.dtype,
        pitch,
        left.address + width * step,
    ):
        return None
    return left._replace(shape=(rows, width + 1), strides=(pitch, step))


def on_host(value: object, label: str) -> NDArray[Any]:
    """Return any small array, such as one that the host must check, as a NumPy array."""
    return to_host(to_column(value, label))


def _no_value(name: object) -> DataError:
    return DataError(f"parameter {name!r} has no value; give it one in params")
