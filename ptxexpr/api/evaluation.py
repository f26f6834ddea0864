"""`evaluate`, `compile` and `to_ptx`."""

from collections.abc import Hashable
from functools import partial
from typing import Any, Literal

from numpy.typing import DTypeLike

from ptxexpr import frontend, options
from ptxexpr.api.call import calling
from ptxexpr.api.dialect import DialectLike, check_dialect
from ptxexpr.api.reading import read
from ptxexpr.calls.formulas import Formulas, Outcome, public
from ptxexpr.calls.prepared import Shortcuts
from ptxexpr.cuda import streams
from ptxexpr.data.params import named_params
from ptxexpr.distributed import lazy_results
from ptxexpr.errors import listing
from ptxexpr.frontend import serialization
from ptxexpr.frontend.source import Source
from ptxexpr.ops.machine import FLOAT32, FLOAT64
from ptxexpr.options import Engine, Names, Settings
from ptxexpr.ptx.access_layout import Layout
from ptxexpr.ptx.architectures import DEFAULT_ARCH, ptx_version
from ptxexpr.ptx.elementwise import FormulaKernel, max_lanes
from ptxexpr.util import pickles
from ptxexpr.util.fifo_cache import FifoCache

# `evaluate` remembers so many formulas, of up to so many nodes.
_MOST_REMEMBERED, _LARGEST_REMEMBERED = 256, 2000

_remembered: FifoCache[Hashable, tuple["CompiledFormula", object]] = FifoCache(_MOST_REMEMBERED)


def evaluate(
    expr: object,
    data: object,
    *,
    params: object = None,
    variables: Names = None,
    parameters: Names | Literal["constants"] = None,
    dialect: DialectLike = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    engine: Engine = "auto",
    fast_math: bool = False,
    out: object = None,
    stream: object = None,
    memory_budget: float | None = None,
    progress: bool = False,
) -> Any:
    """A formula's value on every row of the data; or many formulas', as (formulas, rows).

    Args:
        expr: A sympy expression or a string; a list of them; or a `Population`.
        data: A mapping of names to arrays and scalars, which broadcast together; a pandas, polars
            or Arrow table; a structured array; a (rows, columns) array; a 1-D array for a
            formula of one variable; or a `Dataset`. Arrays and frames may be Dask's.
        params: Values that can change without a new compile: a mapping, or an array in the order
            of `parameters`. That is (k,), or (formulas, k) for each formula to have its own.
        variables: The names of an array's columns. The default is x0, x1, ..., or the dialect's.
        parameters: The names of the parameters, for `params` given as an array. Or "constants",
            which makes each float in a formula a parameter of its own.
        dialect: Whose operators and column names a string uses, such as "pysr"; or a `Dialect`.
        dtype: "float32" or "float64". By default float32 if the columns used all are.
        device: "cpu", "cuda" or "cuda:1". By default where the data is; for host data, the GPU if
            one is usable. A device that is named never falls back to another.
        engine: On the GPU, "compiled" gives formulas kernels of their own and "interpreted" does
            not. "auto" compiles once the rows or the calls repay it. The results are the same.
        fast_math: Use the GPU's approximate float32 instructions.
        out: An array of the result's shape and dtype to fill and return.
        stream: A CUDA stream to run on, after the work that is queued there. The call still
            returns only once its result is complete.
        memory_budget: The most bytes to work in on the device, besides the result. The rows go in
            chunks that fit. By default the limit is the memory that is free.
        progress: Show a progress bar.

    Returns:
        A NumPy array for host data, a `DeviceArray` for device data, and a Dask array, which is not
        yet computed, for Dask's.

    Raises:
        PtxExprError: For any bad input, before anything is written.
    """
    if variables is not None or parameters is not None:
        variables = options.check_names(variables, "variables")
        parameters = options.check_parameters(parameters)
    # Sympy's own hash recurses. An id will do, as the expression is kept with its formula.
    identity = expr if type(expr) is str else id(expr)
    fast = options.check_flag(fast_math, "fast_math")
    key = identity, variables, parameters, dialect, options.check_dtype(dtype), device, engine, fast
    try:
        formula, _ = _remembered.get(key, (None, None))
    except TypeError:  # an option that cannot be hashed, and is refused next
        formula = None
    if formula is None:
        settings = Settings.of(dtype, device, engine, fast)
        formulas, batch = read(expr, variables, parameters, dialect, params)
        if batch:
            formulas = formulas.to_evaluate(params)
            with calling(settings, "evaluate", stream, memory_budget, progress) as settings:
                fill, given = partial(_fill, variables), (formulas, data, params, settings, out)
                if lazy_results.is_lazy(data):
                    return lazy_results.fill(fill, *given, batch=True)
                return public(fill(*given, True).result, out)
        formula = CompiledFormula.__new__(CompiledFormula)._adopt(formulas, settings)
        if formulas.source.program.size <= _LARGEST_REMEMBERED:
            _remembered.put(key, (formula, expr))
    return formula(
        data, params=params, out=out, stream=stream, memory_budget=memory_budget, progress=progress
    )


