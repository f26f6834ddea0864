"""Search for formulas: estimators that do it all, and building blocks for a loop of your own."""

from ptxexpr.search.arrays import Trees
from ptxexpr.search.grammar import Grammar
from ptxexpr.search.selection import drop_duplicates, lexicase, pareto_front, tournament

__all__ = ["Grammar", "Trees", "drop_duplicates", "lexicase", "pareto_front", "tournament"]
