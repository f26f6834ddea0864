"""Kernels with late operators link, for every GPU that this CUDA supports."""

import numpy as np
import pytest

from ptxexpr.ir.program import CODE, SHORTHANDS
from ptxexpr.losses.gram import Gram
from ptxexpr.ops.machine import FLOAT32, FLOAT64
from ptxexpr.ptx.access_layout import Layout
from ptxexpr.ptx.architectures import arch_for
from ptxexpr.ptx.elementwise import FormulaKernel
from ptxexpr.ptx.interpreter import InterpreterKernel
from ptxexpr.ptx.parallel_for import LoopKernel
from ptxexpr.runtime.sinks import Store
from ptxexpr.util.strided import View
from tests.conftest import fold_row, simplified
from tests.ptx.test_linking import TARGETS, generated, link

TABLE = View(0, np.dtype(np.float64), (1, 4), (32, 8), 0, None)
KERNELS = {
    "shorthands": lambda: InterpreterKernel(FLOAT64, False, Gram(), False, late=SHORTHANDS),
    "special": lambda: InterpreterKernel(
        FLOAT32, False, Store(), True, late=frozenset([CODE["Ei"]])
    ),
    "folding": lambda: LoopKernel.of(fold_row, (TABLE,), 128, frozenset([CODE["lambertw"]])),
    "formula": lambda: FormulaKernel(
        simplified("sigmoid(x)*besselj(1, y)"), FLOAT32, Layout.dense(2, FLOAT32.dtype, 4)
    ),
}


@pytest.mark.parametrize("capability", TARGETS)
def test_they_link(capability):
    """The interpreters only combine the others' instructions, so two targets do for them."""
    is_an_end = capability in (TARGETS[0], TARGETS[-1])
    for name in KERNELS if is_an_end else ("folding", "formula"):
        link(generated(KERNELS[name](), arch_for(capability)), capability)
