"""`stream=`, and the order of our work and other libraries'."""

import ctypes
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ptxexpr as px
from ptxexpr.cuda import discovery, pinned
from tests.foreign import Foreign, dawdle, new_stream

ZEROS = np.zeros(300, "f4")
CALLS = {
    "compiled": lambda x, **o: px.evaluate("x + 1", x, engine="compiled", **o).to_numpy()[-1],
    "interpreted": lambda x, **o: px.evaluate(["x + 1"], x, **o).to_numpy()[0, -1],
    "cpu": lambda x, **o: px.evaluate("x + 1", x, device="cpu", **o).to_numpy()[-1],
    "in chunks": lambda x, **o: px.evaluate(
        "x + 1", x, out=ZEROS.copy(), engine="compiled", memory_budget=2000, **o
    )[-1],
    "a Dataset's X": lambda x, **o: px.score("x + 1", px.Dataset(x, ZEROS, **o), loss="mae"),
    "a Dataset's y": lambda x, **o: px.score("x - 1", px.Dataset(ZEROS, x, **o), loss="mae"),
    "params": lambda x, **o: px.evaluate(["k + 1"] * 300, [[0.0]], params={"k": x}, **o)[-1, 0],
}


def number(value):
    return value.to_numpy() if isinstance(value, px.DeviceArray) else value


@pytest.mark.parametrize("told_by", ["the interface", "stream=", "nobody, for a bare pointer"])
@pytest.mark.parametrize("call", CALLS)
def test_a_slow_producer_is_waited_for(call, told_by, device):
    stream = new_stream(device)
    x = source = Foreign(device, ZEROS, stream=stream if told_by == "the interface" else None)
    options = {"stream": stream} if told_by == "stream=" else {}
    if told_by.startswith("nobody"):
        x = px.DeviceArray.from_pointer(x.__cuda_array_interface__["data"][0], 300, "f4", x)
    for value in 2, 4:  # the second call compiles nothing, and may take the shortcut
        source.fill_slowly(stream, value)
        assert number(CALLS[call](x, **options)) == value + 1


def test_a_producer_that_nobody_names_is_not_waited_for(emulator):
    """Which shows that the test above can fail."""
    device = discovery.SYSTEM.device(0)
    x = Foreign(device, ZEROS)
    x.fill_slowly(new_stream(device), 4)
    assert CALLS["compiled"](x) == 1


def test_a_producer_on_the_default_stream_is_waited_for_on_another(device):
    x, stream = Foreign(device, ZEROS, stream=1), new_stream(device)
    for value in 2, 4:
        x.fill_slowly(1, value)
        assert CALLS["compiled"](x, stream=stream) == value + 1


def test_host_data_that_a_stream_is_filling(device):
    stream, source = new_stream(device), Foreign(device, ZEROS)
    with device:
        host = pinned.allocate(device, ZEROS.nbytes).view("f4")
    for value in 2, 4:
        source.fill_slowly(stream, value)
        with device:
            start = source.__cuda_array_interface__["data"][0]
            device.driver.cuMemcpyDtoHAsync(host.ctypes.data, start, host.nbytes, stream)
        assert px.evaluate("x + 1", host, stream=stream)[-1] == value + 1


def test_all_the_work_goes_to_the_stream(emulator):
    device = discovery.SYSTEM.device(1)
    stream = new_stream(device)
    data = px.Dataset(np.arange(2000.0), np.arange(2000.0), stream=stream)
    assert data.device == "cuda:1"
    assert px.score(["x", "x + 2"], data, stream=stream).tolist() == [0, 4]
    assert px.compile("2*x")([3.0], stream=stream) == 6
    assert emulator.launched_on == [stream] * 3
    assert not emulator.streams[stream].queue
    px.evaluate("x", [3.0])
    assert emulator.launched_on[-1] == 1


@pytest.mark.gpu
def test_a_call_on_a_stream_does_not_wait_for_the_default_one():
    device = discovery.SYSTEM.device(0)
    f, x, stream = px.compile("x + 1"), Foreign(device, ZEROS), new_stream(device)
    f(x, stream=stream)
    dawdle(device, 1, seconds=3)
    result = f(x, stream=stream)
    with device:
        assert device.driver.bindings.cuStreamQuery(1)[0].name == "CUDA_ERROR_NOT_READY"
    assert_array_equal(result.to_numpy(), ZEROS + 1)


