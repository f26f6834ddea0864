"""The interpreter's slow path for library calls and rare operands: one row at a time.

The rows are spilled to local memory meanwhile. If they were live across a call, they would take
the few callee-saved registers, and the program counter would be spilled instead.
"""

from collections.abc import Sequence
from functools import partial

from ptxexpr.ir.program import MAX_ARITY
from ptxexpr.ops.registry import ALL_OPS
from ptxexpr.ptx.builder import BasicBlock
from ptxexpr.ptx.machine import Lanes
from ptxexpr.ptx.tile_loop import TileLoop
from ptxexpr.ptx.types import LOCAL, U32, Value, immediate

_LOCAL_BYTES = 256  # more than the operands take, as ptxas would put a small array in registers


class SlowPath:
    """Emits the basic blocks that all handlers share to apply an operator row by row."""

    def __init__(
        self, loop: TileLoop, accumulator: Lanes, register: Lanes, operands: Sequence[Lanes]
    ) -> None:
        """Take a unary operator's operand from `accumulator`, and any other's from `operands`."""
        self._loop, self._k = loop, (k := loop.k)
        self._accumulator, self._register = accumulator, register
        self._memory = k.reserve(LOCAL, _LOCAL_BYTES)
        self._code = k.register(U32)  # the operator to apply
        self._codes: set[int] = set()  # every operator that may come here
        sources = (accumulator,), tuple(operands[:2]), tuple(operands)
        self._entries = {
            each: k.basic_block(partial(self._spill_operands, each)) for each in sources
        }
        self._body = k.basic_block(self._run)
        self.blocks = [*self._entries.values(), self._body]  # which must follow the handlers

    def enter(self, code: int, operands: tuple[Lanes, ...]) -> None:
        """End a handler with a jump to the slow path. The whole warp must take it."""
        self._jump(code, self._entries[operands])

    def enter_division(self, code: int, flag: Value, dividend: Lanes, divisor: Lanes) -> None:
        """Take it if any thread has the flag. The others have their quotients in the accumulator.

        Before sm_90 ptxas allows for a call at each vote, across which the operands would be
        spilled on the fast path too. So they do not outlive it, and those others divide by 1.
        """
        k = self._k
        with k.when(flag):
            self._spill_all([dividend, divisor])
        with k.when(k.vote_any(flag)):
            with k.when(k.logic("not", flag)):
                self._spill_all([self._accumulator, self._loop.machine.constant(1) * len(divisor)])
            self._jump(code, self._body)

    def _jump(self, code: int, to: BasicBlock) -> None:
        self._codes.add(code)
        self._k.assign(self._code, immediate(U32, code))
        self._k.jump(to)

    def _spill_operands(self, operands: Sequence[Lanes]) -> None:
        self._spill_all(operands)
        self._k.jump(self._body)

    def _spill_all(self, operands: Sequence[Lanes]) -> None:
        for index, operand in enumerate(operands):
            self._spill(index, operand)

    def _run(self) -> None:
        """Apply the operator to each spilled row, then reload the accumulator and the register."""
        k, size = self._k, self._loop.real.size
        self._spill(MAX_ARITY, self._register)
        rows = immediate(U32, self._loop.thread_rows)
        with k.loop(immediate(U32, 0), rows, 1, unroll=False) as row:
            address = k.element(self._memory, row, size)
            k.synchronize_warp()
            cases = {code: partial(self._operate, code, address) for code in sorted(self._codes)}
            k.switch(self._code, cases)
        k.synchronize_warp()
        for variables, index in (self._accumulator, 0), (self._register, MAX_ARITY):
            for variable, offset in zip(variables, self._offsets(index), strict=True):
                k.assign(variable, k.load(variable.type, self._memory, offset))

    def _operate(self, code: int, address: Value) -> None:
        k, machine = self._k, self._loop.machine
        offsets = (self._offsets(index)[0] for index in range(ALL_OPS[code].arity))
        operands = [(k.load(machine.real, address, offset),) for offset in offsets]
        k.store(address, *machine.operate(code, *operands))

    def _spill(self, index: int, value: Lanes) -> None:
        for element, offset in zip(value, self._offsets(index), strict=True):
            self._k.store(self._memory, element, offset=offset)

    def _offsets(self, index: int) -> range:
        """Return the byte offset of each row of the spilled value with this index."""
        rows, size = self._loop.thread_rows, self._loop.real.size
        return range(index * rows * size, (index + 1) * rows * size, size)
