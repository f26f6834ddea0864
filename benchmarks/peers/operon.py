"""Parses, evaluates and fits trees with pyoperon, on the CPU in float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.machine import thread_count


class Operon:
    """Runs Operon on one table. Trees refer to columns by hashed name, so they suit any table."""

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        import pyoperon

        self._api = pyoperon
        self._table = np.asfortranarray(np.column_stack([x, y]))  # which it reads in place
        self._data, self._rows = pyoperon.Dataset(self._table), pyoperon.Range(0, len(x))
        *inputs, self._target = sorted(self._data.Variables, key=lambda variable: variable.Index)
        self._names = {f"x{variable.Index}": variable.Hash for variable in inputs}

    def parse(self, texts: Sequence[str]) -> list[Any]:
        parse, names = self._api.InfixParser.Parse, self._names
        return [parse(text, names) for text in texts]

    def allocate(self, trees: Sequence[Any]) -> np.ndarray:
        return np.empty((len(trees), len(self._table)), np.float32)

    def evaluate(self, trees: list[Any], out: np.ndarray | None = None) -> np.ndarray:
        """Return (trees, rows) predictions, computed on as many threads as ptxexpr has."""
        out = self.allocate(trees) if out is None else out
        threads = min(thread_count(), len(trees))
        self._api.EvaluateTrees(trees, self._data, self._rows, out.reshape(-1), threads)
        return out

    def with_free_constants(self, tree: Any) -> Any:
        """Freeze the tree's weights on variables, so that Operon fits what ptxexpr does."""
        nodes = tree.Nodes
        for node in nodes:
            node.Optimize = node.IsConstant
        return self._api.Tree(nodes).UpdateNodes()

    def fit(self, trees: Sequence[Any], iterations: int) -> list[tuple[Any, Any]]:
        """Fit on one thread; return each fitted tree with its summary."""
        api = self._api
        problem, dispatch = api.Problem(self._data), api.DispatchTable()
        problem.TrainingRange, problem.Target = self._rows, self._target
        problem.InputHashes = list(self._names.values())
        method = api.LMOptimizer(dispatch, problem, iterations, 0)
        optimise, rng = api.CoefficientOptimizer(method), api.RandomGenerator(0)
        return [optimise(rng, tree) for tree in trees]
