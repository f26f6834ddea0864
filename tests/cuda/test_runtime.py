"""Devices, device arrays, linking and the caches."""

import dataclasses
import gc
import pickle
import threading

import numpy as np
import pytest
from cuda.bindings.driver import CUresult
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from ptxexpr.api import evaluation
from ptxexpr.cuda import discovery, kernel, linker, nvrtc
from ptxexpr.cuda.driver import Driver
from ptxexpr.ops.machine import FLOAT32
from ptxexpr.ptx.interpreter import InterpreterKernel
from ptxexpr.ptx.module import Import
from ptxexpr.ptx.types import F32
from ptxexpr.runtime.sinks import Store
from ptxexpr.util import cache
from tests.conftest import in_use
from tests.emulator.driver import EmulatedBindings
from tests.foreign import Foreign

X = np.arange(1.0, 38.0)


def test_device_data_gives_a_device_array(device, dtype):
    x = X.astype(dtype)
    result = px.evaluate("x + y", {"x": Foreign(device, x), "y": x})
    assert (result.shape, result.dtype, result.device, len(result)) == ((37,), dtype, "cuda:0", 37)
    assert isinstance(result.ptr, px.CuPtr)
    assert result.ptr.dtype == dtype
    assert int(result.ptr) == result.__cuda_array_interface__["data"][0]
    assert_array_equal(px.evaluate("3*x", result).to_numpy(), 6 * x, strict=True)
    assert isinstance(px.evaluate("1", result), px.DeviceArray)
    with pytest.raises(px.PtxExprError, match="to_numpy"):
        np.asarray(result)
    with pytest.raises(px.PtxExprError, match="to_numpy"):
        pickle.dumps(result)


@pytest.mark.parametrize("options", [{}, {"engine": "interpreted"}, {"device": "cpu"}], ids=str)
@pytest.mark.parametrize(
    "select",
    [
        lambda a: a,
        lambda a: a[::-2, 1:],
        lambda a: a.T,
        lambda a: a[:0],
        lambda a: a.reshape(-1, 4),
    ],
)
def test_device_tables_are_read_as_they_lie(select, options, device, dtype):
    base = np.arange(160, dtype=dtype).reshape(20, 8)
    x = select(base).T
    result = px.evaluate("x0*x1 - x3", Foreign(device, base, select), **options)
    assert_array_equal(result.to_numpy(), x[0] * x[1] - x[3], strict=True)


@pytest.mark.parametrize("start", range(5))
def test_device_columns_at_any_alignment(start, device, dtype):
    x = X.astype(dtype)
    data = {"a": Foreign(device, x, lambda a: a[start : start + 31]), "b": Foreign(device, x[:31])}
    assert_array_equal(px.evaluate("a/b", data).to_numpy(), x[start : start + 31] / x[:31])


@pytest.mark.parametrize("where", [slice(4, 41), slice(1, 38), slice(74, 0, -2)], ids=str)
@pytest.mark.parametrize("options", [{}, {"engine": "interpreted"}, {"device": "cpu"}], ids=str)
def test_device_out_is_filled_and_nothing_beside_it(where, options, device, dtype):
    expected = np.full(80, -1, dtype)
    out = Foreign(device, expected, lambda a: a[where])
    assert px.evaluate("2*x", X.astype(dtype), out=out, **options) is out
    expected[where] = 2 * X
    assert_array_equal(out.base(), expected)


def test_device_data_in_place_or_into_a_host_array(device):
    x = px.evaluate("x", Foreign(device, X))
    assert px.evaluate("2*x", x, out=x) is x
    assert_array_equal(px.evaluate("x + 1", x, out=np.empty(37)), 2 * X + 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"typestr": "<c16"}, "holds complex128"),
        ({"typestr": ">f8"}, "holds >f8"),
        ({"typestr": "float9"}, "holds float9"),
        ({"strides": (4,)}, "not aligned"),
        ({"mask": X}, "masked"),
        ({"data": (X.ctypes.data, False)}, "not device memory"),
    ],
)
def test_unusable_device_array(overrides, message, device):
    with pytest.raises(px.PtxExprError, match=f"column 'x'.*{message}"):
        px.evaluate("x", {"x": Foreign(device, X, **overrides)})


def test_parameters_and_scalars_change_without_a_compile(emulator):
    for k in range(3):
        assert_array_equal(px.evaluate("k*x + c", {"x": X, "c": k}, params={"k": k}), k * X + k)
    assert emulator.calls["cuModuleLoadData"] == 1


