"""Repeats a launch for device data that is laid out as an earlier call's was.

Binding and checking take longer than a kernel does on ten million rows, and what they decide
depends only on the data's key. So a call whose key was seen before needs just its addresses and
parameters. Anything out of the ordinary has no key, and takes the full path every time.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends.chunked_store import is_direct
from ptxexpr.backends.gpu import compiled
from ptxexpr.backends.gpu.engine_choice import was_compiled
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.interop import GETTERS, Loan, lender
from ptxexpr.cuda.memory import CuPtr
from ptxexpr.errors import PtxExprError
from ptxexpr.options import Engine, name_of
from ptxexpr.ptx.access_layout import VECTOR_BYTES
from ptxexpr.runtime.job import Job
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.scalars import to_float
from ptxexpr.util.strided import Array, View, dense_strides, extent, with_leading_axis

_MOST_KEYS = 32
_SCALARS = frozenset({float, int, np.float32, np.float64})
_TABLE, _OUT = object(), object()  # in place of a name


class Inputs(NamedTuple):
    key: Hashable
    # For each entry of the data, then for `out`, then for each of `params`:
    names: list[object]
    values: list[Any]  # an array's address, or a scalar
    loans: list[Loan]  # of those that are arrays in use


class _Last(NamedTuple):
    """A call that went by its `_quick_key`, on the same arrays as the one before."""

    objects: Hashable
    key: Hashable
    shortcut: _Shortcut
    pointers: list[int]
    watches: list[object]


class Shortcuts:
    """Those of one formula. From the slowest to read, a key is a survey's, a quick one, or ids."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = frozenset(names)
        self._known: FifoCache[Hashable, _Shortcut] = FifoCache(_MOST_KEYS)
        self._objects: Hashable = None  # of the latest call
        self._last: _Last | None = None

    def run(
        self, data: object, params: Mapping[str, object], out: object
    ) -> tuple[Any, Inputs | None]:
        """The call's result, if it is a repeat; or else its inputs to `learn`, if it has a key."""
        entries = data if type(data) is dict else {_TABLE: data}
        if out is not None:
            entries = {**entries, _OUT: out}
        numbers = [*params.values()] if params else ()
        if numbers and not _SCALARS.issuperset(map(type, numbers)):
            return None, None

        arrays = [*entries.values()]
        objects, last = (*map(id, arrays), *params), self._last
        if last and last.objects == objects and out is None:
            # The same arrays are the same memory, which is safe to read. Whether they are also to
            # be read in the same way is checked while the kernel runs.
            call = entries, arrays, params
            result = last.shortcut.launch(last.pointers, [*arrays, *numbers], None, last.key, call)
            if result is not None:
                return result, None
            self._last = None

        quick = None
        if len(kinds := {*map(type, arrays)}) == 1 and (getters := GETTERS.get(kinds.pop())):
            addresses = [*map(getters.address, arrays)]
            if not math.gcd(*addresses) % VECTOR_BYTES:
                quick = _quick_key(entries, arrays, params)
                if shortcut := self._known.get(quick):
                    if objects == self._objects and out is None:
                        pointers, watches = shortcut.pointers(addresses), self._watch(arrays)
                        self._last = _Last(objects, quick, shortcut, pointers, watches)
                    self._objects = objects
                    return shortcut.run([*addresses, *numbers], out), None

        inputs = self._survey(entries, params)
        if not (inputs and (shortcut := self._known.get(inputs.key))):
            return None, inputs
        if quick and (_TABLE in entries or not any(form[2] for _, form, _ in inputs.loans)):
            self._known.put(quick, shortcut)
        return shortcut.run(inputs.values, out), None

    def learn(
        self, inputs: Inputs, device: Device, job: Job, engine: Engine, result: Array
    ) -> None:
        """From a call, if a formula's kernel ran it straight from its columns into `result`."""
        columns = [column for column in job.columns if isinstance(column, View)]
        if not (columns and isinstance(result, View)) or 0 in job.shape:
            return
        if was_compiled(job, engine) and is_direct(with_leading_axis(result), columns):
            self._known.put(inputs.key, _Shortcut(device, job, columns, result, inputs))

    def _watch(self, arrays: list[Any]) -> list[object]:
        """Once one of them is gone, its id may be another's."""
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if shortcuts := owner():
                shortcuts._last = None

        return [weakref.ref(array, forget) for array in arrays]

    def _survey(self, entries: dict[Any, Any], params: Mapping[str, object]) -> Inputs | None:
        key: list[object] = []
        names, values, loans = [], [], []
        for name, value in entries.items():
            if type(name) is not str and name is not _TABLE and name is not _OUT:
                name = name_of(name)
            if (kind := type(value)) in _SCALARS:
                key += name, kind
            elif name in self._names or name is _TABLE or name is _OUT:
                try:
                    loan = lender(kind)(value, "")
                except PtxExprError:  # for the full path to raise, with the column's name
                    return None
                if loan is None:
                    return None
                value, form, _ = loan
                # Strided arrays may be columns of one table, which a kernel then loads together.
                key += name, form, value if form[2] and name is not _TABLE else value % VECTOR_BYTES
                loans.append(loan)
            elif isinstance(shape := getattr(value, "shape", None), tuple):
                key += name, shape
            else:
                return None
            names.append(name)
            values.append(value)
        return Inputs((*key, None, *params), [*names, *params], [*values, *params.values()], loans)


