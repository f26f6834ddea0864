"""Reads large prefix arrays on a GPU, into a program that stays there."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.gpu import device_program
from ptxexpr.backends.gpu.device_loop import DeviceLoop
from ptxexpr.backends.gpu.device_program import DeviceProgram
from ptxexpr.cuda import discovery
from ptxexpr.cuda.copies import download, to_device, to_device_together, upload
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate_together, clear
from ptxexpr.errors import OutOfMemoryError
from ptxexpr.frontend import from_prefix
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.frontend.from_prefix import USUAL_COLUMNS, Conversion, convert_into
from ptxexpr.frontend.source import Source
from ptxexpr.frontend.text.reader import macros_of
from ptxexpr.ir.program import MAX_ARITY, VARIABLE, Integers, Macro, Nodes, arities
from ptxexpr.util.strided import Array, View, is_dense

_BYTE, _BOOL, _INT32, _DOUBLE = map(np.dtype, ("u1", "?", "i4", "f8"))
_VALUES = frozenset(map(np.dtype, ("f4", "f8", "i4", "i8")))
# Host arrays of more than so many elements for each node take longer to send than to read.
_MOST_PADDED = 3

_may_send = ContextVar("may_send", default=True)


@contextmanager
def host_alone() -> Iterator[None]:
    """In here, no GPU reads the host's arrays."""
    token = _may_send.set(False)
    try:
        yield
    finally:
        _may_send.reset(token)


def from_arrays(
    codes: Array,
    values: Array,
    lengths: NDArray[Any],
    operators: tuple[str, ...],
    dialect: Vocabulary,
    variables: tuple[str, ...] | None,
) -> Source | None:
    """As `prefix.from_arrays`, to which None leaves few formulas, odd arrays and any mistake."""
    from_prefix.check_arrays(codes, values, lengths)
    usual = len(lengths) >= device_program.LEAST_FORMULAS and codes.dtype.isnative
    if not (usual and values.dtype in _VALUES and (device := _reader(codes, values))):
        return None
    if lengths.min() < 1 or (longest := int(lengths.max())) > codes.shape[1]:
        return None
    starts = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=starts[1:], dtype=np.int64)
    sent = not isinstance(codes, View)
    if sent and longest * len(lengths) > _MOST_PADDED * starts.item(-1):
        return None
    if not device_program.goes_to_gpu(starts.item(-1), longest):
        return None

    macros = macros_of(dialect)
    columns = USUAL_COLUMNS if variables is None else min(len(variables), USUAL_COLUMNS)
    table, room = from_prefix.table_for(operators, dialect), device_program.round_up(longest)
    with suppress(OutOfMemoryError), device:
        loop = _loop(device, table, macros, room, codes.dtype, values.dtype)
        placed = _placed(device, codes, values, longest)
        there, used = _convert(device, loop, *placed, starts, columns)
        if used is not None:
            names = tuple(map(from_prefix.labels_for(used, dialect, variables).__getitem__, used))
            program = DeviceProgram(device, there, starts, names, macros)
            return from_prefix.source_of(program.on_both() if sent else program, dialect, variables)
    return None


def _reader(codes: Array, values: Array) -> Device | None:
    """The GPU that has the arrays. For the host's, one that this process works on already."""
    if isinstance(codes, View) and isinstance(values, View):
        usual = is_dense(codes) and is_dense(values) and codes.device == values.device
        return discovery.SYSTEM.device(codes.device) if usual else None
    if isinstance(codes, View) or isinstance(values, View) or not _may_send.get():
        return None
    return discovery.SYSTEM.sole_device()


def _placed(device: Device, codes: Any, values: Any, longest: int) -> tuple[View, View]:
    if not isinstance(codes, View):
        codes, values = to_device_together(device, codes[:, :longest], values[:, :longest])
    return codes, values


def _convert(
    device: Device, loop: DeviceLoop, codes: View, values: View, starts: Integers, columns: int
) -> tuple[Nodes, list[int] | None]:
    """With the columns that are in use, unless there is a mistake."""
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
    there, report = Nodes._make(nodes), clear(device, report)
    loop.queue(len(starts) - 1, report, codes, values, there, report.part(1, _BOOL, columns))
    download(device, report.address, told := np.empty(report.shape, _INT32))
    if told[0]:
        return there, None
    used = told[1:].view(_BOOL).nonzero()[0].tolist()
    if used and len(used) <= used[-1]:
        places = to_device(device, told[1:].view(_BOOL).cumsum() - 1)
        DeviceLoop(device, _rename, threads=128).queue(size, None, there, places)
        device.synchronize()
    return there, used


@functools.lru_cache(maxsize=32)
def _loop(
    device: Device, table: tuple[int, ...], macros: tuple[Macro, ...], longest: int, *_: object
) -> DeviceLoop:
    """The rest are the arrays' types."""
    work = Conversion.allocate(table, arities(macros), longest)
    return DeviceLoop(device, _convert_one, work)


def _convert_one(
    formula: int, work: Conversion, codes: Any, values: Any, out: Nodes, used: NDArray[np.bool_]
) -> bool:
    base = out.starts[formula]
    given = codes[formula], values[formula], 0, out.starts[formula + 1] - base
    mistake, _ = convert_into(given, work, out, base, used)
    return not mistake


def _rename(node: int, nodes: Nodes, places: Integers) -> None:
    if nodes.codes[node] == VARIABLE:
        nodes.values[node] = places[int(nodes.values[node])]
