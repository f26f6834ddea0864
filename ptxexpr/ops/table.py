"""The operator table. Both front ends, every back end and docs/operators.md read it."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

from ptxexpr.forks import lazy
from ptxexpr.ops import approximations as approx
from ptxexpr.ops import compositions as comp
from ptxexpr.ops import polynomials as poly
from ptxexpr.ops.machine import Flag, Real, call, ceil, floor, fma, isnan, sqrt, where


@dataclass(frozen=True, eq=False)
class Op:
    """An operator. Its operands and its result are all reals; a truth value is 0 or 1."""

    name: str
    lower: Callable[..., Real]
    sympy: str = ""  # the names of the sympy classes that mean it, separated by spaces
    aliases: str = ""  # its names in text, besides `name` and the sympy ones
    variadic: bool = False  # takes any number of operands, and combines them from the left
    default: float | None = None  # the last operand, where a formula leaves it out
    fast: Callable[..., Real] | None = None  # in place of `lower` under fast_math
    doc: str = ""

    @lazy
    def arity(self) -> int:
        return len(inspect.signature(self.lower).parameters)

    @property
    def spellings(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.sympy.split(), *self.aliases.split()]))


def _library(name: str) -> Callable[[Real], Real]:
    return lambda x: call(name, x)


def _number(flag: Flag) -> Real:
    return where(flag, 1, 0)


# fmt: off
OPS = (
    Op("add", lambda a, b: a + b, "Add", variadic=True, doc="`a + b`"),
    Op("sub", lambda a, b: a - b, doc="`a - b`"),
    Op("mul", lambda a, b: a * b, "Mul", variadic=True, doc="`a * b`"),
    Op("div", lambda a, b: a / b, fast=approx.div, doc="`a / b`"),
    Op("neg", lambda x: -x, doc="`-x`"),
    Op("fma", fma, "fma", doc="a·b + c, rounded once"),
    Op("mod", comp.mod, "Mod", doc="`a % b`. Exact, with the sign of b; NaN for b = 0"),
    Op("floordiv", comp.floordiv, doc="`a // b`, as in NumPy"),

    Op("pow", lambda a, b: call("pow", a, b), "Pow", "power", fast=approx.power,
       doc="`a ** b`, `a ^ b`. NaN for a negative a unless b is whole; 0 ** 0 is 1"),
    Op("sqrt", sqrt, "Sqrt", fast=approx.sqrt),
    Op("cbrt", _library("cbrt"), "Cbrt", doc="The real root: cbrt(-8) is -2"),
    Op("hypot", comp.hypot, "hypot", doc="√(a² + b²), without overflow"),

    Op("exp", poly.exp, "exp", fast=approx.exp),
    Op("expm1", _library("expm1"), "expm1"),
    Op("exp2", poly.exp2, "exp2", fast=approx.exp2),
    Op("log", poly.log, "log", "ln", fast=approx.log,
       doc="Natural; `log(x, b)` is `logbase`. -inf at 0"),
    Op("logbase", lambda x, base: poly.log(x) / poly.log(base), doc="log(x)/log(base)"),
    Op("log1p", _library("log1p"), "log1p"),
    Op("log2", poly.log2, "log2", fast=approx.log2),
    Op("log10", poly.log10, "log10", fast=approx.log10),

    Op("sin", poly.sin, "sin", fast=approx.sin),
    Op("cos", poly.cos, "cos", fast=approx.cos),
    Op("tan", poly.tan, "tan", fast=approx.tan),
    Op("cot", poly.cot, "cot"),
    Op("sec", lambda x: 1 / poly.cos(x), "sec"),
    Op("csc", lambda x: 1 / poly.sin(x), "csc"),
    Op("sinc", comp.sinc, "sinc", doc="sin(x)/x, not NumPy's scaled form. 1 at 0, 0 at ±inf"),
    Op("asin", _library("asin"), "asin", "arcsin"),
    Op("acos", _library("acos"), "acos", "arccos"),
    Op("atan", _library("atan"), "atan", "arctan"),
    Op("atan2", lambda y, x: call("atan2", y, x), "atan2", "arctan2", doc="0 at (0, 0), as in C"),
    Op("acot", comp.acot, "acot", "arccot", doc="In (-π/2, π/2]; π/2 at ±0"),
    Op("asec", comp.asec, "asec", "arcsec"),
    Op("acsc", comp.acsc, "acsc", "arccsc"),

    Op("sinh", _library("sinh"), "sinh"),
    Op("cosh", _library("cosh"), "cosh"),
    Op("tanh", poly.tanh, "tanh", fast=approx.tanh),
    Op("coth", comp.coth, "coth"),
    Op("sech", comp.sech, "sech"),
    Op("csch", comp.csch, "csch"),
    Op("asinh", _library("asinh"), "asinh", "arcsinh arsinh"),
    Op("acosh", _library("acosh"), "acosh", "arccosh arcosh"),
    Op("atanh", _library("atanh"), "atanh", "arctanh artanh"),
    Op("acoth", comp.acoth, "acoth", "arccoth arcoth"),
    Op("asech", comp.asech, "asech", "arcsech arsech"),
    Op("acsch", comp.acsch, "acsch", "arccsch arcsch"),

    Op("erf", _library("erf"), "erf"),
    Op("erfc", _library("erfc"), "erfc"),
    Op("gamma", _library("tgamma"), "gamma", doc="±inf at ±0, NaN at negative whole numbers"),
    Op("loggamma", comp.loggamma, "loggamma", doc="NaN below 0, where sympy's is not real"),

    Op("abs", lambda x: abs(x), "Abs", "fabs"),
    Op("sign", comp.sign, "sign", doc="-1, 0 or 1; passes NaN on"),
    Op("floor", floor, "floor"),
    Op("ceil", ceil, "ceiling"),
    Op("frac", lambda x: x - floor(x), "frac", doc="x - floor(x)"),
    Op("min", comp.minimum, "Min minimum", variadic=True, doc="Passes NaN on"),
    Op("max", comp.maximum, "Max maximum", variadic=True, doc="Passes NaN on"),
    Op("heaviside", comp.heaviside, "Heaviside", default=0.5, doc="Passes NaN on"),
    Op("re", lambda x: x, "re", doc="x"),
    Op("im", lambda x: where(isnan(x), x, 0), "im", doc="0; passes NaN on"),

    Op("lt", lambda a, b: _number(a < b), "Lt", doc="`a < b`"),
    Op("le", lambda a, b: _number(a <= b), "Le", doc="`a <= b`"),
    Op("gt", lambda a, b: _number(a > b), "Gt", doc="`a > b`"),
    Op("ge", lambda a, b: _number(a >= b), "Ge", doc="`a >= b`"),
    Op("eq", lambda a, b: _number(a == b), "Eq", doc="`a == b`"),
    Op("ne", lambda a, b: _number(a != b), "Ne", doc="`a != b`. The only one true of NaN"),
    Op("and", lambda a, b: _number((a != 0) & (b != 0)), "And", variadic=True, doc="`a and b`"),
    Op("or", lambda a, b: _number((a != 0) | (b != 0)), "Or", variadic=True, doc="`a or b`"),
    Op("xor", lambda a, b: _number((a != 0) ^ (b != 0)), "Xor", variadic=True),
    Op("not", lambda x: _number(x == 0), "Not", doc="`not x`"),
    Op("where", lambda condition, yes, no: where(condition != 0, yes, no), "ITE",
       doc="The branch not taken cannot spoil the result"),
)
# fmt: on

OP = {op.name: op for op in OPS}

# Under their names in sympy. What is not real is NaN.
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
CONSTANT_SPELLINGS = {
    spelling: name
    for name in SYMPY_CONSTANTS
    for spelling in (name, *_CONSTANT_ALIASES.get(name, "").split())
}
TEXT_CONSTANTS = {spelling: SYMPY_CONSTANTS[name] for spelling, name in CONSTANT_SPELLINGS.items()}
