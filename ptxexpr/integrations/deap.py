"""A `map` for DEAP's toolbox that evaluates a whole generation of trees in one batch."""

import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
from deap import gp

from ptxexpr import losses, options
from ptxexpr.api import fit, score
from ptxexpr.data.dataset import Dataset
from ptxexpr.data.params import on_host
from ptxexpr.dialect import Dialect, DialectLike, check_dialect
from ptxexpr.engines.reading import host_alone
from ptxexpr.errors import DataError, FormulaError, InputTypeError, OptionError
from ptxexpr.frontend.dialects import PLAIN_PREFIX
from ptxexpr.frontend.prefix import CONSTANT_CODE, VARIABLE_CODE
from ptxexpr.integrations import _trees
from ptxexpr.ir import NUMBER, Floats
from ptxexpr.population import Population
from ptxexpr.scalars import is_real, to_float

__all__ = ["BatchMap"]

_LOGICAL = {operator.and_: "and", operator.or_: "or", operator.xor: "xor"}
_TREES_CHECKED = 5
_CURE = "set loss= or fitness= to match it, or check=False to replace it"
_TOLERANCES = {"float32": 1e-4, "float64": 1e-6}


class BatchMap:
    """For `toolbox.register("map", BatchMap(pset, data))`.

    Mapping the toolbox's `evaluate` gives every tree's fitness by one `score`, without calling it.
    Any other function is mapped as usual.

    Args:
        pset: The trees' PrimitiveSet or PrimitiveSetTyped.
        data: A `Dataset` with a column for each of its arguments, and a y.
        loss, delta, linear_scaling, fast_math: As for `score`.
        fitness: Makes a tree's fitness values from its score and the tree. By default the score is
            the only one, or with several targets their scores are.
        iterations: If above 0, each tree's constants are fitted in so many steps, and written back.
        dialect: A `px.Dialect(..., base="deap")` with a formula for each primitive of your own,
            under its name.
        check: Call `evaluate` on a few trees, and object if it gives other fitness values.
    """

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
        check: bool = True,
    ) -> None:
        if not isinstance(pset, gp.PrimitiveSetTyped):
            raise InputTypeError(f"pset must be a PrimitiveSet, not a {type(pset).__name__}")
        if not (fitness is None or callable(fitness)):
            raise InputTypeError(f"fitness must be a function, not a {type(fitness).__name__}")
        self._iterations = options.check_count(iterations, "iterations")
        self._checks, self._fitness = options.check_flag(check, "check"), fitness
        self._checked: object = None  # the function that has agreed with us
        self._longest = 0.0  # and on trees of up to this length
        self._data, self._loss = data, dict[str, Any](loss=loss, delta=delta)
        self._shared = dict[str, Any](linear_scaling=linear_scaling, fast_math=fast_math)
        self._reader = _Reader(pset, data, dialect or "deap")
        self._score(nobody := self.to_population([]))  # these report any bad option now
        if self._iterations:
            fit(nobody, data)
        chosen = losses.check_loss(loss, delta, False, nobody._formulas.source.dialect)
        self._sign, self._is_mse = np.sign(chosen.worst), chosen is losses.LOSSES["mse"]

    def __call__(self, function: Callable[..., Any], *iterables: Iterable[Any]) -> Iterable[Any]:
        if getattr(function, "__name__", None) != "evaluate" or len(iterables) != 1:
            return map(function, *iterables)
        owner = getattr(getattr(function, "func", function), "__self__", None)
        if isinstance(owner, BatchMap) and owner is not self:
            return owner(function, *iterables)
        trees = list(iterables[0])
        scores = self._score(population := self.to_population(trees))
        if self._checks and owner is not self:
            self._check(function, trees, scores)
        if self._iterations:
            self._fit(trees, population, scores)
        return list(map(self._values, scores.tolist(), trees))

    def evaluate(self, tree: Any) -> tuple[float, ...]:
        """One tree's fitness values as it is, for a toolbox that has no `evaluate` of its own."""
        return self._values(self._score(self.to_population([tree]))[0].tolist(), tree)

    def to_population(self, trees: Iterable[Any]) -> Population:
        """For any other call, such as `evaluate` on new data or `to_sympy`."""
        return self._reader(list(trees))

    def _score(self, population: Population) -> Floats:
        return on_host(score(population, self._data, **self._loss, **self._shared), "scores")

    def _values(self, loss: Any, tree: Any) -> tuple[float, ...]:
        if self._fitness:
            return tuple(self._fitness(loss, tree))
        return tuple(loss) if isinstance(loss, list) else (loss,)

    def _fit(self, trees: list[Any], population: Population, scores: Floats) -> None:
        """It changes the scores of the trees that gain, which under another loss not all may."""
        result = fit(population, self._data, iterations=self._iterations, **self._shared)
        fitted = population.with_params(result.params)  # without the line of linear scaling
        ending = on_host(result.loss, "scores") if self._is_mse else self._score(fitted)
        better = np.flatnonzero(self._sign * ending < self._sign * scores)
        self._reader.write([trees[i] for i in better], fitted[better])
        scores[better] = ending[better]

    def _check(self, evaluate: Callable[[Any], Any], trees: list[Any], scores: Floats) -> None:
        """Rounding can ruin a tree's value. So most must differ, and long ones only warn."""
        finite = np.flatnonzero(np.isfinite(scores).all(tuple(range(1, scores.ndim)))).tolist()
        if not (order := sorted(finite, key=lambda i: len(trees[i]))):
            return

        def difference(members: list[int]) -> str | None:
            found = [self._difference(evaluate, trees[i], scores[i]) for i in members]
            return next(filter(None, found)) if 2 * found.count(None) < len(found) else None

        if evaluate is not self._checked:
            if hasattr(evaluate, "__wrapped__") and not self._fitness:
                raise OptionError(f"toolbox.evaluate has a decorator, which would not run; {_CURE}")
            if text := difference(order[:_TREES_CHECKED]):
                raise OptionError(f"{text}; {_CURE}")
            self._checked, self._longest = evaluate, 0
        if (length := len(trees[order[-1]])) <= self._longest:
            return
        if not difference(order[-1:]):
            self._longest = length
        elif text := difference(order[-_TREES_CHECKED:]):
            self._longest = np.inf
            warnings.warn(f"{text}; unless that is rounding, {_CURE}", stacklevel=3)

    def _difference(self, evaluate: Callable[[Any], Any], tree: Any, loss: Any) -> str | None:
        ours, theirs = self._values(loss.tolist(), tree), np.ravel(evaluate(tree))
        tolerance = _TOLERANCES[self._data.dtype.name]
        if len(ours) == len(theirs) and np.allclose(ours, theirs, tolerance, 0):
            return None
        return f"toolbox.evaluate gives {tuple(theirs.tolist())} for {tree}, but BatchMap {ours}"


