"""Compiles a loop with Numba, through its cache on disk where that works."""

import contextlib
import functools
import hashlib
import inspect
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import lower_builtin, register_jitable, type_callable

from ptxexpr import forks
from ptxexpr.jit.loops import HELPERS

# Loops allocate nothing, so they can do without counting references to their arrays.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_registered: set[object] = set()
forks.LOCKS.append(global_compiler_lock)  # which the program's own use of Numba also takes


def compile_for(function: Any, arguments: Sequence[object]) -> Callable[..., Any]:
    """`function` as native code that releases the GIL, for arguments of these types only."""
    with forks.SETUP, global_compiler_lock:
        return _compile(function, tuple(map(numba.typeof, arguments)))


@functools.cache
def _compile(function: Any, signature: tuple[Any, ...]) -> Callable[..., Any]:
    for each in HELPERS.keys() - _registered:
        _register(each, HELPERS[each])
    # Numba notices changes to the function's own file only, and two processes that add different
    # signatures to one entry can mix them up. So each version and signature gets its own name.
    digest = hashlib.sha256(_sources() + repr(signature).encode()).hexdigest()[:24]
    named = types.FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{digest}"
    jit = functools.partial(numba.njit, [signature], nogil=True, **_OPTIONS)
    try:
        compiled: Callable[..., Any] = jit(cache=True)(named)
    except Exception:  # a cache that is damaged, or has nowhere to go, fails in many ways
        with contextlib.suppress(Exception):
            FunctionCache(named).flush()  # so that the next process starts a sound one
        compiled = jit(cache=False)(named)
    return compiled


def _register(function: Callable[..., Any], emit: Callable[..., Any] | None) -> None:
    _registered.add(function)
    if emit is None:
        # Not Numba's inline="always": it drops stores through a raw pointer as dead code.
        register_jitable(forceinline=True, **_OPTIONS)(function)
        return

    def typer(*_: Any) -> Any:
        return numba.float64

    typer.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    type_callable(function)(lambda _: typer)
    lower_builtin(function, numba.types.VarArg(numba.types.Any))(
        lambda _, builder, __, arguments: emit(builder, *arguments)
    )


@functools.cache
def _sources() -> bytes:
    """A digest of all that native code is generated from."""
    package = Path(__file__).parent.parent
    layers = "ops", "jit", "frontend", "passes", "cpu"
    files = [package / "ir.py", *(f for name in layers for f in (package / name).glob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).digest()
