"""Runs the loops' own source in Python, as a reference for their compiler."""

import ctypes
import functools
import operator
import struct
import sys
import types

import numpy as np

from ptxexpr.jit.builder import map_leaves
from ptxexpr.jit.loops import HELPERS, Loop, address, call
from ptxexpr.ops.double_double import LoopMachine
from ptxexpr.passes import const_fold

_OPERATORS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": np.divide,
    "neg": operator.neg,
    "abs": abs,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.not_,
    "where": lambda flag, yes, no: yes if flag else no,
}
_BIT_OPERATORS = {
    "to_bits": lambda x: struct.unpack("Q", struct.pack("d", x))[0],
    "to_real": lambda x: struct.unpack("d", struct.pack("Q", x))[0],
    "add": lambda a, b: (a + b) % 2**64,
    "sub": lambda a, b: (a - b) % 2**64,
    "and": operator.and_,
    "xor": operator.xor,
    "shl": lambda x, count: (x << count) % 2**64,
    "shr": operator.rshift,
    "test": lambda x, mask: bool(x & mask),
}


@functools.cache
def _c_function(name, arity):
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    return ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_double] * arity)((name, library))


class _Folder(LoopMachine):
    def constant(self, value):
        return float(value)

    def primitive(self, name, *operands):
        return _OPERATORS[name](*operands) if name in _OPERATORS else self.library(name, *operands)

    def library(self, name, *operands):
        return _c_function(name, len(operands))(*operands)

    def integer(self, value):
        return value

    def bit_primitive(self, name, *operands):
        return _BIT_OPERATORS[name](*operands)

    def repeat(self, condition, step, state):
        while condition(state):
            state = step(state)
        return state

    def slow_path(self, flag, slow, fast):
        return slow() if flag else fast


def _fold(code, *operands):
    with np.errstate(all="ignore"):
        return float(const_fold.fold_on(_Folder(), code, operands))


def _call(function, returns, *arguments):
    """Call a C function of integers that returns a double."""
    assert returns is np.float64
    words = [ctypes.c_int64] * len(arguments)
    return ctypes.CFUNCTYPE(ctypes.c_double, *words)(function)(*arguments)


class _Array:
    """Gives Python's own numbers. Unlike compiled code, it checks every index."""

    def __init__(self, array):
        self._array, self._data, self.address = array, array.data, array.ctypes.data

    def __len__(self):
        return len(self._data)

    def __getitem__(self, index):
        if type(index) is slice:
            assert 0 <= index.start <= len(self)
            return _Array(self._array[index])
        assert (min(index) if type(index) is tuple else index) >= 0
        is_row = type(index) is not tuple and self._array.ndim > 1
        return _Array(self._array[index]) if is_row else self._data[index]

    def __setitem__(self, index, value):
        assert (min(index) if type(index) is tuple else index) >= 0
        self._data[index] = value


_scopes = {}
_INTRINSICS = {const_fold.fold: _fold, call: _call, address: operator.attrgetter("address")}


def _in_python(function):
    """Return a copy of a function that calls `_INTRINSICS`, as do the helpers that it calls."""
    if (scope := _scopes.get(function.__module__)) is None:
        scope = _scopes[function.__module__] = dict(function.__globals__)
        for name, value in function.__globals__.items():
            if isinstance(value, types.FunctionType) and value in _INTRINSICS:
                scope[name] = _INTRINSICS[value]
            elif isinstance(value, types.FunctionType) and value in HELPERS:
                scope[name] = _in_python(value)
    return types.FunctionType(function.__code__, scope)


def install(monkeypatch):
    """Have Python run every `Loop` that is called, or given items."""

    def run(loop, *arguments):
        checked = map_leaves(lambda x: _Array(x) if isinstance(x, np.ndarray) else x, arguments)
        return _in_python(loop.function)(*checked)

    def each(loop, items, prepare):
        calls = list(map(prepare, items))
        for prepared in calls:
            run(loop, *prepared)
        return calls

    monkeypatch.setattr(Loop, "__call__", run)
    monkeypatch.setattr(Loop, "each", each)
