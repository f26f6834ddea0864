"""Recognise real scalars of any library, and convert them to floats."""

import decimal
import math
import numbers
from typing import Any

import numpy as np


def is_real(value: object) -> bool:
    """Return whether this is one real number: Python, NumPy, sympy, Fraction or Decimal."""
    if isinstance(value, numbers.Real | decimal.Decimal | np.bool_):
        return not isinstance(value, np.timedelta64)  # NumPy registers timedelta64 as an integer
    return getattr(value, "is_number", None) is True and bool(getattr(value, "is_extended_real", 0))


def to_float(value: Any) -> float:
    """Return the nearest float, which is ±inf for an integer or a fraction beyond float64."""
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    except ValueError:  # a Decimal's signalling NaN
        return math.nan
