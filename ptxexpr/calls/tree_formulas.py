"""Formulas that are held as a forest, and become IR only when something needs that."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from ptxexpr.backends import forests
from ptxexpr.backends.cpu.backend import CPU
from ptxexpr.backends.gpu import device_reader
from ptxexpr.backends.selection import backend_at
from ptxexpr.calls import tree_edits
from ptxexpr.calls.formulas import Formulas, Placement
from ptxexpr.cuda import discovery, streams
from ptxexpr.data.alignment import FormulaLabels
from ptxexpr.data.params import is_named, to_matrix
from ptxexpr.data.sample import host_indices, to_index
from ptxexpr.errors import DataError, OutOfMemoryError, PtxExprError, host_memory
from ptxexpr.frontend import check_prefix, from_prefix, to_prefix
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.frontend.source import Source, check_same_dialect, concatenate
from ptxexpr.ir.program import MAX_NODES, Floats, Integers
from ptxexpr.ir.trees import ORIGIN, Counts, Forest, most_leaves
from ptxexpr.options import Parameters
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.util.lazy import lazy
from ptxexpr.util.strided import Array, View

# Forests are joined as IR if padding them to one width would add more nodes than this.
_MAX_PADDING = 2**28


class TreeFormulas(Formulas):
    """Takes shapes from the forest's width, where the host has not seen it and may not wait."""

    forest: Forest
    named = None

    def __init__(
        self,
        forest: Forest,
        dialect: Vocabulary,
        variables: tuple[str, ...] | None,
        parameters: Parameters,
        placement: Placement,
    ) -> None:
        self.forest, self.count, self.dialect = forest, forest.count, dialect
        self.variables, self.parameters, self.placement = variables, parameters, placement

    @property
    def source(self) -> Source:  # type: ignore[override]
        """Return the IR. The first time, that waits for trees that are on a GPU."""
        sources, names = self.forest.derived.of(Source), (self.dialect, self.variables)
        if (source := sources.get(names)) is None:
            with host_memory():
                source = sources.setdefault(names, self._convert())
        return source

    def _convert(self) -> Source:
        forest, names = self.forest, (self.dialect, self.variables)
        if forest.ordinal is not None:
            outline, device = forests.outline(forest), discovery.SYSTEM.device(forest.ordinal)
            with suppress(OutOfMemoryError), device:
                if source := device_reader.from_trees(device, forest.trees, outline, *names):
                    return source
        return from_prefix.from_trees(forests.on_host(forest), *names)

    @property
    def errors(self) -> Mapping[int, PtxExprError]:
        counts = self.forest.counts
        if counts and counts.numbers.min(initial=0) >= 0:
            return {}
        return check_prefix.errors_of(*forests.outline(self.forest)[-2:])

    def _declare(self, parameters: Parameters) -> Formulas:
        if parameters != "constants":
            return super()._declare(parameters)
        return TreeFormulas(self.forest, self.dialect, self.variables, parameters, self.placement)

    def to_evaluate(self, params: object) -> Formulas:
        """Return self, as a table of the constants is no larger than the trees."""
        return self

    def check_no_equation(self) -> None:
        """Do nothing, as only text and sympy have equations."""

    def _over(self, forest: Forest) -> "TreeFormulas":
        return TreeFormulas(forest, self.dialect, self.variables, self.parameters, self.placement)

    def current(self) -> "TreeFormulas":
        """Drop all that was derived from trees that a graph may have rewritten since."""
        if not (forest := self.forest).replayed:
            return self
        fresh = forests.adopt(forest.trees, forest.grammar, forest.counts)
        fresh.replayed = True
        return self._over(fresh)

    def _counts(self) -> Counts:
        return self.forest.counts or Counts(*forests.outline(self.forest)[2:4])

    # Constants

    @lazy
    def constant_counts(self) -> Integers:
        if self.parameters != "constants":
            return np.zeros(self.count, np.int64)
        return self._counts().numbers.clip(0).astype(np.int64)

    @lazy
    def constants(self) -> Floats:
        return np.asarray(tree_edits.numbers(CPU, self.forest, self.max_constants))

    @property
    def width(self) -> int:
        """Return k. It is `max_constants`, unless that would take a wait that is not allowed."""
        if self.parameters != "constants" or self.forest.counts or streams.may_wait():
            return self.max_constants
        return most_leaves(self.forest.grammar, self.forest.width)

    def constants_on(self, backend: LocalBackend) -> Array:
        """Return a new array of the constants: (formulas, width). It needs `with backend:`."""
        return tree_edits.numbers(backend, self.forest, self.width)

    def given_constants(self, params: object) -> Array:
        """View an array of constants as (1, k) or (formulas, k), with no wait.

        If the host has not seen the trees, a loop must compare k with their `numbers`.
        """
        forest = self.forest
        names = range(self.max_constants) if forest.counts else None
        matrix = to_matrix(params, self.count, names, or_wider=True)
        (rows, k), most = matrix.shape, most_leaves(forest.grammar, forest.width)
        if rows != self.count and k > most:
            raise DataError(
                f"params has shape ({k},), but no formula can have more than {most} constant(s); "
                f"for a row for each formula, give it the shape ({self.count}, k)"
            )
        return matrix

    def holding(self, params: object) -> Formulas:
        if not isinstance(free := self.with_parameters(params), TreeFormulas):
            return super().holding(params)
        if params is None or is_named(params):
            self._check_used(params)
            return self
        matrix, ordinal = free.given_constants(params), self.forest.ordinal
        if ordinal is None and isinstance(matrix, View) and not streams.may_wait():
            ordinal = matrix.device
        with (backend := backend_at(ordinal)):
            return self._over(tree_edits.with_numbers(backend, self.forest, matrix))

    # What a Population gives of itself. It is queued on the forest's GPU if the call may not wait.

    def take(self, index: object, labels: FormulaLabels) -> tuple[Formulas, FormulaLabels]:
        chosen = to_index(index, self.count, "the index")
        if isinstance(chosen, View) and (
            chosen.device != self.forest.ordinal or chosen.dtype == bool
        ):
            chosen = host_indices(chosen, self.count, "the index")
        with (backend := backend_at(self.forest.ordinal)):
            forest = tree_edits.take(backend, self.forest, chosen, labels.values is not None)
        return (part := self._over(forest)), FormulaLabels(part._origins)

    def _origins(self) -> Integers:
        origins: Integers = (
            forests.outline(self.current().forest).details[:, ORIGIN].astype(np.int64)
        )
        return origins

    def get_sizes(self) -> Array:
        if streams.may_wait():
            return self._counts().sizes.astype(np.int64)
        with (backend := backend_at(self.forest.ordinal)):
            return tree_edits.widen(backend, forests.on(self.forest, backend).sizes, MAX_NODES)

    def get_constants(self) -> Array:
        if streams.may_wait():
            return super().get_constants()
        with (backend := backend_at(self.forest.ordinal)):
            return self.constants_on(backend)

    def get_constant_counts(self) -> Array:
        if streams.may_wait():
            return super().get_constant_counts()
        with (backend := backend_at(self.forest.ordinal)):
            return tree_edits.widen(backend, forests.on(self.forest, backend).numbers, self.width)

    def to_prefix(self, operators: tuple[str, ...], width: int | None) -> Sequence[Array]:
        forest, longest, may_wait = self.forest, self.forest.width, streams.may_wait()
        table = to_prefix.code_table(operators, self.dialect, self.parameters)
        if forest.counts or may_wait:
            sizes, numbers = self._counts()
            longest = int(np.where(numbers < 0, 1, sizes).max(initial=0))
        wanted = longest if width is None else width
        if not wanted or (
            may_wait and (wanted < longest or any(table[[*forest.grammar.codes]] < 0))
        ):
            return super().to_prefix(operators, width)  # which can name what does not fit
        with (backend := CPU if may_wait else backend_at(forest.ordinal)):
            return tree_edits.to_prefix(backend, forest, table, wanted)


def join(parts: Sequence[Formulas], placement: Placement) -> Formulas:
    """Concatenate formulas that have the same `variables` and `parameters`."""
    first, held = parts[0], [part.forest for part in parts if part.forest]
    width = max((forest.width for forest in held), default=0)
    if len(held) < len(parts) or sum(f.count * (width - f.width) for f in held) > _MAX_PADDING:
        joined = first.like(concatenate([part.source for part in parts]), first.parameters)
        joined.placement = placement
        return joined
    check_same_dialect(part.dialect for part in parts)
    ordinals = placement.ordinal, *(forest.ordinal for forest in held)
    with (backend := backend_at(next((each for each in ordinals if each is not None), None))):
        forest = tree_edits.concatenate(backend, held)
    return TreeFormulas(forest, first.dialect, first.variables, first.parameters, placement)
