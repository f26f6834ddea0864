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
from ptxexpr.errors import DataError, LimitError, OptionError, did_you_mean, listing
from ptxexpr.frontend.ambiguity import ambiguous_calls, ambiguous_constants, ambiguous_subscripts
from ptxexpr.frontend.source import Source, named_leaves
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.options import Parameters

_ELEMENT = re.compile(r"(.+)\[(0|[1-9][0-9]{0,99})\]")
_MAX_SKIPPED = 1000  # elements of an array that no formula uses, as each still takes a column
_LIKE_A_COLUMN = re.compile(r"[xX]_?\d*")


class FreeFormulas(Formulas):
    """Holds formulas whose free names have become parameters."""

    names: tuple[str, ...]  # of all the formulas
    table: Integers  # (formulas, k): each parameter's index in `names`, or -1 if it is unused

    @staticmethod
    def of(formulas: Formulas, names: tuple[str, ...], width: int) -> "FreeFormulas":
        """Give the names their columns, of which there are at least `width`."""
        source = formulas.source.with_inputs(names)
        leaves, slots, table = _number(source, names)
        table = np.pad(table, ((0, 0), (0, max(width - table.shape[1], 0))), constant_values=-1)
        by_slot, array = table.max(0, initial=-1), _sole_array(names)
        declared = tuple(
            names[index] if index >= 0 else f"{array}[{slot}]"
            for slot, index in enumerate(by_slot.tolist())
        )
        gaps = set(declared) - set(names)
        if (
            ((table == by_slot) | (table < 0)).all()
            and len(declared) == len(names) + len(gaps)
            and (not gaps or (array and gaps.isdisjoint(source.program.variables)))
        ):
            names += tuple(name for name in declared if name in gaps)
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
            matrix = to_matrix(params, self.count, self.named, or_wider=True)
            return matrix if matrix.shape[0] == self.count else params  # which they all share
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
    # The caller's array may be longer than the formulas need, as a skeleton's usually is.
    is_array = params is not None and not is_named(params) and _sole_array(names)
    width = to_matrix(params, formulas.count, None).shape[1] if is_array else 0
    free = formulas.declared.get((names, width))
    if not isinstance(free, FreeFormulas):
        _check_subscripts(source, names)
        source.raise_first(ambiguous_constants(source, names) | ambiguous_calls(source, names))
        formulas.declared.put((names, width), free := FreeFormulas.of(formulas, names, width))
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


def _element(name: str) -> tuple[str, int]:
    """Split p[2] into ("p[]", 2). Any other name is the only element of itself."""
    return (f"{match[1]}[]", int(match[2])) if (match := _ELEMENT.fullmatch(name)) else (name, 0)


def _sole_array(names: tuple[str, ...]) -> str | None:
    """Return the name of the array, if all the names are elements of one."""
    arrays = {match[1] if match else None for match in map(_ELEMENT.fullmatch, names)}
    return arrays.pop() if len(arrays) == 1 else None


def _check_subscripts(source: Source, names: tuple[str, ...]) -> None:
    for name in names:
        if _element(name)[1] >= len(names) + _MAX_SKIPPED:
            error = LimitError(
                f"{name!r} would leave over {_MAX_SKIPPED:,} columns of params unused; number the "
                "elements from 0, or list them as parameters=[...]"
            )
            source.raise_first(dict.fromkeys(source.uses([name])[0].tolist(), error))


def _number(source: Source, names: tuple[str, ...]) -> tuple[Integers, Integers, Integers]:
    """Give each formula's names their columns; return the leaves, their columns and a table.

    An array takes a column for each index up to its highest. A formula's arrays come first and
    then its other names, both as they appear.
    """
    program, index = source.program, {name: i for i, name in enumerate(names)}
    indices = np.array([index.get(name, -1) for name in program.variables], np.int64)
    leaves = named_leaves(program.nodes)
    indices = indices[program.nodes.values[leaves].astype(np.intp)]
    leaves, indices = leaves[indices >= 0], indices[indices >= 0]
    owners, elements = program.owners(leaves), [*map(_element, names)]
    arrays = np.unique([array for array, _ in elements], return_inverse=True)[1][indices]
    subscripts = np.array([at for _, at in elements], np.int64)[indices]
    is_scalar = np.array([not _ELEMENT.fullmatch(name) for name in names], np.bool_)[indices]

    # A block is the columns of one array, or one other name, in one formula.
    _, firsts, blocks = np.unique(owners * len(names) + arrays, True, True)
    widths, starts, formulas = np.zeros_like(firsts), np.zeros_like(firsts), owners[firsts]
    np.maximum.at(widths, blocks, subscripts + 1)
    order = np.lexsort((firsts, is_scalar[firsts], formulas))
    starts[order] = widths[order].cumsum() - widths[order]
    starts -= starts[order[np.searchsorted(formulas, formulas)]]
    slots = starts[blocks] + subscripts
    table = np.full((len(program), slots.max(initial=-1) + 1), -1)
    table[owners, slots] = indices
    return leaves, slots, table
