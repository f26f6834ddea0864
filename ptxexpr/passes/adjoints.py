"""The chain rule as templates: short formulas that `passes.differentiate` copies in.

An edge leads from an operator to one of its operands. It is live on a row unless the operator is
constant there for all nearby values of that operand, as a product is whose other factor is a
stationary 0. See `ops.chain_rule` for how a strict adjoint is checked against its magnitude.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ptxexpr.errors import FormulaError
from ptxexpr.ir.program import ARITY, MAX_ARITY, Node, Nodes, Program
from ptxexpr.jit.loops import helper, read_only
from ptxexpr.ops import magnitudes
from ptxexpr.ops.machine import Operand, Real, call, where
from ptxexpr.ops.magnitudes import Scaled, measure
from ptxexpr.ops.registry import OPS, Op
from ptxexpr.passes.tracing import trace

# A template's variables. The first four are also the kinds of template that an edge has, each of
# which gives that variable's value. MAGNITUDE is that of RESULT, and belongs to the first edge.
LIVE, ADJOINT, ADJOINT_MAGNITUDE, MAGNITUDE, RESULT, WARY = range(6)
_KINDS = MAGNITUDE + 1
# One of each for each operand. MOVES is 0 where the operand is stationary.
OPERANDS, MAGNITUDES, MOVES, ARGUMENTS = range(WARY + 1, WARY + 2 + 3 * MAX_ARITY, MAX_ARITY)
# The templates that belong to no operator come first.
NOT_FINITE, FINISH, JOIN, JOIN_MAGNITUDE, _FIRST_EDGE = range(5)
LONGEST_TEMPLATE = 128

# At a pole of their operand these are flatter than any power of it, as exp(-1/x²) is at 0.
_FLAT_NAMES = "exp exp2 expm1 sinh cosh tanh coth sech csch erf erfc"
_FLAT_AT_POLES = frozenset(_FLAT_NAMES.split())
# A logarithm undoes that, or makes an infinity too weak for it, as in exp(log(x)). So WARY is 1 in
# a formula where one moves. By code, this has a bit for each operand that acts as one's.
_LOGARITHM_NAMES = "log log2 log10 log1p asinh acosh atanh acoth asech acsch loggamma"
_LOGARITHMS = dict.fromkeys(_LOGARITHM_NAMES.split(), 0b01) | {"logbase": 0b11, "pow": 0b10}
LOGARITHMIC = read_only(np.array([_LOGARITHMS.get(op.name, 0) for op in OPS], np.int32))
# A term in doubt is ignored beside a sum whose magnitude is larger by this much.
_SWAMPED = 16

_Template = Callable[[Sequence[Real]], Operand]


@helper
def template_of(code: int, place: int, kind: int) -> int:
    return _FIRST_EDGE + _KINDS * (MAX_ARITY * code + place) + kind


@functools.cache
def templates(ops: tuple[Op, ...], strict: bool) -> Nodes:
    """Trace every template. One that an operator lacks, or that changes nothing, is empty."""
    bodies: list[list[Node]] = [[]] * template_of(len(ARITY), 0, 0)
    for number, function in _strict(ops) if strict else _lenient(ops):
        [bodies[number]] = trace(lambda *arguments: function(arguments), ARGUMENTS)  # noqa: B023
    assert max(map(len, bodies)) <= LONGEST_TEMPLATE
    return Program.of(bodies, ()).nodes


def _lenient(ops: tuple[Op, ...]) -> Iterator[tuple[int, _Template]]:
    yield JOIN, lambda v: v[RESULT] + v[ADJOINT]
    for code, op in enumerate(ops):
        for place in _smooth_places(op):
            yield template_of(code, place, ADJOINT), partial(_lenient_adjoint, op, place)


def _strict(ops: tuple[Op, ...]) -> Iterator[tuple[int, _Template]]:
    # Where the formula is not finite nothing counts as stationary: log(a*x) by a is not 0 at x = 0.
    yield NOT_FINITE, lambda v: call("ne", v[RESULT] * 0, 0)
    yield FINISH, _finish
    yield JOIN, lambda v: _join(v).value
    yield JOIN_MAGNITUDE, lambda v: _join(v).magnitude
    for code in range(len(ops), len(ARITY)):
        yield template_of(code, 0, MAGNITUDE), lambda v: measure(v[RESULT])
    for code, op in enumerate(ops):
        yield template_of(code, 0, MAGNITUDE), partial(_magnitude, op)
        if op.name == "sign":  # which moves at its jump, as sign(x)*sqrt(abs(x)) is not flat at 0
            yield template_of(code, 0, LIVE), lambda v: call("eq", v[RESULT], 0)
        for place in _smooth_places(op):
            yield template_of(code, place, LIVE), partial(_live, op, place)
            yield template_of(code, place, ADJOINT), partial(_strict_adjoint, op, place)
            yield template_of(code, place, ADJOINT_MAGNITUDE), partial(_path_magnitude, op, place)


def _partials(op: Op, y: Real, *operands: Real) -> list[tuple[Operand, ...]]:
    """Return the factors of the partial derivative by each operand."""
    if op.d is None:
        raise FormulaError(f"the operator {op.name!r} has no rule for its derivative")
    result = op.d(y, *operands[: op.arity])
    each = result if isinstance(result, tuple) else (result,)
    return [tuple(x) if isinstance(x, tuple) else (x,) for x in each]


def _factors(op: Op, place: int, v: Sequence[Real]) -> tuple[Operand, ...]:
    return _partials(op, v[RESULT], *v[OPERANDS:])[place]


def _smooth_places(op: Op) -> list[int]:
    """Return the places of the operands whose partial derivative is not always 0."""
    places: list[int] = []

    def find(*arguments: Real) -> Operand:
        for place, (first, *_) in enumerate(_partials(op, *arguments)):
            if isinstance(first, Real) or first:
                places.append(place)
        return 0

    trace(find, 1 + op.arity)
    return places


def _lenient_adjoint(op: Op, place: int, v: Sequence[Real]) -> Real:
    adjoint = v[ADJOINT]
    for factor in _factors(op, place, v):
        if isinstance(factor, Real) or factor != 1:
            adjoint = call("times", adjoint, factor)
    return adjoint


def _strict_adjoint(op: Op, place: int, v: Sequence[Real]) -> Real:
    adjoint, factors = v[ADJOINT], _factors(op, place, v)
    if op.name in ("min", "max"):  # where a 0 puts the path in doubt
        factors = (where(magnitudes.is_unsure(*_operands(op, v)), 0, factors[0]),)
    for factor in factors:
        adjoint = call("chain", adjoint, factor, v[LIVE])
    return adjoint


def _operands(op: Op, v: Sequence[Real]) -> list[Scaled]:
    return [Scaled(v[OPERANDS + j], v[MAGNITUDES + j]) for j in range(op.arity)]


def _magnitude(op: Op, v: Sequence[Real]) -> Real:
    return magnitudes.of_result(op.name, v[RESULT], _operands(op, v))


def _path_magnitude(op: Op, place: int, v: Sequence[Real]) -> Real:
    def factors(*arguments: Real) -> list[Operand]:
        return [factor for each in _partials(op, *arguments) for factor in each]

    every = magnitudes.of_partials(
        op.name, factors, Scaled(v[RESULT], v[MAGNITUDE]), *_operands(op, v)
    )
    first, total = sum(len(_factors(op, j, v)) for j in range(place)), v[ADJOINT_MAGNITUDE]
    for factor, magnitude in zip(_factors(op, place, v), every[first:], strict=False):
        if isinstance(factor, Real) or abs(factor) != 1:
            total += magnitude
    return total


def _live(op: Op, place: int, v: Sequence[Real]) -> Operand:
    """Return 0 where the edge is dead, and otherwise a positive number or NaN."""
    other = 1 - place if place < 2 else place
    value, magnitude, moves = v[OPERANDS + other], v[MAGNITUDES + other], v[MOVES + other]
    match op.name, place:
        case ("mul" | "div", _) | ("fma", 0 | 1) | ("pow", 0):
            return call("passes", moves, magnitude)
        case ("add" | "sub" | "hypot", _):  # which only an infinity absorbs
            return call("passes", moves, call("max", magnitude, 0))
        case ("pow", 1):  # 1**b is constant too, and 0**b jumps at b = 0
            absorbing = where(value == 1, math.inf, where(v[OPERANDS + 1] == 0, 0, magnitude))
            return call("passes", moves, absorbing)
        case ("atan2", _):
            return call("passes", moves, where(v[OPERANDS + place] == 0, 0, magnitude))
        case ("min" | "max", _):
            return where(magnitudes.is_unsure(*_operands(op, v)), 1, _factors(op, place, v)[0])
        case ("where" | "heaviside", _):
            return _factors(op, place, v)[0]
        case ("mod", 1):
            return abs(call("floordiv", *v[OPERANDS : OPERANDS + 2]))
    if op.name in _FLAT_AT_POLES:
        return call("passes", v[WARY], call("max", v[MAGNITUDES], 0))
    return 1


def _doubt(adjoint: Real, magnitude: Real) -> Real:
    return call("doubt", adjoint, measure(adjoint), magnitude)


def _finish(v: Sequence[Real]) -> Real:
    """Settle a path that has reached its leaf. RESULT is the formula's value."""
    return call("settle", v[ADJOINT], _doubt(v[ADJOINT], v[ADJOINT_MAGNITUDE]), v[RESULT])


def _join(v: Sequence[Real]) -> Scaled:
    """Add an adjoint to the sum so far, which is RESULT, where two paths meet at a shared node.

    A term in doubt is left out if the other swamps it. Otherwise the sum is 0 with a magnitude that
    bounds both terms, and so is in doubt itself.
    """
    terms = (v[RESULT], v[MAGNITUDE]), (v[ADJOINT], v[ADJOINT_MAGNITUDE])
    doubts = [_doubt(*term) for term in terms]
    a, b = (where(d == -math.inf, x, 0) for (x, _), d in zip(terms, doubts, strict=True))
    total, doubt = a + b, call("max", *doubts)
    measured = measure(total)
    sound = (doubt == -math.inf) | (doubt + _SWAMPED < measured)
    bound = call("max", doubt, measured) + math.log(2)
    return Scaled(where(sound, total, 0), where(sound, measured, bound))
