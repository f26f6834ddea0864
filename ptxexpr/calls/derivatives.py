"""Says which column each name's derivative goes to."""

from collections.abc import Callable, Sequence

from ptxexpr import options
from ptxexpr.calls.bound import Bound
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.scorer import Scorer
from ptxexpr.calls.tree_formulas import TreeFormulas
from ptxexpr.cuda import streams
from ptxexpr.data.params import is_named
from ptxexpr.errors import DataError, OptionError, did_you_mean
from ptxexpr.passes.autodiff import Wrt
from ptxexpr.runtime.plan import AnyPlan


def check_wrt(wrt: object) -> str | tuple[str, ...]:
    if isinstance(wrt, str) and wrt in ("parameters", "variables"):
        return wrt
    if wrt is None or options.name_of(wrt) is not None:
        raise OptionError(f"wrt must be 'parameters', 'variables' or a list of names, not {wrt!r}")
    return options.check_names(wrt, "wrt") or ()


def count_parameters(formulas: Formulas, params: object) -> int:
    """Return k, the number of derivatives by the declared parameters.

    For trees that the host may not wait to see, it is that of `params`, or else a bound.
    """
    if isinstance(formulas, TreeFormulas) and not (
        params is None or is_named(params) or streams.may_wait()
    ):
        return formulas.given_constants(params).shape[1]
    return formulas.width


def by_parameters(
    formulas: Formulas, bound: Bound | Scorer, params: object, **how: bool
) -> AnyPlan:
    """Differentiate by the declared parameters, in the order of `params`. `how` is for `Wrt`."""
    columns = {name: column for column, name in enumerate(formulas.named or ())}
    width = count_parameters(formulas, params)
    return _by(bound, columns.get, width, constants=width, **how)


def by_columns(bound: Bound) -> AnyPlan:
    """Differentiate by all the data's columns, in their order."""
    return _by(bound, bound.scope.column, len(bound.scope.table))


def by_names(bound: Bound, names: tuple[str, ...]) -> AnyPlan:
    """Differentiate by names. A column may have another in the formulas, such as x0."""
    scope, by_index, by_name = bound.scope, dict[int, int](), dict[str, int]()
    for column, name in enumerate(names):
        if (index := scope.column(name)) is not None:
            if by_index.setdefault(index, column) != column:
                raise DataError(f"{name!r} and {names[by_index[index]]!r} are the same column")
        elif name in scope.parameters:
            by_name[name] = column
        else:
            advice = did_you_mean(name, [*scope.parameters, *bound.job.plan.resolver.variables])
            raise DataError(f"{name!r} is neither a column nor a parameter{advice}")

    def column_of(name: str) -> int | None:
        index = scope.column(name)
        return by_name.get(name) if index is None else by_index.get(index)

    return _by(bound, column_of, len(names))


def by_parameters_and_columns(
    bound: Bound, named: Sequence[str], width: int, columns: Sequence[int]
) -> AnyPlan:
    """Differentiate by `width` parameters, `named` or else constants; and then by these columns."""
    by_name = {name: column for column, name in enumerate(named)}
    by_index = {index: column for column, index in enumerate(columns, width)}

    def column_of(name: str) -> int | None:
        index = bound.scope.column(name)
        return by_name.get(name) if index is None else by_index.get(index)

    return _by(bound, column_of, width + len(columns), constants=width, marks_constant_rows=True)


def _by(
    bound: Bound | Scorer,
    column_of: Callable[[str], int | None],
    width: int,
    *,
    constants: int = 0,
    **how: bool,
) -> AnyPlan:
    """Differentiate by the names that have a column; and by so many of the free constants."""

    def columns(names: tuple[str, ...]) -> tuple[int, ...]:
        return tuple(-1 if (column := column_of(name)) is None else column for name in names)

    plan, resolver = bound.job.plan, bound.job.plan.resolver
    free = range(bound.arguments.parameters.shape[1] - len(resolver.named))
    parameters = *columns(resolver.named), *(i if i < constants else -1 for i in free)
    return plan.differentiated(Wrt(columns(resolver.variables), parameters, width, **how))
