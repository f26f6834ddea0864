"""What a front end produces, and the rules for calls that both front ends share."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ptxexpr.errors import FormulaError
from ptxexpr.ir import Program, Writer
from ptxexpr.ops.table import OP, Op


class Source(NamedTuple):
    """A formula before it meets data. Every name in it is still a variable."""

    program: Program
    constants: frozenset[str] = frozenset()  # names that mean a constant unless data has them


def apply(writer: Writer, op: Op, operands: Sequence[int]) -> int:
    """A call as formulas write it: with many operands, a default one, or a logarithm's base."""
    count = len(operands)
    if op.variadic and count > 1:
        return functools.reduce(functools.partial(writer.apply, op), operands)
    if op is OP["log"] and count == 2:
        return writer.apply(OP["logbase"], *operands)
    if op.default is not None and count == op.arity - 1:
        return writer.apply(op, *operands, writer.literal(op.default))
    if count == op.arity:
        return writer.apply(op, *operands)

    if op.variadic:
        wanted = "2 or more arguments"
    elif op is OP["log"] or op.default is not None:
        wanted = "1 or 2 arguments"
    else:
        wanted = f"{op.arity} argument{'s' * (op.arity > 1)}"
    raise FormulaError(f"{op.name} takes {wanted}, not {count}")


def piecewise(writer: Writer, branches: Sequence[int]) -> int:
    """The first value whose condition holds, else NaN. `branches` is value, condition, value..."""
    result = writer.literal(math.nan)
    for value, condition in zip(branches[-2::-2], branches[::-2], strict=True):
        result = writer.apply(OP["where"], condition, value, result)
    return result