def test_only_the_inputs_and_the_output_take_device_memory(emulator):
    table = Foreign(discovery.SYSTEM.device(0), np.ones((100, 8), "f4"))
    result = px.evaluate("sin(x0)*tanh(x5) + x7/x1", table, engine="compiled")
    assert emulator.calls["cuMemAllocFromPoolAsync"] == 2
    pointer, address = result.ptr, int(result.ptr)
    del result, table
    assert in_use(emulator) == {address}
    del pointer
    assert not in_use(emulator)
    assert not emulator.contexts


def test_a_freed_result_is_reused_and_a_live_one_never(device):
    f, x = px.compile("k*x"), Foreign(device, X)
    kept = []
    for k in range(6):
        f(x, params={"k": -1})
        kept.append(f(x, params={"k": k}))
    assert_array_equal([each.to_numpy() for each in kept], np.outer(range(6), X))
    addresses = {f(x, params={"k": k})._view.address for k in range(3)}
    assert len(addresses) == 1


def test_a_block_that_one_thread_is_freeing_does_not_raise_anothers_peak(emulator, monkeypatch):
    device, sizes = discovery.SYSTEM.device(0), (4096, 512)

    def allocate(size):
        with device:
            return device.allocator.allocate(size, device.default)

    rival = threading.Thread(target=allocate, args=sizes[:1])
    free = device.driver.cuMemFreeAsync

    def free_late(*arguments):
        rival.start()
        rival.join(0.2)  # which times out, if the rival waits for this
        free(*arguments)

    device.allocator.keep(sizes[0], (allocate(sizes[0]), (device.default,), (), 0))
    monkeypatch.setattr(device.driver, "cuMemFreeAsync", free_late)
    allocate(sizes[1])
    rival.join()
    assert emulator.memory.peak == sum(sizes)


def test_a_repeated_score_allocates_nothing(emulator):
    x = np.arange(2000.0)
    population, data = px.Population(["x", "x + 2", "x - 3"]), px.Dataset(x, x)
    px.score(population, data)
    before = emulator.calls["cuMemAllocFromPoolAsync"]
    assert_array_equal(px.score(population, data), [0, 4, 9])
    assert emulator.calls["cuMemAllocFromPoolAsync"] == before


def test_a_gpu_without_memory_pools(monkeypatch):
    bindings = EmulatedBindings(pools=False)
    monkeypatch.setattr(discovery, "SYSTEM", discovery.System(Driver(bindings)))
    assert_array_equal(px.evaluate("2*x", X, engine="compiled"), 2 * X)
    assert bindings.calls["cuMemAlloc"] == 2
    assert not in_use(bindings)


def test_out_of_memory_gives_the_sizes_and_the_next_call_works(device):
    x = np.ones(10**6)
    with pytest.raises(MemoryError, match="8,000,000,000,000 bytes on cuda:0") as caught:
        px.evaluate("x + y", {"x": Foreign(device, x), "y": x[:, None]})
    assert isinstance(caught.value, px.PtxExprError)
    assert_array_equal(px.evaluate("2*x", X, device="cuda"), 2 * X)


@pytest.mark.parametrize(
    "call",
    [
        "cuDeviceGet",
        "cuDevicePrimaryCtxRetain",
        "cuCtxPushCurrent",
        "cuMemAllocFromPoolAsync",
        "cuMemcpyHtoDAsync",
        "cuLinkCreate",
        "cuLinkAddData",
        "cuLinkComplete",
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuLaunchKernel",
        "cuOccupancyMaxPotentialBlockSize",
        "cuStreamSynchronize",
        "cuMemcpyDtoHAsync",
    ],
)
@pytest.mark.parametrize("engine", ["compiled", "interpreted"])
def test_every_failure_is_reported_and_leaks_nothing(call, engine, emulator):
    emulator.failures[call] = CUresult.CUDA_ERROR_UNKNOWN
    with pytest.raises(px.PtxExprError, match=f"{call} failed with CUDA_ERROR_UNKNOWN"):
        px.evaluate(["2*x"], X, device="cuda", engine=engine)
    gc.collect()
    assert not emulator.contexts
    emulator.failures.clear()
    assert not in_use(emulator)
    assert_array_equal(px.evaluate("2*x", X, device="cuda"), 2 * X)


