"""Propagate magnitudes: log|value|, as it would be without overflow or underflow.

A float that is 0 or infinite may be exactly so, or may only be out of range. Its magnitude tells
which: it is ∓inf in the first case and finite in the second. NaN means that it is not known.

Like partial derivatives, these rules are only ever traced to IR, so `call` names an operator of the
registry.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ptxexpr.ops import partials
from ptxexpr.ops.machine import (
    Flag,
    Machine,
    Operand,
    OperatorMachine,
    Real,
    call,
    sqrt,
    square,
    where,
)

_LOG_2, _LOG_PI = math.log(2), math.log(math.pi)
_LOG_ERF_SLOPE = _LOG_2 - _LOG_PI / 2  # at 0


class Scaled(NamedTuple):
    """Pairs a value with its magnitude, log|value|."""

    value: Real
    magnitude: Real


def measure(x: Real) -> Real:
    """Return the magnitude of `x`, taking it as exact."""
    return call("log", abs(x))


def is_order_unreliable(a: Scaled, b: Scaled) -> Flag:
    """Return whether an overflow or an underflow may have changed which of two values is larger."""
    less = (abs(a.value) < abs(b.value)) ^ (a.magnitude < b.magnitude)
    greater = (abs(a.value) > abs(b.value)) ^ (a.magnitude > b.magnitude)
    return (_is_saturated(a) | _is_saturated(b)) & (less | greater)


def of_result(name: str, y: Real, operands: Sequence[Scaled]) -> Real:
    """Return the magnitude of an operator's result `y`."""
    return _RULES.get(name, _default_rule)(y, *operands)


def of_partials(
    name: str, factors: Callable[..., Sequence[Operand]], y: Scaled, *operands: Scaled
) -> list[Operand]:
    """Return the magnitudes of `factors(y, *operands)`, which make up an operator's partials."""
    if name in _PARTIAL_RULES:
        return _PARTIAL_RULES[name](y, *operands)
    machine = _ScaledMachine(y.value.machine)
    results = factors(*(Real(machine, each) for each in (y, *operands)))
    scaled = [x.handle if isinstance(x, Real) else machine.constant(x) for x in results]
    if name in _MEASURED_PARTIALS:
        return [measure(each.value) for each in scaled]
    return [each.magnitude for each in scaled]


class _ScaledMachine(OperatorMachine[Scaled]):
    """Computes each value on another machine, together with its magnitude."""

    def __init__(self, inner: Machine[Any]) -> None:
        self._inner = inner

    def constant(self, value: float) -> Scaled:
        magnitude = math.log(abs(value)) if value else -math.inf
        return Scaled(*(Real(self._inner, self._inner.constant(x)) for x in (value, magnitude)))

    def library(self, name: str, *operands: Scaled) -> Scaled:
        y = call(name, *(operand.value for operand in operands))
        return Scaled(y, of_result(name, y, operands))


def _is_saturated(x: Scaled) -> Flag:
    return (x.value == 0) | (abs(x.value) == math.inf)


def _measure_or(y: Real, estimate: Operand) -> Real:
    """Measure `y` if it is a normal number, and otherwise take the estimate."""
    return call("normal_or", measure(y), estimate)


def _default_rule(y: Real, *operands: Scaled) -> Real:
    """Take a zero or an infinity as exact, unless an operand is out of range."""
    inexact = (_is_saturated(x) & (abs(x.magnitude) != math.inf) for x in operands)
    return _measure_or(y, where(functools.reduce(operator.or_, inexact), math.nan, measure(y)))


def _unsaturated(x: Scaled) -> Real:
    """Return the value, recomputed from its magnitude if it has overflowed.

    The result is finite if only an intermediate result was out of range.
    """
    restored = call("sign", x.value) * call("exp", x.magnitude)
    return where(abs(x.value) == math.inf, restored, x.value)


def _sum(y: Real, a: Scaled, b: Scaled) -> Real:
    return call("sum_magnitude", measure(y), a.magnitude, b.magnitude)


def _times(_: Real, a: Scaled, b: Scaled) -> Real:
    zero = (a.magnitude == -math.inf) | (b.magnitude == -math.inf)
    return where(zero, -math.inf, a.magnitude + b.magnitude)


def _hypot(y: Real, a: Scaled, b: Scaled) -> Real:
    gap = where(a.magnitude == b.magnitude, 0, abs(a.magnitude - b.magnitude))
    excess = 0.5 * call("log", 1 + call("exp", -2 * gap))
    return _measure_or(y, call("max", a.magnitude, b.magnitude) + excess)


def _min_max(y: Real, a: Scaled, b: Scaled) -> Real:
    chosen = where(y == a.value, a.magnitude, b.magnitude)
    return where(a.value == b.value, call("max", a.magnitude, b.magnitude), chosen)


def _clip(y: Real, x: Scaled, low: Scaled, high: Scaled) -> Real:
    return _min_max(
        y, Scaled(inner := call("max", x.value, low.value), _min_max(inner, x, low)), high
    )


