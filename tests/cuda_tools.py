"""Keeps the outputs of NVRTC and nvJitLink between runs, as ccache does a C compiler's.

A key has all of a tool's inputs and the versions of NVIDIA's packages, and no failure is kept.
The package's own caches start empty all the same, so it writes each kernel again in every run.
"""

import functools
import importlib.metadata
import zlib
from pathlib import Path

from ptxexpr.cuda import nvrtc
from ptxexpr.util import cache

FOLDER = Path(__file__).parent.parent / "build" / "cuda-tools"


@functools.cache
def _versions():
    names = {each.name or "" for each in importlib.metadata.distributions()}
    ours = sorted(name for name in names if name.startswith(("nvidia", "cuda")))
    return nvrtc.version(), [(name, importlib.metadata.version(name)) for name in ours]


def kept(tool):
    """Wrap a function that returns bytes, and depends only on its arguments and its own file."""
    source = Path(tool.__code__.co_filename).read_bytes()

    def call(*arguments):
        key = _versions(), source, arguments
        output = cache.cached(key, lambda: zlib.compress(tool(*arguments), 1), str(FOLDER))
        return zlib.decompress(output)

    return call
