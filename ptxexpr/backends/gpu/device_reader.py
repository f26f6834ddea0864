"""Converts many trees on a GPU to a program that stays there."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.gpu import device_program
from ptxexpr.backends.gpu.device_loop import DeviceLoop
from ptxexpr.backends.gpu.device_program import DeviceProgram
from ptxexpr.cuda.copies import to_device, to_host, upload
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate_together, clear
from ptxexpr.frontend import from_prefix
from ptxexpr.frontend.check_prefix import errors_of
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.frontend.from_prefix import Conversion, convert_into
from ptxexpr.frontend.source import Source
from ptxexpr.frontend.text.reader import macros_of
from ptxexpr.ir.program import MAX_ARITY, MAX_NAMES, VARIABLE, Integers, Macro, Nodes, arities
from ptxexpr.ir.trees import Trees, columns_needed

_BYTE, _BOOL, _INT32, _DOUBLE = map(np.dtype, ("u1", "?", "i4", "f8"))


def from_trees(
    device: Device,
    trees: Trees,
    outline: Trees,
    dialect: Vocabulary,
    variables: tuple[str, ...] | None,
) -> Source | None:
    """Do as `from_prefix.from_trees`, or return None if the host should. Needs `with device:`.

    `outline` has the trees' sizes, numbers and details on the host.
    """
    starts = np.zeros(len(outline.sizes) + 1, np.int64)
    outline.sizes.cumsum(out=starts[1:], dtype=np.int64)
    size, longest = starts.item(-1), int(outline.sizes.max(initial=0))
    columns = columns_needed(outline.numbers, outline.details)
    if not size or not device_program.goes_to_gpu(size, longest) or columns > MAX_NAMES:
        return None

    *arrays, flags = allocate_together(
        device,
        ((size,), _BYTE),
        ((size, MAX_ARITY), _INT32),
        ((size,), _DOUBLE),
        (starts.shape, _INT32),
        ((4 + columns // 4 * 4,), _BOOL),
    )
    upload(device, [(arrays[-1].address, starts.astype(np.int32))])
    nodes, macros = Nodes._make(arrays), macros_of(dialect)
    loop = _loop(device, macros, device_program.round_up(longest), trees.values.dtype)
    loop.queue(len(starts) - 1, None, trees, nodes, clear(device, flags))
    is_used = to_host(device, flags)
    used = is_used.nonzero()[0].tolist()
    if len(used) < columns:
        indices = to_device(device, is_used.cumsum() - 1)
        DeviceLoop(device, _rename, threads=128).queue(size, None, nodes, indices)
        device.synchronize()
    names = tuple(map(from_prefix.column_labels(used, dialect, variables).__getitem__, used))
    program = DeviceProgram(device, nodes, starts, names, macros)
    return from_prefix.source_of(program, dialect, variables, errors_of(*outline[-2:]))


@functools.lru_cache(maxsize=32)
def _loop(device: Device, macros: tuple[Macro, ...], longest: int, _: object) -> DeviceLoop:
    """Make the loop. The last argument, the values' dtype, is only for the cache's key."""
    return DeviceLoop(device, _convert_one, Conversion.allocate(arities(macros), longest))


def _convert_one(tree: int, work: Conversion, trees: Any, out: Nodes, used: NDArray[Any]) -> None:
    row = trees.codes[tree], trees.values[tree], 0, trees.numbers[tree] >= 0
    convert_into(row, work, out, tree, used)


def _rename(node: int, nodes: Nodes, indices: Integers) -> None:
    if nodes.codes[node] == VARIABLE:
        nodes.values[node] = indices[int(nodes.values[node])]
