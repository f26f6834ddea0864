"""The kernel that runs bytecode, so that a new formula costs no compile.

All of a warp's threads follow one formula, so dispatch never diverges, and each has 32 bytes of
rows in its accumulator to pay for it. Each handler is the operator's own lowering, which is why
this kernel and a compiled one give the same bits.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ptxexpr.ir import bytecode
from ptxexpr.ir.bytecode import (
    ACCUMULATOR,
    COLUMN,
    GLOBAL_SLOT,
    KINDS,
    LOAD,
    NUM_SHARED_SLOTS,
    REGISTER,
    SCALAR,
    SHARED_SLOT,
)
from ptxexpr.ir.program import CODE, MAX_ARITY
from ptxexpr.ops.registry import ALL_OPS, CHAIN_RULE_OPS, OPS
from ptxexpr.ptx.access_layout import VECTOR_BYTES
from ptxexpr.ptx.builder import Case
from ptxexpr.ptx.cost import library_calls
from ptxexpr.ptx.decode import PAGE_BYTES, Pages
from ptxexpr.ptx.div_sqrt import BranchlessMachine
from ptxexpr.ptx.machine import Lanes
from ptxexpr.ptx.module import Module
from ptxexpr.ptx.slow_path import SlowPath
from ptxexpr.ptx.tile_loop import WARP_BYTES, Frame, Variant
from ptxexpr.ptx.types import POINTER, S64, SHARED, U32, U64, Type, Value, immediate

_VECTORS = 2
SLOT_BYTES = _VECTORS * WARP_BYTES
_DIV, _TIMES = CODE["div"], CODE["times"]
_MOST_REGISTERS = 64  # with which 32 warps fit on a multiprocessor

# There are two kernels: one for these, and one for every operator, which needs the whole math
# library and more registers. So whatever a search goes on to meet, it compiles at most twice.
_COMMON_NAMES = """add sub mul div neg fma pow sqrt exp log log2 log10 sin cos tan tanh
abs sign floor ceil frac min max heaviside lt le gt ge eq ne and or not where"""
_COMMON = frozenset(CODE[name] for name in _COMMON_NAMES.split())
_FOR_DERIVATIVES = frozenset([CODE["re"], *(CODE[op.name] for op in CHAIN_RULE_OPS)])
_BUSY_NAMES = "add sub mul times div sqrt sin cos exp log neg abs gt eq where"
_BUSY = [LOAD, *(CODE[name] for name in _BUSY_NAMES.split())]
# These are so long that half of the lanes at a time, in half the code, is faster.
_HALVED = frozenset(CODE[name] for name in ("sin", "cos", "exp", "log", "log2", "log10"))
_PARAMETERS = {
    "words": POINTER,
    "spans": POINTER,
    "spill": POINTER,  # (warps, slots, SLOT_BYTES)
    "spill_bytes": S64,  # for each warp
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
        self._frame, self._codes = frame, _codes(complete, differentiated) | {LOAD}
        self._k, self._assign, self._differentiated = frame.k, frame.machine.assign, differentiated
        shared = frame.k.reserve(SHARED, NUM_SHARED_SLOTS * SLOT_BYTES + PAGE_BYTES)
        self._near = frame.k.element(shared, frame.lane, VECTOR_BYTES)
        page = frame.k.element(shared, immediate(U32, NUM_SHARED_SLOTS), SLOT_BYTES)
        self._pages = Pages(frame, page, SLOT_BYTES)
        self._far = self._own_far() if differentiated else None

        self._accumulator, self._register = self._variables(), self._variables()
        self._operands = operands = [self._variables() for _ in range(MAX_ARITY)]
        self._rare = SlowPath(frame, self._accumulator, self._register, operands)
        # These two operators are long, so all the forms of each share one body.
        self._product = frame.k.tail(partial(self._operate, _TIMES, self._accumulator, operands[0]))
        self._quotient = frame.k.tail(partial(self._operate, _DIV, *operands[:2]))
        self._quotients = [frame.k.tail(partial(self._divide_held, side)) for side in range(2)]

    def far(self) -> Value:
        """The warp's far slots."""
        k = self._k
        return k.index(k.param("spill"), k.cvt(U64, self._frame.block), k.param("spill_bytes"))

    def output(self, number: Value) -> Lanes:
        return self._fetch(GLOBAL_SLOT, self._k.mul(number, SLOT_BYTES))

    def begin(self, formula: Value) -> Callable[[], Lanes]:
        self._pages.begin(formula)
        for variables in self._accumulator, self._register:  # which may be stored before any use
            self._assign(variables, self._frame.machine.constant(0))
        return self._run

    def _run(self) -> Lanes:
        k, pages = self._k, self._pages
        pages.rewind()
        with k.forever() as leave:
            cases: dict[int, Case] = {bytecode.END: leave, bytecode.FETCH: pages.fetch}
            forms = enumerate(bytecode.FORMS, bytecode.SHORT)
            for number, form in sorted(forms, key=lambda each: self._rarity(each[1])):
                if form.code in self._codes:
                    cases[number] = partial(self._short, form)
            for arity in range(2, MAX_ARITY + 1):
                cases[bytecode.LONG + arity] = partial(self._long, arity)
            k.switch(pages.opcode, cases, *self._rare.cases)
        return self._accumulator

    def _rarity(self, form: bytecode.Form) -> tuple[bool, int]:
        """The busy handlers must lie together, as the instruction cache reads ahead."""
        far = GLOBAL_SLOT in (form.store, *form.kinds) and not self._differentiated
        odd = form.code != LOAD and form.kinds == (ACCUMULATOR, ACCUMULATOR)
        return far or odd, _BUSY.index(form.code) if form.code in _BUSY else len(_BUSY)

    def _short(self, form: bytecode.Form) -> None:
        code, kinds, store = form
        words = iter(self._pages.take(form.words))
        if store == REGISTER:
            self._assign(self._register, self._copy(self._accumulator))
        elif store:
            self._frame.store(self._slot(store, next(words).operand), self._accumulator)
        operands = [self._fetch(x, next(words).operand if x > REGISTER else None) for x in kinds]
        if code == LOAD:
            self._assign(self._accumulator, *operands)
        elif code == _TIMES:
            self._assign(self._operands[0], operands[1])
            self._product()
        elif code == _DIV and not self._frame.variant.fast:
            self._divide(operands)
        else:
            self._operate(code, *operands)

    def _divide(self, operands: Sequence[Lanes]) -> None:
        held = operands.index(self._accumulator)
        self._assign(self._operands[1 - held], operands[1 - held])
        self._quotients[held]()

    def _divide_held(self, side: int) -> None:
        self._assign(self._operands[side], self._copy(self._accumulator))
        self._quotient()

    def _copy(self, value: Lanes) -> Lanes:
        """ptxas would put a move off, and then need twice as many to swap the registers."""
        return self._frame.machine.run(lambda x: x + -0.0, value)

    def _long(self, arity: int) -> None:
        k, operands = self._k, self._operands[:arity]
        first, *words = self._pages.take(1 + arity)
        for variables, (kind, operand) in zip(operands, words, strict=True):
            k.switch(kind, {each: partial(self._move, variables, each, operand) for each in KINDS})
        codes = (code for code in self._codes - {LOAD} if ALL_OPS[code].arity == arity)
        cases = {code: partial(self._operate, code, *operands) for code in sorted(codes)}
        k.switch(k.cvt(U32, first.operand), cases)

    def _operate(self, code: int, *operands: Lanes) -> None:
        k, variant = self._k, self._frame.variant
        k.comment(ALL_OPS[code].name)
        if library_calls(code, variant.format, variant.fast):
            self._rare.take(code, operands)
            return
        machine = BranchlessMachine(k, variant.format, variant.fast)
        result = machine.operate(code, *operands)
        if machine.needs_slow_path is not None:
            with k.when(k.vote_any(machine.needs_slow_path)):
                self._rare.take(code, operands)
        if code in _HALVED and not variant.fast:
            half = self._frame.lanes // 2  # and ptxas drops all of `result` but the doubt
            first, second = self._accumulator[:half], self._accumulator[half:]
            with k.twice():
                done = BranchlessMachine(k, variant.format, variant.fast).operate(code, first)
                self._assign(first, second)
                self._assign(second, done)
        else:
            self._assign(self._accumulator, result)

    def _move(self, variables: Lanes, kind: int, operand: Value) -> None:
        self._assign(variables, self._fetch(kind, operand))

    def _fetch(self, kind: int, operand: Value | None) -> Lanes:
        k, frame = self._k, self._frame
        if kind <= REGISTER:
            return (self._accumulator, self._register)[kind]
        assert operand
        if kind == COLUMN:
            return frame.column_at(k.cvt(U32, operand))
        if kind == SCALAR:
            return (k.bitcast(frame.machine.real, operand),)
        return frame.load(self._slot(kind, operand), read_only=False)

    def _slot(self, kind: int, offset: Value) -> Value:
        k = self._k
        base = self._near if kind == SHARED_SLOT else self._far or self._own_far()
        return k.element(base, k.cvt(U32, offset), 1)

    def _own_far(self) -> Value:
        return self._k.element(self.far(), self._frame.lane, VECTOR_BYTES)

    def _variables(self) -> Lanes:
        return tuple(self._k.register(self._frame.machine.real) for _ in range(self._frame.lanes))
