"""Runs the kernels that are meant for other cards on the GPU at hand."""

from functools import partial
from unittest import mock

import ptxexpr as px
from benchmarks import checks
from benchmarks.results import Results
from benchmarks.scenarios.fitting import fit_check
from benchmarks.work import Contenders, Work, dataset, who
from ptxexpr.backends.gpu import engines
from ptxexpr.cuda.kernel import Kernel
from ptxexpr.ptx.architectures import Limits
from ptxexpr.ptx.builder import WARP

_FEW_BLOCKS = 16  # on a multiprocessor of a T4 or an RTX 30
# Each set of kernels, and the blocks that a multiprocessor is allowed.
_CASES = {
    "Usual kernels": (Limits(), 32),
    "Usual kernels, 16 blocks": (Limits(), _FEW_BLOCKS),
    "Kernels for few blocks, 16 blocks": (Limits(few_blocks=True), _FEW_BLOCKS),
    "Kernels for weak float64 too, 16 blocks": (Limits(True, True), _FEW_BLOCKS),
}


def other_cards(work: Work) -> Results:
    """Time scores and fits with the kernels for cards that hold few blocks or lack float64.

    A GPU that is strong in float64 shows what sparing it costs, and not what it gains.
    """
    gpu = work.gpu
    assert gpu

    def resident_warps(blocks: int, kernel: Kernel) -> int:
        allowed = min(kernel.resident_blocks, blocks * gpu.speed.multiprocessors)
        return allowed * kernel.block_threads // WARP

    for name, (limits, blocks) in _CASES.items():
        with (
            mock.patch.object(gpu, "limits", limits),
            mock.patch.object(engines, "_resident_warps", partial(resident_warps, blocks)),
        ):
            yield from work.race(_calls(work, name), {})


def _calls(work: Work, name: str) -> Contenders:
    scored, fitted = work.size((131_072, 16_384), (300, 100))
    score, reference = partial(px.score, work.population(), dataset(scored)), work.reference(scored)
    yield who(name, work="score", rows=scored), score, reference.losses()
    check = reference.losses(checks.scaled_mse, share=checks.MIN_SHARE)
    yield who(name, work="scaled score", rows=scored), partial(score, linear_scaling=True), check
    fit = partial(px.fit, work.population(parameters="constants"), dataset(fitted), iterations=10)
    yield who(name, work="fit", rows=fitted), fit, fit_check(work.trees, fitted)
