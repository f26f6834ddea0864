"""Scores populations that other tools evolved, in their dialects and on repeats of their rows."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import checks
from benchmarks.results import Results
from benchmarks.work import Work


def evolved(work: Work) -> Results:
    """Time scores of the populations of gplearn, DEAP and Operon in PTXEXPR_CORPUS.

    Each is scored again, and new from strings, after a check against its tool's own predictions.
    """
    for path in work.corpus("populations/*.npz"):
        for device in work.devices:
            yield from _measure(work, path, device)


def _measure(work: Work, path: Path, device: str) -> Results:
    some = slice(work.size(None, 100))
    with np.load(path) as stored:
        texts = stored["text"].item().decode().splitlines()[some]
        x, predictions = stored["X"], stored["pred"][some]
    read = partial(px.Population, texts, dialect=path.stem)
    population = read()
    # Operon's own are in float32.
    checks.agree(px.evaluate(population, x, device=device), predictions, 1e-3, share=0.99)

    expected = checks.mse(predictions, y := x[:, 0])
    check = partial(checks.agree, expected=expected, rtol=1e-3, share=checks.MIN_SHARE)

    def anew(data: px.Dataset) -> Any:
        return px.score(read(), data)

    for rows in work.size([1024, 131_072], [len(x)]):
        repeated = np.resize(x, (rows, x.shape[1])), np.resize(y, rows)
        data = px.Dataset(*repeated, dtype="float32", device=device)
        yield {
            "tool": path.stem,
            "device": device,
            "formulas": len(texts),
            "nodes": population.sizes.sum(),
            "rows": rows,
            "seconds": work.time(partial(px.score, population, data), check),
            "new_seconds": work.time(partial(anew, data), check),
        }
