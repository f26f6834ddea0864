"""Reads users' formulas as expressions, and prints expressions."""

from collections.abc import Sequence

import ptxexpr as px
from ptxexpr.errors import FormulaError
from ptxexpr.search import numbers
from ptxexpr.search.arrays import Trees
from ptxexpr.search.expressions import KNOWN, Expr, Free, Operators, map_leaves
from ptxexpr.search.problem import Problem


def read(problem: Problem, formulas: Sequence[object]) -> list[Expr]:
    """Read formulas whose floats are free. They may use any operator whose algebra is known."""
    names = [*problem.operators, *(name for name in KNOWN if name not in problem.operators)]
    population = px.Population(
        formulas, variables=problem.names, parameters="constants", dialect=problem.dialect
    )
    try:
        trees = population.to_prefix(names)
    except FormulaError as error:
        raise FormulaError(f"a guess cannot be bred from: {error}") from None
    return Operators(names, problem.dialect).decode(Trees(*trees))


def write(problem: Problem, operators: Operators, expression: Expr) -> str:
    """Print an expression, with its fractions and multiples of π spelt as such."""
    names, spelt = list(problem.names), dict[str, str]()
    may_spell = "mul" in operators and "div" in operators and "pi" not in map(str.lower, names)

    def spell(leaf: Expr) -> Expr:
        if type(leaf) is int:
            return leaf
        text = numbers.spelling(leaf)[1] if may_spell else None
        if text is None or (name := f"({text})") in problem.names:
            return float(leaf) if leaf.is_integer() and abs(leaf) < 1e6 else Free(leaf)
        if name not in names:
            names.append(name)
            spelt[f"`{name}`"] = text if text == "pi" else name
        return names.index(name)

    trees = operators.encode([map_leaves(spell, expression)])
    population = px.Population.from_prefix(
        *trees, problem.operators, variables=names, dialect=problem.dialect
    )
    text: str = population.to_text(0)
    for quoted, plain in spelt.items():
        text = text.replace(quoted, plain)
    return text
