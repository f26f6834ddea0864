"""Scores and breeds a forest of prefix trees on the GPU with EvoGP."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import forms, workloads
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


def trees_of(given: Any) -> list[Tree]:
    """Return a forest's trees."""
    parts = given.batch_node_value, given.batch_node_type, given.batch_subtree_size
    values, types, sizes = (part.cpu().numpy() for part in parts)
    leaves = [types == _LEAVES["x"], types == _LEAVES["c"]]
    functions = [values == _FUNCTIONS[name] for name in forms.OPERATORS]
    codes = np.select(leaves + functions, [px.VARIABLE, px.CONSTANT, *range(len(functions))])
    return forms.from_prefix(codes, values, sizes[:, 0])


def scores(trees: Any, x: np.ndarray, y: np.ndarray) -> Iterator[tuple[str, Call]]:
    """Yield each execution mode, with a call that brings the forest's MSEs to the host."""
    inputs, labels = _on_gpu(x), _on_gpu(y.reshape(-1, 1))

    def score(mode: str) -> Any:
        return trees.SR_fitness(inputs, labels, use_MSE=True, execute_mode=mode).cpu().numpy()

    for mode in _MODES:
        if mode != "tree parallel" or len(x) <= _MAX_TREE_PARALLEL_ROWS:
            yield mode, partial(score, mode)


def generations(parents: Any, x: np.ndarray, y: np.ndarray) -> Iterator[tuple[str, Call]]:
    """Yield each mode, with a call that breeds the parents and returns the children and their MSEs.

    Selection, crossover and mutation are EvoGP's default ones.
    """
    from evogp import algorithm
    from evogp.tree import GenerateDescriptor

    subtrees = GenerateDescriptor(
        max_tree_len=parents.max_tree_len,
        input_len=workloads.COLUMNS,
        output_len=1,
        using_funcs=[workloads.SIGNS.get(name, name) for name in _FUNCTIONS],
        max_layer_cnt=3,
        const_samples=[0.5, 1.0, 2.0, 3.0],
    )
    steps = {
        "selection": algorithm.DefaultSelection(survival_rate=0.3, elite_rate=0.01),
        "crossover": algorithm.DefaultCrossover(),
        "mutation": algorithm.DefaultMutation(mutation_rate=0.2, descriptor=subtrees),
    }
    inputs, labels = _on_gpu(x), _on_gpu(y.reshape(-1, 1))
    fitness = -parents.SR_fitness(inputs, labels).nan_to_num(nan=np.inf)

    def breed(mode: str) -> tuple[Any, np.ndarray]:
        children = algorithm.GeneticProgramming(parents, **steps).step(fitness)
        return children, children.SR_fitness(inputs, labels, execute_mode=mode).cpu().numpy()

    for mode in _MODES:
        yield mode, partial(breed, mode)


def _on_gpu(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(np.ascontiguousarray(array)).cuda()
