"""Binds a forest to data without a look at its trees, and chooses when to do so.

The trees may use any column, so every column that can be read is bound. The binding depends only
on the forest's form, and so serves every generation of a search.
"""

import contextlib
import enum
from collections.abc import Hashable
from typing import NamedTuple

from ptxexpr.backends import forests
from ptxexpr.backends.deduplicated import is_worth_analysing
from ptxexpr.backends.gpu.device_program import goes_to_gpu
from ptxexpr.calls.formulas import Formulas, Prepared
from ptxexpr.calls.tree_formulas import TreeFormulas
from ptxexpr.cuda import streams
from ptxexpr.data import binding
from ptxexpr.data.adapters import ColumnSource, Naming
from ptxexpr.data.binding import Binding
from ptxexpr.data.params import is_named, stack
from ptxexpr.data.scope import Scope
from ptxexpr.data.store import ColumnStore
from ptxexpr.errors import PtxExprError
from ptxexpr.frontend.source import Source
from ptxexpr.frontend.text.reader import macros_of
from ptxexpr.ir.program import VARIABLE, Program
from ptxexpr.ir.trees import Derived, Forest
from ptxexpr.ops.machine import FLOAT32
from ptxexpr.options import Settings
from ptxexpr.passes import capacity
from ptxexpr.passes.bind_names import Resolver
from ptxexpr.passes.encode_trees import can_encode, words_for
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.plan import NO_PARAMETERS, TreeForm, TreePlan
from ptxexpr.runtime.sinks import Store
from ptxexpr.util.fifo_cache import FifoCache

_MAX_COLUMNS = 4096  # to bind in case a tree uses them
_MAX_WORDS = 2**31  # as a GPU counts them in 32 bits
_DIFFERENTIATING_BYTES = 2**31  # more than the workspaces, bytecode and slots of most fits
_MAX_BYTECODES = 4  # that a forest keeps, as each Dataset and each stream has its own


class Derivatives(enum.IntEnum):
    """Says which a call takes; see `Wrt.strict`."""

    NONE, FAST, STRICT = range(3)


class TreeBinding(NamedTuple):
    """Holds no data."""

    prepared: Prepared  # with a `TreePlan`
    source: Source  # that stood for the trees, with a formula for each column
    readable: int  # how many of the first column numbers are all bound

    def covers(self, formulas: Formulas) -> bool:
        """Tell whether no tree is known to use another column. Its IR would say what is wrong."""
        forest = formulas.forest
        assert forest
        return forest.ordinal is not None or forest.max_column < self.readable


_bindings: FifoCache[Hashable, tuple[TreeBinding | None]] = FifoCache(64)


def suits_trees(
    formulas: Formulas,
    params: object,
    rows: int,
    backend: LocalBackend,
    settings: Settings,
    differentiated: Derivatives,
) -> bool:
    """Choose between a forest's own encoder, and IR with the full passes.

    Those take some waits and several times as long, but share subexpressions, which repays them on
    many rows. They also take what the encoder does not: named parameters, and a budget.
    """
    forest = formulas.forest
    if not (forest and forest.count) or settings.engine == "compiled" or settings.budget:
        return False
    if params is not None and (formulas.parameters is None or is_named(params)):
        return False
    must_queue = backend.ordinal is not None and not streams.may_wait()
    if differentiated:  # Strict ones take long to encode, and only IR keeps its bytecode.
        return must_queue or (differentiated is Derivatives.FAST and _can_spare(forest, backend))
    if must_queue or rows < backend.min_shared_rows:
        return True
    nodes = int(forest.counts.sizes.sum()) if forest.counts else forest.count * forest.width
    return forest.count > 1 and not is_worth_analysing(nodes, rows, backend)


def _can_spare(forest: Forest, backend: LocalBackend) -> bool:
    """Tell whether there are enough trees to differentiate on a GPU, and memory for its bounds."""
    if backend.ordinal is None or not goes_to_gpu(forest.count * forest.width, forest.width):
        return False
    with backend:
        return backend.available(_DIFFERENTIATING_BYTES) == _DIFFERENTIATING_BYTES


