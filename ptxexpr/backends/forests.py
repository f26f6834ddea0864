"""Allocates a forest's arrays as one block, and copies that between the host and the GPUs."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda import copies, discovery, mapped, streams
from ptxexpr.cuda.device import Device
from ptxexpr.errors import PtxExprError, host_memory
from ptxexpr.ir.trees import Counts, Forest, Grammar, Trees
from ptxexpr.jit.loops import Loop
from ptxexpr.jit.thread_pool import thread_count
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.util import forks
from ptxexpr.util.strided import Array, Shape, View, dense_strides, new_view
from ptxexpr.util.tuning import TUNING

_BYTE, _INT32, _DOUBLE = map(np.dtype, ("u1", "i4", "f8"))
_ALIGNMENT = 128  # bytes, a cache line
_LIGHTER_THAN_A_PASS = 2  # times, for each node of the padded rows
_ON_HOST, _OUTLINE = None, "outline"  # keys of derived `Trees`, as is the ordinal of a copy's GPU

_on_gpus: "weakref.WeakSet[Forest]" = weakref.WeakSet()


@functools.lru_cache(maxsize=64)
def _layout(
    count: int, width: int, dtype: np.dtype[Any]
) -> tuple[int, list[tuple[int, np.dtype[Any], Shape, Shape]]]:
    """Return a block's size, and each array's offset, dtype, shape and strides.

    The arrays are in the order of `Trees`, and lie in the reverse of that.
    """
    size, arrays, nodes, trees = 0, [], (count, width), (count,)
    specs = (nodes, _BYTE), (nodes, dtype), (trees, _INT32), (trees, _INT32), ((count, 4), _DOUBLE)
    for shape, element in reversed(specs):
        strides = dense_strides(shape, element.itemsize)
        arrays.append((size, element, shape, strides))
        size += -(-count * strides[0] // _ALIGNMENT) * _ALIGNMENT
    return size, arrays[::-1]


def carve(block: Array, count: int, width: int, dtype: np.dtype[Any]) -> Trees:
    """View a block of bytes as trees whose values are of this dtype."""
    arrays = _layout(count, width, dtype)[1]
    if isinstance(block, View):
        start, _, _, _, device, owner, _ = block
        views = [new_view((start + at, a, b, c, device, owner, True)) for at, a, b, c in arrays]
        return Trees._make(views)
    return Trees(*[np.ndarray(shape, element, block, at) for at, element, shape, _ in arrays])


def allocate(backend: LocalBackend, count: int, width: int, dtype: np.dtype[Any]) -> Trees:
    """Allocate trees whose values are of this dtype. It needs `with backend:`."""
    return carve(backend.empty((_layout(count, width, dtype)[0],), _BYTE), count, width, dtype)


def adopt(trees: Trees, grammar: Grammar, counts: Counts | None = None) -> Forest:
    """Make a forest of trees from `allocate`, which a forked child will have too."""
    forest = Forest(trees, grammar, counts)
    if forest.ordinal is not None:
        forest.replayed = streams.is_capturing()
        _on_gpus.add(forest)
    return forest


def on(forest: Forest, backend: LocalBackend) -> Trees:
    """Return the trees in a back end's memory, ready for the current call's loops.

    Trees that are elsewhere are copied once, which waits if they are on a GPU.
    """
    if (ordinal := backend.ordinal) is None:
        return on_host(forest)
    trees: Trees | None = forest.trees
    if forest.ordinal != ordinal and (trees := forest.derived.of(Trees).get(ordinal)) is None:
        host = on_host(forest)
        block = _upload(discovery.SYSTEM.device(ordinal), host.codes.base)
        trees = carve(block, forest.count, forest.width, host.values.dtype)
        forest.derived.of(Trees)[ordinal] = trees
    assert trees is not None
    streams.use(trees.codes)
    return trees


def for_each_tree(
    backend: LocalBackend, function: Callable[..., None], shape: Shape, *arguments: object
) -> None:
    """Queue `function(tree, *arguments)`, which does little for each of (trees, width) nodes."""
    count, width = shape
    if count and backend.ordinal is not None:
        backend.parallel_for(function, count, *arguments)()
    elif count:
        worthwhile = count * width // (_LIGHTER_THAN_A_PASS * TUNING.nodes_per_thread)
        parts = max(min(worthwhile, count, thread_count()), 1)
        cuts = [count * part // parts for part in range(parts + 1)]
        Loop(function).over_ranges(list(pairwise(cuts)), *arguments)


def table_on(table: NDArray[Any], backend: LocalBackend) -> Array:
    """Return a small table, which many calls share, in a back end's memory."""
    if backend.ordinal is None:
        return table
    device = discovery.SYSTEM.device(backend.ordinal)
    streams.use(view := _uploaded(device, table.tobytes(), table.dtype, table.shape))
    return view


def kept_on(table: NDArray[Any], backend: LocalBackend) -> Array:
    """Do as `table_on` for a table of any size, which the caller keeps and later `streams.use`s."""
    if backend.ordinal is None:
        return table
    streams.use(view := _upload(discovery.SYSTEM.device(backend.ordinal), table))
    return view


@functools.lru_cache(maxsize=256)
def _uploaded(device: Device, data: bytes, dtype: np.dtype[Any], shape: Shape) -> View:
    return _upload(device, np.ndarray(shape, dtype, data))


def _upload(device: Device, array: NDArray[Any]) -> View:
    """Upload with no wait, so that `streams.use` orders any reader. A graph only reads it."""
    call = streams.detached(device) if streams.is_capturing() else streams.using(None, wait=False)
    with call, device:
        return copies.to_device(device, array)


def on_host(forest: Forest) -> Trees:
    """Return the trees on the host, after a wait if they are on a GPU."""
    return _fetch(forest, _ON_HOST)


def outline(forest: Forest) -> Trees:
    """Do as `on_host`, but only for the sizes, the numbers and the details."""
    return forest.derived.of(Trees).get(_ON_HOST) or _fetch(forest, _OUTLINE)


def _fetch(forest: Forest, key: object) -> Trees:
    if forest.ordinal is None:
        return forest.trees
    if (trees := forest.derived.of(Trees).get(key)) is None:
        trees = _download(forest, key)
        with (device := discovery.SYSTEM.device(forest.ordinal)):
            mapped.raise_fault(device)
    return trees


def _download(forest: Forest, key: object) -> Trees:
    codes, values, _, _, details = forest.trees
    size, _ = _layout(forest.count, forest.width, values.dtype)
    with host_memory(), (device := discovery.SYSTEM.device(codes.device)):
        streams.use(codes)
        block = np.empty(size, _BYTE)
        stop = values.address - details.address if key == _OUTLINE else size
        copies.download(device, details.address, block[:stop])
    trees = forest.derived.of(Trees)[key] = carve(block, forest.count, forest.width, values.dtype)
    return trees


def _download_all() -> None:
    """Bring every forest to the host, as a forked child cannot use the GPU."""
    for forest in list(_on_gpus):
        if forest.replayed or _ON_HOST not in forest.derived.of(Trees):
            with contextlib.suppress(PtxExprError):
                _download(forest, _ON_HOST)


def _leave_gpus() -> None:
    for forest in list(_on_gpus):
        if trees := forest.derived.of(Trees).get(_ON_HOST):
            forest.trees, forest.ordinal, forest.replayed = trees, None, False
            forest.counts = Counts(trees.sizes, trees.numbers)
    _on_gpus.clear()


forks.before(_download_all)
forks.in_child(_leave_gpus)
