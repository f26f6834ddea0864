"""What a set of columns has in common: a shape, a format and a home."""

from collections.abc import Iterable, Sequence

from ptxexpr.errors import DataError
from ptxexpr.ops.machine import FLOAT32, FLOAT64, Format
from ptxexpr.util.strided import Array, Shape, View


def broadcast(shapes: Iterable[tuple[str, Shape]], columns: list[Array]) -> Shape:
    """The shape of all the data, so that the rows do not depend on which columns are used."""
    owners: dict[Shape, str] = {}
    for name, shape in shapes:
        owners.setdefault(shape, name)
    # Not np.broadcast_shapes, which is slow, and refuses to name the shapes that clash.
    axes: dict[int, Shape] = {}  # for each axis, the first shape that is not 1 along it
    for shape in owners:
        for axis in range(-len(shape), 0):
            if shape[axis] != 1 and (first := axes.setdefault(axis, shape))[axis] != shape[axis]:
                a, b = (f"{owners[s]!r} has {_size(s)}" for s in (first, shape))
                raise DataError(f"the columns have unequal lengths: {a}, but {b}")
    # Kernels trust the shapes, so no object may claim one and turn into an array of another.
    for column in columns:
        if column.shape not in owners:
            raise DataError(f"a column became an array of shape {column.shape}, unlike its rows")
    rank = max(map(len, owners), default=0)
    return tuple([axes[axis][axis] if axis in axes else 1 for axis in range(-rank, 0)])


def _size(shape: Shape) -> str:
    return f"{shape[0]} rows" if len(shape) == 1 else f"shape {shape}"


def format_of(arrays: Sequence[Array]) -> Format:
    return FLOAT32 if arrays and all(array.dtype.char == "f" for array in arrays) else FLOAT64


def home_of(arrays: Iterable[Array]) -> int | None:
    """The GPU that has the data, or None for the host."""
    devices = {array.device for array in arrays if isinstance(array, View)}
    if len(devices) > 1:
        places = " and ".join(f"cuda:{ordinal}" for ordinal in sorted(devices))
        raise DataError(f"the columns are on {places}; copy them to one GPU")
    return devices.pop() if devices else None
