"""Converts EvoGP's forests to populations. It needs neither EvoGP nor PyTorch."""

from typing import Any, Literal

from ptxexpr.api.population import Errors, Population
from ptxexpr.calls.read_trees import Encoding
from ptxexpr.errors import FormulaError, InputTypeError
from ptxexpr.frontend.check_prefix import (
    ARITY,
    CONSTANT_CODE,
    FIXED_CODE,
    NO_EVOGP_FUNCTION,
    SEVERAL_OUTPUTS,
    VARIABLE_CODE,
    check_tree,
    explain,
)
from ptxexpr.jit.loops import helper
from ptxexpr.options import Names
from ptxexpr.util.strided import Array

__all__ = ["to_population"]

# A function node's value in a forest is an index into this tuple.
_OPERATORS = (
    *("if", "+", "-", "*", "/", "loose_div", "pow", "loose_pow", "max", "min"),
    *("<", ">", "<=", ">="),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "log", "loose_log", "exp", "inv", "loose_inv"),
    *("neg", "abs", "sqrt", "loose_sqrt"),
)
# EvoGP's node types. A function's type is its arity plus 1.
_VARIABLE = 0
_CONSTANT = 1
_OUTPUT_FLAG = 128  # set in the type of an output node of a tree with several outputs


def to_population(
    values: Any,
    types: object = None,
    sizes: object = None,
    *,
    variables: Names = None,
    parameters: Literal["constants"] | None = None,
    errors: Errors = "raise",
    device: str | None = None,
    stream: object = None,
) -> Population:
    """Make a population from a `Forest`, or from its three tensors, on the host or on a GPU.

    Args:
        values, types, sizes: `batch_node_value`, `batch_node_type` and `batch_subtree_size`.

    The keywords are those of `Population.from_prefix`.
    """
    if types is None and sizes is None:
        if not hasattr(values, "batch_node_value"):
            raise InputTypeError(f"give a Forest or three tensors, not a {type(values).__name__}")
        if (outputs := values.output_len) != 1:
            raise FormulaError(f"the forest's trees have {outputs} outputs, and a formula has one")
        values, types, sizes = (
            values.batch_node_value,
            values.batch_node_type,
            values.batch_subtree_size,
        )
    keywords = variables, parameters, "evogp", errors, device, stream
    population = Population._from_trees(_ENCODING, (types, values, sizes), _OPERATORS, *keywords)
    forest = population._formulas.forest
    if errors == "nan" and forest and forest.counts and SEVERAL_OUTPUTS in forest.counts.numbers:
        raise explain(SEVERAL_OUTPUTS)
    return population


def _check_shapes(types: Array, values: Array, sizes: Array) -> None:
    shape = values.shape
    if len(shape) != 2 or not shape[1] or types.shape != shape or sizes.shape != shape:
        shapes = f"{shape}, {types.shape}, {sizes.shape}"
        raise FormulaError(f"the tensors must all be (trees, max_len), not {shapes}")
    if types.dtype.kind not in "iu":
        raise InputTypeError(f"types must hold integers, not {types.dtype}; values come first")
    if sizes.dtype.kind not in "iu":
        raise InputTypeError(f"sizes must hold integers, not {sizes.dtype}")


@helper
def _read_node(kind: int, value: float, table: Any) -> tuple[int, float]:
    if kind in (_VARIABLE, _CONSTANT):
        return (VARIABLE_CODE if kind == _VARIABLE else CONSTANT_CODE) - FIXED_CODE, 0.0
    if 0 <= value < len(table) + FIXED_CODE and int(value) == value:
        row = int(value) - FIXED_CODE
        if kind == table[row, ARITY] + 1:
            return row, 0.0
    return SEVERAL_OUTPUTS if kind >= _OUTPUT_FLAG else NO_EVOGP_FUNCTION, value


def _check_one(tree: int, given: Any, out: Any, report: Any) -> None:
    check_tree(tree, _read_node, given, out, report)


_ENCODING = Encoding(("types", "values", "sizes"), _check_shapes, _check_one)
