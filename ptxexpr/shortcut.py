"""Repeats a launch for device data that is laid out as an earlier call's was.

Binding and checking take longer than a kernel does on ten million rows, and what they decide
depends only on the data's key. So a call whose key was seen before needs just its addresses and
parameters. Anything out of the ordinary has no key, and takes the full path every time.
"""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.cuda.array import DeviceArray
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.interop import GETTERS, Loan, lender
from ptxexpr.cuda.memory import CuPtr
from ptxexpr.engines import compiled
from ptxexpr.engines.choice import was_compiled
from ptxexpr.engines.job import Job
from ptxexpr.engines.predictions import is_direct
from ptxexpr.errors import PtxExprError
from ptxexpr.options import Engine, name_of
from ptxexpr.ptx.layout import VECTOR_BYTES
from ptxexpr.recent import Recent
from ptxexpr.scalars import to_float
from ptxexpr.strided import Array, View, as_one_line, dense_strides, extent

_MOST_KEYS = 32
_SCALARS = frozenset({float, int, np.float32, np.float64})
_TABLE, _OUT = object(), object()  # in place of a name


class Inputs(NamedTuple):
    key: Hashable
    # For each entry of the data, then for `out`, then for each of `params`:
    names: list[object]
    values: list[Any]  # an array's address, or a scalar
    loans: list[Loan]  # of those that are arrays in use


class Shortcuts:
    """Those of one formula."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = frozenset(names)
        self._known: Recent[Hashable, _Shortcut] = Recent(_MOST_KEYS)

    def run(
        self, data: object, params: Mapping[str, object], out: object
    ) -> tuple[Any, Inputs | None]:
        """The call's result, if it is a repeat; or else its inputs to `learn`, if it has a key."""
        entries = data if type(data) is dict else {_TABLE: data}
        if out is not None:
            entries = {**entries, _OUT: out}
        if params and not _SCALARS.issuperset(map(type, params.values())):
            return None, None

        # Aligned arrays of one type with `GETTERS` have a second key, which is sooner read.
        arrays, quick = [*entries.values()], None
        if len(kinds := {*map(type, arrays)}) == 1 and (
            getters := GETTERS.get(kind := kinds.pop())
        ):
            values: list[Any] = [*map(getters[0], arrays)]
            if not math.gcd(*values) % VECTOR_BYTES:
                quick = kind, *entries, *map(getters[1], arrays), *params
                if shortcut := self._known.get(quick):
                    values += params.values()
                    return shortcut.run(values, out), None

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
        if was_compiled(job, engine) and is_direct(as_one_line(result), columns):
            self._known.put(inputs.key, _Shortcut(device, job, columns, result, inputs))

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

    def run(self, values: Sequence[Any], out: object) -> Any:
        """The call's result; or None, with nothing done, if `out` may overlap a column."""
        device = self._device
        if out is not None:
            start = values[self._out]
            stop = start + self._count * self._dtype.itemsize
            for place, low, high in self._extents:
                if values[place] + low < stop and start < values[place] + high:
                    return None
        pointers = [values[place] + offset for place, offset in self._pointers]
        parameters = [to_float(values[i]) for i in self._parameters] if self._parameters else ()
        for wait in self._waits:
            wait(device.ordinal)
        with device:
            if out is None:
                pointer = CuPtr(device, self._dtype, self._count)
                start = pointer._address
            self._launch.start(pointers, start, parameters)
            try:  # while the kernel runs
                return DeviceArray(View(start, *self._result, pointer)) if out is None else out
            finally:
                device.synchronize()
