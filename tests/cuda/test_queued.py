"""Calls that do not wait: their order, their memory, their faults, and their capture in graphs."""

import gc
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from cuda.bindings.driver import CUresult
from numpy.testing import assert_array_equal

import ptxexpr as px
from ptxexpr.api import evaluation
from ptxexpr.backends import transfer
from ptxexpr.cuda import copies, discovery, kernel, mapped, pinned, streams
from ptxexpr.cuda.memory import allocate
from ptxexpr.jit import faults
from ptxexpr.util.tuning import TUNING
from tests.conftest import in_use
from tests.cuda.test_dlpack import Producer, field
from tests.foreign import Foreign, Graph, busy, dawdle, new_stream

X = np.arange(64, dtype="f4")
ALLOCATOR_CALLS = "cuMemAllocFromPoolAsync", "cuMemFreeAsync", "cuMemHostAlloc", "cuEventCreate"


def double(x, stream=None, **keywords):
    return px.evaluate("2*x", x, engine="compiled", wait=False, stream=stream, **keywords)


def filled(device, values, stream=None):
    """Queues an upload, as the simplest call that does not wait."""
    with streams.using(stream, wait=False), device:
        return px.DeviceArray(copies.to_device(device, values))


def read_on(device, address, stream, like=X):
    """Queues another library's read, and returns what waits for the values."""
    with device:
        host = pinned.allocate(device, like.nbytes)
        device.driver.cuMemcpyDtoHAsync(host.ctypes.data, address, like.nbytes, stream)

    def get():
        wait_for(device, stream)
        return host.view(like.dtype)

    return get


def wait_for(device, stream):
    with device:
        device.driver.cuStreamSynchronize(stream)


def destroy(device, stream):
    with device:
        device.driver.cuStreamDestroy(stream)


def address_in(capsule):
    return field(capsule, "data").value


@pytest.fixture
def gpu(emulator):
    return discovery.SYSTEM.device(0)


@pytest.fixture(params=["default", "explicit"])
def stream(request, device):
    return 1 if request.param == "default" else new_stream(device)


# Order


def test_a_chain_of_calls_on_three_streams_never_waits(device):
    first, second, third = (new_stream(device) for _ in range(3))
    x = Foreign(device, X, stream=first)
    double(double(x)).to_numpy()
    dawdle(device, first)
    x.overwrite(X + 1, first)
    with busy(device, first):
        result = double(double(double(x, second)), third)
    assert_array_equal(result.to_numpy(), 8 * (X + 1))


def test_the_producer_may_overwrite_at_once(device, stream):
    x = Foreign(device, X, stream=(theirs := new_stream(device)))
    double(x).to_numpy()
    dawdle(device, stream)
    result = double(x, stream)
    x.overwrite(-X, theirs)
    wait_for(device, theirs)
    assert_array_equal(result.to_numpy(), 2 * X)


def test_out_is_written_only_after_another_stream_has_read_it(device):
    array, reader, writer = filled(device, X), new_stream(device), new_stream(device)
    ones = Foreign(device, np.ones_like(X))
    double(ones).to_numpy()
    dawdle(device, reader)
    result = double(array, reader)
    double(ones, writer, out=array)
    wait_for(device, writer)
    assert_array_equal([result.to_numpy(), array.to_numpy()], [2 * X, np.full(64, 2)])


@pytest.mark.parametrize("kind", [Foreign, Producer])
def test_an_owner_with_no_stream_lives_until_the_work_is_done(kind, gpu):
    x, stream = kind(gpu, X), new_stream(gpu)
    result, owner = double({"x": x}, stream), weakref.ref(x)
    del x
    assert px.evaluate("x", X, device="cuda")[1] == 1 and owner()
    assert_array_equal(result.to_numpy(), 2 * X)
    assert not owner()


