"""The parser for formulas in text: a shunting yard, so nesting costs no recursion.

It only ever looks names up in the operator table. Nothing in the text is run.
"""

from dataclasses import dataclass
from itertools import pairwise

from ptxexpr.errors import FormulaError, did_you_mean
from ptxexpr.frontend.source import Source, apply, piecewise
from ptxexpr.frontend.tokens import Token, mistake, tokenize
from ptxexpr.ir import Writer
from ptxexpr.ops.table import OP, OPS, TEXT_CONSTANTS, Op

_FUNCTIONS = {spelling: op for op in OPS for spelling in op.spellings}
_PIECEWISE = "Piecewise"
_CLOSERS = {"(": ")", "[": "]"}

# From the loosest binding to the tightest.
_OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _SIGN, _POWER = range(8)
_PREFIX = {"not": (_NOT, "not"), "~": (_SIGN, "not"), "-": (_SIGN, "neg"), "√": (_SIGN, "sqrt")}
_INFIX = {
    "or": (_OR, "or"),
    "and": (_AND, "and"),
    "<": (_COMPARISON, "lt"),
    "<=": (_COMPARISON, "le"),
    ">": (_COMPARISON, "gt"),
    ">=": (_COMPARISON, "ge"),
    "==": (_COMPARISON, "eq"),
    "!=": (_COMPARISON, "ne"),
    "+": (_SUM, "add"),
    "-": (_SUM, "sub"),
    "*": (_PRODUCT, "mul"),
    "/": (_PRODUCT, "div"),
    "//": (_PRODUCT, "floordiv"),
    "%": (_PRODUCT, "mod"),
    "**": (_POWER, "pow"),
}


@dataclass(slots=True)
class _Bracket:
    """An open bracket: of a call, of a Piecewise branch, or one that only groups."""

    token: Token
    function: Token | None
    is_branch: bool
    values: int  # how many values and operators were waiting when it opened
    operators: int

    @property
    def is_piecewise(self) -> bool:
        return self.function is not None and self.function.text == _PIECEWISE


