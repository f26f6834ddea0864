"""`lambdify`: formulas as a Python function of positional arguments."""

from __future__ import annotations

import contextlib
import inspect
import keyword
from collections.abc import Callable, Iterator, Mapping, Set
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from ptxexpr.api.dialect import DialectLike, check_dialect
from ptxexpr.api.outputs import store_outputs
from ptxexpr.api.scope import CallScope
from ptxexpr.backends.cpu.backend import CPU
from ptxexpr.calls.bound import Outcome, bind
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.prepared import PreparedCalls
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.errors import DataError, host_memory
from ptxexpr.frontend import serialization
from ptxexpr.frontend.source import Source
from ptxexpr.options import DeviceSpec, Engine, Settings
from ptxexpr.util import forks, pickles
from ptxexpr.util.strided import block_part, unstack

if TYPE_CHECKING:
    from ptxexpr.backends.cpu.number_calls import NumberCall, Path
    from ptxexpr.frontend.signatures import Elements, Pattern, Template

_NUMBERS = frozenset(
    {float, int, np.float64, np.int64}
)  # which leave the result's dtype at its default


def lambdify(
    args: object,
    expr: object,
    *,
    dialect: DialectLike = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    engine: Engine = "auto",
    fast_math: bool = False,
) -> Callable[..., Any]:
    """Return a function of `args` that computes `expr`, as sympy's `lambdify` does for real values.

    All the formulas are computed in one pass over the rows, and what they have in common only once.
    The function takes numbers and arrays, on the host or a GPU, which broadcast together.

    Args:
        args: A symbol, or a sequence of them. A sequence within it is unpacked from one argument.
        expr: A formula; a Matrix or an Array, which gives an array of (*its shape, *rows); or a
            list, tuple or dict of any of these, which gives the like.
        dialect, dtype, device, engine, fast_math: As for `evaluate`.

    Raises:
        PtxExprError: If a formula is unsupported, or has a name that is not in `args`.
    """
    settings = Settings.of(dtype, device, engine, fast_math)
    signatures = forks.load("ptxexpr.frontend.signatures")  # which imports sympy
    with host_memory():
        function = signatures.read_function(args, expr, check_dialect(dialect))
    return Lambdified(
        function.patterns, function.elements, function.source, function.template, settings
    )


class Lambdified:
    """A function that `lambdify` made. Any thread may call it."""

    def __init__(
        self,
        patterns: tuple[Pattern, ...],
        elements: Elements,
        source: Source,
        template: Template,
        settings: Settings,
    ) -> None:
        self._patterns, self._template, self._settings = patterns, template, settings
        self._formulas = Formulas(source, None, None)
        self._formulas.reused = self._formulas.fused = True
        self._prepared = PreparedCalls(source.program.variables)
        self._elements = elements
        self._paths = dict(_paths(patterns, elements))
        self._flatten, self._build = _flattener(patterns, elements), _builder(template)
        # Once there has been a call with only numbers: for the arguments, and for them flattened.
        self._on_numbers: NumberCall | None = None
        self._on_flat_numbers: NumberCall | None = None
        self._finish = _finisher(template, self._build)
        # `curve_fit` counts the parameters, and a caller may name them.
        self.__name__, self.__signature__ = "lambdified", _signature(patterns)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        if named or len(args) != len(self._patterns):
            args = self.__signature__.bind(*args, **named).args
        if self._on_numbers and (result := self._on_numbers.run(args)) is not None:
            return self._finish(result)
        values = self._flatten(args)
        are_numbers = _NUMBERS.issuperset(map(type, values))
        if are_numbers and self._on_flat_numbers:
            values = [int(value) if type(value) is np.int64 else value for value in values]
            if (result := self._on_flat_numbers.run(values)) is not None:
                return self._finish(result)
        return self._build(self._run(dict(zip(self._paths, values, strict=True)), are_numbers))

    def _run(self, data: dict[str, Any], are_numbers: bool) -> Any:
        """Return the formulas' values, as (formulas, *rows)."""
        result, inputs = self._prepared.run(data, {}, None)
        if result is not None:
            return result
        settings = self._settings
        if are_numbers and settings.device is None:
            settings = settings._replace(device=DeviceSpec("cpu"))
        with CallScope(settings, "lambdify", None, None, False):
            compute = partial(_evaluate, self._formulas)
            result, outcome = store_outputs(compute, data, None, settings, None, None, many=True)
        if outcome and self._formulas.count:
            if are_numbers and outcome.backend is CPU:
                self._learn_numbers(outcome)
            elif inputs:
                self._prepared.learn(inputs, outcome, many=True)
        return result

    def _learn_numbers(self, outcome: Outcome) -> None:
        module = forks.load("ptxexpr.backends.cpu.number_calls")  # which imports llvmlite
        is_array = isinstance(self._template, np.ndarray)
        shape = self._template.shape if is_array else (self._formulas.count,)
        make = partial(module.NumberCall, outcome.job, outcome.batch, shape=shape)
        self._on_flat_numbers = make([(name, ((i, -1),)) for i, name in enumerate(self._paths)])
        self._on_numbers = make(list(self._paths.items()))

    def __repr__(self) -> str:
        return f"<lambdified function of {self.__signature__}>"

    def __getstate__(self) -> dict[str, Any]:
        fmt, device, engine, fast, *_ = self._settings
        state = {
            "args": self._patterns,
            "elements": self._elements,
            "formulas": serialization.dump(self._formulas.source),
            "template": self._template,
            "settings": (fmt and fmt.dtype.name, device and str(device), engine, fast),
        }
        return pickles.seal(state)

    def __setstate__(self, envelope: dict[str, Any]) -> None:
        with pickles.unsealed(envelope) as state:
            source = serialization.load(state["formulas"], tuple(_leaves(state["args"])), None)
            settings = Settings.of(*state["settings"])
            Lambdified.__init__(
                self, state["args"], state["elements"], source, state["template"], settings
            )


