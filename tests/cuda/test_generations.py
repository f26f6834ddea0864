"""A search that never leaves the GPU: breeding, `from_prefix` and `score`, queued and captured."""

import contextlib
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from ptxexpr.cuda import discovery
from tests.foreign import Foreign, Graph, busy, dawdle, new_stream

OPERATORS = ["add", "mul"]
X = np.linspace(0, 1, 64, dtype="f4").reshape(32, 2)
Y = 3 * X[:, 0]


def trees(count):
    """Return the arrays of `x0 * c` and `x1 + c` in turn, with c counting from 0."""
    odd = np.arange(count) % 2
    codes = np.stack([1 - odd, np.full(count, px.VARIABLE), np.full(count, px.CONSTANT)], 1)
    values = np.stack([0 * odd, odd, np.arange(count)], 1)
    return codes.astype("i1"), values.astype("f4"), np.full(count, 3, "i4")


def losses_of(values):
    c, x = values[:, 2:].astype("f8"), X.astype("f8")
    predictions = np.where(values[:, 1:2] == 0, x[:, 0] * c, x[:, 1] + c)
    return np.mean((predictions - Y) ** 2, axis=1)


def queue(arrays, data, stream):
    population = px.Population.from_prefix(*arrays, OPERATORS, errors="nan", stream=stream)
    return px.score(population, data, wait=False, stream=stream)


