"""The kernel that runs bytecode, so that a new formula costs no compile.

All of a warp's threads follow one formula, so dispatch never diverges, and each thread's
accumulator holds 32 bytes of rows to amortise it. Each handler is the operator's own lowering,
which is why this kernel and a compiled one give the same bits.
"""

from collections.abc import Collection
from functools import partial, reduce
from typing import NamedTuple

from ptxexpr.ir import bytecode
from ptxexpr.ir.bytecode import (
    ACCUMULATOR,
    COLUMN,
    GLOBAL_SLOT,
    GUARD,
    KINDS,
    LOAD,
    NUM_SHARED_SLOTS,
    REGISTER,
    SCALAR,
)
from ptxexpr.ir.program import CODE, FIRST_LATE, MAX_ARITY, SPECIAL
from ptxexpr.losses.gram import Gram
from ptxexpr.ops.machine import FLOAT32, Format
from ptxexpr.ops.registry import ALL_OPS, CHAIN_RULE_OPS, COMMON_NAMES, CORE_OPS, TRAP_OPS
from ptxexpr.ptx.access_layout import VECTOR_BYTES
from ptxexpr.ptx.architectures import Limits
from ptxexpr.ptx.builder import WARP, Case
from ptxexpr.ptx.cost import library_calls
from ptxexpr.ptx.decode import PAGE_BYTES, Decoder
from ptxexpr.ptx.div_sqrt import BranchlessMachine
from ptxexpr.ptx.machine import Lanes
from ptxexpr.ptx.module import Module
from ptxexpr.ptx.sinks import emitter_class
from ptxexpr.ptx.slow_path import SlowPath
from ptxexpr.ptx.tile_loop import WARP_BYTES, Evaluator, Outputs, OutputSlots, TileLoop
from ptxexpr.ptx.types import LOCAL, POINTER, S64, U32, U64, Value, immediate
from ptxexpr.runtime.sinks import Sink

_VECTORS = 2  # in a thread's accumulator
SLOT_BYTES = _VECTORS * WARP_BYTES  # of one value over a tile, at most
_MAX_REGISTERS = 64  # with which 32 warps fit on a multiprocessor
_MAX_REGISTERS_DIFFERENTIATED = 80  # with which 24 do
# These operators are long, so all the forms of each share one body.
_PRODUCTS = CODE["times"], CODE["trap_mul"], CODE["trap_times"]
_QUOTIENTS = _DIV, _TRAP_DIV = CODE["div"], CODE["trap_div"]
_WHOLE_POWER = CODE["whole_power"]  # which is long and rare, and so takes the slow path

# There are two kernels: one for these operators, and a complete one, which needs the whole math
# library and more registers. So whatever core operators a search goes on to meet, it compiles at
# most twice. Late operators are added to either kernel when they are used.
_COMMON = frozenset(CODE[name] for name in COMMON_NAMES)
_FOR_DERIVATIVES = frozenset([CODE["re"], *(CODE[op.name] for op in CHAIN_RULE_OPS)])
_TRAPS = frozenset(CODE[op.name] for op in TRAP_OPS)  # which a fit's kernel leaves out
# The handlers that run most often, in the order in which they are laid out.
_HOT_NAMES = """add sub mul times div trap_mul trap_times trap_div trap_underflow guard
sqrt sin cos exp log neg abs gt eq where"""
_HOT = [LOAD, *(CODE[name] for name in _HOT_NAMES.split())]
# These handlers are so long that a loop over two halves of the rows, in half the code, is faster.
_HALVED = frozenset(CODE[name] for name in ("sin", "cos", "exp", "log", "log2", "log10"))
_PARAMETERS = {
    "words": POINTER,  # see `Bytecode`
    "spans": POINTER,
    "spill": POINTER,  # the global slots: (warps, slots, SLOT_BYTES)
    "spill_bytes": S64,  # the stride between warps
}
# Where only the GPU knows how many slots the formulas need, as many warps run as `spill` can hold.
_SHARING_PARAMETERS = {
    "slots": POINTER,  # (1,) in int32: `Bytecode.slots`
    "spill_slots": U32,  # in all of `spill`
}


