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
from ptxexpr.cuda.interop import lend
from ptxexpr.cuda.memory import allocate
from ptxexpr.engines import compiled
from ptxexpr.engines.choice import was_compiled
from ptxexpr.engines.job import Job
from ptxexpr.engines.results import is_direct
from ptxexpr.errors import PtxExprError
from ptxexpr.options import Engine, name_of
from ptxexpr.ptx.layout import VECTOR_BYTES
from ptxexpr.scalars import to_float
from ptxexpr.strided import Array, View, extent

_SCALARS = frozenset({float, int, np.float32, np.float64})
_TABLE, _OUT = object(), object()  # in place of a name


class Inputs(NamedTuple):
    key: Hashable
    values: dict[object, Any]  # by name: an array's address, or a scalar
    owners: list[object]


def survey(
    names: Collection[str], data: object, params: Mapping[str, object], out: object
) -> Inputs | None:
    """What can change from call to call, and a key for all that must not. None if not plain."""
    entries = list(data.items()) if type(data) is dict else [(_TABLE, data)]
    if out is not None:
        entries.append((_OUT, out))
    key: list[object] = []
    values: dict[object, Any] = {}
    owners = []
    for label, value in entries:
        name = label if type(label) is str or label is _TABLE or label is _OUT else name_of(label)
        if type(value) in _SCALARS:
            key += name, type(value)
            values[name] = value
        elif name in names or name is _TABLE or name is _OUT:
            try:
                loan = lend(value, "")
            except PtxExprError:  # for the full path to raise, with the column's name
                return None
            if loan is None:
                return None
            address, form, owner = loan
            # Strided arrays may be columns of one table, which a kernel then loads together.
            _, _, strides, _, _ = form
            key += (
                name,
                form,
                address % VECTOR_BYTES if strides is None or name is _TABLE else address,
            )
            values[name] = address
            owners.append(owner)
        elif isinstance(shape := getattr(value, "shape", None), tuple):
            key += name, shape
        else:
            return None
    if not _SCALARS.issuperset(map(type, params.values())):
        return None
    for name in params.keys() & names:
        values[name] = params[name]
    return Inputs((*key, None, *params), values, owners)


class Shortcut:
    @staticmethod
    def of(
        device: Device, job: Job, engine: Engine, result: Array, inputs: Inputs
    ) -> "Shortcut | None":
        """For a call that a formula's kernel ran straight from its columns into `result`."""
        columns = [column for column in job.columns if isinstance(column, View)]
        if not (columns and isinstance(result, View)) or 0 in job.shape:
            return None
        if not (was_compiled(job, engine) and is_direct(result, columns)):
            return None
        return Shortcut(device, job, columns, result, inputs)

    def __init__(
        self, device: Device, job: Job, columns: Sequence[View], result: View, inputs: Inputs
    ) -> None:
        program, values = job.plan.program, inputs.values
        self._device, self._shape, self._dtype = device, job.shape, job.format.dtype
        self._parameters = program.parameters
        self._size = math.prod(job.shape) * job.format.dtype.itemsize
        # Where each column is: its offset from an input's address, and its extent around its own.
        self._columns: list[tuple[object, int]] = []
        self._extents: list[tuple[int, int]] = []
        for name, column in zip(program.variables, columns, strict=True):
            source = _TABLE if _TABLE in values else name
            low, high = extent(column)
            self._columns.append((source, column.address - values[source]))
            self._extents.append((low - column.address, high - column.address))
        with device:
            self._launch = compiled.Launch(device, job, [*columns, result])

    def run(self, inputs: Inputs, out: object) -> Any:
        """The call's result; or None, with nothing done, if `out` may overlap a column."""
        values, device = inputs.values, self._device
        addresses = [values[source] + offset for source, offset in self._columns]
        parameters = [to_float(values[name]) for name in self._parameters]
        if out is not None:
            start = values[_OUT]
            for address, (low, high) in zip(addresses, self._extents, strict=True):
                if address + low < start + self._size and start < address + high:
                    return None
        with device:
            if out is None:
                view = allocate(device, self._shape, self._dtype)
                out, start = DeviceArray(device, view), view.address
            self._launch.run([*addresses, start], parameters)
        return out
