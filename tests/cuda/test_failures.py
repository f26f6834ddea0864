"""Lost GPUs, threads, forks, workers and a shared cache; and `python -m ptxexpr info`."""

import ctypes
import gc
import multiprocessing
import re
import subprocess
import sys
import types
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from cuda.bindings.driver import CUresult
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from ptxexpr.__main__ import main
from ptxexpr.cuda import discovery, nvrtc, packages
from ptxexpr.util import cache
from tests.conftest import python
from tests.foreign import Foreign, new_stream

X = np.arange(1.0, 600.0)


def test_a_sticky_error_is_explained_once_and_pointed_back_to(emulator):
    x, data = Foreign(discovery.SYSTEM.device(0), X), px.Dataset(X, X)
    f = px.compile("2*x")
    result = f(x)
    emulator.failures["cuStreamSynchronize"] = CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    cause = "cuStreamSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS"
    with pytest.raises(RuntimeError, match=f"^{cause}.* must be restarted"):
        f(x)
    calls = emulator.calls.total()
    for later in result.to_numpy, lambda: f(x), lambda: f(X), lambda: px.score("x", data):
        with pytest.raises(px.PtxExprError, match=f"lost earlier, when {cause}.* restarted"):
            later()
    data.close()
    result.close()
    gc.collect()
    assert emulator.calls.total() == calls
    assert_array_equal(px.evaluate("2*x", X, device="cpu"), 2 * X)


def test_a_sticky_error_that_a_finaliser_meets_is_not_lost(emulator):
    result = px.evaluate("x", Foreign(discovery.SYSTEM.device(0), X))
    int(result.ptr)
    emulator.failures["cuCtxSynchronize"] = CUresult.CUDA_ERROR_LAUNCH_FAILED
    del result
    with pytest.raises(px.PtxExprError, match=r"CUDA_ERROR_LAUNCH_FAILED.* must be restarted"):
        px.evaluate("x", X)


TRAP = """
import gc, numpy as np, ptxexpr as px
from ptxexpr.cuda import discovery
from tests.foreign import Foreign, handwritten

device, x = discovery.SYSTEM.device(0), np.arange(1e6)
f, data, population = px.compile("2*x"), px.Dataset(x, x), px.Population(["x"])
kept, dropped = f(Foreign(device, x)), f(Foreign(device, x))
px.score(population, data), dropped.ptr, f(x)
with device:
    handwritten(device, "trap;").launch(1, {"argument": 0})
for call in lambda: f(kept), kept.to_numpy, lambda: px.score(population, data), lambda: f(x):
    try:
        call()
    except px.PtxExprError as error:
        print(error)
del dropped, data
gc.collect()
print(px.evaluate("2*x", [4.0], device="cpu"))
"""


@pytest.mark.gpu
def test_a_kernel_that_traps():
    done = python("-c", TRAP)
    assert (done.returncode, done.stderr) == (0, "")
    first, *later, on_cpu = done.stdout.splitlines()
    cause = first.partition(". ")[0]
    assert "failed with CUDA_ERROR_" in cause and "must be restarted" in first
    assert [line.startswith(f"the GPU was lost earlier, when {cause}") for line in later] == [1] * 3
    assert on_cpu == "[8.]"


def test_out_of_memory_first_gives_back_what_is_idle(emulator):
    device = discovery.SYSTEM.device(0)
    x, stream = Foreign(device, X), new_stream(device)
    px.evaluate("x", x, engine="compiled")  # which leaves a spare block
    emulator.memory.capacity = 2 * X.nbytes
    assert_array_equal(px.evaluate("x", x, engine="compiled", stream=stream).to_numpy(), X)


