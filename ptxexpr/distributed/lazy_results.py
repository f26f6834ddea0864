"""Results for every row of Dask data, as a Dask array."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numpy.typing import NDArray

from ptxexpr.api.dataset import Dataset, check_no_stream
from ptxexpr.calls.formulas import Formulas, Outcome
from ptxexpr.data.columns import holds_dask
from ptxexpr.data.params import on_host, portable
from ptxexpr.errors import OptionError, host_memory
from ptxexpr.ops.machine import FORMATS
from ptxexpr.options import DeviceSpec, Settings
from ptxexpr.util import forks

# Of the formulas, the data, the params, the settings, `out` and whether it is a batch.
Fill = Callable[[Formulas, object, object, Settings, object, bool], Outcome]


def is_lazy(data: object) -> bool:
    return data._shards is not None if isinstance(data, Dataset) else holds_dask(data)


def fill(
    function: Fill,
    formulas: Formulas,
    data: Any,
    params: object,
    settings: Settings,
    out: object,
    *,
    batch: bool,
) -> Any:
    """A call on no rows reports any mistake now, and gives the result's shape and dtype."""
    check_no_stream()
    if out is not None:
        raise OptionError("the result is a Dask array, so there is no out=; use its store()")
    pieces = forks.load("ptxexpr.distributed.partitions")
    if shards := getattr(data, "_shards", None):
        cut = pieces.Partitions(shards.datasets(), shards.lengths, shards.rest, data)
    else:
        cut = pieces.cut(data)
    here = settings._replace(place=DeviceSpec("cpu"))
    like = _fill(function, formulas, params, here, batch, cut.empty)
    given = portable(params), settings._replace(format=FORMATS[like.dtype])
    return pieces.assemble(partial(_fill, function, formulas, *given, batch), cut, like, int(batch))


def _fill(
    function: Fill,
    formulas: Formulas,
    params: object,
    settings: Settings,
    batch: bool,
    data: object,
) -> NDArray[Any]:
    with host_memory():
        return on_host(function(formulas, data, params, settings, None, batch).result, "the result")
