"""Builds and loads machine.c, which runs decoded instructions."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

_SOURCE = Path(__file__).with_suffix(".c")
# Each operation must round once, and integers must wrap, as on a GPU.
_FLAGS = "-O1 -shared -fPIC -fvisibility=protected -ffp-contract=off -fwrapv -fno-strict-aliasing"


@functools.cache
def library():
    """Return it loaded. Its calls keep the GIL, so that one launch runs at a time."""
    with tempfile.TemporaryDirectory() as folder:
        path, compiler = Path(folder, "machine.so"), shlex.split(os.environ.get("CC") or "cc")
        subprocess.run([*compiler, *_FLAGS.split(), "-o", path, _SOURCE, "-lm"], check=True)
        loaded = ctypes.PyDLL(path)
    loaded.run.restype = ctypes.c_int64
    return loaded


@functools.cache
def step(name):
    """Return the address of the step with this name, which may be an opcode."""
    return ctypes.cast(library()[name.replace(".", "_")], ctypes.c_void_p).value
