"""Makes room for results, and brings them to where the caller wants them."""

from typing import Any

import numpy as np

from ptxexpr.backends.gpu import compiled
from ptxexpr.cuda import discovery
from ptxexpr.cuda.copies import download, to_device, upload
from ptxexpr.cuda.memory import allocate
from ptxexpr.util.strided import Array, Shape, View, is_dense


def empty(shape: Shape, dtype: np.dtype[Any], home: int | None) -> Array:
    """On GPU `home`, or on the host."""
    if home is None:
        try:
            return np.empty(shape, dtype)
        except ValueError as error:  # more bytes than NumPy can count
            raise MemoryError(error) from None
    device = discovery.SYSTEM.device(home)
    with device:
        return allocate(device, shape, dtype)


def copy(source: Array, target: Array) -> None:
    """From a dense array to any of its shape and dtype. It waits for the copy."""
    if 0 in source.shape:
        return
    if isinstance(target, View):
        device = discovery.SYSTEM.device(target.device)
        with device:
            if isinstance(source, np.ndarray) and is_dense(target):
                upload(device, [(target.address, source)])
                device.synchronize()
                return
            view = source if isinstance(source, View) else to_device(device, source)
            compiled.copy(device, view, target)
    elif isinstance(source, View):
        device = discovery.SYSTEM.device(source.device)
        with device:
            download(device, source.address, target)
    else:
        np.copyto(target, source)
