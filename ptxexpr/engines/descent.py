"""Runs the solver and the engines in turn, until every member's fit has ended.

Where the rows are resident on a GPU, so is all else, and the host only watches the statuses.
Otherwise the sums are merged on the host, and the solver runs there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr import forks, interrupts, solver
from ptxexpr.cuda.copies import download, to_device
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import load
from ptxexpr.cuda.memory import allocate
from ptxexpr.engines import chunks, derivatives, interpreted
from ptxexpr.engines.job import Job, Question
from ptxexpr.engines.targets import Observed
from ptxexpr.ir import Floats, Integers
from ptxexpr.jit.threads import share
from ptxexpr.ops.machine import FLOAT32, FLOAT64
from ptxexpr.products import SCALED_NORMAL, Products
from ptxexpr.ptx.builder import WARP
from ptxexpr.ptx.loops import LoopKernel, map_leaves
from ptxexpr.solver import Solver

# In float32 it is well above the square of the rounding, as few derivatives are rounded just once.
_NOISE = {FLOAT32: 1e-10, FLOAT64: 1e-14}
_MEMBERS_FOR_A_THREAD = 256


class Descent(NamedTuple):
    """For each member."""

    best: Floats  # (members, derivatives)
    losses: Floats  # by the solver's own sums
    status: NDArray[np.int8]
    iterations: Integers


def bytes_for(products: Products, widths: Integers, parameters: int) -> Integers:
    """What the solver takes for each member, among members that are no wider."""
    vectors = (2 + solver.VECTORS) * widths
    sizes: Integers = 8 * (3 * products.sizes(widths) + vectors + parameters + solver.FACTS + 7)
    return sizes


def descend(
    job: Job,
    device: Device | None,
    question: Question,
    observed: Observed,
    places: NDArray[np.int32],
    passes: int,
    tolerance: float,
) -> Descent:
    """The members' parameters are their starts, and are changed. `places` is as in `Solver`."""
    members = question.members
    count, sums = len(places), int(members.offsets[-1])
    state = Solver(
        members,
        np.empty(sums),
        places,
        np.take_along_axis(members.parameters, places, 1),
        np.zeros((count, solver.FACTS)),
        np.empty(sums),
        np.empty(sums),
        np.empty((count, solver.VECTORS * places.shape[1])),
        tolerance,
        _NOISE[job.format],
        job.format is FLOAT32,
        question.products is SCALED_NORMAL,
    )

    def repeat(step: Callable[[], None]) -> None:
        for done in range(1, passes + 1):
            step()
            interrupts.check()
            if members.status.all():
                job.progress.advance((passes - done) * count * len(observed.y))
                break

    resident = device and observed.placed and _resident(job, device, question, state)
    if device and resident:
        with device:
            _on_gpu(resident, device, question, observed, state, repeat)
    else:
        repeat(functools.partial(_step_on_host, job, device, question, observed, state))
    losses, trials = state.facts[:, solver.LOSS], state.facts[:, solver.TRIALS].astype(np.int64)
    return Descent(state.best, losses, members.status, np.maximum(trials - 1, 0))


def _resident(job: Job, device: Device, question: Question, state: Solver) -> Job | None:
    """The job with what scratch there is room for beside the solver, if there is room."""
    size = sum(array.nbytes for array in (*state.members, *state) if isinstance(array, np.ndarray))
    size += interpreted.code_bytes(job)
    for scratch in job.scratch, job.scratch // 16, job.scratch // 256:
        job = job._replace(scratch=scratch)
        if chunks.fits(device, job.budget, size + derivatives.bytes_for(job, question)):
            return job
    return None


def _on_gpu(
    job: Job,
    device: Device,
    question: Question,
    observed: Observed,
    state: Solver,
    repeat: Callable[[Callable[[], None]], None],
) -> None:
    def place(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        if any(leaf is unset for unset in (state.sums, state.kept, state.factor, state.room)):
            return allocate(device, leaf.shape, leaf.dtype)
        return to_device(device, leaf)

    assert observed.placed
    there, count = map_leaves(place, state), len(state.best)
    totalling = derivatives.Totalling(
        device, job, question, observed.placed, there.members, there.sums
    )
    generator, arguments = LoopKernel.of(solver.advance, there)
    kernel = load(device, generator)

    def step() -> None:
        totalling.queue()
        kernel.launch(-(-count // WARP), (count, *arguments))
        download(device, there.members.status.address, state.members.status)

    repeat(step)
    download(device, there.best.address, state.best)
    download(device, there.facts.address, state.facts)


def _step_on_host(
    job: Job, device: Device | None, question: Question, observed: Observed, state: Solver
) -> None:
    state = state._replace(sums=derivatives.products(job, device, question, observed))
    count = len(state.best)

    def advance(firsts: Iterator[int]) -> None:
        for first in firsts:
            _advance_all(first, min(first + _MEMBERS_FOR_A_THREAD, count), state)

    share(advance, range(0, count, _MEMBERS_FOR_A_THREAD))


def _advance_all(*arguments: Any) -> None:
    if not _native:
        compiler = forks.load("ptxexpr.jit.compiler")  # Numba is slow to import
        _native.append(compiler.compile_for(solver.advance_all, arguments))
    _native[0](*arguments)


_native: list[Callable[..., None]] = []
