"""Define `Population`, an immutable batch of formulas stored as flat arrays."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, TypeAlias

import numpy as np

from ptxexpr import frontend, options
from ptxexpr.api import display
from ptxexpr.api.dialect import DialectLike, check_dialect, to_public
from ptxexpr.backends.selection import backend_at
from ptxexpr.calls import read_trees, tree_formulas
from ptxexpr.calls.formulas import Formulas, Placement
from ptxexpr.calls.free_names import resolve_by_variables
from ptxexpr.calls.tree_formulas import TreeFormulas
from ptxexpr.cuda import streams
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.data.alignment import FormulaLabels
from ptxexpr.data.params import is_named, named_params
from ptxexpr.errors import DataError, InputTypeError, MemberError, OptionError, host_memory
from ptxexpr.frontend import check_tokens, serialization
from ptxexpr.frontend.check_prefix import rules_for
from ptxexpr.frontend.source import Source
from ptxexpr.frontend.text import printer
from ptxexpr.options import Names, Parameters
from ptxexpr.passes.inline import expand
from ptxexpr.util import forks, pickles
from ptxexpr.util.strided import Array, View

Errors: TypeAlias = Literal["raise", "nan"]


class Population:
    """Hold an immutable batch of formulas, parsed once and evaluated or scored together.

    Args:
        formulas: Strings, sympy expressions or numbers, in any mixture.
        variables: The names of an array's columns. With them, a formula that uses an unknown
            name is invalid.
        parameters: The names of the parameters, in the order of `params`. Or "constants", which
            makes each float in a formula a parameter of its own. Or "free", which makes one of
            each name that is no column.
        dialect: Whose operators and column names the strings use: "gplearn", "deap", "operon",
            "pysr", "evogp", "esr" or a `Dialect`.
        errors: "raise" reports the first invalid formula by its index. "nan" makes it NaN on every
            row, and keeps the reason in `errors`.
        placeholder: A name such as "C", each use of which is read as 1.0, and so is a constant of
            its own. It implies parameters="constants".
    """

    _held: Formulas
    _labels = FormulaLabels()

    def __init__(
        self,
        formulas: Iterable[object],
        *,
        variables: Names = None,
        parameters: Names | Literal["constants", "free"] = None,
        dialect: DialectLike = None,
        errors: Errors = "raise",
        placeholder: str | None = None,
    ) -> None:
        declared = _check_keywords(variables, parameters, errors, placeholder)
        if not is_batch(formulas):
            kind = type(formulas).__name__
            raise InputTypeError(f"formulas must be a list of formulas, in order, not a {kind}")
        items, self._labels = list(formulas), FormulaLabels.of(formulas)
        with host_memory():
            source = frontend.read_all(items, check_dialect(dialect))
            if any(type(items[i]) is Population for i in source.errors):
                raise InputTypeError("formulas holds a Population; use Population.concatenate")
            if placeholder is not None:
                source = frontend.with_placeholder(source, items, placeholder)
            self._adopt(source, *declared, errors)

    @classmethod
    def from_prefix(
        cls,
        codes: object,
        values: object,
        lengths: object,
        operators: Iterable[str],
        *,
        variables: Names = None,
        parameters: Literal["constants"] | None = None,
        dialect: DialectLike = None,
        errors: Errors = "raise",
        device: str | None = None,
        stream: object = None,
    ) -> "Population":
        """Build a population from prefix arrays, where each operator precedes its operands.

        Args:
            codes: (formulas, max_len) integers: an index into `operators`, `px.VARIABLE`,
                `px.CONSTANT`, or `px.FIXED` for a number that is never a parameter.
            values: In the same shape: a variable's column, from 0, or a constant's number.
            lengths: How many nodes each formula has. Whatever follows them is ignored.
            operators: Names such as "add" and "sin", or signs such as "+".
            device: Where to keep the formulas. By default where the arrays are. If it names a
                GPU, `sizes`, `constants`, `constant_counts` and `to_prefix` give `DeviceArray`s.
            stream: The stream for this call, and for the population's own methods.

        The other keywords are those of `Population`. The arrays are not kept.
        """
        names, arrays = _check_operators(operators), (codes, values, lengths)
        keywords = variables, parameters, dialect, errors, device, stream
        return cls._from_trees(read_trees.PREFIX, arrays, names, *keywords)

    @classmethod
    def from_tokens(
        cls,
        ids: object,
        vocabulary: Iterable[str | None] | Mapping[str, int],
        *,
        order: Literal["prefix", "postfix"] = "prefix",
        end: str | None = None,
        skip: Iterable[str] = (),
        placeholder: str | None = None,
        values: object = None,
        variables: Names = None,
        parameters: Literal["constants"] | None = None,
        dialect: DialectLike = None,
        errors: Errors = "raise",
        device: str | None = None,
        stream: object = None,
    ) -> "Population":
        """Build a population from a decoder's token ids, on the host or on a GPU.

        Args:
            ids: (formulas, max_len) integers.
            vocabulary: The token of each id, or a mapping of tokens to ids. A token is an operator,
                a column or a number, or is named below. An id whose token is None is an error.
            order: Whether an operator comes before its operands, or after them.
            end: The token that ends a sequence, which is unfinished without it.
            skip: Tokens to pass over wherever they are, such as padding.
            placeholder: The token that is a new constant each time, which starts at 1.
            values: In the shape of `ids`, the placeholders' values in place of 1.

        The other keywords are those of `from_prefix`. The arrays are not kept.
        """
        if not (isinstance(order, str) and order in read_trees.TOKENS):
            raise OptionError(f"order must be 'prefix' or 'postfix', not {order!r}")
        names, declared = _check_keywords(variables, parameters, errors, placeholder)
        tokens = check_tokens.Tokens.of(vocabulary, end, skip, placeholder, values is not None)
        arrays = ids, ids if values is None else values, ids
        keywords = names, declared, dialect, errors, device, stream
        return cls._from_trees(read_trees.TOKENS[order], arrays, tokens, *keywords)

    @classmethod
    def _from_trees(
        cls,
        encoding: read_trees.Encoding,
        arrays: tuple[object, object, object],
        operators: tuple[str, ...] | check_tokens.Tokens,
        variables: Names,
        parameters: object,
        dialect: DialectLike,
        errors: Errors,
        device: str | None,
        stream: object,
    ) -> "Population":
        """Check `from_prefix`'s keywords, and read arrays in this encoding."""
        names, declared = _check_keywords(variables, parameters, errors)
        vocabulary, asked = check_dialect(dialect), options.check_device(device)
        if isinstance(operators, check_tokens.Tokens):
            rules = check_tokens.rules_for(operators, vocabulary, names)
        else:
            rules = rules_for(operators, vocabulary, None if names is None else len(names))
        try:
            forest = read_trees.read(encoding, arrays, rules, asked, stream, errors == "raise")
        except MemoryError:
            with host_memory():  # which takes a microsecond to enter
                raise
        placement = Formulas.placement
        if asked or stream is not None:
            placement = Placement(stream, forest.ordinal if asked else None)
        population = cls._of(TreeFormulas(forest, vocabulary, names, declared, placement))
        if declared not in (None, "constants"):  # only IR has names
            population._adopt(population._formulas.source, names, declared, errors)
            population._held.placement = placement
        return population

    @classmethod
    def concatenate(cls, populations: Iterable["Population"]) -> "Population":
        """Join populations that have the same dialect, `variables` and `parameters`, in order."""
        parts = list(populations) if isinstance(populations, Iterable) else []
        if not parts or not all(isinstance(part, Population) for part in parts):
            raise InputTypeError("concatenate takes a list of one Population or more")
        first, *others = (part._formulas for part in parts)
        for keyword in "variables", "parameters":
            for other in others:
                if (ours := getattr(first, keyword)) != (theirs := getattr(other, keyword)):
                    raise OptionError(
                        f"cannot join populations of {keyword} {ours!r} and {theirs!r}"
                    )
        held = [first, *others]
        leader = min(parts, key=lambda part: not part._is_on_gpu())
        ordinals = [each.placement.ordinal for each in held if each.placement.ordinal is not None]
        placement = Placement(leader._held.placement.stream, next(iter(ordinals), None))
        with leader._scope():
            joined = parts[0]._of(tree_formulas.join(held, placement))
        joined._labels = FormulaLabels.join([part._labels for part in parts])
        return joined

    @property
    def _formulas(self) -> Formulas:
        return self._held.current()

    def __add__(self, other: "Population") -> "Population":
        return self.concatenate([self, other]) if isinstance(other, Population) else NotImplemented

    def __len__(self) -> int:
        return self._held.count

    def __getitem__(self, index: Any) -> "Population":
        """Select formulas by a slice, indices or a mask. An integer gives a population of one."""
        if isinstance(index, int | np.integer):
            index = slice(first := self._check_index(index), first + 1)
        else:
            self._labels.check_mask(index, len(self))
        with self._scope():
            formulas, labels = self._formulas.take(index, self._labels)
        part = self._of(formulas)
        part._labels = labels
        return part

    def __iter__(self) -> Iterator["Population"]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()

    def _summary(self) -> display.Summary:
        return display.of_population(self._formulas, self._scope())

    @property
    def dialect(self) -> DialectLike:
        """Return the dialect that the formulas were read in, or None for the plain one."""
        return to_public(self._formulas.dialect)

    @property
    def errors(self) -> dict[int, str]:
        """Map the index of each invalid formula to its error message."""
        return {i: str(error) for i, error in sorted(self._formulas.errors.items())}

    @property
    def sizes(self) -> Any:
        """Count the nodes of each formula as written, leaves included: (formulas,)."""
        return self._give(lambda formulas: [formulas.get_sizes()])[0]

    @property
    def constants(self) -> Any:
        """Return the parameters="constants" values as written: (formulas, k), padded with 0."""
        return self._give(lambda formulas: [formulas.get_constants()])[0]

    @property
    def constant_counts(self) -> Any:
        """Count each formula's entries in `constants`: (formulas,)."""
        return self._give(lambda formulas: [formulas.get_constant_counts()])[0]

    def with_params(self, params: object) -> "Population":
        """Return a population with these values substituted for its parameters.

        The parameters are those that `fit` takes, and `params` is in any form that it does.
        """
        formulas = self._formulas
        if is_named(params):
            self._labels.check_params(params, len(self))
        if formulas.parameters == "free" and is_named(params) and formulas.variables is None:
            formulas = formulas.like(formulas.source, None)  # as only the keys are known to be free
        formulas, params = resolve_by_variables(formulas, params)
        if is_named(params):
            named = formulas.with_parameters(params).named or ()
            for name in named_params(params, None, len(self)).keys() - named:
                if name in formulas.source.program.variables:
                    raise DataError(f"{name!r} is not among the population's parameters")
        with self._scope():
            population = self._of(formulas.holding(params))
        population._labels = self._labels
        return population

    def to_prefix(self, operators: Iterable[str], *, max_len: int | None = None) -> tuple[Any, ...]:
        """Return `from_prefix`'s codes, values and lengths, padded with `CONSTANT` and 0.

        Under parameters="constants", a number that is not a parameter has the code `FIXED`.

        Args:
            operators: As for `from_prefix`. They must include every operator in use.
            max_len: The arrays' width. By default that of the longest formula.
        """
        if max_len is not None:
            max_len = options.check_count(max_len, "max_len")
        names = _check_operators(operators)
        return self._give(lambda formulas: formulas.to_prefix(names, max_len))

    def to_text(self, index: int | None = None, *, digits: int | None = None) -> Any:
        """Print all formulas, or one by index, as text that round-trips in its dialect.

        With `digits`, floats are rounded to so many significant digits, for people to read.
        """
        if index is not None:
            return self[self._check_index(index)].to_text(digits=digits)[0]
        if digits is not None and not (digits := options.check_count(digits, "digits")):
            raise OptionError("digits must be at least 1")
        formulas = self._formulas
        keep = formulas.parameters == "constants" and digits is None
        return list(printer.to_text(formulas.source, keep_parameters=keep, digits=digits))

    def to_sympy(self, index: int | None = None) -> Any:
        """Convert all formulas, or one by index, to unevaluated sympy; `.doit()` simplifies."""
        if index is not None:
            return self[self._check_index(index)].to_sympy()[0]
        converter = forks.load("ptxexpr.frontend.to_sympy")
        program, declared = self._formulas.source.program, self._formulas.parameters == "constants"
        return list(converter.to_sympy(expand(program), keep_parameters=declared))

    def __getstate__(self) -> dict[str, Any]:
        formulas = self._formulas
        declared = {"variables": formulas.variables, "parameters": formulas.parameters}
        state = {"formulas": serialization.dump(formulas.source), "labels": self._labels.dump()}
        return pickles.seal(state | declared)

    def __setstate__(self, envelope: dict[str, Any]) -> None:
        with pickles.unsealed(envelope) as state:
            declared = _check_keywords(state["variables"], state["parameters"], "raise")
            self._held = Formulas(serialization.load(state["formulas"], *declared), *declared)
            self._labels = FormulaLabels.load(state.get("labels"))

    def _adopt(
        self,
        source: Source,
        variables: tuple[str, ...] | None,
        parameters: Parameters,
        errors: Errors,
    ) -> "Population":
        """Bind the names in `source`, apply the `errors` policy, and return self."""
        self._held = Formulas.declare(source, variables, parameters)
        unknown = self._formulas.name_errors()
        if errors == "raise" and (invalid := {**source.errors, **unknown}):
            first = min(invalid)
            raise type(invalid[first])(f"formula {first}: {invalid[first]}")
        if unknown:
            self._held = Formulas(self._formulas.source.with_errors(unknown), variables, parameters)
        return self

    @classmethod
    def _of(cls, formulas: Formulas) -> "Population":
        """Wrap formulas that are already validated."""
        population = cls.__new__(cls)
        population._held = formulas
        return population

    def _is_on_gpu(self) -> bool:
        return (forest := self._held.forest) is not None and forest.ordinal is not None

    @contextmanager
    def _scope(self, *, wait: bool = False) -> Iterator[None]:
        """Enter the population's stream, if its trees are on a GPU."""
        stream = self._held.placement.stream
        with (
            host_memory(),
            streams.using(stream, wait=wait) if self._is_on_gpu() else nullcontext(),
        ):
            yield

    def _give(self, get: Callable[[Formulas], Sequence[Array]]) -> tuple[Any, ...]:
        """Return arrays as NumPy's, or queue them if `from_prefix` was given a GPU as `device`."""
        formulas = self._formulas
        ordinal = formulas.placement.ordinal
        with self._scope(wait=ordinal is None):
            arrays = get(formulas)
            if ordinal is not None and not isinstance(arrays[0], View):
                with (
                    streams.using(formulas.placement.stream, wait=False),
                    (gpu := backend_at(ordinal)),
                ):
                    arrays = [gpu.upload(np.asarray(array))[0] for array in arrays]
            return tuple(DeviceArray(each) if isinstance(each, View) else each for each in arrays)

    def _check_index(self, index: int | np.integer[Any]) -> int:
        """Check a formula's index, and return its non-negative form."""
        if isinstance(index, bool) or not isinstance(index, int | np.integer):
            raise InputTypeError(f"a formula's index is an integer, not a {type(index).__name__}")
        if not -len(self) <= index < len(self):
            raise MemberError(f"there is no formula {index} in a population of {len(self)}")
        return int(index) % len(self)


