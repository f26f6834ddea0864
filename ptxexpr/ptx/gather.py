"""The kernel that copies columns of any type and strides into the table of `ptx.tile_loop`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.ir.program import Integers
from ptxexpr.ops.machine import Format
from ptxexpr.ptx.builder import Builder
from ptxexpr.ptx.machine import PtxMachine
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.types import POINTER, S64, TYPES, U32, U64, Value, immediate
from ptxexpr.util.strided import STORAGE, Shape, View

_SIGNATURE = Signature(
    {
        "table": POINTER,  # the first row to fill
        "pitch": U64,  # the stride of its columns, in elements
        "filled": U64,  # the number of rows to write, with any padding
        "rows": U64,
        "indices": POINTER,  # (rows,) in uint64: the source rows to take
        "indexed": U32,  # whether to use `indices`
        "columns": U64,
        "axes": U64,
        "geometry": POINTER,  # see `describe`
    }
)


def describe(views: Sequence[View], lengths: Shape, strides: Sequence[Shape]) -> Integers:
    """Build the kernel's `geometry`, which is (1 + columns, axes + 2) in int64.

    Its first row has the axes' lengths. Each other has a column's strides in bytes, its pointer,
    and its type's index in `STORAGE`. The axes are in order from the innermost.
    """
    entries = [
        (*reversed(steps), view.address, STORAGE.index(view.dtype))
        for view, steps in zip(views, strides, strict=True)
    ]
    return np.array([(*reversed(lengths), 0, 0), *entries], np.int64)


class GatherKernel(NamedTuple):
    format: Format

    def generate(self, arch: str) -> Module:
        k = Builder("gather", _SIGNATURE)
        machine, pitch, axes = PtxMachine(k, self.format), k.param("pitch"), k.param("axes")

        def convert(storage: np.dtype[Any], address: Value, target: Value) -> None:
            k.store(target, machine.convert(k.load(TYPES[storage], address), storage))

        thread, threads = k.grid()
        with k.loop(thread, k.param("filled"), threads) as index:
            last = k.min(index, k.sub(k.param("rows"), 1))
            row = k.variable(last)
            with k.when(k.compare("ne", k.param("indexed"), 0)):
                k.assign(row, k.load(U64, k.index(k.param("indices"), last, 8)))
            with k.loop(immediate(U64, 0), k.param("columns"), 1) as column:
                entry = k.index(k.param("geometry"), k.mul(k.add(column, 1), k.add(axes, 2)), 8)
                end = k.index(entry, axes, 8)
                address, outer = k.variable(k.cvta(k.load(POINTER, end))), k.variable(row)
                with k.loop(immediate(U64, 0), k.sub(axes, 1), 1) as axis:
                    length = k.load(U64, k.index(k.param("geometry"), axis, 8))
                    stride = k.load(S64, k.index(entry, axis, 8))
                    k.assign(address, k.index(address, k.rem(outer, length), stride))
                    k.assign(outer, k.div(outer, length))
                source = k.index(address, outer, k.load(S64, k.index(entry, k.sub(axes, 1), 8)))
                target = k.index(k.param("table"), k.mad(column, pitch, index), machine.real.size)
                cases = [partial(convert, storage, source, target) for storage in STORAGE]
                k.switch(k.load(U32, end, 8), dict(enumerate(cases)))
        return k.finish(arch)