class InterpreterKernel(NamedTuple):
    """Holds all that the kernel's text depends on, and so is also its key in a cache."""

    format: Format
    fast: bool
    sink: Sink
    complete: bool  # whether it has every core operator
    shares_spill: bool = False  # whether it shares the global slots out among its warps itself
    grouped: bool = False  # whether each task takes one group's rows
    late: frozenset[int] = frozenset()  # from `late_in_kernel`
    limits: Limits = Limits()

    def generate(self, arch: str) -> Module:
        emitter = emitter_class(self.sink)
        # With a fit's products, handlers of eight rows would overflow the instruction cache.
        is_fit = isinstance(self.sink, Gram) and self.sink.whole
        is_narrow = is_fit and self.format is FLOAT32
        parameters = emitter.parameters(self.sink) | _PARAMETERS
        if self.shares_spill:
            del parameters["spill_bytes"]
            parameters |= _SHARING_PARAMETERS
        loop = TileLoop(
            "interpreter",
            self.format,
            self.fast,
            parameters,
            vectors=1 if is_narrow else _VECTORS,
            workers=2 if self.limits.few_blocks else 1,
            grouped=self.grouped,
            weak_float64=self.limits.weak_float64,
        )
        differentiated = emitter.reads_slots  # as only derivatives give a formula several outputs
        codes = _supported_codes(self.complete, differentiated) | self.late
        codes = codes - _TRAPS if is_fit else codes
        interpreter = _Interpreter(loop, codes, differentiated, self)
        loop.run(interpreter, emitter(loop, self.sink))
        is_roomy = differentiated and not is_narrow
        limit = _MAX_REGISTERS_DIFFERENTIATED if is_roomy else _MAX_REGISTERS
        return loop.k.finish(arch, None if self.complete else limit)


def needs_complete(codes: Collection[int], *, differentiated: bool) -> bool:
    """Return whether nodes with these codes need an operator that the smaller kernel lacks."""
    supported = _supported_codes(False, differentiated)
    return any(code in SPECIAL or (code < FIRST_LATE and code not in supported) for code in codes)


def _supported_codes(complete: bool, differentiated: bool) -> frozenset[int]:
    codes = (frozenset(range(len(CORE_OPS))) if complete else _COMMON) | {_WHOLE_POWER}
    return codes | _FOR_DERIVATIVES | _TRAPS if differentiated else codes


