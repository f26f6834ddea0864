"""Takes a job's totals over a sample of its rows, on any engine and in chunks where need be."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ptxexpr.backends import packing, scheduling, targets, transfer
from ptxexpr.backends.gpu import compiled, interpreted, tile_launch
from ptxexpr.backends.gpu.engine_choice import should_compile
from ptxexpr.backends.targets import HostTargets
from ptxexpr.cuda.device import Device, entered
from ptxexpr.ir.program import Floats
from ptxexpr.options import Engine
from ptxexpr.ptx.tile_loop import PADDING
from ptxexpr.runtime.job import Job, PackedTargets, Request
from ptxexpr.util import forks
from ptxexpr.util.chunks import Chunk
from ptxexpr.util.strided import Shape


class Pass(NamedTuple):
    """What to do with each chunk of the rows."""

    run: Callable[[Job, PackedTargets], Floats]  # inside `with device:`
    need: Callable[[Job], int]  # the bytes that this takes
    interprets: bool  # and whether the bytecode on the GPU comes on top
    merge: Callable[[Floats, Floats], Floats] = np.add


def total(
    job: Job, device: Device | None, engine: Engine, request: Request, observed: HostTargets
) -> Floats:
    """(formulas, targets, totals), on the host. There must be a row or more."""
    rows, reduction = observed.rows, request.reduction
    job.progress.expect(job.plan.count * rows)
    compiles = device is not None and should_compile(job._replace(shape=(rows,)), engine, request)

    def run(part: Job, placed: PackedTargets) -> Floats:
        if device is None:
            cpu = forks.load("ptxexpr.backends.cpu.launch")  # Numba is slow to import
            return np.asarray(cpu.total(part, request, placed))
        pieces = compiled.pieces if compiles else interpreted.pieces
        return tile_launch.total(device, part, pieces, request, placed)

    def need(part: Job) -> int:
        size = tile_launch.bytes_for(part, request) if device else 0
        return size + (interpreted.bytes_for(device, part) if device and interprets else 0)

    interprets = device is not None and not compiles
    merge = np.maximum if reduction.largest else np.add
    return in_chunks(job, device, observed, Pass(run, need, interprets, merge))


def in_chunks(job: Job, device: Device | None, observed: HostTargets, work: Pass) -> Floats:
    if observed.placed and job.budget is None:
        with entered(device):
            return work.run(job, observed.placed)

    schedule, totals = _schedule(job, device, observed, work), list[Floats]()
    job = job._replace(scratch=schedule.scratch)

    def run(box: Chunk) -> Floats:
        if observed.placed and box.size == observed.rows:
            return work.run(job, observed.placed)
        some = observed.between(box.first, box.first + box.size)
        part = _packed(job, device, box, observed)
        return work.run(part, targets.place(device, job.format, some.y, some.weights))

    def merge(part: Floats) -> None:
        with np.errstate(all="ignore"):
            totals[:] = [work.merge(totals[0], part) if totals else part]

    schedule.run(device, run, merge)
    return totals[0]


def _packed(job: Job, device: Device | None, box: Chunk, observed: HostTargets) -> Job:
    """The job over a box of the observed rows, in a table of their own. Needs `with device:`."""
    run = _as_run(job, box, observed)
    if run is not None:
        table = packing.pack(device, job.part(run).columns, box.shape, job.format)
    else:
        first, stop = box.first, box.first + box.size
        chosen = np.arange(first, stop) if observed.places is None else observed.places[first:stop]
        table = packing.pack(device, job.columns, job.shape, job.format, chosen)
    places = job.plan.in_order
    columns = packing.columns_of(table, box.shape, places)
    return job._replace(shape=box.shape, columns=columns, places=places, table=table)


def _as_run(job: Job, box: Chunk, observed: HostTargets) -> Chunk | None:
    """The same rows as a box of the job's, if they are neighbours there."""
    if len(job.shape) > 1 or observed.places is None:
        return None if len(job.shape) > 1 else box
    chosen = observed.places[box.slices]
    return Chunk((int(chosen[0]),), box.shape, 0) if (np.diff(chosen) == 1).all() else None


def _schedule(
    job: Job, device: Device | None, observed: HostTargets, work: Pass
) -> scheduling.Schedule:
    rows = observed.rows

    def need(shape: Shape, scratch: int) -> int:
        size, length = work.need(job._replace(shape=shape, scratch=scratch)), math.prod(shape)
        if observed.placed and length == rows:
            return size
        table = packing.bytes_for(len(job.columns), length, job.format)
        copies = 0
        if len(job.shape) == 1:
            columns = job.part(Chunk.at_origin((min(length, job.shape[0]),))).columns
            copies = transfer.bytes_for(device, columns, job.format.dtype)
        if len(job.shape) > 1 or observed.places is not None:
            copies = max(copies, packing.bytes_to_take(job.columns, length))
        return size + table + copies + targets.bytes_for(length, observed.targets)

    return scheduling.schedule(
        device,
        (rows,),
        need,
        job.budget,
        crosses=True,
        shared=interpreted.code_bytes(device, job) if device and work.interprets else 0,
        fewest_rows=PADDING,
    )
