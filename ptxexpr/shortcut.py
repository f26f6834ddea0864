"""Repeats a launch for device data that is laid out as an earlier call's was.

Binding and checking take longer than a kernel does on ten million rows, and what they decide
depends only on the data's `key`. So a call whose key was seen before needs just its addresses and
parameters. Anything out of the ordinary has no key, and takes the full path every time.
"""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.cuda.array import DeviceArray
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.interop import Form, Loan, lender
from ptxexpr.cuda.memory import CuPtr
from ptxexpr.engines import compiled
from ptxexpr.engines.choice import was_compiled
from ptxexpr.engines.job import Job
from ptxexpr.engines.predictions import is_direct
from ptxexpr.errors import PtxExprError
from ptxexpr.options import Engine, name_of
from ptxexpr.ptx.layout import VECTOR_BYTES
from ptxexpr.scalars import to_float
from ptxexpr.strided import Array, View, as_one_line, dense_strides, extent

_SCALARS = frozenset({float, int, np.float32, np.float64})
_TABLE, _OUT = object(), object()  # in place of a name


class Inputs(NamedTuple):
    key: Hashable
    values: dict[object, Any]  # by name: an array's `Loan`, or a scalar


def survey(
    names: Collection[str], data: object, params: Mapping[str, object], out: object
) -> Inputs | None:
    """What can change from call to call, and a key for all that must not. None if not plain."""
    entries = data if type(data) is dict else {_TABLE: data}
    if out is not None:
        entries = {**entries, _OUT: out}
    key: list[object] = []
    values: dict[object, Any] = {}
    for name, value in entries.items():
        if type(name) is not str and name is not _TABLE and name is not _OUT:
            name = name_of(name)
        if (kind := type(value)) in _SCALARS:
            key += name, kind
            values[name] = value
        elif name in names or name is _TABLE or name is _OUT:
            try:
                values[name] = loan = lender(kind)(value, "")
            except PtxExprError:  # for the full path to raise, with the column's name
                return None
            if loan is None:
                return None
            address, form, _ = loan
            # Strided arrays may be columns of one table, which a kernel then loads together.
            key += name, form, address if form[2] and name is not _TABLE else address % VECTOR_BYTES
        elif isinstance(shape := getattr(value, "shape", None), tuple):
            key += name, shape
        else:
            return None
    key.append(None)
    for name, value in params.items():
        if type(value) not in _SCALARS:
            return None
        key.append(name)
        if name in names:
            values[name] = value
    return Inputs(tuple(key), values)


class Shortcut:
    @staticmethod
    def of(
        device: Device, job: Job, engine: Engine, result: Array, inputs: Inputs
    ) -> "Shortcut | None":
        """For a call that a formula's kernel ran straight from its columns into `result`."""
        columns = [column for column in job.columns if isinstance(column, View)]
        if not (columns and isinstance(result, View)) or 0 in job.shape:
            return None
        if not (was_compiled(job, engine) and is_direct(as_one_line(result), columns)):
            return None
        return Shortcut(device, job, columns, result, inputs)

    def __init__(
        self, device: Device, job: Job, columns: Sequence[View], result: View, inputs: Inputs
    ) -> None:
        program, values, dtype = job.plan.program, inputs.values, job.format.dtype
        self._device, self._parameters = device, program.parameters
        self._dtype, self._count = dtype, math.prod(job.shape)
        self._result = dtype, job.shape, dense_strides(job.shape, dtype.itemsize), device.ordinal
        forms: list[Form] = [value[1] for value in values.values() if type(value) is tuple]
        self._waits = {wait for *_, wait in forms if wait}
        # Where each column is: its offset from an input's address, and its extent around its own.
        self._columns: list[tuple[object, int]] = []
        self._extents: list[tuple[int, int]] = []
        for name, column in zip(program.variables, columns, strict=True):
            source = _TABLE if _TABLE in values else name
            low, high = extent(column)
            loan: Loan = values[source]
            self._columns.append((source, column.address - loan[0]))
            self._extents.append((low - column.address, high - column.address))
        with device:
            self._launch = compiled.Launch(device, job, [*columns, result])

    def run(self, inputs: Inputs, out: object) -> Any:
        """The call's result; or None, with nothing done, if `out` may overlap a column."""
        values, device = inputs.values, self._device
        addresses = [values[source][0] + offset for source, offset in self._columns]
        parameters = [to_float(values[name]) for name in self._parameters]
        if out is not None:
            start = values[_OUT][0]
            stop = start + self._count * self._dtype.itemsize
            for address, (low, high) in zip(addresses, self._extents, strict=True):
                if address + low < stop and start < address + high:
                    return None
        for wait in self._waits:
            wait(device.ordinal)
        with device:
            if out is None:
                pointer = CuPtr(device, self._dtype, self._count)
                start = pointer._address
            addresses.append(start)
            self._launch.start(addresses, parameters)
            try:  # while the kernel runs
                return DeviceArray(View(start, *self._result, pointer)) if out is None else out
            finally:
                device.synchronize()
