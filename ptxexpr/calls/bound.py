"""Binds formulas to data, and stores their outputs for every row."""

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from ptxexpr.backends.chunked import Chunked
from ptxexpr.backends.cpu.backend import CPU
from ptxexpr.backends.selection import backend_at, choose_backend, is_best_on_host
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.tree_binding import (
    Derivatives,
    bind_to_store,
    bind_trees,
    has_room,
    naming,
    suits_trees,
    tree_arguments,
)
from ptxexpr.cuda import streams
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.data import binding
from ptxexpr.data.adapters import open_table
from ptxexpr.data.binding import Binding, check_out
from ptxexpr.data.chosen_rows import ChosenRows, bytes_per_row
from ptxexpr.data.params import named_params, stack
from ptxexpr.data.scope import Scope
from ptxexpr.data.store import ColumnStore
from ptxexpr.errors import DataError, OptionError
from ptxexpr.ops.machine import FLOAT32, Format
from ptxexpr.options import Settings
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.plan import ColumnIndices, Plan
from ptxexpr.runtime.sinks import Store
from ptxexpr.util.chunks import Chunk
from ptxexpr.util.strided import Array, Shape, View, device_of, may_overlap, with_leading_axis


class Outcome(NamedTuple):
    """A result, and how it was computed."""

    result: Array
    backend: LocalBackend
    job: Job
    batch: Batch


class Bound(NamedTuple):
    """Formulas over checked data."""

    job: Job
    batch: Batch
    arguments: Arguments
    store: ColumnStore | None  # if the data is a Dataset's
    home: int | None  # the GPU that the data came from
    scope: Scope
    column_indices: ColumnIndices  # of the batch's columns in the data

    def store_outputs(
        self, settings: Settings, out: object, rows: object = None, *, many: bool
    ) -> Outcome:
        """Fill `out` or a new array, and wait. `many` is whether it has an axis for formulas."""
        job, batch, arguments, store, *_ = self
        chosen, tail = None, job.plan.output_shape
        if rows is not None:
            if not (store or len(batch.shape) == 1):
                raise DataError(f"rows= needs data with one axis of rows, not {batch.shape}")
            chosen = ChosenRows.of(rows, batch.shape)
        own = chosen.shape if chosen else batch.shape
        shape = (job.count, *own, *tail)[0 if many else 1 :]
        result, backend = self.output(settings, out, shape, batch.format)
        if 0 not in shape:
            arguments.progress.expect(job.count * math.prod(own))
            whole = result if many else with_leading_axis(result)
            with backend:
                if chosen is None:
                    self.fill(backend, batch, job.budget, whole)
                else:
                    for chunk, part, budget in self.parts(chosen, bytes_per_row(batch), whole):
                        target = chunk.with_axes(tail).of(whole)
                        self.fill(backend, part.narrow(batch, backend), budget, target)
                backend.synchronize()
        return Outcome(result, backend, job, batch)

    def output(
        self, settings: Settings, out: object, shape: Shape, fmt: Format
    ) -> tuple[Array, LocalBackend]:
        """Check `out` or allocate a result, and choose the back end that fills it."""
        job, batch, _, store, home, *_ = self
        result = None if out is None else check_out(out, shape, fmt, home)
        if store:
            backend = store.backend
        else:
            data_device = result.device if isinstance(result, View) else home
            is_free = settings.device is None and data_device is None and 0 not in shape
            stays = is_free and streams.may_wait() and is_best_on_host(job, batch)
            backend = CPU if stays else choose_backend(settings.device, data_device)
        if result is None:
            with (owner := backend_at(destination(home, backend))):
                result = owner.empty(shape, fmt.dtype)
        else:
            check_reach(result, backend)
        streams.hold(store)
        return result, backend

    def parts(
        self, chosen: ChosenRows, row_bytes: int, out: Array
    ) -> Iterable[tuple[Chunk, ChosenRows, int | None]]:
        """Cut the rows by the budget, unless writing one part could change the next one's data."""
        if may_overlap(out, self.batch.columns):
            return [(Chunk.at_origin(chosen.shape), chosen, self.job.budget)]
        return chosen.parts(row_bytes, self.job.budget)

    def fill(self, backend: LocalBackend, batch: Batch, budget: int | None, out: Array) -> None:
        """Queue the outputs for some of the rows, as (formulas, *rows, *outputs)."""
        job = self.job._replace(sink=Store(several=bool(self.job.plan.output_shape)), budget=budget)
        Chunked(backend).prepare(job, batch)(batch, self.arguments, out)


def bind(
    formulas: Formulas,
    data: object,
    params: object,
    variables: tuple[str, ...] | None,
    settings: Settings,
    *,
    differentiated: Derivatives = Derivatives.NONE,
    grouped: bool = False,
) -> Bound:
    """Give every name a column, a value or a constant. `data` may be a `ColumnStore`.

    `grouped` is whether each formula will have its own rows, and so share no subexpressions.
    """
    bound = formulas.forest and _bind_forest(
        formulas, data, params, variables, settings, differentiated, grouped
    )
    return bound or bind_source(formulas, data, params, variables, settings)


