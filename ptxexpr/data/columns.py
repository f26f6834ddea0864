"""Convert a column from any supported library to an array of reals, without modifying it."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.ma  # NumPy would import it in mid-call, where a fork or Ctrl-C can cut that short
from numpy.typing import NDArray

from ptxexpr.cuda.interop import borrow
from ptxexpr.errors import InputTypeError, PtxExprError
from ptxexpr.util.scalars import is_real, to_float
from ptxexpr.util.strided import Array, View

_REAL_KINDS = "fiub"
_MAX_DIMENSIONS = 64  # NumPy's limit
# By NumPy's `dtype.kind`, the end of the message "... holds ...".
_DTYPE_ERRORS = {
    "c": "complex numbers; pass its .real or its .imag",
    "U": "text; convert it to numbers first",
    "S": "text; convert it to numbers first",
    "T": "text; convert it to numbers first",
    "M": "dates; convert it to numbers, such as seconds since a start",
    "m": "durations; divide it by a unit of time first",
}


def to_array(value: Any, label: str) -> Array:
    """Convert to a NumPy array or a device view, of any dtype. `label` names it in errors."""
    if type(value) is np.ndarray or type(value) is View:
        return value
    if (view := borrow(value, label)) is not None:
        return view
    if _is_masked(value):
        raise InputTypeError(f"{label} is a masked array; pass its .filled(np.nan) instead")
    try:
        return _to_numpy(value)
    except (PtxExprError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own
        raise InputTypeError(f"{label} cannot be read as an array: {error}") from error


def to_column(value: Any, label: str) -> Array:
    """Convert to an array of real numbers. A missing element (None, null, NA) becomes NaN."""
    if value is None:
        raise InputTypeError(f"{label} is None")
    array = to_array(value, label)
    if array.dtype.kind in _REAL_KINDS:
        return array
    if isinstance(array, np.ndarray) and array.dtype.kind == "O":
        return _from_objects(array, label)
    contents = _DTYPE_ERRORS.get(array.dtype.kind, f"{array.dtype}, and not real numbers")
    raise InputTypeError(f"{label} holds {contents}")


def is_dask(value: object) -> bool:
    """Return whether this is a Dask array, frame or series."""
    return type(value).__module__.startswith("dask") and hasattr(type(value), "to_delayed")


def holds_dask(data: object) -> bool:
    if "dask" not in sys.modules:
        return False
    return any(map(is_dask, data.values() if isinstance(data, Mapping) else [data]))


def _is_masked(value: object) -> bool:
    """Return whether this is a masked array, or nested lists with one, whose mask NumPy drops."""
    level = [value]
    for _ in range(_MAX_DIMENSIONS):
        kinds = set(map(type, level))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
            return True
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            break
        level = [item for each in level if isinstance(each, list | tuple) for item in each]
    return False


def _to_numpy(value: Any) -> NDArray[Any]:
    """Call `np.asarray`, after working around the cases in which it mishandles nulls."""
    dtype = getattr(value, "dtype", None)
    if hasattr(dtype, "pyarrow_dtype"):  # a pandas column backed by Arrow
        value = getattr(value, "array", value).__arrow_array__()
    elif (plain := getattr(dtype, "numpy_dtype", None)) is not None:  # a nullable pandas dtype
        value = value.to_numpy(dtype="f4" if plain == "f4" else "f8", na_value=np.nan)
    elif getattr(dtype, "is_integer", bool)():  # polars turns small integers with nulls to float32
        value = value.cast(float)
    # Decode an Arrow dictionary array, or its nulls would be looked up as indices.
    if hasattr(getattr(value, "type", None), "index_type"):
        value = value.cast(value.type.value_type)
    return np.asarray(value)


def _from_objects(array: NDArray[Any], label: str) -> NDArray[np.float64]:
    numbers = np.full(array.size, np.nan)
    for i, element in enumerate(array.flat):
        if is_real(element):
            numbers[i] = to_float(element)
        elif element is not None and type(element).__name__ != "NAType":
            kind = "T" if isinstance(element, str | bytes) else "c" * isinstance(element, complex)
            contents = _DTYPE_ERRORS.get(kind, f"a {type(element).__name__}, and not real numbers")
            raise InputTypeError(f"{label} holds {contents}")
    return numbers.reshape(array.shape)
