"""Print IR as text that parses, in the same dialect, to the same values and parameters."""

import math
from collections.abc import Iterator, Mapping, Sequence
from decimal import ROUND_DOWN, Context
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from ptxexpr.errors import FormulaError
from ptxexpr.frontend.dialects import PLAIN_PREFIX, Vocabulary
from ptxexpr.frontend.source import Note, Source
from ptxexpr.frontend.text import lexicon
from ptxexpr.ir.program import CODE, LITERAL, MACRO, MAX_NODES, NUMBER, VARIABLE, Node, too_large
from ptxexpr.ops.registry import OP, TEXT_CONSTANTS

_ATOM = lexicon.POWER + 1  # the precedence of a leaf or a call
# The precedence levels whose operators are printed with spaces around them.
_SPACED = lexicon.OR, lexicon.AND, lexicon.COMPARISON, lexicon.SUM
_MAX_DENOMINATOR = 64  # for printing a literal as a fraction
_IRRATIONALS = {math.pi: "math.pi", math.e: "math.e"}  # which no column can shadow

_OPPOSITE = {CODE["add"]: CODE["sub"], CODE["sub"]: CODE["add"]}


class _Operand(NamedTuple):
    node: int
    min_precedence: int  # that it may have without brackets
    is_negated: bool = False  # whether the operator before it has taken its leading number's sign


Part: TypeAlias = str | _Operand


def to_text(
    source: Source, *, keep_parameters: bool, digits: int | None = None, length: int | None = None
) -> Iterator[str]:
    """Yield the text of each formula, with its floats rounded to any significant `digits`.

    With `keep_parameters` the NUMBER nodes keep their signs, and it raises if the text would repeat
    or reorder them. Text of more than `length` characters is cut there, and ends in "...".
    """
    printer = _Printer(source, (LITERAL,) if keep_parameters else (LITERAL, NUMBER), digits)
    for formula, nodes in enumerate(source.program.formulas()):
        text, numbers = printer.text(nodes, source.notes.get(formula, Note()), length)
        if keep_parameters and numbers != sorted(set(numbers)):
            raise parameter_order_error(formula, "text")
        yield text


def parameter_order_error(formula: int, form: str) -> FormulaError:
    return FormulaError(
        f"formula {formula} uses one of its constants twice, or has them in an order that {form} "
        "cannot keep; pickle it, or read it without parameters='constants'"
    )


def simple_fraction(value: float) -> Fraction | None:
    """Find the fraction of small integers that rounds to this finite value, if there is one."""
    fraction = Fraction(value).limit_denominator(_MAX_DENOMINATOR)
    return fraction if abs(value) < _MAX_DENOMINATOR and float(fraction) == value else None


