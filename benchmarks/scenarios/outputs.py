"""Times `lambdify` of several formulas: on many float32 rows, and on an ODE solver's scalars."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import checks, workloads
from benchmarks.harness import Call, Check
from benchmarks.results import Results
from benchmarks.scenarios.single import copy_bandwidth
from benchmarks.work import Work

# Those of `workloads.SINGLE`, over three columns.
_FIELD = [
    "x0*x1*x2/((x0 - x1)**2 + (x1 - x2)**2 + 1)",
    workloads.SINGLE["gaussian"],
    "x0*sin(x1*x2 - x0)*exp(-x1/x2) + log(x2)*cos(x0*x1) + sqrt(x1 + x2)",
]
_DISTINCT_ROWS = 10**5  # which repeat, so that every row of a result can be checked
_REPEATS = 100  # calls on scalars in one timing, as each is hardly longer than reading the clock

_SYSTEMS = {
    "Lorenz": ["10*(x1 - x0)", "x0*(28 - x2) - x1", "x0*x1 - 8*x2/3"],
    "double pendulum": [
        "x2",
        "x3",
        "(-29.4*sin(x0) - 9.8*sin(x0 - 2*x1) - 2*sin(x0 - x1)*(x3**2 + x2**2*cos(x0 - x1)))"
        "/(3 - cos(2*(x0 - x1)))",
        "2*sin(x0 - x1)*(2*x2**2 + 19.6*cos(x0) + x3**2*cos(x0 - x1))/(3 - cos(2*(x0 - x1)))",
    ],
}


def outputs(work: Work) -> Results:
    """Time a 3 × 3 Jacobian Matrix on 1e7 resident rows, beside a copy and torch.compile.

    The peers get sympy's common subexpressions, and return nine arrays without stacking them. On
    the CPU the copy is NumPy's, on one thread.
    """
    import sympy

    names, rows = sympy.symbols("x:3"), work.size(10**7, 10**3)
    matrix = sympy.Matrix(sympy.sympify(_FIELD)).jacobian(names)
    part = workloads.table(min(rows, _DISTINCT_ROWS))[0].T[:3]
    expected = sympy.lambdify(names, matrix)(*part.astype(float)).reshape(9, -1)
    columns = list(np.tile(part, rows // part.shape[1]))
    for device in work.devices:
        with work.apart():
            contenders = _on_gpu if device == "cuda" else _on_cpu
            calls, xp, ceiling = contenders(work, names, matrix, columns)
            for name, taken in work.time_in_turns(calls, _check(expected, xp)).items():
                size = {"rows": rows, "bytes": 4 * rows * (3 + 9), "seconds": taken}
                copy = {"copy_bytes_per_second": ceiling} if ceiling else {}
                yield {"contender": name, "device": device} | size | copy


def _on_cpu(
    work: Work, names: Any, matrix: Any, columns: list[Any]
) -> tuple[dict[str, Call], Any, float]:
    """Return the calls, the array library that checks them, and a copy's bytes a second."""
    calls: dict[str, Call] = {
        "ptxexpr": partial(px.lambdify(names, matrix, device="cpu"), *columns),
        "lambdify to NumPy": partial(_entries(names, matrix, np), *columns),
    }
    source = np.concatenate(columns * 2)  # so the copy moves as many bytes, and allocates too
    taken = work.time(source.copy, lambda copy: checks.agree(copy[-9:], source[-9:], 0))
    return calls, np, 2 * source.nbytes / taken


def _on_gpu(
    work: Work, names: Any, matrix: Any, columns: list[Any]
) -> tuple[dict[str, Call], Any, float]:
    function = px.lambdify(names, matrix)
    if not (cupy := work.installed("cupy")):
        resident = [px.evaluate("x", column, device="cuda", wait=False) for column in columns]
        return {"ptxexpr": partial(function, *resident)}, np, 0

    def waiting(peer: Any, arrays: list[Any]) -> Any:
        result = peer(*arrays)
        cupy.cuda.runtime.deviceSynchronize()
        return result

    resident = list(map(cupy.asarray, columns))
    calls: dict[str, Call] = {
        "ptxexpr": partial(function, *resident),
        "lambdify to CuPy": partial(waiting, _entries(names, matrix, cupy), resident),
    }
    if torch := work.installed("torch"):
        compiled = torch.compile(_entries(names, matrix, torch))
        calls["torch.compile"] = partial(waiting, compiled, list(map(torch.from_dlpack, resident)))
    return calls, cupy, copy_bandwidth(cupy, cupy.concatenate(resident * 2))


def _entries(names: Any, matrix: Any, module: Any) -> Any:
    """Return a peer's function, with shared subexpressions. It need not stack its nine arrays."""
    import sympy

    constants = {power: power.evalf() for power in matrix.atoms(sympy.Pow) if power.is_number}
    functions = {name: getattr(module, name) for name in workloads.UNARY}
    return sympy.lambdify(names, list(matrix.xreplace(constants)), [functions], cse=True)


def _check(expected: np.ndarray, xp: Any) -> Check:
    """Return a check that allows for cancellation, in proportion to each entry's largest value."""
    entries = [(xp.asarray(entry), 2e-6 * abs(entry).max()) for entry in expected]

    def check(found: Any) -> None:
        if not isinstance(found, list):
            is_downloaded = xp is np and isinstance(found, px.DeviceArray)
            found = xp.asarray(found.to_numpy() if is_downloaded else found).reshape(9, -1)
        for entry, (exact, atol) in zip(map(xp.asarray, found), entries, strict=True):
            close = xp.isclose(entry.reshape(-1, len(exact)), exact, rtol=2e-5, atol=atol)
            checks.require(entry.dtype == np.float32 and close.all(), "the result is not NumPy's")

    return check


def scalars(work: Work) -> Results:
    """Time an ODE's right-hand side and its Jacobian on one state, beside sympy's lambdify."""
    import sympy

    for system, texts in _SYSTEMS.items():
        field, state = sympy.sympify(texts), np.linspace(1, 2, len(texts))
        args = sympy.Symbol("t"), sympy.symbols(f"x:{len(texts)}")
        jacobian = sympy.Matrix(field).jacobian(args[1])
        for formula, expr in (system, field), (f"{system}, Jacobian", jacobian):
            exact = sympy.Array(expr).subs(list(zip(args[1], state, strict=True))).tolist()
            check = partial(checks.agree, expected=np.array(exact, float), rtol=1e-12)
            calls = {name: partial(_repeat, f, state) for name, f in _functions(args, expr)}
            for name, taken in work.time_in_turns(calls, check).items():
                yield {"contender": name, "formula": formula, "seconds": taken / _REPEATS}


def _repeat(function: Any, state: np.ndarray) -> Any:
    for _ in range(_REPEATS):
        result = function(0.5, state)
    return result


def _functions(args: Any, expr: Any) -> Iterator[tuple[str, Any]]:
    import sympy

    yield "ptxexpr", px.lambdify(args, expr)
    yield "lambdify", sympy.lambdify(args, expr)
    yield "lambdify, cse=True", sympy.lambdify(args, expr, cse=True)
