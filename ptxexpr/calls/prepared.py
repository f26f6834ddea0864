"""Repeats a formula's launch for arrays that are laid out as an earlier call's were.

Binding and checking take longer than a kernel does on ten million rows, and what they decide
depends only on the arrays' key. So a call whose key was seen before needs just its addresses and
parameters. Anything out of the ordinary has no key, and takes the full path every time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends.chunked_store import is_direct
from ptxexpr.calls.bound import Outcome
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.cuda.interop import GETTERS, Wait, reader_for
from ptxexpr.errors import PtxExprError
from ptxexpr.options import name_of
from ptxexpr.ptx.access_layout import VECTOR_BYTES
from ptxexpr.runtime.backend import Launcher
from ptxexpr.util import forks
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.scalars import to_float
from ptxexpr.util.strided import (
    View,
    address_of,
    device_of,
    extent,
    host_address,
    with_leading_axis,
)

_MAX_KEYS = 32
_SCALARS = frozenset({float, int, np.float32, np.float64})
_TABLE, _OUT = object(), object()  # stand for the names of a lone array, and of `out`


class Inputs(NamedTuple):
    """Describes each entry of the data, then `out`, then each of `params`."""

    key: Hashable
    names: list[object]
    values: list[Any]  # an array's address, or a scalar
    owners: dict[object, Any]  # by name, of the arrays that are in use
    waits: set[Wait]  # for the work that fills them
    has_strided: bool  # whether the key holds addresses


class PreparedCalls:
    """Caches the launches of one formula."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = frozenset(names)
        self._known: FifoCache[Hashable, _Prepared] = FifoCache(_MAX_KEYS)
        self._read_forms: Callable[[list[Any], int], None] | None = None  # once host arrays repeat

    def run(
        self, data: object, params: Mapping[str, object], out: object
    ) -> tuple[Any, Inputs | None]:
        """Return the result, if the call is a repeat; or else its inputs, if it has a key."""
        entries = data if type(data) is dict else {_TABLE: data}
        if out is not None:
            if type(out) is np.ndarray and not out.flags.writeable:
                return None, None
            entries = {**entries, _OUT: out}
        numbers = [*params.values()] if params else ()
        if numbers and not _SCALARS.issuperset(map(type, numbers)):
            return None, None

        # Arrays of one type have a second key, which is read with no Python code.
        arrays, alias = entries.values(), None
        if self._read_forms:
            addresses: list[Any] = [*arrays, None]
            self._read_forms(addresses, VECTOR_BYTES)
            if forms := addresses.pop():
                alias = forms, *entries, *params
        if not alias and len(kinds := {*map(type, arrays)}) == 1:
            kind = kinds.pop()
            if getters := GETTERS.get(kind):
                addresses = [*map(getters.address, arrays)]
                if not math.gcd(*addresses) % VECTOR_BYTES:
                    alias = kind, *entries, *map(getters.form, arrays), *params
        if prepared := self._known.get(alias):
            addresses += numbers
            return prepared.run(addresses, out), None

        inputs = self._describe(entries, params)
        if not (inputs and (prepared := self._known.get(inputs.key))):
            return None, inputs
        if alias and not inputs.has_strided:
            self._known.put(alias, prepared)
        elif {*map(type, arrays)} == {np.ndarray}:
            compiler, frames = forks.load("ptxexpr.jit.compiler"), forks.load("ptxexpr.jit.frames")
            self._read_forms = compiler.with_gil(frames.read_forms)
        return prepared.run(inputs.values, out), None

    def learn(self, inputs: Inputs, outcome: Outcome, *, many: bool = False) -> None:
        """Cache a call, if one launch took its columns, where they lay, straight to its result.

        `many` is whether that has an axis for the formulas, which are then fused.
        """
        result, backend, job, batch = outcome
        result = result if many else with_leading_axis(result)
        if not (batch.columns and batch.rows and is_direct(result, batch.columns)):
            return
        if any(device_of(array) != backend.ordinal for array in (*batch.columns, result)):
            return
        for name, column in zip(job.ir_plan.program.variables, batch.columns, strict=True):
            owner = inputs.owners.get(name, inputs.owners.get(_TABLE))
            if owner is None:
                return  # as the data spells its name otherwise
            if not (isinstance(column, View) or np.may_share_memory(column, owner)):
                return  # as it is a converted copy
        with backend:
            if launcher := backend.launcher(job, batch, result):
                self._known.put(inputs.key, _Prepared(launcher, outcome, inputs))

    def _describe(self, entries: dict[Any, Any], params: Mapping[str, object]) -> Inputs | None:
        key: list[object] = []
        names, values, owners, waits, has_strided = [], [], {}, set(), False
        for name, value in entries.items():
            if type(name) is not str and name is not _TABLE and name is not _OUT:
                name = name_of(name)
            if (kind := type(value)) in _SCALARS:
                key += name, kind
            elif name not in self._names and name is not _TABLE and name is not _OUT:
                if not isinstance(shape := getattr(value, "shape", None), tuple):
                    return None
                key += name, kind, shape
            elif kind is np.ndarray:
                if not value.ndim:  # which is bound by its value
                    return None
                owners[name], value = value, host_address(array := value)
                key += name, array.dtype, array.shape, array.strides, value % VECTOR_BYTES
            else:
                try:
                    loan = reader_for(kind)(value, "")
                except PtxExprError:  # for the full path to raise, with the column's name
                    return None
                if loan is None:
                    return None
                value, form, owners[name] = loan
                # Strided arrays may be columns of one table, which a kernel then loads together.
                is_strided = bool(form[2]) and name is not _TABLE
                key += name, form, value if is_strided else value % VECTOR_BYTES
                has_strided |= is_strided
                if form[-1]:
                    waits.add(form[-1])
            names.append(name)
            values.append(value)
        given = [*names, *params], [*values, *params.values()]
        return Inputs((*key, None, *params), *given, owners, waits, has_strided)


