"""The emitter of `Reduce`, which totals a reduction's terms over each segment of the rows."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TypeAlias

from ptxexpr.losses.reductions import MOMENTS, rescale
from ptxexpr.ops.machine import FLOAT64, Real
from ptxexpr.ptx.conversions import high_word, magnitude
from ptxexpr.ptx.machine import Lanes, PtxMachine
from ptxexpr.ptx.merge import finish
from ptxexpr.ptx.sinks.base import OUT_PARAMETERS, BaseEmitter
from ptxexpr.ptx.sinks.compensated import CompensatedTotals
from ptxexpr.ptx.sinks.targets import TARGET_PARAMETERS, load_interleaved, load_scaling
from ptxexpr.ptx.tile_loop import Outputs, Task
from ptxexpr.ptx.types import F64, LOCAL, POINTER, S64, U32, U64, Type, Value, immediate
from ptxexpr.ptx.warp import across_warp, lane_id
from ptxexpr.runtime.sinks import Reduce

# The most totals of one formula, over all of a launch's targets. They must fit in the stack that
# a thread has anyway, beside the interpreter's slots and spilled registers.
MAX_TOTALS = 48

Row: TypeAlias = list[Real]  # a prediction and its target, after any scaling; and any weight


class ReduceEmitter(BaseEmitter[Reduce]):
    """Writes `out`, which is (formulas, targets, totals, segments) in float64.

    A thread keeps its totals in registers or, for several targets, in local memory. The sums are
    the same either way, so a score does not depend on the other targets. If there is one segment,
    `out` is the result itself: it has room for all the targets, and any loss is finished here.
    """

    @staticmethod
    def parameters(sink: Reduce) -> dict[str, Type]:
        parameters = OUT_PARAMETERS | TARGET_PARAMETERS
        parameters["failed"] = POINTER  # (formulas,) in uint32, 0 at first; unused for one segment
        if sink.scaled:
            parameters["scaling"] = POINTER  # (formulas, targets, 4), for `rescale`
        if sink.loss:
            parameters["statistics"] = POINTER
        if sink.several:
            parameters["target_count"] = U32  # in this launch
            parameters["all_targets"] = U32  # the second axis of `scaling` and of the result
            parameters["target_pitch"] = S64  # the stride between targets, in bytes
        return parameters

    def begin(self, task: Task) -> Task:
        """Zero the totals, and skip every tile of a formula whose totals are known to be NaN."""
        k = self._k
        self._float64 = PtxMachine(k, FLOAT64)
        self._memory = k.reserve(LOCAL, MAX_TOTALS * F64.size) if self._sink.several else None
        self._totals = [k.register(F64) for _ in range(self._sink.reduction.count)]
        # The other reductions have one total, which takes too few instructions to gain by it.
        is_compensated = self._loop.spares_float64 and self._sink.reduction is MOMENTS
        self._compensated = CompensatedTotals(k, self._totals) if is_compensated else None
        first = k.variable(task.stop if self._sink.scaled else task.first)
        with self._each_target(task, load=False) as (target, _):
            initial = immediate(F64, 0)
            if self._sink.scaled:
                slope, *_ = load_scaling(k, k.param("scaling"), self._pair(task, target))
                is_wanted = k.compare("eq", slope, slope)
                k.assign(first, k.select(is_wanted, task.first, first))
                initial = k.select(is_wanted, initial, slope)
            for total in self._totals:
                k.assign(total, initial)
        if not self._sink.several:
            with self._failure_flag(task) as flag:
                has_failed = k.compare("ne", k.load(U32, flag, read_only=False), 0)
                with k.when(k.vote_any(has_failed)):
                    self._fail(task, first)
        return task._replace(first=first)

    def take(self, task: Task, tile: Value, outputs: Outputs) -> None:
        accumulate = self._accumulate_compensated if self._compensated else self._accumulate
        self._branch_on_plain(tile, functools.partial(accumulate, task, tile, outputs.value))
        if not self._sink.several:
            self._stop_if_failed(task, tile)

    def end(self, task: Task) -> None:
        """Merge the warp's totals, and store them."""
        k = self._k
        # A block's last warps may have no segment. A short group's empty ones have totals of 0.
        exists = (
            nullcontext() if self._loop.grouped else k.when(k.compare("lt", task.first, task.stop))
        )
        with exists, self._each_target(task) as (target, _):
            if self._compensated:
                self._compensated.convert(target)
            is_result, pair = k.compare("eq", k.param("out_pitch"), 1), self._pair(task, target)
            if self._sink.several:
                pair = k.select(
                    is_result, pair, k.mad(task.formula, k.param("target_count"), target)
                )
            for index, total in enumerate(self._totals):
                row = k.cvt(U64, k.mad(pair, len(self._totals), index))
                element = k.mad(row, k.param("out_pitch"), k.cvt(U64, task.segment))
                address = k.index(k.param("out"), element, F64.size)
                merged = k.variable(across_warp(k, self._sink.reduction, total))
                with k.when(k.compare("eq", lane_id(k), 0)):
                    if self._sink.loss:
                        with k.when(is_result):
                            k.assign(merged, finish(k, self._sink.loss, merged, target))
                    k.store(address, merged)

    def _accumulate(self, task: Task, tile: Value, predictions: Lanes, unweighted: bool) -> None:
        """Merge the terms of the thread's rows into its totals."""
        with self._each_target(task) as target:
            self._merge_in_float64(self._rows(task, tile, predictions, unweighted, *target))

    def _accumulate_compensated(
        self, task: Task, tile: Value, predictions: Lanes, unweighted: bool
    ) -> None:
        """Do so in pairs of float32 while they have the range.

        Take two rows at a time, as more would make the interpreter spill many registers.
        """
        k, compensated = self._k, self._compensated
        assert compensated
        waiting, steps = tuple(map(k.variable, predictions)), immediate(U32, len(predictions) // 2)
        with k.loop(immediate(U32, 0), steps, 1, unroll=False) as step:
            with self._each_target(task) as (number, y):
                rows = self._rows(task, tile, waiting[:2], unweighted, number, y, step)
                values = [[x.handle[0] for x in row] for row in rows]
                p, y_centred, *weights = zip(*values, strict=True)
                compensated.admit(number, [p, y_centred], *weights)
                with k.when(are_pairs := compensated.are_pairs(number)):
                    split = [[*map(compensated.of, row)] for row in values]
                    compensated.write(self._merged(compensated.read(), split))
                with k.when(k.logic("not", are_pairs)):
                    self._merge_in_float64(rows)
            for variable, value in zip(waiting, waiting[2:], strict=False):
                k.assign(variable, value)

    def _rows(
        self,
        task: Task,
        tile: Value,
        predictions: Lanes,
        unweighted: bool,
        number: Value,
        y: Value,
        step: Value | None = None,
    ) -> list[Row]:
        k, loop, scaling = self._k, self._loop, []
        if self._sink.scaled:
            scaling = self._reals(load_scaling(k, k.param("scaling"), self._pair(task, number)))
        columns = [y] if unweighted or self._sink.reduction.is_max else [y, k.param("weights")]
        loaded = (self._reals(load_interleaved(loop, each, tile, step)) for each in columns)
        rows: list[Row] = []
        for prediction, target, *weight in zip(predictions, *loaded, strict=True):
            both = self._in_float64((prediction,)), target
            rows.append([*(rescale(*both, *scaling) if scaling else both), *weight])
        return rows

    def _merge_in_float64(self, rows: list[Row]) -> None:
        sums = self._merged(self._reals(self._totals), rows)
        for total, new in zip(self._totals, sums, strict=True):
            self._k.assign(total, *new.handle)

    def _merged(self, sums: list[Real], rows: list[Row]) -> list[Real]:
        """Return the sums with the rows' terms merged in, in the order of the rows."""
        reduction, [setting] = self._sink.reduction, self._reals([self._k.param("setting")])
        for prediction, target, *weight in rows:
            terms = reduction.terms(prediction, target, setting)
            sums = [reduction.merge(*each, *weight) for each in zip(sums, terms, strict=True)]
        return sums

    def _stop_if_failed(self, task: Task, tile: Value) -> None:
        """End the task, and tell the other segments, once a thread has no finite total.

        Such totals never become finite again, and nothing depends on which values they have.
        """
        k = self._k
        least = functools.reduce(k.min, (magnitude(k, total) for total in self._totals))
        with k.when(k.vote_any(k.compare("ge", least, high_word(math.inf)))):
            self._fail(task, tile)
            with self._failure_flag(task) as flag:
                k.atomic_max(flag, immediate(U32, 1))

    def _fail(self, task: Task, tile: Value) -> None:
        """Move the counter `tile` to the task's end, and make the totals NaN."""
        self._k.assign(tile, task.stop)
        for total in self._totals:
            self._k.assign(total, immediate(F64, math.nan))

    @contextmanager
    def _failure_flag(self, task: Task) -> Iterator[Value]:
        """Give the address of the formula's flag to code that runs only with several segments."""
        k = self._k
        with k.when(k.compare("ne", k.param("out_pitch"), 1)):
            yield k.element(k.param("failed"), task.formula, U32.size)

    @contextmanager
    def _each_target(self, task: Task, *, load: bool = True) -> Iterator[tuple[Value, Value]]:
        """Loop over the targets, with each one's totals in the registers meanwhile.

        Give the target's index in this launch, and the address of its column.
        """
        k = self._k
        if self._memory is None:
            yield immediate(U32, 0), k.param("targets")
            return
        with k.loop(immediate(U32, 0), k.param("target_count"), 1, unroll=False) as target:
            address = k.element(self._memory, target, len(self._totals) * F64.size)
            for index, total in enumerate(self._totals if load else ()):
                k.assign(total, k.load(F64, address, index * F64.size))
            y = k.index(k.param("targets"), k.cvt(U64, target), k.param("target_pitch"))
            yield target, y
            for index, total in enumerate(self._totals):
                k.store(address, total, offset=index * F64.size)

    def _pair(self, task: Task, target: Value) -> Value:
        """Return the flat index of a formula and a target, among all the targets."""
        k = self._k
        return (
            k.mad(task.formula, k.param("all_targets"), target)
            if self._sink.several
            else task.formula
        )

    def _reals(self, values: Sequence[Value]) -> list[Real]:
        return [Real(self._float64, (value,)) for value in values]
