"""Times one formula over many float32 rows. A call allocates its result and waits for it."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import checks, workloads
from benchmarks.harness import Call, checked_seconds, device_peak
from benchmarks.peers.arrays import as_python, by_numpy, columns_of, fused, lambdified
from benchmarks.results import Results
from benchmarks.work import Work

_ON_A_TABLE = "ptxexpr, row-major table"
_DISTINCT_ROWS = 10**6  # which repeat, so that NumPy can check every row of a result


def single(work: Work) -> Results:
    """Time one formula on 1e8 resident rows, beside torch.compile, jax.jit and CuPy."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    cupy, rows = work.installed("cupy"), work.size(10**8, 10**4)
    part = workloads.table(min(rows, _DISTINCT_ROWS))[0]
    table = cupy.tile(cupy.asarray(part), (rows // len(part), 1))
    ceiling = copy_bandwidth(cupy, table)
    for formula, text in workloads.SINGLE.items():
        columns, check = columns_of(text, table), checks.repeats(by_numpy(text, part), cupy)
        calls, first = {}, {}
        for name, call in _on_gpu(work, text, table, columns):
            with work.apart():
                cupy.cuda.runtime.deviceSynchronize()
                first[name], calls[name] = checked_seconds(call, check), call
        with device_peak(work.gpu) as peak:
            px.evaluate(text, columns)
        for name, taken in work.time_in_turns(calls, check).items():
            # Memory moves in 32-byte sectors, so a row of the table is read whole.
            read = workloads.COLUMNS if name == _ON_A_TABLE else len(columns)
            yield {
                "contender": name,
                "formula": formula,
                "rows": rows,
                "bytes": 4 * rows * (read + 1),
                "copy_bytes_per_second": ceiling,
                "first_seconds": first[name],
                "seconds": taken,
                **({"extra_bytes": peak[0] - 4 * rows} if name == "ptxexpr" else {}),
            }


def _on_gpu(
    work: Work, text: str, table: Any, columns: dict[str, Any]
) -> Iterator[tuple[str, Call]]:
    cupy = work.installed("cupy")

    def waiting(function: Callable[..., Any], arguments: Any) -> Call:
        def call() -> Any:
            result = function(*arguments)
            cupy.cuda.runtime.deviceSynchronize()
            return result

        return call

    yield "ptxexpr", partial(px.evaluate, text, columns)
    yield _ON_A_TABLE, partial(px.evaluate, text, table)
    yield "lambdify to CuPy", waiting(lambdified(text, "cupy"), columns.values())
    yield "cupy.fuse", waiting(fused(text, cupy), columns.values())
    if jax := work.installed("jax"):
        jitted = jax.jit(as_python(text, jax.numpy))
        arrays = [jax.numpy.from_dlpack(column) for column in columns.values()]
        yield "jax.jit", lambda: jitted(*arrays).block_until_ready()
    if torch := work.installed("torch"):
        tensors = [torch.from_dlpack(column) for column in columns.values()]
        yield "torch.compile", waiting(torch.compile(as_python(text, torch)), tensors)


def copy_bandwidth(cupy: Any, source: Any) -> float:
    """Return a copy's bytes read and written a second, by events, to exclude launch overhead."""
    target, times = cupy.empty_like(source), []
    for _ in range(51):
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        target.data.copy_from_device_async(source.data, source.nbytes)  # keeps the queue busy
        start.record()
        target.data.copy_from_device_async(source.data, source.nbytes)
        stop.record()
        stop.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, stop) / 1e3)
    return 2 * source.nbytes / float(np.median(times))
