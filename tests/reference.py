"""What each operator should give, from mpmath and NumPy, and how far off a result is."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import mpmath as mp
import numpy as np
from scipy import special

ROUNDED, ONE = (0.5, 0.5), (1, 1)
NEAR_ZERO = 1e-4  # of a function's usual size: below this the docs bound its absolute error


class Reference(NamedTuple):
    # At finite, nonzero arguments. None where NumPy itself is exact or correctly rounded.
    precise: Callable | None
    # In IEEE arithmetic. It decides at zeros, infinities, NaN and poles.
    ieee: Callable
    ulps: tuple[float, float] = (4, 4)  # the contract, in float32 and in float64
    # From the arguments, a size whose ULP count in place of those of any smaller result.
    floor: Callable | None = None
    whole: int | None = None  # the operand that is an order or a branch, for which 0 is ordinary
    orders: tuple[int, ...] = ()  # values of it to try


def _exact(ieee):
    return Reference(None, ieee, ROUNDED)


def _fma(a, b, c):
    return mp.fadd(mp.fmul(a, b, exact=True), c, exact=True)


def _ieee_fma(a, b, c):
    overflowed = np.isfinite(a) & np.isfinite(b) & np.isinf(c)
    underflowed = (a != 0) & (b != 0) & (c == 0)
    return np.where(overflowed, c, np.where(underflowed, a * b, a * b + c))


def _pow(a, b):
    if a < 0 and not mp.isint(b):
        return mp.nan
    odd = a < 0 and int(Fraction(float(b))) % 2
    return (-1 if odd else 1) * mp.exp(_clamp(b * mp.log(abs(a))))


def _ieee_pow(a, b):
    """NumPy takes a square root for an exponent of 0.5, which is not what C's pow gives."""
    return np.where((b == 0.5) & ((a == 0) | np.isinf(a)), abs(a), np.power(a, b))


def _clamp(x, limit=2000):
    """mpmath is slow or fails far out, where these functions are 0, 1 or inf as floats."""
    return max(-limit, min(x, limit))


def _clamped(function, limit=2000):
    return lambda x: function(_clamp(x, limit))


def _ieee_gamma(x):
    return np.where(x == 0, 1 / x, np.where((x < 0) & (x == np.floor(x)), np.nan, special.gamma(x)))


def _logaddexp(a, b):
    return max(a, b) + mp.log1p(mp.exp(_clamp(-abs(a - b))))


def _is_pole(x):
    return (x <= 0) & (x == np.floor(x))


def _exactly(function, *arguments):
    """Call it with bits enough to add the arguments and 1 exactly."""
    sizes = [0, *(mp.mag(x) for x in arguments if x)]
    with mp.extraprec(2 * max(sizes) - min(sizes)):
        return function(*arguments)


def _beta(a, b):
    value = _exactly(lambda a, b: mp.gammaprod([a, b], [a + b]), a, b)
    return mp.nan if mp.isinf(value) else value


def _ieee_beta(a, b):
    at_infinity = np.where((a > 0) & (b > 0), 0, np.nan)
    return np.where(np.isfinite(a + b), 1 / a + 1 / b, at_infinity)


def _binomial(n, k):
    if k < 0 and mp.isint(k):
        return 0
    value = _exactly(lambda n, k: mp.gammaprod([n + 1], [k + 1, n - k + 1]), n, k)
    return mp.nan if mp.isinf(value) else value


def _ieee_binomial(n, k):
    with mp.workprec(160):
        at_zero = [float(mp.sincpi(x)) if np.isfinite(x) else x for x in k.tolist()]
    value = np.where(n == np.inf, np.where(k > 0, np.inf, 0), np.where(n == 0, at_zero, np.nan))
    value = np.where((k == 0) & (n > -np.inf), 1, np.where((k < 0) & _is_pole(k), 0, value))
    return np.where(np.isfinite(k) & ~np.isnan(n), value, np.nan)


def _polygamma(n, x):
    if not (mp.isint(n) and 0 <= n < 100) or (x < 0 and mp.isint(x)):
        return mp.nan
    if x > 0:
        return mp.psi(int(n), x)
    # mpmath would recur all the way from a negative x. This is the nth derivative of cot(πx).
    cot, coefficients = mp.cospi(x) / mp.sinpi(x), [0, 1]
    for _ in range(int(n)):
        slope = [0, *(i * c for i, c in enumerate(coefficients)), 0, 0]
        coefficients = [-slope[i] - slope[i + 2] for i in range(len(coefficients) + 1)]
    pole = mp.pi ** (n + 1) * sum(c * cot**i for i, c in enumerate(coefficients))
    return (-1) ** int(n) * mp.psi(int(n), 1 - x) - pole


