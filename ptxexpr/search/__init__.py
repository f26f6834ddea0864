"""Search for formulas: estimators that do it all, and building blocks for a loop of your own."""

from typing import TYPE_CHECKING, Any

from ptxexpr.search import extra
from ptxexpr.search.arrays import Trees
from ptxexpr.search.grammar import Grammar
from ptxexpr.search.selection import drop_duplicates, lexicase, pareto_front, tournament

if TYPE_CHECKING:
    from ptxexpr.search.estimators import SymbolicClassifier, SymbolicRegressor

__all__ = [
    "Grammar",
    "SymbolicClassifier",
    "SymbolicRegressor",
    "Trees",
    "drop_duplicates",
    "lexicase",
    "pareto_front",
    "tournament",
]


def __getattr__(name: str) -> Any:
    """Import the estimators on first use, as only they need scikit-learn."""
    if name in ("SymbolicClassifier", "SymbolicRegressor"):
        return getattr(extra.load("estimators"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