@pytest.mark.gpu
def test_a_result_that_is_within_the_gpus_size_but_not_free(cupy):
    total = cupy.cuda.Device(0).mem_info[1]
    x = cupy.broadcast_to(cupy.ones(1), total // 8 - 1)
    with pytest.raises(MemoryError, match=f"{8 * x.size:,} bytes on cuda:0, .* of {total:,} free"):
        px.evaluate("2*x", x)
    assert px.evaluate("2*x", x[:3]).to_numpy().tolist() == [2] * 3


def test_threads_share_a_kernel_a_population_and_a_dataset(device):
    rows = 600 if device.name == "NumPy" else 700_001
    x, streams = np.arange(float(rows)), [None, *(new_stream(device) for _ in range(3))]
    f, population = px.compile("k*x"), px.Population(["x + k", "x - 2*k"])
    there, data = Foreign(device, x), px.Dataset(x, x)

    def work(k):
        options = {"params": {"k": k}, "stream": streams[k % 4]}
        assert px.score(population, data, **options).tolist() == [k**2, 4 * k**2]
        assert px.score(population, data, rows=[k, 1], loss="mae", **options).tolist() == [k, 2 * k]
        assert_array_equal(f(there, **options).to_numpy(), k * x)
        assert_array_equal(px.evaluate(population, x, **options), [x + k, x - 2 * k])
        return k

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(24))) == list(range(24))


FORK = """
import os, signal, sys, threading, time, warnings, numpy as np, ptxexpr as px
warnings.simplefilter("ignore")
x, device = np.arange(3e6), sys.argv[1]

def attempt(**options):
    try:
        population = px.Population(["3*x"] * 3)
        return bool((px.score(population, px.Dataset(x, 3 * x, **options)) == 0).all())
    except px.PtxExprError as error:
        return error

def fork():
    if (child := os.fork()) == 0:
        signal.alarm(120)
        print(attempt(device=device), attempt(), sep="\\n", flush=True)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

if sys.argv[2] == "during":  # the first use, while a thread imports and compiles
    thread = threading.Thread(target=attempt, kwargs={"device": device})
    thread.start()
    while {"cpu": "llvmlite", "cuda": "cuda.bindings"}[device] not in sys.modules:
        time.sleep(0.001)
else:
    data = px.Dataset(x, x, device=device)  # whose finalisers the child runs
    attempt(device=device)
fork()
print(attempt(device=device))
"""


@pytest.mark.parametrize("when", ["after", "during"])
def test_a_forked_child_works_or_says_why_not(when, hardware):
    done = python("-c", FORK, hardware, when)
    assert (done.returncode, done.stderr) == (0, "")
    named, by_default, parent = done.stdout.splitlines()
    assert {"cpu": "True", "cuda": "'spawn'"}[hardware] in named
    assert by_default == parent == "True"


INTERRUPTS = """
import os, signal, sys, threading, time, numpy as np, ptxexpr as px
signal.signal(signal.SIGINT, signal.default_int_handler)  # as a background job ignores it
x, device = np.arange(3e6, dtype="f4"), "cpu"
prefix = [[0, px.VARIABLE, px.CONSTANT]] * 40_000, [[0, 0, 2]] * 40_000, [3] * 40_000, ["mul"]
prefix = *map(np.array, prefix[:3]), prefix[3]

def work():
    assert px.evaluate("2*x", x, device=device, dtype="f8", memory_budget=2e7)[-1] == 2 * x[-1]
    assert px.evaluate(px.Population.from_prefix(*prefix), x[4:5], device=device)[-1] == 8

def interrupt(ready):
    while not ready():
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGINT)

def interrupted(ready):
    try:
        threading.Thread(target=interrupt, args=[ready]).start()
        for _ in range(20):
            work()
        time.sleep(9)
    except KeyboardInterrupt:
        return True

assert interrupted(lambda: "llvmlite.binding" in sys.modules)  # in the middle of its import
work()
for delay in np.linspace(0.003, 0.05, 20):
    assert interrupted(lambda stop=time.time() + delay: time.time() > stop)
work()
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
"""


def test_ctrl_c_at_any_time_leaves_the_library_usable():
    done = python("-c", INTERRUPTS)
    assert done.returncode == 0, done.stderr


def test_a_progress_bar_takes_no_lock_that_processes_share():
    code = """if True:
        import multiprocessing, ptxexpr as px
        px.evaluate("x", [1.0], device="cpu", progress=True)
        multiprocessing.set_start_method("spawn")  # which making such a lock would forbid
    """
    assert python("-c", code).returncode == 0


