"""Evaluate sympy expressions and formula strings on NVIDIA GPUs, or on the CPU without one."""

from ptxexpr.api.autodiff import gradient, jacobian
from ptxexpr.api.dataset import Dataset
from ptxexpr.api.dialect import Dialect
from ptxexpr.api.evaluation import CompiledFormula, compile, evaluate, to_ptx
from ptxexpr.api.fit_result import FitResult
from ptxexpr.api.fits import fit
from ptxexpr.api.lambdify import Lambdified, lambdify
from ptxexpr.api.population import Population
from ptxexpr.api.scores import score
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.cuda.memory import CuPtr
from ptxexpr.errors import PtxExprError
from ptxexpr.fitting.status import FitStatus
from ptxexpr.frontend.check_prefix import CONSTANT_CODE as CONSTANT
from ptxexpr.frontend.check_prefix import FIXED_CODE as FIXED
from ptxexpr.frontend.check_prefix import VARIABLE_CODE as VARIABLE
from ptxexpr.util import pickles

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
    "lambdify",
    "score",
    "to_ptx",
]

pickles.register(
    __name__, CompiledFormula, Dataset, Dialect, FitResult, FitStatus, Lambdified, Population
)
