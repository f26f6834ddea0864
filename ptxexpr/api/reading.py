"""Every form in which a public function takes its formulas."""

from typing import Any

from ptxexpr import frontend, options
from ptxexpr.api.dialect import DialectLike, check_dialect
from ptxexpr.api.population import Population, is_batch
from ptxexpr.calls.formulas import Formulas
from ptxexpr.errors import OptionError, host_memory


def read(
    expr: Any,
    variables: tuple[str, ...] | None,
    parameters: options.Parameters,
    dialect: DialectLike,
    params: object,
) -> tuple[Formulas, bool]:
    """The formulas, and whether the result has an axis for them."""
    if isinstance(expr, Population):
        formulas = expr._formulas
        if parameters not in (None, formulas.parameters):
            raise OptionError("a Population has its parameters; declare them when it is made")
        if dialect is not None and check_dialect(dialect) != formulas.source.dialect:
            raise OptionError("a Population has its dialect; name it when it is made")
    elif is_batch(expr):
        expr = Population(expr, parameters=parameters, dialect=dialect)
    else:
        with host_memory():
            source = frontend.read(expr, check_dialect(dialect))
            return Formulas.declare(source, variables, parameters), False
    if params is not None:
        expr._labels.check_params(params, len(expr))
    return expr._formulas, True
