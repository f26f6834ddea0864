"""Reads large prefix arrays on a GPU, into a program that stays there."""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.gpu import device_program
from ptxexpr.backends.gpu.device_loop import DeviceLoop
from ptxexpr.backends.gpu.device_program import DeviceProgram
from ptxexpr.cuda import discovery
from ptxexpr.cuda.copies import download, to_device, upload
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate_together, clear
from ptxexpr.errors import OutOfMemoryError
from ptxexpr.frontend import from_prefix
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.frontend.from_prefix import INITIAL_COLUMNS, Conversion, convert_into
from ptxexpr.frontend.source import Source
from ptxexpr.frontend.text.reader import macros_of
from ptxexpr.ir.program import MAX_ARITY, VARIABLE, Integers, Macro, Nodes, arities
from ptxexpr.util.strided import Array, View, is_dense
from ptxexpr.util.tuning import TUNING

_BYTE, _BOOL, _INT32, _DOUBLE = map(np.dtype, ("u1", "?", "i4", "f8"))
_VALUES = frozenset(map(np.dtype, ("f4", "f8", "i4", "i8")))


def from_arrays(
    codes: Array,
    values: Array,
    lengths: NDArray[Any],
    operators: tuple[str, ...],
    dialect: Vocabulary,
    variables: tuple[str, ...] | None,
) -> Source | None:
    """Do what `from_prefix.from_arrays` does, on the GPU that has the arrays.

    Returns None for host arrays, few formulas, unusual layouts and any mistake, all of which the
    host then reads.
    """
    from_prefix.check_arrays(codes, values, lengths)
    if not (isinstance(codes, View) and isinstance(values, View) and codes.device == values.device):
        return None
    is_usual = is_dense(codes) and is_dense(values) and values.dtype in _VALUES
    if not is_usual or len(lengths) < TUNING.min_device_formulas:
        return None
    if lengths.min() < 1 or (longest := int(lengths.max())) > codes.shape[1]:
        return None
    starts = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=starts[1:], dtype=np.int64)
    if not device_program.goes_to_gpu(starts.item(-1), longest):
        return None

    macros = macros_of(dialect)
    columns = INITIAL_COLUMNS if variables is None else min(len(variables), INITIAL_COLUMNS)
    table, capacity = from_prefix.opcode_table(operators, dialect), device_program.round_up(longest)
    with suppress(OutOfMemoryError), (device := discovery.SYSTEM.device(codes.device)):
        loop = _loop(device, table, macros, capacity, codes.dtype, values.dtype)
        converted, used = _convert(device, loop, codes, values, starts, columns)
        if used is not None:
            names = tuple(
                map(from_prefix.column_labels(used, dialect, variables).__getitem__, used)
            )
            program = DeviceProgram(device, converted, starts, names, macros)
            return from_prefix.source_of(program, dialect, variables)
    return None


def _convert(
    device: Device, loop: DeviceLoop, codes: View, values: View, starts: Integers, columns: int
) -> tuple[Nodes, list[int] | None]:
    """Return the nodes, and the columns in use; None for those if the arrays have a mistake."""
    size = starts.item(-1)
    *nodes, report = allocate_together(
        device,
        ((size,), _BYTE),
        ((size, MAX_ARITY), _INT32),
        ((size,), _DOUBLE),
        (starts.shape, _INT32),
        ((2 + columns // 4,), _INT32),  # whether it failed, and a byte for each column
    )
    upload(device, [(nodes[-1].address, starts.astype(np.int32))])
    converted, report = Nodes._make(nodes), clear(device, report)
    loop.queue(len(starts) - 1, report, codes, values, converted, report.part(1, _BOOL, columns))
    download(device, report.address, flags := np.empty(report.shape, _INT32))
    if flags[0]:
        return converted, None
    used = flags[1:].view(_BOOL).nonzero()[0].tolist()
    if used and len(used) <= used[-1]:
        indices = to_device(device, flags[1:].view(_BOOL).cumsum() - 1)
        DeviceLoop(device, _rename, threads=128).queue(size, None, converted, indices)
        device.synchronize()
    return converted, used


@functools.lru_cache(maxsize=32)
def _loop(
    device: Device, table: tuple[int, ...], macros: tuple[Macro, ...], longest: int, *_: object
) -> DeviceLoop:
    """Make the loop. The last arguments, the arrays' dtypes, are only for the cache's key."""
    work = Conversion.allocate(table, arities(macros), longest)
    return DeviceLoop(device, _convert_one, work)


def _convert_one(
    formula: int, work: Conversion, codes: Any, values: Any, out: Nodes, used: NDArray[np.bool_]
) -> bool:
    base = out.starts[formula]
    given = codes[formula], values[formula], 0, out.starts[formula + 1] - base
    mistake, _ = convert_into(given, work, out, base, used)
    return not mistake


def _rename(node: int, nodes: Nodes, indices: Integers) -> None:
    if nodes.codes[node] == VARIABLE:
        nodes.values[node] = indices[int(nodes.values[node])]
