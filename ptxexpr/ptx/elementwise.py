"""The kernel of one formula: a grid-stride loop that loads a row, computes and stores.

The output must not overlap a column, since a row may be stored and then computed again.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ptxexpr.ir.program import Program
from ptxexpr.ops.machine import Format
from ptxexpr.ptx.access_layout import VECTOR_BYTES, Access, Layout
from ptxexpr.ptx.builder import Builder, Operand
from ptxexpr.ptx.machine import Lanes, OptimisticMachine, PtxMachine, broadcast
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.types import POINTER, S64, TYPES, U64, Type, Value
from ptxexpr.util.strided import Shape

# Loads issued before any arithmetic, so that they are all in flight together. Further ones
# wait until they are needed, or they would take every register.
_EARLY_LOADS = 16
# A formula with more nodes is bound by arithmetic, and more lanes would only slow its compile.
_MAX_NODES_FOR_LANES = 150


class FormulaKernel(NamedTuple):
    """Holds all that the kernel's text depends on, and so is also its key in a cache."""

    program: Program
    format: Format
    layout: Layout
    fast: bool = False

    def generate(self, arch: str) -> Module:
        return _Generator(self).generate().finish(arch)

    def signature(self) -> Signature:
        """List the `geometry`, and then the `inputs`."""
        lengths = {"rows": U64} | {f"length{axis}": U64 for axis in range(1, self.layout.axes)}
        return Signature(lengths | dict.fromkeys(self._strides(), S64) | self._inputs())

    def geometry(self, lengths: Shape, strides: Sequence[Shape]) -> dict[str, int]:
        """Return the arguments for the lengths and the strides that the layout was made of."""
        arguments = {"rows": math.prod(lengths)}
        arguments |= {f"length{axis}": lengths[axis] for axis in range(1, self.layout.axes)}
        return arguments | {name: strides[i][axis] for name, (i, axis) in self._strides().items()}

    def inputs(self) -> list[str]:
        """Name the pointer of each access, and then each of the formula's parameters."""
        return list(self._inputs())

    def _inputs(self) -> dict[str, Type]:
        real, count = TYPES[self.format.dtype], len(self.program.parameters)
        pointers = {_name(access, self.layout): POINTER for access in self.layout.accesses}
        return pointers | {f"parameter{i}": real for i in range(count)}

    def _strides(self) -> dict[str, tuple[int, int]]:
        """Map the name of each stride to its array and its axis."""
        return {
            f"{_name(access, self.layout)}_stride{axis}": (access.first, axis)
            for access in self.layout.accesses
            if not access.packed
            for axis in range(self.layout.axes)
        }


def max_lanes(program: Program, fmt: Format) -> int:
    return VECTOR_BYTES // fmt.dtype.itemsize if program.size <= _MAX_NODES_FOR_LANES else 1


def _name(access: Access, layout: Layout) -> str:
    return "out" if access is layout.accesses[-1] else f"column{access.first}"


class _Generator:
    def __init__(self, kernel: FormulaKernel) -> None:
        self._program, self._layout = kernel.program, kernel.layout
        self._k = Builder("formula", kernel.signature())
        self._format, self._fast = kernel.format, kernel.fast

    def generate(self) -> Builder:
        k, lanes = self._k, self._layout.lanes
        rows = k.param("rows")
        thread, threads = k.grid()
        if lanes == 1:
            self._one_at_a_time(thread, rows, threads)
            return k
        with k.loop(k.mul(thread, lanes), rows, k.mul(threads, lanes)) as row:
            stop = k.add(row, lanes)
            undone = k.variable(k.compare("lt", rows, stop))
            with k.when(k.logic("not", undone)):
                k.comment(f"{lanes} rows together")
                machine = OptimisticMachine(k, self._format, self._fast)
                self._evaluate(machine, row, lanes)
                if machine.needs_slow_path is not None:
                    k.assign(undone, machine.needs_slow_path)
            with k.when(undone):
                k.comment("one at a time: the last rows, and any that need a rare path")
                self._one_at_a_time(row, k.min(stop, rows), 1)
        return k

    def _one_at_a_time(self, first: Value, stop: Value, step: Operand) -> None:
        with self._k.loop(first, stop, step) as row:
            self._evaluate(PtxMachine(self._k, self._format, self._fast), row, 1)

    def _evaluate(self, machine: PtxMachine, row: Value, lanes: int) -> None:
        k = self._k
        *loads, store = self._layout.accesses
        indices = self._unravel(row)
        load_of = {column: access for access in loads for column in access.columns}
        columns: dict[int | None, Lanes] = {}
        for access in loads[:_EARLY_LOADS]:
            columns |= self._load(machine, access, indices, lanes)

        def column(number: int) -> Lanes:
            if number not in columns:
                columns.update(self._load(machine, load_of[number], indices, lanes))
            return columns[number]

        [nodes] = self._program.formulas()
        value = machine.formula(self._program, nodes, column, lambda i: k.param(f"parameter{i}"))
        result, addresses = broadcast(value, lanes), self._addresses(store, indices, lanes)
        if store.packed:
            k.store(addresses[0], *result)
        else:
            for address, lane in zip(addresses, result, strict=True):
                k.store(address, lane)

    def _unravel(self, row: Value) -> list[Value]:
        """The row's index along each axis."""
        k, indices = self._k, []
        for axis in range(self._layout.axes - 1, 0, -1):
            length = k.param(f"length{axis}")
            outer = k.div(row, length)
            indices.append(k.sub(row, k.mul(outer, length)))
            row = outer
        return [row, *reversed(indices)]

    def _addresses(self, access: Access, indices: Sequence[Value], lanes: int) -> list[Value]:
        """Where each lane's row is; for a packed access, only the first."""
        k, name = self._k, _name(access, self._layout)
        base = k.param(name)
        if access.packed:
            return [k.index(base, indices[0], access.storage.itemsize)]
        *outer, inner = (k.param(f"{name}_stride{axis}") for axis in range(len(indices)))
        for index, stride in zip(indices, outer, strict=False):
            base = k.index(base, index, stride)
        rows = [indices[-1], *(k.add(indices[-1], lane) for lane in range(1, lanes))]
        return [k.index(base, row, inner) for row in rows]

    def _load(
        self, machine: PtxMachine, access: Access, indices: Sequence[Value], lanes: int
    ) -> dict[int | None, Lanes]:
        k, storage = self._k, TYPES[access.storage]
        addresses = self._addresses(access, indices, lanes)
        if access.packed:
            return {access.first: tuple(k.load_vector(storage, lanes, addresses[0]))}
        rows = [k.load_vector(storage, len(access.columns), address) for address in addresses]
        return {
            column: tuple(machine.convert(row[place], access.storage) for row in rows)
            for place, column in enumerate(access.columns)
            if column is not None
        }
