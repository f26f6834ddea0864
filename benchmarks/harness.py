"""Timing and reporting that the benchmarks share."""

import argparse
import contextlib
import importlib
import itertools
import platform
import re
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from ptxexpr.cuda import discovery
from ptxexpr.cuda.device import Device

Row = Sequence[object]
# Given what was prepared, it yields a table's header and then its rows.
Scenario = Callable[[Any], Iterator[Row]]


def run_scenarios(
    scenarios: Sequence[Scenario], prepare: Callable[[bool], Any], need_a_gpu: Collection[Scenario]
) -> None:
    """Those that the command line names. `prepare` is told whether the run is a quick one."""
    named = {each.__name__: each for each in scenarios}
    parser = argparse.ArgumentParser()
    parser.add_argument("--quick", action="store_true", help="small sizes, for correctness only")
    parser.add_argument("--only", default=",".join(named), help="some of %(default)s")
    args = parser.parse_args()
    prepared, gpu = prepare(args.quick), discovery.SYSTEM.default_device()
    for name in args.only.split(","):
        if named[name] in need_a_gpu and not gpu:
            print(f"skipped: {name} needs a GPU")
            continue
        rows, machine = named[name](prepared), f"{processor()}; {gpu.name if gpu else 'no GPU'}"
        print_table(f"{name}: {machine}", [str(title) for title in next(rows)], rows)


@contextlib.contextmanager
def device_peak(device: Device) -> Iterator[list[int]]:
    """Gives a list that gets the most bytes that were newly allocated at once."""
    driver, api, pool = device.driver, device.driver.bindings, device.allocator.pool

    def read(name: str) -> int:
        attribute = getattr(api.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_USED_MEM_{name}")
        return int(driver.cuMemPoolGetAttribute(pool, attribute))

    with device:
        device.allocator.give_back()
        before, peak = read("CURRENT"), []
        high = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_HIGH
        driver.cuMemPoolSetAttribute(pool, high, api.cuuint64_t(0))
    yield peak
    with device:
        peak.append(read("HIGH") - before)


def memory_in_use(gpu: Device | None) -> tuple[str, str]:
    """In MB: what this process has resident, and all that is taken on the GPU."""
    [resident] = re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())
    free = total = 0
    if gpu:
        with gpu:
            free, total = gpu.driver.cuMemGetInfo()
    return f"{int(resident) * 1024 / 1e6:.0f}", f"{(total - free) / 1e6:.0f}"


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_seconds(call: Callable[[], object], repeats: int) -> float:
    """Wall clock, after two calls that are not timed."""
    return statistics.median([seconds(call) for _ in range(2 + repeats)][2:])


def installed(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        print(f"skipped: {name} is not installed")
        return None


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown."""
    print(f"\n{title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
