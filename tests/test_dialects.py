"""Other tools' operators, against their definitions in NumPy and against their own predictions."""

import csv
import re

import numpy as np
import pytest
from numpy import abs, log, nan, sqrt, where
from numpy.testing import assert_allclose
from scipy import special

import ptxexpr as px
from ptxexpr.frontend.dialects import DIALECTS
from ptxexpr.frontend.text import parse
from ptxexpr.ir import LITERAL

EDGES = [0, -0.0, 1e-10, -1e-10, 1e-9, 5e-4, 0.001, -0.0011, 0.5, -0.5, 1, -1, 2.5, -3, 3.5, nan]


def guarded(x):
    return where(abs(x) <= 1e-9, np.copysign(1e-9, x), x)


EXPECTED = {
    "gplearn": {
        "div": lambda a, b: where(abs(b) > 0.001, a / b, 1),
        "inv": lambda x: where(abs(x) > 0.001, 1 / x, 0),
        "log": lambda x: where(abs(x) > 0.001, log(abs(x)), 0),
        "sqrt": lambda x: sqrt(abs(x)),
        "sig": special.expit,
    },
    "deap": {"protectedDiv": lambda a, b: where(b == 0, 1, a / b), "if_then_else": where},
    "operon": {
        "aq": lambda a, b: a / np.hypot(1, b),
        "logabs": lambda x: log(abs(x)),
        "sqrtabs": lambda x: sqrt(abs(x)),
        "powabs": lambda a, b: abs(a) ** b,
        "square": np.square,
    },
    "pysr": {
        "pow": lambda a, b: where((a == 0) & (b < 0), nan, a**b),
        "log": lambda x: log(where(x == 0, nan, x)),
        "log2": lambda x: np.log2(where(x == 0, nan, x)),
        "log10": lambda x: np.log10(where(x == 0, nan, x)),
        "log1p": lambda x: np.log1p(where(x == -1, nan, x)),
        "gamma": lambda x: where((x <= 0) & (x % 1 == 0), nan, special.gamma(x)),
        "square": np.square,
        "cube": lambda x: x**3,
        "inv": np.reciprocal,
        "relu": lambda x: np.fmax(x, 0),
        "cond": lambda a, b: where(a > 0, b, 0),
        "logical_and": lambda a, b: (a > 0) & (b > 0),
        "logical_or": lambda a, b: (a > 0) | (b > 0),
        "round": np.rint,
        "atanh_clip": lambda x: np.arctanh((x + 1) % 2 - 1),
        "pow_abs": lambda a, b: abs(a) ** b,
        "sqrt_abs": lambda x: sqrt(abs(x)),
        "log_abs": lambda x: log(abs(x)),
        "log2_abs": lambda x: np.log2(abs(x)),
        "log10_abs": lambda x: np.log10(abs(x)),
    },
    "evogp": {
        "if": lambda a, b, c: where(a > 0, b, c),
        "div": lambda a, b: a / where(b == 0, nan, b),
        "inv": lambda x: 1 / where(x == 0, nan, x),
        "max": lambda a, b: where(np.isnan(a), b, np.maximum(a, b)),
        "min": lambda a, b: where(np.isnan(a), b, np.minimum(a, b)),
        "lt": lambda a, b: 2 * (a < b) - 1,
        "le": lambda a, b: 2 * (a <= b) - 1,
        "gt": lambda a, b: 2 * (a > b) - 1,
        "ge": lambda a, b: 2 * (a >= b) - 1,
        "eq": lambda a, b: 2 * (a == b) - 1,
        "ne": lambda a, b: 2 * (a != b) - 1,
        "and": lambda a, b: 2 * ((a > 0) & (b > 0)) - 1,
        "or": lambda a, b: 2 * ((a > 0) | (b > 0)) - 1,
        "xor": lambda a, b: 2 * ((a > 0) ^ (b > 0)) - 1,
        "not": lambda x: 1 - 2 * (x > 0),
        "where": lambda a, b, c: where(a > 0, b, c),
        "loose_div": lambda a, b: a / guarded(b),
        "loose_inv": lambda x: 1 / guarded(x),
        "loose_log": lambda x: where(x == 0, -1e9, log(abs(x))),
        "loose_pow": lambda a, b: where((a == 0) & (b == 0), 0, abs(a) ** b),
        "loose_sqrt": lambda x: sqrt(abs(x)),
    },
    "esr": {
        "pow": lambda a, b: abs(a) ** b,
        "sqrt": lambda x: sqrt(abs(x)),
        "log": lambda x: log(abs(x)),
        "inv": np.reciprocal,
        "square": np.square,
        "cube": lambda x: x**3,
    },
}


