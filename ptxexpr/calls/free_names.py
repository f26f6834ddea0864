"""Resolves parameters="free" to named parameters, once the data's columns are known.

Each formula numbers its own names. If that puts a name in different columns of `params`, or several
names in one, the formulas are rewritten in names that stand for the columns.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from ptxexpr.backends.transfer import to_host
from ptxexpr.calls.formulas import Formulas
from ptxexpr.data.adapters import ColumnSource, Naming, open_table
from ptxexpr.data.params import is_named, named_params, to_matrix, to_scalar
from ptxexpr.data.scope import Scope
from ptxexpr.errors import DataError, OptionError, did_you_mean, listing
from ptxexpr.frontend.ambiguity import ambiguous_calls, ambiguous_constants, ambiguous_subscripts
from ptxexpr.frontend.source import Source, named_leaves
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.options import Parameters

_ELEMENT = re.compile(r"(.+)\[(\d{1,9})\]")
_LIKE_A_COLUMN = re.compile(r"[xX]_?\d*")


class FreeFormulas(Formulas):
    """Holds formulas whose free names have become parameters."""

    names: tuple[str, ...]  # of all the formulas
    table: Integers  # (formulas, k): each parameter's index in `names`, or -1 for padding

    @staticmethod
    def of(formulas: Formulas, names: tuple[str, ...]) -> "FreeFormulas":
        source = formulas.source.with_inputs(names)
        leaves, slots, table = _number(source, names)
        by_slot = table.max(0, initial=-1)
        if len(set(by_slot.tolist())) == len(names) == len(by_slot) and (
            ((table == by_slot) | (table < 0)).all()
        ):
            declared = tuple(names[index] for index in by_slot.tolist())
        else:
            source, declared = source.with_slots(leaves, slots, len(by_slot))
        free = FreeFormulas(source, formulas.variables, declared)
        free.names, free.table = names, table
        free.placement, free.reused = formulas.placement, formulas.reused
        return free

    @property
    def is_shared(self) -> bool:
        """Tell whether each column of `params` has one name, and each name one column."""
        return set(self.named or ()) == set(self.names)

    @property
    def as_given(self) -> Parameters:
        """Return the `parameters` that would declare these again."""
        return self.parameters if self.is_shared else "free"

    def check_shared(self, keyword: str) -> None:
        if not self.is_shared:
            raise OptionError(
                f"{keyword} needs the formulas to have their names in the same order; list them "
                "as parameters=[...] in place of 'free'"
            )

    def spread(self, given: Mapping[str, object], default: float) -> Floats:
        """Lay out values by name, each a number or one for each formula, as (formulas, k)."""
        matrix = np.full(self.table.shape, default)
        for name, value in given.items():
            scalar = to_scalar(value, name, self.count)
            values = scalar if isinstance(scalar, float) else to_host(scalar).reshape(-1, 1)
            np.copyto(matrix, values, where=self.table == self.index(name))
        return matrix

    def index(self, name: str) -> int:
        if name not in self.names:
            raise DataError(f"no formula has a free name {name!r}{did_you_mean(name, self.names)}")
        return self.names.index(name)

    def start(self, params: object) -> object:
        """Return `params` for these formulas, with 1 for whatever was not given."""
        if params is not None and not is_named(params):
            return to_matrix(params, self.count, self.named, or_wider=True)
        given = named_params(params, None, self.count)
        if not given:
            return np.ones(self.width)
        if not self.is_shared:
            return self.spread(given, 1.0)
        return dict.fromkeys(self.names, 1.0) | {self.names[self.index(n)]: given[n] for n in given}


def resolve(
    formulas: Formulas,
    open_data: Callable[[Naming], ColumnSource],
    variables: tuple[str, ...] | None,
    params: object,
) -> tuple[FreeFormulas, object]:
    """Make a parameter of each name that is neither a column nor a constant; adapt `params`."""
    source, variables = formulas.source, variables or formulas.variables
    given = named_params(params, None, formulas.count) if is_named(params) else {}
    unbound = [name for name in source.program.variables if name not in given]
    table = open_data(Naming(variables, source.dialect, unbound, source.constants))
    scope = Scope(source, table, given, variables)
    names = tuple(
        name
        for name in source.program.variables
        if scope.column(name) is None and name not in (variables or ())
        if name in given or name not in source.constants or name == "E"
    )
    if "E" in names and "E" in source.constants and "E" not in given:
        raise DataError(
            "'E' could be Euler's number or a free parameter; write exp(1) for the one, or give it "
            "a value in params for the other"
        )
    for name in names if table.is_unnamed else ():
        is_numbered = source.dialect.column_index(name) is not None
        if name not in given and (is_numbered or _LIKE_A_COLUMN.fullmatch(name)):
            columns = listing(map(repr, table.names()))
            raise DataError(
                f"{name!r} looks like a column, but the data has {columns}{table.hint}, or give it "
                "a value in params to make it a parameter"
            )
    unnamed = [name for name in names if name not in given]
    source.raise_first(ambiguous_subscripts(source, unnamed, table.names()))
    free = formulas.declared.get(names)
    if not isinstance(free, FreeFormulas):
        source.raise_first(ambiguous_constants(source, names) | ambiguous_calls(source, names))
        formulas.declared.put(names, free := FreeFormulas.of(formulas, names))
    return free, free.start(params)


def resolve_by_variables(formulas: Formulas, params: object) -> tuple[Formulas, object]:
    """Do as `resolve` does where there is no data. Other formulas are returned as they are."""
    if formulas.parameters != "free":
        return formulas, params
    if formulas.variables is None:
        raise OptionError(
            "parameters='free' cannot tell the parameters from the columns without data; name the "
            "columns with variables=[...]"
        )
    return resolve(
        formulas, partial(open_table, np.empty((0, len(formulas.variables)))), None, params
    )


def _number(source: Source, names: tuple[str, ...]) -> tuple[Integers, Integers, Integers]:
    """Number each formula's names as they appear; return the leaves, their numbers and a table."""
    program, index = source.program, {name: i for i, name in enumerate(names)}
    indices = np.array([index.get(name, -1) for name in program.variables], np.int64)
    leaves = named_leaves(program.nodes)
    indices = indices[program.nodes.values[leaves].astype(np.intp)]
    leaves, indices = leaves[indices >= 0], indices[indices >= 0]
    owners = program.owners(leaves)
    _, firsts, inverse = np.unique(owners * len(names) + indices, True, True)
    if any(elements := [_ELEMENT.fullmatch(name) for name in names]):
        # The elements of one name, such as params[1] and params[0], share their places in order.
        keys = [
            (m[1], int(m[2])) if m else (name, -1) for m, name in zip(elements, names, strict=True)
        ]
        bases = np.unique([base for base, _ in keys], return_inverse=True)[1][indices[firsts]]
        subscripts, formulas = np.array([at for _, at in keys])[indices[firsts]], owners[firsts]
        firsts[np.lexsort((subscripts, bases, formulas))] = firsts[
            np.lexsort((firsts, bases, formulas))
        ]
    ordered = np.sort(firsts)
    slots = np.searchsorted(ordered, firsts[inverse]) - np.searchsorted(owners[ordered], owners)
    table = np.full((len(program), slots.max(initial=-1) + 1), -1)
    table[owners, slots] = indices
    return leaves, slots, table
