"""The keywords that the public functions share, with their defaults and their documentation.

A function takes them as `**keywords: Unpack[...]`, which editors and type checkers expand, and is
decorated so that `help` and `inspect.signature` show them too.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, TypeVar, get_args

from numpy.typing import DTypeLike

from ptxexpr.api.dialect import DialectLike
from ptxexpr.options import Engine, Names

F = TypeVar("F", bound=Callable[..., Any])


class _Doc(NamedTuple):
    default: object
    text: str


class CompileKeywords(TypedDict, total=False):
    """Those that hold for as long as a compiled formula does."""

    variables: Annotated[
        Names,
        _Doc(
            None, "The names of an array's columns. The default is x0, x1, ..., or the dialect's."
        ),
    ]
    parameters: Annotated[
        Names | Literal["constants", "free"],
        _Doc(
            None,
            'The names of the parameters, for `params` given as an array. Or "constants", which '
            'makes each float in a formula a parameter of its own. Or "free", which makes one of '
            "each name that is no column, in each formula's order of appearance, starting at 1.",
        ),
    ]
    dialect: Annotated[
        DialectLike,
        _Doc(None, 'Whose operators and names a string uses, such as "pysr"; or a `Dialect`.'),
    ]
    dtype: Annotated[
        DTypeLike | None,
        _Doc(
            None,
            '"float32" or "float64". By default a Dataset\'s, or else float32 if the columns used '
            "all are.",
        ),
    ]
    device: Annotated[
        str | None,
        _Doc(
            None,
            '"cpu", "cuda" or "cuda:1". By default where the data is; for host data, the GPU if '
            "one is usable, unless the CPU is faster and gives the same bits. "
            "A device that is named never falls back to another.",
        ),
    ]
    engine: Annotated[
        Engine,
        _Doc(
            "auto",
            'On the GPU, "compiled" gives each formula a kernel of its own and "interpreted" does '
            'not. "auto" compiles one formula once its rows or its calls repay that. The results '
            "are the same, and derivatives are always interpreted.",
        ),
    ]
    fast_math: Annotated[bool, _Doc(False, "Use the GPU's approximate float32 instructions.")]


class CallKeywords(TypedDict, total=False):
    """Those that hold for one call."""

    params: Annotated[
        object,
        _Doc(
            None,
            "Values that can change without a new compile: a mapping, or an array in the order of "
            "`parameters`. That is (k,), or (formulas, k) for each formula to have its own.",
        ),
    ]
    out: Annotated[
        object, _Doc(None, "An array of the result's shape and dtype to fill and return.")
    ]
    stream: Annotated[
        object,
        _Doc(
            None,
            "A CUDA stream to run on, after the work that is queued there.",
        ),
    ]
    memory_budget: Annotated[
        float | None,
        _Doc(
            None,
            "The most bytes to work in on the device, besides the result. The rows go in chunks "
            "that fit. By default the limit is a Dataset's own, or the memory that is free.",
        ),
    ]
    wait: Annotated[
        bool,
        _Doc(
            True,
            "With False, queue the work on the GPU and return at once. The results are "
            "`DeviceArray`s, which whoever reads them waits for.",
        ),
    ]
    progress: Annotated[bool, _Doc(False, "Show a progress bar.")]


class Keywords(CompileKeywords, CallKeywords, total=False):
    pass


def check_known(keywords: Mapping[str, object], known: Any, function: str) -> None:
    """Refuse, as Python would, a keyword that is not one of the `TypedDict`'s."""
    if not known.__optional_keys__.issuperset(keywords):
        name = min(keywords.keys() - known.__optional_keys__)
        raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def documented(function: F) -> F:
    """Spell out a function's `**keywords` in its signature and its docstring."""
    signature = inspect.signature(function)
    *own, keywords = signature.parameters.values()
    [declared], lines = get_args(keywords.annotation), ["Keyword Args:"]
    for name, annotated in declared.__annotations__.items():
        kind, (default, text) = get_args(annotated)
        own.append(inspect.Parameter(name, keywords.KEYWORD_ONLY, default=default, annotation=kind))
        lines.append(
            textwrap.fill(f"{name}: {text}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        )
    vars(function)["__signature__"] = signature.replace(parameters=own)
    function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", *lines])
    return function
