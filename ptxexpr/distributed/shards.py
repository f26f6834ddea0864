"""A Dataset's rows on a Dask cluster: each chunk is a Dataset of its own, on one worker."""

import math
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

import dask
import numpy as np
from distributed import futures_of

from ptxexpr.cuda.interop import borrow
from ptxexpr.data.columns import is_dask
from ptxexpr.data.groups import Groups, host_labels
from ptxexpr.data.params import on_host
from ptxexpr.data.schema import Schema
from ptxexpr.data.store import ColumnStore
from ptxexpr.distributed import partitions
from ptxexpr.distributed.broadcast import Broadcast, preferring, run, workers_of
from ptxexpr.distributed.waiting import gather, require_a_worker, run_monitored, using_cluster
from ptxexpr.errors import ClusterError, DataError, PtxExprError
from ptxexpr.ops.machine import Format
from ptxexpr.util.chunks import Chunk
from ptxexpr.util.strided import Shape

_ROWS_CHECKED = 4096


class ChunkDataset(Protocol):
    """A `Dataset`, which unlike its store can be pickled when Dask moves it to another worker."""

    def _open(self) -> ColumnStore: ...


class Form(NamedTuple):
    """What all the chunks have in common."""

    labels: list[str | None] | None
    width: int
    format: Format


class Shard:
    """Holds one chunk, on a worker."""

    def __init__(
        self, make: Callable[..., ChunkDataset], first: int, shape: Shape, *arrays: Any
    ) -> None:
        try:
            self._dataset = make(*arrays[:-1], groups=arrays[-1])
        except PtxExprError as error:
            raise type(error)(f"in the chunk that begins at row {first}: {error}") from None
        if (store := self._dataset._open()).shape != shape:
            raise DataError(f"Dask gives the chunk at row {first} the shape {shape}, not its own")
        start = Chunk.at_origin((min(shape[0], _ROWS_CHECKED), *shape[1:]))
        parts = [on_host(start.of(column), "X") for column in store.columns()]
        self._checksum = 0
        for part in *parts, *store.host_targets, store.groups and store.groups.numbers:
            if part is not None:
                self._checksum = zlib.crc32(np.ascontiguousarray(part).data, self._checksum)

    def __sizeof__(self) -> int:
        """Count its host memory, which Dask weighs before it moves a task."""
        store = self._dataset._open()
        arrays = store.table and store.table.array, *store.host_targets
        return sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))

    def describe(self) -> tuple[Form, Schema, Shape | None, bool, int, Any]:
        schema = (store := self._dataset._open()).schema
        form = Form(schema.labels, store.width, store.format)
        labels = store.groups and store.groups.labels
        return form, schema, store.target_shape, store.table is None, self._checksum, labels

    def open(self, checksum: int) -> ChunkDataset:
        if checksum != self._checksum:
            raise ClusterError(
                "a lost chunk was computed again, and has other values than before; make the "
                "Dataset from a source that does not change"
            )
        return self._dataset


