"""Formulas whose names have their roles, with the code that is derived from them."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ptxexpr.ir.program import Program
from ptxexpr.ir.trees import Grammar
from ptxexpr.passes.autodiff import Wrt
from ptxexpr.passes.bind_names import Resolver
from ptxexpr.passes.cse import NO_CSE, CommonSubexpressions
from ptxexpr.passes.encode_trees import AS_WRITTEN, FOLDED, Columns
from ptxexpr.passes.fuse import fuse
from ptxexpr.passes.pipeline import EncodeOptions, Encoding, encode, simplified
from ptxexpr.passes.tabulate import NOTHING_TABULATED, Tabulated
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.lazy import lazy
from ptxexpr.util.strided import Array, Shape

T = TypeVar("T")
ColumnIndices: TypeAlias = tuple[int, ...]  # the index of each variable's column in a table

NO_PARAMETERS: Array = np.empty((1, 0))  # for a `TreePlan`, this very array leaves them as written
_MAX_CACHED = 64


class TreeForm(NamedTuple):
    """Holds all of a forest that code and launches depend on."""

    grammar: Grammar
    count: int  # type: ignore[assignment]
    width: int
    has_parameters: bool  # whether its NUMBERs are parameters, and so are never folded


class _BasePlan:
    """Describes formulas to a back end, and caches their executables. It holds no data."""

    fused: "Plan | None" = None  # its formulas as one, which a `Store` may run in their place

    def __init__(
        self,
        resolver: Resolver,
        wrt: Wrt | None,
        count: int,
        nodes: int,
        columns: int,
        outputs: int,
    ) -> None:
        self.resolver, self.wrt, self.count, self.nodes = resolver, wrt, count, nodes
        self.in_order: ColumnIndices = tuple(range(columns))
        self.outputs, width = outputs, wrt.width if wrt else outputs
        self.output_shape: Shape = (width,) if wrt or outputs else ()  # for one formula and row
        self._cache: FifoCache[Hashable, Any] = FifoCache(_MAX_CACHED)

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gave for this key, which may last as long as the plan does."""
        entry: tuple[T] | None = self._cache.get(key)  # in a tuple, as it may be None
        if entry is None:
            self._cache.put(key, entry := (make(),))
        return entry[0]


class Plan(_BasePlan):
    """Holds a program, and caches its bytecode."""

    def __init__(
        self,
        source: Program,
        resolver: Resolver,
        wrt: Wrt | None = None,
        common: CommonSubexpressions = NO_CSE,
        *,
        outputs: int = 0,
        reused: bool = False,
        fused: bool = False,
    ) -> None:
        """With `wrt` the outputs are derivatives. `common` values are read from further columns.

        A source whose formulas end in OUTPUT nodes 0 to k has `outputs` = k. Output 0 is the
        prediction, and the others are what a sink stores or multiplies, as it does derivatives.
        `reused` is the caller's promise of many calls, which repay compiling at once. With `fused`,
        a `Store` computes what the formulas have in common once.
        """
        columns = len(resolver.variables) + common.columns
        super().__init__(resolver, wrt, len(source), source.size, columns, outputs)
        self.source, self._common, self.reused = source, common, reused
        if fused and len(source) > 1:
            self.fused = Plan(fuse(source), resolver, outputs=len(source) - 1)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it for a process that has the same operators, and derives the rest anew."""
        assert not self._common.columns  # which are chosen where the plan runs
        return partial(Plan, outputs=self.outputs), (self.source, self.resolver, self.wrt)

    @lazy
    def program(self) -> Program:
        """The simplified IR."""
        return simplified(self.source, self.resolver)

    def options(self, column_indices: ColumnIndices) -> EncodeOptions:
        return EncodeOptions(self.resolver, column_indices, self.wrt, self._common)

    def encoding(self, column_indices: ColumnIndices | None = None) -> Encoding:
        """Encode it on the host, for a table with the variables in these columns, or in order."""
        indices = self.in_order if column_indices is None else column_indices

        def make() -> Encoding:
            encoding = encode(self.source, self.options(indices))
            numbers = np.arange(1, self.outputs + 1, dtype=np.int32)
            return (
                Encoding(encoding.code, np.tile(numbers, (self.count, 1)))
                if self.outputs
                else encoding
            )

        return self.cached((Encoding, indices), make)

    def differentiated(self, wrt: Wrt) -> "Plan":
        return self.cached(wrt, lambda: Plan(self.source, self.resolver, wrt, self._common))


class TreePlan(_BasePlan):
    """Stands for any `Forest` of one form, whose trees each call has in its `Arguments`.

    So a search's generations share their executables. Only a local back end runs one, whole.
    """

    def __init__(
        self,
        form: TreeForm,
        resolver: Resolver,
        variable_of: tuple[int, ...],
        wrt: Wrt | None = None,
        tabulated: Tabulated = NOTHING_TABULATED,
    ) -> None:
        """`variable_of` maps a tree's column number to one of the resolver's variables, or -1.

        What is `tabulated` is read from further columns.
        """
        self.form, self.variable_of, self._tabulated = form, variable_of, tabulated
        self.grammar, count, self.width, self.has_parameters = form
        columns = tabulated.starts(self.grammar)[-1] if tabulated.codes else len(resolver.variables)
        super().__init__(resolver, wrt, count, count * self.width, columns, 0)  # nodes, at most

    def differentiated(self, wrt: Wrt) -> "TreePlan":
        return self.cached(wrt, lambda: TreePlan(self.form, self.resolver, self.variable_of, wrt))

    def folding(self) -> "TreePlan":
        """Return the plan for such trees when their NUMBERs are not parameters."""
        form = self.form._replace(has_parameters=False)
        return self.cached(form, lambda: TreePlan(form, self.resolver, self.variable_of))

    def columns(self, column_indices: ColumnIndices) -> Columns:
        """Describe a table that has the variables in these columns."""
        indices = (-1 if index < 0 else column_indices[index] for index in self.variable_of)
        return Columns(tuple(indices), self._tabulated)

    def parameter_count(self, parameters: Array) -> int:
        """Return what `encode_tree` takes for a call's `Arguments.parameters`."""
        if not self.has_parameters:
            return FOLDED
        return AS_WRITTEN if parameters is NO_PARAMETERS else parameters.shape[1]


AnyPlan: TypeAlias = Plan | TreePlan
