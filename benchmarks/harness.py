"""Times calls, measures memory and starts new processes."""

import contextlib
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from benchmarks.machine import THREAD_VARIABLES, thread_count
from ptxexpr.cuda.device import Device

T = TypeVar("T")
Call: TypeAlias = Callable[[], Any]
Check: TypeAlias = Callable[[Any], None]  # raises if a call's result is wrong

_MIN_CALLS = 3  # timed for one median
_MAX_CALLS = 1001  # timed for one median
_LONG = 5  # a call that takes this many budgets is timed only once
_STEADY = 1.5  # a second call this much slower than the first includes one-time work
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", *THREAD_VARIABLES], "1")


def seconds(call: Call) -> float:
    """Return the wall-clock seconds of a call, including freeing its result."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def timed(call: Callable[[], T]) -> tuple[T, float]:
    """Return a call's result and its wall-clock seconds."""
    start = time.perf_counter()
    result = call()
    return result, time.perf_counter() - start


def checked_seconds(call: Call, check: Check) -> float:
    """Return the seconds of one call, whose result must pass the check."""
    result, taken = timed(call)
    check(result)
    return taken


def warm_seconds(call: Call, check: Check, budget: float) -> float:
    """Return the median of the calls that fit in `budget` seconds, after two checked ones.

    The second is checked because a repeated call may take another path than the first.
    """
    first, second = (checked_seconds(call, check) for _ in range(2))
    if _LONG * budget < second < _STEADY * first:
        return second
    count = min(max(int(budget / second), _MIN_CALLS), _MAX_CALLS)
    return statistics.median(seconds(call) for _ in range(count))


@contextlib.contextmanager
def device_peak(device: Device) -> Iterator[list[int]]:
    """Yield a list that receives the peak of newly allocated device bytes on exit."""
    driver, api, pool = device.driver, device.driver.bindings, device.allocator.pool

    def read(name: str) -> int:
        attribute = getattr(api.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_USED_MEM_{name}")
        return int(driver.cuMemPoolGetAttribute(pool, attribute))

    with device:
        device.allocator.release_cached()
        before, peak = read("CURRENT"), list[int]()
        high = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_HIGH
        driver.cuMemPoolSetAttribute(pool, high, api.cuuint64_t(0))
    yield peak
    with device:
        peak.append(read("HIGH") - before)


def memory_in_use(gpu: Device | None) -> dict[str, int]:
    """Return this process's resident bytes, and the bytes that all processes use on the GPU."""
    [resident] = re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())
    used = {"host_bytes": int(resident) * 1024}
    if gpu:
        with gpu:
            free, total = gpu.driver.cuMemGetInfo()
        used["device_bytes"] = total - free
    return used


def in_new_process(call: Callable[[], T], **environment: str) -> T:
    """Run the call in a new process, which imports only what unpickling the call needs."""
    with _processes(1, environment) as pool:
        return pool.submit(call).result()


def process_for_each_core() -> contextlib.AbstractContextManager[ProcessPoolExecutor]:
    """Return a pool of single-threaded processes, one for each core."""
    return _processes(thread_count(), _ONE_THREAD)


@contextlib.contextmanager
def _processes(count: int, environment: dict[str, str]) -> Iterator[ProcessPoolExecutor]:
    before = dict(os.environ)
    os.environ.update(environment)
    try:
        with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
            yield pool
    finally:
        os.environ.clear()
        os.environ.update(before)
