"""Random formulas at zeros, poles and overflow, and their derivatives as limits in mpmath.

mpmath's exponents are unbounded, so nothing overflows there. A tree is a leaf's name, a number, or
a tuple of an operator and its operands.
"""

import contextlib
import itertools
import operator
import random

import mpmath as mp
import numpy as np

NAMES = "a", "b", "x"
_BITS = {"float32": 1500, "float64": 7000}  # of precision; a step is 2**-(bits/3)
_FARTHEST = 2**40  # exp of more than this is taken as exp of this, which is as far out of range


class Undefined(Exception):
    """The formula has no real value here, or one that depends on the sign of a zero."""


def _divide(a, b):
    if b == 0 and a == 0:
        raise Undefined
    return a / b if b else a * mp.inf


def _exp(x):
    if mp.isfinite(x) and abs(x) > _FARTHEST:
        x = mp.sign(x) * (_FARTHEST + mp.log(abs(x)))
    return mp.exp(x)


def _power(a, b):
    if a == 0 or mp.isinf(a):
        if b == 0 or (a == 0) == (b > 0):
            return mp.mpf(b == 0)
        return -mp.inf if a < 0 and b % 2 == 1 else mp.inf
    if a < 0 and not (mp.isint(b) and abs(b) < 2**24):
        raise Undefined
    return (
        a**b if mp.isint(b) and abs(b) < 9 else mp.sign(a) ** (a < 0 and int(b)) * _real_power(a, b)
    )


def _real_power(a, b):
    return mp.mpf(1) if abs(a) == 1 else _exp(b * mp.log(abs(a)))


def _periodic(function):
    def apply(x):
        if abs(x) > 100:  # where the rounding of x matters
            raise Undefined
        return function(x)

    return apply


FUNCTIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "**": _power,
    "hypot": lambda a, b: mp.sqrt(a * a + b * b),
    "min": min,
    "max": max,
    "exp": _exp,
    "log": mp.log,
    "sqrt": mp.sqrt,
    "abs": abs,
    "sign": mp.sign,
    "atan": mp.atan,
    "tanh": lambda x: mp.tanh(x) if abs(x) < 1e4 else mp.sign(x) * (1 - 2 * _exp(-2 * abs(x))),
    "cosh": lambda x: (_exp(x) + _exp(-x)) / 2,
    "sech": lambda x: 2 / (_exp(x) + _exp(-x)),
    "expm1": lambda x: mp.expm1(x) if abs(x) < 1 else _exp(x) - 1,
    "log1p": lambda x: mp.log1p(x) if abs(x) < 0.5 else mp.log(1 + x),
    "asinh": mp.asinh,
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)) if mp.isfinite(x) else x,
    "sin": _periodic(mp.sin),
    "cos": _periodic(mp.cos),
}
_BINARY = [*"++--***///", "**", "hypot", "min", "max"]
_UNARY = [*["exp", "log", "sqrt"] * 3, *list(FUNCTIONS)[8:]]


def grow(rng, size):
    if size == 1:
        return rng.choice([*NAMES, *NAMES, "a", 1, 2])
    if size == 2 or rng.random() < 0.35:
        if rng.random() < 0.2:
            return "**", grow(rng, size - 1), rng.choice([2, 3, -1, -2, 0.25, 1.5])
        return rng.choice(_UNARY), grow(rng, size - 1)
    left = rng.randint(1, size - 2)
    return rng.choice(_BINARY), grow(rng, left), grow(rng, size - 1 - left)


def text(tree):
    if not isinstance(tree, tuple):
        return f"({tree})"
    name, *operands = tree
    if name.isidentifier():
        return f"{name}({', '.join(map(text, operands))})"
    return f"({name.join(map(text, operands))})"


def sample(seed, formulas, rows, dtype):
    """Return trees, and a table of (rows, NAMES) that is rich in zeros and extreme sizes."""
    rng, largest = random.Random(seed), float(np.finfo(dtype).max)
    edge = float(np.log(largest))
    values = [0, 0, 0, 0, 1, 1, -1, 2, 0.5, -3, 1.1 * edge, -1.1 * edge, -1.3 * edge, 1e4, -1e4]
    values += [largest**power for power in (0.8, 0.55, -0.55, -0.8)]
    trees = [grow(rng, rng.randint(3, 10)) for _ in range(formulas)]
    return trees, np.array([rng.choices(values, k=len(NAMES)) for _ in range(rows)], dtype)