def test_a_dataset_may_be_closed_at_once(device, stream):
    data = px.Dataset(X, X + 3, device="cuda")
    px.score("x", data)
    dawdle(device, stream)
    loss = px.score("x", data, wait=False, stream=None if stream == 1 else stream)
    with streams.using(other := new_stream(device)):
        data.close()
        px.Dataset(-X, X, stream=other)
    assert float(loss) == 9


def test_what_a_call_holds_is_dropped_as_its_work_is_done(gpu, emulator):
    stream, alive = new_stream(gpu), weakref.WeakSet()

    def queue():
        with streams.using(stream, wait=False):
            alive.add(array := filled(gpu, X))
            streams.hold(array)

    for _ in range(30):
        queue()
    assert px.evaluate("x", X, device="cuda")[1] == 1 and len(alive) == 30
    for _ in range(30):
        emulator.finish()
        queue()
    assert 0 < len(alive) < 20
    wait_for(gpu, stream)
    assert px.evaluate("x", X, device="cuda")[1] == 1 and not alive


def test_the_default_stream_takes_no_event_and_no_wait(gpu, emulator):
    x = filled(gpu, X)
    double(x).to_numpy()
    emulator.calls.clear()
    waits = emulator.waits
    for _ in range(3):
        double(x).__dlpack__(stream=1)
    assert emulator.waits == waits
    assert not [name for name in emulator.calls if "Event" in name or "Free" in name]


@pytest.mark.parametrize("size", [64, 2**16, 700_000])
@pytest.mark.parametrize("kind", ["ordinary", "pinned", "strided"])
def test_an_upload_does_not_wait_and_its_source_may_change(size, kind, device, stream):
    expected = np.arange(size, dtype="f4")
    host = np.empty(2 * size, "f4")[:: 2 if kind == "strided" else 1][:size]
    if kind == "pinned":
        host = pinned.allocate(device, 4 * size).view("f4")
    host[:] = 0
    dawdle(device, stream, 0.1)  # so that the two take a pinned buffer each, for the two below
    [filled(device, host, stream) for _ in range(2)].pop().to_numpy()
    host[:] = expected
    with busy(device, stream, 0.3):
        first = filled(device, host, stream)
        host[:] = -1
        second = filled(device, host, stream)
        host[:] = -2
    assert_array_equal([first.to_numpy(), second.to_numpy()], [expected, np.full(size, -1)])


def test_pinned_memory_is_bounded_if_the_gpu_falls_behind(gpu, emulator, monkeypatch):
    monkeypatch.setattr(pinned, "_MAX_BYTES", 2**20)
    monkeypatch.setattr(TUNING, "staging_slot_bytes", 2**17)
    results = [filled(gpu, np.full(2**16, i, "f4")) for i in range(20)]
    assert sum(map(len, emulator.pinned.values())) == 2**20
    assert [set(each.tolist()) for each in results] == [{i} for i in range(20)]


@pytest.mark.parametrize("dtype", ["i1", "i8", "f4"])
def test_a_copy_between_device_arrays_is_only_queued(dtype, device):
    source, stream = filled(device, X[:7].astype(dtype), new_stream(device)), new_stream(device)
    with busy(device, stream, 0.3), streams.using(stream, wait=False), device:
        transfer.copy(source._view, target := allocate(device, (7,), np.dtype(dtype)))
    assert_array_equal(transfer.to_host(target), X[:7].astype(dtype), strict=True)


# Other libraries' reads


@pytest.mark.parametrize("protocol", ["DLPack", "the interface", "ptr"])
def test_a_consumer_reads_after_the_work(protocol, device, stream):
    theirs = new_stream(device)
    with busy(device, stream, 0.3):
        result = filled(device, X + 5, stream)
        if protocol == "DLPack":
            address = address_in(result.__dlpack__(stream=theirs))
        elif protocol == "the interface":
            interface = result.__cuda_array_interface__
            address, theirs = interface["data"][0], interface["stream"]
    if protocol == "ptr":
        address = int(result.ptr)
    assert_array_equal(read_on(device, address, theirs)(), X + 5)


