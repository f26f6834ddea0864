"""Chooses where a job runs."""

from ptxexpr.cuda import discovery, streams
from ptxexpr.cuda.device import Device
from ptxexpr.errors import DataError
from ptxexpr.options import DeviceSpec


def choose_device(place: DeviceSpec | None, home: int | None) -> Device | None:
    """The GPU to run on, or None for the CPU. `home` is the GPU that has the data, if one has."""
    system = discovery.SYSTEM
    if place and place.kind == "cpu":
        return None
    named = place.ordinal if place else None
    if home is not None and named not in (None, home):
        raise DataError(f"the data is on cuda:{home}, not on cuda:{named}; copy it there")
    for ordinal in home, named:
        if ordinal is not None:
            return system.device(ordinal)
    return streams.GIVEN.get() or (system.device(0) if place else system.default_device())