def test_a_failed_upload_on_a_private_stream_is_reported(emulator):
    data = px.Dataset(X, X)
    px.score(["3*x"], data, wait=False).to_numpy()
    emulator.failures["cuStreamSynchronize"] = CUresult.CUDA_ERROR_UNKNOWN
    with pytest.raises(px.PtxExprError, match="cuStreamSynchronize failed"):
        px.score(["2*x"], data, wait=False)


def test_a_link_error_carries_the_log_and_its_lines(emulator):
    emulator.link_log = "ptxas application ptx input, line 3; error : it is broken"
    with pytest.raises(px.PtxExprError, match=r"it is broken\n +3 \| \.address_size 64"):
        px.evaluate("2*x", X)
    assert emulator.calls["cuLinkDestroy"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("sqrt.rn.f32", "sqrt.oops.f32", r"(?s)Unknown modifier.*\d+ \| +sqrt\.oops\.f32"),
        ("libdevice_erf_f32", "absent", r"(?s)Undefined reference.*\d+ \| \.extern .* absent"),
    ],
)
def test_a_real_link_error(good, bad, message):
    device, module = (
        discovery.SYSTEM.device(0),
        InterpreterKernel(FLOAT32, False, Store(), True).generate("sm_75"),
    )
    with device, pytest.raises(px.PtxExprError, match=message):
        linker.link(device, dataclasses.replace(module, text=module.text.replace(good, bad)))


@pytest.mark.parametrize(("capability", "driver"), [(990, 99_000), (90, 12_000)])
def test_the_library_is_old_ptx_where_a_cubin_would_not_link(capability, driver):
    text = nvrtc.compile_function(Import("tanh", F32, 1), capability, driver)
    assert b"\n.version 8.0\n" in text


@pytest.mark.gpu
def test_a_driver_older_than_nvrtc(monkeypatch):
    monkeypatch.setattr(discovery.SYSTEM.device(0), "driver_version", 12_000)
    assert_allclose(px.evaluate("gamma(x + 0.0)", X[:5], device="cuda"), [1, 1, 2, 6, 24], 1e-14)


def test_the_memory_cache_is_bounded_and_unloads(emulator):
    for i in range(kernel.MAX_KERNELS + 20):
        px.evaluate(f"x + {i}", X[:1], engine="compiled")
    assert len(emulator.modules) == kernel.MAX_KERNELS


def links_needed(emulator):
    """For one formula, as a new process would find the caches."""
    kernel.load.cache_clear()
    evaluation._cache.clear()
    before = emulator.calls["cuLinkCreate"]
    assert_allclose(px.evaluate("atan(x)", X), np.arctan(X), rtol=1e-15)
    return emulator.calls["cuLinkCreate"] - before


def cache_files(tmp_path):
    return [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


DAMAGES = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[:-1],
    "one bit": lambda data: data[:100] + bytes([data[100] ^ 1]) + data[101:],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_the_disk_cache_serves_and_damage_is_a_miss(damage, emulator, tmp_path):
    assert [links_needed(emulator), links_needed(emulator)] == [1, 0]
    for path in cache_files(tmp_path):
        path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert [links_needed(emulator), links_needed(emulator)] == [1, 0]


def test_an_unwritable_disk_cache_is_a_miss(emulator, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert [links_needed(emulator), links_needed(emulator)] == [1, 1]


def test_the_disk_cache_is_capped(emulator, tmp_path, monkeypatch):
    monkeypatch.setenv("PTXEXPR_CACHE_MB", "1")
    for i in range(30):
        cache.cached((i,), lambda: bytes(100_000))
    assert 0 < sum(path.stat().st_size for path in cache_files(tmp_path)) <= 2**20
    monkeypatch.setenv("PTXEXPR_CACHE_MB", "0")
    assert [links_needed(emulator), links_needed(emulator)] == [1, 1]


def test_a_device_by_number(emulator):
    result = px.evaluate("2*x", X, device="cuda:1")
    assert_array_equal(result, 2 * X)
    with pytest.raises(px.PtxExprError, match="no cuda:2; the driver sees 2"):
        px.evaluate("x", X, device="cuda:2")
    with pytest.raises(px.PtxExprError, match="data is on cuda:0, not on cuda:1"):
        px.evaluate("x", Foreign(discovery.SYSTEM.device(0), X), device="cuda:1")
