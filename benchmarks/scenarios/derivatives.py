"""Measures gradients and Jacobians. Every constant of the standard population is free."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import forms
from benchmarks.harness import Check
from benchmarks.results import Results
from benchmarks.work import Work, dataset, table


def derivatives(work: Work) -> Results:
    """Time gradients and Jacobians by the constants on each device, again and for new formulas.

    A gradient is of 10,000 formulas. A Jacobian is of the first 1,000, and stays on its device.
    """
    many, few = len(work.trees), min(len(work.trees), 1000)
    cases = [("gradient", many, rows) for rows in work.size([1024, 16_384], [64])]
    cases += [("jacobian", few, work.size(4096, 64))]
    for case in cases:
        for device in work.devices:
            with work.apart():
                yield from _measure(work, device, *case)


def _measure(work: Work, device: str, name: str, count: int, rows: int) -> Results:
    arrays = *work.narrow_arrays(count), forms.OPERATORS
    read = partial(px.Population.from_prefix, *arrays, parameters="constants")
    width = max(len(forms.constants(tree)) for tree in work.trees[:count])
    check: Check = getattr(work.reference(rows, count), name)(width)
    function: Callable[..., Any] = getattr(px, name)
    if name == "jacobian":  # into an array that starts with other values
        other = px.Dataset(table(rows)[0] + 1, device=device)
        function = partial(function, out=px.jacobian(read(), other, wait=False))
    data, population = dataset(rows, device=device), read()

    def on_host(found: Any) -> None:
        check(found if isinstance(found, np.ndarray) else found.to_numpy())

    yield {
        "function": name,
        "device": device,
        "formulas": count,
        "rows": rows,
        "seconds": work.time(lambda: function(population, data), on_host),
        "new_seconds": work.time(lambda: function(read(), data), on_host),
    }