class Shards:
    """Refers to the chunks from the client. Dask computes one again if it is lost."""

    def __init__(
        self,
        client: Any,
        make: Callable[..., ChunkDataset],
        X: Any,
        y: object,
        weights: object,
        groups: object,
    ) -> None:
        sample = _off_device(X, "X"), _off_device(y, "y"), _off_device(weights, "weights")
        if not (groups is None or isinstance(groups, str) or is_dask(groups)):
            groups = host_labels(groups, "groups")
        with using_cluster(client):
            cut, *others = run_monitored(
                client, partial(partitions.partition_sample, *sample, groups)
            )
        self.client, self.rest = client, cut.rest
        self.key = object()  # stands for it in caches, which must not keep it alive
        self.starts = np.cumsum([0, *cut.lengths]) * math.prod(cut.rest)
        self.lengths = [int(length) for length in cut.lengths]
        chunks = [
            (partial(Shard, make, int(self.starts[i]), (length, *cut.rest)), *arrays)
            for i, (length, *arrays) in enumerate(
                zip(self.lengths, cut.parts, *others, strict=True)
            )
        ]
        with using_cluster(client):
            # Chunks that are on workers stay there. Others are dealt out in turn.
            described = self._place(chunks, [None] if futures_of(X) else workers_of(client))
        forms, schemas, targets, streamed, self._checksums, labels = zip(*described, strict=True)
        self.groups = None if groups is None else Groups.union(list(labels))
        full = int(np.argmax(self.lengths))
        self.form, self.schema, self.targets = forms[full], schemas[full], targets[full]
        self.streamed = any(streamed)
        for first, length, form in zip(self.starts, self.lengths, forms, strict=False):
            if length and form != self.form:
                raise DataError(
                    f"the chunk that begins at row {first} has other columns or another dtype "
                    "than the rest"
                )

    def _place(self, chunks: list[tuple[Any, ...]], workers: list[str | None]) -> list[Any]:
        """Make each chunk's `Shard` from its function and arguments; return their descriptions."""
        client, futures = self.client, dict[int, Any]()

        def submit(chosen: dict[int, str | None]) -> list[Any]:
            tasks = []
            for i, worker in chosen.items():
                with dask.annotate(**preferring(worker)):
                    tasks.append(dask.delayed(chunks[i][0])(*chunks[i][1:]))
            futures.update(zip(chosen, client.compute(tasks, optimize_graph=False), strict=True))
            return list(client.map(Shard.describe, [futures[i] for i in chosen], pure=False))

        dealt = [workers[i % len(workers)] for i in range(len(chunks))]
        described = gather(client, submit, dealt, had_workers=False)
        if any(workers):
            # From now on any worker may compute a lost chunk, also for a lazy result.
            unpinned = {future.key: None for future in futures.values()}
            client.sync(client.scheduler.set_restrictions, worker=unpinned)
        self._futures = list(futures.values())
        return described

    def datasets(self) -> list[Any]:
        """Return each chunk's Dataset as a `Delayed`, unless the cluster has lost its workers."""
        with using_cluster(self.client):
            require_a_worker(self.client)
        pairs = zip(self._futures, self._checksums, strict=True)
        return [dask.delayed(Shard.open)(future, checksum) for future, checksum in pairs]

    def ask(
        self, function: Callable[..., Any], shared: Broadcast | None, each: Mapping[int, object]
    ) -> list[Any]:
        """Return `function(store, shared, each[chunk])` for those chunks, in their order.

        A worker gets one task for all of its chunks. So it is never behind with its tasks, which
        is when Dask would hand one, and its chunks, to another.
        """

        def submit(chosen: dict[int, str | None]) -> list[Any]:
            tasks = []
            for group, worker in chosen.items():
                chunks = groups[workers[group]]
                call = partial(_answer, function, [(self._checksums[i], each[i]) for i in chunks])
                held = shared and shared.on(worker), *(self._futures[chunk] for chunk in chunks)
                tasks.append(run(self.client, worker, call, *held))
            return tasks

        with using_cluster(self.client):
            workers = list(groups := self._by_worker(list(each)))
            results = gather(self.client, submit, workers, had_workers=True)
        answers: dict[int, Any] = {}
        for chunks, own in zip(groups.values(), results, strict=True):
            answers.update(zip(chunks, own, strict=True))
        return [answers[chunk] for chunk in each]

    def _by_worker(self, chunks: list[int]) -> dict[str | None, list[int]]:
        """Group the chunks by a worker that holds them, once any lost ones are computed again."""
        client, futures = self.client, [self._futures[chunk] for chunk in chunks]
        holders, groups = client.who_has(futures), dict[str | None, list[int]]()
        if lost := [future for future in futures if not holders.get(future.key)]:
            arrived = client.map(bool, lost, pure=False)
            gather(client, lambda _: arrived, [None] * len(lost), had_workers=True)
            holders = client.who_has(futures)
        for chunk, future in zip(chunks, futures, strict=True):
            worker = min(holders.get(future.key) or [None], key=lambda w: len(groups.get(w, ())))
            groups.setdefault(worker, []).append(chunk)
        return groups


def _off_device(value: Any, label: str) -> Any:
    """Copy any GPU arrays to the host, which must be done on the thread whose stream fills them."""
    if isinstance(value, Mapping):
        return {key: _off_device(entry, f"column {key!r}") for key, entry in value.items()}
    view = None if is_dask(value) else borrow(value, label)
    return value if view is None else on_host(view, label)


def _answer(
    function: Callable[..., Any], each: list[tuple[int, object]], shared: object, *shards: Shard
) -> list[Any]:
    pairs = zip(shards, each, strict=True)
    return [function(shard.open(checksum)._open(), shared, own) for shard, (checksum, own) in pairs]