def _quick_key(entries: Iterable[object], arrays: list[Any], params: Iterable[str]) -> Hashable:
    """A second key, which is sooner read, for aligned arrays of one type that has `Getters`."""
    kind: Any = type(arrays[0])
    return kind, *entries, *map(GETTERS[kind].form, arrays), *params


class _Shortcut:
    def __init__(
        self, device: Device, job: Job, columns: Sequence[View], result: View, inputs: Inputs
    ) -> None:
        program, dtype = job.plan.program, job.format.dtype
        places = {name: place for place, name in enumerate(inputs.names)}
        self._device, self._dtype, self._count = device, dtype, math.prod(job.shape)
        self._result = dtype, job.shape, dense_strides(job.shape, dtype.itemsize), device.ordinal
        self._waits = {wait for _, (*_, wait), _ in inputs.loans if wait}
        self._parameters = [places[name] for name in program.parameters]
        self._out = places.get(_OUT, -1)
        # Where each column is: its offset from an input's address, and its extent from there.
        offsets: list[tuple[int, int]] = []
        self._extents: list[tuple[int, int, int]] = []
        for name, column in zip(program.variables, columns, strict=True):
            place = places[_TABLE if _TABLE in places else name]
            start, (low, high) = inputs.values[place], extent(column)
            offsets.append((place, column.address - start))
            self._extents.append((place, low - start, high - start))
        with device:
            self._launch = compiled.Launch(device, job, [*columns, result])
        self._pointers = [offsets[column] for column in self._launch.loaded]

    def pointers(self, values: Sequence[Any]) -> list[int]:
        return [values[place] + offset for place, offset in self._pointers]

    def run(self, values: Sequence[Any], out: object) -> Any:
        """The call's result; or None, with nothing done, if `out` may overlap a column."""
        if out is not None:
            start = values[self._out]
            stop = start + self._count * self._dtype.itemsize
            for place, low, high in self._extents:
                if values[place] + low < stop and start < values[place] + high:
                    return None
        return self.launch(self.pointers(values), values, out)

    def launch(
        self,
        pointers: list[int],
        values: Sequence[Any],
        out: object,
        key: Hashable = None,
        call: Any = None,
    ) -> Any:
        """The call's result; or None if it is given a quick `key` that `call` turns out to lack."""
        device = self._device
        parameters = [to_float(values[i]) for i in self._parameters] if self._parameters else ()
        for wait in self._waits:
            wait(device.ordinal)
        with device:
            if out is None:
                pointer = CuPtr(device, self._dtype, self._count)
            start = pointer._address if out is None else values[self._out]
            self._launch.start(pointers, start, parameters)
            try:  # while the kernel runs
                if key and _quick_key(*call) != key:
                    return None
                return DeviceArray(View(start, *self._result, pointer)) if out is None else out
            finally:
                device.synchronize()
