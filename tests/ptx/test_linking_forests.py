"""The kernels of a generation that stays on the GPU link, for every GPU that this CUDA supports."""

import sys

import numpy as np
import pytest

import ptxexpr as px
from ptxexpr import search
from ptxexpr.cuda import discovery, kernel
from ptxexpr.cuda.driver import Driver
from ptxexpr.ops.machine import FLOAT32, FLOAT64
from ptxexpr.ptx.architectures import arch_for
from ptxexpr.ptx.stack import StackKernel
from ptxexpr.ptx.statistics import StatisticsKernel
from ptxexpr.ptx.take import CompactKernel, TakeKernel
from ptxexpr.util.strided import STORAGE
from tests.emulator.driver import EmulatedBindings
from tests.foreign import Foreign
from tests.ptx.test_linking import TARGETS, generated, link

ROW_KERNELS = (
    StackKernel((None, *STORAGE)),
    StatisticsKernel(FLOAT32),
    CompactKernel(np.dtype("?")),
    CompactKernel(np.dtype("i4")),
    TakeKernel(FLOAT32, np.dtype("f2"), np.dtype("i1")),
    TakeKernel(FLOAT64, np.dtype("f8"), np.dtype("u8")),
    TakeKernel(FLOAT64, np.dtype("?"), None),
)


def queue_a_generation():
    data = px.Dataset(np.ones(2000), np.ones(2000), groups=np.zeros(2000, int))
    arrays = np.array([[px.CONSTANT]], "i1"), np.ones((1, 1), "f4"), [1]
    options = {"parameters": "constants", "device": "cuda", "errors": "nan"}
    population = px.Population.from_prefix(*arrays, ["add"], **options)
    for order in "prefix", "postfix":
        px.Population.from_tokens([[0]], ["x0"], order=order, **options)
    part = population[Foreign(discovery.SYSTEM.device(0), np.array([0]))].with_params([2.0])
    _ = part.sizes, part.constants, part.to_prefix(["add"])
    px.score(population, data, linear_scaling=True, wait=False)
    px.gradient(population, data, wait=False)
    labels = Foreign(discovery.SYSTEM.device(0), np.array([0]))
    px.evaluate(population, data, group=labels, wait=False)
    px.gradient(population, data, group=labels, wait=False)
    two = px.Dataset(np.ones(2), np.ones(2), groups=[0, 1])
    px.fit(population, two, per_group=True, iterations=0, bounds=(0, 9), wait=False)
    px.fit(population, data, restarts=1, wait=False)
    px.fit(population, data, bounds=(0, 1), restarts=1, wait=False)
    trees = (grammar := search.Grammar(["add"], 1, max_size=3)).random(1, device="cuda")
    losses = search.drop_duplicates(trees, [1.0])
    parents, mates = search.tournament(losses, 4), search.lexicase(trees.values, 4)
    grammar.breed(trees, parents, mates, elite=search.pareto_front(trees, losses))


@pytest.fixture(scope="module")
def loaded():
    """Return one kernel of each kind that it loads."""
    seen, load = {}, kernel.load
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(discovery, "SYSTEM", discovery.System(Driver(EmulatedBindings())))
        queue_a_generation()  # which imports every module that loads a kernel
        patch.setattr(discovery, "SYSTEM", discovery.System(Driver(EmulatedBindings())))
        for name, module in list(sys.modules.items()):
            if name.startswith("ptxexpr") and vars(module).get("load") is load:
                patch.setattr(module, "load", lambda on, it: seen.setdefault(it, load(on, it)))
        queue_a_generation()
    kinds = {getattr(it, "function", type(it)): it for it in seen}
    assert {"_encode_trees", "_differentiate_tree", "advance", "breed_one"} < {
        kind.__name__ for kind in kinds
    }
    return list(kinds.values())


@pytest.mark.parametrize("capability", TARGETS)
def test_they_link(capability, loaded):
    for each in *loaded, *ROW_KERNELS:
        link(generated(each, arch_for(capability)), capability)