def _fill(
    variables: tuple[str, ...] | None,
    formulas: Formulas,
    data: object,
    params: object,
    settings: Settings,
    out: object,
    batch: bool,
) -> Outcome:
    return formulas.job(data, params, variables, settings).fill(settings, out, batch=batch)


class CompiledFormula:
    """A formula that was read once and can be called many times, from any thread."""

    def __init__(
        self,
        expr: object,
        *,
        variables: Names = None,
        parameters: Names | Literal["constants"] = None,
        dialect: DialectLike = None,
        dtype: DTypeLike | None = None,
        device: str | None = None,
        engine: Engine = "auto",
        fast_math: bool = False,
    ) -> None:
        declared = options.check_names(variables, "variables"), options.check_parameters(parameters)
        settings = Settings.of(dtype, device, engine, fast_math)
        source = expr if isinstance(expr, Source) else frontend.read(expr, check_dialect(dialect))
        self._adopt(Formulas.declare(source, *declared), settings)
        self._formulas.reused = True

    def _adopt(self, formulas: Formulas, settings: Settings) -> "CompiledFormula":
        self._formulas, self._settings = formulas, settings
        self._shortcuts = Shortcuts(formulas.source.program.variables)
        return self

    def __call__(
        self,
        data: object,
        *,
        params: object = None,
        out: object = None,
        stream: object = None,
        memory_budget: float | None = None,
        progress: bool = False,
    ) -> Any:
        """As `evaluate`. The first call with each dtype and memory layout builds a kernel."""
        if stream is not None:
            with streams.using(stream):
                return self(
                    data, params=params, out=out, memory_budget=memory_budget, progress=progress
                )
        formulas, inputs = self._formulas, None
        if formulas.parameters != "constants" and memory_budget is None and progress is False:
            params = named_params(params, formulas.named, 1)
            result, inputs = self._shortcuts.run(data, params, out)
            if result is not None:
                return result
        with calling(self._settings, "evaluate", None, memory_budget, progress) as settings:
            fill, given = (
                partial(_fill, formulas.variables),
                (formulas, data, params, settings, out),
            )
            if lazy_results.is_lazy(data):
                return lazy_results.fill(fill, *given, batch=False)
            result, job, device = fill(*given, False)
        if inputs and device:
            self._shortcuts.learn(inputs, device, job, settings.engine, result)
        return public(result, out)

    @property
    def ptx(self) -> str:
        """The text of the formula's kernel for contiguous columns. It needs no GPU."""
        return self._ptx(DEFAULT_ARCH)

    def __repr__(self) -> str:
        names = listing(self._formulas.source.program.variables)
        return f"<CompiledFormula of {names or 'no names'}>"

    def __getstate__(self) -> dict[str, Any]:
        """Not the expression, which sympy would evaluate anew when it is unpickled."""
        fmt, place, engine, fast, *_ = self._settings
        state = {
            "formula": serialization.dump(self._formulas.source),
            "variables": self._formulas.variables,
            "parameters": self._formulas.parameters,
            "dtype": fmt and fmt.dtype.name,
            "device": place and str(place),
            "engine": engine,
            "fast_math": fast,
        }
        return pickles.seal(state)

    def __setstate__(self, envelope: dict[str, Any]) -> None:
        with pickles.unsealed(envelope) as state:
            source = serialization.load(
                state.pop("formula"), state["variables"], state["parameters"]
            )
            if len(source.program) != 1:
                raise pickles.unreadable("it does not hold one formula")
            CompiledFormula.__init__(self, source, **state)

    def _ptx(self, arch: str) -> str:
        ptx_version(arch)
        formulas, fmt = self._formulas, self._settings.format or FLOAT64
        program = formulas.plan(formulas.declared_roles()).program
        layout = Layout.dense(len(program.variables), fmt.dtype, max_lanes(program, fmt))
        fast = self._settings.fast and fmt is FLOAT32
        return FormulaKernel(program, fmt, layout, fast).generate(arch).text


def compile(
    expr: object,
    *,
    variables: Names = None,
    parameters: Names | Literal["constants"] = None,
    dialect: DialectLike = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    engine: Engine = "auto",
    fast_math: bool = False,
) -> CompiledFormula:
    """Reads a formula once, for many calls of `f(data, params=..., out=...)`.

    The arguments are those of `evaluate`.
    """
    return CompiledFormula(
        expr,
        variables=variables,
        parameters=parameters,
        dialect=dialect,
        dtype=dtype,
        device=device,
        engine=engine,
        fast_math=fast_math,
    )


def to_ptx(
    expr: object,
    *,
    variables: Names = None,
    parameters: Names | Literal["constants"] = None,
    dialect: DialectLike = None,
    dtype: DTypeLike | None = None,
    fast_math: bool = False,
    arch: str = DEFAULT_ARCH,
) -> str:
    """The PTX module of a formula's kernel for contiguous columns. It needs no GPU.

    `dtype` defaults to float64. `arch` is the module's target, from "sm_60" to "sm_121".
    """
    formula = CompiledFormula(
        expr,
        variables=variables,
        parameters=parameters,
        dialect=dialect,
        dtype=dtype,
        fast_math=fast_math,
    )
    return formula._ptx(arch)