@pytest.mark.parametrize("destroyed", [False, True])
def test_memory_is_not_reused_while_a_consumer_reads_it(destroyed, device, stream):
    theirs, reads = new_stream(device), []
    for k in range(5):
        capsule = filled(device, X + k, stream).__dlpack__(stream=theirs)
        dawdle(device, theirs, 0.05)
        host = pinned.allocate(device, X.nbytes)
        with device:
            device.driver.cuMemcpyDtoHAsync(host.ctypes.data, address_in(capsule), X.nbytes, theirs)
        reads.append(host.view("f4"))
        if destroyed:
            destroy(device, theirs)
            theirs = new_stream(device)
        del capsule
        wait_for(device, stream)
    with device:
        device.allocator.release_cached()
    assert_array_equal(reads, X + np.arange(5)[:, None])


@pytest.mark.parametrize("theirs", ["default", "ours", "another"])
def test_a_consumers_write_is_seen(theirs, device):
    ours = new_stream(device)
    theirs = {"default": 1, "ours": ours, "another": new_stream(device)}[theirs]
    for read in px.DeviceArray.to_numpy, lambda a: double(a, ours).to_numpy() / 2:
        result, view = filled(device, X, ours), Foreign(device, X)
        view._copy = view._copy._replace(address=address_in(result.__dlpack__(stream=theirs)))
        view.fill_slowly(theirs, 7)
        assert_array_equal(read(result), np.full(64, 7))


# Memory


@pytest.mark.parametrize("consumer", [None, "default", "ours", "another"])
@pytest.mark.parametrize("explicit", [False, True])
def test_a_steady_loop_calls_no_allocator_and_never_waits(consumer, explicit, gpu, emulator):
    ours = new_stream(gpu) if explicit else 1
    theirs = {None: None, "default": 1, "ours": ours, "another": new_stream(gpu)}[consumer]

    def run(generations):
        for _ in range(generations):
            filled(gpu, X[:9], ours)  # a temporary, which is freed before the next is allocated
            pair = filled(gpu, X, ours), filled(gpu, X, ours)
            if theirs:
                pair = [each.__dlpack__(stream=theirs) for each in pair]
        return [emulator.waits, emulator.memory.used, *map(emulator.calls.get, ALLOCATOR_CALLS)]

    assert run(6) == run(50)


def test_a_result_outlives_its_stream(device):
    dawdle(device, stream := new_stream(device))
    kept, dropped = filled(device, X, stream), filled(device, -X, stream)
    destroy(device, stream)
    del dropped
    others = [filled(device, X + 1, new_stream(device)), filled(device, X[:5])]
    assert_array_equal([kept.to_numpy(), others[0].to_numpy()], [X, X + 1])


def test_a_new_stream_with_an_old_ones_handle(gpu, emulator):
    result = filled(gpu, X, handle := new_stream(gpu))
    other, table = new_stream(gpu), emulator.streams
    table[handle], table[other] = table[other], table[handle]
    destroy(gpu, other)
    assert_array_equal(double(result, handle).to_numpy(), 2 * X)


def test_a_stream_for_each_generation_seldom_waits(gpu, emulator):
    for _ in range(600):
        filled(gpu, X).__dlpack__(stream=(theirs := new_stream(gpu)))
        destroy(gpu, theirs)
    assert emulator.waits <= 3 and len(emulator.memory.live) <= 257


def test_a_librarys_current_stream_is_followed_unasked(gpu, emulator, monkeypatch):
    """It reads the interface as PyTorch does, and its result is too large for the free list."""
    ours, theirs = new_stream(gpu), types.SimpleNamespace(ptr=new_stream(gpu))
    cuda = types.SimpleNamespace(get_current_stream=lambda _: theirs)
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(cuda=cuda))
    gpu.allocator.max_cached_bytes = 0
    with busy(gpu, ours):
        capsule = filled(gpu, -X, ours).__dlpack__(stream=theirs.ptr)
        first = read_on(gpu, address_in(capsule), theirs.ptr)
        del capsule
        result = filled(gpu, X, ours)
        second = read_on(gpu, result.__cuda_array_interface__["data"][0], theirs.ptr)
    assert_array_equal([first(), second()], [-X, X])


