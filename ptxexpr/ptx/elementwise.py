"""Generate the kernel of one formula: a grid-stride loop that loads, computes and stores rows.

The output must not overlap a column, since a row may be stored and then computed again. Fused
formulas have an output each, and those are `out_pitch` bytes apart.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ptxexpr.ir.program import OUTPUT, Program
from ptxexpr.ops.machine import Format
from ptxexpr.ptx.access_layout import VECTOR_BYTES, Access, Layout
from ptxexpr.ptx.builder import Builder, Operand
from ptxexpr.ptx.div_sqrt import BranchlessMachine
from ptxexpr.ptx.machine import Lanes, OptimisticMachine, PtxMachine, broadcast
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.types import POINTER, S64, TYPES, U64, Type, Value, immediate
from ptxexpr.util.strided import Shape

# The number of loads hoisted above all arithmetic, so that their latencies overlap. The rest are
# emitted at first use, to limit register pressure.
_MAX_HOISTED_LOADS = 16
# A formula with more nodes is compute-bound, so more lanes would only slow its compilation.
_MAX_NODES_FOR_LANES = 150


class FormulaKernel(NamedTuple):
    """Hold everything that the kernel's PTX depends on, and so serve as its cache key."""

    program: Program
    format: Format
    layout: Layout
    fast: bool = False

    @property
    def is_fused(self) -> bool:
        return bool(self.program.nodes.codes[-1] == OUTPUT)

    def generate(self, arch: str) -> Module:
        return _Generator(self).generate().finish(arch)

    def signature(self) -> Signature:
        """Return the kernel's parameters: those of `geometry`, then those of `inputs`."""
        lengths = {"rows": U64} | {f"length{axis}": U64 for axis in range(1, self.layout.axes)}
        strides = [*self._strides(), *["out_pitch"] * self.is_fused]
        return Signature(lengths | dict.fromkeys(strides, S64) | self._inputs())

    def geometry(self, lengths: Shape, strides: Sequence[Shape], pitch: int) -> dict[str, int]:
        """Return the kernel's length and stride arguments, for arrays that have its layout."""
        arguments = {"rows": math.prod(lengths)}
        arguments |= {f"length{axis}": lengths[axis] for axis in range(1, self.layout.axes)}
        arguments |= {name: strides[i][axis] for name, (i, axis) in self._strides().items()}
        return arguments | ({"out_pitch": pitch} if self.is_fused else {})

    def inputs(self) -> list[str]:
        """Name the pointer of each access, and then each of the formula's parameters."""
        return list(self._inputs())

    def _inputs(self) -> dict[str, Type]:
        real, count = TYPES[self.format.dtype], len(self.program.parameters)
        pointers = {_pointer_name(access, self.layout): POINTER for access in self.layout.accesses}
        return pointers | {f"parameter{i}": real for i in range(count)}

    def _strides(self) -> dict[str, tuple[int, int]]:
        """Map the name of each stride to its array and its axis."""
        return {
            f"{_pointer_name(access, self.layout)}_stride{axis}": (access.first, axis)
            for access in self.layout.accesses
            if not access.packed
            for axis in range(self.layout.axes)
        }


def max_lanes(program: Program, fmt: Format) -> int:
    """Return the maximum rows per thread and step: a full vector, or 1 for a long formula."""
    return VECTOR_BYTES // fmt.dtype.itemsize if program.size <= _MAX_NODES_FOR_LANES else 1


def _pointer_name(access: Access, layout: Layout) -> str:
    """Name the kernel parameter that holds an access's pointer."""
    return "out" if access is layout.accesses[-1] else f"column{access.first}"


class _Generator:
    def __init__(self, kernel: FormulaKernel) -> None:
        self._program, self._layout = kernel.program, kernel.layout
        self._k = Builder("formula", kernel.signature())
        self._format, self._fast = kernel.format, kernel.fast
        self._is_fused = kernel.is_fused

    def generate(self) -> Builder:
        k, lanes = self._k, self._layout.lanes
        rows = k.param("rows")
        thread, threads = k.grid()
        if lanes == 1:
            self._scalar_loop(thread, rows, threads)
            return k
        with k.loop(k.mul(thread, lanes), rows, k.mul(threads, lanes)) as row:
            stop = k.add(row, lanes)
            needs_scalar_loop = k.variable(k.compare("lt", rows, stop))
            with k.when(k.logic("not", needs_scalar_loop)):
                k.comment(f"{lanes} rows together")
                # With a branch for each division, fused formulas overflow the instruction cache.
                kind = BranchlessMachine if self._is_fused else OptimisticMachine
                machine = kind(k, self._format, self._fast)
                self._evaluate(machine, row, lanes)
                if machine.needs_slow_path is not None:
                    k.assign(needs_scalar_loop, machine.needs_slow_path)
            with k.when(needs_scalar_loop):
                k.comment("one at a time: the last rows, and any that need a rare path")
                self._scalar_loop(row, k.min(stop, rows), 1)
        return k

    def _scalar_loop(self, first: Value, stop: Value, step: Operand) -> None:
        """Emit a loop that evaluates one row per iteration, slow paths included."""
        with self._k.loop(first, stop, step) as row:
            self._evaluate(PtxMachine(self._k, self._format, self._fast), row, 1)

    def _evaluate(self, machine: PtxMachine, row: Value, lanes: int) -> None:
        """Emit the loads, arithmetic and store for `lanes` consecutive rows from `row`."""
        k = self._k
        *loads, store = self._layout.accesses
        indices = self._unravel(row)
        load_of = {column: access for access in loads for column in access.columns}
        columns: dict[int | None, Lanes] = {}
        for access in loads[:_MAX_HOISTED_LOADS]:
            columns |= self._load(machine, access, indices, lanes)

        def column(number: int) -> Lanes:
            if number not in columns:
                columns.update(self._load(machine, load_of[number], indices, lanes))
            return columns[number]

        def output(number: int, value: Lanes) -> None:
            result, addresses = broadcast(value, lanes), self._addresses(store, indices, lanes)
            if number:
                index, pitch = immediate(U64, number), k.param("out_pitch")
                addresses = [k.index(address, index, pitch) for address in addresses]
            if store.packed:
                k.store(addresses[0], *result)
            else:
                for address, lane in zip(addresses, result, strict=True):
                    k.store(address, lane)

        [nodes] = self._program.formulas()
        value = machine.formula(
            self._program, nodes, column, lambda i: k.param(f"parameter{i}"), output
        )
        if not self._is_fused:
            output(0, value)

    def _unravel(self, row: Value) -> list[Value]:
        """Emit the conversion of a flat row number to an index along each axis."""
        k, indices = self._k, []
        for axis in range(self._layout.axes - 1, 0, -1):
            length = k.param(f"length{axis}")
            outer = k.div(row, length)
            indices.append(k.sub(row, k.mul(outer, length)))
            row = outer
        return [row, *reversed(indices)]

    def _addresses(self, access: Access, indices: Sequence[Value], lanes: int) -> list[Value]:
        """Emit the address of each lane's row, or only of the first if the access is packed."""
        k, name = self._k, _pointer_name(access, self._layout)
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
        """Emit an access's loads, and map each of its columns to its values, one per lane."""
        k, storage = self._k, TYPES[access.storage]
        addresses = self._addresses(access, indices, lanes)
        if access.packed:
            return {access.first: tuple(k.load_vector(storage, lanes, addresses[0]))}
        rows = [k.load_vector(storage, len(access.columns), address) for address in addresses]
        return {
            column: tuple(machine.convert(row[position], access.storage) for row in rows)
            for position, column in enumerate(access.columns)
            if column is not None
        }
