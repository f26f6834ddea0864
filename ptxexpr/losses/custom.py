"""A loss of the user's own: a formula for each row's term, made into a reduction."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptxexpr.errors import LimitError
from ptxexpr.frontend import macros
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.ir.program import LITERAL, OUTPUT, VARIABLE, Program
from ptxexpr.losses.reductions import Reduction
from ptxexpr.ops.machine import Real, fma
from ptxexpr.ops.registry import ALL_OPS
from ptxexpr.passes.autodiff import Wrt, differentiate
from ptxexpr.passes.simplify import simplify
from ptxexpr.util.fifo_cache import FifoCache

OPERANDS = "prediction", "target"
# The GPU's kernel has the term's code once for each of a thread's rows, with weights and without.
MOST_NODES = 200

# An expression is known by its id, as sympy's equality is looser than ours and its hash recurses.
# The entry holds it, so that the id cannot become another's.
_known: FifoCache[tuple[str | int, Vocabulary], tuple[object, Reduction]] = FifoCache(256)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Custom(Reduction):
    program: Program

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduction, (self.program,)


def read(formula: object, dialect: Vocabulary) -> Reduction:
    """It is plain mathematics, whatever the dialect replaces, but may use what that adds."""
    key = formula if type(formula) is str else id(formula), dialect
    if (entry := _known.get(key)) is None:
        program = macros.read_body(formula, OPERANDS, macros.additions(dialect))
        _known.put(key, entry := (formula, _reduction(program)))
    return entry[1]


@functools.lru_cache(maxsize=256)
def _reduction(program: Program) -> Reduction:
    """Equal formulas give the same object, and so the same kernels."""
    term = simplify(program)
    if term.size > MOST_NODES:
        raise LimitError(f"it has {term.size} nodes, written out, and the limit is {MOST_NODES}")

    def terms(p: Real, y: Real, _: Real) -> list[Real]:
        return [fma(p, 0, _run(term, p, y))]  # which is NaN if p is not finite, whatever the term

    def d(p: Real, y: Real, _: Real) -> Real:
        both = differentiate(program, Wrt((0, -1), (), 1), outputs := np.empty((1, 1), np.int32))
        return _run(simplify(both), p, y) if outputs.any() else 0 * p

    return _Custom(
        "custom", terms, d=d, codes=frozenset(term.nodes.codes.tolist()), program=program
    )


def _run(program: Program, *operands: Real) -> Real:
    """The last node of one formula, on the operands' machine."""
    [nodes], machine, values = program.formulas(), operands[0].machine, list[Real]()
    for code, places, value in nodes:
        if code == VARIABLE:
            values.append(operands[int(value)])
        elif code == LITERAL:
            values.append(Real(machine, machine.constant(value)))
        else:
            arguments = [values[place] for place in places]
            values.append(arguments[0] if code == OUTPUT else ALL_OPS[code].lower(*arguments))
    return values[-1]
