"""`evaluate`, `compile` and `to_ptx`."""

from collections.abc import Hashable
from functools import partial
from typing import Any, Literal, Unpack

from numpy.typing import DTypeLike

from ptxexpr import frontend
from ptxexpr.api import display
from ptxexpr.api.call import Call, names_of, resolve_free, settings_of
from ptxexpr.api.dialect import DialectLike, check_dialect
from ptxexpr.api.keywords import CallKeywords, CompileKeywords, Keywords, check_known, documented
from ptxexpr.api.outputs import store_outputs
from ptxexpr.api.scope import CallScope
from ptxexpr.calls import group_outputs
from ptxexpr.calls.bound import Outcome, bind
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.free_names import FreeFormulas, resolve_by_variables
from ptxexpr.calls.prepared import Inputs, PreparedCalls
from ptxexpr.cuda import streams
from ptxexpr.data.params import named_params
from ptxexpr.frontend import serialization
from ptxexpr.frontend.source import Source
from ptxexpr.ops.machine import FLOAT32, FLOAT64
from ptxexpr.options import Names, Settings
from ptxexpr.ptx.access_layout import Layout
from ptxexpr.ptx.architectures import DEFAULT_ARCH, ptx_version
from ptxexpr.ptx.elementwise import FormulaKernel, max_lanes
from ptxexpr.util import pickles
from ptxexpr.util.fifo_cache import FifoCache

# `evaluate` keeps so many formulas compiled, of up to so many nodes each.
_MAX_CACHED, _MAX_CACHED_NODES = 256, 2000

_cache: FifoCache[Hashable, tuple["CompiledFormula", object]] = FifoCache(_MAX_CACHED)


