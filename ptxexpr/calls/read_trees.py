"""Makes a forest from a caller's arrays, by one loop on the host or one launch on a GPU."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends import forests, transfer
from ptxexpr.backends.cpu.backend import CPU
from ptxexpr.backends.gpu import device_loop, gather
from ptxexpr.backends.gpu.backend import GpuBackend
from ptxexpr.backends.gpu.device_program import round_up
from ptxexpr.backends.selection import choose_backend
from ptxexpr.cuda import discovery, mapped, streams
from ptxexpr.cuda.interop import reader_for, take_loans, view_of
from ptxexpr.cuda.memory import allocate
from ptxexpr.data.columns import to_column
from ptxexpr.errors import DataError
from ptxexpr.frontend import check_prefix, check_tokens
from ptxexpr.frontend.check_prefix import Given, Rules
from ptxexpr.ir.program import MAX_NODES
from ptxexpr.ir.trees import Counts, Forest, Grammar, Trees
from ptxexpr.options import DeviceSpec
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.strided import Array, View, address_of, addresses

_SINGLE, _DOUBLE, _INT16, _INT32 = map(np.dtype, ("f4", "f8", "i2", "i4"))
# The types that a loop loads exactly on either back end.
_LOADED = frozenset(map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "f4", "f8")))
_WIDEST = 8  # bytes of an element, and so the most alignment that one needs
_ANY_GPU = DeviceSpec("cuda")


class Encoding(NamedTuple):
    """Describes one way to write trees as arrays of codes, values and lengths."""

    labels: tuple[str, str, str]
    check_shapes: Callable[[Array, Array, Array], None]
    check_one: Callable[..., None]  # a loop that calls `check_prefix.check_tree`
    # Token ids have no lengths, and stand in for them. Their vocabulary's numbers are float64.
    is_tokens: bool = False


PREFIX = Encoding(("codes", "values", "lengths"), check_prefix.check_shapes, check_prefix.check_one)
TOKENS = {
    order: Encoding(("ids", "values", "ids"), check_tokens.check_shapes, loop, is_tokens=True)
    for order, loop in check_tokens.LOOPS.items()
}


class _Launch(NamedTuple):
    """Checks arrays of one form on a GPU."""

    backend: GpuBackend
    queue: Callable[..., None]  # takes the addresses of all the loop's arrays
    table: View
    form: tuple[int, int, np.dtype[Any]]  # of the trees: their count, width and dtype
    report: np.dtype[Any] | None  # the type of the `Counts`, if the host is to wait for them

    def run(self, given: Sequence[int], grammar: Grammar) -> Forest:
        """Check the arrays at these addresses. It needs `with backend:`."""
        backend, queue, table, form, dtype = self
        trees = forests.allocate(backend, *form)
        streams.use(table)
        if dtype is None:
            queue(*given, table.address, *addresses(trees), 0)
            return forests.adopt(trees, grammar)
        shape, received = (2, form[0]), None
        if 2 * form[0] * dtype.itemsize <= mapped.MAX_BYTES:
            with contextlib.suppress(MemoryError):  # as nothing can be pinned
                report, received = mapped.scratch(backend.device, shape, dtype)
        if received is None:
            report = allocate(backend.device, shape, dtype)
        queue(*given, table.address, *addresses(trees), report.address)
        if received is None:
            counts = transfer.to_host(report)
        else:
            backend.synchronize()
            counts = received.copy()
        return forests.adopt(trees, grammar, Counts(counts[0], counts[1]))


# By the form of the loop's arguments; and by that of a caller's arrays, if they are read in place.
_launches: FifoCache[tuple[object, ...], _Launch] = FifoCache(64)


def read(
    encoding: Encoding,
    given: tuple[object, object, object],
    rules: Rules,
    asked: DeviceSpec | None,
    stream: object,
    strict: bool,
) -> Forest:
    """Check and copy the arrays. If `strict`, wait, and raise the first malformed tree's error."""
    with streams.using(stream, wait=strict):
        (codes, values, lengths), labels = given, encoding.labels
        loans = (
            (a := reader_for(type(codes))(codes, labels[0])),
            (b := reader_for(type(values))(values, labels[1])),
            (c := reader_for(type(lengths))(lengths, labels[2])),
        )
        key = launch = None
        if a and b and c:
            forms = a[1], b[1], c[1], a[0] % _WIDEST, b[0] % _WIDEST, c[0] % _WIDEST
            launch = _launches.get(key := (discovery.SYSTEM, encoding, rules, asked, strict, forms))
            if launch:
                take_loans(loans, {a[1][-1], b[1][-1], c[1][-1]}, launch.table.device)
                with launch.backend:
                    forest = launch.run((a[0], b[0], c[0]), rules.grammar)
        if not launch:
            read: dict[int, Array] = {}
            for array, loan, label in zip(given, loans, labels, strict=True):
                if id(array) not in read:
                    read[id(array)] = to_column(view_of(loan, label) if loan else array, label)
            arrays = [read[id(array)] for array in given]
            encoding.check_shapes(*arrays)
            with (backend := backend_for(arrays, asked, stream)):
                forest = _check(backend, encoding, arrays, rules, strict, key)
        counts = forest.counts if strict and forest.count else None
        if counts and counts.numbers.item(counts.numbers.argmin()) < 0:  # faster than `min`
            _raise_first(forests.outline(forest))
    return forest


