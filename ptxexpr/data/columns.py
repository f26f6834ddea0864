"""One column, from whatever holds it to an array of real numbers. Nothing is ever modified."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda.interop import borrow
from ptxexpr.errors import InputTypeError, PtxExprError
from ptxexpr.util.scalars import is_real, to_float
from ptxexpr.util.strided import Array, View

_REAL_KINDS = "fiub"
_MOST_DIMENSIONS = 64  # NumPy's limit
_REFUSALS = {
    "c": "complex numbers; pass its .real or its .imag",
    "U": "text; convert it to numbers first",
    "S": "text; convert it to numbers first",
    "T": "text; convert it to numbers first",
    "M": "dates; convert it to numbers, such as seconds since a start",
    "m": "durations; divide it by a unit of time first",
}


def to_array(value: Any, label: str) -> Array:
    """Any array as a NumPy array or a device view, whatever its elements are."""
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
    """An array of real numbers. A missing element (None, null, NA) becomes NaN."""
    if value is None:
        raise InputTypeError(f"{label} is None")
    array = to_array(value, label)
    if array.dtype.kind in _REAL_KINDS:
        return array
    if isinstance(array, np.ndarray) and array.dtype.kind == "O":
        return _from_objects(array, label)
    held = _REFUSALS.get(array.dtype.kind, f"{array.dtype}, and not real numbers")
    raise InputTypeError(f"{label} holds {held}")


def is_dask(value: object) -> bool:
    """An array, a frame or a series."""
    return type(value).__module__.startswith("dask") and hasattr(type(value), "to_delayed")


def holds_dask(data: object) -> bool:
    if "dask" not in sys.modules:
        return False
    return any(map(is_dask, data.values() if isinstance(data, Mapping) else [data]))


def _is_masked(value: object) -> bool:
    """Also inside nested lists, where NumPy would drop the masks."""
    level = [value]
    for _ in range(_MOST_DIMENSIONS):
        kinds = set(map(type, level))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
            return True
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            break
        level = [item for each in level if isinstance(each, list | tuple) for item in each]
    return False


def _to_numpy(value: Any) -> NDArray[Any]:
    """`np.asarray`, after mending the ways in which it mishandles nulls."""
    dtype = getattr(value, "dtype", None)
    if hasattr(dtype, "pyarrow_dtype"):  # pandas, over Arrow
        value = getattr(value, "array", value).__arrow_array__()
    elif (plain := getattr(dtype, "numpy_dtype", None)) is not None:  # pandas, nullable
        value = value.to_numpy(dtype="f4" if plain == "f4" else "f8", na_value=np.nan)
    elif getattr(dtype, "is_integer", bool)():  # polars would make small ones with a null float32
        value = value.cast(float)
    if hasattr(getattr(value, "type", None), "index_type"):  # Arrow would look a null up
        value = value.cast(value.type.value_type)
    return np.asarray(value)


def _from_objects(array: NDArray[Any], label: str) -> NDArray[np.float64]:
    numbers = np.full(array.size, np.nan)
    for i, element in enumerate(array.flat):
        if is_real(element):
            numbers[i] = to_float(element)
        elif element is not None and type(element).__name__ != "NAType":
            kind = "T" if isinstance(element, str | bytes) else "c" * isinstance(element, complex)
            held = _REFUSALS.get(kind, f"a {type(element).__name__}, and not real numbers")
            raise InputTypeError(f"{label} holds {held}")
    return numbers.reshape(array.shape)
