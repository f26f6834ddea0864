"""The parts of the CPU kernel that are written in LLVM IR: operators, totals and raw pointers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from ptxexpr.jit.machine import LlvmMachine
from ptxexpr.ops.machine import FLOAT64, FORMATS, Real
from ptxexpr.ops.reductions import REDUCTIONS, Reduction, rescale
from ptxexpr.ops.table import OPS


def _pointer(_: Any, address: Any, like: Any) -> Any:
    """pointer(address, like): the memory at an address, as elements of the array `like`."""
    result = types.CPointer(like.dtype)

    def generate(context: Any, b: Any, _: Any, arguments: Any) -> Any:
        return b.inttoptr(arguments[0], context.get_value_type(result))

    return result(address, like), generate


def _load(b: Any, vector: Any, sources: Any, place: int, index: Any) -> Any:
    """`sources` has an address and a step for each: 1, or 0 where one vector serves every row."""
    address, step = (b.extract_value(sources, 2 * place + j) for j in (0, 1))
    return b.load(b.gep(b.inttoptr(address, vector.as_pointer()), [b.mul(index, step)]), align=4)


def _operate(_: Any, code: Any, vectors: Any, target: Any, sources: Any, like: Any) -> Any:
    """operate(code, vectors, target, sources, like): runs an operator over a block of rows."""
    fmt = FORMATS[as_dtype(like.dtype)]

    def generate(_: Any, b: Any, __: Any, arguments: Any) -> None:
        code, vectors, target, sources, _ = arguments
        machine = LlvmMachine(b, fmt)
        results = b.inttoptr(target, machine.vector.as_pointer())
        with machine.switch(code) as case:
            for number, op in enumerate(OPS):
                with case(number), machine.loop(vectors) as i:
                    operands = [_load(b, machine.vector, sources, n, i) for n in range(op.arity)]
                    b.store(machine.run(op.lower, *operands), b.gep(results, [i]), align=4)

    return types.void(code, vectors, target, sources, like), generate


def _total(_: Any, kind: Any, rows: Any, target: Any, sources: Any, numbers: Any, like: Any) -> Any:
    """total(kind, rows, target, sources, numbers, like): adds a block to the totals at `target`.

    `kind` is a place in REDUCTIONS. The sources are the predictions, the targets and the weights.
    The numbers are the setting, and those of `rescale`.
    """
    fmt = FORMATS[as_dtype(like.dtype)]

    def generate(_: Any, b: Any, __: Any, arguments: Any) -> None:
        kind, rows, target, sources, numbers, _ = arguments
        machine = LlvmMachine(b, FLOAT64)
        narrow = ir.VectorType(LlvmMachine(b, fmt).real, machine.lanes)
        setting, *scaling = (
            Real(machine, machine.spread(n)) for n in cgutils.unpack_tuple(b, numbers)
        )
        with machine.switch(kind) as case:
            for number, reduction in enumerate(REDUCTIONS):
                with case(number):
                    zero = machine.constant(0)
                    totals = [cgutils.alloca_once_value(b, zero) for _ in range(reduction.count)]
                    with machine.loop(b.udiv(rows, rows.type(machine.lanes))) as i:
                        wide = b.fpext(_load(b, narrow, sources, 0, i), machine.vector)
                        others = (_load(b, machine.vector, sources, n, i) for n in (1, 2))
                        p, y, weight = (Real(machine, each) for each in (wide, *others))
                        terms = reduction.terms(*rescale(p, y, *scaling), setting)
                        for total, term in zip(totals, terms, strict=True):
                            merged = reduction.merge(Real(machine, b.load(total)), term, weight)
                            b.store(merged.handle, total)
                    for place, total in enumerate(totals):
                        first = b.inttoptr(target, machine.real.as_pointer())
                        _publish(b, reduction, b.load(total), b.gep(first, [rows.type(place)]))

    return types.void(kind, rows, target, sources, numbers, like), generate


def _publish(b: Any, reduction: Reduction, vector: Any, total: Any) -> None:
    """Merges a vector's lanes into a total in memory."""
    lanes = vector.type.count
    while lanes > 1:
        lanes //= 2
        places = ir.VectorType(ir.IntType(32), lanes)
        halves = (places(list(range(first, first + lanes))) for first in (0, lanes))
        parts = (b.shuffle_vector(vector, vector, half) for half in halves)
        vector = LlvmMachine(b, FLOAT64, 8 * lanes).run(reduction.merge, *parts)
    machine = LlvmMachine(b, FLOAT64, 8)
    merged = machine.run(reduction.merge, machine.spread(b.load(total)), vector)
    b.store(b.bitcast(merged, machine.real), total)


pointer = intrinsic(_pointer)
operate = intrinsic(_operate)
total = intrinsic(_total)
