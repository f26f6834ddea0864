"""Compiles a loop with Numba, through its cache on disk where that works."""

import contextlib
import functools
import hashlib
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, register_jitable, type_callable

from ptxexpr.jit.crew import Task
from ptxexpr.jit.loops import HELPERS
from ptxexpr.util import forks, sources
from ptxexpr.util.strided import address_of

# Loops allocate nothing, so they can do without counting references to their arrays.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_registered: set[object] = set()
_emitted: list[object] = []  # which own their code
forks.LOCKS.append(global_compiler_lock)  # which the program's own use of Numba also takes


def compile_for(function: Any, arguments: Sequence[object]) -> Callable[..., Any]:
    """`function` as native code that releases the GIL, for arguments of these types only."""
    with forks.setup(), global_compiler_lock:
        return _compile(function, tuple(map(numba.typeof, arguments)))


def compile_task(function: Any, arguments: tuple[object, ...]) -> Callable[[Any], tuple[Task, Any]]:
    """Gives what makes a call with such arguments a `Task`, and the memory that it must keep."""
    with forks.setup(), global_compiler_lock:
        return _compile_task(function, numba.typeof(arguments))


def compile_emitted(emit: Callable[..., None], parameters: Sequence[Any]) -> int:
    """The address of a function of these LLVM types, whose code is `emit(builder, *arguments)`."""
    with forks.setup(), global_compiler_lock:
        name = f"ptxexpr_emitted_{len(_emitted)}"
        _emitted.append(library := cpu_target.target_context.codegen().create_library(name))
        module = library.create_ir_module(name)
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
        emit(b := ir.IRBuilder(function.append_basic_block()), *function.args)
        b.ret_void()
        library.add_ir_module(module)
        return int(library.get_pointer_to_function(name))


@functools.cache
def _compile(function: Any, signature: tuple[Any, ...]) -> Callable[..., Any]:
    jit = functools.partial(numba.njit, [signature], nogil=True, no_cfunc_wrapper=True, **_OPTIONS)
    compiled: Callable[..., Any] = _cached(jit, function, signature, function.__globals__)
    return compiled


@functools.cache
def _compile_task(function: Any, kind: Any) -> Callable[[Any], tuple[Task, Any]]:
    """The arguments cross to the task's thread as the bytes of their native tuple."""
    _register(function, None)
    context, word = cpu_target.target_context, numba.int64
    native = context.get_value_type(kind)

    @intrinsic  # type: ignore[untyped-decorator]
    def load(_: Any, address: Any) -> Any:
        return kind(word), lambda _, b, __, values: b.load(b.inttoptr(*values, native.as_pointer()))

    scope = {"__name__": __name__, "_load": load, "_function": function}
    jit = functools.partial(numba.cfunc, numba.void(word, word, word), **_OPTIONS)
    entry, store = (
        _cached(jit, _entry, (function.__qualname__, kind), scope),
        _compile(_put, (word, kind)),
    )
    words = -(-context.get_abi_sizeof(native) // 8)

    def make(arguments: tuple[object, ...]) -> tuple[Task, Any]:
        memory = np.empty(words, np.int64)
        store(address := address_of(memory), arguments)
        return Task(entry.address, address), (memory, arguments, entry)

    return make


def _entry(address: int, _: int, __: int) -> None:
    _function(*_load(address))  # type: ignore[name-defined]  # noqa: F821


def _put(address: int, arguments: Any) -> None:
    _store(address, arguments)


@intrinsic  # type: ignore[untyped-decorator]
def _store(_: Any, address: Any, arguments: Any) -> Any:
    def emit(_: Any, b: Any, __: Any, values: Any) -> None:
        b.store(values[1], b.inttoptr(values[0], values[1].type.as_pointer()))

    return numba.void(address, arguments), emit


def _cached(jit: Callable[..., Any], function: Any, variant: object, scope: dict[str, Any]) -> Any:
    for each in HELPERS.keys() - _registered:
        _register(each, HELPERS[each])
    # Numba notices changes to the function's own file only, and two processes that add different
    # signatures to one entry can mix them up. So each version and variant gets its own name.
    digest = hashlib.sha256(sources.DIGEST + repr(variant).encode()).hexdigest()[:24]
    named = types.FunctionType(function.__code__, scope)
    named.__qualname__ = f"{function.__name__}_{digest}"
    try:
        return jit(cache=True)(named)
    except Exception:  # a cache that is damaged, or has nowhere to go, fails in many ways
        with contextlib.suppress(Exception):
            FunctionCache(named).flush()  # so that the next process starts a sound one
        return jit(cache=False)(named)


def _register(function: Callable[..., Any], emit: Callable[..., Any] | None) -> None:
    _registered.add(function)
    if emit is None:
        # Not Numba's inline="always": it drops stores through a raw pointer as dead code.
        register_jitable(forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
        return

    def typer(*_: Any) -> Any:
        return numba.float64

    typer.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    type_callable(function)(lambda _: typer)
    lower_builtin(function, numba.types.VarArg(numba.types.Any))(
        lambda _, builder, __, arguments: emit(builder, *arguments)
    )
