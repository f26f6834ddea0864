"""The interpreter's way out for library calls and rare cases: a row at a time, in local memory.

Were a thread's rows alive across a call, they would take the few registers that survive one, and
push the program counter out of its own.
"""

from collections.abc import Sequence
from functools import partial

from ptxexpr.ir.program import MAX_ARITY
from ptxexpr.ops.registry import ALL_OPS
from ptxexpr.ptx.builder import Aside
from ptxexpr.ptx.machine import Lanes
from ptxexpr.ptx.tile_loop import Frame
from ptxexpr.ptx.types import LOCAL, U32, Value, immediate

_LOCAL_BYTES = 256  # more than the operands take, as ptxas would put a small array in registers


class SlowPath:
    def __init__(
        self, frame: Frame, accumulator: Lanes, register: Lanes, operands: Sequence[Lanes]
    ) -> None:
        """An operator of one operand has it in the accumulator, and any other in `operands`."""
        self._frame, self._k = frame, (k := frame.k)
        self._accumulator, self._register = accumulator, register
        self._memory, self._code, self._codes = (
            k.reserve(LOCAL, _LOCAL_BYTES),
            k.register(U32),
            set[int](),
        )
        sources = (accumulator,), tuple(operands[:2]), tuple(operands)
        self._entries = {each: k.aside(partial(self._enter, each)) for each in sources}
        self._loop = k.aside(self._run)
        self.cases: list[Aside] = [*self._entries.values(), self._loop]  # to end the switch with

    def take(self, code: int, operands: tuple[Lanes, ...]) -> None:
        """Ends a handler. The whole warp must come."""
        self._codes.add(code)
        self._k.assign(self._code, immediate(U32, code))
        self._k.jump(self._entries[operands])

    def _enter(self, operands: Sequence[Lanes]) -> None:
        for place, operand in enumerate(operands):
            self._save(place, operand)
        self._k.jump(self._loop)

    def _run(self) -> None:
        k, size = self._k, self._frame.machine.real.size
        self._save(MAX_ARITY, self._register)
        with k.loop(immediate(U32, 0), immediate(U32, self._frame.lanes), 1, unroll=False) as lane:
            address = k.element(self._memory, lane, size)
            k.synchronize_warp()
            cases = {code: partial(self._operate, code, address) for code in sorted(self._codes)}
            k.switch(self._code, cases)
        k.synchronize_warp()
        for variables, place in (self._accumulator, 0), (self._register, MAX_ARITY):
            for variable, offset in zip(variables, self._offsets(place), strict=True):
                k.assign(variable, k.load(variable.type, self._memory, offset))

    def _operate(self, code: int, address: Value) -> None:
        k, machine = self._k, self._frame.machine
        offsets = (self._offsets(place)[0] for place in range(ALL_OPS[code].arity))
        operands = [(k.load(machine.real, address, offset),) for offset in offsets]
        k.store(address, *machine.operate(code, *operands))

    def _save(self, place: int, value: Lanes) -> None:
        for lane, offset in zip(value, self._offsets(place), strict=True):
            self._k.store(self._memory, lane, offset=offset)

    def _offsets(self, place: int) -> range:
        lanes, size = self._frame.lanes, self._frame.machine.real.size
        return range(place * lanes * size, (place + 1) * lanes * size, size)
