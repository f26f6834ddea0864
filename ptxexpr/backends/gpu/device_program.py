"""A program's nodes on a GPU, and the choice of whether its passes run there."""

import contextlib
import weakref

import numpy as np

from ptxexpr.cuda.copies import to_device_together, to_host
from ptxexpr.cuda.device import Device
from ptxexpr.errors import PtxExprError, host_memory
from ptxexpr.ir.program import Integers, Macro, Nodes, Program
from ptxexpr.util import forks, sources
from ptxexpr.util.lazy import lazy
from ptxexpr.util.tuning import TUNING

_MAX_NODES = 2**30  # as the GPU counts them in 32 bits

_live: "weakref.WeakValueDictionary[int, DeviceProgram]" = weakref.WeakValueDictionary()


class DeviceProgram(Program):
    """Keeps its nodes on a GPU, and downloads them only when the host asks for them."""

    _device: Device

    def __init__(
        self,
        device: Device,
        views: Nodes,
        starts: Integers,
        variables: tuple[str, ...],
        macros: tuple[Macro, ...],
    ) -> None:
        """Wrap device arrays of the form that `nodes_on` returns."""
        fields = {"variables": variables, "parameters": (), "macros": macros, "starts": starts}
        vars(self).update(fields, _device=device)  # as it is frozen
        self.copies[device], _live[id(self)] = views, self

    @lazy
    def nodes(self) -> Nodes:
        return self._first(len(self))

    def sample(self, nodes: int) -> Program:
        """Download just the first formulas, unless the host already has them all."""
        if "nodes" in vars(self):
            return super().sample(nodes)
        count = int(np.searchsorted(self.starts, nodes, "right")) - 1
        return self.with_nodes(self._first(count))

    def _first(self, count: int) -> Nodes:
        device, size = self._device, int(self.starts[count])
        views = (view._replace(shape=(size, *view.shape[1:])) for view in self.copies[device][:-1])
        with host_memory(), device:
            arrays = [to_host(device, view) for view in views]
        return Nodes._make([*arrays, self.starts[: count + 1]]).frozen()


def _fetch_all() -> None:
    """Download every such program, as a forked child cannot use the GPU."""
    for reference in _live.valuerefs():
        with contextlib.suppress(PtxExprError):
            getattr(reference(), "nodes", None)


forks.before(_fetch_all)


def nodes_on(device: Device, program: Program) -> Nodes:
    """Return the nodes as `View`s, with 32-bit starts. Needs `with device:`."""
    if (views := program.copies.get(device)) is None:
        views = to_device_together(device, *program.nodes[:-1], program.starts.astype(np.int32))
        device.synchronize()  # as other streams will read them
        program.copies[device] = views
    return Nodes._make(views)


def goes_to_gpu(nodes: int, longest: int) -> bool:
    """Tell whether there are enough formulas, beside the longest, for a GPU to beat the host."""
    least = max(TUNING.min_device_nodes, TUNING.min_device_formulas * longest)
    return least <= nodes < _MAX_NODES and bool(sources.TEXTS)


def round_up(longest: int) -> int:
    """Round a formula's size up, so that a search's generations can use the same loop."""
    return longest + -longest % 16
