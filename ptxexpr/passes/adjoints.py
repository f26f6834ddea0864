"""Defines the chain rule as templates: short IR formulas that `passes.sweeps` instantiates.

An edge leads from an operator to one of its operands. It is live on a row unless the operator is
constant there for all nearby values of that operand, as a product is whose other factor is a
locally constant 0.

Fast templates take 0·∞ as 0. Strict ones also track each value's magnitude, log|value| as it would
be without overflow or underflow. An adjoint that disagrees with its magnitude is unreliable;
`ops.chain_rule` says what becomes of it.

Trapping templates cost little more than fast ones, and give the right derivative or one that is not
finite. They compute with `ops.traps`, and their adjoint is 0 only on a dead path.
"""

import functools
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ptxexpr.errors import FormulaError
from ptxexpr.ir.program import ARITY, CODE, MAX_ARITY, Node, Nodes, Program
from ptxexpr.jit.loops import helper, read_only
from ptxexpr.ops import magnitudes, traps
from ptxexpr.ops.machine import Operand, Real, call, where
from ptxexpr.ops.magnitudes import Scaled, measure
from ptxexpr.ops.registry import ALL_OPS, OPS, Op
from ptxexpr.passes.tracing import trace
from ptxexpr.util import cache, sources

# The indices of a template's arguments. The first five also name the templates that an edge has,
# each of which computes that argument. MAGNITUDE is the magnitude of RESULT, and the templates of
# those two are stored with the operator's first edge.
LIVE, ADJOINT, ADJOINT_MAGNITUDE, MAGNITUDE, RESULT, HAS_LOG = range(6)
_TEMPLATES_PER_EDGE = RESULT + 1
# The first indices of three groups of arguments, each with one entry per operand, and the total.
# VARIES is 0 on rows where the operand is locally constant.
OPERANDS, MAGNITUDES, VARIES, NUM_ARGUMENTS = range(
    HAS_LOG + 1, HAS_LOG + 2 + 3 * MAX_ARITY, MAX_ARITY
)
# The indices of the templates that belong to no operator. The edges' templates follow.
NOT_FINITE, FINISH, FINISH_MARKED, JOIN, JOIN_MAGNITUDE, _FIRST_EDGE = range(6)
# The templates come in banks. This is the offset of the trapping ones from the strict ones.
TRAPPING = _FIRST_EDGE + _TEMPLATES_PER_EDGE * MAX_ARITY * len(ARITY)
MAX_TEMPLATE_NODES = 128

# At a pole of their operand these flatten faster than any power of it, as exp(-1/x²) does at 0.
_FLAT_NAMES = "exp exp2 expm1 sinh cosh tanh coth sech csch erf erfc sigmoid softplus"
_FLAT_AT_POLES = frozenset(_FLAT_NAMES.split())
# A logarithm undoes that flattening, or diverges too slowly to cause it, as in exp(log(x)). So
# HAS_LOG is 1 in a formula where a logarithm's argument varies. LOG_OPERAND_MASKS has, by code, a
# bit for each operand that acts as a logarithm's argument.
_LOGARITHM_NAMES = (
    "log log2 log10 log1p asinh acosh atanh acoth asech acsch loggamma lgamma digamma"
)
_LOGARITHMS = dict.fromkeys(_LOGARITHM_NAMES.split(), 0b01) | {"logbase": 0b11, "pow": 0b10}
LOG_OPERAND_MASKS = read_only(np.array([_LOGARITHMS.get(op.name, 0) for op in ALL_OPS], np.int32))
# These operators can hide a trap or an overflow in an operand, so the guard watches that operand
# itself. WATCHED_OPERAND_MASKS has, by code, a bit for each.
_WATCHED_NAMES = "lt le gt ge eq ne and or xor copysign min max floordiv"
_WATCHED = dict.fromkeys(_WATCHED_NAMES.split(), 0b11) | {"not": 0b1, "where": 0b001}
WATCHED_OPERAND_MASKS = tuple(
    _WATCHED.get(ALL_OPS[code].name, 0) if code < len(ALL_OPS) else 0 for code in range(len(ARITY))
)
# An unreliable term is dropped from a sum whose magnitude (a logarithm) is larger by this much.
_NEGLIGIBLE_LOG_RATIO = 16

_Template = Callable[[Sequence[Real]], Operand]


@helper
def template_index(code: int, index: int, kind: int) -> int:
    return _FIRST_EDGE + _TEMPLATES_PER_EDGE * (MAX_ARITY * code + index) + kind


@functools.cache
def templates(ops: tuple[Op, ...], strict: bool) -> Nodes:
    """Return every template, indexed by `template_index`. One that does not apply is empty."""
    if ops is not OPS:  # the package's digest covers no others
        return _trace_all(ops, strict)
    key = "templates", strict, sources.DIGEST, np.__version__
    stored = cache.cached(key, lambda: pickle.dumps(_trace_all(ops, strict)), cache.HOST_CODE)
    return Nodes(*pickle.loads(stored)).frozen()