def _evaluate(
    formulas: Formulas, data: object, params: None, settings: Settings, out: None, rows: None
) -> Outcome:
    return bind(formulas, data, None, None, settings).store_outputs(settings, None, many=True)


# Arguments


def _leaves(pattern: Pattern) -> Iterator[str]:
    if isinstance(pattern, str):
        yield pattern
    else:
        for each in pattern:
            yield from _leaves(each)


def _paths(pattern: Pattern, elements: Elements, path: Path = ()) -> Iterator[tuple[str, Path]]:
    """Yield the name of each value that `_flattener` gives, and where it is in the arguments."""
    if not isinstance(pattern, str):
        for index, each in enumerate(pattern):
            yield from _paths(each, elements, (*path, (index, len(pattern))))
    elif pattern in elements:
        for name, steps in elements[pattern].items():
            yield name, (*path, *steps)
    else:
        yield pattern, path


def _flattener(pattern: Pattern, elements: Elements) -> Callable[[Any], list[Any]]:
    """Return what takes an argument apart into numbers and arrays."""
    if isinstance(pattern, str):
        return lambda value: [_element(value, *each) for each in elements[pattern].items()]
    nested = [
        (index, _flattener(each, elements))
        for index, each in enumerate(pattern)
        if not isinstance(each, str) or each in elements
    ]

    def flatten(value: Any) -> list[Any]:
        items = [*value] if type(value) is tuple else _items(value, pattern)
        if len(items) != len(pattern):
            raise DataError(f"the argument for {_show(pattern)} has {len(items)} items")
        for index, part in reversed(nested):
            items[index : index + 1] = part(items[index])
        return items

    return flatten


def _items(value: Any, pattern: Pattern) -> list[Any]:
    """Return the items along the first axis."""
    if isinstance(value, DeviceArray) and value.ndim:
        return list(map(DeviceArray, unstack(value._open(_show(pattern))[0])))  # type: ignore[arg-type]
    if not (isinstance(value, Mapping | Set | str | bytes) or hasattr(type(value), "columns")):
        with contextlib.suppress(TypeError):
            return list(np.asarray(value) if isinstance(value, np.matrix) else value)
    kind = type(value).__name__
    raise DataError(
        f"the argument for {_show(pattern)} must be a sequence or an array, not a {kind}"
    )


def _element(value: Any, name: str, steps: list[tuple[int, int]]) -> Any:
    indexes, lengths = zip(*steps, strict=True)
    try:
        if max(lengths) >= 0:
            is_nested = isinstance(value, list | tuple)
            shape = (len(value), len(value[0])) if is_nested else getattr(value, "shape", ())
            if any(n not in (-1, found) for n, found in zip(lengths, shape, strict=False)):
                raise DataError(f"{name} is of a matrix of the shape {lengths}, not {tuple(shape)}")
        if len(indexes) > 1 and not isinstance(value, list | tuple | DeviceArray):
            return value[tuple(indexes)]  # as a frame's first index would be its column
        for index in indexes:
            is_special = isinstance(value, DeviceArray | np.matrix)
            value = (_items(value, name) if is_special else value)[index]
    except (LookupError, TypeError):
        raise DataError(f"the formula uses {name}, but the argument has no such element") from None
    return value


def _show(pattern: Pattern) -> str:
    return pattern if isinstance(pattern, str) else f"({', '.join(map(_show, pattern))})"


def _signature(patterns: tuple[Pattern, ...]) -> inspect.Signature:
    parameters = []
    for index, pattern in enumerate(patterns):
        name = _show(pattern)
        if not name.isidentifier() or keyword.iskeyword(name):
            name = f"_{index}"
            while name in patterns:
                name += "_"
        parameters.append(inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD))
    return inspect.Signature(parameters)


# Results


def _builder(template: Template) -> Callable[[Any], Any]:
    """Return what arranges values of (formulas, *rows) in this form, as views."""
    if isinstance(template, int | np.ndarray):
        shape, size = np.shape(template), np.size(template)
        return partial(_part, int(np.min(template)) if size else 0, size, shape)
    if isinstance(template, dict):
        builders = {key: _builder(each) for key, each in template.items()}
        return lambda values: {key: build(values) for key, build in builders.items()}
    kind, parts = type(template), list(map(_builder, template))
    span = slice(template[0], template[-1] + 1) if {*map(type, template)} == {int} else None

    def build(values: Any) -> Any:
        if span and type(values) is np.ndarray and values.ndim == 1:
            return kind(values.tolist()[span])
        return kind([part(values) for part in parts])

    return build


def _finisher(template: Template, build: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a quicker `build` for what a `NumberCall` gives, which has an array's own shape."""
    if isinstance(template, np.ndarray):
        return np.asarray
    if isinstance(template, int):
        return itemgetter(0)
    if type(template) is list and {*map(type, template)} == {int}:
        return np.ndarray.tolist
    return build


def _part(first: int, size: int, shape: tuple[int, ...], values: Any) -> Any:
    if isinstance(values, DeviceArray):
        rows = values.shape[1:]
        view = block_part(values._view, first * int(np.prod(rows)), shape + rows)
        return DeviceArray(view)  # type: ignore[arg-type]
    if not shape:
        return values[first]
    return values[first : first + size].reshape(shape + values.shape[1:])
