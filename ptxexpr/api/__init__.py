"""The public functions."""

from ptxexpr.api.derivatives import gradient, jacobian
from ptxexpr.api.evaluation import CompiledFormula, compile, evaluate, to_ptx
from ptxexpr.api.fits import FitResult, fit
from ptxexpr.api.scores import score

__all__ = [
    "CompiledFormula",
    "FitResult",
    "compile",
    "evaluate",
    "fit",
    "gradient",
    "jacobian",
    "score",
    "to_ptx",
]
