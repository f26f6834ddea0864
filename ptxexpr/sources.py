"""A digest of the package's source, under which compiled code is cached.

It is taken on import, so that it is of the code that runs even if the package is then upgraded.
"""

import hashlib
import os
from pathlib import Path


def _digest() -> bytes:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(b"\0".join(sources) or os.urandom(32)).digest()


DIGEST = _digest()
