"""Scores a forest of prefix trees on the GPU with EvoGP."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.harness import Call
from benchmarks.workloads import Tree

# A leaf's type, and a function's value. These are its plain functions and not the loose ones.
_LEAVES = {"x": 0, "c": 1}
_FUNCTIONS = {"add": 1, "sub": 2, "mul": 3, "div": 4}
_FUNCTIONS |= {"sin": 14, "cos": 15, "log": 20, "exp": 22, "sqrt": 27}
_MODES = "auto", "hybrid parallel", "data parallel", "tree parallel"
_MAX_TREE_PARALLEL_ROWS = 4096  # as that mode launches a kernel for each row


def tensors(trees: Sequence[Tree]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a forest's values, types and subtree sizes, each as (trees, longest tree)."""
    formulas = list(map(_nodes, trees))
    padded = np.zeros((3, len(trees), max(map(len, formulas))))
    for i, nodes in enumerate(formulas):
        padded[:, i, : len(nodes)] = np.transpose(nodes)
    return padded[0].astype(np.float32), padded[1].astype(np.int16), padded[2].astype(np.int16)


def _nodes(tree: Tree) -> list[tuple[float, int, int]]:
    op, *children = tree
    if op in _LEAVES:
        return [(children[0], _LEAVES[op], 1)]
    below = [node for child in children for node in _nodes(child)]
    return [(_FUNCTIONS[op], 1 + len(children), 1 + len(below)), *below]


def forest(trees: Sequence[Tree]) -> Any:
    from evogp.tree import Forest

    return Forest(workloads.COLUMNS, 1, *map(_on_gpu, tensors(trees)))


def scores(trees: Any, x: np.ndarray, y: np.ndarray) -> Iterator[tuple[str, Call]]:
    """Yield each execution mode, with a call that brings the forest's MSEs to the host."""
    inputs, labels = _on_gpu(x), _on_gpu(y.reshape(-1, 1))

    def score(mode: str) -> Any:
        return trees.SR_fitness(inputs, labels, use_MSE=True, execute_mode=mode).cpu().numpy()

    for mode in _MODES:
        if mode != "tree parallel" or len(x) <= _MAX_TREE_PARALLEL_ROWS:
            yield mode, partial(score, mode)


def _on_gpu(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(np.ascontiguousarray(array)).cuda()
