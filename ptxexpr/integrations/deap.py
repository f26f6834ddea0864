"""Provide a `map` for DEAP's toolbox that evaluates a generation of trees in one batch."""

import inspect
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from deap import gp

from ptxexpr import options
from ptxexpr.api.dataset import Dataset
from ptxexpr.api.dialect import Dialect, DialectLike, check_dialect
from ptxexpr.api.fits import fit
from ptxexpr.api.population import Population
from ptxexpr.api.scores import score
from ptxexpr.data.params import on_host
from ptxexpr.errors import DataError, FormulaError, InputTypeError, OptionError
from ptxexpr.frontend.check_prefix import CONSTANT_CODE, FIXED_CODE, VARIABLE_CODE
from ptxexpr.frontend.dialects import PLAIN_PREFIX
from ptxexpr.integrations import _trees
from ptxexpr.ir.program import Floats
from ptxexpr.losses import builtin
from ptxexpr.util.scalars import is_real, to_float

__all__ = ["BatchMap"]

_LOGICAL = {operator.and_: "and", operator.or_: "or", operator.xor: "xor"}


class BatchMap:
    """Score a generation of trees in one batch, as the `map` of a DEAP toolbox.

    Register it as "map", and its `evaluate` as "evaluate". Any other function is mapped as usual,
    and so is its `evaluate` with a decorator or with bound arguments.

    Args:
        pset: The trees' PrimitiveSet or PrimitiveSetTyped.
        data: A `Dataset` with a column for each of its arguments, and a y.
        loss, delta, linear_scaling, fast_math: As for `score`.
        fitness: Makes a tree's fitness values from its score and the tree. By default the score is
            the only one, or with several targets their scores are.
        iterations: If above 0, the number of steps in which to fit each tree's constants in place.
        dialect: A `px.Dialect(..., base="deap")` with a formula for each primitive of your own,
            under its name.
    """

    _has_warned = False

    def __init__(
        self,
        pset: Any,
        data: Dataset,
        *,
        loss: object = "mse",
        delta: float | None = None,
        linear_scaling: bool = False,
        fitness: Callable[[Any, Any], Sequence[float]] | None = None,
        iterations: int = 0,
        dialect: Dialect | None = None,
        fast_math: bool = False,
    ) -> None:
        if not isinstance(pset, gp.PrimitiveSetTyped):
            raise InputTypeError(f"pset must be a PrimitiveSet, not a {type(pset).__name__}")
        if not (fitness is None or callable(fitness)):
            raise InputTypeError(f"fitness must be a function, not a {type(fitness).__name__}")
        self._iterations = options.check_count(iterations, "iterations")
        self._fitness = fitness
        self._data, self._loss = data, dict[str, Any](loss=loss, delta=delta)
        self._shared = dict[str, Any](linear_scaling=linear_scaling, fast_math=fast_math)
        self._reader = _Reader(pset, data, dialect or "deap")
        self._score(empty := self.to_population([]))  # Report any bad option now.
        if self._iterations:
            fit(empty, data)
        chosen = builtin.Objective.of(loss, delta, False, empty._formulas.source.dialect).loss
        self._sign, self._is_mse = np.sign(chosen.worst), chosen is builtin.LOSSES["mse"]

    def __call__(self, function: Callable[..., Any], *iterables: Iterable[Any]) -> Iterable[Any]:
        if len(iterables) != 1 or not self._is_own_evaluate(function):
            # A toolbox names each function after the alias that it is registered under.
            if getattr(function, "__name__", None) == "evaluate" and not self._has_warned:
                self._warn_not_batched()
            return map(function, *iterables)
        trees = list(iterables[0])
        scores = self._score(population := self.to_population(trees))
        if self._iterations:
            self._fit(trees, population, scores)
        return list(map(self._fitness_values, scores.tolist(), trees))

    def evaluate(self, tree: Any) -> tuple[float, ...]:
        """Return one tree's fitness values, without fitting its constants."""
        return self._fitness_values(self._score(self.to_population([tree]))[0].tolist(), tree)

    def to_population(self, trees: Iterable[Any]) -> Population:
        """Convert trees to a `Population`, for calls such as `px.evaluate` or `to_sympy`."""
        return self._reader(list(trees))

    def _is_own_evaluate(self, function: object) -> bool:
        """Tell whether `function` is this object's `evaluate`, undecorated and not overridden."""
        while type(function) is partial and not (function.args or function.keywords):
            function = function.func
        # A subclass may override `evaluate`, and the batch would leave out what it adds.
        return (
            inspect.ismethod(function)
            and function.__self__ is self
            and function.__func__ is BatchMap.evaluate
        )

    def _warn_not_batched(self) -> None:
        self._has_warned = True
        unfitted = f", and no constants are fitted despite iterations={self._iterations}"
        warnings.warn(
            "toolbox.evaluate is not this BatchMap's own evaluate, so it is called on one tree at "
            f"a time{unfitted if self._iterations else ''}. To score a generation in one batch, "
            'change its line to toolbox.register("evaluate", batch.evaluate), where batch is the '
            "BatchMap, and move any penalty or decorator into BatchMap(..., fitness=...)",
            stacklevel=_user_stacklevel(),
        )

    def _score(self, population: Population) -> Floats:
        return on_host(score(population, self._data, **self._loss, **self._shared), "scores")

    def _fitness_values(self, loss: Any, tree: Any) -> tuple[float, ...]:
        if self._fitness:
            return tuple(self._fitness(loss, tree))
        return tuple(loss) if isinstance(loss, list) else (loss,)

    def _fit(self, trees: list[Any], population: Population, scores: Floats) -> None:
        """Fit the constants, and update in place the trees and scores that improve.

        The fit minimises the squared error, so under another loss it may make a tree worse.
        """
        result = fit(population, self._data, iterations=self._iterations, **self._shared)
        fitted = population.with_params(result.params)  # omits any slope and intercept
        fitted_scores = on_host(result.loss, "scores") if self._is_mse else self._score(fitted)
        better = np.flatnonzero(self._sign * fitted_scores < self._sign * scores)
        self._reader.write([trees[i] for i in better], fitted[better])
        scores[better] = fitted_scores[better]