@pytest.mark.parametrize("dialect", EXPECTED)
def test_every_operator_at_its_edges(dialect, evaluate):
    a, b = (each.ravel() for each in np.meshgrid(EDGES, EDGES))
    columns = {"a": a, "b": b, "c": a + 7, "x": a}
    signatures = DIALECTS[dialect].signatures
    assert [name for name, *_ in signatures] == list(EXPECTED[dialect])
    texts = [
        re.sub("^(and|or|not)", lambda m: m[1].title(), t) for t in DIALECTS[dialect].definitions
    ]
    results = evaluate(texts, columns, dialect=dialect)
    for (name, *operands), result in zip(signatures, results, strict=True):
        with np.errstate(all="ignore"):
            expected = EXPECTED[dialect][name](*map(columns.get, operands))
        assert_allclose(result, expected, rtol=1e-14, err_msg=name)


@pytest.mark.parametrize(
    ("dialect", "text", "expected"),
    [
        ("gplearn", "X0/X1 + plain_log(X0)", 1 + log(2)),
        ("deap", "ARG0/ARG1", np.inf),
        ("operon", "X1 - X2", 2),
        ("pysr", "x1^-1", nan),
        ("pysr", "greater(x0, x1) - -5.5", 6.5),
        ("evogp", "x0 < x1", -1),
        ("evogp", "Piecewise((1, x0 < 0), (2, True))", 2),
        ("evogp", "0 < x0 < 1", -1),
        ("gplearn", "ln(-X0)", log(2)),
        ("esr", "(-x)**3 + pow(-x, 3)", 0),
    ],
)
def test_signs_and_column_names(dialect, text, expected):
    assert_allclose(px.evaluate(text, [[2.0, 0.0]], dialect=dialect, device="cpu"), [expected])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_fixed_number_is_one_literal(dialect):
    numbers = ["2.5", "-1e-9", "3", "+.5", "-1e999"]
    source = parse([f"fixed({number})" for number in numbers], DIALECTS[dialect])
    assert list(source.program.formulas()) == [[(LITERAL, (), float(n))] for n in numbers]
    population = px.Population(["fixed(-1.5)^x*0.5"], dialect=dialect, parameters="constants")
    assert population.constants.tolist() == [[0.5]]
    assert px.evaluate(population, {"x": [2.0]}, device="cpu") == 1.125


@pytest.mark.parametrize("rest", ["", ")", "x)", "1 + 2)", "1, 2)", "--1)", "(1))", "~1)", "1"])
def test_fixed_takes_only_a_number(rest):
    with pytest.raises(px.PtxExprError, match="fixed takes a single number"):
        px.Population([f"fixed({rest}"])


def test_fixed_is_otherwise_an_ordinary_name():
    population = px.Population(["fixed*fixed(2)"])
    assert px.evaluate(population, {"fixed": [3.0]}, device="cpu") == 6
    assert population.to_text(0).startswith("fixed*")
    own = px.Dialect({"fixed(x)": "x + 1"})
    assert px.evaluate("fixed(2)*fixed(x0)", [[3.0]], dialect=own, device="cpu") == 12
    with pytest.raises(px.PtxExprError, match="unsupported operator 'fixed'"):
        px.Population.from_prefix([[0, px.CONSTANT]], [[0.0, 1.0]], [2], ["fixed"])
    with pytest.raises(px.PtxExprError, match=r"expected '\)' to close"):
        px.Population(["fixed(2]"])


