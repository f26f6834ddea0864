"""A loss of the user's own: a formula for each row's term, made into a reduction."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptxexpr.errors import LimitError
from ptxexpr.frontend import macros
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.ir.program import CODE, LITERAL, OUTPUT, VARIABLE, Program
from ptxexpr.losses.reductions import LEAST_SECANT, Reduction, secant
from ptxexpr.ops.compositions import maximum
from ptxexpr.ops.machine import NativeMachine, Real, call, fma, where
from ptxexpr.ops.registry import ALL_OPS, Op
from ptxexpr.passes.autodiff import Wrt, differentiate
from ptxexpr.passes.simplify import simplify
from ptxexpr.passes.tracing import prune
from ptxexpr.util.fifo_cache import FifoCache

OPERANDS = "prediction", "target"
# The limit on a term's size. A GPU kernel repeats its code for each of a thread's rows, once with
# weights and once without.
MAX_NODES = 200
_MUL, _TIMES = CODE["mul"], CODE["times"]
_ZERO = Program.of([[(LITERAL, (), 0.0)]], OPERANDS)

# An expression is keyed by its id, as sympy's equality is looser than ours and its hash recurses.
# The entry holds the expression, so that its id cannot be reused.
_cache: FifoCache[tuple[str | int, Vocabulary], tuple[object, Reduction]] = FifoCache(256)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Custom(Reduction):
    program: Program

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduction, (self.program,)


def read(formula: object, dialect: Vocabulary) -> Reduction:
    """Make a reduction from a formula in `OPERANDS`.

    The formula may use the operators that the dialect adds, but ignores those that it replaces.
    """
    key = formula if type(formula) is str else id(formula), dialect
    if (entry := _cache.get(key)) is None:
        program = macros.read_body(formula, OPERANDS, macros.additions(dialect))
        _cache.put(key, entry := (formula, _reduction(program)))
    return entry[1]


@functools.lru_cache(maxsize=256)
def _reduction(program: Program) -> Reduction:
    """Build a program's reduction. Equal programs give the same object, and so the same kernels."""
    term = simplify(program)
    if term.size > MAX_NODES:
        raise LimitError(f"it has {term.size} nodes, written out, and the limit is {MAX_NODES}")

    def terms(p: Real, y: Real, _: Real) -> list[Real]:
        # Adding 0·p and 0·y gives NaN if either is not finite, whatever the term is.
        return [fma(p, 0, fma(y, 0, _evaluate(term, p, y)))]

    def d(p: Real, y: Real, _: Real) -> Real:
        derived = differentiate(program, Wrt((0, -1), (), 1), outputs := np.empty((1, 1), np.int32))
        return _evaluate(simplify(derived), p, y) if outputs.any() else 0 * p

    def newton(p: Real, y: Real, _: Real) -> tuple[Real, Real]:
        first, second = _derivatives(program)
        slope, curvature = _finite_or_0(first, p, y), _finite_or_0(second, p, y)
        weight = secant(slope, p, y, _evaluate(term, p, y))
        # A term that has a kink or a cusp at the target needs reweighting, as does a straight one.
        one = Real(p.machine, p.machine.constant(1))
        is_curved = (_finite_or_0(second, one, one) > 0) & (curvature != 0)
        return slope, maximum(curvature, where(is_curved, LEAST_SECANT * weight, weight))

    codes = frozenset(term.nodes.codes.tolist())
    return _Custom("custom", terms, d=d, newton=newton, codes=codes, program=program)


def _derivatives(program: Program) -> Iterator[Program]:
    """Yield the first and second derivatives by the prediction, which take 0·∞ as 0."""
    for _ in range(2):
        outputs = np.empty((1, 1), np.int32)
        derived = differentiate(program, Wrt((0, -1), (), 1, strict=False), outputs)
        if not outputs.any():
            yield _ZERO
            continue
        yield simplify(derived)
        [nodes] = derived.formulas()
        # The chain rule's product has no derivative of its own.
        plain = [(_MUL if code == _TIMES else code, a, x) for code, a, x in nodes]
        _, [root], _ = nodes[-1]
        program = Program.of([prune(plain, root)], program.variables)


def _finite_or_0(derivative: Program, p: Real, y: Real) -> Real:
    """Evaluate a derivative, so that a row on a cusp pulls neither way."""
    value = _evaluate(derivative, p, y)
    return where(abs(value) < math.inf, value, 0)


def _evaluate(program: Program, *operands: Real) -> Real:
    """Evaluate one formula on the operands' machine, and return its last node's value."""
    [nodes], machine, values = program.formulas(), operands[0].machine, list[Real]()
    for code, indices, value in nodes:
        if code == VARIABLE:
            values.append(operands[int(value)])
        elif code == LITERAL:
            values.append(Real(machine, machine.constant(value)))
        else:
            arguments = [values[index] for index in indices]
            values.append(arguments[0] if code == OUTPUT else _apply(ALL_OPS[code], arguments))
    return values[-1]


def _apply(op: Op, operands: list[Real]) -> Real:
    """Lower an operator for a back end; for the tracer, leave it whole."""
    is_native = isinstance(operands[0].machine, NativeMachine)
    return op.lower(*operands) if is_native else call(op.name, *operands)