class _Reader:
    """Convert DEAP trees to a `Population`, and write fitted constants back."""

    def __init__(self, pset: Any, data: object, dialect: DialectLike) -> None:
        if check_dialect(dialect).name != "deap":
            raise OptionError('dialect must be a px.Dialect with base="deap"')
        self._pset, self._dialect, self._variables = pset, dialect, _variables(pset.arguments, data)
        primitives = [node for node in pset.mapping.values() if isinstance(node, gp.Primitive)]
        self._operators = list(map(self._translate, primitives))
        self._codes = {node.name: (code, 0.0) for code, node in enumerate(primitives)}
        self._columns = {name: (VARIABLE_CODE, float(i)) for i, name in enumerate(pset.arguments)}

    def __call__(self, trees: list[Any]) -> Population:
        for kind in set(map(type, trees)):
            if not issubclass(kind, gp.PrimitiveTree):
                raise InputTypeError(
                    f"an individual must be a PrimitiveTree, not a {kind.__name__}"
                )

        def read(node: Any) -> tuple[int, float]:
            if type(node) is gp.Primitive:
                return self._codes.get(node.name) or _unknown(node.name)
            if node.conv_fct is str and node.value in self._columns:
                return self._columns[node.value]
            return CONSTANT_CODE if self._is_fittable(node) else FIXED_CODE, self._number(node)

        arrays = *_trees.to_arrays(trees, read), self._operators
        return Population.from_prefix(*arrays, variables=self._variables, dialect=self._dialect)

    def write(self, trees: list[Any], fitted: Population) -> None:
        """Write fitted constants into the trees as new nodes, since clones share their nodes."""
        codes, values, _ = fitted.to_prefix(self._operators)
        for tree, tree_codes, numbers in zip(trees, codes, values.tolist(), strict=True):
            for index in np.flatnonzero(tree_codes[: len(tree)] == CONSTANT_CODE).tolist():
                if self._is_fittable(tree[index]) and tree[index].value != numbers[index]:
                    tree[index] = _with_value(tree[index], numbers[index])

    def _translate(self, primitive: Any) -> str:
        """Return the name of the dialect's operator that computes a primitive."""
        if (function := self._pset.context.get(primitive.name)) is None:
            raise FormulaError(f"cannot translate {primitive.name!r}, as it is an ADF")
        for known, name in _LOGICAL.items():
            if function is known and set(primitive.args) == {bool}:
                return PLAIN_PREFIX + name
        return _trees.translate(primitive.name, function, primitive.arity, self._dialect)

    def _is_fittable(self, node: Any) -> bool:
        """Tell whether a constant may be fitted: an ephemeral or parsed one, not the set's own."""
        is_own = type(node) is gp.Terminal and node.name in self._pset.mapping
        return not is_own and node.ret not in (bool, int)

    def _number(self, node: Any) -> float:
        value = node.value
        if node.conv_fct is str:
            value = self._pset.context[value] if value in self._pset.context else _unknown(value)
        if not is_real(value):
            raise FormulaError(f"the terminal {node.name!r} is a {type(value).__name__}, no number")
        return to_float(value)


def _user_stacklevel() -> int:
    """Return the caller's `stacklevel` for the nearest frame outside this module and DEAP."""
    frame, level = inspect.currentframe(), 0
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and not module.startswith("deap."):
            break
        frame, level = frame.f_back, level + 1
    return level


def _variables(arguments: list[str], data: object) -> list[str] | None:
    """Return the `variables` that bind the set's arguments to the data's columns.

    They bind by name if the data has any of their names, and otherwise by position.
    """
    if not isinstance(data, Dataset):
        raise InputTypeError(f"data must be a px.Dataset(X, y), not a {type(data).__name__}")
    names = (schema := data._open().schema).labels or schema.variables or ()
    if not (schema.ordered and set(arguments).isdisjoint(names)):
        return arguments
    if (width := data._open().width) != len(arguments):
        raise DataError(f"pset has {len(arguments)} argument(s), but the data {width} column(s)")
    return None if names else arguments


def _with_value(node: Any, value: float) -> Any:
    """Return a new node of the same type that holds `value`."""
    if type(node) is gp.Terminal:
        return gp.Terminal(value, False, node.ret)
    new = object.__new__(type(node))  # Its constructor would draw a random number.
    new.value = value
    return new


def _unknown(name: str) -> NoReturn:
    raise FormulaError(f"a tree uses {name!r}, which was not in pset when the BatchMap was made")
