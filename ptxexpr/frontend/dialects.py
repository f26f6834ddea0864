"""Define the dialects: other tools' operators and column names.

Each of a dialect's operators is a macro: a formula over the built-in operators of `ops.registry`.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ptxexpr.errors import listing
from ptxexpr.ir.program import CODE, MACRO, Macro
from ptxexpr.ops.registry import CORE_OP, OPS
from ptxexpr.util.lazy import lazy

# In every dialect, this prefix selects the built-in operator, as in plain_div(a, b).
PLAIN_PREFIX = "plain_"
_SUBSCRIPTS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
_CAPITALISED = """Exp Log Sin Cos Tan Cot Sec Csc Sinh Cosh Tanh ArcSin ArcCos ArcTan ArcSinh
ArcCosh ArcTanh Erf Erfc Gamma Sign Floor Ceiling Power"""
# Other tools' names for operators, in every dialect that has no use of its own for them.
_SPELLINGS = {name: name.lower() for name in _CAPITALISED.split()} | {
    "sqr": "square",
    "gammaln": "lgamma",
    "Rational": PLAIN_PREFIX + "div",
}
_NUMBER = "(0|[1-9][0-9]{0,17})"


class Function(NamedTuple):
    """Describes a function that a formula can call. The last two fields are as in `Op`."""

    name: str
    code: int
    arity: int
    variadic: bool = False
    default: float | None = None


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Holds a dialect's functions, column names and notation.

    An operator symbol follows its function: if the dialect redefines div, it also redefines /.
    """

    name: str
    definitions: Mapping[str, str] = field(default_factory=dict)  # "f(a, b)" -> a plain formula
    synonyms: Mapping[str, str] = field(default_factory=dict)  # another name -> a function's name
    plain_symbols: frozenset[str] = frozenset()  # operators whose symbols stay built-in
    column_prefix: str = "x"  # an array's columns are named by this and a number
    first_column: int = 0  # the number in the name of the first column
    alias: str = ""  # another name for the first column
    respells: bool = False  # whether it prints x0 as x₀, and a space in a name as an underscore
    left_side: str = ""  # a pattern for a name that may come first, with = after it
    infix_names: frozenset[str] = frozenset()  # the functions that may be written (a max b)
    signed_bases: bool = False  # whether -1.5 ^ x has the base -1.5
    numpy_scalars: bool = False  # whether a number may be written np.float64(1.5)
    custom: tuple[Macro, ...] = ()  # the user's operators, added to those of the named dialect

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self._identity == other._identity

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        own = listing(dict.fromkeys(macro.name for macro in self.custom))
        return f"{self.name} with {own}" if own else self.name

    @property
    def _identity(self) -> tuple[object, ...]:
        return self.name, self.custom

    @lazy
    def _hash(self) -> int:
        return hash(self._identity)

    def column(self, index: int) -> str:
        """Return the name of an array's column, such as x0."""
        return f"{self.column_prefix}{index + self.first_column}"

    def column_index(self, name: str) -> int | None:
        """Return the index of the column that a name such as x0 means, or None."""
        return _column_index(self, name)

    def respellings(self, name: str, columns: Iterable[str]) -> list[str]:
        """List the columns that this tool prints as `name`, where none is spelt just so."""
        if not self.respells or (name.isascii() and "_" not in name):
            return []
        spellings = name, name.translate(_SUBSCRIPTS)
        return [column for column in columns if column.replace(" ", "_") in spellings]

    def function(self, name: str) -> Function | None:
        """Look a name up in `functions`, and then among other tools' spellings."""
        if name not in self.functions and name in _SPELLINGS:
            return self.functions[_SPELLINGS[name]]._replace(name=name)
        return self.functions.get(name)

    @lazy
    def signatures(self) -> list[list[str]]:
        """List [name, *operands] for each macro, in opcode order."""
        named = [re.findall(r"\w+", signature) for signature in self.definitions]
        return named + [[macro.name, *macro.body.variables] for macro in self.custom]

    @lazy
    def functions(self) -> dict[str, Function]:
        """Map every name that a formula can call to its function."""
        functions: dict[str, Function] = {}
        custom: set[str] = set()
        for op in OPS:
            function = Function(op.name, CODE[op.name], op.arity, op.variadic, op.default)
            functions |= dict.fromkeys([*op.spellings, PLAIN_PREFIX + op.name], function)
        for code, (name, *operands) in enumerate(self.signatures, MACRO):
            spellings = CORE_OP[name].spellings if name in CORE_OP else [name]
            is_custom = code >= MACRO + len(self.definitions)
            variadic = not is_custom and name in CORE_OP and CORE_OP[name].variadic
            functions |= dict.fromkeys(spellings, Function(name, code, len(operands), variadic))
            if is_custom:
                custom.update(spellings)
        synonyms = {name: functions[target] for name, target in self.synonyms.items()}
        return functions | {name: target for name, target in synonyms.items() if name not in custom}

    def for_symbol(self, name: str) -> Function:
        """Return the function that the symbol of the operator `name` calls, such as / for div."""
        return self.functions[PLAIN_PREFIX + name if name in self.plain_symbols else name]


