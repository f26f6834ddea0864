"""Formulas that are held as a forest, and become IR only when something needs that."""

from collections.abc import Mapping
from contextlib import suppress

from ptxexpr.backends import forests
from ptxexpr.backends.gpu import device_reader
from ptxexpr.calls.formulas import Formulas, Placement
from ptxexpr.cuda import discovery
from ptxexpr.errors import OutOfMemoryError, PtxExprError, host_memory
from ptxexpr.frontend import check_prefix, from_prefix
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.frontend.source import Source
from ptxexpr.ir.trees import Forest
from ptxexpr.options import Parameters


class TreeFormulas(Formulas):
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
        source: Source | None = self.forest.derived.get(Source)
        if source is None:
            with host_memory():
                source = self.forest.derived.setdefault(Source, self._convert())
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