def _ieee_polygamma(n, x):
    at_zero = np.where(n % 2 == 1, np.inf, -1 / x)
    value = np.where(x == 0, at_zero, np.where(x == np.inf, np.where(n == 0, x, 0), np.nan))
    return np.where(np.isin(n, range(100)), value, np.nan)


def _erfcx(x):
    if x > 1e4:
        return mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi)
    return mp.exp(max(x, -40) ** 2) * mp.erfc(max(x, -40))


def _lambertw(x, branch):
    return mp.lambertw(x, int(branch)) if branch in (0, -1) else mp.nan


def _ieee_lambertw(x, branch):
    lower = np.where((branch == -1) & (x == 0), -np.inf, np.nan)
    return np.where((branch == 0) & (x >= 0), x, lower)


def _bessel(function, ieee, at_infinity, *, oscillates=False):
    is_first_kind = function in (mp.besselj, mp.besseli)

    def precise(n, x):
        if not (mp.isint(n) and abs(n) < 1000) or (x < 0 and not is_first_kind):
            return mp.nan
        if function is mp.besselk and n > 100:  # for which mpmath's own takes seconds
            before, last = function(0, x), function(1, x)
            for k in range(1, int(n)):
                before, last = last, before + 2 * k / x * last
            return last
        return function(int(n), x) if oscillates else function(abs(int(n)), _clamp(x))

    def at_ends(n, x):
        sign = np.where(n % 2 == 1, np.copysign(1, x), 1) if is_first_kind else 1
        sign = sign * np.where(oscillates & (n < 0) & (n % 2 == 1), -1, 1)
        value = np.where(x == 0, ieee(abs(n), 0.0), np.where(np.isinf(x), at_infinity, np.nan))
        is_real = np.isin(n, range(-999, 1000)) & (is_first_kind | (x >= 0))
        return np.where(is_real, sign * value, np.nan)

    def floor(n, x):
        return np.where(oscillates & (abs(x) > abs(n) + 0.5), NEAR_ZERO / np.sqrt(abs(x)), 0)

    return Reference(precise, at_ends, ONE, floor, 0, (0, 0, 1, 1, 2, 3, 4, 7, 20, 61, -1, -2, -5))


def _logical(function):
    return _exact(lambda *operands: function(*(x != 0 for x in operands)))