def test_a_wrong_dialect_is_named():
    with pytest.raises(px.PtxExprError, match="needs dialect='deap'"):
        px.compile("protectedDiv(a, b)")
    with pytest.raises(px.PtxExprError, match="dialect must be one of"):
        px.compile("x", dialect="DEAP")
    with pytest.raises(px.PtxExprError, match="has its dialect"):
        px.evaluate(px.Population(["x"]), [1.0], dialect="deap")


@pytest.mark.parametrize(
    ("dialect", "rtol", "least"),
    [("gplearn", 1e-9, 2000), ("deap", 1e-9, 2000), ("operon", 1e-3, 1984)],
)
def test_evolved_populations_match_their_tools(dialect, rtol, least, corpus, hardware):
    """Operon computed in float32, and NumPy in float64 matches only 1,984 of its formulas."""
    stored = np.load(corpus / "populations" / f"{dialect}.npz")
    population = px.Population(stored["text"].item().decode().splitlines(), dialect=dialect)
    result = px.evaluate(population, stored["X"], device=hardware)
    assert np.isclose(result, stored["pred"], rtol).all(axis=1).sum() >= least
    again = px.evaluate(population.to_text(), stored["X"], dialect=dialect, device=hardware)
    np.testing.assert_array_equal(again, result)


def by_numpy(text, dialect, columns):
    """The corpus's formulas are also Python, once every number is a NumPy one."""
    text = re.sub(r"(?<![\w.])(\d[\d.]*(e-?\d+)?)", r"number(\1)", text.replace("^", "**"))
    others = {"number": np.float64, "neg": np.negative, "Abs": abs, "oo": np.inf, "zoo": nan}
    with np.errstate(all="ignore"):
        return eval(text, vars(np) | others | EXPECTED[dialect] | columns) + np.zeros(20)


def test_pysr_halls_of_fame(corpus, hardware):
    files = sorted((corpus / "pysr").glob("*.csv"))
    texts = [row["Equation"] for f in files for row in csv.DictReader(f.read_text().splitlines())]
    names = sorted(set(re.findall(r"\b[A-Za-z]\w*\b(?!\()", " ".join(texts))))
    columns = dict(
        zip(names, np.random.default_rng(0).uniform(0.5, 2, (len(names), 20)), strict=True)
    )
    expected, nudged = (
        np.array([by_numpy(t, "pysr", {n: x * factor for n, x in columns.items()}) for t in texts])
        for factor in (1, 1 + 1e-15)
    )
    # Some take the tangent of a huge number, where NumPy's own last digit decides the value.
    stable = np.isclose(expected, nudged, 1e-9, 0, equal_nan=True)
    assert stable.mean() > 0.98
    assert np.isfinite(expected).mean() > 0.7
    result = px.evaluate(texts, columns, dialect="pysr", device=hardware)
    assert_allclose(result[stable], expected[stable], 1e-6)


def test_esr_equations(corpus, hardware):
    texts = (corpus / "esr_unique_equations_5.txt").read_text().splitlines()
    params, x = {"a0": np.float64(-1.3), "a1": np.float64(0.7), "a2": 2}, np.linspace(-1.4, 1.5, 20)
    with pytest.raises(px.PtxExprError, match="formula 261: "):
        px.Population(texts, dialect="esr")
    population = px.Population(texts, dialect="esr", errors="nan")
    assert list(population.errors) == [261]
    texts[261] = "nan"
    expected = [by_numpy(text, "esr", params | {"x": x}) for text in texts]
    assert_allclose(
        px.evaluate(population, x, params=params, device=hardware), expected, 1e-9, 1e-14
    )
