"""Converts EvoGP's forests to populations. It needs neither EvoGP nor PyTorch."""

import functools
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ptxexpr.api.population import Errors, Population
from ptxexpr.backends.gpu.device_loop import DeviceLoop
from ptxexpr.cuda import discovery
from ptxexpr.cuda.copies import to_host
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate_together, clear
from ptxexpr.data.columns import to_column
from ptxexpr.data.params import on_host
from ptxexpr.errors import FormulaError, InputTypeError
from ptxexpr.frontend.dialects import DIALECTS
from ptxexpr.frontend.from_prefix import CONSTANT_CODE, VARIABLE_CODE, operator_code
from ptxexpr.frontend.text.reader import macros_of
from ptxexpr.ir.program import arities
from ptxexpr.jit.loops import Loop, helper, read_only
from ptxexpr.options import Names
from ptxexpr.util.strided import Array, View, is_dense
from ptxexpr.util.tuning import TUNING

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
_INVALID = len(_OPERATORS)  # the code given to a node that is none of EvoGP's
_DTYPES = [np.dtype(name) for name in ("f4", "i2", "i2")]  # of EvoGP's values, types and sizes
_INT8, _INT32 = np.dtype(np.int8), np.dtype(np.int32)
_THREADS = 32  # per block


def to_population(
    values: Any,
    types: object = None,
    sizes: object = None,
    *,
    variables: Names = None,
    parameters: Literal["constants"] | None = None,
    errors: Errors = "raise",
) -> Population:
    """Make a population from a `Forest`, or from its three tensors, on the host or on a GPU.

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
    arrays = to_column(values, "values"), to_column(types, "types"), to_column(sizes, "sizes")
    shape = arrays[0].shape
    if len(shape) != 2 or not shape[1] or any(array.shape != shape for array in arrays):
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise FormulaError(f"the tensors must all be (trees, max_len), not {shapes}")
    if arrays[1].dtype.kind not in "iu":
        raise InputTypeError(f"types must hold integers, not {arrays[1].dtype}; values come first")
    return Population.from_prefix(
        *(_translate_on_gpu(*arrays) or _translate_on_host(*arrays, errors)),
        _OPERATORS,
        variables=variables,
        parameters=parameters,
        dialect="evogp",
        errors=errors,
    )


def _translate_on_host(
    values: Array, types: Array, sizes: Array, errors: Errors
) -> tuple[Any, Any, Any]:
    """Return the codes, values and lengths that `Population.from_prefix` takes."""
    numbers, kinds = on_host(values, "values"), on_host(types, "types")
    lengths, codes = on_host(sizes, "sizes")[:, 0], np.empty(kinds.shape, np.int8)
    conversions: list[Any] = [(numbers, np.float64), (kinds, np.int64), (lengths, np.int64)]
    a, b, c = (read_only(np.array(array, dtype, order="C")) for array, dtype in conversions)
    _translate_all(_types(), a, b, c, codes, kinds.shape[1])
    invalid = codes == _INVALID
    if (kinds[invalid] >= _OUTPUT_FLAG).any():
        raise FormulaError("the trees have output nodes for several outputs, and a formula has one")
    if errors == "raise" and invalid.any():
        tree, node = np.argwhere(invalid)[0]
        raise FormulaError(
            f"formula {tree}: node {node} has the type {kinds[tree, node]} and the value "
            f"{numbers[tree, node]:g}, which is none of EvoGP's functions"
        )
    return codes, numbers, lengths


@functools.cache
def _types() -> NDArray[np.uint8]:
    """Return EvoGP's node type for each of `_OPERATORS`."""
    dialect = DIALECTS["evogp"]
    codes = [operator_code(name, dialect) for name in _OPERATORS]
    return read_only(1 + arities(macros_of(dialect))[codes])


def _translate_on_gpu(*arrays: Array) -> tuple[Any, Any, Any] | None:
    """Do as `_translate_on_host` on the GPU, or return None to leave the work to the host.

    The host takes small forests, tensors without EvoGP's dtypes and layout, and invalid trees.
    """
    views = [array for array in arrays if isinstance(array, View) and is_dense(array)]
    count, width = arrays[0].shape
    if [view.dtype for view in views] != _DTYPES or len({view.device for view in views}) > 1:
        return None
    if count < TUNING.min_device_formulas:
        return None
    device = discovery.SYSTEM.device(views[0].device)
    with device:
        codes, report = allocate_together(device, ((count, width), _INT8), ((1 + count,), _INT32))
        lengths = clear(device, report).part(1, _INT32, count)
        _translation_kernel(device).queue(count, report, *views, codes, lengths, width)
        host_report = to_host(device, report)
    return None if host_report[0] else (codes, views[0], host_report[1:])


@functools.cache
def _translation_kernel(device: Device) -> DeviceLoop:
    return DeviceLoop(device, _translate_one, _types(), threads=_THREADS)


def _translate_one(
    tree: int,
    function_types: Any,
    values: Any,
    types: Any,
    sizes: Any,
    codes: Any,
    lengths: Any,
    width: int,
) -> bool:
    lengths[tree] = sizes[tree, 0]
    return _translate(tree, function_types, values, types, lengths[tree], codes, width)


@Loop
def _translate_all(
    function_types: Any, values: Any, types: Any, lengths: Any, codes: Any, width: int
) -> None:
    for tree in range(len(lengths)):
        _translate(tree, function_types, values, types, lengths[tree], codes, width)


@helper
def _translate(
    tree: int, function_types: Any, values: Any, types: Any, length: int, codes: Any, width: int
) -> bool:
    """Fill one tree's codes; return whether every function node has a valid value and type."""
    valid = True
    for node in range(width):
        kind, value = types[tree, node], values[tree, node]
        if node >= length or kind == _CONSTANT:  # the padding is uninitialised
            codes[tree, node] = CONSTANT_CODE
        elif kind == _VARIABLE:
            codes[tree, node] = VARIABLE_CODE
        elif (
            0 <= value < len(function_types)
            and int(value) == value
            and kind == function_types[int(value)]
        ):
            codes[tree, node] = int(value)
        else:
            codes[tree, node], valid = _INVALID, False
    return valid
