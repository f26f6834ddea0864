"""Times warm calls on so few rows that the fixed cost of a call matters."""

import itertools
from functools import partial

import numpy as np

import ptxexpr as px
from benchmarks import checks, workloads
from benchmarks.harness import Call
from benchmarks.peers.arrays import by_numpy, columns_of, lambdified
from benchmarks.results import Results
from benchmarks.work import Work, table

_TOLERANCES = {"float32": 2e-5, "float64": 1e-12}  # relative and absolute
_SCORED_ROWS = 1024


def small_calls(work: Work) -> Results:
    """Time one formula on 1 to 100,000 host rows, beside lambdify's function."""
    row_counts = work.size([1, 1000, 10_000, 100_000], [1, 1000])
    for (formula, text), dtype in itertools.product(workloads.SINGLE.items(), _TOLERANCES):
        compiled, peer = px.compile(text, device="cpu"), lambdified(text, "numpy")
        for rows in row_counts:
            x = workloads.table(rows, dtype)[0]
            columns = columns_of(text, x)
            calls: dict[str, Call] = {
                "compile": partial(compiled, columns),
                "evaluate": partial(px.evaluate, text, columns),
                "lambdify": partial(peer, *columns.values()),
            }
            check = partial(_check_values, by_numpy(text, x), dtype)
            case = {"formula": formula, "dtype": dtype, "rows": rows}
            for name, taken in work.time_in_turns(calls, check).items():
                yield {"contender": name, **case, "seconds": taken}


def _check_values(expected: np.ndarray, dtype: str, found: np.ndarray) -> None:
    checks.require(found.dtype == dtype, f"the result is in {found.dtype}, not {dtype}")
    checks.agree(found, expected, _TOLERANCES[dtype], _TOLERANCES[dtype])


def small_scores(work: Work) -> Results:
    """Time a warm score of one formula on a resident Dataset of 1,024 rows."""
    x, y = table(_SCORED_ROWS)
    work.has_gpu()  # notes that only the CPU is measured, if so
    for device in work.devices:
        data = px.Dataset(x, y, device=device)
        for formula, text in workloads.SINGLE.items():
            loss = checks.mse(by_numpy(text, x), y)
            case = {"device": device, "formula": formula, "rows": len(x)}
            for form, formulas, expected in [
                ("Population", px.Population([text]), [loss]),
                ("string", text, loss),
            ]:
                check = partial(checks.agree, expected=expected, rtol=_TOLERANCES["float32"])
                taken = work.time(partial(px.score, formulas, data), check)
                yield {"form": form, **case, "seconds": taken}
