"""The parts of the CPU kernel that are written in LLVM IR: operators, products, raw pointers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from ptxexpr.backends.cpu.vectors import Source, load, load_wide, merged, store
from ptxexpr.jit.vector_machine import LlvmMachine
from ptxexpr.losses.reductions import L2
from ptxexpr.ops.machine import FLOAT64, FORMATS, Format, Real, copysign, fma, where
from ptxexpr.ops.registry import ALL_OPS


def _pointer(_: Any, address: Any, like: Any) -> Any:
    """pointer(address, like): the memory at an address, as elements of the array `like`."""
    result = types.CPointer(like.dtype)

    def generate(context: Any, b: Any, _: Any, arguments: Any) -> Any:
        return b.inttoptr(arguments[0], context.get_value_type(result))

    return result(address, like), generate


def _count_up(_: Any, counter: Any) -> Any:
    """count_up(counter): adds 1 to an array's first element, atomically. Gives what that was."""

    def generate(context: Any, b: Any, _: Any, arguments: Any) -> Any:
        data = context.make_array(counter)(context, b, arguments[0]).data
        return b.atomic_rmw("add", data, data.type.pointee(1), "monotonic")

    return types.int64(counter), generate


def _source(b: Any, sources: Any, place: int) -> Source:
    """`sources` is a tuple with an address and a step for each."""
    return b.extract_value(sources, 2 * place), b.extract_value(sources, 2 * place + 1)


def _format(like: Any) -> Format:
    return FORMATS[as_dtype(like.dtype)]


def _operate(_: Any, code: Any, vectors: Any, target: Any, sources: Any, like: Any) -> Any:
    """operate(code, vectors, target, sources, like): runs an operator over a block of rows."""

    def generate(_: Any, b: Any, __: Any, arguments: Any) -> None:
        code, vectors, target, sources, _ = arguments
        machine = LlvmMachine(b, _format(like))
        with machine.switch(code) as case:
            for number, op in enumerate(ALL_OPS):
                with case(number), machine.loop(vectors) as i:
                    places = range(op.arity)
                    operands = [load(b, machine.vector, _source(b, sources, n), i) for n in places]
                    store(b, machine.run(op.lower, *operands), target, i)

    return types.void(code, vectors, target, sources, like), generate


def _call(_: Any, address: Any, arguments: Any) -> Any:
    """call(address, arguments): calls native code with a tuple of numbers."""

    def generate(_: Any, b: Any, __: Any, values: Any) -> None:
        numbers = cgutils.unpack_tuple(b, values[1])
        kind = ir.FunctionType(ir.VoidType(), [number.type for number in numbers])
        b.call(b.inttoptr(values[0], kind.as_pointer()), numbers)

    return types.void(address, arguments), generate


def _weigh(_: Any, rows: Any, target: Any, sources: Any, like: Any) -> Any:
    """weigh(rows, target, sources, like): a column times float64 weights, in float64."""

    def generate(_: Any, b: Any, __: Any, arguments: Any) -> None:
        (rows, target, sources, _), machine = arguments, LlvmMachine(b, FLOAT64)
        with machine.loop(b.udiv(rows, rows.type(machine.lanes))) as i:
            column = load_wide(machine, b, _format(like), _source(b, sources, 0), i)
            weight = load_wide(machine, b, FLOAT64, _source(b, sources, 1), i)
            store(b, (column * weight).handle, target, i)

    return types.void(rows, target, sources, like), generate


def _dot(_: Any, rows: Any, sources: Any, like: Any) -> Any:
    """dot(rows, sources, like): the sum of a float64 column times another, in float64."""
    return _products(rows, sources, like, skips=False)


def _marked_dot(_: Any, rows: Any, sources: Any, like: Any) -> Any:
    """As `dot`, but a row adds nothing if its second factor is -0, whatever its first is."""
    return _products(rows, sources, like, skips=True)


def _products(rows: Any, sources: Any, like: Any, *, skips: bool) -> Any:
    def generate(_: Any, b: Any, __: Any, arguments: Any) -> Any:
        (rows, sources, _), machine = arguments, LlvmMachine(b, FLOAT64)
        sums = cgutils.alloca_once_value(b, machine.constant(0))
        with machine.loop(b.udiv(rows, rows.type(machine.lanes))) as i:
            first = load_wide(machine, b, FLOAT64, _source(b, sources, 0), i)
            second = load_wide(machine, b, _format(like), _source(b, sources, 1), i)
            if skips:
                first = where((second == 0) & (copysign(1, second) < 0), 0, first)
            b.store(fma(first, second, Real(machine, b.load(sums))).handle, sums)
        return b.bitcast(merged(b, L2, b.load(sums)), machine.real)

    return types.float64(rows, sources, like), generate


pointer = intrinsic(_pointer)
count_up = intrinsic(_count_up)
operate = intrinsic(_operate)
call = intrinsic(_call)
weigh = intrinsic(_weigh)
dot = intrinsic(_dot)
marked_dot = intrinsic(_marked_dot)
