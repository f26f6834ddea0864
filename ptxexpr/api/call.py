"""Checks what the public functions have in common: formulas, data and keywords."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ptxexpr import frontend, options
from ptxexpr.api.dataset import Dataset, check_no_stream
from ptxexpr.api.dialect import DialectLike, check_dialect
from ptxexpr.api.keywords import CallKeywords, CompileKeywords, Keywords, check_known
from ptxexpr.api.population import Population, is_batch
from ptxexpr.api.scope import CallScope
from ptxexpr.calls import free_names
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.sampled import Sampled
from ptxexpr.data.adapters import ColumnSource, Naming, open_table, without_rows
from ptxexpr.data.alignment import check_mask
from ptxexpr.errors import DataError, InputTypeError, OptionError, host_memory
from ptxexpr.frontend.source import Source
from ptxexpr.options import Settings

_DEFAULT_SETTINGS = Settings.of(None, None)


class Call(NamedTuple):
    """The shared arguments of one call."""

    formulas: Formulas
    many: bool  # whether the result has an axis for the formulas
    variables: tuple[str, ...] | None
    params: object
    out: object
    scope: CallScope  # which gives the settings, when it is entered

    @staticmethod
    def of(
        function: str, formulas: object, data: object, keywords: Keywords, group: object = None
    ) -> "Call":
        settings, variables, parameters = _DEFAULT_SETTINGS, None, None
        if not CallKeywords.__optional_keys__.issuperset(keywords):
            check_known(keywords, Keywords, function)
            settings, (variables, parameters) = settings_of(keywords), names_of(keywords)
        get, params = keywords.get, keywords.get("params")
        held, many = _read(formulas, variables, parameters, keywords.get("dialect"), params, group)
        if held.parameters == "free":
            held, params = resolve_free(held, data, variables, params)
        scope = CallScope(
            settings,
            function,
            get("stream"),
            get("memory_budget"),
            get("progress", False),
            get("wait", True),
        )
        return Call(held, many, variables, params, get("out"), scope)

    def sample(
        self, data: object, rows: object, settings: Settings, group: object = None
    ) -> Sampled:
        if not isinstance(data, Dataset):
            kind = type(data).__name__
            raise InputTypeError(f"the data must be a px.Dataset(X, y), with targets, not a {kind}")
        cluster, store = data._cluster, data._open()
        if store.target_shape is None:
            raise DataError("the Dataset has no y to score against; make it as Dataset(X, y)")
        if cluster:
            check_no_stream()
        if rows is not None:
            check_mask(rows, "rows", "the data", data._index)
        sampled = Sampled(store, cluster, self.variables, rows, settings)
        return sampled if group is None else sampled.on_groups(group, self.formulas.count)


def resolve_free(
    formulas: Formulas, data: Any, variables: tuple[str, ...] | None, params: object
) -> tuple[Formulas, object]:
    """Resolve parameters="free" by the names of the data's columns, without reading any."""
    with host_memory():
        return free_names.resolve(formulas, partial(outline, data), variables, params)


def outline(data: object, naming: Naming) -> ColumnSource:
    """Name the columns of a Dataset or of other data, without reading any."""
    if isinstance(data, Dataset):
        store = data._open()
        return store.schema.open([np.empty(0)] * store.width, naming)
    return open_table(without_rows(data), naming, stacked=True)


def settings_of(keywords: CompileKeywords) -> Settings:
    engine, fast = keywords.get("engine", "auto"), keywords.get("fast_math", False)
    return Settings.of(keywords.get("dtype"), keywords.get("device"), engine, fast)


def names_of(keywords: CompileKeywords) -> tuple[tuple[str, ...] | None, options.Parameters]:
    """Check `variables` and `parameters`."""
    variables = options.check_names(keywords.get("variables"), "variables")
    return variables, options.check_parameters(keywords.get("parameters"))


def _read(
    expr: Any,
    variables: tuple[str, ...] | None,
    parameters: options.Parameters,
    dialect: DialectLike,
    params: object,
    group: object,
) -> tuple[Formulas, bool]:
    """Read formulas in any form; also tell whether they are a population."""
    if isinstance(expr, Source):  # of a fit to one formula
        return Formulas.declare(expr, variables, parameters), False
    if isinstance(expr, Population):
        formulas = expr._held.current()
        if parameters not in (None, formulas.parameters):
            raise OptionError("a Population has its parameters; declare them when it is made")
        if dialect is not None and check_dialect(dialect) != formulas.dialect:
            raise OptionError("a Population has its dialect; name it when it is made")
    elif is_batch(expr):
        formulas = (expr := Population(expr, parameters=parameters, dialect=dialect))._formulas
    else:
        with host_memory():
            source = frontend.read(expr, check_dialect(dialect))
            return Formulas.declare(source, variables, parameters), False
    if params is not None:
        expr._labels.check_params(params, len(expr))
    if group is not None:
        expr._labels.check_group(group, len(expr))
    return formulas, True