def test_a_result_that_another_stream_is_writing(device):
    stream, f = new_stream(device), px.compile("x + 1")
    for read in px.DeviceArray.to_numpy, lambda a: f(a).to_numpy() - 1:
        for value in 2, 4:
            result = f(Foreign(device, ZEROS))
            view = Foreign(device, ZEROS)
            view._copy = view._copy._replace(address=result.__cuda_array_interface__["data"][0])
            view.fill_slowly(stream, value)
            assert_array_equal(read(result), ZEROS + value)


def test_a_result_that_the_default_stream_is_writing(device):
    stream, x = new_stream(device), Foreign(device, ZEROS)
    result = px.DeviceArray.from_pointer(x.__cuda_array_interface__["data"][0], 300, "f4", x)
    for value in 2, 4:
        x.fill_slowly(1, value)
        assert CALLS["compiled"](result, stream=stream) == value + 1


def test_memory_is_not_reused_while_another_stream_reads_it(device):
    stream, f, x = new_stream(device), px.compile("x + k"), Foreign(device, ZEROS)
    with device:
        seen = pinned.allocate(device, ZEROS.nbytes).view("f4")
        for value in 2, 4:
            result = f(x, params={"k": value})
            dawdle(device, stream)
            device.driver.cuMemcpyDtoHAsync(seen.ctypes.data, int(result.ptr), seen.nbytes, stream)
            del result
            f(x, params={"k": -1})
            device.driver.cuStreamSynchronize(stream)
            assert_array_equal(seen, ZEROS + value)


def test_every_form_of_stream(device):
    handle, wait = new_stream(device), lambda: None
    forms = [0, 1, 2, handle, ctypes.c_void_p(handle), device.driver.bindings.CUstream(handle)]
    forms += [
        types.SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
        types.SimpleNamespace(cuda_stream=handle, synchronize=wait),
        types.SimpleNamespace(handle=ctypes.c_void_p(handle), synchronize=wait),
        types.SimpleNamespace(ptr=handle, wait_event=wait),
    ]
    for stream in forms:
        assert px.evaluate("2*x", [4.0], stream=stream) == 8
        with device:
            assert px.evaluate("2*x", [4.0], stream=stream) == 8


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        ("default", "not a str"),
        (True, "not a bool"),
        (1.0, "float"),
        (3, "0x3 is not"),
        (types.SimpleNamespace(__cuda_stream__=lambda: (0, 12345)), "0x3039 is not"),
        (types.SimpleNamespace(__cuda_stream__=lambda: None), "not a SimpleNamespace"),
        (-1, "is not"),
    ],
)
def test_what_is_no_stream(stream, message, device):
    with pytest.raises(px.PtxExprError, match=message):
        px.evaluate("x", [1.0], stream=stream)


def test_the_callers_context_is_left_as_it_was(device):
    driver, x = device.driver, np.arange(3000.0)

    def work():
        before = int(driver.cuCtxGetCurrent())
        result = px.evaluate("x + 1", Foreign(device, x), stream=new_stream(device))
        px.score("x", px.Dataset(result, x, memory_budget=40_000))
        del result
        assert int(driver.cuCtxGetCurrent()) == before

    work()
    with device:
        work()


@pytest.mark.gpu
def test_a_context_of_the_callers_own():
    driver = discovery.SYSTEM.device(0).driver
    extra = [None] * (driver.bindings.CUDA_VERSION >= 13000)
    context = driver.cuCtxCreate(*extra, 0, 0)
    try:
        assert px.evaluate("x + 1", [1.0], device="cuda") == 2
        assert int(driver.cuCtxGetCurrent()) == int(context)
        with pytest.raises(px.PtxExprError, match="context of its own"):
            px.DeviceArray.from_pointer(driver.cuMemAlloc(64), 8, "f8")
        with pytest.raises(px.PtxExprError, match="context of its own"):
            px.evaluate("x", [1.0], stream=driver.cuStreamCreate(1))
    finally:
        driver.cuCtxDestroy(context)
