"""The parts of the CPU kernel that are written in LLVM IR: operators, totals and raw pointers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from ptxexpr.jit.machine import LlvmMachine
from ptxexpr.ops.machine import FLOAT64, FORMATS, Real, fma
from ptxexpr.ops.reductions import REDUCTIONS, SQUARES, Reduction, rescale
from ptxexpr.ops.table import ALL_OPS
from ptxexpr.products import PRODUCTS

_DOUBLES = types.float64[::1]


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


def _load_wide(
    machine: LlvmMachine, b: Any, like: Any, sources: Any, place: int, index: Any
) -> Real:
    """As float64, from elements of the array type `like`."""
    stored = ir.VectorType(LlvmMachine(b, FORMATS[as_dtype(like.dtype)]).real, machine.lanes)
    return Real(machine, b.fpext(_load(b, stored, sources, place, index), machine.vector))


def _spread(machine: LlvmMachine, b: Any, numbers: Any) -> list[Real]:
    return [Real(machine, machine.spread(n)) for n in cgutils.unpack_tuple(b, numbers)]


def _operate(_: Any, code: Any, vectors: Any, target: Any, sources: Any, like: Any) -> Any:
    """operate(code, vectors, target, sources, like): runs an operator over a block of rows."""
    fmt = FORMATS[as_dtype(like.dtype)]

    def generate(_: Any, b: Any, __: Any, arguments: Any) -> None:
        code, vectors, target, sources, _ = arguments
        machine = LlvmMachine(b, fmt)
        with machine.switch(code) as case:
            for number, op in enumerate(ALL_OPS):
                with case(number), machine.loop(vectors) as i:
                    operands = [_load(b, machine.vector, sources, n, i) for n in range(op.arity)]
                    _store(b, machine.run(op.lower, *operands), target, i)

    return types.void(code, vectors, target, sources, like), generate


def _total(_: Any, kind: Any, rows: Any, target: Any, sources: Any, numbers: Any, like: Any) -> Any:
    """total(kind, rows, target, sources, numbers, like): adds a block to the totals at `target`.

    `kind` is a place in REDUCTIONS. The sources are the predictions, the targets and the weights.
    The numbers are the setting, and those of `rescale`.
    """

    def generate(_: Any, b: Any, __: Any, arguments: Any) -> None:
        kind, rows, target, sources, numbers, _ = arguments
        machine = LlvmMachine(b, FLOAT64)
        setting, *scaling = _spread(machine, b, numbers)
        with machine.switch(kind) as case:
            for number, reduction in enumerate(REDUCTIONS):
                with case(number):
                    zero = machine.constant(0)
                    totals = [cgutils.alloca_once_value(b, zero) for _ in range(reduction.count)]
                    with machine.loop(b.udiv(rows, rows.type(machine.lanes))) as i:
                        p = _load_wide(machine, b, like, sources, 0, i)
                        y, weight = (
                            _load_wide(machine, b, _DOUBLES, sources, n, i) for n in (1, 2)
                        )
                        terms = reduction.terms(*rescale(p, y, *scaling), setting)
                        for total, term in zip(totals, terms, strict=True):
                            merged = reduction.merge(Real(machine, b.load(total)), term, weight)
                            b.store(merged.handle, total)
                    for place, total in enumerate(totals):
                        first = b.inttoptr(target, machine.real.as_pointer())
                        _publish(b, reduction, b.load(total), b.gep(first, [rows.type(place)]))

    return types.void(kind, rows, target, sources, numbers, like), generate


def _columns_of(
    _: Any, kind: Any, rows: Any, target: Any, sources: Any, numbers: Any, like: Any
) -> Any:
    """columns_of(kind, rows, target, sources, numbers, like): fills (columns, rows) of float64.

    `kind` is a place in PRODUCTS. The rest is as for `total`, but with no weights.
    """

    def generate(_: Any, b: Any, __: Any, arguments: Any) -> None:
        kind, rows, target, sources, numbers, _ = arguments
        machine = LlvmMachine(b, FLOAT64)
        setting, *line = _spread(machine, b, numbers)
        vectors = b.udiv(rows, rows.type(machine.lanes))
        with machine.switch(kind) as case:
            for number, products in enumerate(PRODUCTS):
                with case(number), machine.loop(vectors) as i:
                    p = _load_wide(machine, b, like, sources, 0, i)
                    y = _load_wide(machine, b, _DOUBLES, sources, 1, i)
                    for place, column in enumerate(products.columns(p, y, setting, line)):
                        _store(b, column.handle, target, b.add(i, b.mul(vectors, i.type(place))))

    return types.void(kind, rows, target, sources, numbers, like), generate


def _weigh(_: Any, rows: Any, target: Any, sources: Any, like: Any) -> Any:
    """weigh(rows, target, sources, like): a column times float64 weights, in float64."""

    def generate(_: Any, b: Any, __: Any, arguments: Any) -> None:
        (rows, target, sources, _), machine = arguments, LlvmMachine(b, FLOAT64)
        with machine.loop(b.udiv(rows, rows.type(machine.lanes))) as i:
            weight = _load_wide(machine, b, _DOUBLES, sources, 1, i)
            _store(b, (_load_wide(machine, b, like, sources, 0, i) * weight).handle, target, i)

    return types.void(rows, target, sources, like), generate


def _dot(_: Any, rows: Any, sources: Any, like: Any) -> Any:
    """dot(rows, sources, like): the sum of a float64 column times another, in float64."""

    def generate(_: Any, b: Any, __: Any, arguments: Any) -> Any:
        (rows, sources, _), machine = arguments, LlvmMachine(b, FLOAT64)
        sums = cgutils.alloca_once_value(b, machine.constant(0))
        with machine.loop(b.udiv(rows, rows.type(machine.lanes))) as i:
            first = _load_wide(machine, b, _DOUBLES, sources, 0, i)
            second = _load_wide(machine, b, like, sources, 1, i)
            b.store(fma(first, second, Real(machine, b.load(sums))).handle, sums)
        return b.bitcast(_merged(b, SQUARES, b.load(sums)), machine.real)

    return types.float64(rows, sources, like), generate


def _store(b: Any, vector: Any, address: Any, index: Any) -> None:
    b.store(vector, b.gep(b.inttoptr(address, vector.type.as_pointer()), [index]), align=4)


def _merged(b: Any, reduction: Reduction, vector: Any) -> Any:
    """A vector's lanes, as a vector of one."""
    lanes = vector.type.count
    while lanes > 1:
        lanes //= 2
        places = ir.VectorType(ir.IntType(32), lanes)
        halves = (places(list(range(first, first + lanes))) for first in (0, lanes))
        parts = (b.shuffle_vector(vector, vector, half) for half in halves)
        vector = LlvmMachine(b, FLOAT64, 8 * lanes).run(reduction.merge, *parts)
    return vector


def _publish(b: Any, reduction: Reduction, vector: Any, total: Any) -> None:
    """Merges a vector's lanes into a total in memory."""
    machine = LlvmMachine(b, FLOAT64, 8)
    parts = machine.spread(b.load(total)), _merged(b, reduction, vector)
    b.store(b.bitcast(machine.run(reduction.merge, *parts), machine.real), total)


pointer = intrinsic(_pointer)
operate = intrinsic(_operate)
total = intrinsic(_total)
columns_of = intrinsic(_columns_of)
weigh = intrinsic(_weigh)
dot = intrinsic(_dot)
