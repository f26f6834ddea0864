"""One column, from whatever holds it to an array of real numbers. Nothing is ever modified."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda.interop import borrow
from ptxexpr.errors import InputTypeError, PtxExprError
from ptxexpr.scalars import is_real, to_float
from ptxexpr.strided import Array, View

_REAL_KINDS = "fiub"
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
    if isinstance(value, np.ma.MaskedArray):
        raise InputTypeError(f"{label} is a masked array; pass its .filled(np.nan) instead")
    try:
        return _to_numpy(value)
    except PtxExprError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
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


def _to_numpy(value: Any) -> NDArray[Any]:
    # pandas' nullable and Arrow-backed columns name the NumPy type that they stand for.
    plain = getattr(getattr(value, "dtype", None), "numpy_dtype", None)
    if plain is not None and plain.kind in _REAL_KINDS:
        dtype = np.float32 if plain == np.float32 else np.float64
        value = value.to_numpy(dtype=dtype, na_value=np.nan)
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
