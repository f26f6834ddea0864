"""Formulas with their declared names: what a `CompiledFormula` and a `Population` both hold."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends.transfer import to_host
from ptxexpr.data.alignment import FormulaLabels
from ptxexpr.data.params import is_named, named_params, stack, to_matrix, to_scalar
from ptxexpr.data.sample import to_indices
from ptxexpr.errors import DataError, FormulaError, OptionError, PtxExprError, did_you_mean
from ptxexpr.frontend import serialization, to_prefix
from ptxexpr.frontend.ambiguity import ambiguous_calls, ambiguous_constants, ambiguous_subscripts
from ptxexpr.frontend.source import Errors, Source
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.ir.trees import Forest
from ptxexpr.options import Parameters
from ptxexpr.passes.bind_names import Resolver, Role
from ptxexpr.runtime.backend import Executable
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.plan import ColumnIndices, Plan
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.lazy import lazy
from ptxexpr.util.strided import Array

# Formulas keep this many plans, for the different data that they meet.
_MAX_PLANS = 16
# A table of constants is mostly padding, and not worth making, from so many cells for each node.
_MAX_CELLS_PER_NODE = 8
_MAX_ADVISED = 20  # of the unknown names in a population, as advice takes a search of all names


class Prepared(NamedTuple):
    """Holds what binding formulas to a resident Dataset gave, without any of the data."""

    job: Job
    column_indices: ColumnIndices
    executables: dict[Hashable, Executable]  # which `Scorer`s add


class Placement(NamedTuple):
    """Says where a population's own methods work, as `from_prefix` was told."""

    stream: object = None
    ordinal: int | None = None  # the GPU that keeps their results, or None for NumPy arrays