def test_blocks_of_any_stream_give_way_to_a_larger_one(gpu, emulator):
    for _ in range(2):
        stream, theirs = new_stream(gpu), new_stream(gpu)
        filled(gpu, X, stream).__dlpack__(stream=theirs)
        destroy(gpu, stream)
        destroy(gpu, theirs)
    emulator.memory.capacity = 2 * X.nbytes
    assert filled(gpu, np.tile(X, 2)).tolist() == 2 * X.tolist()


def test_a_threads_mapped_memory_goes_to_the_next_thread(gpu, emulator):
    def work():
        with gpu:
            addresses.append(mapped.scratch(gpu, (3,), X.dtype)[0].address)

    addresses = []
    work()
    for _ in range(3):
        (thread := threading.Thread(target=work)).start()
        thread.join()
    assert len(set(addresses)) == len(emulator.pinned) == 2


# Faults


def report(device, element):
    """Queues what a kernel's `faults.report` would write."""
    faults.report(word := np.zeros(1, "i8"), faults.NO_SUCH_ROW, element, 0)
    with device:
        source = copies.to_device(device, word)
        copies.copy_within(device, source.address, mapped.fault_record(device).address, 8)


WAITS = {
    "to_numpy": px.DeviceArray.to_numpy,
    "float": float,
    "a call": lambda a: px.evaluate("x + 1", {"x": a}),
    "to_host": lambda a: transfer.to_host(a._view),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_queued_fault_is_raised_once_by_the_first_wait(wait, gpu):
    with streams.using(new_stream(gpu), wait=False):
        report(gpu, 5)
        result = filled(gpu, np.float32(3)[...])
    assert str(result) == "3.0"
    with streams.detached(gpu):
        transfer.to_host(copies.to_device(gpu, X))
    with pytest.raises(ValueError, match="element 5 of rows") as caught:
        WAITS[wait](result)
    assert "earlier call" in caught.value.__notes__[0]
    WAITS[wait](result)


def test_a_waiting_calls_fault_is_its_own(gpu, emulator):
    array, seen = filled(gpu, X), []
    report(gpu, 2)
    (thread := threading.Thread(target=lambda: seen.append(array.tolist()))).start()
    thread.join()
    assert seen == [X.tolist()]
    with pytest.raises(ValueError, match="element 2 of rows") as caught:
        array.to_numpy()
    assert not hasattr(caught.value, "__notes__")
    with pytest.raises(KeyboardInterrupt), streams.using(None):
        report(gpu, 3)
        raise KeyboardInterrupt
    array.to_numpy()


def test_a_cuda_fault_is_raised_by_the_first_wait(gpu, emulator):
    x = filled(gpu, X)
    emulator.failures["cuStreamSynchronize"] = CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    result = double(x, new_stream(gpu))
    with pytest.raises(RuntimeError, match=r"^cuStreamSynchronize failed .*ILLEGAL_ADDRESS"):
        result.to_numpy()
    assert repr(result) == "DeviceArray(shape=(64,), dtype=float32, device='cuda:0')"


# Graphs


@pytest.mark.parametrize("blocking", [False, True])
def test_a_first_call_is_captured_and_replayed_on_any_stream(blocking, device):
    x, stream, host = Foreign(device, X), new_stream(device, blocking=blocking), X.copy()
    kernel.load.cache_clear()
    with Graph(device, stream) as graph:
        inner = px.evaluate(["x - y"], {"x": x, "y": host}, wait=False, stream=stream)
        result = double({"x": inner}, stream)
        assert repr(result) == "DeviceArray(shape=(1, 64), dtype=float32, device='cuda:0')"
    del inner
    host[:] = 0  # which was frozen
    kernel.load.cache_clear()
    theirs = new_stream(device)
    readers = [
        lambda: result.to_numpy()[0],
        lambda: double({"x": result}, theirs).to_numpy()[0] / 2,
        lambda: read_on(device, address_in(result.__dlpack__(stream=theirs)), theirs)(),
        lambda: read_on(device, result.__cuda_array_interface__["data"][0], 1)(),
    ]
    for k, read in enumerate(readers * 2):
        dawdle(device, other := new_stream(device), 0.05)
        x.overwrite(X + k, other)
        graph.replay(other)
        assert_array_equal(read(), np.full(64, 2 * k))
    graph.destroy()


def test_a_graph_keeps_its_memory_until_it_is_destroyed(gpu, emulator):
    stream, out = new_stream(gpu), Foreign(gpu, X)
    before, data = in_use(emulator), filled(gpu, X, new_stream(gpu))
    with Graph(gpu, stream) as graph:
        double(double(data, stream), stream, out=out)
    del data
    destroy(gpu, stream)
    assert len(in_use(emulator) - before) == 2
    graph.replay(other := new_stream(gpu))
    graph.destroy()
    px.evaluate("x", X[:3], device="cuda", engine="compiled")  # while the launch is still queued
    wait_for(gpu, other)
    assert_array_equal(out.base(), 4 * X)
    assert in_use(emulator) == before and not gpu.captures


def test_an_upload_is_restored_by_each_replay(device):
    with Graph(device, stream := new_stream(device)) as graph:
        double(state := filled(device, X, stream), stream, out=state)
    for _ in range(2):
        graph.replay()
        assert_array_equal(state.to_numpy(), 2 * X)


def test_calls_on_two_streams_of_one_capture(device):
    x, main, side = Foreign(device, X), new_stream(device), new_stream(device)
    with Graph(device, main) as graph, device:
        device.order(main, side)
        result = double(double(x, side), main)
        result.__dlpack__(stream=main)
        assert result.__cuda_array_interface__["stream"] is None
    graph.replay()
    assert_array_equal(result.to_numpy(), 4 * X)


@pytest.mark.parametrize("blocking", [False, True])
def test_garbage_does_not_ruin_a_capture(blocking, gpu, emulator):
    x, stream = Foreign(gpu, X), new_stream(gpu, blocking=blocking)
    before, garbage = in_use(emulator), [px.evaluate("x - 7", x, engine="compiled") for _ in "ab"]
    garbage += [garbage[0].ptr, filled(gpu, X, new_stream(gpu)).__dlpack__(stream=new_stream(gpu))]
    gpu.allocator.max_cached_bytes = 0
    with Graph(gpu, stream) as graph:
        result = double(x, stream)
        garbage.clear()
        evaluation._cache.clear()
        kernel.load.cache_clear()
        gc.collect()
    graph.replay()
    assert_array_equal(result.to_numpy(), 2 * X)
    assert in_use(emulator) == before | {result._view.address}
    assert len(emulator.modules) == 1


@pytest.mark.parametrize("blocking", [False, True])
def test_what_cannot_be_captured_is_refused_and_the_capture_goes_on(blocking, device):
    stream, settled = new_stream(device, blocking=blocking), px.evaluate("x", Foreign(device, X))
    x = Foreign(device, X, stream=stream)
    with Graph(device, stream) as graph:
        for call, message in [
            (lambda: px.evaluate("2*x", x, stream=stream), "has to wait"),
            (lambda: px.Dataset(X, X, stream=stream), "has to wait"),
            (lambda: double(x), "not part of it"),
            (lambda: px.evaluate("2*x", x), "not part of it"),
            (lambda: double(x, stream, out=X.copy()), "wait"),
            (lambda: double(double(x, stream)), "not part of it"),
            (lambda: double(x, stream).to_numpy(), "has to wait"),
            (settled.to_numpy, "has to wait"),
        ]:
            with pytest.raises(px.PtxExprError, match=message):
                call()
        result = double(x, stream)
    graph.replay()
    assert_array_equal(result.to_numpy(), 2 * X)
