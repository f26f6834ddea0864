"""The public functions."""

from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

from numpy.typing import DTypeLike

from ptxexpr import frontend, options
from ptxexpr.cuda import discovery
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.data.binding import bind, check_out, named_params
from ptxexpr.engines.dispatch import choose_device, execute
from ptxexpr.engines.job import Job, Plan
from ptxexpr.errors import DataError, OutOfMemoryError, did_you_mean, listing
from ptxexpr.frontend import stored
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.options import Engine
from ptxexpr.passes.resolve import Role, resolve
from ptxexpr.passes.simplify import simplify
from ptxexpr.ptx.formula import FormulaKernel, most_lanes
from ptxexpr.ptx.layout import Layout
from ptxexpr.ptx.targets import DEFAULT_ARCH, ptx_version
from ptxexpr.recent import Recent
from ptxexpr.shortcut import Inputs, Shortcut, survey
from ptxexpr.strided import View

Names: TypeAlias = Iterable[Any] | None  # strings or sympy symbols

# `evaluate` remembers so many formulas, of up to so many nodes.
_MOST_REMEMBERED, _LARGEST_REMEMBERED = 256, 2000
# A formula keeps this many plans and shortcuts, for the different data that it meets.
_MOST_VARIANTS = 16

_remembered: Recent[Hashable, tuple["CompiledFormula", object]] = Recent(_MOST_REMEMBERED)


def evaluate(
    expr: object,
    data: object,
    *,
    params: object = None,
    variables: Names = None,
    parameters: Names = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    engine: Engine = "auto",
    out: object = None,
) -> Any:
    """A formula's value on every row of the data.

    Args:
        expr: A sympy expression or a string.
        data: A mapping of names to arrays and scalars, which broadcast together; a pandas, polars
            or Arrow table; a structured array; a (rows, columns) array; or a 1-D array for a
            formula of one variable.
        params: Values that can change without a new compile: a mapping, or an array in the order
            of `parameters`.
        variables: The names of an array's columns. The default is x0, x1, ...
        parameters: The names of the parameters, for `params` given as an array.
        dtype: "float32" or "float64". By default float32 if the columns used all are.
        device: "cpu", "cuda" or "cuda:1". By default where the data is; for host data, the GPU if
            one is usable. A device that is named never falls back to another.
        engine: On the GPU, "compiled" gives the formula its own kernel and "interpreted" does
            not. "auto" compiles unless the formula is very large. The results are the same.
        out: An array of the result's shape and dtype to fill and return.

    Returns:
        A NumPy array for host data, and a `DeviceArray` for device data.

    Raises:
        PtxExprError: For any bad input, before anything is written.
    """
    if variables is not None or parameters is not None:
        variables = options.check_names(variables, "variables")
        parameters = options.check_names(parameters, "parameters")
    # Sympy's own hash recurses. An id will do, as the expression is kept with its formula.
    identity = expr if type(expr) is str else id(expr)
    key = identity, variables, parameters, options.check_dtype(dtype), device, engine
    try:
        formula, _ = _remembered.get(key, (None, None))
    except TypeError:  # a device or an engine that cannot be hashed, and is refused next
        formula = None
    if formula is None:
        formula = CompiledFormula(
            expr,
            variables=variables,
            parameters=parameters,
            dtype=dtype,
            device=device,
            engine=engine,
        )
        if len(formula._source.program.codes) <= _LARGEST_REMEMBERED:
            _remembered.put(key, (formula, expr))
    return formula(data, params=params, out=out)


