"""Formulas with their declared names: what a `CompiledFormula` and a `Population` both hold."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.api.dataset import Dataset
from ptxexpr.backends import results
from ptxexpr.backends.chunked_store import predict
from ptxexpr.backends.selection import choose_device
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.cuda.device import Device
from ptxexpr.data.adapters import open_table
from ptxexpr.data.binding import Binding, bind, check_out
from ptxexpr.data.params import is_named, named_params, stack, to_matrix, to_scalar
from ptxexpr.data.schema import Schema
from ptxexpr.data.scope import Scope
from ptxexpr.data.store import Store
from ptxexpr.errors import DataError, FormulaError, OptionError, did_you_mean
from ptxexpr.frontend import serialization
from ptxexpr.frontend.ambiguity import calls_for_names, slips_for_constants
from ptxexpr.frontend.source import Errors, Source
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.options import Parameters, Settings
from ptxexpr.passes.bind_names import Resolver, Role
from ptxexpr.runtime.job import Job, Places, Plan
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.lazy import lazy
from ptxexpr.util.strided import Array, View, with_leading_axis

# Formulas keep this many plans, for the different data that they meet.
_MOST_VARIANTS = 16
# A table of constants is mostly padding, and not worth making, from so many cells for each node.
_MOST_CELLS_A_NODE = 8
_MOST_ADVISED = 20  # of the unknown names in a population, as advice takes a search of all names


class Outcome(NamedTuple):
    result: Array
    job: Job
    device: Device | None


class Bound(NamedTuple):
    job: Job
    home: int | None  # the GPU that the data came from
    store: Store | None  # if it is a Dataset
    scope: Scope
    places: Places  # of the job's columns in the data

    def fill(self, settings: Settings, out: object, *, batch: bool) -> Outcome:
        """With the predictions, or the derivatives if that is what the job is for."""
        job, home, store, *_ = self
        shape = (job.plan.count, *job.shape, *job.tail)[0 if batch else 1 :]
        result = None if out is None else check_out(out, shape, job.format, home)
        if store:
            device = store.device
            check_reach(result, device)
        else:
            device = choose_device(
                settings.place, result.device if isinstance(result, View) else home
            )
        if result is None:
            result = results.empty(shape, job.format.dtype, home)
        predict(job, device, settings.engine, result if batch else with_leading_axis(result))
        return Outcome(result, job, device)


class Formulas:
    def __init__(
        self, source: Source, variables: tuple[str, ...] | None, parameters: Parameters
    ) -> None:
        self.source, self.variables, self.parameters = source, variables, parameters
        self.named = parameters if isinstance(parameters, tuple) else None
        self.count = len(source.program)
        self.reused = False
        self._plans: FifoCache[tuple[Role, ...], Plan] = FifoCache(_MOST_VARIANTS)
        self._declared: FifoCache[Parameters, Formulas] = FifoCache(_MOST_VARIANTS)

    @staticmethod
    def declare(
        source: Source, variables: tuple[str, ...] | None, parameters: Parameters
    ) -> "Formulas":
        """Record the roles of the declared names."""
        named = parameters if isinstance(parameters, tuple) else ()
        if "constants" in named and "constants" not in source.program.variables:
            raise OptionError(
                "no formula has a parameter named 'constants'; parameters='constants' goes alone, "
                "so to fit both kinds, give the numbers names too, or write the names as floats"
            )
        return Formulas(source.with_inputs((*(variables or ()), *named)), variables, parameters)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (serialization.dump(self.source), self.variables, self.parameters)

    def between(self, first: int, stop: int) -> "Formulas":
        """A run of them. It keeps all the names, so that it takes the same arguments."""
        program = self.source.program.between(first, stop)
        source = self.source._replace(program=program, errors={}, notes={})
        return Formulas(source, self.variables, self.parameters)

    def with_parameters(self, params: object) -> "Formulas":
        """If none are declared, they are the keys of `params`, or else the constants."""
        if self.parameters is not None:
            return self
        names = tuple(named_params(params, None, self.count)) if is_named(params) else ()
        parameters: Parameters = names or "constants"
        declared = self._declared.get(parameters)
        if declared is None:
            declared = Formulas.declare(self.source, self.variables, parameters)
            self._declared.put(parameters, declared)
        return declared

    @property
    def width(self) -> int:
        """The number of declared parameters."""
        return self.most_constants if self.named is None else len(self.named)

    def values(self, params: object) -> Floats:
        """Of the declared parameters: (formulas, width). One that no formula uses may be NaN."""
        if self.named is None:
            matrix = stack([], self._free(params)[0], self.count)
        else:
            given = named_params(params, self.named, self.count)
            for name in given.keys() - self.source.program.variables:
                given[name] = math.nan if given[name] is None else given[name]
            matrix = stack(
                [to_scalar(given[n], n, self.count) for n in self.named], None, self.count
            )
        return np.broadcast_to(matrix, (self.count, self.width))

    def holding(self, params: object) -> "Formulas":
        """With the parameters' values written in as numbers."""
        free = self.with_parameters(params)
        values, names = free.values(params), free.named or ()
        free.source.raise_first(
            slips_for_constants(free.source, names) | calls_for_names(free.source, names)
        )
        if free.named is None:
            return Formulas(free.source.with_numbers(values), self.variables, self.parameters)
        return Formulas(free.source.with_values(free.named, values), self.variables, None)

    @lazy
    def constant_counts(self) -> Integers:
        """How many of each formula's numbers are parameters."""
        if self.parameters == "constants":
            return self.source.number_counts()
        return np.zeros(self.count, np.int64)

    @lazy
    def most_constants(self) -> int:
        return int(self.constant_counts.max(initial=0)) if self.parameters == "constants" else 0

    @lazy
    def constants(self) -> Floats:
        """Their values as written: (formulas, most_constants), padded with 0."""
        return self.source.numbers() if self.most_constants else np.empty((self.count, 0))

    def to_evaluate(self, params: object) -> "Formulas":
        """Return formulas with the same values, for a call that takes no derivatives.

        Where a few have far more constants than the rest, the constants go in the bytecode.
        """
        cells, most = (
            self.count * self.most_constants,
            _MOST_CELLS_A_NODE * self.source.program.size,
        )
        if cells <= most or not (params is None or is_named(params)):
            return self
        self._check_used(params)
        return self._with_inline_constants

    @lazy
    def _with_inline_constants(self) -> "Formulas":
        return Formulas(self.source.unfolded(), self.variables, None)

    def check_no_equation(self) -> None:
        """Refuse `y == a*x` where a prediction of y is wanted, as its value is 0 or 1."""
        for member in self.source.noted("equation")[:1] if self.source.notes else ():
            raise FormulaError(
                f"{f'formula {member}' if self.count > 1 else 'the formula'} is an equation; pass "
                "only the side that predicts y, or for its truth value write eq(a, b)"
            )

    def plan(self, roles: tuple[Role, ...]) -> Plan:
        plan = self._plans.get(roles)
        if plan is None:
            program = self.source.program
            resolver = Resolver(program.variables, roles, self.most_constants)
            plan = Plan(program, resolver, reused=self.reused)
            self._plans.put(roles, plan)
        return plan

    def declared_roles(self) -> tuple[Role, ...]:
        """Give each name its role where there is no data to tell it."""
        self.source.raise_first(self.name_errors())
        constants, named = self.source.constants, frozenset(self.named or ())
        return tuple(
            Role.PARAMETER
            if name in named
            else Role.CONSTANT
            if name in constants
            else Role.VARIABLE
            for name in self.source.program.variables
        )

    def name_errors(self) -> Errors:
        """Find the formulas that the declared names make ambiguous, or that need another name."""
        names, known = self.source.program.variables, [*(self.variables or ()), *(self.named or ())]
        errors = calls_for_names(self.source, known) if self.source.notes else {}
        if self.variables is None:
            return errors
        errors |= slips_for_constants(self.source, known)
        if not (unknown := frozenset(names).difference(known, self.source.constants)):
            return errors
        users, places = self.source.uses(unknown, constants=False)
        for user, place in zip(users.tolist(), places.tolist(), strict=True):
            if user not in errors:
                name = names[place]
                advice = did_you_mean(name, known) if len(errors) < _MOST_ADVISED else ""
                errors[user] = DataError(f"{name!r} is in neither variables nor parameters{advice}")
        return errors

    def job(
        self, data: object, params: object, variables: tuple[str, ...] | None, settings: Settings
    ) -> Bound:
        free = None
        if self.parameters == "constants":
            free, params = self._free(params)
        given = named_params(params, self.named, self.count)
        store, names = None, self.variables if variables is None else variables
        if isinstance(data, Dataset):
            store = data._open().under(settings)
            data._schema.check(variables)
            bound = self._bind_to(store, data._schema, given, names)
        else:
            bound = bind(self.source, partial(open_table, data), given, names)

        scope = Scope(self.source, bound.table, given, names)
        scope.check_members(bound.by_place)
        plan, parameters = self.plan(bound.roles), stack(bound.parameters, free, self.count)
        if store:
            job = store.job(plan, bound.columns, bound.places, parameters, settings)
        else:
            fmt = settings.format or bound.format
            job = Job.of(plan, fmt, bound.shape, bound.columns, parameters, settings)
        home = data._home if isinstance(data, Dataset) else bound.home
        return Bound(job, home, store, scope, bound.places)

    def _bind_to(
        self, store: Store, header: Schema, given: dict[str, object], names: tuple[str, ...] | None
    ) -> Binding:
        """A search's populations all have the same names, and a resident table never changes."""
        program, dialect, constants, numbered, *_ = self.source
        key, lasting = (
            (program.variables, dialect, constants, numbered, names),
            store.table and not given,
        )
        if not (lasting and (bound := store.bindings.get(key))):
            bound = bind(self.source, partial(header.open, store.columns()), given, names)
            if lasting:
                store.bindings.put(key, bound)
        return bound

    def _free(self, params: Any) -> tuple[NDArray[Any], object]:
        """The constants' values, and what is left of `params` for parameters with names."""
        if params is not None and not is_named(params):
            return to_matrix(params, self.count, range(self.most_constants), or_wider=True), None
        self._check_used(params)
        return self.constants, params

    def _check_used(self, params: object) -> None:
        for name in named_params(params, None, self.count).keys() - self.source.program.variables:
            raise DataError(f"no formula uses {name!r}; constants have no names, so pass an array")


def _load(
    state: dict[str, Any], variables: tuple[str, ...] | None, declared: Parameters
) -> Formulas:
    return Formulas(serialization.load(state, variables, declared), variables, declared)


def check_reach(out: Array | None, device: Device | None) -> None:
    if isinstance(out, View) and device and out.device != device.ordinal:
        raise DataError(f"out is on cuda:{out.device}, but the data is on cuda:{device.ordinal}")


def public(result: Array, out: object = None) -> object:
    """A result as the caller gets it."""
    if out is not None:
        return out
    if isinstance(result, View):
        return DeviceArray(result)
    return result
