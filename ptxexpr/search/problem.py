"""States what a search is to find."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from ptxexpr.api.dialect import DialectLike

DEFAULT_OPERATORS = "add", "sub", "mul", "div", "pow", "sqrt", "exp", "log", "sin", "cos"


class Problem(NamedTuple):
    """Holds finite float64 arrays on the host, and what the formulas may be made of."""

    X: NDArray[Any]  # (rows, columns)
    y: NDArray[Any]  # (rows,)
    weights: NDArray[Any] | None  # 0 or more, and not all 0
    names: tuple[str, ...]
    operators: tuple[str, ...]
    dialect: DialectLike
    max_size: int
    loss: object
    delta: float | None
