"""LLVM IR that moves vectors of rows, and merges their lanes."""

from typing import Any, TypeAlias

from llvmlite import ir

from ptxexpr.jit.vector_machine import LlvmMachine
from ptxexpr.losses.reductions import Reduction
from ptxexpr.ops.machine import FLOAT64, Format, Real

# An address and a step: 1, or 0 where one vector serves every row.
Source: TypeAlias = tuple[Any, Any]


def element(b: Any, address: Any, of: Any, index: Any) -> Any:
    """Return a pointer into the array of this LLVM type that starts at an integer address."""
    return b.gep(b.inttoptr(address, of.as_pointer()), [index])


def load(b: Any, vector: Any, source: Source, index: Any) -> Any:
    address, step = source
    return b.load(element(b, address, vector, b.mul(index, step)), align=4)


def load_wide(machine: LlvmMachine, b: Any, fmt: Format, source: Source, index: Any) -> Real:
    """Load elements of this format, and widen them to float64."""
    stored = ir.VectorType(LlvmMachine(b, fmt).real, machine.lanes)
    return Real(machine, b.fpext(load(b, stored, source, index), machine.vector))


def store(b: Any, vector: Any, address: Any, index: Any) -> None:
    b.store(vector, element(b, address, vector.type, index), align=4)


def merge_into(b: Any, reduction: Reduction, vector: Any, total: Any) -> None:
    """Merge a vector's lanes, and then the result into the float64 that `total` points to."""
    lanes = vector.type.count
    while lanes > 1:
        lanes //= 2
        indices = ir.VectorType(ir.IntType(32), lanes)
        halves = (indices(list(range(first, first + lanes))) for first in (0, lanes))
        parts = (b.shuffle_vector(vector, vector, half) for half in halves)
        vector = LlvmMachine(b, FLOAT64, 8 * lanes).run(reduction.merge, *parts)
    one = LlvmMachine(b, FLOAT64, 8)
    b.store(b.bitcast(one.run(reduction.merge, one.spread(b.load(total)), vector), one.real), total)