def _trace_all(ops: tuple[Op, ...], strict: bool) -> Nodes:
    bodies: list[list[Node]] = [[]] * (TRAPPING * (1 + strict))
    banks = (_strict_templates, _trapping_templates) if strict else (_fast_templates,)
    for number, function in (each for bank in banks for each in bank(ops)):
        [bodies[number]] = trace(lambda *arguments: function(arguments), NUM_ARGUMENTS)  # noqa: B023
    assert max(map(len, bodies)) <= MAX_TEMPLATE_NODES
    return Program.of(bodies, ()).nodes


def _fast_templates(ops: tuple[Op, ...]) -> Iterator[tuple[int, _Template]]:
    yield JOIN, lambda args: args[RESULT] + args[ADJOINT]
    for op in ops:
        for index in _differentiable_operands(op):
            yield template_index(CODE[op.name], index, ADJOINT), partial(_fast_adjoint, op, index)


def _strict_templates(ops: tuple[Op, ...]) -> Iterator[tuple[int, _Template]]:
    # On rows where the formula is not finite, nothing counts as locally constant: the derivative of
    # log(a*x) by a is not 0 at x = 0.
    yield NOT_FINITE, lambda args: call("ne", args[RESULT] * 0, 0)
    yield FINISH, lambda args: _finish(args) + 0
    yield FINISH_MARKED, _finish
    yield JOIN, lambda args: _join(args).value
    yield JOIN_MAGNITUDE, lambda args: _join(args).magnitude
    by_code = {CODE[op.name]: op for op in ops}
    for code in set(range(len(ARITY))) - by_code.keys():
        yield template_index(code, 0, MAGNITUDE), lambda args: measure(args[RESULT])
    for code, op in by_code.items():
        yield template_index(code, 0, MAGNITUDE), partial(_magnitude, op)
        # It varies at its jump: sign(x)*sqrt(abs(x)) is not flat at 0.
        if op.name == "sign":
            yield template_index(code, 0, LIVE), lambda args: call("eq", args[RESULT], 0)
        for index in _differentiable_operands(op):
            yield template_index(code, index, LIVE), partial(_live, op, index)
            yield template_index(code, index, ADJOINT), partial(_strict_adjoint, op, index)
            yield (
                template_index(code, index, ADJOINT_MAGNITUDE),
                partial(_path_magnitude, op, index),
            )


def _trapping_templates(ops: tuple[Op, ...]) -> Iterator[tuple[int, _Template]]:
    yield TRAPPING + FINISH, lambda args: args[ADJOINT] + 0
    yield TRAPPING + FINISH_MARKED, lambda args: -(-args[ADJOINT] + 0)
    yield (
        TRAPPING + JOIN,  # two terms that cancel are not a dead path
        lambda args: call("trap_underflow", args[RESULT] + args[ADJOINT], args[ADJOINT]),
    )
    for op in ops:
        code = CODE[op.name]
        yield TRAPPING + template_index(code, 0, RESULT), partial(_trapping_result, op)
        for index in _differentiable_operands(op):
            yield (
                TRAPPING + template_index(code, index, ADJOINT),
                partial(_trapping_adjoint, op, index),
            )


def _partials(op: Op, y: Real, *operands: Real) -> list[tuple[Operand, ...]]:
    """Return the factors of the partial derivative by each operand."""
    if op.d is None:
        raise FormulaError(f"the operator {op.name!r} has no rule for its derivative")
    result = op.d(y, *operands[: op.arity])
    each = result if isinstance(result, tuple) else (result,)
    return [tuple(x) if isinstance(x, tuple) else (x,) for x in each]


def _factors(op: Op, index: int, args: Sequence[Real]) -> tuple[Operand, ...]:
    return _partials(op, args[RESULT], *args[OPERANDS:])[index]


def _differentiable_operands(op: Op) -> list[int]:
    """Return the indices of the operands whose partial derivative is not always 0."""
    indices: list[int] = []

    def find(*arguments: Real) -> Operand:
        for index, (first, *_) in enumerate(_partials(op, *arguments)):
            if isinstance(first, Real) or first:
                indices.append(index)
        return 0

    trace(find, 1 + op.arity)
    return indices


def _fast_adjoint(op: Op, index: int, args: Sequence[Real]) -> Real:
    adjoint = args[ADJOINT]
    for factor in _factors(op, index, args):
        if isinstance(factor, Real) or factor != 1:
            adjoint = call("times", adjoint, factor)
    return adjoint


def _strict_adjoint(op: Op, index: int, args: Sequence[Real]) -> Real:
    adjoint, factors = args[ADJOINT], _factors(op, index, args)
    # If overflow or underflow may have changed which operand wins, a factor of 0 makes the adjoint
    # disagree with its magnitude, and so unreliable.
    if op.name in ("min", "max"):
        factors = (where(magnitudes.is_order_unreliable(*_operands(op, args)), 0, factors[0]),)
    for factor in factors:
        adjoint = call("chain", adjoint, factor, args[LIVE])
    return adjoint


def _trapping_result(op: Op, args: Sequence[Real]) -> Real:
    return traps.apply(op.name, args[RESULT], *args[OPERANDS : OPERANDS + op.arity])


