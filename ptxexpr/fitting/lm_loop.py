"""Runs the solver and the engines in turn, until every member's fit has ended.

Where the rows are resident on a GPU, so is all else, and the host only watches the statuses.
Otherwise the sums are merged on the host, and the solver runs there.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends import scheduling
from ptxexpr.backends.gpu import gram_launch, interpreted
from ptxexpr.backends.gpu.device_loop import DeviceLoop
from ptxexpr.backends.targets import HostTargets
from ptxexpr.cuda.copies import download, to_device_together
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate_together
from ptxexpr.fitting import lm_step
from ptxexpr.fitting.lm_step import Solver
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.jit.loops import Loop
from ptxexpr.jit.threads import share
from ptxexpr.losses.gram import ACTIVE, Gram, Problems
from ptxexpr.ops.machine import FLOAT32, FLOAT64
from ptxexpr.runtime.job import Job, Question
from ptxexpr.util import sources

# In float32 it is well above the square of the rounding, as few derivatives are rounded just once.
_NOISE = {FLOAT32: 1e-10, FLOAT64: 1e-14}
_WORK_BETWEEN_LOOKS, _MOST_UNSEEN = 2 * 10**9, 6  # in nodes × rows, and in passes
_ADVANCE, _MEMBERS_FOR_A_THREAD = Loop(lm_step.advance_all), 256


class LMOptions(NamedTuple):
    """As in `Solver`."""

    iterations: int
    tolerance: float
    targets: float


class LMResult(NamedTuple):
    """For each member."""

    losses: Floats  # by the solver's own sums
    iterations: Integers


def passes(products: Gram, iterations: int) -> int:
    """The most that are made over the rows."""
    return iterations + 1 + products.scaled


def bytes_for(products: Gram, width: int, parameters: int) -> int:
    """What the solver takes for each member, among members that are no wider."""
    triangles = 3 * int(products.sizes(np.array(width)))
    return 8 * (triangles + (1 + lm_step.VECTORS) * width + lm_step.FACTS + parameters + 10)


def descend(
    job: Job, device: Device | None, question: Question, observed: HostTargets, effort: LMOptions
) -> LMResult:
    """It changes the members' parameters from their starts to their ends, and their statuses."""
    descending = Descending(job, question, effort, observed.rows, device)
    possible = observed.placed and sources.TEXTS  # from which the GPU's solver is compiled
    if device and possible and (resident := _resident(job, device, question, descending.state)):
        with device:
            _on_gpu(resident, device, question, observed, descending)
        return descending.outcome()
    return descending.on_host(lambda: gram_launch.products(job, device, question, observed))


class Descending:
    """The solver's state, and the loop that it is in."""

    def __init__(
        self, job: Job, question: Question, effort: LMOptions, rows: int, device: Device | None
    ) -> None:
        assert job.plan.wrt
        members, scaled = question.members, question.products.scaled
        count, width, sums = len(members.formulas), int(members.widths.max()), members.offsets[-1]
        self._passes, self._values = passes(question.products, effort.iterations), count * rows
        self._progress = job.progress
        self.state = Solver(
            members,
            np.tile([math.inf, -1.0 if scaled else 0.0], (count, 1)),
            job.encoding(device).outputs,
            np.array(job.plan.wrt.parameters, np.int64),
            lm_step.Scratch(
                np.empty(sums),
                np.empty(sums),
                np.empty(sums),
                np.empty((count, width), np.int32),
                np.empty((count, lm_step.FACTS + lm_step.VECTORS * width)),
            ),
            members.parameters.shape[1],
            *effort,
            _NOISE[job.format],
            job.format is FLOAT32,
            scaled,
        )

    def on_host(self, products: Callable[[], Floats]) -> LMResult:
        """`products` gives the members' sums, for their parameters as they are then."""
        self.repeat(lambda: _advance_on_host(self.state, products()))
        return self.outcome()

    def repeat(self, step: Callable[[], None]) -> None:
        for done in range(1, self._passes + 1):
            step()
            if ACTIVE not in self.state.members.status:
                self._progress.advance((self._passes - done) * self._values)
                break

    def outcome(self) -> LMResult:
        tally = self.state.tally
        iterations = np.maximum(tally[:, lm_step.TRIALS] - 1, 0).astype(np.int64)
        return LMResult(tally[:, lm_step.LOSS], iterations)


def _resident(job: Job, device: Device, question: Question, state: Solver) -> Job | None:
    """The job with what scratch there is room for beside the solver, if there is room."""
    arrays = *state.members, state.tally, state.outputs, state.columns, *state.scratch
    size = sum(array.nbytes for array in arrays) + interpreted.code_bytes(device, job)
    for scratch in job.scratch, job.scratch // 16, job.scratch // 256:
        job = job._replace(scratch=scratch)
        if scheduling.fits(device, job.budget, size + gram_launch.bytes_for(device, job, question)):
            return job
    return None


def _on_gpu(
    job: Job, device: Device, question: Question, observed: HostTargets, descending: Descending
) -> None:
    assert observed.placed
    state = descending.state
    there, count = _placed(device, state), len(state.tally)
    totalling = gram_launch.Totalling(
        device, job, question, observed.placed, there.members, there.scratch.sums
    )
    advance = DeviceLoop(device, lm_step.advance).bound(count, None, there)

    # A look at the statuses leaves the GPU idle for as long as a short pass takes.
    passes, work = itertools.count(1), job.plan.nodes * observed.rows
    between_looks = min(max(_WORK_BETWEEN_LOOKS // work, 1), _MOST_UNSEEN)

    def look() -> None:
        download(device, there.members.status.address, state.members.status)

    def step() -> None:
        totalling.queue()
        advance()
        if next(passes) % between_looks == 0:
            look()

    descending.repeat(step)
    look()
    download(device, there.members.parameters.address, state.members.parameters)
    download(device, there.tally.address, state.tally)


def _placed(device: Device, state: Solver) -> Any:
    """With a `View` for each array. The scratch is only allocated."""
    given = *state.members, state.tally, state.outputs, state.columns
    *members, tally, outputs, columns = to_device_together(device, *given)
    scratch = allocate_together(device, *((array.shape, array.dtype) for array in state.scratch))
    groups = {"members": Problems._make(members), "scratch": lm_step.Scratch._make(scratch)}
    views: dict[str, Any] = {"tally": tally, "outputs": outputs, "columns": columns, **groups}
    return state._replace(**views)


def _advance_on_host(state: Solver, sums: Floats) -> None:
    state = state._replace(scratch=state.scratch._replace(sums=sums))
    count = len(state.tally)

    def advance(firsts: Iterator[int]) -> None:
        for first in firsts:
            _ADVANCE.run_native(first, min(first + _MEMBERS_FOR_A_THREAD, count), state)

    share(advance, range(0, count, _MEMBERS_FOR_A_THREAD))
