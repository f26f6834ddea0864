"""The kernels of a vector-Jacobian product link, for every GPU that this CUDA supports."""

import pytest

from ptxexpr.calls import vjp
from ptxexpr.ops.machine import FLOAT32, FLOAT64
from ptxexpr.ptx.architectures import arch_for
from ptxexpr.ptx.interpreter import InterpreterKernel
from ptxexpr.ptx.parallel_for import LoopKernel
from ptxexpr.runtime.sinks import Vjp
from ptxexpr.util.strided import View
from tests.ptx.test_linking import TARGETS, generated, link

PARTS = View(0, FLOAT64.dtype, (2, 3), (24, 8), 0, None)
KERNELS = (
    InterpreterKernel(FLOAT32, False, Vjp(), False, shares_spill=True),
    InterpreterKernel(FLOAT64, False, Vjp(), False),
    LoopKernel.of(vjp._add_parts, (PARTS, PARTS.part(0, PARTS.dtype, 3)), 128),
)


@pytest.mark.parametrize("capability", TARGETS)
def test_they_link(capability):
    for each in KERNELS:
        link(generated(each, arch_for(capability)), capability)