def has_room(forest: Forest, backend: LocalBackend, differentiated: Derivatives) -> bool:
    """Tell whether a GPU can spare the most that the bytecode could take, and a fault record."""
    try:
        backend.fault_record()
    except MemoryError:  # as nothing can be pinned
        return False
    words, spare = words_for(forest.grammar, forest.width), backend.max_cse_bytes
    if differentiated:
        strict = differentiated is Derivatives.STRICT
        words, spare = (
            capacity.of_derivatives(forest.grammar, forest.width, strict).words,
            4 * spare,
        )
    return backend.ordinal is None or forest.count * words < min(_MAX_WORDS, spare // 8)


def bind_to_store(
    formulas: Formulas,
    store: ColumnStore,
    params: object,
    variables: tuple[str, ...] | None,
    settings: Settings,
    rows: int,
    differentiated: Derivatives,
) -> TreeBinding | None:
    """Find the binding to a resident store, if the trees suit a pass over so many of its rows."""
    forest, backend = formulas.forest, store.backend
    if not (forest and store.table and store.budget is None):
        return None
    if not suits_trees(formulas, params, rows, backend, settings, differentiated):
        return None
    form = forest.grammar, forest.count, forest.width, differentiated
    declared = formulas.dialect, formulas.variables, formulas.parameters, variables
    if (entry := _bindings.get(key := (store.token, form, declared, settings.fast))) is None:
        store.schema.check(variables)
        names = formulas.variables if variables is None else variables
        table = store.schema.open(store.columns(), naming(formulas, names))
        bound = bind_trees(formulas, table, names, settings._replace(format=store.format))
        entry = (bound[0] if bound and has_room(forest, backend, differentiated) else None,)
        _bindings.put(key, entry)
    return entry[0] if entry[0] and entry[0].covers(formulas) else None


def naming(formulas: Formulas, variables: tuple[str, ...] | None) -> Naming:
    """Say how to name the data's columns. A 1-D array is the trees' first."""
    first = formulas.variables[:1] if formulas.variables else [formulas.dialect.column(0)]
    return Naming(variables, formulas.dialect, first)


def bind_trees(
    formulas: Formulas, table: ColumnSource, variables: tuple[str, ...] | None, settings: Settings
) -> tuple[TreeBinding, Binding] | None:
    """Bind the columns, or return None if the trees must be looked at after all."""
    forest, dialect, declared = formulas.forest, formulas.dialect, formulas.variables
    assert forest
    if not can_encode(forest.grammar, forest.width):
        return None
    numbers = (dialect.column_index(name) or 0 for name in table.names())  # as a mapping has gaps
    count = len(declared) if declared is not None else max(len(table), 1 + max(numbers, default=0))
    if count > _MAX_COLUMNS:
        return None

    def source_of(names: list[str]) -> Source:
        leaves = Program.of([[(VARIABLE, (), i)] for i in range(len(names))], names).nodes
        program = Program(leaves, tuple(names), (), macros_of(dialect))
        return Source(program, dialect, numbered=frozenset(names if declared is None else ()))

    names, variable_of = list[str](), [-1] * count
    for number, name in enumerate(declared or map(dialect.column, range(count))):
        with contextlib.suppress(PtxExprError):
            binding.bind(source_of([name]), lambda _: table, {}, variables)
            variable_of[number] = len(names)
            names.append(name)
    source = source_of(names)
    try:
        found = binding.bind(source, lambda _: table, {}, variables)
        Scope(source, table, (), variables).check_formulas(found.positional)
    except PtxExprError:  # which depends on the columns that are used together
        return None
    if found.parameters:  # a mapping's scalars
        return None
    form = TreeForm(forest.grammar, forest.count, forest.width, formulas.parameters == "constants")
    plan = TreePlan(form, Resolver(names, found.roles), tuple(variable_of))
    fast = settings.fast and (settings.format or found.format) is FLOAT32
    prepared = Prepared(Job(plan, Store(), fast, cse=True), found.column_indices, {})
    return TreeBinding(prepared, source, [*variable_of, -1].index(-1)), found


def tree_arguments(
    formulas: Formulas,
    params: object,
    backend: LocalBackend,
    settings: Settings,
    differentiated: Derivatives,
) -> Arguments:
    """Bring the trees and any parameters to the back end."""
    assert isinstance(formulas, TreeFormulas)
    forest, parameters = formulas.forest, NO_PARAMETERS
    if params is not None:
        parameters = stack([], formulas.given_constants(params), forest.count, backend.ordinal)
    elif differentiated and formulas.parameters:
        with backend:
            parameters = formulas.constants_on(backend)
    here = Forest(forests.on(forest, backend), forest.grammar, forest.counts)
    # Bytecode lasts beyond the call only if it holds no fault, is computed now and is small.
    if forest.ordinal is None and not (streams.is_capturing() or differentiated):
        if forest.code is None or sum(map(len, forest.code.values())) > _MAX_BYTECODES:
            forest.code = Derived()
        here.derived = forest.code
    return Arguments(parameters, 0.0, None, None, None, settings.progress, here)
