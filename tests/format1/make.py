"""Writes the pickles in this folder. Only release 0.1.0 (commit f187d01) may be on the path.

They stand for what users have stored, so they are never written again by a later release.
"""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import sympy

import ptxexpr as px
from ptxexpr.integrations.gplearn import SymbolicRegressor

X = np.column_stack([np.linspace(0.5, 5, 40), np.linspace(3, -2, 40)])
A, B = X.T
LINE = 3 * A**2 + 1


def populations(dialect):
    x0, x1 = sympy.symbols("x0 x1")
    arrays = [[0, -1, 1, -2], [1, -1, 0, 0]], [[0, 1, 0, 2.5], [0, 0, 0, 0]], [4, 2], ["mul", "sin"]
    prefix = px.Population.from_prefix(*arrays)
    powers = ["1.5*x0**2.0 - 0.5", "x0**1.5 + 2*x1"]
    yield "text", px.Population(["x0*x1 + pi", "Piecewise((1.5, x1 > 0), (x0, True))", "E**x1"])
    yield "sympy", px.Population([2 * x0 / 3 + sympy.pi, sympy.cbrt(x0) * sympy.sin(1.5 * x1)])
    yield "prefix", prefix
    yield "joined", prefix[::-1] + px.Population([2.5, x0 - x1])
    yield "empty", px.Population([])
    yield "constants", px.Population(powers, parameters="constants")
    yield "undeclared", px.Population(powers)
    yield "named", px.Population(["a*u + b", "b - E"], variables=["u", "E"], parameters=["b", "a"])
    yield "bad", px.Population(["x0 +", "x0", "y", "I*x0"], variables=["x0", "x1"], errors="nan")
    yield "quoted", px.Population(["`pi`*x0"])
    yield "custom", px.Population(["gauss(div(X0, X1))"], dialect=dialect)
    texts = {
        "gplearn": "log(sub(X1, 0.5))",
        "deap": "protectedDiv(ARG0, 0)",
        "operon": "aq(X1, X2) + max(X1, X2)",
        "pysr": "cube(x0) + sinc(x0)",
        "evogp": "if(x1, x0, loose_sqrt(x1))",
        "esr": "sqrt(-x)",
    }
    for name, text in texts.items():
        yield name, px.Population([text], dialect=name)


def objects():
    dialect = px.Dialect({"sq(x)": "x*x", "gauss(x)": "exp(-sq(x))"}, base="gplearn")
    yield "dialect", dialect
    yield from ((f"population-{name}", each) for name, each in populations(dialect))

    frame = pd.DataFrame({"u": A, "v": B, "label": "text"})
    data = px.Dataset(X, LINE, device="cpu")
    yield "dataset-array", data
    yield "dataset-frame", px.Dataset(frame, LINE, np.arange(40), dtype="float32")
    yield "dataset-targets", px.Dataset(X, X[:, ::-1], variables=["u", "v"])
    yield "dataset-mapping", px.Dataset({"u": A[:3, None], "v": B[:2], "k": 2})
    yield "dataset-streamed", px.Dataset(np.tile(X, (30, 1)), np.tile(LINE, 30), memory_budget=5e4)

    yield "compiled-named", px.compile("a*t + b", parameters=["b", "a"], dtype="float32")
    yield "compiled-constants", px.compile("1.5*x0**2.0", parameters="constants", device="cpu")
    yield "compiled-dialect", px.compile("sq(X1)", dialect=dialect, engine="interpreted")

    yield "fit-one", px.fit("a*x0**2 + b", data, params={"a": 1, "b": 0}, iterations=50)
    yield "fit-many", px.fit(["1.0*x0**2.0 + 0.5", "log(-1.0*x0)", "x0"], data, iterations=50)
    yield "fit-scaled", px.fit(["x0**1.5"], data, linear_scaling=True, iterations=50)

    small = {"function_set": ("add", "mul"), "init_depth": (1, 2), "const_range": None}
    model = SymbolicRegressor(population_size=8, generations=2, random_state=0, **small)
    yield "gplearn-new", SymbolicRegressor(dialect=dialect, dtype="float32", generations=3)
    yield "gplearn-fitted", model.set_params(stopping_criteria=-1.0).fit(X, A * B)


if __name__ == "__main__":
    assert not hasattr(px, "FIXED"), "this is a later release"
    for name, value in objects():
        Path(__file__).with_name(f"{name}.pickle").write_bytes(pickle.dumps(value))