def _logarithm(y: Real, x: Scaled) -> Real:
    estimate = where(x.value < 0, math.nan, measure(x.magnitude))
    return _measure_or(y, where(y == 0, -math.inf, estimate))


def _log1p_like(y: Real, x: Scaled) -> Real:
    """Apply the rule for a function that is linear near 0 and logarithmic for large |x|."""
    asymptote = where(x.value == -1, math.inf, measure(x.magnitude))
    return _measure_or(y, where(abs(y) < 1, x.magnitude, asymptote))


def _sinh(x: Scaled) -> Real:
    return where(abs(x.value) < 1, x.magnitude, abs(_unsaturated(x)) - _LOG_2)


def _gamma(y: Real, x: Scaled) -> Real:
    return _measure_or(y, where(abs(x.value) < 1, -x.magnitude, call("loggamma", _unsaturated(x))))


def _gamma_ratio(a: Real, b: Real, c: Real) -> Real:
    """Return log|gamma(a)·gamma(b)/gamma(c)|."""
    return call("lgamma", a) + call("lgamma", b) - call("lgamma", c)


def _unknown_out_of_range(y: Real, *operands: Scaled) -> Real:
    """Take a zero or an infinity as exact only if the last operand is exactly one of those."""
    return _measure_or(y, where(abs(operands[-1].magnitude) == math.inf, measure(y), math.nan))


def _bessel(sign: int, factor: float, *, is_modified: bool) -> Callable[..., Real]:
    """Build the rule for J or I (sign 1), or Y or K (-1), from the first term of Debye's expansion.

    For J and Y it is NaN where x is larger in size than n.
    """

    def rule(y: Real, n: Scaled, x: Scaled) -> Real:
        order, size = abs(n.value), abs(_unsaturated(x))
        radius = call("hypot", order, size) if is_modified else sqrt(square(order) - square(size))
        exponent = radius + order * (x.magnitude - call("log", order + radius))
        estimate = sign * exponent + 0.5 * (math.log(factor) - call("log", radius))
        return _measure_or(y, where(abs(x.magnitude) == math.inf, measure(y), estimate))

    return rule


def _rules_for(names: str, rule: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), rule)


# An operator needs a rule if it can overflow or underflow where its operands do not.
_RULES: dict[str, Callable[..., Real]] = {
    **_rules_for("add sub", _sum),
    "mul": lambda y, a, b: a.magnitude + b.magnitude,
    "div": lambda y, a, b: a.magnitude - b.magnitude,
    "fma": lambda y, a, b, c: _sum(y, Scaled(y, a.magnitude + b.magnitude), c),
    "times": _times,
    **_rules_for("neg abs re", lambda y, x: x.magnitude),
    "sqrt": lambda y, x: 0.5 * x.magnitude,
    "cbrt": lambda y, x: x.magnitude / 3,
    "pow": lambda y, a, b: _measure_or(y, _unsaturated(b) * a.magnitude),
    "hypot": _hypot,
    "exp": lambda y, x: _unsaturated(x),
    "exp2": lambda y, x: _LOG_2 * _unsaturated(x),
    "expm1": lambda y, x: _measure_or(y, where(x.value < 1, x.magnitude, _unsaturated(x))),
    "sinh": lambda y, x: _measure_or(y, _sinh(x)),
    "csch": lambda y, x: _measure_or(y, -_sinh(x)),
    "cosh": lambda y, x: _measure_or(y, abs(_unsaturated(x)) - _LOG_2),
    "sech": lambda y, x: _measure_or(y, _LOG_2 - abs(_unsaturated(x))),
    "erfc": lambda y, x: _measure_or(y, -square(_unsaturated(x)) - x.magnitude - _LOG_PI / 2),
    "gamma": _gamma,
    **_rules_for("log log2 log10", _logarithm),
    **_rules_for("log1p asinh", _log1p_like),
    **_rules_for("sin tan asin atan tanh", lambda y, x: _measure_or(y, x.magnitude)),
    "erf": lambda y, x: _measure_or(y, x.magnitude + _LOG_ERF_SLOPE),
    **_rules_for("cot csc coth acot acsc sinc", lambda y, x: _measure_or(y, -x.magnitude)),
    "atan2": lambda y, a, b: _measure_or(y, a.magnitude - b.magnitude),
    "square": lambda y, x: 2 * x.magnitude,
    "cube": lambda y, x: 3 * x.magnitude,
    "sigmoid": lambda y, x: _measure_or(y, _unsaturated(x)),
    "softplus": lambda y, x: _measure_or(y, where(x.value < 0, _unsaturated(x), x.magnitude)),
    "clip": _clip,
    "factorial": lambda y, x: _measure_or(y, call("lgamma", _unsaturated(x) + 1)),
    "beta": lambda y, a, b: _measure_or(y, _gamma_ratio(a.value, b.value, a.value + b.value)),
    "binomial": lambda y, n, k: _measure_or(
        y, -_gamma_ratio(k.value + 1, n.value - k.value + 1, n.value + 1)
    ),
    "erfcx": lambda y, x: _measure_or(
        y, where(x.value > 0, -x.magnitude - _LOG_PI / 2, square(_unsaturated(x)) + _LOG_2)
    ),
    "erfinv": lambda y, x: _measure_or(
        y, where(abs(x.value) < 1, x.magnitude - _LOG_ERF_SLOPE, measure(y))
    ),
    "lambertw": lambda y, x, _: _measure_or(
        y, where(abs(y) < 1, x.magnitude, measure(x.magnitude))
    ),
    "Ei": lambda y, x: _measure_or(
        y, where(abs(x.value) < 1, measure(x.magnitude), _unsaturated(x) - x.magnitude)
    ),
    "besselj": _bessel(1, 0.5 / math.pi, is_modified=False),
    "bessely": _bessel(-1, 2 / math.pi, is_modified=False),
    "besseli": _bessel(1, 0.5 / math.pi, is_modified=True),
    "besselk": _bessel(-1, math.pi / 2, is_modified=True),
    **_rules_for("digamma polygamma", _unknown_out_of_range),
    "copysign": lambda y, a, b: a.magnitude,
    "sign": lambda y, x: where(x.magnitude == -math.inf, -math.inf, 0),
    **_rules_for("min max", _min_max),
    "where": lambda y, test, a, b: call("where", test.value, a.magnitude, b.magnitude),
    **_rules_for(
        "cos floor ceil heaviside im lt le gt ge eq ne and or xor not", lambda y, *_: measure(y)
    ),
}


