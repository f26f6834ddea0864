"""Every form of `params`, as the matrix that the engines take."""

import contextlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.transfer import to_host
from ptxexpr.data.columns import to_column
from ptxexpr.errors import DataError, InputTypeError, PtxExprError
from ptxexpr.options import name_of
from ptxexpr.util.scalars import to_float

# One number for all the formulas, or one for each.
Scalar: TypeAlias = float | NDArray[Any]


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
        on_host(params, "params")
        raise DataError("params has no names; pass a mapping, or declare parameters=[...]")
    values = to_matrix(params, count, parameters)
    if len(values) != 1:
        return dict(zip(parameters, values.T, strict=True))
    return dict(zip(parameters, values[0].tolist(), strict=True))


def to_matrix(
    params: object, count: int, names: Sequence[object], *, or_wider: bool = False
) -> NDArray[Any]:
    """Turn an array of (k,) or (count, k) into one of (1, k) or (count, k)."""
    values, width = on_host(params, "params"), len(names)
    # Rows of a larger population's constants may have more padding.
    padded = or_wider and values.ndim == 2 and len(values) == count and values.shape[1] > width
    if not padded and values.shape not in ((width,), (count, width)):
        each = f" for each of {count} formulas" if count != 1 else ""
        raise DataError(
            f"params has shape {values.shape}, but there are {width} parameter(s){each}"
        )
    if isinstance(params, list | tuple):  # in which the array has made NaN of any None
        for index, value in enumerate(np.array(params, object).flat):
            if value is None and index % values.shape[-1] < width:
                raise _no_value(names[index % values.shape[-1]])
    return values[:, :width] if values.ndim == 2 else values[None]


def to_scalar(value: object, name: str, count: int) -> Scalar:
    if type(value) is float:
        return value
    if value is None:
        raise _no_value(name)
    array = on_host(value, f"parameter {name!r}")
    if array.shape not in ((), (count,)):
        each = f", or one for each of the {count} formulas" if count != 1 else ""
        raise DataError(
            f"parameter {name!r} must be one number{each}; a column belongs in the data"
        )
    return array if array.shape else to_float(array)


def portable(params: object) -> Any:
    """Convert them to plain values and host arrays, for another process."""
    if params is None or not is_named(params):
        return None if params is None else on_host(params, "params")
    given = named_params(params, None, 0)
    for name, value in given.items():
        with contextlib.suppress(PtxExprError):  # it may be anything, if no formula uses it
            given[name] = on_host(value, name)
    return given


def stack(scalars: Sequence[Scalar], free: NDArray[Any] | None, count: int) -> NDArray[np.float64]:
    """Join the named parameters and the `free` ones, in one row if all formulas share them."""
    if not scalars and free is not None and free.dtype == np.float64 and free.flags.carray:
        return free
    shared = all(type(scalar) is float for scalar in scalars) and (free is None or len(free) == 1)
    matrix = np.empty(
        (1 if shared else count, len(scalars) + (0 if free is None else free.shape[1]))
    )
    for index, scalar in enumerate(scalars):
        matrix[:, index] = scalar
    if free is not None:
        matrix[:, len(scalars) :] = free
    return matrix


def on_host(value: object, label: str) -> NDArray[Any]:
    """Return any small array, such as one that the host must check, as a NumPy array."""
    return to_host(to_column(value, label))


def _no_value(name: object) -> DataError:
    return DataError(f"parameter {name!r} has no value; give it one in params")
