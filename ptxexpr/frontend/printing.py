"""IR back to text that reads, in the same dialect, as the same operations in the same order."""

import math
from collections.abc import Iterator, Sequence

from ptxexpr.errors import FormulaError
from ptxexpr.frontend import words
from ptxexpr.frontend.dialects import PLAIN_PREFIX, Vocabulary
from ptxexpr.frontend.source import Source
from ptxexpr.ir import CODE, MACRO, MAX_NODES, NUMBER, VARIABLE, Node, too_large
from ptxexpr.ops.table import OPS, TEXT_CONSTANTS

_ATOM = words.POWER + 1
_SPACED = words.OR, words.AND, words.COMPARISON, words.SUM


def to_text(source: Source) -> Iterator[str]:
    printer = _Printer(source)
    return map(printer.text, source.program.formulas())


class _Printer:
    def __init__(self, source: Source) -> None:
        dialect = source.dialect
        self._names = [_name(name, source) for name in source.program.variables]
        self._functions = [_function(op.name, dialect) for op in OPS]
        self._functions += [""] * (MACRO - len(OPS)) + [name for name, *_ in dialect.signatures]
        self._functions[dialect.functions["not"].code] = "Not"  # as `not` is a sign
        product = self._functions[CODE["mul"]]
        self._nan = "(1e999*0)" if product == "mul" else f"{product}(1e999, 0)"
        self._signs = {
            dialect.of_sign(name).code: (strength, signs.split()[0])
            for name, strength, signs in words.INFIX
        }

    def text(self, nodes: Sequence[Node]) -> str:
        sizes: list[int] = []  # as trees, which text is
        for _, operands, _ in nodes:
            sizes.append(min(1 + sum(sizes[operand] for operand in operands), MAX_NODES + 1))
        if sizes[-1] > MAX_NODES:
            raise too_large("nodes as text, which cannot share them")

        pieces: list[str] = []
        # Text to write, or a node with the weakest binding that it may have without brackets.
        stack: list[str | tuple[int, int]] = [(len(nodes) - 1, words.OR)]
        while stack:
            if isinstance(item := stack.pop(), str):
                pieces.append(item)
                continue
            node, weakest = item
            strength, parts = self._parts(nodes[node], weakest)
            stack += reversed(parts if strength >= weakest else ["(", *parts, ")"])
        return "".join(pieces)

    def _parts(self, node: Node, weakest: int) -> tuple[int, list[str | tuple[int, int]]]:
        code, operands, value = node
        if code == VARIABLE:
            return _ATOM, [self._names[int(value)]]
        if not operands:
            text = self._nan if math.isnan(value) else _number(value, code == NUMBER)
            return words.SIGN if text[0] == "-" else _ATOM, [text]
        if code == CODE["re"]:
            return _ATOM, [(operands[0], weakest)]
        if code == CODE["neg"]:
            return words.SIGN, ["-", (operands[0], words.POWER)]
        if code in self._signs:
            strength, sign = self._signs[code]
            left = strength + (strength in (words.POWER, words.COMPARISON))
            sign = f" {sign} " if strength in _SPACED else sign
            return strength, [(operands[0], left), sign, (operands[1], strength + 1)]
        parts: list[str | tuple[int, int]] = [self._functions[code] + "("]
        for operand in operands:
            parts += [(operand, words.OR), ", "]
        return _ATOM, [*parts[:-1], ")"]


def _function(name: str, dialect: Vocabulary) -> str:
    return name if dialect.functions[name].code == CODE[name] else PLAIN_PREFIX + name


def _name(name: str, source: Source) -> str:
    if "`" in name:
        raise FormulaError(f"the name {name!r} holds a backtick, and text has no way to write it")
    shadowed = name in TEXT_CONSTANTS and name not in source.constants
    return name if words.is_name(name) and not shadowed else f"`{name}`"


def _number(value: float, is_float: bool) -> str:
    """Not inf, which like nan is a name that a column could take over."""
    if math.isinf(value):
        return "1e999" if value > 0 else "-1e999"
    return (
        f"{value:.0f}" if not is_float and value.is_integer() and abs(value) < 1e16 else repr(value)
    )
