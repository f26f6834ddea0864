"""Evaluate sympy expressions and formula strings on NVIDIA GPUs, or on the CPU without one."""

from ptxexpr.api import (
    CompiledFormula,
    FitResult,
    compile,
    evaluate,
    fit,
    gradient,
    jacobian,
    score,
    to_ptx,
)
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.cuda.memory import CuPtr
from ptxexpr.data.dataset import Dataset
from ptxexpr.dialect import Dialect
from ptxexpr.errors import PtxExprError
from ptxexpr.frontend.prefix import CONSTANT_CODE as CONSTANT
from ptxexpr.frontend.prefix import FIXED_CODE as FIXED
from ptxexpr.frontend.prefix import VARIABLE_CODE as VARIABLE
from ptxexpr.population import Population
from ptxexpr.solver import FitStatus

__version__ = "0.1.0"
__all__ = [
    "CONSTANT",
    "FIXED",
    "VARIABLE",
    "CompiledFormula",
    "CuPtr",
    "Dataset",
    "DeviceArray",
    "Dialect",
    "FitResult",
    "FitStatus",
    "Population",
    "PtxExprError",
    "compile",
    "evaluate",
    "fit",
    "gradient",
    "jacobian",
    "score",
    "to_ptx",
]

# Pickles name a class by its module, and this is the one that never moves.
for _class in CompiledFormula, Dataset, Dialect, FitResult, FitStatus, Population:
    _class.__module__ = __name__
