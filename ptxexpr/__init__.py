"""Evaluate sympy expressions and formula strings on NVIDIA GPUs, or on the CPU without one."""

from ptxexpr.api import CompiledFormula, compile, evaluate, to_ptx
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.cuda.memory import CuPtr
from ptxexpr.errors import PtxExprError

__version__ = "0.1.0"
__all__ = [
    "CompiledFormula",
    "CuPtr",
    "DeviceArray",
    "PtxExprError",
    "compile",
    "evaluate",
    "to_ptx",
]
