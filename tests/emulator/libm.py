"""Apply functions of the host's libm to arrays. NumPy has no fused multiply-add."""

import ctypes
import ctypes.util
import functools

import numpy as np
from llvmlite import binding, ir

_LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
_REALS = {np.dtype("f4"): ir.FloatType(), np.dtype("f8"): ir.DoubleType()}


def apply(name, *operands):
    """Return the function's values at 1-D operands of one dtype, which must be the function's."""
    table = np.array(operands)
    _row_loop(table.dtype, len(table))(_address(name), table.ctypes.data, table.shape[1])
    return table[0]


@functools.cache
def _address(name):
    return ctypes.cast(_LIBM[name], ctypes.c_void_p).value


@functools.cache
def _row_loop(dtype, arity):
    """Compile a loop that calls a function on each column of a table, into the table's first row.

    It is a hundred times faster than one ctypes call for each thread.
    """
    real, integer, module = _REALS[dtype], ir.IntType(64), ir.Module()
    parameters = ir.FunctionType(real, [real] * arity).as_pointer(), real.as_pointer(), integer
    loop = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), "loop")
    function, table, count = loop.args
    entry, body, end = (loop.append_basic_block() for _ in range(3))
    ir.IRBuilder(entry).branch(body)
    ir.IRBuilder(end).ret_void()

    b = ir.IRBuilder(body)
    column = b.phi(integer)
    cells = [b.gep(table, [b.add(column, b.mul(count, integer(row)))]) for row in range(arity)]
    b.store(b.call(function, [b.load(cell) for cell in cells]), cells[0])
    column.add_incoming(integer(0), entry)
    column.add_incoming(following := b.add(column, integer(1)), body)
    b.cbranch(b.icmp_signed("<", following, count), body, end)

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    prototype = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    compiled = prototype(engine.get_function_address("loop"))
    compiled.engine = engine  # which owns the code
    return compiled
