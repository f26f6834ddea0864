"""Constant folding links for every GPU. Its common tier is also in the encoders."""

import numpy as np
import pytest

from ptxexpr.passes.const_fold import CORE
from ptxexpr.ptx.architectures import arch_for
from ptxexpr.ptx.parallel_for import LoopKernel
from ptxexpr.util.strided import View
from tests.conftest import fold_row
from tests.ptx.test_linking import TARGETS, link


@pytest.mark.parametrize("capability", TARGETS)
def test_folding_links_without_the_math_library(capability):
    table = View(0, np.dtype(np.float64), (1, 4), (32, 8), 0, None)
    module = LoopKernel.of(fold_row, (table,), 128, CORE).generate(arch_for(capability))
    assert not module.imports
    link(module, capability)