def _evaluate(tree, leaf, rounded):
    if not isinstance(tree, tuple):
        return leaf(tree) if tree in NAMES else mp.mpf(tree)
    operands = [_evaluate(each, leaf, rounded) for each in tree[1:]]
    value = FUNCTIONS[tree[0]](*operands)
    if isinstance(value, mp.mpc) or mp.isnan(value):
        raise Undefined
    return rounded(value, operands)


def _slope(tree, point, name, side, bits, *, only=None, noise=None):
    """Return the derivative just to one side of the point, or None if there is none.

    `only` moves just that occurrence of the name. `noise` is the relative error of each operator.
    """
    step, ends = side * mp.ldexp(abs(point[name]) or 1, -bits // 3), []
    for shift in step, step * (1 + mp.ldexp(1, -30)):
        count, errors = itertools.count(), random.Random(side)

        def leaf(own, shift=shift, count=count):
            moved = own == name and only in (None, next(count))
            return point[own] + (shift if moved else step * (own == name))

        def rounded(value, _, errors=errors):
            return value * (1 + errors.uniform(-1, 1) * mp.mpf(noise)) if noise else value

        try:
            ends.append(_evaluate(tree, leaf, rounded))
        except Undefined:
            return None
    if not abs(ends[0]) < mp.ldexp(1, bits // 2):  # where the difference would have no digits
        return None
    return (ends[1] - ends[0]) / mp.ldexp(step, -30) if mp.isfinite(ends[1]) else None


def _coincidences(tree, point, bits):
    """Return which operators give 0 or have equal operands, with each rounded to so many bits."""
    found = []

    def rounded(value, operands):
        found.append((value == 0, operands[0] == operands[-1]))
        return mp.fadd(value, 0, prec=bits)

    with contextlib.suppress(Undefined):
        _evaluate(tree, point.get, rounded)
    return found


def _jumps(tree, point, name, bits):
    """Return whether the formula has a finite value here that is not its limit."""
    for side in 1, -1:
        near = point | {name: point[name] + side * mp.ldexp(abs(point[name]) or 1, -bits // 3)}
        with contextlib.suppress(Undefined):
            here, there = (_evaluate(tree, each.get, lambda x, _: x) for each in (point, near))
            if mp.isfinite(here) and abs(here - there) > 1e-9 * (abs(here) + 1):
                return True
    return False


def judge(tree, row, name, result):
    """Return whether a finite derivative is "right", "wrong", or "unknown" to the reference."""
    info, bits = np.finfo(row.dtype), _BITS[row.dtype.name]
    point = dict(zip(NAMES, map(mp.mpf, row.tolist()), strict=True))
    with mp.workprec(bits):
        result, slopes = mp.mpf(float(result)), {}
        floor, share = mp.mpf(float(info.tiny)) ** 0.5, 10 * float(info.eps) ** 0.4

        def close(slope, scale):
            return abs(result - slope) <= share * scale + floor

        for side in 1, -1:
            if (slope := _slope(tree, point, name, side, bits)) is not None:
                if close(slope, abs(slope)):
                    return "right"
                slopes[side] = slope
        if not slopes or _jumps(tree, point, name, bits):
            return "unknown"
        if _coincidences(tree, point, info.nmant + 1) != _coincidences(tree, point, bits):
            return "unknown"  # rounding has put the row on a kink or a pole
        low, high = min(slopes.values()), max(slopes.values())
        if -info.max < low <= result <= high < info.max:  # a convention at a kink
            return "right"

        for side, slope in slopes.items():  # is it lost to cancellation, in values or among paths?
            noisy = _slope(tree, point, name, side, bits, noise=float(info.eps))
            if (
                abs(slope) < info.max
                and noisy is not None
                and abs(noisy - slope) > share / 30 * abs(slope)
            ):
                return "unknown"
            occurrences = range(text(tree).count(f"({name})"))
            paths = [_slope(tree, point, name, side, bits, only=i) for i in occurrences]
            scale = sum(abs(path) for path in paths if path is not None)
            if scale < info.max and close(slope, scale / 100):
                return "unknown"
    return "wrong"