def test_spawned_and_joblib_workers(hardware):
    population, x = px.Population(["x + 1", "2*x", "x"]), np.arange(3e5)
    data, expected = px.Dataset(x, x, device=hardware), [[1], [np.mean(x**2)], [0]]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_allclose(list(pool.map(px.score, population, [data] * 3)), expected)
        with pytest.raises(px.PtxExprError, match="'y'"):
            pool.submit(px.score, "y", px.Dataset({"x": x}, x, device=hardware)).result()
    tasks = [joblib.delayed(px.score)(member, data) for member in population]
    assert_allclose(joblib.Parallel(2)(tasks), expected)


CACHE_USER = """
import os, sys
from ptxexpr.util.cache import cached

def value(key):
    return bytes([key]) * 300_000

if sys.argv[1] == "victim":  # it stops when half of an entry is on disk, and is killed there
    def stop(source, _):
        os.truncate(source, 150_000)
        print("writing", flush=True)
        sys.stdin.read()
    os.replace = os.rename = stop
    cached((0,), lambda: value(0))
for number in range(300):  # more than the cache holds, so that they also evict each other's
    assert cached((key := number % 7,), lambda: value(key)) == value(key)
"""


def test_processes_share_the_cache_and_one_dies_in_mid_write(tmp_path, monkeypatch):
    monkeypatch.setenv("PTXEXPR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PTXEXPR_CACHE_MB", "1")

    def start(role):
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        return subprocess.Popen([sys.executable, "-c", CACHE_USER, role], text=True, **pipes)

    with start("victim") as victim:
        assert victim.stdout.readline() == "writing\n"
        users = [start("user") for _ in range(3)]
        victim.kill()
    assert [(user.communicate()[0], user.returncode) for user in users] == [("", 0)] * 3
    assert cache.cached((0,), lambda: bytes(300_000)) == bytes(300_000)
    assert cache.cached((0,), None) == bytes(300_000)


def info(capsys):
    status = main(["info"])
    return status, capsys.readouterr().out


def test_info_with_a_gpu(device, capsys, monkeypatch):
    monkeypatch.setattr("ptxexpr.api.info._TIMED_FORMULAS", 20)
    status, text = info(capsys)
    assert status == 0
    for part in px.__version__, f"{device.name}, sm_", "cuda:0, the first GPU", "libnvrtc.so":
        assert part in text
    assert str(cache.settings()[0]) in text
    assert text.count("passed in") == 3
    rates = dict(re.findall(r"(cpu|cuda:0) +\S+ in float32, (\S+) in float64", text))
    [(faster, ratio, slower)] = re.findall(r"(\S+) is (\S+) times as fast as (\S+)", text)
    assert float(ratio) == pytest.approx(float(rates[faster]) / float(rates[slower]), rel=0.15)
    assert float(ratio) >= 1


def test_info_reports_a_failed_self_test(emulator, capsys):
    emulator.link_log = "it is broken"
    status, text = info(capsys)
    assert (status, text.count("FAILED: LinkError"), text.count("passed in")) == (1, 2, 1)


@pytest.fixture
def pretend(monkeypatch):
    """That the driver is for this CUDA, or absent; and that the bindings are, or are absent."""

    def machine(driver, bindings=None, installed=()):
        def load(name):
            if driver is None:
                raise OSError(f"{name}: cannot open shared object file")
            return types.SimpleNamespace(
                cuDriverGetVersion=lambda into: setattr(into._obj, "value", driver),
                cuInit=lambda flags: 0,
            )

        def import_module(name):
            if bindings is None:
                raise ModuleNotFoundError(f"No module named {name!r}")
            return types.SimpleNamespace(CUDA_VERSION=bindings)

        stand_in = types.SimpleNamespace(CDLL=load, c_int=ctypes.c_int, byref=ctypes.byref)
        monkeypatch.setattr(discovery, "SYSTEM", discovery.System())
        monkeypatch.setattr(discovery, "ctypes", stand_in)
        monkeypatch.setattr("ptxexpr.api.info.ctypes", stand_in)
        monkeypatch.setattr(
            discovery, "importlib", types.SimpleNamespace(import_module=import_module)
        )
        monkeypatch.setattr(packages, "installed", dict(installed).get)
        monkeypatch.setattr(discovery, "_DEVICE_FILE", "/no/such/file")

    return machine


