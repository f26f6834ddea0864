"""Prices numbers by the nats that it takes to write them, and finds cheap ones near an estimate."""

import functools
import math
from decimal import Decimal

_ULPS = 1e-14  # the relative error within which a number is taken for one that has a name
_MAX_DIGITS = 15
_DECIMAL_POINT, _FRACTION, _PI = 1.0, 1.5, 5.0  # their prices
_PLAIN = 1, 2, 3, 4, 5, 6, 8  # the numerators and denominators of fractions


@functools.cache
def _named() -> list[tuple[float, float, str]]:
    """List the positive fractions and multiples of π, each with its price and its text."""
    named = []
    for p in _PLAIN:
        for q in _PLAIN:
            if math.gcd(p, q) == 1:
                price, top = math.log(p * q), f"{p}*" * (p > 1)
                named += [
                    (p / q, price + _FRACTION * (q > 2), f"{p}/{q}"),
                    (p * math.pi / q, price + _PI, f"{top}pi" + f"/{q}" * (q > 1)),
                    (p / (q * math.pi), price + _PI, f"{p}/({q}*pi)" if q > 1 else f"{p}/pi"),
                ]
    return named


def spelling(number: float) -> tuple[float, str | None]:
    """Return a number's price, and its text if it is not best written as a decimal."""
    if not 0 < abs(number) < math.inf:
        return 0.0, None
    _, digits, exponent = Decimal(f"{abs(number):.{_MAX_DIGITS - 1}g}").normalize().as_tuple()
    price = math.log(int("".join(map(str, digits)))) + _DECIMAL_POINT * (exponent != 0)
    for value, cheaper, text in _named():
        if abs(abs(number) - value) < _ULPS * value:
            return min(price, cheaper), "-" * (number < 0) + text if len(digits) > 6 else None
    return price, None


def simplest(estimate: float, error: float, strictness: float) -> tuple[float, float]:
    """Return the number that best weighs its price against its distance, in standard errors.

    Also return what it saves, beside a number with all the digits that the error warrants. 0 and
    ±1 save nodes too. `strictness` multiplies the cost of the distance.
    """
    size = abs(estimate)
    if not 0 < size < math.inf:
        return estimate, 0.0
    error = max(error, 1e-15 * size)
    candidates = [(value, price) for value, price, _ in _named() if abs(value - size) < 5 * error]
    for digits in range(1, _MAX_DIGITS + 1):
        value = float(text := f"{size:.{digits - 1}e}")
        candidates.append(
            (value, math.log(int(text.split("e")[0].replace(".", ""))) + _DECIMAL_POINT)
        )
        if abs(value - size) < 0.1 * error:
            break
    costs = [
        (price + strictness * ((value - size) / error) ** 2 / 2, value)
        for value, price in candidates
    ]
    costs += [
        (price + strictness * min(abs(value - size) / error, 1e9) ** 2 / 2, value)
        for value, price in ((0.0, -7.0), (1.0, -3.0))
    ]
    cost, value = min(costs)
    return math.copysign(value, estimate) + 0.0, math.log(
        max(size / error, 1)
    ) + _DECIMAL_POINT - cost