@pytest.mark.parametrize("side", ["device", "host"])
@pytest.mark.parametrize("explicit", [False, True])
def test_generations_are_queued_behind_busy_work(explicit, side, device):
    handle, data = new_stream(device) if explicit else 1, px.Dataset(X, Y, device="cuda")
    stream, values = handle if explicit or side == "host" else None, trees(4)[1]
    arrays = [each.copy() if side == "host" else Foreign(device, each) for each in trees(4)]
    with device:  # which a default stream's handle refers to
        queue(arrays, data, stream).to_numpy()
        results = []
        with busy(device, handle):
            for k in range(3):
                bred = values + np.float32([0, 0, k])
                if side == "host":
                    arrays[1][:] = bred
                else:
                    arrays[1].overwrite(bred, handle)
                results.append((queue(arrays, data, stream), losses_of(bred)))
    for result, expected in results:
        assert_allclose(result.to_numpy(), expected, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("blocking", [False, True])
def test_a_first_generation_is_captured_and_reports_each_replays_fault(blocking, device):
    data, values = px.Dataset(X, Y, device="cuda"), trees(4)[1]
    stream = new_stream(device, blocking=blocking)
    arrays = [Foreign(device, each) for each in trees(4)]
    with Graph(device, stream) as graph:
        result = queue(arrays, data, stream)
    data.close()
    for k in 1, 2:
        arrays[1].overwrite(bred := values + np.float32([0, 0, k]), stream)
        graph.replay()
        assert_allclose(result.to_numpy(), losses_of(bred), rtol=1e-5, atol=1e-12)
    bred[3, 1] = 9
    arrays[1].overwrite(bred, stream)
    graph.replay()
    with pytest.raises(ValueError, match="formula 3 uses column 9"):
        result.to_numpy()
    assert_array_equal(np.isfinite(result.to_numpy()), [True, True, True, False])
    graph.destroy()


@pytest.mark.parametrize("explicit", [False, True])
def test_generations_take_no_more_memory_and_no_allocator_call(explicit, emulator):
    device, data = discovery.SYSTEM.device(0), px.Dataset(X, Y)
    stream = new_stream(device) if explicit else None
    arrays = [Foreign(device, each) for each in trees(4)]

    def run(generations):
        for _ in range(generations):
            queue(arrays, data, stream).__dlpack__(stream=stream)
        calls = map(emulator.calls.get, ["cuMemAllocFromPoolAsync", "cuMemFreeAsync"])
        return [emulator.waits, emulator.memory.used, *calls]

    assert run(4) == run(40)


@pytest.fixture(params=["cupy", "torch"])
def library(request):
    """What a breeding loop needs of CuPy or PyTorch."""
    m = pytest.importorskip(request.param)

    @contextlib.contextmanager
    def capture_in_cupy(stream, replays):
        with stream:
            stream.begin_capture()
            try:
                yield
            finally:
                graph = stream.end_capture()
        replays.append(graph.launch)

    @contextlib.contextmanager
    def capture_in_torch(stream, replays):
        with m.cuda.graph(graph := m.cuda.CUDAGraph(), stream=stream):
            yield
        replays.append(graph.replay)

    if request.param == "cupy":
        return types.SimpleNamespace(
            m=m,
            put=m.asarray,
            get=m.asnumpy,
            interface=m.asarray,
            new=lambda: m.cuda.Stream(non_blocking=True),
            handle=lambda stream: stream.ptr,
            on=lambda stream: stream or contextlib.nullcontext(),
            capture=capture_in_cupy,
            finish=m.cuda.runtime.deviceSynchronize,
        )
    return types.SimpleNamespace(
        m=m,
        put=lambda a: m.tensor(a).cuda(),
        get=lambda a: a.cpu().numpy(),
        interface=lambda a: m.as_tensor(a, device="cuda"),
        new=m.cuda.Stream,
        handle=lambda stream: stream.cuda_stream,
        on=m.cuda.stream,
        capture=capture_in_torch,
        finish=m.cuda.synchronize,
    )


class Search:
    """Each generation takes 1 from the constant of every formula whose loss is over 10.5."""

    def __init__(self, library, count=200):
        self._library, self.data = library, px.Dataset(X, Y)
        self.arrays, self._expected = [*map(library.put, trees(count))], trees(count)[1]
        library.finish()

    def step(self, stream):
        losses = self._library.m.from_dlpack(queue(self.arrays, self.data, stream))
        constants = self.arrays[1][:, 2]
        constants[...] = self._library.m.where(losses > 10.5, constants - 1, constants)

    def check(self, generations):
        """Compare with as many more generations in NumPy."""
        for _ in range(generations):
            self._expected[:, 2] -= losses_of(self._expected) > 10.5
        self._library.finish()
        assert_array_equal(self._library.get(self.arrays[1]), self._expected)


@pytest.mark.gpu
@pytest.mark.parametrize("ours", ["default", "theirs", "another"])
def test_a_breeding_loop_returns_before_the_work_ahead_of_it_ends(ours, library):
    search, theirs = Search(library), None if ours == "default" else library.new()
    stream = library.new() if ours == "another" else theirs
    with library.on(theirs):
        for _ in range(4):
            search.step(stream)
        search.check(4)
        with busy(discovery.SYSTEM.device(0), library.handle(theirs) if theirs else 1, 2):
            for _ in range(20):
                search.step(stream)
    search.check(20)


@pytest.mark.gpu
def test_a_breeding_loop_is_captured_and_replayed(library):
    search, stream, replays = Search(library), library.new(), []
    with library.on(stream):
        search.step(stream)
    search.check(1)
    with library.capture(stream, replays):
        with pytest.raises(px.PtxExprError, match="not part of it"):
            search.step(None)
        search.step(stream)
        losses = queue(search.arrays, search.data, stream)
    search.check(0)
    for _ in range(3):
        with library.on(other := library.new()):
            dawdle(discovery.SYSTEM.device(0), library.handle(other), 0.05)
            for _ in range(10):
                replays[0]()
        found = losses.to_numpy()
        search.check(10)
        assert_allclose(found, losses_of(library.get(search.arrays[1])), rtol=1e-5, atol=1e-12)


@pytest.mark.gpu
def test_a_consumer_of_the_interface_does_not_read_early(library):
    search, ours, theirs = Search(library), library.new(), library.new()
    queue(search.arrays, search.data, ours).to_numpy()
    search.arrays[1][:, 2] += 1
    library.finish()
    dawdle(discovery.SYSTEM.device(0), library.handle(ours))
    result = queue(search.arrays, search.data, ours)
    with library.on(theirs):
        found = library.get(library.interface(result))
    assert_allclose(found, losses_of(library.get(search.arrays[1])), rtol=1e-5, atol=1e-12)


@pytest.mark.gpu
@pytest.mark.parametrize("explicit", [False, True])
def test_memory_stays_flat(explicit, library):
    search, stream, used = Search(library), library.new() if explicit else None, []
    with library.on(stream), (device := discovery.SYSTEM.device(0)):
        for generations in 100, 5000:
            for _ in range(generations):
                search.step(stream)
            used.append(device.allocator.pool_attribute("USED_MEM_CURRENT"))
    assert used[1] <= used[0]
    search.check(5100)
