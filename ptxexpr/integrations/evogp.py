"""EvoGP's forests as populations. It needs neither EvoGP nor PyTorch."""

from typing import Any, Literal

import numpy as np

from ptxexpr.data.params import on_host
from ptxexpr.errors import FormulaError, InputTypeError
from ptxexpr.frontend.dialects import DIALECTS
from ptxexpr.frontend.prefix import CONSTANT_CODE, VARIABLE_CODE, operator_code
from ptxexpr.frontend.text import macros_of
from ptxexpr.ir import arities
from ptxexpr.options import Names
from ptxexpr.population import Errors, Population

__all__ = ["to_population"]

# A function's value in a forest is its place here.
_OPERATORS = (
    *("if", "+", "-", "*", "/", "loose_div", "pow", "loose_pow", "max", "min"),
    *("<", ">", "<=", ">="),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "log", "loose_log", "exp", "inv", "loose_inv"),
    *("neg", "abs", "sqrt", "loose_sqrt"),
)
_VARIABLE, _CONSTANT = 0, 1  # a function's type is its arity plus 1
_OUTPUT_FLAG = 128


def to_population(
    values: Any,
    types: object = None,
    sizes: object = None,
    *,
    variables: Names = None,
    parameters: Literal["constants"] | None = None,
    errors: Errors = "raise",
) -> Population:
    """From a `Forest`, or from its three tensors, on the host or on a GPU.

    Args:
        values, types, sizes: `batch_node_value`, `batch_node_type` and `batch_subtree_size`.

    The keywords are those of `Population`.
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
    arrays = on_host(values, "values"), on_host(types, "types"), on_host(sizes, "sizes")
    if len({array.shape for array in arrays}) > 1 or arrays[0].ndim != 2 or not arrays[0].shape[1]:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise FormulaError(f"the tensors must all be (trees, max_len), not {shapes}")
    numbers, kinds, lengths = arrays[0], arrays[1], arrays[2][:, 0]
    if kinds.dtype.kind not in "iu":
        raise InputTypeError(f"types must hold integers, not {kinds.dtype}; values come first")

    used = np.arange(kinds.shape[1]) < lengths[:, None]  # the rest is whatever memory held
    if (used & (kinds >= _OUTPUT_FLAG)).any():
        raise FormulaError("the trees have output nodes for several outputs, and a formula has one")
    prefix = (codes := _codes(numbers, kinds)), numbers, lengths, _OPERATORS
    if errors == "raise" and (invalid := used & (codes == len(_OPERATORS))).any():
        tree, node = np.argwhere(invalid)[0]
        raise FormulaError(
            f"formula {tree}: node {node} has the type {kinds[tree, node]} and the value "
            f"{numbers[tree, node]:g}, which is none of EvoGP's functions"
        )
    return Population.from_prefix(
        *prefix, variables=variables, parameters=parameters, dialect="evogp", errors=errors
    )


def _codes(numbers: Any, kinds: Any) -> Any:
    """A node whose type is not that of its function gets a code that is no operator's."""
    dialect, invalid = DIALECTS["evogp"], len(_OPERATORS)
    arity = arities(macros_of(dialect))[[operator_code(name, dialect) for name in _OPERATORS]]
    with np.errstate(invalid="ignore"):
        codes = numbers.astype(np.int64)
    valid = (codes == numbers) & (codes >= 0) & (codes < invalid)
    valid &= kinds == 1 + arity.take(codes, mode="clip")
    leaves = kinds == _VARIABLE, kinds == _CONSTANT
    return np.select([*leaves, valid], [VARIABLE_CODE, CONSTANT_CODE, codes], invalid)
