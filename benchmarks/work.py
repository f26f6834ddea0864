"""Gives every scenario the shared workloads, a timer, and a log of skips and errors."""

import contextlib
import importlib
import multiprocessing
import os
import statistics
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

import ptxexpr as px
from benchmarks import forms, workloads
from benchmarks.checks import DISTINCT_ROWS, Reference
from benchmarks.harness import Call, Check, process_for_each_core, warm_seconds
from benchmarks.results import Result, Results
from ptxexpr.cuda import discovery

T = TypeVar("T")
Contenders: TypeAlias = Iterator[tuple[Result, Call, Check]]

_BUDGET = 0.2  # seconds of timed calls for one figure
_TURNS = 5  # for each contender in `time_in_turns`


def table(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the standard X and y, whose rows repeat beyond `DISTINCT_ROWS`."""
    x, y = workloads.table(min(rows, DISTINCT_ROWS))
    return np.resize(x, (rows, x.shape[1])), np.resize(y, rows)


def dataset(rows: int, **options: Any) -> px.Dataset:
    return px.Dataset(*table(rows), **options)


def who(contender: str, **details: Any) -> Result:
    return {"contender": contender, **details}


class Work:
    """Holds a run's workloads. Those that are slow to prepare are built on first use and kept."""

    def __init__(self, quick: bool) -> None:
        self.quick = quick
        self.gpu = discovery.SYSTEM.default_device()
        self.devices = ["cuda", "cpu"] if self.gpu else ["cpu"]
        # The running scenario's skips and errors.
        self.skipped: dict[str, str] = {}
        self.errors: list[str] = []
        self._references: dict[tuple[int, int], Reference] = {}

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    @cached_property
    def trees(self) -> list[workloads.Tree]:
        return workloads.population(self.size(10_000, 200))

    @cached_property
    def texts(self) -> list[str]:
        return list(map(workloads.text, self.trees))

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
        return forms.prefix_arrays(self.trees)

    def narrow_arrays(self, count: int) -> list[np.ndarray]:
        """Return the first trees' codes, values and lengths, as int8, float32 and int32."""
        pairs = zip(self.arrays[:3], (np.int8, np.float32, np.int32), strict=True)
        return [array[:count].astype(dtype) for array, dtype in pairs]

    def population(self, **options: Any) -> px.Population:
        """Return a new standard population, of which nothing has been encoded."""
        return px.Population.from_prefix(*self.arrays, **options)

    def reference(self, rows: int, count: int | None = None) -> Reference:
        """Return the checks for the first `count` trees, or for all."""
        rows, count = key = min(rows, DISTINCT_ROWS), count or len(self.trees)
        if key not in self._references:
            self._references[key] = Reference(self.trees[:count], rows)
        return self._references[key]

    def time(self, call: Call, check: Check) -> float:
        """Return the seconds of a warm call whose result passes the check."""
        return warm_seconds(call, check, self.size(_BUDGET, 0))

    def race(self, contenders: Contenders, size: Result) -> Results:
        """Time each contender. One that fails gives no result, and the others go on."""
        with self.apart():
            for result, call, check in contenders:
                with self.apart():
                    budget = self.size(result.get("budget", _BUDGET), 0)
                    yield result | size | {"seconds": warm_seconds(call, check, budget)}

    def time_in_turns(self, calls: Mapping[str, Call], check: Check) -> dict[str, float]:
        """Time the calls in turns, so that a drift in the machine's speed affects all alike."""
        budget = self.size(_BUDGET / _TURNS, 0)
        turns = [
            {name: warm_seconds(call, check, budget) for name, call in calls.items()}
            for _ in range(self.size(_TURNS, 1))
        ]
        return {name: statistics.median(turn[name] for turn in turns) for name in calls}

    def process_pool(self) -> contextlib.AbstractContextManager[Executor]:
        """Return a new process for each core. A quick run shares one, to pay for imports once."""
        return contextlib.nullcontext(self._shared_pool) if self.quick else process_for_each_core()

    @cached_property
    def _shared_pool(self) -> Executor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def installed(self, name: str) -> Any:
        """Import and return the module; or return None and record it as skipped."""
        try:
            return importlib.import_module(name)
        except ImportError as error:
            package = name.partition(".")[0]
            absent = (error.name or "").partition(".")[0] == package
            self.skipped[package] = "not installed" if absent else f"does not import: {error}"
            return None

    def has_gpu(self) -> bool:
        """Return whether there is a GPU, and record it as skipped if not."""
        if not self.gpu:
            self.skipped["GPU"] = "none is usable"
        return bool(self.gpu)

    def corpus(self, pattern: str) -> list[Path]:
        """Return the matching files of third-party data, and record a skip if there are none."""
        folder = os.environ.get("PTXEXPR_CORPUS")
        paths = sorted(Path(folder).glob(pattern)) if folder else []
        if not paths:
            self.skipped[pattern] = "not in PTXEXPR_CORPUS"
        return paths

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Record an exception as an error of the run, and go on measuring what follows."""
        try:
            yield
        except Exception:
            self.errors.append(traceback.format_exc())
