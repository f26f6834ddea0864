"""The package's source, which keys the caches of compiled code and from which loops are compiled.

It is read on import, so that it is the code that runs even if the package is then upgraded.
"""

import hashlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ptxexpr.errors import PtxExprError

# There are none in a zip archive. An editor's lock file may be a broken link.
_FILES = sorted(filter(Path.is_file, Path(__file__).parents[1].rglob("*.py")))
TEXTS = {str(path): path.read_bytes() for path in _FILES}
DIGEST = hashlib.sha256(b"\0".join(TEXTS.values()) or os.urandom(32)).digest()


def contains(function: Callable[..., Any]) -> bool:
    """Return whether `DIGEST` covers the file that defines a function."""
    return function.__globals__.get("__file__") in TEXTS


def text_of(function: Callable[..., Any]) -> str:
    """Return the source of a function at the top level of its module, with its decorators."""
    if not contains(function):
        try:
            return inspect.getsource(function)
        except OSError as error:
            problem = (
                f"ptxexpr compiles {function.__name__} from its source, which is not installed"
            )
            raise PtxExprError(f"{problem}; install the package with its .py files") from error
    lines = TEXTS[function.__globals__["__file__"]].decode().splitlines(keepends=True)
    return "".join(inspect.getblock(lines[function.__code__.co_firstlineno - 1 :]))
