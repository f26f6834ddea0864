"""Puts an expression into a normal form: a sum of terms, each a coefficient times some powers.

That merges like terms and constants, and cancels. The rules hold wherever the expression is finite,
up to rounding. They are not trusted: whatever comes out is scored again.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from ptxexpr.search.expressions import Expr, Free

# The kinds of base. Each is the first element of a tuple, so that bases can be sorted.
COLUMN, CALL, SUM, EXP = range(4)
# (COLUMN, number), (CALL, tag, operands as sums), (SUM, sum) or (EXP, monomial).
Base: TypeAlias = tuple[Any, ...]
Monomial: TypeAlias = tuple[tuple[Base, float], ...]  # sorted bases, with their exponents
Sum: TypeAlias = tuple[tuple[Monomial, float], ...]  # sorted monomials, with their coefficients

ONE: Sum = (((), 1.0),)
_MAX_TERMS = 100  # of a product that is multiplied out
_CANCELLED = 1e-12  # of their size, below which a sum of two numbers is 0


def like(value: float, a: float, b: float) -> float:
    """Return a result of two numbers, which is fitted if either of them is."""
    return Free(value) if type(a) is Free or type(b) is Free else value


def collect(pairs: Iterable[tuple[Any, float]]) -> tuple[tuple[Any, float], ...]:
    """Add up the numbers of equal keys, as in a sum or a monomial, and drop those that are 0."""
    totals: dict[Any, float] = {}
    for key, number in pairs:
        if (old := totals.get(key)) is not None:
            total = old + number
            number = like(total, old, number) if abs(total) > _CANCELLED * abs(old) else 0.0
        totals[key] = number
    return tuple(sorted(pair for pair in totals.items() if pair[1]))


def scaled(pairs: Iterable[tuple[Any, float]], factor: float) -> tuple[tuple[Any, float], ...]:
    """Multiply a sum's coefficients, or a monomial's exponents, by a number."""
    if not factor:
        return ()
    return tuple((key, like(number * factor, number, factor)) for key, number in pairs)


def number(value: float) -> Sum:
    return (((), value),) if value else ()


def as_number(total: Sum) -> float | None:
    return 0.0 if not total else total[0][1] if len(total) == 1 and not total[0][0] else None


def divided(total: Sum, term: int) -> Sum:
    """Divide a sum by one term's coefficient, which leaves a fixed 1 there."""
    lead = total[term][1]
    return tuple(
        (monomial, c / lead if abs(c) == abs(lead) else like(c / lead, c, lead))
        for monomial, c in total
    )