REFERENCES = {
    "add": _exact(np.add),
    "sub": _exact(np.subtract),
    "mul": _exact(np.multiply),
    "div": _exact(np.divide),
    "neg": _exact(np.negative),
    "fma": Reference(_fma, _ieee_fma, ROUNDED),
    "mod": _exact(np.mod),
    "floordiv": _exact(np.floor_divide),
    "pow": Reference(_pow, _ieee_pow),
    "sqrt": Reference(mp.sqrt, np.sqrt, ROUNDED),
    "cbrt": Reference(lambda x: mp.sign(x) * mp.cbrt(abs(x)), np.cbrt),
    "hypot": Reference(mp.hypot, np.hypot),
    "exp": Reference(_clamped(mp.exp), np.exp),
    "expm1": Reference(_clamped(mp.expm1), np.expm1),
    "exp2": Reference(_clamped(lambda x: 2**x), np.exp2),
    "log": Reference(mp.log, np.log),
    "logbase": Reference(
        lambda x, base: mp.log(x) / mp.log(base) if min(x, base) > 0 else mp.nan,
        lambda x, base: np.log(x) / np.log(base),
    ),
    "log1p": Reference(mp.log1p, np.log1p),
    "log2": Reference(lambda x: mp.log(x, 2), np.log2),
    "log10": Reference(mp.log10, np.log10),
    "sin": Reference(mp.sin, np.sin),
    "cos": Reference(mp.cos, np.cos),
    "tan": Reference(mp.tan, np.tan),
    "cot": Reference(mp.cot, lambda x: 1 / np.tan(x)),
    "sec": Reference(mp.sec, lambda x: 1 / np.cos(x)),
    "csc": Reference(mp.csc, lambda x: 1 / np.sin(x)),
    "sinc": Reference(
        mp.sinc, lambda x: np.where(x == 0, 1, np.where(np.isinf(x), 0, np.sin(x) / x))
    ),
    "asin": Reference(mp.asin, np.arcsin),
    "acos": Reference(mp.acos, np.arccos),
    "atan": Reference(mp.atan, np.arctan),
    "atan2": Reference(mp.atan2, np.arctan2),
    "acot": Reference(mp.acot, lambda x: np.where(x == 0, math.pi / 2, np.arctan(1 / x))),
    "asec": Reference(mp.asec, lambda x: np.arccos(1 / x)),
    "acsc": Reference(mp.acsc, lambda x: np.arcsin(1 / x)),
    "sinh": Reference(_clamped(mp.sinh), np.sinh),
    "cosh": Reference(_clamped(mp.cosh), np.cosh),
    "tanh": Reference(_clamped(mp.tanh), np.tanh),
    "coth": Reference(_clamped(mp.coth), lambda x: 1 / np.tanh(x)),
    "sech": Reference(_clamped(mp.sech), lambda x: 1 / np.cosh(x)),
    "csch": Reference(_clamped(mp.csch), lambda x: 1 / np.sinh(x)),
    "asinh": Reference(mp.asinh, np.arcsinh),
    "acosh": Reference(mp.acosh, np.arccosh),
    "atanh": Reference(mp.atanh, np.arctanh),
    "acoth": Reference(
        lambda x: mp.acoth(x) if abs(x) >= 1 else mp.nan, lambda x: np.arctanh(1 / x)
    ),
    "asech": Reference(mp.asech, lambda x: np.arccosh(1 / (x + 0))),
    "acsch": Reference(mp.acsch, lambda x: np.arcsinh(1 / x)),
    "erf": Reference(_clamped(mp.erf, 40), special.erf),
    "erfc": Reference(_clamped(mp.erfc, 40), special.erfc, (4, 5)),
    "gamma": Reference(mp.gamma, _ieee_gamma, (5, 10)),
    "loggamma": Reference(
        lambda x: mp.loggamma(x) if x > 0 else mp.nan,
        lambda x: np.where(x < 0, np.nan, special.gammaln(x)),
        (6, 4),
    ),
    "abs": _exact(np.abs),
    "sign": _exact(np.sign),
    "floor": _exact(np.floor),
    "ceil": _exact(np.ceil),
    "frac": _exact(lambda x: np.mod(x, x.dtype.type(1))),
    "min": _exact(np.minimum),
    "max": _exact(np.maximum),
    "heaviside": _exact(np.heaviside),
    "re": _exact(np.real),
    "im": _exact(lambda x: np.where(np.isnan(x), np.nan, 0)),
    "lt": _exact(operator.lt),
    "le": _exact(operator.le),
    "gt": _exact(operator.gt),
    "ge": _exact(operator.ge),
    "eq": _exact(operator.eq),
    "ne": _exact(operator.ne),
    "and": _logical(np.logical_and),
    "or": _logical(np.logical_or),
    "xor": _logical(np.logical_xor),
    "not": _logical(np.logical_not),
    "where": _exact(np.where),
    "square": _exact(np.square),
    "cube": Reference(lambda x: x**3, lambda x: x**3, (2, 2)),
    "sigmoid": Reference(_clamped(mp.sigmoid), special.expit),
    "softplus": Reference(lambda x: _logaddexp(x, 0), lambda x: np.logaddexp(x, 0)),
    "logaddexp": Reference(_logaddexp, np.logaddexp, floor=lambda a, b: abs(np.maximum(a, b))),
    "clip": _exact(lambda x, low, high: np.minimum(np.maximum(x, low), high)),
    "trunc": _exact(np.trunc),
    "round": _exact(np.rint),
    "fmod": _exact(np.fmod),
    "copysign": _exact(lambda a, b: np.copysign(a, np.where(np.isnan(b), 1, b))),
    "factorial": Reference(
        lambda x: mp.gamma(mp.fadd(x, 1, exact=True)),
        lambda x: np.where(x == -1, np.nan, _ieee_gamma(x + 1)),
        ONE,
    ),
    "binomial": Reference(_binomial, _ieee_binomial, ONE),
    "beta": Reference(_beta, _ieee_beta, ONE),
    "lgamma": Reference(
        lambda x: mp.re(mp.loggamma(x)),
        lambda x: np.where(np.isinf(x), np.inf, special.gammaln(x)),
        ONE,
        lambda x: np.where(x < -2, NEAR_ZERO, 0),
    ),
    "digamma": Reference(
        lambda x: _polygamma(0, x),
        lambda x: np.where(_is_pole(x), _ieee_polygamma(0, x), special.psi(x)),
        ONE,
        lambda x: NEAR_ZERO,
    ),
    "polygamma": Reference(
        _polygamma,
        _ieee_polygamma,
        (1, 2),
        lambda n, x: np.where(n == 0, NEAR_ZERO, 0),
        0,
        (0, 1, 1, 2, 3, 4, 9, 30),
    ),
    "erfinv": Reference(
        lambda x: mp.erfinv(x) if abs(x) <= 1 else mp.nan,
        lambda x: np.copysign(special.erfinv(x), x),
        ONE,
    ),
    "erfcx": Reference(_erfcx, special.erfcx, ONE),
    "lambertw": Reference(_lambertw, _ieee_lambertw, (1, 2), None, 1, (0, 0, -1)),
    "Ei": Reference(
        _clamped(mp.ei), special.expi, ONE, lambda x: np.where(abs(x) < 1, NEAR_ZERO, 0)
    ),
    "besselj": _bessel(mp.besselj, special.jv, 0, oscillates=True),
    "bessely": _bessel(mp.bessely, special.yv, 0, oscillates=True),
    "besseli": _bessel(mp.besseli, special.iv, np.inf),
    "besselk": _bessel(mp.besselk, special.kv, 0),
}