def test_without_a_gpu_the_cpu_is_silent_and_a_named_device_fails(pretend, capsys):
    pretend(None)
    assert_array_equal(px.evaluate("2*x", X), 2 * X)  # and a warning would fail the test
    with pytest.raises(px.PtxExprError, match="no NVIDIA driver"):
        px.evaluate("2*x", X, device="cuda")
    status, text = info(capsys)
    assert (status, text.count("passed in")) == (0, 1)
    assert "sought in LD_LIBRARY_PATH" in text and "cpu, because no NVIDIA driver" in text
    assert "install release 525" in text


@pytest.mark.parametrize(
    ("driver", "bindings", "cure"),
    [
        (0, None, "toolkit's stub"),
        (11080, None, "release 525"),
        (12040, None, r"No module named .* \[cu12\] extra"),
        (13000, None, r"No module named .* \[cu13\] extra"),
        (12040, 13000, r"older than cuda-bindings; update the driver, .* \[cu12\]"),
    ],
)
def test_an_unusable_gpu_warns_once_with_the_cure(driver, bindings, cure, pretend, capsys):
    pretend(driver, bindings)
    with pytest.warns(RuntimeWarning, match=cure) as caught:
        for _ in range(2):
            assert_array_equal(px.evaluate("2*x", X), 2 * X)
    assert len(caught) == 1
    status, text = info(capsys)
    assert status == 1
    assert str(caught[0].message).partition("because ")[2] in text


def test_bindings_that_are_installed_but_do_not_import(pretend, capsys):
    pretend(12040, None, {"cuda-bindings": "12.9.4"})
    status, text = info(capsys)
    assert status == 1
    assert "cuda-bindings 12.9.4 is installed" in text and "extra" not in text


def test_a_running_driver_whose_library_is_not_found(pretend, monkeypatch):
    pretend(None)
    monkeypatch.setattr(discovery, "_DEVICE_FILE", __file__)
    with pytest.raises(px.PtxExprError, match=r"driver is running.*LD_LIBRARY_PATH") as caught:
        px.evaluate("2*x", X, device="cuda")
    assert "install" not in str(caught.value)


@pytest.mark.parametrize(
    ("installed", "cure"),
    [
        ({}, "cuda-bindings is missing; install ptxexpr with its [cu12] or [cu13] extra"),
        (
            {"cuda-bindings": "13.3.1", "nvidia-cuda-nvrtc-cu12": "12.8.93"},
            "nvidia-cuda-nvrtc is missing; install ptxexpr with its [cu13] extra",
        ),
        (
            {"cuda-bindings": "12.9.4", "nvidia-cuda-nvrtc": "13.0.88"},
            "nvidia-cuda-nvrtc-cu12 is missing; install ptxexpr with its [cu12] extra",
        ),
        (
            {"cuda-bindings": "12.9.4", "nvidia-cuda-nvrtc-cu12": "12.8.93"},
            "nvidia-cuda-nvrtc-cu12 12.8.93 is installed",
        ),
    ],
)
def test_info_without_nvrtc(installed, cure, emulator, capsys, monkeypatch):
    def absent(*_):
        raise RuntimeError('Failure finding "libnvrtc.so"')

    monkeypatch.setattr(nvrtc, "version", nvrtc.version.__wrapped__)
    monkeypatch.setattr(nvrtc, "_call", absent)
    monkeypatch.setattr(packages, "installed", installed.get)
    status, text = info(capsys)
    assert status == 1
    assert cure in text and "sought in site-packages" in text
    assert ("extra" in text) == ("extra" in cure)
