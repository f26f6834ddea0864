"""Emits constant folding for one GPU thread, with a single copy of each large subroutine.

A real call would bind the kernel to the calling convention's registers. So the fold is a loop. An
operator runs until it needs a subroutine's result, and jumps to that subroutine. The result is
kept, and the operator is run again from its start, which is cheap, to get one call further.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from ptxexpr.ir.program import CODE
from ptxexpr.ops.double_double import Body
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.passes.const_fold import fold_on
from ptxexpr.ptx.builder import Builder, Case
from ptxexpr.ptx.machine import Lanes, PtxMachine
from ptxexpr.ptx.types import F64, S32, Value, immediate

_ARITHMETIC = [CODE[name] for name in ("mul", "add", "sub", "div", "neg")]  # tested for first
_MAX_CALLS = 4  # of large subroutines, by one operator
_MAX_ARGUMENTS = 4  # float64s, of a large subroutine


def emit_fold(
    k: Builder, codes: Collection[int], code: Value, operands: Sequence[Value], otherwise: Case
) -> Value:
    """Apply the operator `code` to three float64s. `otherwise` jumps if it is not in `codes`."""
    result, lanes = k.register(F64), [(x,) for x in operands]

    def operate(machine: _Folder, number: int) -> None:
        with k.when(k.compare("eq", code, number)):
            machine.begin_operator()
            k.assign(result, *fold_on(machine, number, lanes))
            finish()

    def search(numbers: Sequence[int]) -> None:
        """Find the operator by bisection, as `brx.idx` would need the whole warp to agree."""
        if len(numbers) > 1:
            with k.when(k.compare("ge", code, numbers[half := len(numbers) // 2])):
                search(numbers[half:])
            search(numbers[:half])
        else:
            operate(machine, *numbers)
            otherwise()

    with k.block() as finish:
        for number in _ARITHMETIC:
            if number in codes:
                operate(_Folder(k), number)
        if others := sorted(set(codes).difference(_ARITHMETIC)):
            (machine := _Folder(k)).run_with_subroutines(partial(search, others))
        else:
            otherwise()
    return result


class _Folder(PtxMachine):
    def __init__(self, k: Builder) -> None:
        super().__init__(k, FLOAT64)
        self._bodies: dict[str, tuple[Body[Lanes], int]] = {}  # each with its number of arguments
        self._request: Case | None = None  # jumps to the subroutines; None where they are inlined
        self._calls = 0  # emitted so far for this operator

    def begin_operator(self) -> None:
        self._calls = 0

    def run_with_subroutines(self, operators: Case) -> None:
        """Emit `operators`, which must end by jumping away, and then what they have called."""
        k, zero = self._k, immediate(F64, 0)
        self._made = k.variable(immediate(S32, 0))  # how many calls have their results
        self._results = [(k.variable(zero), k.variable(zero)) for _ in range(_MAX_CALLS)]
        with k.block(repeat=True):
            self._callee = k.register(S32)
            self._arguments = [k.variable(zero) for _ in range(_MAX_ARGUMENTS)]
            with k.block() as self._request:
                operators()
            self._request, pair = None, (k.variable(zero), k.variable(zero))
            for number, (body, count) in enumerate(self._bodies.values()):
                with k.when(k.compare("eq", self._callee, number)):
                    self._assign_all(pair, body([(x,) for x in self._arguments[:count]]))
            for call, kept in enumerate(self._results, 1):
                is_this = k.compare("eq", self._made, call)
                self.assign(kept, self.primitive("where", (is_this,), pair, kept))

    def subroutine(
        self, name: str, body: Body[Lanes], operands: Sequence[Lanes], large: bool
    ) -> Sequence[Lanes]:
        if not (large and self._request):
            return body(operands)
        k, self._calls = self._k, self._calls + 1
        self._bodies.setdefault(name, (body, len(operands)))
        with k.when(k.compare("lt", self._made, self._calls)):
            k.assign(self._made, immediate(S32, self._calls))
            k.assign(self._callee, immediate(S32, list(self._bodies).index(name)))
            self._assign_all(self._arguments[: len(operands)], operands)
            self._request()
        return [(part,) for part in self._results[self._calls - 1]]

    def repeat(
        self,
        condition: Callable[[Sequence[Lanes]], Lanes],
        step: Body[Lanes],
        state: Sequence[Lanes],
    ) -> Sequence[Lanes]:
        request, self._request = self._request, None
        last, self._request = super().repeat(condition, step, state), request
        return last
