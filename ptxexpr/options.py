"""Checks the keyword arguments that the public functions share."""

import re
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from ptxexpr.errors import InputTypeError, OptionError
from ptxexpr.ops.machine import FORMATS, Format
from ptxexpr.util.progress import SILENT, Progress
from ptxexpr.util.scalars import is_real, to_float

Engine: TypeAlias = Literal["auto", "compiled", "interpreted"]
Parameters: TypeAlias = tuple[str, ...] | Literal["constants", "free"] | None
Names: TypeAlias = Iterable[Any] | None  # strings or sympy symbols

_LARGEST_COUNT = 10**9
_ENGINES = get_args(Engine)
_DEVICE = re.compile(r"cuda(?::([0-9]{1,4}))?")


class DeviceSpec(NamedTuple):
    kind: Literal["cpu", "cuda"]
    ordinal: int | None = None

    def __str__(self) -> str:
        return self.kind if self.ordinal is None else f"{self.kind}:{self.ordinal}"


class Settings(NamedTuple):
    """Holds the checked keywords that say how to run."""

    format: Format | None
    device: DeviceSpec | None
    engine: Engine
    fast: bool
    budget: int | None = None
    progress: Progress = SILENT

    @staticmethod
    def of(
        dtype: object, device: object, engine: Engine = "auto", fast_math: object = False
    ) -> "Settings":
        fast = check_flag(fast_math, "fast_math")
        return Settings(check_dtype(dtype), check_device(device), check_engine(engine), fast)


def is_torch(value: object, kind: str) -> bool:
    """Tell whether it is of this class of PyTorch's, without importing that."""
    return isinstance(value, getattr(sys.modules.get("torch"), kind, ()))


def to_dtype(dtype: Any) -> np.dtype[Any]:
    """Do as `np.dtype`, but take PyTorch's dtypes too."""
    return np.dtype(str(dtype).removeprefix("torch.") if is_torch(dtype, "dtype") else dtype)


def check_device(device: Any) -> DeviceSpec | None:
    if device is None:
        return None
    if is_torch(device, "device"):
        device = "cpu" if device.type == "cpu" else str(device)
    if isinstance(device, str):
        if device == "cpu":
            return DeviceSpec("cpu")
        if match := _DEVICE.fullmatch(device):
            return DeviceSpec("cuda", int(match[1]) if match[1] else None)
    raise OptionError(f"device must be None, 'cpu', 'cuda' or such as 'cuda:1', not {device!r}")


def check_engine(engine: Engine) -> Engine:
    if not (isinstance(engine, str) and engine in _ENGINES):
        raise OptionError(f"engine must be one of {', '.join(map(repr, _ENGINES))}, not {engine!r}")
    return engine


def check_flag(value: object, keyword: str) -> bool:
    if value is True or value is False:
        return value
    if not isinstance(value, np.bool_):
        raise OptionError(f"{keyword} must be True or False, not {value!r}")
    return bool(value)


def check_count(value: object, keyword: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise OptionError(f"{keyword} must be an integer, not {value!r}")
    if not 0 <= value <= _LARGEST_COUNT:
        raise OptionError(f"{keyword} must be from 0 to {_LARGEST_COUNT:,}, not {value}")
    return int(value)


def check_budget(budget: object) -> int | None:
    if budget is None:
        return None
    if isinstance(budget, bool) or not (is_real(budget) and 1 <= to_float(budget) < 2**63):
        raise OptionError(f"memory_budget must be a number of bytes, such as 2e9, not {budget!r}")
    return int(to_float(budget))


def check_parameters(parameters: object) -> Parameters:
    if isinstance(parameters, str) and parameters in ("constants", "free"):
        return "constants" if parameters == "constants" else "free"
    return check_names(parameters, "parameters")


def check_dtype(dtype: Any) -> Format | None:
    try:
        return None if dtype is None else FORMATS[to_dtype(dtype)]
    except (KeyError, SyntaxError, TypeError, ValueError):
        raise OptionError(f"dtype must be 'float32' or 'float64', not {dtype!r}") from None


def name_of(key: object) -> str | None:
    """Return the name that a string or a sympy symbol stands for, or else None."""
    if isinstance(key, str):
        return str.__str__(key)
    is_named = getattr(key, "is_Symbol", False) or getattr(key, "is_Indexed", False)
    name = getattr(key, "name", None) if is_named else None
    return name if isinstance(name, str) else None


def check_names(names: object, keyword: str) -> tuple[str, ...] | None:
    """Check `variables` or `parameters`: distinct names, in an order that the caller chose."""
    if names is None:
        return None
    if isinstance(names, str | set | frozenset) or not isinstance(names, Iterable):
        kind = type(names).__name__
        raise InputTypeError(f"{keyword} must be a list of names, in order, not a {kind}")
    checked = []
    for key in names:
        if (name := name_of(key)) is None:
            raise InputTypeError(
                f"{keyword} must hold strings or symbols, not a {type(key).__name__}"
            )
        checked.append(name)
    if len(set(checked)) < len(checked):
        raise OptionError(
            f"{keyword} names {Counter(checked).most_common(1)[0][0]!r} more than once"
        )
    return tuple(checked)
