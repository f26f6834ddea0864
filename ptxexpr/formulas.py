"""Formulas with their declared names: what a `CompiledFormula` and a `Population` both hold."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda.array import DeviceArray
from ptxexpr.cuda.device import Device
from ptxexpr.data.binding import bind, check_out
from ptxexpr.data.dataset import Dataset
from ptxexpr.data.params import is_named, named_params, stack, to_matrix
from ptxexpr.data.store import Store
from ptxexpr.data.tables import open_table
from ptxexpr.engines import results
from ptxexpr.engines.dispatch import choose_device
from ptxexpr.engines.job import Job, Plan
from ptxexpr.engines.predictions import predict
from ptxexpr.errors import DataError, did_you_mean
from ptxexpr.forks import lazy
from ptxexpr.frontend.source import Source
from ptxexpr.ir import Integers
from ptxexpr.ops.machine import FLOAT32
from ptxexpr.options import Parameters, Settings
from ptxexpr.passes.resolve import Resolver, Role
from ptxexpr.recent import Recent
from ptxexpr.strided import Array, View, as_one_line

# Formulas keep this many plans, for the different data that they meet.
_MOST_VARIANTS = 16


class Bound(NamedTuple):
    job: Job
    home: int | None  # the GPU that the data came from
    store: Store | None  # if it is a Dataset


class Outcome(NamedTuple):
    result: Array
    job: Job
    device: Device | None


class Formulas:
    def __init__(
        self, source: Source, variables: tuple[str, ...] | None, parameters: Parameters
    ) -> None:
        self.source = source.with_fixed_exponents() if parameters == "constants" else source
        self.variables, self.parameters = variables, parameters
        self.named = parameters if isinstance(parameters, tuple) else None
        self.count = len(source.program)
        self.reused = False
        self._plans: Recent[tuple[Role, ...], Plan] = Recent(_MOST_VARIANTS)

    @lazy
    def constants(self) -> tuple[NDArray[np.float64], Integers]:
        """Those that are parameters, as `Source.numbers` gives them."""
        if self.parameters == "constants":
            return self.source.numbers()
        return np.empty((self.count, 0)), np.zeros(self.count, np.int64)

    def plan(self, roles: tuple[Role, ...]) -> Plan:
        plan = self._plans.get(roles)
        if plan is None:
            program = self.source.program
            free = self.constants[0].shape[1] if self.parameters == "constants" else 0
            plan = Plan(program, Resolver(program.variables, roles, free), reused=self.reused)
            self._plans.put(roles, plan)
        return plan

    def declared_role(self, name: str) -> Role:
        """A name's role where there is no data to tell it."""
        if name in (self.named or ()):
            return Role.PARAMETER
        if name in (self.variables or ()):
            return Role.VARIABLE
        if name in self.source.constants:
            return Role.CONSTANT
        if self.variables is not None:
            advice = did_you_mean(name, [*self.variables, *(self.named or ())])
            raise DataError(f"{name!r} is in neither variables nor parameters{advice}")
        return Role.VARIABLE

    def job(
        self, data: object, params: object, variables: tuple[str, ...] | None, settings: Settings
    ) -> Bound:
        free = None
        if self.parameters == "constants":
            free, params = self._free(params)
        given = named_params(params, self.named, self.count)
        store, opener = None, partial(open_table, data)
        if isinstance(data, Dataset):
            store = data._open().under(settings)
            data._header.check(variables)
            opener = partial(data._header.open, store.columns())
        bound = bind(self.source, opener, given, self.variables if variables is None else variables)

        plan, fmt = (
            self.plan(bound.roles),
            store.format if store else settings.format or bound.format,
        )
        table = store.table if store else None
        job = Job(
            plan,
            fmt,
            bound.shape,
            bound.columns,
            bound.places if table else plan.in_order,
            stack(bound.parameters, free, self.count),
            settings.fast and fmt is FLOAT32,
            table,
            settings.budget or (store.budget if store else None),
            settings.progress,
        )
        return Bound(job, data._home if isinstance(data, Dataset) else bound.home, store)

    def _free(self, params: Any) -> tuple[NDArray[Any], object]:
        """The constants' values, and what is left of `params` for parameters with names."""
        written = self.constants[0]
        if params is None:
            return written, None
        if not is_named(params):
            return to_matrix(params, self.count, range(written.shape[1]), or_wider=True), None
        for name in named_params(params, None, self.count).keys() - self.source.program.variables:
            raise DataError(f"no formula uses {name!r}; constants have no names, so pass an array")
        return written, params

    def evaluate(
        self,
        data: object,
        params: object,
        variables: tuple[str, ...] | None,
        settings: Settings,
        out: object,
        *,
        batch: bool,
    ) -> Outcome:
        job, home, store = self.job(data, params, variables, settings)
        shape = (self.count, *job.shape) if batch else job.shape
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
        predict(job, device, settings.engine, result if batch else as_one_line(result))
        return Outcome(result, job, device)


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
