"""How arguments get from Python to a compiled loop: in a frame of 64-bit words.

A number takes one word. An array takes its address, and then its length along each axis. Reading
those in Python takes over a microsecond an array, so `flatten`, itself a loop, reads the objects.
It also writes a fingerprint of everything that `describe` looks at. So `describe` checks the first
call with each fingerprint, and no code runs on arguments that it was not compiled for.
"""

import ctypes
import itertools
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.jit.builder import Array, Type, Value, map_leaves
from ptxexpr.jit.llvm_builder import LlvmBuilder
from ptxexpr.jit.loops import call, helper, pointer

# The parts of a frame, by their first words. Word 0 is the end of the fingerprint, in bytes.
RESULTS, ARGUMENTS, FINGERPRINT, _STACK, _END = 1, 8, 512, 1024, 1152
Frame: Any = ctypes.c_char * (8 * _END)

_DTYPES = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "f4", "f8"]))

# In CPython's ABI every object has a header, which ends with its type.
_HEADER_BYTES = object.__basicsize__
# In NumPy's ABI these words follow the header of an array. `_AXES` and `_FLAGS` hold a C int.
_DATA, _AXES, _SHAPE, _STRIDES, _DTYPE, _FLAGS = 0, 1, 2, 3, 5, 6
_LAYOUT_FLAGS = 0x501  # C-contiguous, aligned and writable
# And these are the offsets, in bytes, of a char and a C int after the header of a dtype.
_BYTE_ORDER, _TYPE_NUMBER = 10, 12
_LAST_REAL_TYPE = np.dtype(np.float64).num  # beyond which a number may not identify a dtype
_NATIVE_DOUBLE = ord("=") << 32 | _LAST_REAL_TYPE  # as `_read_array` tells it


@dataclass(frozen=True)
class ArrayType:
    dtype: str
    axes: int
    writable: bool