def _bind_forest(
    formulas: Formulas,
    data: object,
    params: object,
    variables: tuple[str, ...] | None,
    settings: Settings,
    differentiated: Derivatives,
    grouped: bool,
) -> Bound | None:
    """Bind the trees as they are; to data that is in no table, only if the call may not wait."""
    names, store = formulas.variables if variables is None else variables, None
    forest = formulas.forest
    assert forest
    if isinstance(data, ColumnStore):
        store = data.under(settings)
        trees = bind_to_store(
            formulas,
            store,
            params,
            variables,
            settings,
            1 if grouped else store.rows,
            differentiated,
        )
        if not trees:
            return None
        backend, home, indices = store.backend, store.home, trees.prepared.column_indices
        batch = store.all_rows(indices)
        table = store.schema.open(store.columns(), naming(formulas, names))
    elif not streams.may_wait():
        table = open_table(data, naming(formulas, names))
        if not (bound := bind_trees(formulas, table, names, settings)):
            return None
        (trees, found), indices = bound, bound[1].column_indices
        batch = Batch.of(settings.format or found.format, found.shape, found.columns)
        backend, home = choose_backend(settings.device, found.home), found.home
        # The columns that are used decide the dtype and the device.
        kinds = {(column.dtype, device_of(column)) for column in found.columns}
        suits = suits_trees(formulas, params, batch.rows, backend, settings, differentiated)
        suits = suits and has_room(forest, backend, differentiated)
        if len(kinds) != 1 or not (suits and trees.covers(formulas)):
            return None
    else:
        return None
    arguments = tree_arguments(formulas, params, backend, settings, differentiated)
    scope = Scope(trees.source, table, (), names)
    return Bound(trees.prepared.job, batch, arguments, store, home, scope, indices)


def bind_source(
    formulas: Formulas,
    data: object,
    params: object,
    variables: tuple[str, ...] | None,
    settings: Settings,
) -> Bound:
    """Do as `bind` does, by way of the formulas' IR."""
    constants = None
    if formulas.parameters == "constants":
        constants, params = formulas.split_params(params)
    given = named_params(params, formulas.named, formulas.count)
    store, names = None, formulas.variables if variables is None else variables
    if isinstance(data, ColumnStore):
        store = data.under(settings)
        store.schema.check(variables)
        found = _bind_to_store(formulas, store, given, names)
        batch, home = store.batch(found.columns, found.column_indices), store.home
    else:
        found = binding.bind(formulas.source, partial(open_table, data), given, names)
        batch = Batch.of(settings.format or found.format, found.shape, found.columns)
        home = found.home

    scope = Scope(formulas.source, found.table, given, names)
    scope.check_formulas(found.positional)
    job = job_for(formulas.plan(found.roles), batch, settings, store)
    is_on_cpu = settings.device is not None and settings.device.kind == "cpu"
    device = store.backend.ordinal if store else None if is_on_cpu else home
    parameters = stack(found.parameters, constants, formulas.count, device)
    if not streams.may_wait():
        streams.hold(job.plan)
        if isinstance(parameters, View):  # which one formula's own kernel takes by value
            job = job._replace(engine="interpreted")
    arguments = Arguments(parameters, progress=settings.progress)
    return Bound(job, batch, arguments, store, home, scope, found.column_indices)


def job_for(plan: Plan, batch: Batch, settings: Settings, store: ColumnStore | None) -> Job:
    budget = settings.budget or (store.budget if store else None)
    return Job(plan, Store(), settings.fast and batch.format is FLOAT32, settings.engine, budget)


def _bind_to_store(
    formulas: Formulas, store: ColumnStore, given: dict[str, object], names: tuple[str, ...] | None
) -> Binding:
    """Cache the binding, as a search's populations have the same names and a table is fixed."""
    program, dialect, constants, numbered, *_ = source = formulas.source
    key = program.variables, dialect, constants, numbered, names
    is_cacheable = store.table and not given
    if not (is_cacheable and (found := store.bindings.get(key))):
        found = binding.bind(source, partial(store.schema.open, store.columns()), given, names)
        if is_cacheable:
            store.bindings.put(key, found)
    return found


def check_reach(out: Array, backend: LocalBackend) -> None:
    if isinstance(out, View) and backend.ordinal not in (None, out.device):
        raise DataError(f"out is on cuda:{out.device}, but the data is on {backend.name}")
    if not isinstance(out, View) and destination(None, backend) is not None:
        raise OptionError("wait=False leaves the result on the GPU, so out must be there too")


def destination(home: int | None, backend: LocalBackend) -> int | None:
    """Return the GPU that gets a result: the data's, or else the one that it is queued on."""
    return backend.ordinal if home is None and not streams.may_wait() else home


def public(result: Array, out: object = None) -> object:
    """Return a result as the caller gets it."""
    if out is not None:
        return out
    return DeviceArray(result) if isinstance(result, View) else result