def is_batch(formulas: object) -> bool:
    """Tell whether this is an ordered, one-dimensional collection and not a single formula."""
    if isinstance(formulas, str | bytes | Set | Mapping) or hasattr(type(formulas), "free_symbols"):
        return False
    return isinstance(formulas, Iterable) and getattr(formulas, "ndim", 1) == 1


def _check_operators(operators: Any) -> tuple[str, ...]:
    is_usual = type(operators) in (list, tuple)
    if not is_usual and (isinstance(operators, str | Set) or not isinstance(operators, Iterable)):
        raise InputTypeError("operators must be a list of names, in order")
    try:
        "".join(names := tuple(operators))  # which is the fastest check
    except TypeError:
        raise InputTypeError("operators must hold strings") from None
    return names


def _check_keywords(
    variables: Names, parameters: object, errors: object, placeholder: object = None
) -> tuple[tuple[str, ...] | None, Parameters]:
    """Validate the keywords, and return the normalised `variables` and `parameters`."""
    if not (isinstance(errors, str) and errors in ("raise", "nan")):
        raise OptionError(f"errors must be 'raise' or 'nan', not {errors!r}")
    if variables is None and parameters is None and placeholder is None:
        return None, None
    names, declared = (
        options.check_names(variables, "variables"),
        options.check_parameters(parameters),
    )
    if placeholder is None:
        return names, declared
    if not isinstance(placeholder, str):
        raise InputTypeError(f"placeholder must be a name, not a {type(placeholder).__name__}")
    if placeholder in (names or ()):
        raise OptionError(f"{placeholder!r} is both the placeholder and one of the variables")
    if declared not in (None, "constants"):
        raise OptionError("a placeholder makes constants, so parameters can only be 'constants'")
    return names, "constants"
