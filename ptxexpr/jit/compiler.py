"""Compiles loops for the host, and calls them.

A loop becomes `void entry(frame, first, stop)`. `jit.frames` describes the frame.
"""

import ctypes
import functools
import operator
import pickle
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ptxexpr.jit import frames, linker, loops
from ptxexpr.jit.builder import Array, Type, Value, leaves, map_leaves
from ptxexpr.jit.llvm_builder import LlvmBuilder
from ptxexpr.jit.pool_runtime import Task
from ptxexpr.jit.translator import Call
from ptxexpr.util import cache, forks, notices, sources

_WORDS = [ctypes.c_int64] * 3
_WITHOUT_GIL = ctypes.CFUNCTYPE(None, *_WORDS)
_WITH_GIL = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
_FINGERPRINT_END = struct.Struct("q")
_IR_TYPES = {Type.INT64: ir.IntType(64), Type.FLOAT64: ir.DoubleType()}
_RESULT_CODES = {Type.BOOL: "q", Type.INT64: "q", Type.FLOAT64: "d"}  # for `struct`


def run(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Call a function as native code, and return what it returns."""
    entry, frame = _prepare(_once, function, arguments)
    entry.call(ctypes.addressof(frame), 0, 0)
    return entry.read_result(frame)


def range_tasks(
    function: Callable[..., Any], ranges: Sequence[tuple[int, int]], arguments: tuple[Any, ...]
) -> tuple[list[Task], object]:
    """Return a loop over each (first, stop) that any thread can run, and their memory."""
    entry, frame = _prepare(_for_range, function, arguments)
    tasks = [Task(entry.address, ctypes.addressof(frame), *map(operator.index, r)) for r in ranges]
    return tasks, (frame, arguments)


def task(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Task, object]:
    """Return a call that any thread can run, and the memory to keep for as long as it may."""
    entry, frame = _prepare(_once, function, arguments)
    return Task(entry.address, ctypes.addressof(frame)), (frame, arguments)


@functools.cache
def with_gil(function: Callable[[int, int, frames.Runtime], None]) -> Callable[[object, Any], None]:
    """Compile a function of `frames`. The result takes a Python object, and a word or a buffer."""
    entry = _compile(_with_words, loops.helper(function), frames.describe((frames.RUNTIME,)))
    frame = (ctypes.c_int64 * frames.FINGERPRINT)(*[0] * frames.ARGUMENTS, *frames.RUNTIME)
    return partial(_WITH_GIL(entry.address), frame)


def compile_emitted(emit: Callable[..., None], parameters: Sequence[Any]) -> int:
    """Return the address of a function of these LLVM types, whose code is `emit(b, *arguments)`."""

    def compile_and_link() -> int:
        module = _Module(_emitted_text(emit, parameters, ir.VoidType()))
        return _link(module.text, lambda: module).address

    return forks.shielded(compile_and_link)


def bind_late(slots: Iterable[int], emit: Callable[..., Any], *types: Any) -> None:
    """Compile a subroutine, and have `call_late` reach it at these slots of the linker's table.

    `types` has a `Type` for each number that it is called with. Anything else is passed to `emit`.
    """
    function = _Import(emit, types)
    address = forks.shielded(lambda: _link(function.key, function.write).address)
    for slot in slots:
        linker.LATE_TABLE[slot] = address


def call_late(b: Any, slot: Any, returns: Any, *arguments: Any) -> Any:
    """Emit a call of what `bind_late` must have put at `slot` by the time it runs."""
    function = ir.FunctionType(returns, [x.type for x in arguments]).as_pointer()
    table = ir.GlobalVariable(b.module, slot.type, linker.LATE_SYMBOL)
    return b.call(b.inttoptr(b.load(b.gep(table, [slot])), function), arguments)


# Calls


class _Entry(NamedTuple):
    address: int
    call: Callable[[int, int, int], None]
    read_result: Callable[[Any], Any]  # from the frame


# By driver, function and fingerprint. A fingerprint holds the addresses of classes, which the
# entry keeps alive so that no other class takes their place.
_entries: dict[tuple[object, object, bytes], tuple[_Entry, object]] = {}


def _once(first: int, stop: int, function: Any, arguments: Any) -> Any:
    return function(*arguments)


def _for_range(first: int, stop: int, function: Any, arguments: Any) -> None:
    for i in range(first, stop):
        function(i, *arguments)


def _with_words(first: int, second: int, function: Any, arguments: Any) -> None:
    function(first, second, *arguments)


def _prepare(driver: Any, function: Any, arguments: tuple[Any, ...]) -> tuple[_Entry, Any]:
    """Return the code for these arguments' types, and a frame that holds the arguments."""
    with_gil(frames.flatten)(arguments, frame := frames.Frame())
    [end] = _FINGERPRINT_END.unpack_from(frame)
    if not end:
        raise TypeError(f"{function.__name__} has more arguments than a frame holds")
    key = driver, function, frame[8 * frames.FINGERPRINT : end]
    if (found := _entries.get(key)) is None:
        entry = _compile(driver, function, frames.describe(arguments))
        found = _entries[key] = entry, map_leaves(type, arguments)
    return found[0], frame


def _result_reader(types: Any) -> Callable[[Any], Any]:
    if types is None:
        return lambda _: None
    codes = [_RESULT_CODES[of] for of in leaves(types)]
    unpack = partial(struct.Struct("".join(codes)).unpack_from, offset=8 * frames.RESULTS)

    def read(frame: Any) -> Any:
        numbers = iter(unpack(frame))
        return map_leaves(
            lambda of: bool(next(numbers)) if of is Type.BOOL else next(numbers), types
        )

    return read


# Compiling


class _Import(NamedTuple):
    """A subroutine, for arguments that are `Type`s of numbers and dtypes of arrays."""

    emit: Callable[..., Any]
    types: tuple[Any, ...]

    @property
    def key(self) -> object:
        return self.emit.__module__, self.emit.__qualname__, self.types

    def write(self) -> "_Module":
        def emit(b: Any, *parameters: Any) -> Any:
            values = iter(parameters)
            arguments = map_leaves(lambda of: next(values) if type(of) is Type else of, self.types)
            return self.emit(b, *arguments)

        parameters = [_IR_TYPES[of] for of in leaves(self.types) if type(of) is Type]
        returns = ir.DoubleType() if loops.SUBROUTINES[self.emit] else ir.VoidType()
        return _Module(_emitted_text(emit, parameters, returns))


class _Module(NamedTuple):
    text: str
    imports: tuple[_Import, ...] = ()
    result: Any = None  # a `Type`, or a tuple of them, if the entry leaves a result in its frame


class _Linked(NamedTuple):
    address: int
    result: Any


_linked: dict[str, _Linked] = {}  # by symbol


def _compile(driver: Any, function: Any, types: tuple[Any, ...]) -> _Entry:
    write = partial(_translate, driver, function, types)

    def compile_and_link() -> _Entry:
        if sources.contains(function):
            linked = _link((driver.__name__, function.__module__, function.__name__, types), write)
        else:  # the package's digest does not cover its source
            module = write()
            linked = _link((module.text, module.result), lambda: module)
        return _Entry(linked.address, _WITHOUT_GIL(linked.address), _result_reader(linked.result))

    return forks.shielded(compile_and_link)


def _link(key: object, write: Callable[[], _Module]) -> _Linked:
    """Load a module and its imports. If the disk cache has it, not even its text is written."""

    def build() -> bytes:
        with notices.compiling():
            text, imports, result = write()
            return pickle.dumps((linker.assemble(text, symbol), imports, result))

    if (symbol := linker.symbol_for(key)) not in _linked:
        entry = cache.cached((symbol, sources.DIGEST, linker.host()), build, cache.HOST_CODE)
        code, imports, result = pickle.loads(entry)
        for each in imports:
            _link(each.key, each.write)
        _linked[symbol] = _Linked(linker.load(code, symbol), result)
    return _linked[symbol]


def _translate(driver: Any, function: Any, types: tuple[Any, ...]) -> _Module:
    k, imports = LlvmBuilder(), list[_Import]()

    def call_subroutine(emit: Callable[..., Any], call: Call, *given: Any) -> Value | None:
        arguments = map_leaves(lambda x: x.dtype if type(x) is Array else call.number(x), given)
        imported = _Import(emit, map_leaves(lambda x: x.type if type(x) is Value else x, arguments))
        imports.append(imported)
        numbers = [x for x in leaves(arguments) if type(x) is Value]
        returns = np.dtype(np.float64) if loops.SUBROUTINES[emit] else None
        return k.call(linker.symbol_for(imported.key), numbers, returns)

    def call_address(call: Call, address: Any, returns: Any, *given: Any) -> Value | None:
        numbers = list(map(call.number, given))
        return k.call(call.number(address), numbers, None if returns is None else np.dtype(returns))

    intrinsics: dict[object, Callable[..., Any]] = {
        loops.address: lambda _, array: k.address(array),
        loops.pointer: lambda call, address, of: k.pointer(call.number(address), np.dtype(of)),
        loops.call: call_address,
        loops.atomic_add: lambda call, x, i, n: k.atomic_add(call.element(x, i), call.number(n)),
        **{emit: partial(call_subroutine, emit) for emit in loops.SUBROUTINES},
    }
    call = Call(k, driver, intrinsics)
    if (result := call.run(k.first, k.second, function, frames.receive(k, types))) is None:
        return _Module(k.finish(), tuple(imports))
    for word, value in enumerate(leaves(result), frames.RESULTS):
        if word >= frames.ARGUMENTS or type(value) is not Value or value.type not in _RESULT_CODES:
            raise TypeError(f"{function.__name__} may only return a few numbers")
        number = call.number(value)
        k.assign(k.argument(word, number.type), number)
    return _Module(k.finish(), tuple(imports), map_leaves(lambda value: value.type, result))


def _emitted_text(emit: Callable[..., Any], parameters: Sequence[Any], returns: Any) -> str:
    function = ir.Function(ir.Module(), ir.FunctionType(returns, parameters), linker.ENTRY)
    function.attributes.add("nounwind")
    b = ir.IRBuilder(function.append_basic_block())
    if (result := emit(b, *function.args)) is None:
        b.ret_void()
    else:
        b.ret(result)
    return str(function.module)