class _Interpreter(Evaluator, OutputSlots):
    """Emits the dispatch loop and its handlers. Several outputs are left in the global slots."""

    def __init__(
        self, loop: TileLoop, codes: frozenset[int], differentiated: bool, kernel: InterpreterKernel
    ) -> None:
        k = loop.k
        self._loop, self._k, self._machine = loop, k, loop.machine
        self._codes = codes | {LOAD}
        self._differentiated, self._slot_bytes = differentiated, loop.tile_rows * loop.real.size
        self._decoder = Decoder(loop, loop.reserve_shared(PAGE_BYTES), self._slot_bytes)
        size = NUM_SHARED_SLOTS * self._slot_bytes
        if kernel.limits.few_blocks:  # Local memory takes room in L1 only for the slots in use.
            self._near_slots = k.reserve(LOCAL, size // WARP)
        else:
            self._near_slots = k.element(loop.reserve_shared(size), loop.lane, VECTOR_BYTES)
        self._spill_bytes: Value | None = None
        if kernel.shares_spill:
            slots = k.sub(k.load(U32, k.param("slots")), NUM_SHARED_SLOTS)
            loop.max_workers = k.div(k.param("spill_slots"), slots)
            self._spill_bytes = k.mul(k.cvt(S64, slots), self._slot_bytes)
        # Other formulas seldom use the global slots, so their address gets no register of its own.
        self._global_slots = self._thread_global_slots() if differentiated else None

        self._accumulator, self._register = self._new_registers(), self._new_registers()
        self._operands = operands = [self._new_registers() for _ in range(MAX_ARITY)]
        self._slow_path = SlowPath(loop, self._accumulator, self._register, operands)
        self._bodies: dict[int, Case] = {}
        self._div_entries: dict[int, list[Case]] = {}
        for code in sorted(_PRODUCTS + _QUOTIENTS, key=_HOT.index):
            both = operands[:2] if code in _QUOTIENTS else (self._accumulator, operands[0])
            self._bodies[code] = k.shared_tail(partial(self._operate, code, *both))
            if code in _QUOTIENTS:
                entries = (partial(self._enter_div, code, side) for side in range(2))
                self._div_entries[code] = list(map(k.shared_tail, entries))

    def begin(self, formula: Value) -> None:
        self._decoder.begin(formula)
        if not self._differentiated:
            self._clear()

    def _clear(self) -> None:
        for variables in self._accumulator, self._register:  # which may be stored before any use
            self._machine.assign(variables, self._machine.constant(0))

    def evaluate(self) -> Outputs:
        k, decoder = self._k, self._decoder
        if self._differentiated:  # for each tile, which leaves their registers to the sink
            self._clear()
        decoder.rewind()
        with k.forever() as leave:
            cases: dict[int, Case] = {bytecode.END: leave, bytecode.FETCH: decoder.fetch_page}
            forms = enumerate(bytecode.FORMS, bytecode.SHORT)
            for opcode, form in sorted(forms, key=lambda each: self._layout_rank(each[1])):
                if form.code == GUARD and GUARD in self._codes:
                    cases[opcode] = partial(self._run_guard, form, leave)
                elif form.code in self._codes:
                    cases[opcode] = partial(self._run_short, form)
            for arity in range(2, MAX_ARITY + 1):
                cases[bytecode.LONG + arity] = partial(self._run_long, arity)
            k.switch(decoder.opcode, cases, *self._slow_path.blocks)
        return Outputs(self._accumulator, self if self._differentiated else None)

    def slots_address(self) -> Value:
        k = self._k
        stride = self._spill_bytes or k.param("spill_bytes")
        return k.index(k.param("spill"), k.cvt(U64, self._loop.worker), stride)

    def load_output(self, index: Value) -> Lanes:
        return self._read_operand(GLOBAL_SLOT, self._k.mul(index, self._slot_bytes))

    def _layout_rank(self, form: bytecode.Form) -> tuple[bool, int]:
        """Rank a handler so that the hot ones lie together, as the instruction cache prefetches."""
        spills = GLOBAL_SLOT in (form.store, *form.kinds) and not self._differentiated
        repeats_operand = form.code != LOAD and form.kinds == (ACCUMULATOR, ACCUMULATOR)
        return spills or repeats_operand, _HOT.index(form.code) if form.code in _HOT else len(_HOT)

    def _run_short(self, form: bytecode.Form) -> None:
        """Emit the handler of a short instruction, whose opcode gives its operands' kinds."""
        code, kinds, store = form
        words = iter(self._decoder.advance(form.words))
        if store == REGISTER:
            self._machine.assign(self._register, self._copy(self._accumulator))
        elif store:
            self._loop.store(self._slot_address(store, next(words).operand), self._accumulator)
        operands = [
            self._read_operand(kind, next(words).operand if kind > REGISTER else None)
            for kind in kinds
        ]
        if code == LOAD:
            self._machine.assign(self._accumulator, *operands)
        elif code in _PRODUCTS:
            self._machine.assign(self._operands[0], operands[1])
            if kinds[0] != ACCUMULATOR:
                self._machine.assign(self._accumulator, operands[0])
            self._bodies[code]()
        elif code in _QUOTIENTS and not self._machine.fast:
            side = operands.index(self._accumulator)
            self._machine.assign(self._operands[1 - side], operands[1 - side])
            self._div_entries[code][side]()
        else:
            self._operate(code, *operands)

    def _run_guard(self, form: bytecode.Form, leave: Case) -> None:
        """Emit the handler of a guard, which ends the formula if all the tile's rows pass."""
        k = self._k
        self._run_short(form)
        fails = (k.compare("eq", row, immediate(row.type, 0)) for row in self._accumulator)
        with k.when(k.logic("not", k.vote_any(reduce(partial(k.logic, "or"), fails)))):
            leave()

    def _enter_div(self, code: int, side: int) -> None:
        """Make the accumulator the dividend (side 0) or the divisor (1), and go on to divide."""
        self._machine.assign(self._operands[side], self._copy(self._accumulator))
        self._bodies[code]()

    def _copy(self, value: Lanes) -> Lanes:
        """Copy by adding -0. ptxas would defer a `mov`, and then need twice as many for a swap."""
        return self._machine.run(lambda x: x + -0.0, value)

    def _run_long(self, arity: int) -> None:
        """Emit the handler of a long instruction: a switch on each kind, then on the operator."""
        k, operands = self._k, self._operands[:arity]
        first, *words = self._decoder.advance(1 + arity)
        for variables, (kind, operand) in zip(operands, words, strict=True):
            k.switch(kind, {each: partial(self._move, variables, each, operand) for each in KINDS})
        codes = (code for code in self._codes - {LOAD} if ALL_OPS[code].arity == arity)
        cases = {code: partial(self._operate, code, *operands) for code in sorted(codes)}
        k.switch(k.cvt(U32, first.operand), cases)

    def _operate(self, code: int, *operands: Lanes) -> None:
        """Apply an operator, and leave its result in the accumulator."""
        k, fmt, fast = self._k, self._machine.format, self._machine.fast
        k.comment(ALL_OPS[code].name)
        if code == _WHOLE_POWER or library_calls(code, fmt, fast):
            self._slow_path.enter(code, operands)
            return
        machine = BranchlessMachine(k, fmt, fast)
        # A float32 quotient that is small enough to trap takes the slow path anyway.
        is_untrapped = code == _TRAP_DIV and fmt is FLOAT32 and not fast
        result = machine.operate(_DIV if is_untrapped else code, *operands)
        if code in _QUOTIENTS and machine.needs_slow_path is not None:
            machine.assign(self._accumulator, result)
            self._slow_path.enter_division(code, machine.needs_slow_path, *operands)
            return
        if machine.needs_slow_path is not None:
            with k.when(k.vote_any(machine.needs_slow_path)):
                self._slow_path.enter(code, operands)
        if code in _HALVED and not fast:
            # `result` goes unused, so ptxas keeps only the code that sets `needs_slow_path`.
            half = self._loop.thread_rows // 2
            first, second = self._accumulator[:half], self._accumulator[half:]
            with k.twice():
                done = BranchlessMachine(k, fmt, fast).operate(code, first)
                machine.assign(first, second)
                machine.assign(second, done)
        else:
            machine.assign(self._accumulator, result)

    def _move(self, variables: Lanes, kind: int, operand: Value) -> None:
        self._machine.assign(variables, self._read_operand(kind, operand))

    def _read_operand(self, kind: int, operand: Value | None) -> Lanes:
        """Return the thread's rows of an operand, given its kind and its decoded word."""
        k, loop = self._k, self._loop
        if kind <= REGISTER:
            return (self._accumulator, self._register)[kind]
        assert operand
        if kind == COLUMN:
            return loop.load_column(k.cvt(U32, operand))
        if kind == SCALAR:
            return (k.bitcast(loop.real, operand),)
        return loop.load(self._slot_address(kind, operand), read_only=False)

    def _slot_address(self, kind: int, offset: Value) -> Value:
        """Return the address of the thread's first vector in the slot at this byte offset."""
        k, offset = self._k, self._k.cvt(U32, offset)
        if kind == GLOBAL_SLOT:
            return k.element(self._global_slots or self._thread_global_slots(), offset, 1)
        is_private = self._near_slots.type is LOCAL
        return k.element(self._near_slots, k.div(offset, WARP) if is_private else offset, 1)

    def _thread_global_slots(self) -> Value:
        return self._k.element(self.slots_address(), self._loop.lane, VECTOR_BYTES)

    def _new_registers(self) -> Lanes:
        return tuple(self._k.register(self._loop.real) for _ in range(self._loop.thread_rows))