@functools.lru_cache(maxsize=4096)
def _column_index(dialect: Vocabulary, name: str) -> int | None:
    normalized = name.translate(_SUBSCRIPTS) if dialect.respells else name
    match = re.fullmatch(dialect.column_prefix + _NUMBER, normalized)
    if not match and dialect.name == PLAIN.name and name.endswith("]"):  # Julia's x[1] is x0
        match = re.fullmatch(rf"[xX]\[(?::, )?{_NUMBER}\]", name)
    if match:
        return index if (index := int(match[1]) - dialect.first_column) >= 0 else None
    return 0 if name and name == dialect.alias else None


def _safe(*names: str) -> dict[str, str]:
    return {f"safe_{name}": name for name in names}


_COMPARISONS = {"greater": "gt", "less": "lt", "greater_equal": "ge", "less_equal": "le"}
# EvoGP moves a divisor at least 1e-9 away from 0, and keeps its sign.
_NONZERO_DIVISOR = "where(abs({0}) <= 1e-9, where(1/{0} < 0, -1e-9, 1e-9), {0})"
# Python's & | ^ are bitwise. They agree with the logical operators only on 0 and 1.
_BITWISE = "where((a == 0 or a == 1) and (b == 0 or b == 1), {}, nan)"
# Python's and C++'s min and max return the first operand if either is NaN.
_PYTHON_MIN_MAX = {"min(a, b)": "where(b < a, b, a)", "max(a, b)": "where(b > a, b, a)"}
# sin(πx) with exact argument reduction, so that it is 0 at integers.
_SIN_PI = "sin(pi*(x - floor(x + 0.5)))*(1 - 2*mod(floor(x + 0.5), 2))"

