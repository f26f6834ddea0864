"""Define the operator table, which the front ends, the back ends and docs/operators.md share."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

from ptxexpr.ops import approximations as approx
from ptxexpr.ops import bessel, chain_rule, partials, powers, special, traps
from ptxexpr.ops import compositions as comp
from ptxexpr.ops import gamma_family as gammas
from ptxexpr.ops import polynomials as poly
from ptxexpr.ops.machine import (
    Flag,
    Operand,
    Real,
    call,
    ceil,
    copysign,
    floor,
    fma,
    isnan,
    sqrt,
    square,
    where,
)
from ptxexpr.ops.partials import Factors, defined
from ptxexpr.util.lazy import lazy


@dataclass(frozen=True, eq=False)
class Op:
    """Defines an operator. Its operands and its result are all reals; a truth value is 0 or 1."""

    name: str
    lower: Callable[..., Real]  # its implementation, over the abstract machine
    sympy: str = ""  # the names of the sympy classes that mean it, separated by spaces
    aliases: str = ""  # its names in text, besides `name` and the sympy ones
    variadic: bool = False  # whether it takes any number of operands, as a left fold
    default: float | None = None  # the value of the last operand, if a formula omits it
    fast: Callable[..., Real] | None = None  # replaces `lower` under fast_math
    doc: str = ""
    # Maps (result, *operands) to the partial derivative by each operand. See `ops.partials`.
    d: Callable[..., Operand | tuple[Operand | Factors, ...]] | None = None

    @lazy
    def arity(self) -> int:
        return len(inspect.signature(self.lower).parameters)

    @property
    def spellings(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.sympy.split(), *self.aliases.split()]))


def _library(name: str) -> Callable[[Real], Real]:
    return lambda x: call(name, x)


def _to_real(flag: Flag) -> Real:
    return where(flag, 1, 0)


def _zero_partials(_: Real, *operands: Real) -> tuple[float, ...]:
    """Return the partial derivatives of a piecewise constant operator."""
    return (0,) * len(operands)


# fmt: off
CORE_OPS = (
    Op("add", lambda a, b: a + b, "Add", variadic=True, doc="`a + b`", d=lambda y, a, b: (1, 1)),
    Op("sub", lambda a, b: a - b, doc="`a - b`", d=lambda y, a, b: (1, -1)),
    Op("mul", lambda a, b: a * b, "Mul", variadic=True, doc="`a * b`", d=lambda y, a, b: (b, a)),
    Op("div", lambda a, b: a / b, fast=approx.div, doc="`a / b`",
       d=lambda y, a, b: (1 / b, Factors(-y, 1 / b))),
    Op("neg", lambda x: -x, doc="`-x`", d=lambda y, x: -1),
    Op("fma", fma, "fma", doc="a·b + c, rounded once", d=lambda y, a, b, c: (b, a, 1)),
    Op("mod", comp.mod, "Mod", doc="`a % b`. Exact, with the sign of b; NaN for b = 0",
       d=lambda y, a, b: (defined(y, 1), defined(y, -call("floordiv", a, b)))),
    Op("floordiv", comp.floordiv, doc="`a // b`, as in NumPy", d=_zero_partials),

    Op("pow", lambda a, b: call("pow", a, b), "Pow", "power", fast=approx.power, d=partials.power,
       doc="`a ** b`, `a ^ b`. NaN for a negative a unless b is whole; 0 ** 0 is 1"),
    Op("sqrt", sqrt, "Sqrt", fast=approx.sqrt, d=lambda y, x: 0.5 / abs(y)),
    Op("cbrt", _library("cbrt"), "Cbrt", doc="The real root: cbrt(-8) is -2",
       d=lambda y, x: 1 / (3 * y * y)),
    Op("hypot", comp.hypot, "hypot", doc="√(a² + b²), without overflow", d=partials.hypot),

    Op("exp", poly.exp, "exp", fast=approx.exp, d=lambda y, x: y),
    Op("expm1", _library("expm1"), "expm1", d=lambda y, x: call("exp", x)),
    Op("exp2", poly.exp2, "exp2", fast=approx.exp2, d=lambda y, x: y * math.log(2)),
    Op("log", poly.log, "log", "ln", fast=approx.log, d=partials.log,
       doc="Natural; `log(x, b)` is `logbase`. -inf at 0"),
    Op("logbase", lambda x, base: poly.log(x) / poly.log(base), doc="log(x)/log(base)",
       d=partials.logbase),
    Op("log1p", _library("log1p"), "log1p", d=lambda y, x: partials.log(y, 1 + x)),
    Op("log2", poly.log2, "log2", fast=approx.log2,
       d=lambda y, x: partials.log(y, x, math.log2(math.e))),
    Op("log10", poly.log10, "log10", fast=approx.log10,
       d=lambda y, x: partials.log(y, x, math.log10(math.e))),

    Op("sin", poly.sin, "sin", fast=approx.sin, d=lambda y, x: call("cos", x)),
    Op("cos", poly.cos, "cos", fast=approx.cos, d=lambda y, x: -call("sin", x)),
    Op("tan", poly.tan, "tan", fast=approx.tan, d=lambda y, x: 1 + y * y),
    Op("cot", poly.cot, "cot", d=lambda y, x: -(1 + y * y)),
    Op("sec", lambda x: 1 / poly.cos(x), "sec", d=lambda y, x: y * call("tan", x)),
    Op("csc", lambda x: 1 / poly.sin(x), "csc", d=lambda y, x: -(y * call("cot", x))),
    Op("sinc", comp.sinc, "sinc", doc="sin(x)/x, not NumPy's scaled form. 1 at 0, 0 at ±inf",
       d=partials.sinc),
    Op("asin", _library("asin"), "asin", "arcsin", d=lambda y, x: partials.asin(x)),
    Op("acos", _library("acos"), "acos", "arccos", d=lambda y, x: -partials.asin(x)),
    Op("atan", _library("atan"), "atan", "arctan", d=lambda y, x: 1 / (1 + x * x)),
    Op("atan2", lambda y, x: call("atan2", y, x), "atan2", "arctan2", doc="0 at (0, 0), as in C",
       d=partials.atan2),
    Op("acot", comp.acot, "acot", "arccot", doc="In (-π/2, π/2]; π/2 at ±0",
       d=lambda y, x: -1 / (1 + x * x)),
    Op("asec", comp.asec, "asec", "arcsec", d=lambda y, x: -partials.acsc(x)),
    Op("acsc", comp.acsc, "acsc", "arccsc", d=lambda y, x: partials.acsc(x)),

    Op("sinh", _library("sinh"), "sinh", d=lambda y, x: call("cosh", x)),
    Op("cosh", _library("cosh"), "cosh", d=lambda y, x: call("sinh", x)),
    Op("tanh", poly.tanh, "tanh", fast=approx.tanh, d=lambda y, x: partials.tanh(x)),
    Op("coth", comp.coth, "coth", d=lambda y, x: -square(call("csch", x))),
    Op("sech", comp.sech, "sech", d=lambda y, x: -(y * call("tanh", x))),
    Op("csch", comp.csch, "csch", d=lambda y, x: -(y * call("coth", x))),
    Op("asinh", _library("asinh"), "asinh", "arcsinh arsinh",
       d=lambda y, x: 1 / call("hypot", x, 1)),
    Op("acosh", _library("acosh"), "acosh", "arccosh arcosh",
       d=lambda y, x: 1 / sqrt(x - 1) / sqrt(x + 1)),
    Op("atanh", _library("atanh"), "atanh", "arctanh artanh", d=partials.atanh),
    Op("acoth", comp.acoth, "acoth", "arccoth arcoth",
       d=lambda y, x: -abs(partials.atanh(y, x))),
    Op("asech", comp.asech, "asech", "arcsech arsech",
       d=lambda y, x: defined(y, -(partials.asin(x) / abs(x)))),
    Op("acsch", comp.acsch, "acsch", "arccsch arcsch",
       d=lambda y, x: -(1 / abs(x) / call("hypot", x, 1))),

    Op("erf", _library("erf"), "erf", d=lambda y, x: partials.erf(x)),
    Op("erfc", _library("erfc"), "erfc", d=lambda y, x: -partials.erf(x)),
    Op("gamma", _library("tgamma"), "gamma", doc="±inf at ±0, NaN at negative whole numbers",
       d=lambda y, x: (Factors(y, partials.digamma(x)),)),
    Op("loggamma", comp.loggamma, "loggamma", doc="NaN below 0, where sympy's is not real",
       d=lambda y, x: defined(y, partials.digamma(x))),

    Op("abs", lambda x: abs(x), "Abs", "fabs", d=lambda y, x: call("sign", x)),
    Op("sign", comp.sign, "sign", doc="-1, 0 or 1; passes NaN on", d=_zero_partials),
    Op("floor", floor, "floor", d=_zero_partials),
    Op("ceil", ceil, "ceiling", d=_zero_partials),
    Op("frac", lambda x: x - floor(x), "frac", doc="x - floor(x)", d=lambda y, x: defined(y, 1)),
    Op("min", comp.minimum, "Min minimum", variadic=True, doc="Passes NaN on",
       d=lambda y, a, b: partials.larger(a, b)[::-1]),
    Op("max", comp.maximum, "Max maximum", variadic=True, doc="Passes NaN on",
       d=lambda y, a, b: partials.larger(a, b)),
    Op("heaviside", comp.heaviside, "Heaviside", default=0.5, doc="Passes NaN on",
       d=lambda y, x, at_zero: (0, call("eq", x, 0))),
    Op("re", lambda x: x, "re", doc="x", d=lambda y, x: 1),
    Op("im", lambda x: where(isnan(x), x, 0), "im", doc="0; passes NaN on", d=_zero_partials),

    Op("lt", lambda a, b: _to_real(a < b), "Lt", doc="`a < b`", d=_zero_partials),
    Op("le", lambda a, b: _to_real(a <= b), "Le", doc="`a <= b`", d=_zero_partials),
    Op("gt", lambda a, b: _to_real(a > b), "Gt", doc="`a > b`", d=_zero_partials),
    Op("ge", lambda a, b: _to_real(a >= b), "Ge", doc="`a >= b`", d=_zero_partials),
    Op("eq", lambda a, b: _to_real(a == b), "Eq", doc="`a == b`", d=_zero_partials),
    Op("ne", lambda a, b: _to_real(a != b), "Ne", doc="`a != b`. The only one true of NaN",
       d=_zero_partials),
    Op("and", lambda a, b: _to_real((a != 0) & (b != 0)), "And", variadic=True, doc="`a and b`",
       d=_zero_partials),
    Op("or", lambda a, b: _to_real((a != 0) | (b != 0)), "Or", variadic=True, doc="`a or b`",
       d=_zero_partials),
    Op("xor", lambda a, b: _to_real((a != 0) ^ (b != 0)), "Xor", variadic=True, d=_zero_partials),
    Op("not", lambda x: _to_real(x == 0), "Not", doc="`not x`", d=_zero_partials),
    Op("where", lambda condition, yes, no: where(condition != 0, yes, no), "ITE",
       doc="The branch not taken cannot spoil the result",
       d=lambda y, condition, yes, no: partials.branches(condition)),
)

# The two groups below are late: they are compiled only for formulas that use them, so they cost
# other formulas nothing. The derivatives of this group call only it and `COMMON_NAMES`.
SHORTHAND_OPS = (
    Op("square", square, doc="x·x", d=lambda y, x: 2 * x),
    Op("cube", lambda x: x * x * x, doc="x·x·x", d=lambda y, x: 3 * x * x),
    Op("sigmoid", comp.sigmoid, aliases="expit", doc="1/(1 + exp(-x))",
       d=lambda y, x: y * call("sigmoid", -x)),  # y*(1 - y) would cancel for a large x
    Op("softplus", comp.softplus, doc="log(1 + exp(x)), without overflow",
       d=lambda y, x: call("sigmoid", x)),
    Op("logaddexp", comp.logaddexp, "logaddexp",
       doc="log(exp(a) + exp(b)), without overflow. See [cancellation](#near-zeros)",
       d=lambda y, a, b: (call("sigmoid", a - b), call("sigmoid", b - a))),
    Op("clip", comp.clip, doc="min(max(x, low), high)", d=partials.clip),
    Op("trunc", lambda x: copysign(floor(abs(x)), x), doc="Rounds towards 0", d=_zero_partials),
    Op("round", comp.round_to_even, aliases="rint", doc="A half goes to the even number",
       d=_zero_partials),
    Op("fmod", lambda a, b: call("fmod", a, b), doc="Exact, with the sign of a; NaN for b = 0",
       d=lambda y, a, b: (defined(y, 1), call("round", (y - a) / b))),
    Op("copysign", lambda a, b: copysign(a, where(isnan(b), 1, b)),
       doc="The size of a with the sign of b, which for NaN is +",
       d=lambda y, a, b: (call("sign", a) * call("sign", y), 0)),
)

SPECIAL_OPS = (
    Op("factorial", gammas.factorial, "factorial", doc="gamma(x + 1), without rounding the sum",
       d=lambda y, x: (Factors(y, call("digamma", x + 1)),)),
    Op("binomial", gammas.binomial, "binomial", d=partials.binomial,
       doc="Of real n and k. 0 for a negative whole k. A limit in n where poles cancel"),
    Op("beta", gammas.beta, "beta", d=partials.beta,
       doc="gamma(a)·gamma(b)/gamma(a + b), or its limit where two poles cancel"),
    Op("lgamma", gammas.log_abs_gamma, doc="log(abs(gamma(x))), as in C. inf at the poles",
       d=lambda y, x: call("digamma", x)),
    Op("digamma", gammas.digamma, "digamma", doc="∓inf at ±0, NaN at negative whole numbers",
       d=lambda y, x: call("polygamma", 1, x)),
    Op("polygamma", gammas.polygamma, "polygamma", doc="The nth derivative of digamma",
       d=lambda y, n, x: (0, call("polygamma", n + 1, x))),
    Op("erfinv", special.erfinv, "erfinv", doc="±inf at ±1",
       d=lambda y, x: math.sqrt(math.pi) / 2 * call("exp", y * y)),
    Op("erfcx", special.erfcx, doc="exp(x²)·erfc(x), without overflow", d=partials.erfcx),
    Op("lambertw", special.lambertw, "LambertW", default=0, d=partials.lambertw,
       doc="The w with w·exp(w) = x. The branch 0 has w ≥ -1, and the branch -1 has w ≤ -1"),
    Op("Ei", special.ei, "Ei", "expi", doc="The exponential integral. -inf at 0",
       d=lambda y, x: (Factors(call("exp", 0.5 * x) / x, call("exp", 0.5 * x)),)),
    Op("besselj", bessel.besselj, "besselj", d=partials.bessel("besselj", 1, -1)),
    Op("bessely", bessel.bessely, "bessely", doc="-inf at 0 for n ≥ 0",
       d=partials.bessel("bessely", 1, -1)),
    Op("besseli", bessel.besseli, "besseli", d=partials.bessel("besseli", 1, 1)),
    Op("besselk", bessel.besselk, "besselk", doc="inf at 0", d=partials.bessel("besselk", -1, -1)),
)
# fmt: on

OPS = (*CORE_OPS, *SHORTHAND_OPS, *SPECIAL_OPS)  # what a formula can call
# The last is internal, for the derivatives of beta and binomial.
LATE_OPS = (*SHORTHAND_OPS, *SPECIAL_OPS, Op("digamma_step", gammas.digamma_step))

# Internal operators that only autodiff emits. No formula can call them.
CHAIN_RULE_OPS = tuple(Op(lower.__name__, lower) for lower in chain_rule.OPERATORS)
TRAP_OPS = (
    *(Op(f.__name__, f) for f in (traps.trap_underflow, traps.trap_mul, traps.trap_times)),
    Op("trap_div", traps.trap_div, fast=traps.fast_trap_div),
    Op("guard", traps.guard),
)
# An internal operator that only the encoders emit, for a power that `passes.rewrites.expands`.
_WHOLE_POWER = Op("whole_power", powers.whole_power, fast=powers.fast_whole_power)
# What the back ends run, by opcode. A new late operator renumbers none that a usual kernel has.
ALL_OPS = (*CORE_OPS, *CHAIN_RULE_OPS, _WHOLE_POWER, *TRAP_OPS, *LATE_OPS)

OP = {op.name: op for op in OPS}
# A dialect's operator replaces one of these in all its spellings, but only hides a late one's name.
CORE_OP = {op.name: op for op in CORE_OPS}
# The operators whose first operand is an order, each with the orders that it has.
ORDERS = {"polygamma": range(gammas.MAX_POLYGAMMA)} | dict.fromkeys(
    ("besselj", "bessely", "besseli", "besselk"), range(1 - bessel.MAX_ORDER, bessel.MAX_ORDER)
)
# The operators of most searches. The GPU has smaller kernels for formulas that use no others.
_COMMON = """add sub mul div neg fma pow sqrt exp log log2 log10 sin cos tan tanh
abs sign floor ceil frac min max heaviside lt le gt ge eq ne and or not where"""
COMMON_NAMES = tuple(_COMMON.split())

# Named constants, keyed by their names in sympy. Those that are not real are NaN.
SYMPY_CONSTANTS = {
    "pi": math.pi,
    "E": math.e,
    "EulerGamma": 0.5772156649015329,
    "GoldenRatio": 1.618033988749895,
    "Catalan": 0.915965594177219,
    "TribonacciConstant": 1.8392867552141612,
    "oo": math.inf,
    "nan": math.nan,
    "zoo": math.nan,
    "I": math.nan,
    "true": 1.0,
    "false": 0.0,
}
_CONSTANT_ALIASES = {
    "pi": "π Pi",
    "E": "ℯ",
    "oo": "inf Inf ∞",
    "nan": "NaN",
    "true": "True",
    "false": "False",
}
# Maps each spelling of a constant in text to its name in sympy.
CONSTANT_SPELLINGS = {
    spelling: name
    for name in SYMPY_CONSTANTS
    if name != "I"  # in text, I is far likelier to be a current or an intensity
    for spelling in (name, *_CONSTANT_ALIASES.get(name, "").split())
}
TEXT_CONSTANTS = {spelling: SYMPY_CONSTANTS[name] for spelling, name in CONSTANT_SPELLINGS.items()}