class _Printer:
    def __init__(self, source: Source, negatable: tuple[int, ...], digits: int | None) -> None:
        """`negatable` has the kinds of number that may give their sign to a + or - before them."""
        self._negatable, self._digits = negatable, digits
        dialect, self._names = source.dialect, source.program.variables
        self._variables = [_quote_name(name, dialect) for name in self._names]
        self._functions = [_function_name(name, dialect) if name in OP else "" for name in CODE]
        self._functions += [""] * (MACRO - len(CODE)) + [name for name, *_ in dialect.signatures]
        # `not` is a prefix operator, so its call form is Not(...).
        self._functions[dialect.functions["not"].code] = "Not"
        self._where = dialect.functions["where"].code
        self._infix = {
            dialect.for_symbol(name).code: (precedence, symbols.split()[0])
            for name, precedence, symbols in lexicon.INFIX
        }

    def text(self, nodes: Sequence[Node], note: Note, length: int | None) -> tuple[str, list[int]]:
        """Print a formula; return its text, and its NUMBER nodes in the order of the text."""
        sizes: list[int] = []  # of each node expanded to a tree, since text cannot share nodes
        for _, operands, _ in nodes:
            sizes.append(min(1 + sum(sizes[operand] for operand in operands), MAX_NODES + 1))
        if sizes[-1] > MAX_NODES and length is None:
            raise too_large("nodes as text, which cannot share them")

        if NUMBER in self._negatable:
            nodes = _fold_signs(nodes)
        spellings = {repr(TEXT_CONSTANTS[name]): name for name in note.constants}
        root, pieces, numbers = _skip_identities(nodes, len(nodes) - 1), list[str](), []
        stack: list[Part] = [_Operand(root, lexicon.CONDITIONAL)]
        if nodes[root][0] == CODE["eq"] and not note.equation:
            stack = self._call(nodes[root])[::-1]
        while stack and (length is None or len(pieces) <= length):
            if isinstance(item := stack.pop(), str):
                pieces.append(item)
                continue
            node, min_precedence = _skip_identities(nodes, item.node), item.min_precedence
            if nodes[node][0] == NUMBER:
                numbers.append(node)
            precedence, parts = self._parts(nodes, node, spellings, item.is_negated)
            stack += reversed(parts if precedence >= min_precedence else ["(", *parts, ")"])
        text = "".join(pieces)
        return text if length is None or len(text) <= length else text[:length] + "...", numbers

    def _parts(
        self, nodes: Sequence[Node], at: int, spellings: Mapping[str, str], is_negated: bool
    ) -> tuple[int, list[Part]]:
        """Return a node's precedence, and the parts that it prints as."""
        code, operands, value = nodes[at]
        value = -value if is_negated else value
        if code == LITERAL and repr(value) in spellings:
            return _ATOM, [spellings[repr(value)]]
        if code in (LITERAL, NUMBER):
            text = self._format_number(value) if code == NUMBER else self._format_literal(value)
            return lexicon.SIGN if text[0] == "-" else _ATOM, [text]
        if not operands:
            return _ATOM, [(self._variables if code == VARIABLE else self._names)[int(value)]]
        # The parser folds a minus into the number after it, so neg(NUMBER) prints as a call.
        if code == CODE["neg"] and nodes[_skip_identities(nodes, operands[0])][0] != NUMBER:
            return lexicon.SIGN, ["-", _Operand(operands[0], lexicon.POWER)]
        if code in self._infix:
            takes_sign = self._takes_sign(nodes, code, operands[1])
            precedence, symbol = self._infix[_OPPOSITE[code] if takes_sign else code]
            left = precedence + (precedence in (lexicon.POWER, lexicon.COMPARISON))
            symbol = f" {symbol} " if precedence in _SPACED else symbol
            return precedence, [
                _Operand(operands[0], left, is_negated),
                symbol,
                _Operand(operands[1], precedence + 1, takes_sign),
            ]
        if self._has_value_first(nodes[at]):
            return self._branches(nodes, at)
        return _ATOM, self._call(nodes[at])

    def _has_value_first(self, node: Node) -> bool:
        """Tell whether this is a `where` whose value was written before its condition."""
        code, operands, _ = node
        return code == self._where and operands[1] < operands[0]

    def _takes_sign(self, nodes: Sequence[Node], code: int, right: int) -> bool:
        """Tell whether to print a + -2*x as a - 2*x, or the reverse. Both round alike."""
        if _OPPOSITE.get(code) not in self._infix:
            return False
        code, operands, value = nodes[_skip_identities(nodes, right)]
        while code in (CODE["mul"], CODE["div"]) and code in self._infix:
            code, operands, value = nodes[_skip_identities(nodes, operands[0])]
        return code in self._negatable and value < 0

    def _call(self, node: Node) -> list[Part]:
        code, operands, _ = node
        parts: list[Part] = [self._functions[code] + "("]
        for operand in operands:
            parts += [_Operand(operand, lexicon.CONDITIONAL), ", "]
        return [*parts[:-1], ")"]

    def _branches(self, nodes: Sequence[Node], at: int) -> tuple[int, list[Part]]:
        """Print a chain of `where`s as Piecewise if it ends in NaN, and else as conditionals."""
        pairs: list[Part] = []
        conditionals: list[Part] = []
        while self._has_value_first(nodes[at]):
            condition, value = (_Operand(operand, lexicon.OR) for operand in nodes[at][1][:2])
            pairs += "(", value, ", ", condition, ")", ", "
            conditionals += value, " if ", condition, " else "
            at = nodes[at][1][2]
        if nodes[at][0] == LITERAL and math.isnan(nodes[at][2]):
            return _ATOM, [lexicon.PIECEWISE_NAME + "(", *pairs[:-1], ")"]
        return lexicon.CONDITIONAL, [*conditionals, _Operand(at, lexicon.OR)]

    def _format_number(self, value: float) -> str:
        """Format a NUMBER without the names inf and nan, which a column could shadow."""
        if math.isnan(value):
            return self._format_builtin("mul", "1e999", "0")
        if self._digits:
            rounded = float(f"{value:.{(digits := min(self._digits, 17))}g}")
            if math.isinf(rounded):
                rounded = float(Context(digits, ROUND_DOWN).create_decimal_from_float(value))
            value = rounded
        return repr(value).replace("inf", "1e999")

    def _format_literal(self, value: float) -> str:
        """Format a LITERAL so that it does not parse back as a NUMBER, which could be fitted."""
        if math.isnan(value):
            return self._format_builtin("div", "0", "0")
        if value.is_integer() and abs(value) < 1e16:
            return f"{value:.0f}"
        if abs(value) in _IRRATIONALS:
            return "-" * (value < 0) + _IRRATIONALS[abs(value)]
        if math.isfinite(value) and (fraction := simple_fraction(value)):
            return self._format_builtin("div", str(fraction.numerator), str(fraction.denominator))
        return f"fixed({self._format_number(value)})"

    def _format_builtin(self, name: str, a: str, b: str) -> str:
        """Format a built-in operator on two numbers, even if the dialect overrides it."""
        if CODE[name] in self._infix:
            return f"({a}{self._infix[CODE[name]][1]}{b})"
        return f"{self._functions[CODE[name]]}({a}, {b})"


def _fold_signs(nodes: Sequence[Node]) -> list[Node]:
    """Replace each negation of a NUMBER by the opposite NUMBER."""
    folded = list(nodes)
    for at, (code, operands, _) in enumerate(nodes):
        if code == CODE["neg"]:
            code, operands, value = folded[_skip_identities(nodes, operands[0])]
            if code == NUMBER:
                folded[at] = code, operands, -value
    return folded


def _skip_identities(nodes: Sequence[Node], at: int) -> int:
    while nodes[at][0] == CODE["re"]:
        [at] = nodes[at][1]
    return at


def _function_name(name: str, dialect: Vocabulary) -> str:
    return name if dialect.functions[name].code == CODE[name] else PLAIN_PREFIX + name


def _quote_name(name: str, dialect: Vocabulary) -> str:
    if "`" in name:
        raise FormulaError(f"the name {name!r} holds a backtick, and text has no way to write it")
    if lexicon.is_subscripted(name, dialect) and lexicon.name_of(name) == name:
        return name
    is_bare = lexicon.is_name(name) and name not in TEXT_CONSTANTS and name != "None"
    return name if is_bare else f"`{name}`"
