"""Times first calls in new processes."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks import checks, first_calls, forms, workloads
from benchmarks.harness import Check
from benchmarks.peers.arrays import by_numpy
from benchmarks.results import Results
from benchmarks.scenarios.fitting import fit_check
from benchmarks.work import Work, table

_ROWS = 1024
_STRINGS = 100  # formulas in a first call from text


class Case(NamedTuple):
    """Holds a program of `first_calls`, with the label and the check of each of its steps."""

    program: first_calls.Program
    arguments: tuple[Any, ...]
    steps: dict[str, Check]


def startup(work: Work) -> Results:
    """Time a new process's first results on the GPU, with empty caches and with filled ones."""
    return _time_first_calls(work, "cuda", gpu_cases(work))


def cpu_startup(work: Work) -> Results:
    """Time the README's four rows and a first score, fit and gradient on the CPU, likewise."""
    return _time_first_calls(work, "cpu", cpu_cases(work))


def gpu_cases(work: Work) -> list[Case]:
    (x, y), waves = table(_ROWS), workloads.SINGLE["waves"]
    population = f"{len(work.trees):,} formulas from prefix arrays"
    return [
        Case(
            first_calls.evaluate,
            (waves, x),
            {"One formula evaluated": checks.repeats(by_numpy(waves, x))},
        ),
        _from_strings(work, "score", "scored", work.reference(_ROWS, _STRINGS).losses()),
        Case(
            first_calls.score_and_fit,
            (work.arrays, x, y),
            {
                f"{population} scored": work.reference(_ROWS).losses(),
                f"{population} scored and fitted": fit_check(work.trees, _ROWS),
            },
        ),
    ]


def cpu_cases(work: Work) -> list[Case]:
    trees, reference = work.trees[:_STRINGS], work.reference(_ROWS, _STRINGS)
    gradients = reference.gradient(max(len(forms.constants(tree)) for tree in trees))
    return [
        Case(first_calls.readme, (), {"The README's four rows": _check_readme}),
        _from_strings(work, "score", "scored", reference.losses()),
        _from_strings(work, "fit", "fitted", fit_check(trees, _ROWS)),
        _from_strings(work, "gradient", "differentiated", gradients, parameters="constants"),
    ]


def _from_strings(work: Work, function: str, verb: str, check: Check, **options: Any) -> Case:
    arguments = function, work.texts[:_STRINGS], *table(_ROWS), options
    return Case(first_calls.call, arguments, {f"{_STRINGS} strings {verb}": check})


def _check_readme(found: Sequence[np.ndarray]) -> None:
    (values, losses, params), x = found, np.arange(1.0, 5.0)
    checks.agree(values, x * np.sin(x), 1e-12)
    checks.agree(losses, [414, 0, np.inf], 1e-12)
    checks.agree(params, [3, 2], 1e-6)


def _time_first_calls(work: Work, device: str, cases: list[Case]) -> Results:
    """Yield the times of each step of each case. With filled caches, those of the median run."""
    for program, arguments, steps in cases[: work.size(None, 1)]:
        runs: dict[tuple[str, str], list[first_calls.Step]] = {}
        for cache, environment in _cache_states(filled=work.size(3, 1)):
            found = first_calls.in_new_process(program, device, arguments, **environment)
            for (label, check), step in zip(steps.items(), found, strict=True):
                check(step.result)
                runs.setdefault((label, cache), []).append(step)
        for (label, cache), each in runs.items():
            times = sorted(each, key=lambda step: step.seconds)[len(each) // 2]._asdict()
            del times["result"]
            yield {"work": label, "device": device, "cache": cache, **times}


def _cache_states(*, filled: int) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the environment of one process with empty caches, then of `filled` that reuse them."""
    with tempfile.TemporaryDirectory() as folder:
        # Earlier releases keep their host code in Numba's cache.
        names = "PTXEXPR_CACHE_DIR", "NUMBA_CACHE_DIR", "CUDA_CACHE_PATH"
        environment = {name: os.path.join(folder, name.lower()) for name in names}
        yield "empty", environment
        yield from [("filled", environment)] * filled
