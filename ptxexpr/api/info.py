"""Report versions, devices, caches, self-tests and speeds for `python -m ptxexpr info`."""

import ctypes
import os
import platform
import sys
import time
import timeit
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

import ptxexpr as px
from ptxexpr.cuda import discovery, nvrtc, packages
from ptxexpr.jit.thread_pool import thread_count
from ptxexpr.options import Engine
from ptxexpr.util import cache

Entries: TypeAlias = Iterator[tuple[str, str]]  # the (label, text) pairs of one section

_PACKAGES = "numpy", "llvmlite", "sympy", "tqdm", packages.BINDINGS
_SEARCH = "LD_LIBRARY_PATH, the ld.so cache and the system's library folders"
_LABEL_WIDTH = 20
# The formulas whose scores are timed. Each subexpression has a constant, so that none is shared.
_TIMED = "sin({0}*x0)/(x1 + {0}) - exp(x2 - {0})*(x0 - {0}*x1) + {0}*x2*x1"
_TIMED_FORMULAS, _TIMED_ROWS = 1000, (256, 2048, 16_384, 131_072, 1_048_576)
_TIMED_DTYPES = "float32", "float64"
_LONG_ENOUGH = 0.01  # seconds


def report() -> bool:
    """Print the report. Return False if a GPU is present but unusable, or a self-test fails."""
    usable, reason, healthy = _default_device_status()
    failures: list[str] = []
    sections: dict[str, Iterable[tuple[str, str]]] = {
        "Versions": _versions(),
        "Libraries": _libraries(),
        "Devices": [*_devices(), ("default", reason)],
        "Cache": _cache(),
        "Self-test": _self_tests(usable, failures),
        "Speed": _speeds(usable, failures),
    }
    for title, entries in sections.items():
        print(title)
        for label, text in entries:
            indented = text.replace("\n", "\n  " + " " * _LABEL_WIDTH)
            print(f"  {label:{_LABEL_WIDTH}}{indented}", flush=True)
    return healthy and not failures


def _default_device_status() -> tuple[bool, str, bool]:
    """Return whether host data goes to a GPU, the reason, and False if the GPU is broken."""
    try:
        discovery.SYSTEM.device(0)
    except discovery.NoGpuError as error:
        return False, f"cpu, because {error}", True
    except px.PtxExprError as error:
        return False, f"cpu, because the GPU is unusable: {error}", False
    return (
        True,
        "cuda:0, the first GPU, unless the CPU is sooner; device data stays where it is",
        True,
    )


def _versions() -> Entries:
    yield "ptxexpr", f"{px.__version__} in {Path(px.__file__).parent}"
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    for name in _PACKAGES:
        extra = "; a GPU needs the [cu12] or [cu13] extra" if name == packages.BINDINGS else ""
        yield name, packages.installed(name) or f"not installed{extra}"


def _libraries() -> Entries:
    try:
        version = discovery.cuda_version(ctypes.CDLL(discovery.LIBRARY))
        yield (
            "driver",
            f"for CUDA {version // 1000}.{version % 1000 // 10}, {_library_path('libcuda.so')}",
        )
    except OSError as error:
        search = "PATH" if sys.platform == "win32" else _SEARCH
        paths = os.environ.get("LD_LIBRARY_PATH") or "not set"
        yield "driver", f"not found: {error}\nsought in {search}\nLD_LIBRARY_PATH is {paths}"
    try:
        yield "NVRTC", "{}.{}, {}".format(*nvrtc.version(), _library_path("libnvrtc.so"))
    except px.PtxExprError as error:
        yield "NVRTC", f"{error}\nsought in site-packages, CONDA_PREFIX, {_SEARCH}, and CUDA_HOME"


def _library_path(library: str) -> str:
    """Return the path of a loaded shared library, or "loaded" if the path is unknown."""
    maps = Path("/proc/self/maps")
    lines = maps.read_text().splitlines() if maps.exists() else []
    return next((line.split(maxsplit=5)[-1] for line in lines if f"/{library}" in line), "loaded")


def _devices() -> Entries:
    yield "cpu", f"{platform.machine()}, {thread_count()} thread(s)"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        yield "visible", f"CUDA_VISIBLE_DEVICES is {visible!r}"
    try:
        count = discovery.SYSTEM.driver().cuDeviceGetCount()
    except px.PtxExprError:  # The "default" entry reports the cause.
        return
    for ordinal in range(count):
        try:
            with (device := discovery.SYSTEM.device(ordinal)):
                free, total = device.driver.cuMemGetInfo()
            memory = f"{free / 1e9:.1f} of {total / 1e9:.1f} GB free"
            yield f"cuda:{ordinal}", f"{device.name}, sm_{device.capability}, {memory}"
        except px.PtxExprError as error:
            yield f"cuda:{ordinal}", f"unusable: {error}"


