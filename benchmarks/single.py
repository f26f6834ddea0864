"""One formula over many float32 rows, beside its peers: `python -m benchmarks.single`.

Times are wall clock for a whole call, with the allocation of its result and a synchronise. Every
contender's result is first checked against NumPy in float64.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import sympy

import ptxexpr as px
from benchmarks import workloads
from benchmarks.harness import (
    device_peak,
    installed,
    median_seconds,
    print_table,
    processor,
    seconds,
)
from ptxexpr.cuda import discovery
from ptxexpr.jit.threads import thread_count

Contenders = Iterator[tuple[str, Callable[[], Any]]]
FUNCTIONS = ("sin", "cos", "exp", "log", "sqrt")
ON_A_TABLE = "ptxexpr, row-major table"


def names_in(text: str) -> list[str]:
    return [f"x{i}" for i in range(workloads.COLUMNS) if f"x{i}" in text]


def as_python(text: str, module: Any) -> Callable[..., Any]:
    """One of our own workloads, as written, as a function over an array library."""
    text = text.replace("sqrt(2*pi)", repr(float(np.sqrt(2 * np.pi))))
    scope = {name: getattr(module, name) for name in FUNCTIONS}
    return eval(f"lambda {', '.join(names_in(text))}: {text}", scope)


def lambdified(text: str, module: str) -> Callable[..., Any]:
    return sympy.lambdify(sympy.symbols(names_in(text)), sympy.sympify(text).evalf(), module)


def check(name: str, result: Any, expected: Any, xp: Any) -> None:
    result = xp.asarray(result)
    if result.dtype != np.float32 or not xp.allclose(result, expected, rtol=2e-5, atol=2e-5):
        raise SystemExit(f"{name} gave a wrong result")


def on_cpu(text: str, table: Any, columns: dict[str, Any], numexpr: Any) -> Contenders:
    yield "ptxexpr", partial(px.evaluate, text, columns, device="cpu")
    yield ON_A_TABLE, partial(px.evaluate, text, table, device="cpu")
    yield "lambdify to NumPy", partial(lambdified(text, "numpy"), *columns.values())
    if numexpr:  # which would widen to float64 for a Python float
        constants = {"pi": np.float32(np.pi)}
        yield "numexpr", partial(numexpr.evaluate, text, columns | constants)


def cpu(rows: int, repeats: int) -> None:
    if numexpr := installed("numexpr"):
        numexpr.set_num_threads(thread_count())
    table, _ = workloads.table(rows)
    cells: dict[str, list[str]] = {}
    for text in workloads.SINGLE.values():
        columns = {name: table[:, int(name[1:])].copy() for name in names_in(text)}
        expected = as_python(text, np)(*(column.astype(float) for column in columns.values()))
        for name, call in on_cpu(text, table, columns, numexpr):
            check(name, call(), expected, np)
            cells.setdefault(name, []).append(f"{1e3 * median_seconds(call, repeats):.1f}")
    title = f"{processor()}, {thread_count()} threads, {rows:,} rows, ms"
    print_table(title, ["", *workloads.SINGLE], ([name, *row] for name, row in cells.items()))


def on_gpu(text: str, table: Any, columns: dict[str, Any], peers: dict[str, Any]) -> Contenders:
    cupy, jax, torch = peers.values()

    def waiting(function: Callable[..., Any], arguments: Any) -> Callable[[], Any]:
        def call() -> Any:
            result = function(*arguments)
            cupy.cuda.runtime.deviceSynchronize()
            return result

        return call

    yield "ptxexpr", partial(px.evaluate, text, columns)
    yield ON_A_TABLE, partial(px.evaluate, text, table)
    yield "lambdify to CuPy", waiting(lambdified(text, "cupy"), columns.values())
    yield "cupy.fuse", waiting(cupy.fuse(kernel_name="f")(as_python(text, cupy)), columns.values())
    if jax:
        jitted = jax.jit(as_python(text, jax.numpy))
        arrays = [jax.numpy.from_dlpack(column) for column in columns.values()]
        yield "jax.jit", lambda: jitted(*arrays).block_until_ready()
    if torch:
        tensors = [torch.from_dlpack(column) for column in columns.values()]
        yield "torch.compile", waiting(torch.compile(as_python(text, torch)), tensors)


def copy_bandwidth(cupy: Any, source: Any, repeats: int) -> float:
    """Bytes read and written a second, by events, so that no launch overhead lowers it."""
    target, times = cupy.empty_like(source), []
    for _ in range(repeats):
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        target.data.copy_from_device_async(source.data, source.nbytes)  # keeps the queue busy
        start.record()
        target.data.copy_from_device_async(source.data, source.nbytes)
        stop.record()
        stop.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, stop) / 1e3)
    return 2 * source.nbytes / float(np.median(times))


def gpu(rows: int, repeats: int) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if (device := discovery.SYSTEM.default_device()) is None:
        print("skipped: there is no GPU")
        return
    peers = {name: installed(name) for name in ("cupy", "jax", "torch")}
    if (cupy := peers["cupy"]) is None:  # it holds the data
        return
    table = cupy.asarray(workloads.table(rows)[0])
    ceiling = copy_bandwidth(cupy, table, repeats)
    warm: dict[str, list[str]] = {}
    first: dict[str, list[str]] = {}
    extra = []
    for text in workloads.SINGLE.values():
        columns = {name: table[:, int(name[1:])].copy() for name in names_in(text)}
        expected = as_python(text, cupy)(*(column.astype(float) for column in columns.values()))
        for name, call in on_gpu(text, table, columns, peers):
            cupy.cuda.runtime.deviceSynchronize()
            first.setdefault(name, []).append(f"{seconds(call):.2f}")
            check(name, call(), expected, cupy)
            # Memory moves in 32-byte sectors, so a row of the table is read whole.
            read = workloads.COLUMNS if name == ON_A_TABLE else len(columns)
            speed = 4 * rows * (read + 1) / median_seconds(call, repeats)
            warm.setdefault(name, []).append(f"{speed / 1e12:.2f} ({speed / ceiling:.1%})")
        with device_peak(device) as peak:
            px.evaluate(text, columns)
        extra.append(peak[0] - 4 * rows)

    header = ["", *workloads.SINGLE]
    title = f"{device.name}, {rows:,} rows, TB/s (share of a device copy's {ceiling / 1e12:.2f})"
    print_table(title, header, ([name, *row] for name, row in warm.items()))
    print_table("First call, s", header, ([name, *row] for name, row in first.items()))
    print(f"\nDevice bytes allocated beyond the output: {extra}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["cpu", "gpu"])
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    args = parser.parse_args()
    if args.only != "cpu":
        gpu(*((10**5, 3) if args.quick else (10**8, 300)))
    if args.only != "gpu":
        cpu(*((10**5, 3) if args.quick else (10**7, 15)))


if __name__ == "__main__":
    main()
