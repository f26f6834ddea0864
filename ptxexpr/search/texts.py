"""Reads users' formulas as expressions, and prints expressions."""

from collections.abc import Sequence

import ptxexpr as px
from ptxexpr.errors import FormulaError
from ptxexpr.search import numbers
from ptxexpr.search.arrays import Trees
from ptxexpr.search.expressions import KNOWN, Expr, Free, Operators, map_leaves, nodes, size
from ptxexpr.search.problem import Problem
from ptxexpr.search.simplify import Simplifier

_MAX_SHRINKING = 5  # the most that simplifying is hoped to shorten a guess by


def read(problem: Problem, simplifier: Simplifier, formulas: Sequence[object]) -> list[Expr]:
    """Read guesses, whose floats are free. Other operators are rewritten, where algebra can."""
    names = [*problem.operators, *(name for name in KNOWN if name not in problem.operators)]
    population = px.Population(
        formulas, variables=problem.names, parameters="constants", dialect=problem.dialect
    )
    try:
        trees = Trees(*population.to_prefix(names))
    except FormulaError as error:
        raise FormulaError(f"a guess cannot be bred from: {error}") from None
    own, found = Operators(problem.operators, problem.dialect), []
    for index, expression in enumerate(Operators(names, problem.dialect).decode(trees)):
        if trees.lengths[index] > _MAX_SHRINKING * problem.max_size:
            form = expression
        elif all(type(node) is not tuple or node[0] in own for node in nodes(expression)):
            form = simplifier.shorter(expression)
        elif (form := simplifier.simplified(expression)) is None:
            raise FormulaError(f"guess {index} cannot be written with the search's operators")
        if size(form) > problem.max_size:
            raise FormulaError(f"guess {index} has {size(form)} nodes, which is more than max_size")
        found.append(form)
    return found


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