PLAIN = Vocabulary("plain")
_TOOL_DIALECTS = (
    Vocabulary(
        "gplearn",
        {
            "div(a, b)": "where(abs(b) > 0.001, a/b, 1)",
            "inv(x)": "where(abs(x) > 0.001, 1/x, 0)",
            "log(x)": "where(abs(x) > 0.001, log(abs(x)), 0)",
            "sqrt(x)": "sqrt(abs(x))",
            "sig(x)": "1/(1 + exp(-x))",
        },
        column_prefix="X",
    ),
    Vocabulary(
        "deap",
        {
            "protectedDiv(a, b)": "where(b == 0, 1, a/b)",
            "if_then_else(a, b, c)": "where(a, b, c)",
            "and_(a, b)": _BITWISE.format("a and b"),
            "or_(a, b)": _BITWISE.format("a or b"),
            "xor(a, b)": _BITWISE.format("xor(a, b)"),
            **_PYTHON_MIN_MAX,
        },
        # DEAP prints a primitive's own name: from `operator`, from NumPy, or from its examples.
        {"truediv": "div", "not_": "not", "pos": "re"}
        | {"subtract": "sub", "multiply": "mul", "divide": "div", "floor_divide": "floordiv"}
        | {"negative": "neg", "positive": "re", "absolute": "abs"}
        | {"minimum": PLAIN_PREFIX + "min", "maximum": PLAIN_PREFIX + "max"}
        | {"logical_and": "and", "logical_or": "or", "logical_not": "not"}
        | {"logical_xor": PLAIN_PREFIX + "xor", "equal": "eq", "not_equal": "ne"}
        | _COMPARISONS
        | {f"v{name}": name for name in ("add", "sub", "mul", "neg", "cos", "sin")},
        column_prefix="ARG",
        numpy_scalars=True,
    ),
    Vocabulary(
        "operon",
        {
            "aq(a, b)": "a/sqrt(1 + b*b)",
            "logabs(x)": "log(abs(x))",
            "sqrtabs(x)": "sqrt(abs(x))",
            "powabs(a, b)": "abs(a)**b",
            "square(x)": "x*x",
            **_PYTHON_MIN_MAX,
        },
        {"fmin": "min", "fmax": "max"},
        column_prefix="X",
        first_column=1,
    ),
    Vocabulary(
        "pysr",
        {
            "pow(a, b)": "where(b < 0, where(a == 0, nan, a**b), a**b)",
            "log(x)": "where(x > 0, log(x), nan)",
            "log2(x)": "where(x > 0, log2(x), nan)",
            "log10(x)": "where(x > 0, log10(x), nan)",
            "log1p(x)": "where(x > -1, log1p(x), nan)",
            "gamma(x)": "where(abs(gamma(x)) == inf, nan, gamma(x))",
            "square(x)": "x*x",
            "cube(x)": "x*x*x",
            "inv(x)": "1/x",
            "relu(x)": "where(x > 0, x, 0)",
            "cond(a, b)": "where(a > 0, b, 0)",
            "logical_and(a, b)": "a > 0 and b > 0",
            "logical_or(a, b)": "a > 0 or b > 0",
            "round(x)": "floor(x) + (frac(x) > 0.5 or frac(x) == 0.5 and frac(floor(x)/2) > 0)",
            "atanh_clip(x)": "atanh(mod(x + 1, 2) - 1)",
            "pow_abs(a, b)": "abs(a)**b",
            "sqrt_abs(x)": "sqrt(abs(x))",
            "log_abs(x)": "log(abs(x))",
            "log2_abs(x)": "log2(abs(x))",
            "log10_abs(x)": "log10(abs(x))",
            "log1p_abs(x)": "log1p(abs(x))",
            "acosh_abs(x)": "2*asinh(sqrt(abs(x)/2))",  # acosh(abs(x) + 1), with no digits lost
            "sinc(x)": f"where(0.5 < abs(x) < inf, {_SIN_PI}/(pi*x), sinc(pi*x))",
            "clamp(a, b, c)": "where(a > c, c, where(a < b, b, a))",
        },
        {"plus": "add", "mult": "mul", "muladd": "fma"}
        | _COMPARISONS
        | _safe("pow", "sqrt", "log", "log2", "log10", "log1p", "asin", "acos", "acosh", "atanh"),
        respells=True,
        left_side="y[0-9₀-₉]*",
        signed_bases=True,
    ),
    Vocabulary(
        "evogp",
        {
            "if(a, b, c)": "where(a > 0, b, c)",
            "div(a, b)": "where(b == 0, nan, a/b)",
            "inv(x)": "where(x == 0, nan, 1/x)",
            "max(a, b)": "where(a >= b, a, b)",
            "min(a, b)": "where(a <= b, a, b)",
            "lt(a, b)": "where(a < b, 1, -1)",
            "le(a, b)": "where(a <= b, 1, -1)",
            "gt(a, b)": "where(a > b, 1, -1)",
            "ge(a, b)": "where(a >= b, 1, -1)",
            "eq(a, b)": "where(a == b, 1, -1)",
            "ne(a, b)": "where(a != b, 1, -1)",
            "and(a, b)": "where(a > 0 and b > 0, 1, -1)",
            "or(a, b)": "where(a > 0 or b > 0, 1, -1)",
            "xor(a, b)": "where(xor(a > 0, b > 0), 1, -1)",
            "not(x)": "where(x > 0, -1, 1)",
            "where(a, b, c)": "where(a > 0, b, c)",
            "loose_div(a, b)": "a/" + _NONZERO_DIVISOR.format("b"),
            "loose_inv(x)": "1/" + _NONZERO_DIVISOR.format("x"),
            "loose_log(x)": "where(x == 0, -1e9, log(abs(x)))",
            "loose_pow(a, b)": "where(a == 0 and b == 0, 0, abs(a)**b)",
            "loose_sqrt(x)": "sqrt(abs(x))",
        },
        infix_names=frozenset({"max", "min"}),
    ),
    Vocabulary(
        "esr",
        {
            "pow(a, b)": "abs(a)**b",
            "sqrt(x)": "sqrt(abs(x))",
            "log(x)": "log(abs(x))",
            "inv(x)": "1/x",
            "square(x)": "x*x",
            "cube(x)": "x*x*x",
            "log10_abs(x)": "log10(abs(x))",
            "tenexp(x)": "10**x",
        },
        {"pow_abs": "pow", "sqrt_abs": "sqrt", "log_abs": "log"},
        plain_symbols=frozenset({"pow"}),  # ESR prints a cube as x**3, which can be negative
        alias="x",
    ),
)
DIALECTS = {dialect.name: dialect for dialect in (PLAIN, *_TOOL_DIALECTS)}
