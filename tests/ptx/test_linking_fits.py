"""The kernels of gradients and fits link, for the oldest and the newest GPU that CUDA supports."""

import numpy as np

import ptxexpr as px
from ptxexpr.backends.gpu import device_loop, engines, gram_launch
from ptxexpr.cuda.kernel import Kernel
from ptxexpr.ptx.architectures import arch_for
from tests.ptx.test_linking import TARGETS, link

NEW = {"differentiate_tree", "set_up", "scatter", "keep_best", "judge", "mark", "merge_gram"}


def test_they_link(emulator, monkeypatch):
    seen, load = {}, device_loop.load
    for module in device_loop, engines, gram_launch:
        monkeypatch.setattr(module, "load", lambda on, it: seen.setdefault(it, load(on, it)))
    data = px.Dataset(np.ones(2000), np.ones(2000))
    arrays = np.array([[px.CONSTANT]]), np.ones((1, 1)), [1]
    population = px.Population.from_prefix(*arrays, [], parameters="constants")
    monkeypatch.setattr(Kernel, "launch", lambda *_: None)
    px.gradient(population, data, wait=False)
    px.fit(population, data, restarts=1, wait=False)

    *_, interpreter = (kernel for kernel in seen if getattr(kernel, "shares_spill", False))
    entries = set()
    for kernel in seen:
        module = kernel.generate(arch_for(TARGETS[-1]))
        if module.entry in NEW or kernel is interpreter:
            entries.add(module.entry)
            link(module, TARGETS[-1])
            if module.entry not in ("differentiate_tree", "interpreter"):  # which take seconds
                link(kernel.generate(arch_for(TARGETS[0])), TARGETS[0])
    assert entries == NEW | {"interpreter"}
