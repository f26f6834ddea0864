"""Times the first calls of a new process, from before `import ptxexpr`.

`in_new_process` runs this file as a script. It imports only the standard library before its clock
starts, so importing NumPy and ptxexpr counts. Each program yields a result at each of its steps.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Program = Callable[..., Iterator[Any]]


def readme(device: str) -> Iterator[Any]:
    import ptxexpr as px

    data = px.Dataset({"x": [1, 2, 3, 4]}, y=[3, 12, 27, 48], device=device)
    yield (
        px.evaluate("x*sin(x)", data),
        px.score(["3*x", "3*x^2", "log(-x)"], data),
        px.fit("1.5*x^1.5", data).params,
    )


def evaluate(device: str, formula: str, x: Any) -> Iterator[Any]:
    import ptxexpr as px

    yield px.evaluate(formula, x, device=device)


def call(device: str, name: str, texts: list[str], x: Any, y: Any, options: Any) -> Iterator[Any]:
    """Yield the result of the public function `name` for these strings, on a new Dataset."""
    import ptxexpr as px

    yield getattr(px, name)(texts, px.Dataset(x, y, device=device), **options)


def score_and_fit(device: str, prefix_arrays: tuple[Any, ...], x: Any, y: Any) -> Iterator[Any]:
    import ptxexpr as px

    population, data = px.Population.from_prefix(*prefix_arrays), px.Dataset(x, y, device=device)
    yield px.score(population, data)
    yield px.fit(population, data)


class Step(NamedTuple):
    result: Any
    seconds: float  # from before the import until this result
    import_seconds: float  # of those, importing NumPy and ptxexpr
    context_seconds: float  # of those, loading the driver and creating the CUDA context


def in_new_process(
    program: Program, device: str, arguments: tuple[Any, ...], **environment: str
) -> list[Step]:
    """Run `program(device, *arguments)` in a new process that imports the same ptxexpr."""
    import pickle
    import subprocess

    done = subprocess.run(
        [sys.executable, "-P", __file__, program.__name__, device],
        input=pickle.dumps(arguments),
        env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
    )
    if done.returncode:
        raise RuntimeError(f"{program.__name__} failed:\n{done.stderr.decode(errors='replace')}")
    return [Step(*fields) for fields in pickle.loads(done.stdout)]


def _create_context() -> None:
    """Create the first GPU's primary context, which ptxexpr then shares."""
    from cuda.bindings import driver

    driver.cuInit(0)
    _, device = driver.cuDeviceGet(0)
    status, _ = driver.cuDevicePrimaryCtxRetain(device)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"creating a CUDA context failed with {status!r}")


def _main(program: str, device: str) -> None:
    pickled = sys.stdin.buffer.read()
    start = time.perf_counter()
    import pickle

    import ptxexpr  # noqa: F401

    imported = time.perf_counter()
    if device == "cuda":
        _create_context()
    setup = imported - start, time.perf_counter() - imported
    results = globals()[program](device, *pickle.loads(pickled))
    steps = [(result, time.perf_counter() - start, *setup) for result in results]
    sys.stdout.buffer.write(pickle.dumps(steps))


if __name__ == "__main__":
    _main(*sys.argv[1:])
