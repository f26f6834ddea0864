"""Makes a forest from a caller's arrays, by one loop on the host or one launch on a GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends import forests, transfer
from ptxexpr.backends.cpu.backend import CPU
from ptxexpr.backends.gpu import gather
from ptxexpr.backends.gpu.device_program import round_up
from ptxexpr.backends.selection import choose_backend
from ptxexpr.cuda import discovery, mapped, streams
from ptxexpr.data.columns import to_column
from ptxexpr.errors import DataError, host_memory
from ptxexpr.frontend import check_prefix
from ptxexpr.frontend.check_prefix import Given, Rules
from ptxexpr.ir.program import MAX_NODES
from ptxexpr.ir.trees import Counts, Forest
from ptxexpr.options import DeviceSpec
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.util.strided import Array, View

_SINGLE, _DOUBLE, _INT16, _INT32 = map(np.dtype, ("f4", "f8", "i2", "i4"))
# The types that a loop loads exactly on either back end.
_LOADED = frozenset(map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "f4", "f8")))
_ANY_GPU = DeviceSpec("cuda")


class Encoding(NamedTuple):
    """Describes one way to write trees as arrays of codes, values and lengths."""

    labels: tuple[str, str, str]
    check_shapes: Callable[[Array, Array, Array], None]
    check_one: Callable[..., None]  # a loop that calls `check_prefix.check_tree`


PREFIX = Encoding(("codes", "values", "lengths"), check_prefix.check_shapes, check_prefix.check_one)


def read(
    encoding: Encoding,
    given: tuple[object, object, object],
    rules: Rules,
    asked: DeviceSpec | None,
    stream: object,
    *,
    strict: bool,
) -> Forest:
    """Check and copy the arrays. If `strict`, wait, and raise the first malformed tree's error."""
    with host_memory(), streams.using(stream, wait=strict):
        arrays = list(map(to_column, given, encoding.labels))
        encoding.check_shapes(*arrays)
        with (backend := _choose_backend(arrays, asked, stream)):
            forest = _check(backend, encoding, arrays, rules, strict)
        if strict and forest.counts and forest.counts.numbers.min(initial=0) < 0:
            first, trees = int((forest.counts.numbers < 0).argmax()), forests.outline(forest)
            error = check_prefix.explain(trees.numbers.item(first), *trees.details[first].tolist())
            raise type(error)(f"formula {first}: {error}")
    return forest


def _choose_backend(arrays: list[Array], asked: DeviceSpec | None, stream: object) -> LocalBackend:
    ordinals = {array.device for array in arrays if isinstance(array, View)}
    if len(ordinals) > 1 and not (asked and asked.kind == "cpu"):
        listed = " and ".join(f"cuda:{ordinal}" for ordinal in sorted(ordinals))
        raise DataError(f"the arrays are on {listed}; copy them to one GPU")
    if not ordinals and asked is None and stream is None:
        return CPU
    return choose_backend(asked or _ANY_GPU, min(ordinals, default=None))


def _check(
    backend: LocalBackend, encoding: Encoding, arrays: list[Array], rules: Rules, strict: bool
) -> Forest:
    on_host = backend.ordinal is None
    codes, values, lengths = map(transfer.to_host, arrays) if on_host else arrays
    (count, max_len), dtype = codes.shape, _SINGLE if values.dtype == _SINGLE else _DOUBLE
    width, integral = min(max_len, MAX_NODES), values.dtype.kind != "f"
    if not isinstance(lengths, View):
        lengths = lengths[:, None] if lengths.ndim == 1 else lengths[:, :1]
        needed = min(round_up(int(lengths.max(initial=1))), width)
        if 2 * needed < max_len:
            codes, values = (a if isinstance(a, View) else _cut(a, needed) for a in (codes, values))
        if on_host or strict:  # else the width gives shapes, which must not follow the contents
            width = needed
    trees = forests.allocate(backend, count, max(width, 1), dtype)
    report, received = (
        _report(backend, count, width) if strict else (nothing(backend, _INT16), None)
    )
    if count:
        matrices = [matrix_on(array, backend) for array in (codes, values, lengths)]
        table = forests.table_on(rules.table, backend)
        inputs = Given(*matrices, table, rules.columns, min(max_len, 2**31 - 1), integral)
        backend.parallel_for(encoding.check_one, count, inputs, trees, report)()
    if on_host or not strict:
        return forests.adopt(trees, rules.grammar)
    if received is None:
        received = transfer.to_host(report)
    backend.synchronize()
    return forests.adopt(trees, rules.grammar, Counts(*received.copy()))


def _cut(array: Any, width: int) -> Any:
    return array[:, :width]


def nothing(backend: LocalBackend, dtype: np.dtype[Any]) -> Array:
    """Return an empty matrix, for an argument that a loop is to go without."""
    if backend.ordinal is None:
        return np.empty((0, 0), dtype)
    return View(0, dtype, (0, 0), (0, 0), backend.ordinal, None)


def _report(backend: LocalBackend, count: int, width: int) -> tuple[Array, Any]:
    """Return where a GPU is to write the `Counts`, and the host's view of that if it has one."""
    if backend.ordinal is None:
        return nothing(backend, _INT16), None
    dtype = _INT16 if width < 2**15 else _INT32
    if 2 * count * dtype.itemsize > mapped.MAX_BYTES:
        return backend.empty((2, count), dtype), None
    return mapped.scratch(discovery.SYSTEM.device(backend.ordinal), (2, count), dtype)


def matrix_on(array: Array, backend: LocalBackend) -> Array:
    """Return a matrix, or a vector as one column, in a form that a back end's loops can read.

    That is the same memory if they can, and else a dense copy, in float64 if need be.
    """
    if not (isinstance(array, View) and array.device == backend.ordinal):
        host = transfer.to_host(array)
        native = host.dtype.newbyteorder("=")
        host = np.require(host, native if native in _LOADED else _DOUBLE, ["C", "A"])
        return backend.upload(host[:, None] if host.ndim == 1 else host)[0]
    address, dtype, shape, strides, *rest = array
    if len(shape) == 1:
        array = View(address, dtype, shape := (*shape, 1), strides := (*strides, 0), *rest)
    if (
        dtype in _LOADED
        and abs(strides[0]) < 2**31
        and (shape[1] < 2 or strides[1] == dtype.itemsize)
    ):
        return array
    return gather.stack(discovery.SYSTEM.device(array.device), [array], shape[0])
