"""The Numba kernel: runs bytecode, an instruction at a time, over cache-sized blocks of rows."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from importlib import resources
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.extending import register_jitable
from numpy.typing import NDArray

from ptxexpr.cpu.intrinsics import operate, pointer
from ptxexpr.cpu.machine import VECTOR_BYTES
from ptxexpr.ir import MAX_ARITY, VARIABLE

Integers = NDArray[np.int64]


def _gather(
    block: NDArray[Any], count: int, address: int, strides: Integers, lengths: Integers, row: int
) -> None:
    """Copies a column's rows from `row` on into a block, one run of the last axis at a time."""
    done, step = 0, strides[-1] // block.itemsize
    while done < count:
        start, rest = address, row + done
        for axis in range(len(lengths) - 1, -1, -1):
            start += rest % lengths[axis] * strides[axis]
            rest //= lengths[axis]
        run = min(count - done, lengths[-1] - (row + done) % lengths[-1])
        source, target = pointer(start, block), pointer(block.ctypes.data, block)
        for i in range(run):
            target[done + i] = source[i * step]
        done += run


def _source(
    operand: int, place: int, homes: Integers, scalars: Any, spread: Any
) -> tuple[Any, int]:
    """An operand's address and its step. A scalar is first spread over a vector."""
    if operand >= 0:
        return homes[operand], 1
    vector = np.int64(spread.ctypes.data) + place * VECTOR_BYTES
    for lane in range(VECTOR_BYTES // spread.itemsize):
        pointer(vector, spread)[lane] = scalars[~operand]
    return vector, 0


# Not Numba's inline="always": it drops stores through a raw pointer as dead code.
for _helper in _gather, _source:
    register_jitable(error_model="numpy")(_helper)


def _make(fingerprint: str) -> Callable[..., None]:
    def run(
        instructions: NDArray[np.int32],
        result: int,
        scalars: NDArray[Any],
        addresses: Integers,  # of the columns
        strides: Integers,  # (columns, axes)
        lengths: Integers,  # of the axes
        out: NDArray[Any],
        slots: NDArray[Any],  # (slots, rows of a block)
        start: int,
        stop: int,
    ) -> None:
        assert fingerprint  # Numba keys its cache on the variables that a function closes over
        size, block = out.itemsize, slots.shape[1]
        lanes = VECTOR_BYTES // size
        spread = np.empty(MAX_ARITY * lanes, out.dtype)
        homes = np.zeros(len(slots), np.int64)  # where each slot's rows are
        for row in range(start, stop, block):
            count = min(block, stop - row)
            vectors = (count + lanes - 1) // lanes
            # Whole vectors of contiguous rows are read and written where they lie.
            whole = count == vectors * lanes
            destination = np.int64(out.ctypes.data) + row * size
            for i in range(len(instructions)):
                code, slot, a = instructions[i, 0], instructions[i, 1], instructions[i, 2]
                target = np.int64(slots.ctypes.data) + slot * block * size
                if code != VARIABLE:
                    if whole and i == len(instructions) - 1:
                        target = destination
                    sources = (
                        *_source(a, 0, homes, scalars, spread),
                        *_source(instructions[i, 3], 1, homes, scalars, spread),
                        *_source(instructions[i, 4], 2, homes, scalars, spread),
                    )
                    operate(code, vectors, target, sources, out)
                elif whole and len(lengths) == 1 and strides[a, 0] == size:
                    target = addresses[a] + row * size
                else:
                    _gather(slots[slot], count, addresses[a], strides[a], lengths, row)
                homes[slot] = target

            home, step = _source(result, 0, homes, scalars, spread)
            if home != destination:
                for i in range(count):
                    pointer(destination, out)[i] = pointer(home, out)[i * step]

    return run


def _fingerprint() -> str:
    """A digest of the sources that the kernel is generated from. Numba watches only this file."""
    package = resources.files("ptxexpr")
    files = [package / "ir.py", *(package / "ops").iterdir(), *(package / "cpu").iterdir()]
    sources = sorted(file.read_bytes() for file in files if file.name.endswith(".py"))
    return hashlib.sha256(b"".join(sources)).hexdigest()


@functools.cache
def kernel(dtype: np.dtype[Any]) -> Callable[..., None]:
    """`run` for one dtype, from Numba's cache on disk where that works."""
    real, i8 = numba.from_dtype(dtype), numba.int64
    signature = numba.void(
        numba.int32[:, ::1],
        i8,
        real[::1],
        i8[::1],
        i8[:, ::1],
        i8[::1],
        real[::1],
        real[:, ::1],
        i8,
        i8,
    )
    jit = functools.partial(numba.njit, signature, nogil=True, error_model="numpy")
    run = _make(_fingerprint())
    try:
        compiled: Callable[..., None] = jit(cache=True)(run)
    except Exception:  # a cache that is damaged, or has nowhere to go, fails in many ways
        with contextlib.suppress(Exception):
            FunctionCache(run).flush()  # so that the next process starts a sound one
        compiled = jit(cache=False)(run)
    return compiled
