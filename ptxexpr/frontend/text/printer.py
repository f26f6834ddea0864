"""IR back to text that reads, in the same dialect, as the same operations and parameters."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import TypeAlias

from ptxexpr.errors import FormulaError
from ptxexpr.frontend.dialects import PLAIN_PREFIX, Vocabulary
from ptxexpr.frontend.source import Note, Source
from ptxexpr.frontend.text import lexicon
from ptxexpr.ir.program import CODE, LITERAL, MACRO, MAX_NODES, NUMBER, VARIABLE, Node, too_large
from ptxexpr.ops.registry import OPS, TEXT_CONSTANTS

_ATOM = lexicon.POWER + 1
_SPACED = lexicon.OR, lexicon.AND, lexicon.COMPARISON, lexicon.SUM
_LARGEST_DENOMINATOR = 64  # of a fixed number that is written as a fraction

# Text to write, or a node with the weakest binding that it may have without brackets.
Part: TypeAlias = str | tuple[int, int]


def to_text(source: Source, *, keep_parameters: bool) -> Iterator[str]:
    """Print each formula. `keep_parameters` refuses one whose NUMBERs text cannot hold."""
    printer = _Printer(source)
    for member, nodes in enumerate(source.program.formulas()):
        text, numbers = printer.text(nodes, source.notes.get(member, Note()))
        if keep_parameters and numbers != sorted(set(numbers)):
            raise parameters_lost(member, "text")
        yield text


def parameters_lost(member: int, form: str) -> FormulaError:
    return FormulaError(
        f"formula {member} uses one of its constants twice, or has them in an order that {form} "
        "cannot keep; pickle it, or read it without parameters='constants'"
    )


def simple_fraction(value: float) -> Fraction | None:
    """Find the fraction of small integers that rounds to this finite value, if there is one."""
    fraction = Fraction(value).limit_denominator(_LARGEST_DENOMINATOR)
    return fraction if abs(value) < _LARGEST_DENOMINATOR and float(fraction) == value else None


class _Printer:
    def __init__(self, source: Source) -> None:
        dialect, self._names = source.dialect, source.program.variables
        self._variables = list(map(_variable, self._names))
        self._functions = [_function(op.name, dialect) for op in OPS]
        self._functions += [""] * (MACRO - len(OPS)) + [name for name, *_ in dialect.signatures]
        self._functions[dialect.functions["not"].code] = "Not"  # as `not` is a sign
        self._where = dialect.functions["where"].code
        self._signs = {
            dialect.of_sign(name).code: (strength, signs.split()[0])
            for name, strength, signs in lexicon.INFIX
        }

    def text(self, nodes: Sequence[Node], note: Note) -> tuple[str, list[int]]:
        """Print a formula; return its text, and its NUMBER nodes in the order of the text."""
        sizes: list[int] = []  # as trees, which text is
        for _, operands, _ in nodes:
            sizes.append(min(1 + sum(sizes[operand] for operand in operands), MAX_NODES + 1))
        if sizes[-1] > MAX_NODES:
            raise too_large("nodes as text, which cannot share them")

        spellings = {repr(TEXT_CONSTANTS[name]): name for name in note.constants}
        root, pieces, numbers = _skip_identities(nodes, len(nodes) - 1), [], []
        stack: list[Part] = [(root, lexicon.OR)]
        if nodes[root][0] == CODE["eq"] and not note.equation:
            stack = self._call(nodes[root])[::-1]
        while stack:
            if isinstance(item := stack.pop(), str):
                pieces.append(item)
                continue
            node, weakest = _skip_identities(nodes, item[0]), item[1]
            if nodes[node][0] == NUMBER:
                numbers.append(node)
            strength, parts = self._parts(nodes, node, spellings)
            stack += reversed(parts if strength >= weakest else ["(", *parts, ")"])
        return "".join(pieces), numbers

    def _parts(
        self, nodes: Sequence[Node], at: int, spellings: Mapping[str, str]
    ) -> tuple[int, list[Part]]:
        code, operands, value = nodes[at]
        if code == LITERAL and repr(value) in spellings:
            return _ATOM, [spellings[repr(value)]]
        if code in (LITERAL, NUMBER):
            text = self._free(value) if code == NUMBER else self._fixed(value)
            return lexicon.SIGN if text[0] == "-" else _ATOM, [text]
        if not operands:
            return _ATOM, [(self._variables if code == VARIABLE else self._names)[int(value)]]
        # A minus sign before a number would become the number's own.
        if code == CODE["neg"] and nodes[_skip_identities(nodes, operands[0])][0] != NUMBER:
            return lexicon.SIGN, ["-", (operands[0], lexicon.POWER)]
        if code in self._signs:
            strength, sign = self._signs[code]
            left = strength + (strength in (lexicon.POWER, lexicon.COMPARISON))
            sign = f" {sign} " if strength in _SPACED else sign
            return strength, [(operands[0], left), sign, (operands[1], strength + 1)]
        return _ATOM, self._piecewise(nodes, at) or self._call(nodes[at])

    def _call(self, node: Node) -> list[Part]:
        code, operands, _ = node
        parts: list[Part] = [self._functions[code] + "("]
        for operand in operands:
            parts += [(operand, lexicon.OR), ", "]
        return [*parts[:-1], ")"]

    def _piecewise(self, nodes: Sequence[Node], at: int) -> list[Part]:
        """Print what was read from Piecewise, where each value precedes its condition."""
        parts: list[Part] = []
        while nodes[at][0] == self._where and nodes[at][1][1] < nodes[at][1][0]:
            condition, value, at = nodes[at][1]
            parts += "(", (value, lexicon.OR), ", ", (condition, lexicon.OR), ")", ", "
        return parts and [lexicon.PIECEWISE_NAME + "(", *parts[:-1], ")"]

    def _free(self, value: float) -> str:
        """Avoid inf and nan, which are names that a column could take over."""
        if math.isnan(value):
            return self._plainly("mul", "1e999", "0")
        return repr(value).replace("inf", "1e999")

    def _fixed(self, value: float) -> str:
        if math.isnan(value):
            return self._plainly("div", "0", "0")
        if value.is_integer() and abs(value) < 1e16:
            return f"{value:.0f}"
        if math.isfinite(value) and (fraction := simple_fraction(value)):
            return self._plainly("div", str(fraction.numerator), str(fraction.denominator))
        return f"fixed({self._free(value)})"

    def _plainly(self, name: str, a: str, b: str) -> str:
        """Apply the plain operator of this name to two numbers, whatever the dialect's does."""
        if CODE[name] in self._signs:
            return f"({a}{self._signs[CODE[name]][1]}{b})"
        return f"{self._functions[CODE[name]]}({a}, {b})"


def _skip_identities(nodes: Sequence[Node], at: int) -> int:
    while nodes[at][0] == CODE["re"]:
        [at] = nodes[at][1]
    return at


def _function(name: str, dialect: Vocabulary) -> str:
    return name if dialect.functions[name].code == CODE[name] else PLAIN_PREFIX + name


def _variable(name: str) -> str:
    if "`" in name:
        raise FormulaError(f"the name {name!r} holds a backtick, and text has no way to write it")
    return name if lexicon.is_name(name) and name not in TEXT_CONSTANTS else f"`{name}`"
