"""The kernels that select rows and join parameters link, for the oldest and the newest GPU."""

import numpy as np
import pytest

from ptxexpr.ops.machine import FLOAT32, FLOAT64
from ptxexpr.ptx.architectures import arch_for
from ptxexpr.ptx.stack import StackKernel
from ptxexpr.ptx.statistics import StatisticsKernel
from ptxexpr.ptx.take import CompactKernel, TakeKernel
from ptxexpr.util.strided import STORAGE
from tests.ptx.test_linking import TARGETS, link


@pytest.mark.parametrize("capability", [TARGETS[0], TARGETS[-1]])
def test_the_kernels_link(capability):
    for kernel in (
        StackKernel((None, *STORAGE)),
        StatisticsKernel(FLOAT32),
        CompactKernel(np.dtype("?")),
        CompactKernel(np.dtype("i4")),
        TakeKernel(FLOAT32, np.dtype("f2"), np.dtype("i1")),
        TakeKernel(FLOAT64, np.dtype("f8"), np.dtype("u8")),
        TakeKernel(FLOAT64, np.dtype("?"), None),
    ):
        link(kernel.generate(arch_for(capability)), capability)
