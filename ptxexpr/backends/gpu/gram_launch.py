"""Launches the kernels of `ptx.derivatives`, and takes products on any engine."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ptxexpr.backends.chunked import Pass, in_chunks
from ptxexpr.backends.gpu import interpreted, pacing, tile_launch
from ptxexpr.backends.gpu.tile_launch import Piece
from ptxexpr.backends.targets import HostTargets
from ptxexpr.cuda.copies import download, to_device
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import load
from ptxexpr.cuda.memory import zeros
from ptxexpr.ir.program import Floats
from ptxexpr.losses.reductions import L2
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.ptx.cost import reduction_instructions
from ptxexpr.ptx.sinks import GramKernel, JacobianKernel
from ptxexpr.ptx.tile_loop import MergeKernel, Variant
from ptxexpr.runtime.job import Job, PackedTargets, Question
from ptxexpr.util import forks
from ptxexpr.util.strided import View, address_of

# A formula has many sums, so there are fewer segments than for a score, and at most this many
# bytes of the segments' sums at a time, unless one formula needs more.
_MOST_SEGMENTS, _PARTIAL_BYTES = 2048, 32 * 2**20
_INSTRUCTIONS_PER_SUM = 5  # in float64 and for one row, with its share of the warp's reduction
_DOUBLE = np.dtype(np.float64)


def jacobian_pieces(device: Device, job: Job, variant: Variant) -> list[Piece]:
    kernel = partial(JacobianKernel, variant.format, variant.fast)
    piece = interpreted.piece(device, job, kernel, job.plan.count)
    outputs = to_device(device, job.encoding(device).outputs)

    def arguments(first: int) -> Sequence[int]:
        assert piece.arguments
        return _from(outputs, first), outputs.shape[1], *piece.arguments(first)

    return [piece._replace(arguments=arguments)]


def jacobian_bytes(device: Device, job: Job) -> int:
    """What `jacobian_pieces` takes beyond `interpreted.pieces`."""
    return job.encoding(device).outputs.nbytes if job.plan.wrt else 0


def products(job: Job, device: Device | None, question: Question, observed: HostTargets) -> Floats:
    """The members' sums, on the host. There must be a member and a row, or more."""
    members = question.members

    def run(part: Job, placed: PackedTargets) -> Floats:
        if device is None:
            return np.asarray(
                forks.load("ptxexpr.backends.cpu.launch").products(part, question, placed)
            )
        there, sums = [to_device(device, array) for array in members], np.empty(members.offsets[-1])
        out = zeros(device, sums.shape, _DOUBLE)  # as only the wanted members' are written
        Totalling(device, part, question, placed, there, out).queue()
        download(device, out.address, sums)
        return sums

    def need(part: Job) -> int:
        sums = _DOUBLE.itemsize * int(members.offsets[-1])
        if device is None:
            return sums * (1 + int(forks.load("ptxexpr.backends.cpu.launch").segments(part)))
        return sums + sum(array.nbytes for array in members) + bytes_for(device, part, question)

    return in_chunks(job, device, observed, Pass(run, need, device is not None))


def bytes_for(device: Device, job: Job, question: Question) -> int:
    """The device memory that a `Totalling` takes."""
    members = question.members
    size = interpreted.bytes_for(device, job, len(members.formulas))
    return size + _partial_sums(job, question, _runs(job, question)) * _DOUBLE.itemsize


class Totalling:
    """Products over a job's table, as often as they are wanted. Needs `with device:`."""

    def __init__(
        self,
        device: Device,
        job: Job,
        question: Question,
        placed: PackedTargets,
        members: Sequence[View],
        out: View,
    ) -> None:
        """`members` are the question's arrays on the device, and `out` gets their sums."""
        kernel = partial(GramKernel, job.format, job.fast, question.products)
        count, reduction = len(question.members.formulas), question.products.gradient
        self._piece = interpreted.piece(device, job, kernel, count, reduction)
        self._device, self._question, self._placed = device, question, placed
        self._job = job._replace(parameters=question.members.parameters)
        self._members, self._out = members, out
        runs, seconds = list(_runs(job, question)), self._seconds()
        self._runs = [
            (first + start, first + end, time)
            for first, stop in runs
            for start, end, time in pacing.split(seconds[first:stop])
        ]
        size = _partial_sums(job, question, runs)
        self._parts = zeros(device, (size,), _DOUBLE) if size else None

    def queue(self) -> None:
        """It does not wait for the last run of members."""
        device, job, placed, parts = self._device, self._job, self._placed, self._parts
        _, members, setting = self._question
        formulas, widths, offsets, status, parameters, lines = self._members
        span, segments = _segments(job)
        launcher = tile_launch.Launcher(device, job, span, parameters)
        assert self._piece.arguments
        code = self._piece.arguments(0)  # as the kernel looks each member's formula up
        for first, stop, seconds in self._runs:
            out = _from(self._out, int(members.offsets[first]))
            arguments: list[Any] = [parts.address if parts else out, segments, placed.plain_rows]
            arguments += address_of(placed.values), address_of(placed.weights), setting
            arguments += (
                _from(array, first) for array in (formulas, widths, offsets, status, lines)
            )
            run = self._piece._replace(first=first, formulas=stop - first, arguments=None)
            launcher.launch(run, seconds, [*arguments, *code])
            if parts:
                sums = int(members.offsets[stop] - members.offsets[first])
                load(device, MergeKernel(L2)).launch(sums, (segments, parts.address, out))
        launcher.finish()

    def _seconds(self) -> Floats:
        """Estimate how long each member takes over all the rows."""
        device, job, code = self._device, self._job, self._piece.code
        products, members, _ = self._question
        words = pacing.word_counts(device, job, code)[members.formulas]
        sums = _INSTRUCTIONS_PER_SUM * np.diff(members.offsets)
        sums += reduction_instructions(products.gradient or L2)
        evaluating = words * pacing.word_seconds(device, job.format, code)
        summing = sums * pacing.instruction_seconds(device, FLOAT64)
        return np.asarray(math.prod(job.shape) * (evaluating + summing))


def _from(array: View, first: int) -> int:
    return array.address + first * array.strides[0]


def _segments(job: Job) -> tuple[int, int]:
    """Their length and their number."""
    rows = math.prod(job.shape)
    span = tile_launch.span_of(rows, _MOST_SEGMENTS)
    return span, math.ceil(rows / span)


def _runs(job: Job, question: Question) -> Iterator[tuple[int, int]]:
    """Cut the members into runs whose segments' sums fit in memory."""
    offsets, (_, segments) = question.members.offsets, _segments(job)
    count, most = len(offsets) - 1, tile_launch.MAX_TASKS / segments
    if segments > 1:
        most = min(most, min(job.scratch, _PARTIAL_BYTES) / (segments * _DOUBLE.itemsize))
    cuts = [0]
    while cuts[-1] < count:
        fitting = np.searchsorted(offsets, offsets[cuts[-1]] + int(most), "right") - 1
        cuts.append(max(int(fitting), cuts[-1] + 1))
    return pairwise(cuts)


def _partial_sums(job: Job, question: Question, runs: Iterable[tuple[int, int]]) -> int:
    offsets, (_, segments) = question.members.offsets, _segments(job)
    if segments == 1:
        return 0
    return segments * max(int(offsets[stop] - offsets[first]) for first, stop in runs)
