"""The PTX side of `runtime.sinks`: for each sink, a class that emits what it does with a tile."""

from typing import Any

from ptxexpr.losses.gram import Gram
from ptxexpr.ptx.sinks.base import BaseEmitter
from ptxexpr.ptx.sinks.gram import GramEmitter
from ptxexpr.ptx.sinks.reduce import ReduceEmitter
from ptxexpr.ptx.sinks.store import StoreEmitter, StoreSeveralEmitter
from ptxexpr.ptx.sinks.vjp import VjpEmitter
from ptxexpr.runtime.sinks import Reduce, Sink, Store, Vjp


def emitter_class(sink: Sink) -> type[BaseEmitter[Any]]:
    """Return the class that emits a sink's code."""
    match sink:
        case Store():
            return StoreSeveralEmitter if sink.several else StoreEmitter
        case Reduce():
            return ReduceEmitter
        case Gram():
            return GramEmitter
        case Vjp():
            return VjpEmitter
