"""The envelope of every pickled object: its format's number, and a checksum.

Format 1, of release 0.1.0, was the object's state itself. From format 2 on, that state is pickled
on its own, so that its bytes are checked before anything is made from them.
"""

import pickle
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ptxexpr.errors import FormulaError, PtxExprError

FORMAT = 2
_PROTOCOL = 4  # under which NumPy's arrays come back writable, whatever they were
# The modules that pickles of format 1 name, and that have moved since.
_FORMAT_1_MODULES = "data.dataset", "dialect", "population", "solver"


def register(package: str, *classes: type) -> None:
    """Have pickles find these classes in the package itself, whose name never changes."""
    for each in classes:
        each.__module__ = package
    for module in _FORMAT_1_MODULES:
        sys.modules[f"{package}.{module}"] = sys.modules[package]


def seal(state: dict[str, Any]) -> dict[str, Any]:
    """Wrap an object's state, for `__getstate__`."""
    data = pickle.dumps(state, _PROTOCOL)
    # A damaged closing opcode makes pickle return the last value, which must pass for no formula.
    return {"version": FORMAT, "crc32": zlib.crc32(data), "state": data}


@contextmanager
def unsealed(envelope: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Give the state, of any format, to `__setstate__`. A malformed one is reported as damaged."""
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
