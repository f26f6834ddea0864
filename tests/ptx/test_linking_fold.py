"""Constant folding links, in both of its tiers, for the oldest and the newest GPU."""

import numpy as np
import pytest

from ptxexpr.passes.const_fold import EVERY_OPERATOR, tier
from ptxexpr.ptx.architectures import arch_for
from ptxexpr.ptx.parallel_for import LoopKernel
from ptxexpr.util.strided import View
from tests.ops.test_folding import fold_row
from tests.ptx.test_linking import TARGETS, link


@pytest.mark.parametrize("capability", [TARGETS[0], TARGETS[-1]])
@pytest.mark.parametrize("folds", [EVERY_OPERATOR, tier([])], ids=["every", "common"])
def test_folding_links_without_the_math_library(capability, folds):
    table = View(0, np.dtype(np.float64), (1, 4), (32, 8), 0, None)
    module = LoopKernel.of(fold_row, (table,), 128, folds).generate(arch_for(capability))
    assert not module.imports
    link(module, capability)
