"""The package's source, which keys the caches of compiled code and is itself compiled to PTX.

It is read on import, so that it is the code that runs even if the package is then upgraded.
"""

import hashlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

# There are none where only bytecode was installed. An editor's lock file may be a broken link.
_FILES = sorted(filter(Path.is_file, Path(__file__).parents[1].rglob("*.py")))
TEXTS = {str(path): path.read_bytes() for path in _FILES}
DIGEST = hashlib.sha256(b"\0".join(TEXTS.values()) or os.urandom(32)).digest()


def text_of(function: Callable[..., Any]) -> str:
    """Of a function that is defined at the top of its module, with its decorators."""
    if (text := TEXTS.get(function.__globals__["__file__"])) is None:
        return inspect.getsource(function)
    lines = text.decode().splitlines(keepends=True)[function.__code__.co_firstlineno - 1 :]
    return "".join(inspect.getblock(lines))
