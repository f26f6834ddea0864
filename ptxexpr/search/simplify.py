"""Writes a normal form as a short expression, in the operators that the search has."""

import contextlib
from collections import Counter
from functools import reduce
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.search.expressions import Expr, Operators, UnwritableError, size
from ptxexpr.search.normal_form import (
    CALL,
    COLUMN,
    EXP,
    SUM,
    Algebra,
    Base,
    Monomial,
    Sum,
    collect,
    divided,
    like,
    scaled,
)

FAILURES = ArithmeticError, ValueError, UnwritableError
_MAX_REPEATS = 4  # of a factor, where a power is written as a product
_MAX_EQUIVALENTS = 24


class Simplifier:
    def __init__(self, operators: Operators, X: NDArray[Any]) -> None:
        """Take the rows on which the expressions must keep their values."""
        self._operators, turns = operators, "sin" in operators and "cos" in operators
        self.algebra = Algebra(np.all(X > 0, axis=0).tolist(), turns=turns)

    def shorter(self, expression: Expr) -> Expr:
        """Return the expression simplified, unless that is longer or cannot be written."""
        simple = self.simplified(expression)
        return expression if simple is None or size(simple) > size(expression) else simple

    def simplified(self, expression: Expr) -> Expr | None:
        """Return the expression as its normal form is written, or None if that cannot be."""
        with contextlib.suppress(*FAILURES):
            return self.write(self.algebra.normal(expression))
        return None

    def without_line(self, expression: Expr) -> Expr | None:
        """Do as `simplified`, but drop a constant term and a constant factor."""
        with contextlib.suppress(*FAILURES):
            if total := tuple(term for term in self.algebra.normal(expression) if term[0]):
                total = divided(
                    total, max(range(len(total)), key=lambda at: abs(total[at][1]) == 1)
                )
                return self.write(total)
        return None

    def equivalents(self, expression: Expr) -> list[Expr]:
        """List other ways to write an expression, the shortest first."""
        found = []
        with contextlib.suppress(*FAILURES):
            total = self.algebra.normal(expression)
            for form in islice(self.algebra.equivalents(total), _MAX_EQUIVALENTS):
                with contextlib.suppress(UnwritableError):
                    found.append(self.write(form))
            found.append(self.write(self.algebra.expanded(total)))
        return sorted(dict.fromkeys(found), key=size)

    def write(self, total: Sum) -> Expr:
        """Write a sum, with the factors that its terms share taken out."""
        if len(total) < 2:
            return self._product(*total[0]) if total else 0.0
        terms, total = list[tuple[Monomial, float]](), tuple(total)
        while shared := _shared_factor(total):
            having = tuple(term for term in total if set(shared) <= set(term[0]))
            rest = collect((tuple(f for f in m if f not in shared), c) for m, c in having)
            sign = 1.0 if any(c > 0 for _, c in rest) else -1.0
            terms.append(((*shared, ((SUM, scaled(rest, sign)), 1.0)), sign))
            total = tuple(term for term in total if term not in having)
        for magnitude, count in Counter(abs(c) for m, c in total if m).items():
            if count > 1 and magnitude != 1:
                having = tuple(term for term in total if abs(term[1]) == magnitude)
                at = max(range(len(having)), key=lambda i: having[i][1])
                terms.append(((((SUM, divided(having, at)), 1.0),), having[at][1]))
                total = tuple(term for term in total if term not in having)
        first, *others = sorted([*terms, *total], key=lambda term: (term[1] < 0, not term[0]))
        expression = self._product(*first)
        for monomial, c in others:
            if c < 0 and "sub" in self._operators:
                expression = "sub", expression, self._product(monomial, like(-c, c, c))
            else:
                expression = self._apply("add", expression, self._product(monomial, c))
        return expression

    def _product(self, monomial: Monomial, coefficient: float) -> Expr:
        above, below = self._fraction(monomial)
        if coefficient != 1 or not above:
            above.insert(0, coefficient)
        return self._quotient(above, below)

    def _fraction(self, monomial: Monomial) -> tuple[list[Expr], list[Expr]]:
        """Return a numerator's factors and a denominator's. Those of one exponent share a power."""
        above, below, groups = list[Expr](), list[Expr](), dict[float, list[tuple[Base, float]]]()
        for base, exponent in monomial:
            if base[0] != EXP:
                groups.setdefault(like(abs(exponent), exponent, exponent), []).append(
                    (base, exponent)
                )
        for exponent, group in groups.items():
            ups = [self._base(base) for base, e in group if e > 0]
            downs = [self._base(base) for base, e in group if e < 0]
            if exponent == 1:
                above, below = ups + above, downs + below
            elif ups:
                above.append(self._power(self._quotient(ups, downs), exponent))
            else:
                below.append(self._power(self._quotient(downs, []), exponent))
        if angle := tuple((base[1], e) for base, e in monomial if base[0] == EXP):
            if all(e == -1 for _, e in angle) and "div" in self._operators:
                below.append(self._apply("exp", self.write(scaled(angle, -1.0))))
            else:
                above.append(self._apply("exp", self.write(angle)))
        return above, below

    def _quotient(self, above: list[Expr], below: list[Expr]) -> Expr:
        top = reduce(lambda a, b: self._apply("mul", a, b), above)
        if not below:
            return top
        if "div" in self._operators:
            return "div", top, self._quotient(below, [])
        return self._apply("mul", top, self._apply("pow", self._quotient(below, []), -1.0))

    def _power(self, base: Expr, exponent: float) -> Expr:
        if exponent == 0.5 and "sqrt" in self._operators:
            return "sqrt", base
        if "pow" in self._operators:
            return "pow", base, exponent
        whole, part = divmod(exponent, 1)
        if part not in (0, 0.5) or whole > _MAX_REPEATS:
            return self._apply("exp", self._apply("mul", exponent, self._apply("log", base)))
        roots = [self._apply("sqrt", base)] if part else []
        return self._quotient([base] * int(whole) + roots, [])

    def _base(self, base: Base) -> Expr:
        if base[0] == COLUMN:
            return base[1]
        if base[0] == CALL:
            return self._apply(base[1], *map(self.write, base[2]))
        return self.write(base[1])

    def _apply(self, tag: str, *operands: Expr) -> Expr:
        if tag not in self._operators:
            raise UnwritableError(tag)
        return tag, *operands


def _shared_factor(total: Sum) -> Monomial:
    """Return the factors that are common to the terms which have the commonest one."""
    counts = Counter(pair for monomial, _ in total for pair in monomial if pair[0][0] != EXP)
    commonest, count = counts.most_common(1)[0] if counts else (None, 0)
    if count < 2:
        return ()
    having = [monomial for monomial, _ in total if commonest in monomial]
    return tuple(pair for pair in having[0] if all(pair in monomial for monomial in having))