def _raise_first(trees: Trees) -> None:
    first = int((trees.numbers < 0).argmax())
    error = check_prefix.explain(trees.numbers.item(first), *trees.details[first].tolist())
    raise type(error)(f"formula {first}: {error}")


def backend_for(arrays: list[Array], asked: DeviceSpec | None, stream: object) -> LocalBackend:
    """Choose the GPU that has any of the arrays or is named, and else the host."""
    ordinals = {array.device for array in arrays if isinstance(array, View)}
    if len(ordinals) > 1 and not (asked and asked.kind == "cpu"):
        listed = " and ".join(f"cuda:{ordinal}" for ordinal in sorted(ordinals))
        raise DataError(f"the arrays are on {listed}; copy them to one GPU")
    if not ordinals and asked is None and stream is None:
        return CPU
    return choose_backend(asked or _ANY_GPU, min(ordinals, default=None))


def _check(
    backend: LocalBackend,
    encoding: Encoding,
    arrays: list[Array],
    rules: Rules,
    strict: bool,
    key: tuple[object, ...] | None,
) -> Forest:
    on_host = backend.ordinal is None
    codes, values, lengths = _each_once(transfer.to_host, arrays) if on_host else arrays
    is_single = values.dtype == _SINGLE and not encoding.is_tokens
    (count, max_len), dtype = codes.shape, _SINGLE if is_single else _DOUBLE
    width, integral = min(max_len, MAX_NODES), values.dtype.kind != "f"
    if not (encoding.is_tokens or isinstance(lengths, View)):
        lengths = lengths[:, None] if lengths.ndim == 1 else lengths[:, :1]
        needed = min(round_up(int(lengths.max(initial=1))), width)
        if 2 * needed < max_len:
            codes, values = (a if isinstance(a, View) else _cut(a, needed) for a in (codes, values))
        if on_host or strict:  # else the width gives shapes, which must not follow the contents
            width = needed
    form = count, max(width, 1), dtype
    if not count:
        counts = Counts(*np.empty((2, 0), _INT32)) if strict else None
        return forests.adopt(forests.allocate(backend, *form), rules.grammar, counts)
    matrices = _each_once(lambda array: matrix_on(array, backend), [codes, values, lengths])
    table = forests.table_on(rules.table, backend)
    inputs = Given(
        matrices[0],
        matrices[1],
        matrices[2],
        table,
        rules.columns,
        min(max_len, 2**31 - 1),
        integral,
    )
    if not (isinstance(backend, GpuBackend) and isinstance(table, View)):
        trees = forests.allocate(backend, *form)
        arguments = inputs, trees, nothing(backend, _INT16)
        forests.for_each_tree(backend, encoding.check_one, (count, width), *arguments)
        return forests.adopt(trees, rules.grammar)

    layouts = [(matrix.dtype, matrix.strides) for matrix in matrices]
    bound = backend.device, encoding, rules, max_len, integral, form, strict, *layouts
    if (launch := _launches.get(bound)) is None:
        narrow = _INT16 if width < 2**15 else _INT32
        shape, strides = (2 * strict, count), (count * narrow.itemsize, 0)
        report = View(0, narrow, shape, strides, table.device, None)
        arguments = inputs, forests.carve(report, *form), report  # whose addresses come later
        queue = device_loop.light(backend.device, encoding.check_one).bind(count, *arguments)
        _launches.put(
            bound, launch := _Launch(backend, queue, table, form, narrow if strict else None)
        )
    addresses = [*map(address_of, matrices)]
    if key and addresses == [*map(address_of, arrays)]:
        _launches.put(key, launch)
    return launch.run(addresses, rules.grammar)


def _each_once(convert: Callable[[Array], Any], arrays: list[Array]) -> list[Any]:
    """Convert the arrays, with one copy of any that is given twice."""
    converted = {key: convert(array) for key, array in {id(a): a for a in arrays}.items()}
    return [converted[id(array)] for array in arrays]


def _cut(array: Any, width: int) -> Any:
    return array[:, :width]


def nothing(backend: LocalBackend, dtype: np.dtype[Any]) -> Array:
    """Return an empty matrix, for an argument that a loop is to go without."""
    if backend.ordinal is None:
        return np.empty((0, 0), dtype)
    return View(0, dtype, (0, 0), (0, 0), backend.ordinal, None)


def matrix_on(array: Array, backend: LocalBackend) -> Array:
    """Return a matrix, or a vector as one column, in a form that a back end's loops can read.

    That is the same memory if they can, and else a dense copy, in float64 if need be.
    """
    if not (isinstance(array, View) and array.device == backend.ordinal):
        host = transfer.to_host(array)
        native = host.dtype.newbyteorder("=")
        host = np.require(host, native if native in _LOADED else _DOUBLE, ["C", "A"])
        return backend.upload(host[:, None] if host.ndim == 1 else host)[0]
    if len(array.shape) == 1:
        array = array._replace(shape=(*array.shape, 1), strides=(*array.strides, 0))
    (rows, columns), (pitch, step), dtype = array.shape, array.strides, array.dtype
    if dtype in _LOADED and abs(pitch) < 2**31 and (columns < 2 or step == dtype.itemsize):
        return array
    return gather.stack(discovery.SYSTEM.device(array.device), [array], rows)
