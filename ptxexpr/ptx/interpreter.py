"""The kernel that runs bytecode, so that a new formula costs no compile.

All of a warp's threads follow one formula, so dispatch never diverges, and each has 32 bytes of
rows in its accumulator to pay for it. Each handler is the operator's own lowering, which is why
this kernel and a compiled one give the same bits.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ptxexpr.ir import CODE, MAX_ARITY
from ptxexpr.ops.table import ALL_OPS, OPS
from ptxexpr.passes import bytecode
from ptxexpr.passes.bytecode import ACCUMULATOR, COLUMN, FAR, KINDS, NEAR, NEAR_SLOTS, SCALAR
from ptxexpr.ptx.builder import Builder, Case
from ptxexpr.ptx.layout import VECTOR_BYTES
from ptxexpr.ptx.machine import Lanes, OptimisticMachine, spread
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.straight import StraightMachine
from ptxexpr.ptx.tiles import WARP_BYTES, Frame, Variant
from ptxexpr.ptx.types import LOCAL, POINTER, S32, S64, SHARED, U32, U64, Type, Value, immediate

_VECTORS = 2
SLOT_BYTES = _VECTORS * WARP_BYTES
_WORD_BYTES = 8
_LOCAL_BYTES = 256  # more than the operands take, as ptxas would put a small array in registers
_DIV = CODE["div"]
_MOST_REGISTERS = 64  # with which 32 warps fit on a multiprocessor

# There are two kernels: one for these, and one for every operator, which needs the whole math
# library and more registers. So whatever a search goes on to meet, it compiles at most twice.
_COMMON_NAMES = """add sub mul div neg fma pow sqrt exp log log2 log10 sin cos tan tanh
abs sign floor ceil frac min max heaviside lt le gt ge eq ne and or not where"""
_COMMON = frozenset(CODE[name] for name in _COMMON_NAMES.split())
_FOR_DERIVATIVES = frozenset(CODE[name] for name in ("re", "times", "chain"))
_PARAMETERS = {
    "words": POINTER,
    "starts": POINTER,
    "far": POINTER,  # (warps, slots, SLOT_BYTES)
    "far_bytes": S64,  # for each warp
}


class InterpreterKernel(NamedTuple):
    variant: Variant
    complete: bool  # whether it has every operator

    def generate(self, arch: str) -> Module:
        own = frame("interpreter", self.variant)
        own.run(Interpreter(own, self.complete).begin)
        return own.k.finish(arch, None if self.complete else _MOST_REGISTERS)


def frame(entry: str, variant: Variant, extra: Mapping[str, Type] = {}) -> Frame:
    """For a kernel around an `Interpreter`. The `extra` parameters come before its own."""
    return Frame(entry, variant, _VECTORS, 1, {**extra, **_PARAMETERS})


def needs_complete(codes: Collection[int], *, differentiated: bool) -> bool:
    """Whether nodes with these codes are beyond the smaller kernel."""
    known = _codes(False, differentiated)
    return any(code < len(ALL_OPS) and code not in known for code in codes)


def _codes(complete: bool, differentiated: bool) -> frozenset[int]:
    codes = frozenset(range(len(OPS))) if complete else _COMMON
    return codes | _FOR_DERIVATIVES if differentiated else codes


class Interpreter:
    def __init__(self, frame: Frame, complete: bool, *, differentiated: bool = False) -> None:
        self._frame, self._codes = frame, _codes(complete, differentiated)
        self._k = k = frame.k
        self._differentiated = differentiated
        self.far = k.index(k.param("far"), k.cvt(U64, frame.block), k.param("far_bytes"))
        self._lanes = k.reserve(LOCAL, _LOCAL_BYTES)
        bases = {NEAR: k.reserve(SHARED, NEAR_SLOTS * SLOT_BYTES), FAR: self.far}
        self._slots = {kind: k.element(at, frame.lane, VECTOR_BYTES) for kind, at in bases.items()}

    def output(self, number: Value) -> Lanes:
        return self._fetch(FAR, number)

    def begin(self, formula: Value) -> Callable[[], Lanes]:
        k = self._k
        start = k.load(U64, k.element(k.param("starts"), formula, U64.size))
        self._start = k.index(k.param("words"), start, _WORD_BYTES)
        return self._run

    def _run(self) -> Lanes:
        k = self._k
        self._accumulator = self._variables()
        self._counter = k.variable(immediate(U32, 0))
        self._ahead = k.load_vector(S32, 2, self._start)
        # An exact division is long, so all its forms share one copy.
        self._dividing = self._variables(), self._variables()
        self._divide = k.tail(partial(self._operate, _DIV, *self._dividing))
        with k.forever() as leave:
            opcode, operand = self._advance()
            cases: dict[int, Case] = {bytecode.END: leave}
            for kind in COLUMN, SCALAR, NEAR, FAR:
                cases[bytecode.LOAD + kind] = partial(self._move, self._accumulator, kind, operand)
            for kind in NEAR, FAR:
                cases[bytecode.STORE + kind] = partial(self._store, kind, operand)
            for arity in range(2, MAX_ARITY + 1):
                cases[bytecode.LONG + arity] = partial(self._long, arity, operand)
            for number, form in enumerate(bytecode.FORMS, bytecode.SHORT):
                if form.code in self._codes and (self._differentiated or FAR not in form.kinds):
                    cases[number] = partial(self._short, form, operand)
            k.switch(opcode, [cases.get(number) for number in range(max(cases) + 1)])
        return self._accumulator

    def _advance(self) -> tuple[Value, Value]:
        """The next word. The one after it is fetched meanwhile."""
        k = self._k
        opcode, operand = map(k.variable, self._ahead)
        k.assign(self._counter, k.add(self._counter, 1))
        address = k.element(self._start, self._counter, _WORD_BYTES)
        self._assign(self._ahead, k.load_vector(S32, 2, address))
        return k.cvt(U32, opcode), operand

    def _short(self, form: bytecode.Form, operand: Value) -> None:
        if form.code != _DIV or self._frame.variant.fast:
            self._operate(form.code, *(self._fetch(kind, operand) for kind in form.kinds))
            return
        for variables, kind in zip(self._dividing, form.kinds, strict=True):
            self._move(variables, kind, operand)
        self._divide()

    def _long(self, arity: int, code: Value) -> None:
        k, operands = self._k, [self._variables() for _ in range(arity)]
        for variables in operands:
            opcode, operand = self._advance()
            moves = [partial(self._move, variables, kind, operand) for kind in KINDS]
            k.switch(opcode, [*[None] * bytecode.LOAD, *moves])
        cases = [
            partial(self._operate, number, *operands)
            if op.arity == arity and number in self._codes
            else None
            for number, op in enumerate(ALL_OPS)
        ]
        k.switch(k.cvt(U32, code), cases)

    def _operate(self, code: int, *operands: Lanes) -> None:
        k, variant = self._k, self._frame.variant
        k.comment(ALL_OPS[code].name)
        if _calls_library(code, variant):
            self._assign(self._accumulator, self._lane_by_lane(code, operands))
            return
        machine = StraightMachine(k, variant.format, variant.fast)
        result = machine.operate(code, *operands)
        if machine.doubt is not None:
            result = tuple(map(k.variable, result))
            with k.when(machine.doubt):
                self._assign(result, self._lane_by_lane(code, operands))
        self._assign(self._accumulator, result)

    def _lane_by_lane(self, code: int, operands: Sequence[Lanes]) -> Lanes:
        """Through local memory. Were the lanes alive across a call, they would take the few
        registers that survive one, and push the program counter out of its own."""
        k, machine, lanes = self._k, self._frame.machine, self._frame.lanes
        size = machine.real.size
        for number, lane in enumerate(x for operand in operands for x in spread(operand, lanes)):
            k.store(self._lanes, lane, offset=number * size)
        with k.loop(immediate(U32, 0), immediate(U32, lanes), 1, unroll=False) as lane:
            address = k.element(self._lanes, lane, size)
            own = [(k.load(machine.real, address, i * lanes * size),) for i in range(len(operands))]
            k.store(address, *machine.operate(code, *own))
        return tuple(k.load(machine.real, self._lanes, lane * size) for lane in range(lanes))

    def _move(self, variables: Lanes, kind: int, operand: Value) -> None:
        self._assign(variables, self._fetch(kind, operand))

    def _store(self, kind: int, operand: Value) -> None:
        self._frame.store(self._slot(kind, operand), self._accumulator)

    def _fetch(self, kind: int, operand: Value) -> Lanes:
        k, frame = self._k, self._frame
        if kind == ACCUMULATOR:
            return self._accumulator
        if kind == COLUMN:
            return frame.column(k.cvt(U32, operand))
        if kind == SCALAR:
            base = k.select(k.compare("lt", operand, 0), self._start, frame.parameters)
            return (frame.scalar(k.element(base, operand, _WORD_BYTES)),)
        return frame.load(self._slot(kind, operand), read_only=False)

    def _slot(self, kind: int, operand: Value) -> Value:
        return self._k.element(self._slots[kind], self._k.cvt(U32, operand), SLOT_BYTES)

    def _variables(self) -> Lanes:
        return tuple(self._k.register(self._frame.machine.real) for _ in range(self._frame.lanes))

    def _assign(self, variables: Collection[Value], values: Collection[Value]) -> None:
        for variable, value in zip(variables, spread(tuple(values), len(variables)), strict=True):
            self._k.assign(variable, value)


def _calls_library(code: int, variant: Variant) -> bool:
    """Whether an operator does so even off its rare paths."""
    k = Builder("probe", Signature({}))
    machine = OptimisticMachine(k, variant.format, variant.fast)
    machine.operate(code, *[machine.constant(1)] * ALL_OPS[code].arity)
    return any(line.startswith("call") for line in k.listing())
