"""Wrap every pickled object's state in an envelope, with a format version and a checksum.

Format 1, of release 0.1.0, was the object's state itself. From format 2 on, that state is pickled
separately, so that its bytes are checked before they are unpickled.
"""

import pickle
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ptxexpr.errors import FormulaError, PtxExprError

FORMAT = 2
_PROTOCOL = 4  # with this protocol, even read-only NumPy arrays load as writable
# The modules that pickles of format 1 name, and that have moved since.
_FORMAT_1_MODULES = "data.dataset", "dialect", "population", "solver"


def register(package: str, *classes: type) -> None:
    """Make pickles refer to these classes by the package's name, so that modules can move.

    Also alias the module names that format 1 used to the package.
    """
    for each in classes:
        each.__module__ = package
    for module in _FORMAT_1_MODULES:
        sys.modules[f"{package}.{module}"] = sys.modules[package]


def seal(state: dict[str, Any]) -> dict[str, Any]:
    """Wrap an object's state, for `__getstate__`."""
    data = pickle.dumps(state, _PROTOCOL)
    # If the opcode that closes this dict is damaged, pickle returns the dict's last value. So that
    # value must not be one that could pass for a formula.
    return {"version": FORMAT, "crc32": zlib.crc32(data), "state": data}


@contextmanager
def unsealed(envelope: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Check an envelope of any format, and yield its state, for `__setstate__`.

    Errors that a malformed state causes inside the block are reported as a damaged pickle.
    """
    try:
        check_format(version := envelope.get("version", 1))
        if version > 1 and zlib.crc32(envelope["state"]) != envelope["crc32"]:
            raise unreadable("its checksum does not match")
        yield pickle.loads(envelope["state"]) if version > 1 else envelope
    except PtxExprError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise unreadable(f"{type(error).__name__}: {error}") from error


def check_format(version: int) -> None:
    if not 1 <= version <= FORMAT:
        raise unreadable(f"it has format {version}")


def unreadable(reason: str) -> FormulaError:
    return FormulaError(f"this pickle is damaged, or was stored by a newer ptxexpr: {reason}")