class _Prepared:
    """A launcher, and where its arguments are among `Inputs.values`. It holds no data."""

    def __init__(self, launcher: Launcher, outcome: Outcome, inputs: Inputs) -> None:
        result, self._backend, job, batch = outcome
        program, indices = job.ir_plan.program, {name: i for i, name in enumerate(inputs.names)}
        self._launcher, self._waits = launcher, inputs.waits
        self._shape, self._dtype, self._bytes = result.shape, result.dtype, result.nbytes
        self._parameters = [indices[name] for name in program.parameters]
        self._out = indices.get(_OUT, -1)
        # Where each column is: its offset from an input's address, and its extent from there.
        offsets: list[tuple[int, int]] = []
        self._extents: list[tuple[int, int, int]] = []
        for name, column in zip(program.variables, batch.columns, strict=True):
            index = indices[_TABLE if _TABLE in indices else name]
            start, (low, high) = inputs.values[index], extent(column)
            offsets.append((index, address_of(column) - start))
            self._extents.append((index, low - start, high - start))
        self._columns: Callable[[Any], Sequence[int]] = lambda values: [
            values[i] + offset for i, offset in offsets
        ]
        if len(offsets) > 1 and not any(offset for _, offset in offsets):
            self._columns = itemgetter(*(index for index, _ in offsets))

    def run(self, values: Sequence[Any], out: object) -> Any:
        """Return the call's result; or None, with nothing done, if it needs the full path."""
        backend = self._backend
        if out is not None:
            start = values[self._out]
            for index, low, high in self._extents:  # which `out` must not overlap
                if values[index] + low < start + self._bytes and start < values[index] + high:
                    return None
        columns = self._columns(values)
        parameters = [to_float(values[i]) for i in self._parameters] if self._parameters else ()
        if (ordinal := backend.ordinal) is None:  # where there is nothing to enter or to wait for
            if out is None:
                try:
                    start = host_address(out := np.empty(self._shape, self._dtype))
                except MemoryError:  # for the full path to raise
                    return None
            self._launcher(columns, start, parameters)
            return out
        for wait in self._waits:
            wait(ordinal)
        with backend:
            if out is None:
                start = address_of(result := backend.empty(self._shape, self._dtype))
            self._launcher(columns, start, parameters)
            if out is None:  # while the kernel runs
                out = DeviceArray(result) if isinstance(result, View) else result
            backend.synchronize()
        return out
