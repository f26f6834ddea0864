"""The CPU kernel that adds up the products of derivatives and cotangents."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.cpu.interpreter import (
    Code,
    Columns,
    fill_block,
    for_each_block,
    interpret,
)
from ptxexpr.backends.cpu.intrinsics import add_up
from ptxexpr.backends.cpu.scratch import Arena, Scratch
from ptxexpr.backends.cpu.vectors import load_wide, store
from ptxexpr.backends.cpu.work_queue import Tasks
from ptxexpr.ir.program import Floats
from ptxexpr.jit.loops import address, helper, pointer, subroutine
from ptxexpr.jit.vector_machine import SIMD_BYTES, LlvmMachine
from ptxexpr.ops.chain_rule import pull_back
from ptxexpr.ops.machine import FLOAT64, FORMATS
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.util.strided import address_of


class SinkArguments(NamedTuple):
    by_parameter: Any  # the two parts of a `VjpLayout`
    by_column: Any
    bundle: int
    outputs: NDArray[np.int32]  # the output of each formula and derivative
    cotangents: int  # the address of (formulas, rows)
    formula_stride: int  # in bytes
    row_stride: int

    @staticmethod
    def of(job: Job, arguments: Arguments, out: Floats) -> "SinkArguments":
        layout, outputs, given = job.layout, job.ir_plan.encoding().outputs, arguments.cotangents
        assert layout and isinstance(outputs, np.ndarray) and given is not None
        cotangents = address_of(given), given.strides[0], given.strides[1]
        return SinkArguments(*layout.split(out), layout.bundle, outputs, *cotangents)


@helper
def run(
    thread: int, code: Code, columns: Columns, sink: SinkArguments, arena: Arena, tasks: Tasks
) -> None:
    for_each_block(_run_block, thread, code, columns, sink, arena, tasks)


@helper
def _run_block(
    code: Code,
    sink: SinkArguments,
    scratch: Scratch,
    formula: int,
    segment: int,
    row: int,
    count: int,
) -> None:
    like, parameters = scratch.scalars, sink.by_parameter.shape[2]
    lanes = SIMD_BYTES // like.itemsize
    vectors = (count + lanes - 1) // lanes
    rows = vectors * lanes
    interpret(code, formula, scratch, vectors, 0)

    cotangents, products = scratch.wide, scratch.wide + 8 * rows
    first = sink.cotangents + formula * sink.formula_stride + row * sink.row_stride
    for i in range(count):
        pointer(cotangents, np.float64)[i] = pointer(first + i * sink.row_stride, like.dtype)[0]
    for i in range(count, rows):
        pointer(cotangents, np.float64)[i] = 0

    for column in range(sink.outputs.shape[1]):
        if sink.outputs[formula, column]:
            derivatives = fill_block(scratch, sink.outputs[formula, column], vectors)
            if column < parameters:
                for i in range(rows):
                    pointer(products, np.float64)[i] = 0
                _add_products(rows, products, cotangents, derivatives, like)
                add_up(rows, address(sink.by_parameter[segment, formula]) + 8 * column, products)
            else:
                sums = address(sink.by_column[formula // sink.bundle, column - parameters])
                _add_products(rows, sums + 8 * row, cotangents, derivatives, like)


@subroutine(returns=False)
def _add_products(b: Any, rows: Any, sums: Any, wide: Any, derivatives: Any, like: Any) -> None:
    """Add to each row's float64 sum its float64 cotangent, in `wide`, times its derivative."""
    machine, step = LlvmMachine(b, FLOAT64), rows.type(1)
    columns = (FLOAT64, sums), (FLOAT64, wide), (FORMATS[like], derivatives)
    with machine.loop(b.udiv(rows, rows.type(machine.lanes))) as i:
        operands = (load_wide(machine, b, fmt, (column, step), i) for fmt, column in columns)
        store(b, pull_back(*operands).handle, sums, i)
