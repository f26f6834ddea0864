"""For small data and huge populations: a Dask cluster that shares out the formulas.

To share out the rows instead, give `Dataset` Dask's arrays.
"""

from functools import partial
from typing import Any

import distributed
from numpy.typing import DTypeLike

from ptxexpr import options
from ptxexpr.api.dataset import Dataset
from ptxexpr.data.columns import holds_dask
from ptxexpr.distributed import partitions
from ptxexpr.distributed.broadcast import Broadcast
from ptxexpr.distributed.replicas import Replicas
from ptxexpr.distributed.waiting import run_monitored, using_cluster
from ptxexpr.errors import InputTypeError, OptionError
from ptxexpr.options import Names

__all__ = ["replicate"]


def replicate(
    X: object,
    y: object,
    weights: object = None,
    *,
    groups: object = None,
    variables: Names = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    client: Any = None,
) -> Dataset:
    """Make a `Dataset` that each worker has whole, to score and fit its share of the formulas on.

    Args:
        device: On the workers. By default each one's GPU, if it has one.
        client: A `distributed.Client`. By default the current one.

    The other arguments are those of `Dataset`.
    """
    spec, client = options.check_device(device), partitions.client() if client is None else client
    if partitions.in_a_task():
        raise OptionError("replicate cannot be used in a Dask task; make a px.Dataset there")
    if client is None:
        raise OptionError("there is no Dask client; start a distributed.Client first")
    if not isinstance(client, distributed.Client):
        raise InputTypeError(f"client must be a distributed.Client, not a {type(client).__name__}")
    if holds_dask(X):
        with using_cluster(client):
            computed = partial(partitions.computed, X, y, weights, groups)
            X, y, weights, groups = run_monitored(client, computed)
    data = Dataset(X, y, weights, groups=groups, variables=variables, dtype=dtype, device="cpu")
    data._options = data.dtype.name, spec and str(spec), None  # with which it is unpickled
    data._cluster = Replicas(Broadcast(client, data), Dataset._open)
    return data
