"""Evaluates a sympy formula on two million rows, checks it against NumPy and shows its kernel."""

import time

import numpy as np
import sympy

import ptxexpr as px

t, omega, decay = sympy.symbols("t omega decay")
formula = sympy.exp(-decay * t) * sympy.sin(omega * t) + sympy.sqrt(t)

rng = np.random.default_rng(0)
data = {name: rng.uniform(0, 5, 2_000_000).astype(np.float32) for name in ("t", "omega")}
print(f"{formula} on {len(data['t']):,} float32 rows")

by_numpy = sympy.lambdify([t, omega, decay], formula)
for value in 0.1, 0.5, 2.0:  # the first call starts the engine
    start = time.perf_counter()
    result = px.evaluate(formula, data, params={"decay": value})
    middle = time.perf_counter()
    expected = by_numpy(**data, decay=value)
    end = time.perf_counter()
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)
    print(
        f"decay = {value}: ptxexpr {1e3 * (middle - start):7.1f} ms, "
        f"NumPy {1e3 * (end - middle):5.1f} ms, results agree"
    )

print("\nIts GPU kernel begins:\n")
print(*px.to_ptx(formula, dtype="float32", parameters=[decay]).splitlines()[:14], sep="\n")