def _hypot_partials(y: Scaled, *operands: Scaled) -> list[Operand]:
    return [where(x.magnitude == -math.inf, -math.inf, x.magnitude - y.magnitude) for x in operands]


def _atan2_partials(_: Scaled, a: Scaled, b: Scaled) -> list[Operand]:
    radius = of_result("hypot", call("hypot", a.value, b.value), (a, b))
    return [where(radius == math.inf, -math.inf, x.magnitude - 2 * radius) for x in (b, a)]


def _min_max_partials(order: int) -> Callable[..., list[Operand]]:
    """Build the rule for `max` (order 1) or `min` (order -1).

    Where `is_order_unreliable` holds, each partial is given its upper bound, 1, of magnitude 0.
    """

    def rule(_: Scaled, a: Scaled, b: Scaled) -> list[Operand]:
        weights = partials.larger(a.value, b.value)[::order]
        return [where(is_order_unreliable(a, b), 0, measure(weight)) for weight in weights]

    return rule


def _log_partial(scale: float) -> Callable[[Scaled, Scaled], list[Operand]]:
    return lambda y, x: [math.log(scale) - x.magnitude]


def _proportional(of: Callable[..., Sequence[Real]]) -> Callable[..., list[Operand]]:
    """Build the rule for partials that are the result times a factor of moderate size."""

    def rule(y: Scaled, a: Scaled, b: Scaled) -> list[Operand]:
        is_lost = _is_saturated(y) & (abs(y.magnitude) != math.inf)
        return [where(is_lost, y.magnitude, measure(x)) for x in of(y.value, a.value, b.value)]

    return rule


def _digamma(x: Scaled) -> Real:
    estimate = where(abs(x.value) < 1, -x.magnitude, measure(x.magnitude))
    return _measure_or(partials.digamma(x.value), estimate)


# Explicit rules for the partials that `_ScaledMachine` should not trace: they are long, or they
# test for 0 or infinity and so would take an underflow or an overflow as exact. Each rule returns
# one magnitude for each factor of the partials.
_PARTIAL_RULES: dict[str, Callable[..., list[Operand]]] = {
    "max": _min_max_partials(1),
    "min": _min_max_partials(-1),
    "hypot": _hypot_partials,
    "atan2": _atan2_partials,
    "log": _log_partial(1),
    "log2": _log_partial(math.log2(math.e)),
    "log10": _log_partial(math.log10(math.e)),
    "log1p": lambda y, x: [-call("sum_magnitude", measure(1 + x.value), 0, x.magnitude)],
    "sinc": lambda y, x: [_measure_or(partials.sinc(y.value, x.value), -abs(x.magnitude))],
    "gamma": lambda y, x: [y.magnitude, _digamma(x)],
    "loggamma": lambda y, x: [_digamma(x)],
    "erfcx": lambda y, x: [
        _measure_or(
            partials.erfcx(y.value, x.value),
            y.magnitude + where(x.value > 0, -x.magnitude, x.magnitude + _LOG_2),
        )
    ],
    "lambertw": lambda y, x, _: [
        where(y.value == 0, 0, y.magnitude - x.magnitude - measure(1 + y.value)),
        -math.inf,
    ],
    "beta": _proportional(partials.beta),
    "binomial": _proportional(partials.binomial),
}
# The partials of these operators cannot underflow, so their magnitudes are measured directly.
_MEASURED_PARTIALS = frozenset(["where", "heaviside", "frac", "mod", "fmod", "clip", "copysign"])