class Formulas:
    forest: Forest | None = None  # if they are held as trees, from which `source` is made on demand
    placement = Placement()
    reused = fused = False  # as for a `Plan`
    prepared: tuple[Hashable, Prepared, Arguments] | None = None  # for the last Dataset, by key

    def __init__(
        self, source: Source, variables: tuple[str, ...] | None, parameters: Parameters
    ) -> None:
        self.source, self.variables, self.parameters = source, variables, parameters
        self.named = parameters if isinstance(parameters, tuple) else None
        self.count, self.dialect = len(source.program), source.dialect

    @lazy
    def _plans(self) -> FifoCache[tuple[Role, ...], Plan]:
        return FifoCache(_MAX_PLANS)

    @lazy
    def declared(self) -> "FifoCache[Hashable, Formulas]":
        """The same formulas under the parameters that calls have declared for them."""
        return FifoCache(_MAX_PLANS)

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

    def current(self) -> "Formulas":
        """Return the formulas for one call to use."""
        return self

    def between(self, first: int, stop: int) -> "Formulas":
        """Select a range. It keeps all the names, so that it takes the same arguments."""
        program = self.source.program.between(first, stop)
        source = self.source._replace(program=program, errors={}, notes={})
        return Formulas(source, self.variables, self.parameters)

    def with_parameters(self, params: object) -> "Formulas":
        """Declare parameters, if there are none: the keys of `params`, or else the constants."""
        if self.parameters is not None:
            return self
        names = tuple(named_params(params, None, self.count)) if is_named(params) else ()
        parameters: Parameters = names or "constants"
        declared = self.declared.get(parameters)
        if declared is None:
            self.declared.put(parameters, declared := self._declare(parameters))
        return declared

    def _declare(self, parameters: Parameters) -> "Formulas":
        declared = Formulas.declare(self.source, self.variables, parameters)
        declared.placement = self.placement
        return declared

    @property
    def errors(self) -> Mapping[int, PtxExprError]:
        return self.source.errors

    @property
    def width(self) -> int:
        """The number of declared parameters."""
        return self.max_constants if self.named is None else len(self.named)

    def values(self, params: object) -> Floats:
        """Return the parameters' values: (formulas, width). One that is unused may be NaN."""
        if self.named is None:
            matrix = stack([], self.split_params(params)[0], self.count)
        else:
            given = named_params(params, self.named, self.count)
            for name in given.keys() - self.source.program.variables:
                given[name] = math.nan if given[name] is None else given[name]
            matrix = stack(
                [to_scalar(given[n], n, self.count) for n in self.named], None, self.count
            )
        return np.broadcast_to(to_host(matrix), (self.count, self.width))

    def holding(self, params: object) -> "Formulas":
        """Return the formulas with the parameters' values written in as numbers."""
        free = self.with_parameters(params)
        values, names = free.values(params), free.named or ()
        free.source.raise_first(
            ambiguous_constants(free.source, names) | ambiguous_calls(free.source, names)
        )
        if free.named is None:
            return self.like(free.source.with_numbers(values), self.parameters)
        return self.like(free.source.with_values(free.named, values), None)

    def like(self, source: Source, parameters: Parameters) -> "Formulas":
        """Return other formulas with the same `variables` and placement."""
        formulas = Formulas(source, self.variables, parameters)
        formulas.placement = self.placement
        return formulas

    # What a Population gives of itself. The arrays are new.

    def take(self, index: object, labels: FormulaLabels) -> tuple["Formulas", FormulaLabels]:
        """Select formulas, and their labels, by a slice, indices or a mask."""
        indices = to_indices(index, self.count, "the index")
        return self.like(self.source.take(indices), self.parameters), labels.take(indices)

    def get_sizes(self) -> Array:
        return self.source.program.sizes()

    def get_constants(self) -> Array:
        return self.constants.copy()

    def get_constant_counts(self) -> Array:
        return self.constant_counts.copy()

    def to_prefix(self, operators: tuple[str, ...], width: int | None) -> Sequence[Array]:
        return to_prefix.to_arrays(self.source, operators, self.variables, self.parameters, width)

    @lazy
    def constant_counts(self) -> Integers:
        """How many of each formula's numbers are parameters."""
        if self.parameters == "constants":
            return self.source.number_counts()
        return np.zeros(self.count, np.int64)

    @lazy
    def max_constants(self) -> int:
        return int(self.constant_counts.max(initial=0)) if self.parameters == "constants" else 0

    @lazy
    def constants(self) -> Floats:
        """The constants as written: (formulas, max_constants), padded with 0."""
        return self.source.numbers() if self.max_constants else np.empty((self.count, 0))

    def to_evaluate(self, params: object) -> "Formulas":
        """Return formulas with the same values, for a call that takes no derivatives.

        Where a few have far more constants than the rest, the constants go in the bytecode.
        """
        cells = self.count * self.max_constants
        is_sparse = cells and cells > _MAX_CELLS_PER_NODE * self.source.program.size
        if not (is_sparse and (params is None or is_named(params))):
            return self
        self._check_used(params)
        return self._with_inline_constants

    @lazy
    def _with_inline_constants(self) -> "Formulas":
        return Formulas(self.source.without_folding(), self.variables, None)

    def check_no_equation(self) -> None:
        """Refuse `y == a*x` where a prediction of y is wanted, as its value is 0 or 1."""
        for member in self.source.with_note_field("equation")[:1] if self.source.notes else ():
            raise FormulaError(
                f"{f'formula {member}' if self.count > 1 else 'the formula'} is an equation; pass "
                "only the side that predicts y, or for its truth value write eq(a, b)"
            )

    def plan(self, roles: tuple[Role, ...]) -> Plan:
        plan = self._plans.get(roles)
        if plan is None:
            program = self.source.program
            resolver = Resolver(program.variables, roles, self.max_constants)
            plan = Plan(program, resolver, reused=self.reused, fused=self.fused)
            self._plans.put(roles, plan)
        return plan

    def declared_roles(self) -> tuple[Role, ...]:
        """Give each name its role where there is no data to tell it."""
        self.source.raise_first(self.name_errors())
        constants, named = self.source.constants, frozenset(self.named or ())
        assert self.parameters != "free"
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
        errors = ambiguous_calls(self.source, known) if self.source.notes else {}
        if self.variables is None:
            return errors
        errors |= ambiguous_constants(self.source, known)
        unknown = frozenset(names).difference(known, self.source.constants)
        unknown -= {name for name in unknown if self.dialect.respellings(name, self.variables)}
        if self.parameters == "free":
            return errors | ambiguous_subscripts(self.source, unknown, known)
        if not unknown:
            return errors
        users, indices = self.source.uses(unknown, constants=False)
        for user, index in zip(users.tolist(), indices.tolist(), strict=True):
            if user not in errors:
                name = names[index]
                advice = did_you_mean(name, known) if len(errors) < _MAX_ADVISED else ""
                advice = advice or "; to fit every such name, give parameters='free'"
                errors[user] = DataError(f"{name!r} is in neither variables nor parameters{advice}")
        return errors

    def split_params(self, params: Any) -> tuple[Array, object]:
        """Return the constants' values, and what is left of `params` for named parameters."""
        if params is not None and not is_named(params):
            return to_matrix(params, self.count, range(self.max_constants), or_wider=True), None
        self._check_used(params)
        return self.constants, params

    def given_constants(self, params: object) -> Array:
        """View an array of the constants' values as (1, k) or (formulas, k)."""
        return self.split_params(params)[0]

    def _check_used(self, params: object) -> None:
        given = named_params(params, None, self.count)
        for name in given.keys() - self.source.program.variables if given else ():
            raise DataError(f"no formula uses {name!r}; constants have no names, so pass an array")


def _load(
    state: dict[str, Any], variables: tuple[str, ...] | None, declared: Parameters
) -> Formulas:
    return Formulas(serialization.load(state, variables, declared), variables, declared)
