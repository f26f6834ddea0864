"""The CPU kernel for fused formulas: it stores each output where that formula's values belong."""

from typing import NamedTuple

from ptxexpr.backends.cpu.interpreter import (
    Code,
    Columns,
    fill_block,
    for_each_block,
    interpret,
)
from ptxexpr.backends.cpu.scratch import Arena, Scratch
from ptxexpr.backends.cpu.work_queue import Tasks
from ptxexpr.ir.program import Integers
from ptxexpr.jit.loops import helper, pointer
from ptxexpr.jit.vector_machine import SIMD_BYTES


class SinkArguments(NamedTuple):
    out: Integers  # one address, of (outputs, rows)
    pitch: int  # between outputs, in bytes
    outputs: int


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
    like = scratch.scalars
    lanes = SIMD_BYTES // like.itemsize
    vectors = (count + lanes - 1) // lanes
    interpret(code, formula, scratch, vectors, 0)
    for output in range(sink.outputs):
        source = pointer(fill_block(scratch, output, vectors), like.dtype)
        target = pointer(sink.out[0] + output * sink.pitch + row * like.itemsize, like.dtype)
        for i in range(count):
            target[i] = source[i]