class CompiledFormula:
    """A formula that was read once and can be called many times, from any thread."""

    def __init__(
        self,
        expr: object,
        *,
        variables: Names = None,
        parameters: Names = None,
        dtype: DTypeLike | None = None,
        device: str | None = None,
        engine: Engine = "auto",
    ) -> None:
        self._variables = options.check_names(variables, "variables")
        self._parameters = options.check_names(parameters, "parameters")
        self._format = options.check_dtype(dtype)
        self._place = options.check_device(device)
        self._engine = options.check_engine(engine)
        self._device = device
        self._source = frontend.read(expr)
        self._names = frozenset(self._source.program.variables)
        self._plans: Recent[tuple[Role, ...], Plan] = Recent(_MOST_VARIANTS)
        self._shortcuts: Recent[Hashable, Shortcut] = Recent(_MOST_VARIANTS)

    def __call__(self, data: object, *, params: object = None, out: object = None) -> Any:
        """As `evaluate`. The first call with each dtype and memory layout builds a kernel."""
        given = named_params(params, self._parameters)
        inputs = survey(self._names, data, given, out)
        shortcut = inputs and self._shortcuts.get(inputs.key)
        if inputs and shortcut and (result := shortcut.run(inputs, out)) is not None:
            return result
        try:
            return self._call(data, given, out, inputs)
        except MemoryError as error:
            if isinstance(error, OutOfMemoryError):
                raise
            raise OutOfMemoryError(f"no room in host memory: {error}") from None

    def _call(
        self, data: object, given: dict[str, object], out: object, inputs: Inputs | None
    ) -> Any:
        roles, columns, scalars, shape, fmt, home = bind(self._source, data, given, self._variables)
        fmt = self._format or fmt
        target = None if out is None else check_out(out, shape, fmt, home)
        if isinstance(target, View):
            home = target.device
        device = choose_device(self._place, home)
        job = Job(self._plan(roles), fmt, shape, columns, scalars)
        result = execute(job, device, self._engine, target, home)
        if inputs and device and (found := Shortcut.of(device, job, self._engine, result, inputs)):
            self._shortcuts.put(inputs.key, found)

        if out is not None:
            return out
        if isinstance(result, View):
            return DeviceArray(discovery.SYSTEM.device(result.device), result)
        return result

    @property
    def ptx(self) -> str:
        """The text of the formula's kernel for contiguous columns. It needs no GPU."""
        return self._ptx(DEFAULT_ARCH)

    def __repr__(self) -> str:
        return f"<CompiledFormula of {listing(self._source.program.variables) or 'no names'}>"

    def __getstate__(self) -> dict[str, Any]:
        """Not the expression, which sympy would evaluate anew when it is unpickled."""
        return {
            "formula": stored.dump(self._source),
            "variables": self._variables,
            "parameters": self._parameters,
            "dtype": self._format and self._format.dtype.name,
            "device": self._device,
            "engine": self._engine,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        CompiledFormula.__init__(self, stored.load(state.pop("formula")), **state)

    def _ptx(self, arch: str) -> str:
        ptx_version(arch)
        program = self._plan(
            tuple(map(self._declared_role, self._source.program.variables))
        ).program
        fmt = self._format or FLOAT64
        layout = Layout.dense(len(program.variables), fmt.dtype, most_lanes(program, fmt))
        return FormulaKernel(program, fmt, layout).generate(arch).text

    def _declared_role(self, name: str) -> Role:
        """A name's role where there is no data to tell it."""
        if name in (self._parameters or ()):
            return Role.PARAMETER
        if name in (self._variables or ()):
            return Role.VARIABLE
        if name in self._source.constants:
            return Role.CONSTANT
        if self._variables is not None:
            advice = did_you_mean(name, [*self._variables, *(self._parameters or ())])
            raise DataError(f"{name!r} is in neither variables nor parameters{advice}")
        return Role.VARIABLE

    def _plan(self, roles: tuple[Role, ...]) -> Plan:
        plan = self._plans.get(roles)
        if plan is None:
            plan = Plan(simplify(resolve(self._source.program, roles)))
            self._plans.put(roles, plan)
        return plan


def compile(
    expr: object,
    *,
    variables: Names = None,
    parameters: Names = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    engine: Engine = "auto",
) -> CompiledFormula:
    """Reads a formula once, for many calls of `f(data, params=..., out=...)`.

    The arguments are those of `evaluate`.
    """
    return CompiledFormula(
        expr, variables=variables, parameters=parameters, dtype=dtype, device=device, engine=engine
    )


def to_ptx(
    expr: object,
    *,
    variables: Names = None,
    parameters: Names = None,
    dtype: DTypeLike | None = None,
    arch: str = DEFAULT_ARCH,
) -> str:
    """The PTX module of a formula's kernel for contiguous columns. It needs no GPU.

    `dtype` defaults to float64. `arch` is the module's target, from "sm_60" to "sm_121".
    """
    return CompiledFormula(expr, variables=variables, parameters=parameters, dtype=dtype)._ptx(arch)
