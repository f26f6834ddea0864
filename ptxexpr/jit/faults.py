"""Lets a loop report bad input that only it can see, as the values are in a GPU's memory.

The loop writes one word, and gives NaN for what it could not compute. The next wait raises.
"""

from typing import Any

from ptxexpr.errors import DataError, FormulaError, MemberError, PtxExprError
from ptxexpr.jit.loops import helper

# The kinds of fault. 0 is none.
(
    MISSING_COLUMN,
    TOO_FEW_PARAMETERS,
    NO_SUCH_FORMULA,
    UNLISTED_OPERATOR,
    TOO_LONG,
    NO_SUCH_ROW,
    NO_ROWS,
    UNSQUARABLE_TARGETS,
    NOT_PROBABILITIES,
    NO_SUCH_GROUP,
    NOT_COUNTS,
    EMPTY_BOUNDS,
    NOT_OF_GRAMMAR,
) = range(1, 14)

_ERRORS: dict[int, tuple[type[PtxExprError], str]] = {
    MISSING_COLUMN: (
        DataError,
        "formula {0} uses column {1}, which the data lacks or cannot read as numbers; columns are "
        "numbered from 0",
    ),
    TOO_FEW_PARAMETERS: (
        DataError,
        "formula {0} has {1} constant(s), which is more than params has columns",
    ),
    NO_SUCH_FORMULA: (MemberError, "element {0} of the index is out of range for {1}"),
    UNLISTED_OPERATOR: (FormulaError, "node {1} of formula {0} is not among the operators"),
    TOO_LONG: (FormulaError, "formula {0} has {1} nodes, which is more than max_len"),
    NO_SUCH_ROW: (DataError, "element {0} of rows is out of range"),
    NO_SUCH_GROUP: (DataError, "element {0} of group is not among the Dataset's groups"),
    EMPTY_BOUNDS: (DataError, "no number is within the bounds of parameter {1} of formula {0}"),
    NO_ROWS: (DataError, "there is no row of nonzero weight to score"),
    UNSQUARABLE_TARGETS: (
        DataError,
        "y varies by an amount that is too large or too small to square in float64; rescale it",
    ),
    NOT_PROBABILITIES: (DataError, "log_loss needs y from 0 to 1"),
    NOT_COUNTS: (DataError, "poisson needs y of 0 or more"),
    NOT_OF_GRAMMAR: (
        FormulaError,
        "tree {0} is not a whole formula of up to {1} nodes, of the grammar's operators",
    ),
}

_KIND_BITS, _DETAIL_BITS = 4, 29
_DETAIL_MASK = 2**_DETAIL_BITS - 1


@helper
def report(record: Any, kind: int, first: int, second: int) -> None:
    """Write a fault and two numbers for its message to `record`, which is (1,) in int64.

    It is one store, so the details of faults in different threads never mix.
    """
    details = (first & _DETAIL_MASK) << _DETAIL_BITS | second & _DETAIL_MASK
    record[0] = details << _KIND_BITS | kind


def to_error(word: int) -> PtxExprError:
    """Return the error that `report` wrote."""
    kind, text = _ERRORS[word % 2**_KIND_BITS]
    return kind(text.format(*divmod(word >> _KIND_BITS, 2**_DETAIL_BITS)))