class Algebra:
    """Normalises expressions over columns of which some are known to be positive."""

    def __init__(self, positive: Sequence[bool], *, turns: bool) -> None:
        """`turns` allows a sine to become a cosine, and the reverse."""
        self._positive, self._turns = positive, turns

    def normal(self, expression: Expr) -> Sum:
        """Return the normal form. Raise `ArithmeticError` or `ValueError` if a number has none."""
        if type(expression) is int:
            return (((((COLUMN, expression), 1.0),), 1.0),)
        if type(expression) is not tuple:
            return number(expression)
        tag, operands = expression[0], tuple(map(self.normal, expression[1:]))
        a, b = operands[0], operands[-1]
        match tag:
            case "add":
                return collect(a + b)
            case "sub":
                return collect(a + scaled(b, -1.0))
            case "neg":
                return scaled(a, -1.0)
            case "mul":
                return self.product(a, b)
            case "div":
                return self.product(a, self.power(b, -1.0))
            case "sqrt":
                return self.power(a, 0.5)
            case "pow" if (exponent := as_number(b)) is not None:
                return self.power(a, exponent)
            case "exp":
                return self._exp(a)
            case "log":
                return self._log(a)
            case "sin" | "cos":
                return self._wave(a, int(tag == "cos"))
        return _call(tag, *operands)

    def product(self, a: Sum, b: Sum) -> Sum:
        if (factor := as_number(a)) is not None:
            return scaled(b, factor)
        if (factor := as_number(b)) is not None:
            return scaled(a, factor)
        (ours, c), (theirs, d) = self._as_term(a), self._as_term(b)
        return self.term(collect(ours + theirs), like(c * d, c, d))

    def power(self, a: Sum, exponent: float) -> Sum:
        if (value := as_number(a)) is not None:
            return number(like(math.pow(value, exponent), value, exponent))
        monomial, c = self._as_term(a)
        if exponent != int(exponent) or type(exponent) is Free:
            rest = tuple(pair for pair in monomial if not self.is_positive(pair[0]))
            if c < 0 or len(rest) > 1 or (rest and rest[0][1] != 1):  # so only their product is
                inner = self.term(rest, math.copysign(1, c))
                monomial = (*(pair for pair in monomial if pair not in rest), ((SUM, inner), 1.0))
                c = like(abs(c), c, c)
        factor = c if c == 1 else like(math.pow(c, exponent), c, exponent)
        return self.term(collect(scaled(monomial, exponent)), factor)

    def term(self, monomial: Monomial, coefficient: float) -> Sum:
        if len(monomial) == 1 and monomial[0][0][0] == SUM and monomial[0][1] == 1:
            return scaled(monomial[0][0][1], coefficient)
        return ((monomial, coefficient),)

    def is_positive(self, base: Base) -> bool:
        if base[0] == SUM:
            return all(c > 0 and all(self.is_positive(b) for b, _ in m) for m, c in base[1])
        return base[0] == EXP or (base[0] == COLUMN and self._positive[base[1]])

    def equivalents(self, total: Sum) -> Iterator[Sum]:
        """Yield other forms of a sum, each with one inner sum scaled or multiplied out."""
        for at, (monomial, c) in enumerate(total):
            others = total[:at] + total[at + 1 :]
            for place, (base, exponent) in enumerate(monomial):
                rest = monomial[:place] + monomial[place + 1 :]
                for form in self._equivalent_powers(base, exponent):
                    yield collect(others + self._times(form, rest, c))

    def expanded(self, total: Sum) -> Sum:
        """Multiply out every product and whole power of sums, at every depth."""
        terms = list[tuple[Monomial, float]]()
        for monomial, c in total:
            result = number(c)
            for base, exponent in monomial:
                factor: Sum = ((((base, exponent),), 1.0),)
                if base[0] == SUM and exponent in (1, 2, 3, 4):
                    *factors, factor = [self.expanded(base[1])] * int(exponent)
                    for each in factors:
                        result = self._multiplied(result, each)
                elif base[0] == SUM:
                    factor = self.power(self.expanded(base[1]), exponent)
                elif base[0] == EXP:
                    factor = self._exp(self.expanded(((base[1], exponent),)))
                elif base[0] == CALL:
                    factor = self.power(_call(base[1], *map(self.expanded, base[2])), exponent)
                result = self._multiplied(result, factor)
            terms += result
        return collect(terms)

    def _multiplied(self, a: Sum, b: Sum) -> Sum:
        if len(a) * len(b) > _MAX_TERMS:
            raise OverflowError
        return collect(term for monomial, c in b for term in self._times(a, monomial, c))

    def _equivalent_powers(self, base: Base, exponent: float) -> Iterator[Sum]:
        if base[0] == CALL:
            for form in self.equivalents(base[2][0]):
                yield (((((CALL, base[1], (form, *base[2][1:])), exponent),), 1.0),)
        if base[0] != SUM:
            return
        inner: Sum = base[1]
        if exponent == 1:
            yield inner
        for form in self.equivalents(inner):
            yield self.power(form, exponent)
        pulled = [(monomial, c, divided(inner, at)) for at, (monomial, c) in enumerate(inner)]
        for monomial, c, rest in pulled:
            for common in dict.fromkeys([(), monomial, *((pair,) for pair in monomial)]):
                if exponent == int(exponent) or (
                    c > 0 and self.is_positive((SUM, ((common, 1.0),)))
                ):
                    factor = c if c == 1 else like(math.pow(c, exponent), c, exponent)
                    left = (SUM, self._times(rest, scaled(common, -1.0), 1.0)), exponent
                    yield ((collect((*scaled(common, exponent), left)), factor),)

    def _times(self, total: Sum, monomial: Monomial, factor: float) -> Sum:
        """Multiply each term of a sum by a term."""
        terms = (self.term(collect(m + monomial), c) for m, c in scaled(total, factor))
        return collect(pair for term in terms for pair in term)

    def _as_term(self, total: Sum) -> tuple[Monomial, float]:
        """View a sum as one term. Its first coefficient comes out, as that would be redundant."""
        if len(total) == 1:
            return total[0]
        at = next((i for i, (_, c) in enumerate(total) if c == 1 and type(c) is float), None)
        if at is not None:
            return (((SUM, total), 1.0),), 1.0
        at = next((i for i, (_, c) in enumerate(total) if c > 0), 0)
        return (((SUM, divided(total, at)), 1.0),), total[at][1]

    def _exp(self, total: Sum) -> Sum:
        result = ONE
        for monomial, c in total:
            if not monomial:
                factor = number(Free(math.exp(c)))
            elif len(monomial) == 1 and monomial[0][0][:2] == (CALL, "log") and monomial[0][1] == 1:
                factor = self.power(monomial[0][0][2][0], c)
            else:
                factor = (((((EXP, monomial), c),), 1.0),)
            result = self.product(result, factor)
        return result

    def _log(self, total: Sum) -> Sum:
        if (value := as_number(total)) is not None:
            return number(Free(math.log(value)))
        monomial, c = self._as_term(total)
        terms = [(base[1], e) for base, e in monomial if base[0] == EXP]
        terms += [((), Free(math.log(abs(c))))] if abs(c) != 1 else []
        rest, exponent = tuple(pair for pair in monomial if pair[0][0] != EXP), 1.0
        if len(rest) == 1 and c > 0 and self.is_positive(rest[0][0]):
            rest, exponent = ((rest[0][0], 1.0),), rest[0][1]
        if rest or c < 0:
            terms += scaled(_call("log", self.term(rest, math.copysign(1, c))), exponent)
        return collect(terms)

    def _wave(self, angle: Sum, quarters: int) -> Sum:
        """Return the sine of an angle plus so many quarter turns, with the least phase."""
        if (value := as_number(angle)) is not None:
            return number(Free(math.sin(value + quarters * math.pi / 2)))
        phase = 0.0
        if not angle[0][0]:
            phase, angle = angle[0][1], angle[1:]
        if angle[0][1] < 0:
            phase, angle, quarters = like(-phase, phase, phase), scaled(angle, -1.0), 2 - quarters
        step = 1 if self._turns else 2
        turns = step * round(phase / (step * math.pi / 2))
        angle = collect((*number(phase), *angle, *number(-turns * math.pi / 2)))
        quarters = (quarters + turns) % 4
        return scaled(_call("cos" if quarters % 2 else "sin", angle), 1.0 if quarters < 2 else -1.0)


def _call(tag: str, *operands: Sum) -> Sum:
    return (((((CALL, tag, operands), 1.0),), 1.0),)