def describe(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the arguments with a `Type` for each number and an `ArrayType` for each array."""

    def describe_leaf(leaf: Any) -> Type | ArrayType:
        if isinstance(leaf, bool | np.bool_):
            return Type.BOOL
        if isinstance(leaf, int | np.integer):
            return Type.INT64
        if isinstance(leaf, float):
            return Type.FLOAT64
        if not isinstance(leaf, np.ndarray):
            raise TypeError(f"a loop cannot take a {type(leaf).__name__}")
        if leaf.dtype not in _DTYPES:
            raise TypeError(f"a loop cannot take an array of {leaf.dtype}")
        if not (leaf.ndim and leaf.flags.c_contiguous and leaf.flags.aligned):
            raise TypeError("a loop's arrays must have an axis, and be C-contiguous and aligned")
        return ArrayType(leaf.dtype.str, leaf.ndim, leaf.flags.writeable)

    types: tuple[Any, ...] = map_leaves(describe_leaf, arguments)
    return types


def receive(k: LlvmBuilder, types: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the arguments that `describe` gave these types for, as the translator takes them."""
    words = itertools.count(ARGUMENTS)

    def receive_leaf(of: Type | ArrayType) -> Value | Array:
        if of is Type.BOOL:
            return k.compare("ne", k.argument(next(words), Type.INT64), k.constant(Type.INT64, 0))
        if isinstance(of, Type):
            return k.argument(next(words), of)
        address = k.argument(next(words), dtype := np.dtype(of.dtype))
        lengths = tuple(k.argument(next(words), Type.INT64) for _ in range(of.axes))
        strides = (reduce(partial(k.binary, "mul"), lengths[axis:]) for axis in range(1, of.axes))
        return Array(address, dtype, lengths, tuple(strides), of.writable, fixed=True)

    arguments: tuple[Any, ...] = map_leaves(receive_leaf, types)
    return arguments


class Runtime(NamedTuple):
    """The addresses of some types, and of functions of CPython's stable ABI."""

    array_type: int
    tuple_type: int
    float_type: int
    numpy_bool_type: int
    list_type: int
    int_type: int
    PyType_IsSubtype: int
    PyTuple_Size: int
    PyTuple_GetItem: int
    PyFloat_AsDouble: int
    PyObject_IsTrue: int
    PyLong_AsLongLong: int
    PyErr_Occurred: int
    PyList_Size: int
    PyList_GetItem: int
    PyList_SetItem: int
    PyLong_FromLongLong: int
    PyBytes_FromStringAndSize: int
    PyBytes_AsString: int


RUNTIME = Runtime(
    *map(id, (np.ndarray, tuple, float, np.bool_, list, int)),
    *(ctypes.cast(ctypes.pythonapi[n], ctypes.c_void_p).value or 0 for n in Runtime._fields[6:]),
)


def flatten(root: int, frame: int, api: Runtime) -> None:
    """Fill a zeroed frame from the tuple at the address `root`. This needs the GIL.

    Word 0 stays 0 if the arguments do not fit, or if CPython has raised an error.
    """
    words, floats = pointer(frame, np.int64), pointer(frame, np.float64)
    word, mark, top = ARGUMENTS, FINGERPRINT, _STACK
    words[top] = root
    while top >= _STACK:
        item, top = words[top], top - 1
        kind = _type_of(item)
        if word + 1 >= FINGERPRINT or mark + 2 > _STACK:
            return
        words[mark], mark = kind, mark + 1
        if _is_subtype(api, kind, api.array_type):
            fields, axes, element = _read_array(item)
            if word + 1 + axes >= FINGERPRINT:
                return
            flags = pointer(item + _HEADER_BYTES, np.int32)[2 * _FLAGS] & _LAYOUT_FLAGS
            words[mark], mark = flags << 48 | element, mark + 1
            words[word] = fields[_DATA]
            for axis in range(axes):
                words[word + 1 + axis] = pointer(fields[_SHAPE], np.int64)[axis]
            word += 1 + axes
        elif _is_subtype(api, kind, api.tuple_type):
            size = call(api.PyTuple_Size, np.int64, item)
            if top + size >= _END:
                return
            words[mark], mark = size, mark + 1
            for i in range(size):
                words[top + size - i] = call(api.PyTuple_GetItem, np.int64, item, i)
            top += size
        elif _is_subtype(api, kind, api.float_type):
            floats[word], word = call(api.PyFloat_AsDouble, np.float64, item), word + 1
        elif kind == api.numpy_bool_type:
            words[word], word = call(api.PyObject_IsTrue, np.int32, item), word + 1
        else:
            words[word], word = call(api.PyLong_AsLongLong, np.int64, item), word + 1
            if call(api.PyErr_Occurred, np.int64):
                return
    words[0] = 8 * mark


def read_forms(items: int, alignment: int, api: Runtime) -> None:
    """Replace the NumPy arrays in the list at the address `items` by their data's addresses.

    The list has one more item, which becomes bytes that tell each array's dtype, shape, strides
    and address modulo `alignment`. Unless the others are all plain arrays of real numbers, nothing
    changes. This needs the GIL.
    """
    count, size = call(api.PyList_Size, np.int64, items) - 1, 0
    for i in range(count):
        item = call(api.PyList_GetItem, np.int64, items, i)
        if _type_of(item) != api.array_type:
            return
        _, axes, element = _read_array(item)
        if element & 0xFFFFFFFF > _LAST_REAL_TYPE:
            return
        size += 2 + 2 * axes
    forms = call(api.PyBytes_FromStringAndSize, np.int64, 0, 8 * size)
    if not forms:
        return
    call(api.PyList_SetItem, None, items, count, forms)
    words, at = pointer(call(api.PyBytes_AsString, np.int64, forms), np.int64), 0
    for i in range(count):
        fields, axes, element = _read_array(call(api.PyList_GetItem, np.int64, items, i))
        words[at], words[at + 1] = element, fields[_DATA] % alignment
        for axis in range(axes):
            words[at + 2 + axis] = pointer(fields[_SHAPE], np.int64)[axis]
            words[at + 2 + axes + axis] = pointer(fields[_STRIDES], np.int64)[axis]
        at += 2 + 2 * axes
        address = call(api.PyLong_FromLongLong, np.int64, fields[_DATA])
        if not address:
            return
        call(api.PyList_SetItem, None, items, i, address)


def call_on_numbers(box: int, table: int, api: Runtime) -> None:
    """Run item 0 of a task on numbers in nested tuples, lists and float64 arrays, with the GIL.

    `box` is a list of the outermost sequence and the result's array. The first is replaced if all
    the numbers are found, and so the task has run. `table` has the task's function and frame, the
    address of its words, and the count of numbers. Then for each come its index among the
    parameters or -1, its depth, and for each level an index and a length to check or -1.
    """
    entries, at = pointer(table, np.int64), 4
    words, parameters = pointer(entries[2], np.int64), pointer(entries[2] + 16, np.float64)
    for _ in range(entries[3]):
        slot, depth = entries[at], entries[at + 1]
        found, value = _find(
            api, call(api.PyList_GetItem, np.int64, box, 0), table + 8 * at + 16, depth
        )
        if not found:
            return
        if slot >= 0:
            parameters[slot] = value
        at += 2 + 2 * depth
    result, _, _ = _read_array(call(api.PyList_GetItem, np.int64, box, 1))
    words[0], words[1] = result[_DATA], 0
    call(entries[0], None, entries[1], 0, 1)
    call(api.PyList_SetItem, None, box, 0, call(api.PyLong_FromLongLong, np.int64, 0))


@helper
def _find(api: Runtime, root: int, path: int, depth: int) -> tuple[bool, float]:
    """Return whether a path of (index, length) pairs leads to a number, and that number."""
    item, steps = root, pointer(path, np.int64)
    for level in range(depth):
        kind = _type_of(item)
        if kind == api.array_type:
            return _find_element(item, path + 16 * level, depth - level)
        is_list = kind == api.list_type
        if not (is_list or kind == api.tuple_type):
            return False, 0.0
        size = call(api.PyList_Size if is_list else api.PyTuple_Size, np.int64, item)
        index = _position(steps[2 * level], steps[2 * level + 1], size)
        if index < 0:
            return False, 0.0
        item = call(api.PyList_GetItem if is_list else api.PyTuple_GetItem, np.int64, item, index)
    if not (_type_of(item) == api.int_type or _is_subtype(api, _type_of(item), api.float_type)):
        return False, 0.0
    value = call(api.PyFloat_AsDouble, np.float64, item)
    return value != -1 or not call(api.PyErr_Occurred, np.int64), value


@helper
def _find_element(array: int, path: int, depth: int) -> tuple[bool, float]:
    fields, _, element = _read_array(array)
    if element != depth << 40 | _NATIVE_DOUBLE:
        return False, 0.0
    steps, address = pointer(path, np.int64), fields[_DATA]
    for axis in range(depth):
        size = pointer(fields[_SHAPE], np.int64)[axis]
        index = _position(steps[2 * axis], steps[2 * axis + 1], size)
        if index < 0:
            return False, 0.0
        address += index * pointer(fields[_STRIDES], np.int64)[axis]
    return True, pointer(address, np.float64)[0]


@helper
def _position(index: int, length: int, size: int) -> int:
    """Return an index as counted from the start, or a negative one if it or the size is wrong."""
    if index >= size or (length >= 0 and length != size):
        return -1
    return index + size if index < 0 else index


@helper
def _type_of(item: int) -> int:
    return int(pointer(item + _HEADER_BYTES - 8, np.int64)[0])


@helper
def _read_array(item: int) -> tuple[Any, int, int]:
    """Return an array's fields, its number of axes, and 48 bits that tell that and its dtype."""
    fields = pointer(item + _HEADER_BYTES, np.int64)
    dtype, axes = fields[_DTYPE] + _HEADER_BYTES, pointer(item + _HEADER_BYTES, np.int32)[2 * _AXES]
    number = pointer(dtype + _TYPE_NUMBER, np.uint32)[0]
    return fields, axes, axes << 40 | pointer(dtype + _BYTE_ORDER, np.uint8)[0] << 32 | number


@helper
def _is_subtype(api: Runtime, kind: int, base: int) -> bool:
    return bool(kind == base or call(api.PyType_IsSubtype, np.int32, kind, base))