class Expected(NamedTuple):
    """The true values as the nearest float64 and what that leaves over, in float64 ULP."""

    nearest: np.ndarray
    rest: np.ndarray
    floor: np.ndarray | float = 0.0  # as in `Reference`

    def errors(self, result):
        """In ULP of the result's dtype; inf where NaN or an infinity is wrong."""
        info = np.finfo(result.dtype)
        with np.errstate(all="ignore"):
            rounded = self.nearest.astype(result.dtype)
            exponent = np.frexp(np.where(self.nearest == 0, info.tiny, self.nearest))[1] - 1
            ulp = np.ldexp(1.0, np.maximum(exponent, info.minexp) - info.nmant)
            left_over = np.ldexp(self.rest, info.nmant - 52)
            error = np.abs((result - self.nearest) / ulp - left_over)
            error *= np.fmin(1, ulp / (self.floor * float(info.eps) / 2))
        agreed = (np.isnan(rounded) & np.isnan(result)) | (np.isinf(rounded) & (rounded == result))
        return np.where(agreed, 0, np.where(np.isnan(error), np.inf, error))


def expect(reference, arguments):
    with np.errstate(all="ignore"):
        operands = arguments if reference.precise is None else [x.astype(float) for x in arguments]
        nearest = np.array(reference.ieee(*operands), np.float64)
    rest = np.zeros_like(nearest)
    if reference.precise is None:
        return Expected(nearest, rest)
    regular = [
        np.isfinite(x) & ((x != 0) | (i == reference.whole)) for i, x in enumerate(arguments)
    ]
    with mp.workprec(160):
        for i in np.flatnonzero(np.all(regular, axis=0)):
            try:
                true = reference.precise(*(mp.mpf(float(x[i])) for x in arguments))
            except (ValueError, ZeroDivisionError):  # a pole
                continue
            if mp.im(true) != 0:
                nearest[i] = math.nan
                continue
            true = mp.re(true)
            nearest[i] = float(true)
            if math.isfinite(nearest[i]):
                rest[i] = (true - mp.mpf(nearest[i])) / mp.mpf(math.ulp(nearest[i]))
    with np.errstate(all="ignore"):
        floor = reference.floor(*operands) if reference.floor else 0.0
    return Expected(nearest, rest, np.where(np.isfinite(floor), floor, 0))


def special_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, info.max, np.inf]
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


def _sizes(dtype, count, rng):
    """Over the whole range, and crowded where functions are hard to get right."""
    info = np.finfo(dtype)
    lowest = info.minexp - info.nmant
    close = rng.choice([-1, 1], count) * 2.0 ** rng.uniform(-info.nmant, 0, count)
    limit = math.log(info.max)
    quarter_turns = np.floor(2.0 ** rng.uniform(0, 45 if dtype == np.float64 else 20, count))
    families = [
        np.ldexp(rng.uniform(1, 2, count), rng.integers(lowest, info.maxexp, count)),
        2.0 ** rng.uniform(-40, 40, count),
        rng.uniform(0, 1, count),
        rng.uniform(0, 4, count),
        rng.uniform(0, 40, count),
        rng.uniform(0, 1.2 * limit, count),
        limit + rng.uniform(-3, 40, count),  # overflow, and subnormal results
        1 + close,
        rng.integers(1, 8, count) + close,
        rng.integers(0, 24, count) / 2,
        quarter_turns * (math.pi / 2),
    ]
    return np.concatenate(families).astype(dtype)


def samples(arity, dtype, count, seed=0):
    """Arguments: every combination of the special values, then `count` from each hard family."""
    rng = np.random.default_rng(seed)
    arguments = []
    for grid in np.meshgrid(*[special_values(dtype)] * arity):
        sizes = rng.permutation(_sizes(dtype, count, rng))
        signs = rng.choice(np.array([-1, 1, 1], dtype), len(sizes))
        arguments.append(np.concatenate([grid.ravel(), sizes * signs]))
    return arguments


def with_orders(name, arguments, start=0):
    """Put orders that the operator has, if it takes any, in the rows from `start` on."""
    if (reference := REFERENCES.get(name)) and reference.orders:
        own = arguments[reference.whole][start:]
        own[:] = np.random.default_rng(0).choice(reference.orders, len(own))
    return arguments


def samples_for(name, arity, dtype, count, seed=0):
    """Return `samples` that suit the operator."""
    return with_orders(
        name, samples(arity, dtype, count, seed), len(special_values(dtype)) ** arity
    )