def parse(text: str) -> Source:
    return _Parser(text).parse()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._writer = Writer()
        self._values: list[int] = []
        self._operators: list[tuple[int, Op]] = []
        self._brackets: list[_Bracket] = []
        self._constants: set[str] = set()
        self._quoted: set[str] = set()
        self._function: Token | None = None  # the name just read, if a call's bracket follows

    def parse(self) -> Source:
        wants_value = True
        for token, following in pairwise(tokenize(self._text)):
            step = self._before_value if wants_value else self._after_value
            wants_value = step(token, following)
        end = Token("end", "", len(self._text.rstrip()))
        if wants_value:
            empty = not self._values and not self._operators and not self._brackets
            raise self._mistake(end, "the formula " + ("is empty" if empty else "ends too early"))
        if self._brackets:
            opening = self._brackets[-1].token
            raise self._mistake(opening, f"this {opening.text!r} is never closed")
        self._reduce(_OR)
        program = self._writer.finish(self._values[0])
        return Source(program, frozenset(self._constants - self._quoted))

    # Each of the two steps takes a token and returns whether a value must come next.

    def _before_value(self, token: Token, following: Token) -> bool:
        kind, text, _ = token
        if kind == "open":
            self._open(token)
            return True
        if self._at_branch_start():
            raise self._mistake(token, "Piecewise takes pairs: Piecewise((value, condition), ...)")
        if kind == "number":
            self._values.append(self._writer.literal(float(text)))
        elif kind == "name" and following.kind == "open":
            if text not in _FUNCTIONS and text != _PIECEWISE:
                advice = did_you_mean(text, [*_FUNCTIONS, _PIECEWISE])
                advice = advice or "; write * if this is a product"
                raise self._mistake(token, f"unsupported function {text!r}{advice}")
            self._function = token
            return True
        elif kind in ("name", "quoted"):
            if text in TEXT_CONSTANTS:
                (self._constants if kind == "name" else self._quoted).add(text)
            self._values.append(self._writer.name(text))
        elif kind == "sign" and text in _PREFIX:
            strength, name = _PREFIX[text]
            if strength == _NOT and self._waiting() and self._operators[-1][0] > _NOT:
                raise self._mistake(token, "'not' would take in all that follows; write Not(...)")
            self._operators.append((strength, OP[name]))
            return True
        elif kind == "sign" and text == "+":
            return True
        else:
            raise self._mistake(token, "expected a number, a name or '(' here")
        return False

    def _after_value(self, token: Token, following: Token) -> bool:
        kind, text, _ = token
        if kind == "close":
            self._close(token)
            return False
        if kind == "comma":
            bracket = self._brackets[-1] if self._brackets else None
            if bracket is None or not (bracket.function or bracket.is_branch):
                raise self._mistake(token, "a comma outside a call; the decimal mark is a point")
            self._reduce(_OR)
            return True
        if self._brackets and self._brackets[-1].is_piecewise:
            raise self._mistake(token, "expected ',' or ')' after a branch of Piecewise")
        if kind == "superscript":
            if following.kind == "superscript":
                raise self._mistake(following, "a superscript is one whole number; write ^(...)")
            exponent = self._writer.literal(float(text))
            self._values.append(self._writer.apply(OP["pow"], self._values.pop(), exponent))
            return False
        if kind != "sign" or text not in _INFIX:
            advice = "" if kind == "sign" else "; write * for a product"
            raise self._mistake(token, f"expected an operator here{advice}")

        strength, name = _INFIX[text]
        # Powers group from the right, and comparisons wait for the rest of their chain.
        self._reduce(strength + (strength in (_POWER, _COMPARISON)))
        self._operators.append((strength, OP[name]))
        return True

    def _at_branch_start(self) -> bool:
        return bool(self._brackets) and self._brackets[-1].is_piecewise

    def _open(self, token: Token) -> None:
        waiting = len(self._values), len(self._operators)
        self._brackets.append(_Bracket(token, self._function, self._at_branch_start(), *waiting))
        self._function = None

    def _close(self, token: Token) -> None:
        if not self._brackets:
            raise self._mistake(token, f"this {token.text!r} closes nothing")
        self._reduce(_OR)
        bracket = self._brackets.pop()
        if token.text != (closer := _CLOSERS[bracket.token.text]):
            raise self._mistake(token, f"expected {closer!r} to close {bracket.token.text!r}")
        if bracket.is_branch and len(self._values) != bracket.values + 2:
            raise self._mistake(bracket.token, "a branch of Piecewise is (value, condition)")
        if bracket.function is None:
            return

        arguments = self._values[bracket.values :]
        del self._values[bracket.values :]
        if bracket.is_piecewise:
            self._values.append(piecewise(self._writer, arguments))
            return
        try:
            self._values.append(apply(self._writer, _FUNCTIONS[bracket.function.text], arguments))
        except FormulaError as error:
            raise self._mistake(bracket.function, str(error)) from None

    def _waiting(self) -> bool:
        """Whether an operator inside the innermost bracket has yet to be applied."""
        return len(self._operators) > (self._brackets[-1].operators if self._brackets else 0)

    def _reduce(self, weakest: int) -> None:
        """Applies the waiting operators of this bracket that bind at least as tightly."""
        operators, values = self._operators, self._values
        while self._waiting() and operators[-1][0] >= weakest:
            strength, op = operators.pop()
            last = values.pop()
            if op.arity == 1:
                values.append(self._writer.apply(op, last))
                continue
            first = values.pop()
            result = self._writer.apply(op, first, last)
            # a < b < c is a < b and b < c.
            while strength == _COMPARISON and self._waiting() and operators[-1][0] == strength:
                first, last = values.pop(), first
                link = self._writer.apply(operators.pop()[1], first, last)
                result = self._writer.apply(OP["and"], link, result)
            values.append(result)

    def _mistake(self, token: Token, message: str) -> FormulaError:
        return mistake(self._text, token.start, message)
