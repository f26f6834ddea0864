"""Results for every row of Dask data, as a Dask array."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from numpy.typing import NDArray

from ptxexpr.backends.transfer import to_host
from ptxexpr.calls.bound import Outcome
from ptxexpr.data.params import portable
from ptxexpr.data.sample import to_indices
from ptxexpr.distributed import partitions
from ptxexpr.distributed.partitions import Partitions
from ptxexpr.errors import DataError, host_memory
from ptxexpr.ops.machine import FORMATS
from ptxexpr.options import DeviceSpec, Settings

# A function of the data, the params, the settings, `out` and `rows`.
Compute: TypeAlias = Callable[[object, object, Settings, object, object], Outcome]


def map_partitions(
    function: Compute, data: Partitions, params: object, settings: Settings, *, many: bool
) -> Any:
    """First call it on no rows, which reports any mistake now and gives the shape and dtype."""
    on_host = settings._replace(device=DeviceSpec("cpu"))
    like = _compute(function, params, on_host, data.empty)
    task = partial(
        _compute, function, portable(params), settings._replace(format=FORMATS[like.dtype])
    )
    return partitions.assemble(task, data, like, int(many))


def take(result: Any, data: Partitions, rows: object, *, many: bool) -> Any:
    """Select `rows=` from a lazy result. Dask then computes only the chunks that have any."""
    if math.isnan(count := math.prod(data.shape)):
        raise DataError(
            "rows= needs the lengths of Dask's partitions, which are not known; make a Dataset of "
            "the data, or select its rows in Dask"
        )
    before, after = result.shape[: int(many)], result.shape[many + len(data.shape) :]
    indices = to_indices(rows, count, "rows")
    return result.reshape(*before, count, *after)[(slice(None),) * many + (indices,)]


def _compute(function: Compute, params: object, settings: Settings, data: object) -> NDArray[Any]:
    with host_memory():
        return to_host(function(data, params, settings, None, None).result)