def _cache() -> Entries:
    try:
        folder, max_bytes = cache.settings()
        sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        state = f"{len(sizes):,} file(s), {sum(sizes) / 2**20:.1f} of {max_bytes // 2**20:,} MB"
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            state += "; not writable, so every process compiles anew. Set PTXEXPR_CACHE_DIR"
        yield "kernels", f"{folder}\n{state if max_bytes else 'turned off by PTXEXPR_CACHE_MB'}"
        yield "host code", str(cache.settings(cache.HOST_CODE)[0])
    except (OSError, px.PtxExprError) as error:
        yield "kernels", f"unusable: {error}"


def _self_tests(gpu: bool, failures: list[str]) -> Entries:
    """Run each engine's self-test, and append the labels of those that fail to `failures`."""
    tests = {"cpu": partial(_self_test, "cpu", "auto")}
    if gpu:
        tests["cuda:0 compiled"] = partial(_self_test, "cuda:0", "compiled")
        tests["cuda:0 interpreted"] = partial(_self_test, "cuda:0", "interpreted")
    for label, test in tests.items():
        start = time.perf_counter()
        try:
            test()
            yield label, f"passed in {time.perf_counter() - start:.1f} s"
        except Exception as error:  # Any failure belongs in the report.
            failures.append(label)
            yield label, _failed(error)


def _failed(error: Exception) -> str:
    return f"FAILED: {type(error).__name__}: {str(error).strip()}"


def _speeds(gpu: bool, failures: list[str]) -> Entries:
    """Time each device in each dtype, once the self-tests have passed."""
    if failures:
        yield "not measured", "as a self-test failed"
        return
    in_float64 = {}
    for device in ("cpu", "cuda:0")[: 1 + gpu]:
        try:
            in_float32, in_float64[device] = (_rate(device, dtype) for dtype in _TIMED_DTYPES)
        except Exception as error:  # such as a GPU whose memory other programs have taken
            failures.append(device)
            yield device, _failed(error)
            return
        rates = f"{in_float32:.1e} in float32, {in_float64[device]:.1e} in float64"
        yield device, f"{rates}, in nodes × rows scored a second"
    if gpu:
        (slower, low), (faster, high) = sorted(in_float64.items(), key=lambda each: each[1])
        yield "in float64", f"{faster} is {high / low:.1f} times as fast as {slower}"


def _rate(device: str, dtype: str) -> float:
    """Score ever more rows until a call is long enough to time."""
    population = px.Population([_TIMED.format(x) for x in np.linspace(1, 2, _TIMED_FORMULAS)])
    for rows in _TIMED_ROWS:
        x = np.linspace(1, 2, 3 * rows, dtype=dtype).reshape(rows, 3)
        call = partial(px.score, population, px.Dataset(x, x[:, 0], device=device))
        if (seconds := min(timeit.repeat(call, number=1, repeat=2))) > _LONG_ENOUGH:
            break
    return int(np.sum(population.sizes)) * rows / seconds


def _self_test(device: str, engine: Engine) -> None:
    """Compare an engine with NumPy. `atan` is a libdevice call, so it tests NVRTC and linking."""
    x, formula = np.linspace(1, 9, 1000), "atan(x)*sin(x) + 1/x"
    expected = np.arctan(x) * np.sin(x) + 1 / x
    result = px.evaluate(formula, x, device=device, engine=engine)
    np.testing.assert_allclose(result, expected, atol=1e-14, rtol=0)
    loss = px.score(formula, px.Dataset(x, x, device=device), engine=engine)
    np.testing.assert_allclose(loss, np.mean((expected - x) ** 2), rtol=1e-12)
    # Most cards have kernels of their own for float32 sums.
    x = x.astype(np.float32)
    data = px.Dataset(x, expected, device=device, dtype="float32")
    [squares] = np.polyfit((x * x).astype(float), expected, 1, full=True)[1]
    loss = px.score("x*x", data, linear_scaling=True, engine=engine)
    np.testing.assert_allclose(loss, squares / len(x), rtol=1e-12)