class _Reader:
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
        fixed: list[bool] = []

        def read(node: Any) -> tuple[int, float]:
            if type(node) is gp.Primitive:
                return self._codes.get(node.name) or _unknown(node.name)
            if node.conv_fct is str and node.value in self._columns:
                return self._columns[node.value]
            fixed.append(not self._is_free(node))
            return CONSTANT_CODE, self._number(node)

        arrays = *_trees.to_arrays(trees, read), self._operators
        with host_alone():  # as the nodes are changed there next
            population = Population.from_prefix(
                *arrays, variables=self._variables, dialect=self._dialect
            )
        source = population._formulas.source
        numbers = np.flatnonzero(source.program.nodes.codes == NUMBER)
        return population._with(source.with_literals(numbers[np.array(fixed, np.bool_)]))

    def write(self, trees: list[Any], fitted: Population) -> None:
        """Clones share their nodes, so a constant that changes is replaced by a new node."""
        codes, values, _ = fitted.to_prefix(self._operators)
        for tree, own, numbers in zip(trees, codes, values.tolist(), strict=True):
            for place in np.flatnonzero(own[: len(tree)] == CONSTANT_CODE).tolist():
                if self._is_free(tree[place]) and tree[place].value != numbers[place]:
                    tree[place] = _with_value(tree[place], numbers[place])

    def _translate(self, primitive: Any) -> str:
        if (function := self._pset.context.get(primitive.name)) is None:
            raise FormulaError(f"cannot translate {primitive.name!r}, as it is an ADF")
        for known, name in _LOGICAL.items():
            if function is known and set(primitive.args) == {bool}:
                return PLAIN_PREFIX + name
        return _trees.translate(primitive.name, function, primitive.arity, self._dialect)

    def _is_free(self, node: Any) -> bool:
        """An ephemeral constant, or one from a string. The set's own terminals are not."""
        is_own = type(node) is gp.Terminal and node.name in self._pset.mapping
        return not is_own and node.ret not in (bool, int)

    def _number(self, node: Any) -> float:
        value = node.value
        if node.conv_fct is str:
            value = self._pset.context[value] if value in self._pset.context else _unknown(value)
        if not is_real(value):
            raise FormulaError(f"the terminal {node.name!r} is a {type(value).__name__}, no number")
        return to_float(value)


def _variables(arguments: list[str], data: object) -> list[str] | None:
    """The arguments, if the data has any of their names. Otherwise they are its columns in turn."""
    if not isinstance(data, Dataset):
        raise InputTypeError(f"data must be a px.Dataset(X, y), not a {type(data).__name__}")
    names = data._header.labels or data._header.variables or ()
    if not (data._header.ordered and set(arguments).isdisjoint(names)):
        return arguments
    if (width := data._open().width) != len(arguments):
        raise DataError(f"pset has {len(arguments)} argument(s), but the data {width} column(s)")
    return None if names else arguments


def _with_value(node: Any, value: float) -> Any:
    if type(node) is gp.Terminal:
        return gp.Terminal(value, False, node.ret)
    new = object.__new__(type(node))  # as its constructor would draw a random number
    new.value = value
    return new


def _unknown(name: str) -> NoReturn:
    raise FormulaError(f"a tree uses {name!r}, which was not in pset when the BatchMap was made")
