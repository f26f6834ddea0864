"""The loops over a forest link, for the oldest and the newest GPU that this CUDA supports."""

import numpy as np

import ptxexpr as px
from ptxexpr.backends.gpu import device_loop
from ptxexpr.cuda import discovery
from ptxexpr.ptx.architectures import arch_for
from tests.foreign import Foreign
from tests.ptx.test_linking import TARGETS, link


def test_the_loops_link(emulator, monkeypatch):
    seen, load = [], device_loop.load
    monkeypatch.setattr(device_loop, "load", lambda on, it: seen.append(it) or load(on, it))
    arrays = np.array([[px.CONSTANT]], "i1"), np.ones((1, 1), "f4"), [1]
    population = px.Population.from_prefix(*arrays, [], parameters="constants", device="cuda")
    part = population[Foreign(discovery.SYSTEM.device(0), np.array([0]))].with_params([2.0])
    arrays = part.sizes, part.constants, *part.to_prefix([])
    assert [array.to_numpy().item() for array in arrays] == [1, 2, px.CONSTANT, 2, 1]
    assert len(seen) == 6
    for kernel in seen:
        for capability in TARGETS[0], TARGETS[-1]:
            link(kernel.generate(arch_for(capability)), capability)
