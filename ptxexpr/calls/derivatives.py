"""Says which column each name's derivative goes to."""

from collections.abc import Callable

from ptxexpr import options
from ptxexpr.calls.bound import Bound
from ptxexpr.calls.formulas import Formulas
from ptxexpr.errors import DataError, OptionError, did_you_mean
from ptxexpr.passes.autodiff import Wrt
from ptxexpr.runtime.plan import Plan


def check_wrt(wrt: object) -> str | tuple[str, ...]:
    if isinstance(wrt, str) and wrt in ("parameters", "variables"):
        return wrt
    if wrt is None or options.name_of(wrt) is not None:
        raise OptionError(f"wrt must be 'parameters', 'variables' or a list of names, not {wrt!r}")
    return options.check_names(wrt, "wrt") or ()


def by_parameters(formulas: Formulas, plan: Plan, **how: bool) -> Plan:
    """Differentiate by the declared parameters, in the order of `params`. `how` is for `Wrt`."""
    columns = {name: column for column, name in enumerate(formulas.named or ())}
    return _by(formulas, plan, columns.get, formulas.width, constants=True, **how)


def by_columns(formulas: Formulas, bound: Bound) -> Plan:
    """Differentiate by all the data's columns, in their order."""
    return _by(formulas, bound.job.plan, bound.scope.column, len(bound.scope.table))


def by_names(formulas: Formulas, bound: Bound, names: tuple[str, ...]) -> Plan:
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

    return _by(formulas, bound.job.plan, column_of, len(names))


def _by(
    formulas: Formulas,
    plan: Plan,
    column_of: Callable[[str], int | None],
    width: int,
    *,
    constants: bool = False,
    **how: bool,
) -> Plan:
    """Differentiate by the names that have a column; and by the free constants, if `constants`."""

    def columns(names: tuple[str, ...]) -> tuple[int, ...]:
        return tuple(-1 if (column := column_of(name)) is None else column for name in names)

    resolver, free = plan.resolver, formulas.max_constants
    named = resolver.parameters[: len(resolver.parameters) - free]
    parameters = *columns(named), *(range(free) if constants else [-1] * free)
    wrt = Wrt(columns(resolver.variables), parameters, width, **how)
    return plan.differentiated(wrt)
