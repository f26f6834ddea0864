"""Compile user-defined operators and losses: formulas over named operands, with macros inlined."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ptxexpr.errors import FormulaError, InputTypeError, LimitError, did_you_mean, listing
from ptxexpr.frontend import read
from ptxexpr.frontend.dialects import PLAIN, PLAIN_PREFIX, Vocabulary
from ptxexpr.frontend.text import lexicon
from ptxexpr.frontend.text.reader import macros_of, with_operands
from ptxexpr.ir.program import CODE, MAX_ARITY, VARIABLE, Macro, Program
from ptxexpr.ops.registry import CORE_OP
from ptxexpr.options import check_names
from ptxexpr.passes.inline import expand

# Opcodes are bytes. This limit leaves room for more built-in operators, so that a pickled dialect
# will always load.
MAX_OPERATORS = 100
MAX_BODY_NODES = 1000  # in a definition, after inlining the macros that it uses

_SIGNATURE = re.compile(r"\s*([^\s(]+)\s*(?:\((.*)\)\s*)?")


def define(dialect: Vocabulary, signature: object, formula: object) -> Vocabulary:
    """Return the dialect with one more operator, whose formula is read in the original dialect."""
    if len(dialect.custom) == MAX_OPERATORS:
        raise LimitError(f"a dialect can have up to {MAX_OPERATORS} operators of your own")
    name, operands = _parse_signature(signature, formula)
    if (replaced := PLAIN.functions.get(name)) is not None and replaced.name in CORE_OP:
        name = replaced.name
        if name in ("neg", "re"):
            raise FormulaError("it is the sign of a number, and cannot be replaced")
        if len(operands) != replaced.arity:
            raise FormulaError(f"it replaces {name}, and so must have {replaced.arity} operand(s)")
    [nodes] = (body := read_body(formula, operands, dialect)).formulas()
    if nodes[-1][0] == VARIABLE:  # a macro's result must be a node of its own
        body = Program.of([[*nodes, (CODE["re"], (len(nodes) - 1,), 0)]], operands)
    body = replace(body, variables=tuple("abc"[: len(operands)]))  # canonical names, for equality
    return replace(dialect, custom=(*dialect.custom, Macro(name, body)))


def read_body(formula: Any, operands: Sequence[str], dialect: Vocabulary) -> Program:
    """Read a definition as a program with no macros, whose variables are `operands`.

    The arguments of a sympy Lambda are matched to the operands by position.
    """
    if (arguments := _lambda_args(formula)) is not None:
        if len(arguments) != len(operands):
            raise FormulaError(f"the Lambda has {len(arguments)} argument(s), not {len(operands)}")
        for argument, operand in zip(arguments, operands, strict=True):
            if argument != operand and argument in operands:
                raise FormulaError(f"the Lambda has {argument!r} in the place of {operand!r}")
        return replace(read_body(formula.expr, arguments, dialect), variables=tuple(operands))
    source = read(formula, dialect)
    for name in source.program.variables:
        if name not in operands and name not in source.constants:
            advice = did_you_mean(name, operands)
            raise FormulaError(f"{name!r} is not one of its operands, {listing(operands)}{advice}")
    if (
        source.program.size > MAX_BODY_NODES
        or (program := expand(source.program)).size > MAX_BODY_NODES
    ):
        raise LimitError(f"it has more than the limit of {MAX_BODY_NODES:,} nodes, written out")
    return with_operands(program, operands)


def additions(dialect: Vocabulary) -> Vocabulary:
    """Return the plain dialect plus those macros of `dialect` that replace no core operator."""
    return replace(PLAIN, custom=tuple(m for m in macros_of(dialect) if m.name not in CORE_OP))


def _parse_signature(signature: object, formula: object) -> tuple[str, Sequence[str]]:
    if not isinstance(signature, str):
        raise InputTypeError(f"it must be named by a string, not a {type(signature).__name__}")
    name, inside = match.groups() if (match := _SIGNATURE.fullmatch(signature)) else ("", None)
    if not (name in CODE or lexicon.is_name(name)) or name.startswith(PLAIN_PREFIX):
        raise FormulaError("that is no name that a function can have")
    operands = _lambda_args(formula) if inside is None else [x.strip() for x in inside.split(",")]
    if operands is None or (inside is not None and not all(map(lexicon.is_name, operands))):
        raise FormulaError(f"give it with the names of its operands, as in {name}(a, b)")
    if not 1 <= len(operands) <= MAX_ARITY:
        raise LimitError(f"an operator has from 1 to {MAX_ARITY} operands, not {len(operands)}")
    check_names(operands, "it")
    return name, operands


def _lambda_args(formula: Any) -> tuple[str, ...] | None:
    """Return the argument names of a sympy Lambda, or None for any other formula."""
    if type(formula).__name__ == "Lambda" and hasattr(formula, "signature"):
        return check_names(formula.signature, "the Lambda")
    return None
