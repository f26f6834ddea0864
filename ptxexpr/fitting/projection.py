"""Fits parameters that each group has its own of, and the shared ones, by variable projection.

For each trial of the shared parameters, every group's own are fitted to its rows alone. The loss
that is left depends only on the shared ones, and its Gauss-Newton matrix is the sum of the groups'
Schur complements. So the ordinary solver takes the steps at both levels, each group has its own
trust region, and the cost is linear in the groups.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends.transfer import to_host
from ptxexpr.calls.problems import lay_out
from ptxexpr.calls.scorer import Scorer
from ptxexpr.cuda import streams
from ptxexpr.fitting import lm_loop, pooling, schur
from ptxexpr.fitting import projection_steps as steps
from ptxexpr.fitting.multistart import Ends, Starts
from ptxexpr.fitting.options import MAX_PARAMETERS, FitOptions
from ptxexpr.fitting.projection_steps import (
    ACCEPTED,
    ENDED,
    FIRST,
    FOLLOWED,
    GIVEN,
    GRADUAL,
    KEPT,
    LAST,
    RESTART,
    Level,
    State,
)
from ptxexpr.ir.program import Integers
from ptxexpr.losses.gram import ACTIVE
from ptxexpr.util.strided import Array

_MAX_PASSES = 3  # for a factor in float64, each of which adds seven digits
_NOISE_ULPS = 32  # the rounding error assumed in a derivative
# After a step of the shared parameters. This bounds what a call that cannot wait has to queue.
_MAX_OWN_ITERATIONS = 100


class Subset(NamedTuple):
    """Holds what a fit of only some of the parameters needs."""

    scorer: Scorer  # whose plan is differentiated by those
    starts: Starts
    max_widths: Integers  # (formulas,) on the host: a bound on the number of derivatives


def best_of_starts(
    whole: Scorer, options: FitOptions, own: Subset, shared: Subset, given: Array, ends: Ends
) -> None:
    """Queue the fits. `whole` is differentiated by the own parameters, and then the shared ones.

    `given` is (formulas × groups, parameters), and `ends.parameters` starts as a copy of it.
    """
    groups = whole.shape[1]
    widths = np.minimum(own.max_widths + shared.max_widths, MAX_PARAMETERS)
    for formulas in _batches(whole, options, widths, groups):
        batch = _Batch(whole, options, own, shared, formulas, widths, given, ends)
        batch.run(FIRST)
        is_coupled = batch.has_own and batch.has_shared and options.iterations > 0
        if is_coupled:
            batch.run(GRADUAL)
        for restart in range(options.restarts * batch.has_shared):
            batch.run(RESTART, 1 + restart)
        if is_coupled or (batch.has_own and options.restarts):
            batch.run(LAST)
        del batch  # before the next one is allocated


def _batches(
    scorer: Scorer, options: FitOptions, widths: Integers, groups: int
) -> Iterator[Integers]:
    """Yield the formulas of each batch, the widest first."""
    order = np.argsort(-widths, kind="stable")
    limit = lm_loop.batch_bytes(scorer)
    first, parameters = 0, scorer.arguments.parameters.shape[1]
    while first < len(order):
        size = 2 * groups * lm_loop.bytes_for(options, int(widths[order[first]]), parameters)
        stop = first + max(limit // size, 1)
        yield order[first:stop]
        first = stop


class _Batch:
    """Runs the fits of some formulas, from one start after another."""

    def __init__(
        self,
        whole: Scorer,
        options: FitOptions,
        own: Subset,
        shared: Subset,
        formulas: Integers,
        widths: Integers,
        given: Array,
        ends: Ends,
    ) -> None:
        local, empty, groups = whole.local, whole.empty, whole.shape[1]
        self._whole, self._own, self._options, self._local = whole, own.scorer, options, local
        self._fits, self._problems = len(formulas), len(formulas) * groups
        repeated = np.repeat(formulas, groups)
        numbers = np.tile(np.arange(groups, dtype=np.int32), self._fits)
        own_widths = np.minimum(own.max_widths[repeated], MAX_PARAMETERS)
        shared_widths = np.minimum(shared.max_widths[formulas], MAX_PARAMETERS)
        self.has_own, self.has_shared = bool(own_widths.any()), bool(shared_widths.any())

        self._own_job, inner = lm_loop.allocate(own.scorer, options, repeated, own_widths, numbers)
        # No engine sums these problems, so they need no groups.
        _, outer = lm_loop.allocate(shared.scorer, options, formulas, shared_widths, numbers[:0])
        inner = inner._replace(bounds=own.starts.bounds)
        outer = outer._replace(bounds=shared.starts.bounds)
        points = inner.problems.parameters.shape
        arrays = empty(points), inner.problems.lines
        self._job, problems = lay_out(
            whole, options.gram, repeated, widths[repeated], *arrays, groups=numbers
        )
        sums, epsilon = self._job.result_shape(whole.batch), np.finfo(whole.batch.format.dtype).eps
        vectors = self._problems, int(widths[formulas].max()) + 1
        blocks: Any = *map(empty, (sums, sums, vectors, vectors)), float(_NOISE_ULPS * epsilon)
        columns = steps.NUM_SCALARS + int(options.gram.sizes(shared_widths).max())
        self._state = State(
            groups,
            whole.statistics(moments=False),
            given,
            ends,
            Level(own.starts, inner),
            Level(shared.starts, outer),
            schur.Blocks(problems, *blocks),
            empty((self._problems,)),
            empty((self._problems, columns)),
            empty(points),
            empty(sums),
            local.empty((self._fits, steps.NUM_FLAGS), np.dtype(np.int8)),
            empty((self._fits, steps.NUM_MAXIMA)),
        )

    def run(self, kind: int, restart: int = 0) -> None:
        """Queue a run of one of the kinds that `projection_steps` lists."""
        local, state, options = self._local, self._state, self._options
        local.parallel_for(steps.start_shared, self._fits, kind, restart, state)()
        if not (self.has_own or self.has_shared):
            return
        loops = [
            *pooling.adders(self._whole, state.parts, state.groups, steps.NUM_MAXIMA),
            local.parallel_for(steps.step_shared, self._fits, kind, state, divergent=True),
            local.parallel_for(steps.accept, self._problems, state),
        ]
        for step in range(options.passes if self.has_shared else 1):
            iterations = (
                min(options.iterations, _MAX_OWN_ITERATIONS) if step else options.iterations
            )
            iterations = min(iterations, step) if kind == GRADUAL else iterations
            if step and self._has_ended(state.shared.solver.problems.status):
                break
            if step:
                self._fit_own(ACCEPTED, 0, 0, is_first=True)
                self._fit_own(FOLLOWED, 0, 0)
                self._fit_own(KEPT, 0, iterations, is_first=True)
            else:
                self._fit_own(ENDED if kind == LAST else GIVEN, restart, iterations, is_first=True)
                for other in range(1 + options.restarts if kind == LAST else 0):
                    self._fit_own(GIVEN, other, iterations)
            self._eliminate()
            for loop in loops:
                loop()

    def _fit_own(self, source: int, restart: int, iterations: int, is_first: bool = False) -> None:
        local, state = self._local, self._state
        local.parallel_for(steps.start_own, self._problems, source, restart, state)()
        if self.has_own:
            passes = self._options._replace(iterations=iterations).passes
            solver = state.own.solver._replace(iterations=iterations)
            self._expect(passes)
            lm_loop.minimize(self._own, self._own_job, solver, passes)
        local.parallel_for(steps.keep_own, self._problems, is_first, source == GIVEN, state)()

    def _eliminate(self) -> None:
        scorer, blocks = self._whole, self._state.blocks
        problems = blocks.problems
        executable = scorer.backend.prepare(self._job, scorer.batch)
        arguments = scorer.arguments._replace(parameters=problems.parameters, problems=problems)
        # The sums have more digits than derivatives in float32 do.
        passes = _MAX_PASSES if scorer.batch.format.dtype == np.float64 else 1
        for remaining in reversed(range(passes)):
            self._expect(1)
            executable(scorer.batch, arguments, blocks.sums)
            self._local.parallel_for(steps.eliminate, self._problems, not remaining, self._state)()
            if remaining and self._has_ended(problems.status):
                break

    def _expect(self, passes: int) -> None:
        self._whole.arguments.progress.expect(passes * self._problems * self._whole.sample.rows)

    def _has_ended(self, status: Array) -> bool:
        """Tell whether no problem is active, if the call may wait to see."""
        may_look = self._local.ordinal is None or streams.may_wait()
        return may_look and ACTIVE not in to_host(status)
