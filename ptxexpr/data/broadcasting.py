"""Infer the common shape, floating-point format and device of a set of columns."""

from collections.abc import Iterable, Sequence

from ptxexpr.errors import DataError
from ptxexpr.ops.machine import FLOAT32, FLOAT64, Format
from ptxexpr.util.strided import Array, Shape, View


def broadcast(shapes: Iterable[tuple[str, Shape]], columns: list[Array]) -> Shape:
    """Broadcast the named shapes, and check that each of `columns` has one of them.

    Unused columns count too, so that the number of rows does not depend on the formula.
    """
    owners: dict[Shape, str] = {}
    for name, shape in shapes:
        owners.setdefault(shape, name)
    # np.broadcast_shapes is slow, and its error cannot name the columns that clash.
    axes: dict[int, Shape] = {}  # for each axis, the first shape that is not 1 along it
    for shape in owners:
        for axis in range(-len(shape), 0):
            if shape[axis] != 1 and (first := axes.setdefault(axis, shape))[axis] != shape[axis]:
                a, b = (f"{owners[s]!r} has {_describe_shape(s)}" for s in (first, shape))
                raise DataError(f"the columns have unequal lengths: {a}, but {b}")
    # Kernels check no bounds, so reject an object whose array has another shape than it reported.
    for column in columns:
        if column.shape not in owners:
            raise DataError(f"a column became an array of shape {column.shape}, unlike its rows")
    rank = max(map(len, owners), default=0)
    return tuple([axes[axis][axis] if axis in axes else 1 for axis in range(-rank, 0)])


def _describe_shape(shape: Shape) -> str:
    return f"{shape[0]} rows" if len(shape) == 1 else f"shape {shape}"


def format_of(arrays: Sequence[Array]) -> Format:
    """Return float32 if there are arrays and all are float32, and otherwise float64."""
    return FLOAT32 if arrays and all(array.dtype.char == "f" for array in arrays) else FLOAT64


def common_device(arrays: Iterable[Array]) -> int | None:
    """Return the ordinal of the GPU that holds the arrays, or None if all are on the host."""
    devices = {array.device for array in arrays if isinstance(array, View)}
    if len(devices) > 1:
        listed = " and ".join(f"cuda:{ordinal}" for ordinal in sorted(devices))
        raise DataError(f"the columns are on {listed}; copy them to one GPU")
    return devices.pop() if devices else None
