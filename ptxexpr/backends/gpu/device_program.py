"""A program's nodes on a GPU, and whether that is the place to take them through the passes."""

import contextlib
import weakref

import numpy as np

from ptxexpr.cuda.copies import to_device_together, to_host
from ptxexpr.cuda.device import Device
from ptxexpr.errors import PtxExprError, host_memory
from ptxexpr.ir.program import Integers, Macro, Nodes, Program
from ptxexpr.jit.loops import is_worth_compiling
from ptxexpr.util import forks, sources
from ptxexpr.util.lazy import lazy

# A GPU's thread is so much slower than a core that it takes many formulas to make up for it.
LEAST_NODES, LEAST_FORMULAS = 20_000, 200
_MOST_NODES = 2**30  # as the GPU counts them in 32 bits

_only_there: "weakref.WeakValueDictionary[int, DeviceProgram]" = weakref.WeakValueDictionary()
_last_on_both: "weakref.WeakValueDictionary[Device, Program]" = weakref.WeakValueDictionary()


class DeviceProgram(Program):
    """The host gets its nodes only when something there asks for them."""

    _home: Device

    def __init__(
        self,
        device: Device,
        there: Nodes,
        starts: Integers,
        variables: tuple[str, ...],
        macros: tuple[Macro, ...],
    ) -> None:
        """`there` is as `nodes_on` gives it."""
        fields = {"variables": variables, "parameters": (), "macros": macros, "starts": starts}
        vars(self).update(fields, _home=device)  # as it is frozen
        self.copies[device], _only_there[id(self)] = there, self

    @lazy
    def nodes(self) -> Nodes:
        return self._first(len(self))

    def on_both(self) -> Program:
        """A plain program, which will outlast the GPU but need not be sent there.

        As it may never run there, it loses that copy when the next one is made.
        """
        device, program = self._home, self.with_nodes(self.nodes)
        if (last := _last_on_both.get(device)) is not None:
            last.copies.pop(device, None)
        program.copies[device], _last_on_both[device] = self.copies[device], program
        return program

    def sample(self, nodes: int) -> Program:
        """The first formulas, which come in one copy; unless all have come."""
        if "nodes" in vars(self):
            return super().sample(nodes)
        count = int(np.searchsorted(self.starts, nodes, "right")) - 1
        return self.with_nodes(self._first(count))

    def _first(self, count: int) -> Nodes:
        device, size = self._home, int(self.starts[count])
        views = (view._replace(shape=(size, *view.shape[1:])) for view in self.copies[device][:-1])
        with host_memory(), device:
            arrays = [to_host(device, view) for view in views]
        return Nodes._make([*arrays, self.starts[: count + 1]]).frozen()


def _fetch_all() -> None:
    """As a forked child cannot use the GPU."""
    for reference in _only_there.valuerefs():
        with contextlib.suppress(PtxExprError):
            getattr(reference(), "nodes", None)


forks.before(_fetch_all)


def nodes_on(device: Device, program: Program) -> Nodes:
    """As `View`s, with 32-bit starts. Needs `with device:`."""
    if (views := program.copies.get(device)) is None:
        views = to_device_together(device, *program.nodes[:-1], program.starts.astype(np.int32))
        device.synchronize()  # as other streams will read them
        program.copies[device] = views
    return Nodes._make(views)


def goes_to_gpu(nodes: int, longest: int) -> bool:
    """Work that it accepts counts towards compiling the loops."""
    large = max(LEAST_NODES, LEAST_FORMULAS * longest) <= nodes < _MOST_NODES
    return large and bool(sources.TEXTS) and is_worth_compiling(nodes)


def round_up(longest: int) -> int:
    """Rounded up, so that a search's generations can use the same loop."""
    return longest + -longest % 16