def _trapping_adjoint(op: Op, index: int, args: Sequence[Real]) -> Real:
    """Multiply by each factor, and trap a factor of 0 unless it shows the edge to be dead."""
    adjoint, operands = args[ADJOINT], args[OPERANDS : OPERANDS + op.arity]
    factors = traps.run(lambda *each: _partials(op, *each)[index], args[RESULT], *operands)
    match op.name, index:
        case ("where" | "heaviside" | "clip" | "min" | "max", _):  # a branch that is not taken
            pass
        case ("exp" | "log" | "sqrt", _) | ("div", 0):  # whose factor has trapped any 0
            pass
        case ("mul", _) | ("fma", 0 | 1) | ("div" | "pow", 1):  # if the other operand is constant
            factors[0] = where(args[VARIES + 1 - index] != 0, traps.nonzero(factors[0]), factors[0])
        case _:
            factors = list(map(traps.nonzero, factors))
    for factor in factors:
        if isinstance(factor, Real) or factor != 1:
            adjoint = call("trap_times", adjoint, factor)
    return adjoint


def _operands(op: Op, args: Sequence[Real]) -> list[Scaled]:
    return [Scaled(args[OPERANDS + j], args[MAGNITUDES + j]) for j in range(op.arity)]


def _magnitude(op: Op, args: Sequence[Real]) -> Real:
    return magnitudes.of_result(op.name, args[RESULT], _operands(op, args))


def _path_magnitude(op: Op, index: int, args: Sequence[Real]) -> Real:
    """Return the adjoint's magnitude plus that of this edge's partial derivative."""

    def factors(*arguments: Real) -> list[Operand]:
        return [factor for each in _partials(op, *arguments) for factor in each]

    of_factors = magnitudes.of_partials(
        op.name, factors, Scaled(args[RESULT], args[MAGNITUDE]), *_operands(op, args)
    )
    first, total = sum(len(_factors(op, j, args)) for j in range(index)), args[ADJOINT_MAGNITUDE]
    for factor, magnitude in zip(_factors(op, index, args), of_factors[first:], strict=False):
        if isinstance(factor, Real) or abs(factor) != 1:
            total += magnitude
    return total


def _live(op: Op, index: int, args: Sequence[Real]) -> Operand:
    """Return 0 where the edge is dead, and otherwise a positive number or NaN."""
    other = 1 - index if index < 2 else index
    value, magnitude, varies = (
        args[OPERANDS + other],
        args[MAGNITUDES + other],
        args[VARIES + other],
    )
    match op.name, index:
        case ("mul" | "div", _) | ("fma", 0 | 1) | ("pow", 0):
            return call("passes", varies, magnitude)
        case ("add" | "sub" | "hypot", _):  # only an infinite operand absorbs the other
            return call("passes", varies, call("max", magnitude, 0))
        case ("pow", 1):  # 1**b is constant too, and 0**b jumps at b = 0
            absorbing = where(value == 1, math.inf, where(args[OPERANDS + 1] == 0, 0, magnitude))
            return call("passes", varies, absorbing)
        case ("atan2", _):
            return call("passes", varies, where(args[OPERANDS + index] == 0, 0, magnitude))
        case ("min" | "max", _):
            return where(
                magnitudes.is_order_unreliable(*_operands(op, args)),
                1,
                _factors(op, index, args)[0],
            )
        case ("where" | "heaviside" | "clip", _):
            return _factors(op, index, args)[0]
        case ("mod", 1):
            return abs(call("floordiv", *args[OPERANDS : OPERANDS + 2]))
    if op.name in _FLAT_AT_POLES:
        return call("passes", args[HAS_LOG], call("max", args[MAGNITUDES], 0))
    return 1


def _check_adjoint(adjoint: Real, magnitude: Real) -> Real:
    """Return -inf for a reliable adjoint, and otherwise its tracked magnitude."""
    return call("doubt", adjoint, measure(adjoint), magnitude)


def _finish(args: Sequence[Real]) -> Real:
    """Return the derivative along a path that has reached a leaf. RESULT is the formula's value."""
    return call(
        "settle",
        args[ADJOINT],
        _check_adjoint(args[ADJOINT], args[ADJOINT_MAGNITUDE]),
        args[RESULT],
    )


def _join(args: Sequence[Real]) -> Scaled:
    """Add an adjoint to the sum so far, which is RESULT, where two paths meet at a shared node.

    An unreliable term is dropped if it is negligible beside the other. Otherwise the sum is 0 with
    a magnitude that bounds both terms, which marks the sum itself as unreliable.
    """
    terms = (args[RESULT], args[MAGNITUDE]), (args[ADJOINT], args[ADJOINT_MAGNITUDE])
    checks = [_check_adjoint(*term) for term in terms]
    a, b = (where(d == -math.inf, x, 0) for (x, _), d in zip(terms, checks, strict=True))
    total, unreliable = a + b, call("max", *checks)
    measured = measure(total)
    reliable = (unreliable == -math.inf) | (unreliable + _NEGLIGIBLE_LOG_RATIO < measured)
    bound = call("max", unreliable, measured) + math.log(2)
    return Scaled(where(reliable, total, 0), where(reliable, measured, bound))
