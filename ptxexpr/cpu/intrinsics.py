"""The parts of the CPU kernel that are written in LLVM IR: the operators, and raw pointers."""

from typing import Any

from numba import types
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from ptxexpr.cpu.machine import LlvmMachine
from ptxexpr.ops.machine import FORMATS
from ptxexpr.ops.table import OPS


def _pointer(_: Any, address: Any, like: Any) -> Any:
    """pointer(address, like): the memory at an address, as elements of the array `like`."""
    result = types.CPointer(like.dtype)

    def generate(context: Any, b: Any, _: Any, arguments: Any) -> Any:
        return b.inttoptr(arguments[0], context.get_value_type(result))

    return result(address, like), generate


def _operate(_: Any, code: Any, vectors: Any, target: Any, sources: Any, like: Any) -> Any:
    """operate(code, vectors, target, sources, like): runs an operator over a block of rows.

    `target` is an address. `sources` has an address and a step for each operand: the step is 1,
    or 0 where one vector serves every row.
    """
    fmt = FORMATS[as_dtype(like.dtype)]

    def generate(_: Any, b: Any, __: Any, arguments: Any) -> None:
        code, vectors, target, sources, _ = arguments
        machine, align = LlvmMachine(b, fmt), fmt.dtype.itemsize

        def vector_at(address: Any, index: Any) -> Any:
            return b.gep(b.inttoptr(address, machine.vector.as_pointer()), [index])

        end = b.append_basic_block("end")
        switch = b.switch(code, end)
        for number, op in enumerate(OPS):
            b.position_at_end(b.append_basic_block(op.name))
            switch.add_case(code.type(number), b.block)
            with machine.loop(vectors) as i:
                operands = []
                for place in range(op.arity):
                    address, step = (b.extract_value(sources, 2 * place + j) for j in (0, 1))
                    operands.append(b.load(vector_at(address, b.mul(i, step)), align=align))
                b.store(machine.run(op.lower, *operands), vector_at(target, i), align=align)
            b.branch(end)
        b.position_at_end(end)

    return types.void(code, vectors, target, sources, like), generate


pointer = intrinsic(_pointer)
operate = intrinsic(_operate)