@documented
def evaluate(
    expr: object,
    data: object,
    *,
    rows: object = None,
    group: object = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """Evaluate a formula on every row of the data; or many formulas, as (formulas, rows).

    Args:
        expr: A sympy expression or a string; a list of them; or a `Population`.
        data: A mapping of names to arrays and scalars, which broadcast together; a pandas, polars
            or Arrow table; a structured array; a (rows, columns) array; a 1-D array for a
            formula of one variable; or a `Dataset`. Arrays and frames may be Dask's.
        rows: Only these rows, in this order: a slice, indices or a mask, on the host or the GPU.
        group: The label of the Dataset's group to evaluate each formula on, or one label for all.
            Those groups must be equally long.

    Returns:
        A NumPy array for host data, a `DeviceArray` for device data, and a Dask array, which is not
        yet computed, for Dask's.

    Raises:
        PtxExprError: For any bad input, before anything is written.
    """
    # Sympy's own hash recurses. An id will do, as the expression is kept with its formula.
    key: Hashable = expr if type(expr) is str else id(expr)
    if keywords:
        check_known(keywords, Keywords, "evaluate")
        keywords["variables"], keywords["parameters"] = names = names_of(keywords)
        key = key, names, keywords.get("dialect"), settings_of(keywords)
    try:
        formula, _ = _cache.get(key, (None, None))
    except TypeError:  # a dialect that cannot be hashed, and is refused next
        formula = None
    if formula is None or group is not None:
        held, many, variables, params, out, scope = Call.of("evaluate", expr, data, keywords, group)
        # Which names are free parameters depends on the data.
        if many or group is not None or isinstance(held, FreeFormulas):
            compute = partial(_evaluate, held.to_evaluate(params), variables, many, group)
            with scope as settings:
                return store_outputs(
                    compute, data, params, settings, out, rows, many=many, group=group
                )[0]
        formula = CompiledFormula.__new__(CompiledFormula)._adopt(held, settings_of(keywords))
        if held.source.program.size <= _MAX_CACHED_NODES:
            _cache.put(key, (formula, expr))
    return formula._call(data, keywords, rows)


def _evaluate(
    formulas: Formulas,
    variables: tuple[str, ...] | None,
    many: bool,
    group: object,
    data: object,
    params: object,
    settings: Settings,
    out: object,
    rows: object,
) -> Outcome:
    bound = bind(formulas, data, params, variables, settings, grouped=group is not None)
    if group is not None:
        return group_outputs.store(bound, settings, out, rows, group, many=many)
    return bound.store_outputs(settings, out, rows, many=many)


class CompiledFormula:
    """A formula that was read once and can be called many times, from any thread."""

    @documented
    def __init__(self, expr: object, **keywords: Unpack[CompileKeywords]) -> None:
        """Read the formula, as `compile` does."""
        check_known(keywords, CompileKeywords, "compile")
        names, settings = names_of(keywords), settings_of(keywords)
        dialect = check_dialect(keywords.get("dialect"))
        source = expr if isinstance(expr, Source) else frontend.read(expr, dialect)
        self._adopt(Formulas.declare(source, *names), settings)
        self._formulas.reused = True

    def _adopt(self, formulas: Formulas, settings: Settings) -> "CompiledFormula":
        self._formulas, self._settings = formulas, settings
        self._prepared = PreparedCalls(formulas.source.program.variables)
        return self

    @documented
    def __call__(
        self, data: object, *, rows: object = None, **keywords: Unpack[CallKeywords]
    ) -> Any:
        """Evaluate it. The first call with each dtype and memory layout builds a kernel."""
        if keywords:
            check_known(keywords, CallKeywords, "CompiledFormula.__call__")
        return self._call(data, keywords, rows)

    def _call(self, data: object, keywords: CallKeywords, rows: object) -> Any:
        formulas, inputs, get = self._formulas, None, keywords.get
        if not keywords and rows is None and formulas.parameters is None:  # so nothing to check
            result, inputs = self._prepared.run(data, {}, None)
            if result is not None:
                return result
            return self._bind_and_run(data, {}, None, None, None, False, inputs)
        stream, wait = get("stream"), get("wait", True)
        if stream is not None or wait is not True:
            with CallScope(self._settings, "evaluate", stream, None, False, wait):
                return self._call(data, {**keywords, "stream": None, "wait": True}, rows)
        params, out, budget, progress = (
            get("params"),
            get("out"),
            get("memory_budget"),
            get("progress", False),
        )
        is_plain = rows is None and budget is None and progress is False
        if is_plain and formulas.parameters not in ("constants", "free"):
            params = named_params(params, formulas.named, 1)
            result, inputs = self._prepared.run(data, params, out)
            if result is not None:
                return result
        return self._bind_and_run(data, params, out, rows, budget, progress, inputs)

    def _bind_and_run(
        self,
        data: object,
        params: object,
        out: object,
        rows: object,
        budget: object,
        progress: object,
        inputs: Inputs | None,
    ) -> Any:
        formulas, wait = self._formulas, streams.may_wait()
        if formulas.parameters == "free":
            formulas, params = resolve_free(formulas, data, None, params)
        with CallScope(self._settings, "evaluate", None, budget, progress, wait) as settings:
            compute = partial(_evaluate, formulas, formulas.variables, False, None)
            result, outcome = store_outputs(compute, data, params, settings, out, rows, many=False)
        if inputs and outcome:
            self._prepared.learn(inputs, outcome)
        return result

    @property
    def ptx(self) -> str:
        """The text of the formula's kernel for contiguous columns. It needs no GPU."""
        return self._ptx(DEFAULT_ARCH)

    def __repr__(self) -> str:
        return f"<CompiledFormula: {display.printable(display.texts(self._formulas.source)[0])}>"

    def _repr_latex_(self) -> str | None:
        return display.latex(self._formulas.source)

    def __getstate__(self) -> dict[str, Any]:
        """Store its IR, as sympy would evaluate the expression anew when it is unpickled."""
        fmt, device, engine, fast, *_ = self._settings
        state = {
            "formula": serialization.dump(self._formulas.source),
            "variables": self._formulas.variables,
            "parameters": self._formulas.parameters,
            "dtype": fmt and fmt.dtype.name,
            "device": device and str(device),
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
        formulas, _ = resolve_by_variables(self._formulas, None)
        fmt = self._settings.format or FLOAT64
        program = formulas.plan(formulas.declared_roles()).program
        layout = Layout.dense(len(program.variables), fmt.dtype, max_lanes(program, fmt))
        fast = self._settings.fast and fmt is FLOAT32
        return FormulaKernel(program, fmt, layout, fast).generate(arch).text


@documented
def compile(expr: object, **keywords: Unpack[CompileKeywords]) -> CompiledFormula:
    """Read a formula once, for many calls of `f(data, params=..., out=...)`."""
    return CompiledFormula(expr, **keywords)


def to_ptx(
    expr: object,
    *,
    variables: Names = None,
    parameters: Names | Literal["constants", "free"] = None,
    dialect: DialectLike = None,
    dtype: DTypeLike | None = None,
    fast_math: bool = False,
    arch: str = DEFAULT_ARCH,
) -> str:
    """Return the PTX module of a formula's kernel for contiguous columns. It needs no GPU.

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
