"""Other tools' operators, against their definitions in NumPy and against their own predictions."""

import builtins
import csv
import math
import operator
import re

import mpmath as mp
import numpy as np
import pytest
import sympy
from numpy import abs, log, nan, sqrt, where
from numpy.testing import assert_allclose
from scipy import special

import ptxexpr as px
from ptxexpr.frontend.dialects import DIALECTS, PLAIN
from ptxexpr.frontend.macros import MAX_OPERATORS
from ptxexpr.frontend.text.diagnostics import unknown_function_hint
from ptxexpr.frontend.text.reader import parse
from ptxexpr.ir.program import LITERAL, MACRO

EDGES = [0, -0.0, 1e-10, -1e-10, 1e-9, 5e-4, 0.001, -0.0011, 0.5, -0.5, 1, -1, 2.5, -3, 3.5, nan]


def guarded(x):
    return where(abs(x) <= 1e-9, np.copysign(1e-9, x), x)


def on_bits(function):
    return np.vectorize(
        lambda a, b: function(int(a), int(b)) if {a, b} <= {0, 1} else nan, otypes=[float]
    )


PYTHONS = {"min": np.vectorize(min), "max": np.vectorize(max)}
EXPECTED = {
    "gplearn": {
        "div": lambda a, b: where(abs(b) > 0.001, a / b, 1),
        "inv": lambda x: where(abs(x) > 0.001, 1 / x, 0),
        "log": lambda x: where(abs(x) > 0.001, log(abs(x)), 0),
        "sqrt": lambda x: sqrt(abs(x)),
        "sig": special.expit,
    },
    "deap": {
        "protectedDiv": lambda a, b: where(b == 0, 1, a / b),
        "if_then_else": where,
        "and_": on_bits(operator.and_),
        "or_": on_bits(operator.or_),
        "xor": on_bits(operator.xor),
        **PYTHONS,
    },
    "operon": {
        "aq": lambda a, b: a / np.hypot(1, b),
        "logabs": lambda x: log(abs(x)),
        "sqrtabs": lambda x: sqrt(abs(x)),
        "powabs": lambda a, b: abs(a) ** b,
        "square": np.square,
        "min": lambda a, b: where(np.isnan(b), a, np.minimum(a, b)),
        "max": lambda a, b: where(np.isnan(b), a, np.maximum(a, b)),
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
        "log1p_abs": lambda x: np.log1p(abs(x)),
        "acosh_abs": lambda x: np.log1p(abs(x) + sqrt(x * x + 2 * abs(x))),
        "sinc": np.vectorize(lambda x: float(mp.sincpi(x))),
        "clamp": lambda a, b, c: np.select([a > c, a < b], [c, b], a),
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
        "log10_abs": lambda x: np.log10(abs(x)),
        "tenexp": special.exp10,
    },
}


@pytest.mark.parametrize("dialect", EXPECTED)
def test_every_operator_at_its_edges(dialect, evaluate):
    a, b = (each.ravel() for each in np.meshgrid(EDGES, EDGES))
    columns = {"a": a, "b": b, "c": a + 7, "x": a}
    signatures = DIALECTS[dialect].signatures
    assert [name for name, *_ in signatures] == list(EXPECTED[dialect])
    texts = [
        re.sub(r"^(and|or|not)\b", lambda m: m[1].title(), t) for t in DIALECTS[dialect].definitions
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
        ("esr", "sqrt_abs(-2*x) + log_abs(-x) + pow_abs(-x, 3) + tenexp(x)", 110 + log(2)),
        ("pysr", "-1.5 ^ x0", 2.25),
        ("pysr", "x0 - -3 ^ x0", -7),
        ("pysr", "x0 - 1.5 ^ x0", -0.25),
        ("pysr", "x0 -1.5 ^ x0", -0.25),
        ("pysr", "x0 ^ -1.0 ^ x0", 2),
        ("pysr", "-1.5**x0", -2.25),
        ("pysr", "-(1.5 ^ x0)", -2.25),
        ("pysr", "-x0 ^ 2", -4),
        ("plain", "-1.5 ^ x0", -2.25),
        ("pysr", "x₀ - x₁ + x0", 4),
        ("pysr", "muladd(x0, x0, 0.25) + max(x0, x1, 3.0)", 7.25),
        ("pysr", "clamp(x1, 3.0, 1.0) + 10*clamp(x0, 3.0, 1.0)", 13),  # as Julia gives
        ("pysr", "sinc(Inf) + sinc(1e300) + sinc(x0)", 0),
        ("operon", "max(X2, log(-X1), 1.0) + fmin(X1, log(-X1))", 3),
        ("operon", "max(log(-X1), X1)", nan),
        ("evogp", "((x0 max -3.00) − (x1 min (x0 * -1.50)))", 5),
        ("evogp", "x0 + 1 min 2*x0", 3),
        ("evogp", "(max(x0, 5) max min(x0, x1))", 5),
        ("deap", "maximum(ARG0, nan)", nan),
        ("deap", "sub(np.float64(-0.5), mul(np.int64(3), ARG0))", -6.5),
    ],
)
def test_signs_and_column_names(dialect, text, expected):
    assert_allclose(px.evaluate(text, [[2.0, 0.0]], dialect=dialect, device="cpu"), [expected])
    again = px.Population([text], dialect=dialect).to_text(0)
    assert_allclose(px.evaluate(again, [[2.0, 0.0]], dialect=dialect, device="cpu"), [expected])


def test_a_signed_base_is_one_constant():
    population = px.Population(["-1.5 ^ x0"], dialect="pysr", parameters="constants")
    assert population.constants.tolist() == [[-1.5]]


def test_the_words_of_a_notation_can_still_be_columns():
    data = {"max": [1.0], "min": [3.0], "np": [4.0], "float64": [5.0]}
    assert px.evaluate("(max max min) + max(max, 0)", data, dialect="evogp", device="cpu") == 4
    assert px.evaluate("np*float64", data, dialect="deap", device="cpu") == 20


@pytest.mark.parametrize(
    ("dialect", "text", "message"),
    [
        ("plain", "(x0 max x1)", "give dialect='evogp'"),
        ("evogp", "(x0 pow x1)", "expected an operator"),
        ("evogp", "x0 max", "ends too early"),
        ("plain", "np.float64(1.5)", "unsupported function 'np."),
        ("deap", "np.int64(ARG0)", "unsupported function 'np."),
        ("deap", "np.int64(1/2)", "unsupported function 'np."),
        ("deap", "np.float64(", "unsupported function 'np."),
    ],
)
def test_a_notation_reaches_no_further_than_its_tool(dialect, text, message):
    with pytest.raises(px.PtxExprError, match=message):
        px.Population([text], dialect=dialect)


def test_a_custom_operator_wins_over_another_name():
    own = px.Dialect({"truediv(a, b)": "a + b", "max(a, b)": "a*b"}, base="deap")
    texts = ["truediv(ARG0, 3)", "maximum(ARG0, 3)", "divide(ARG0, 4)"]
    assert px.evaluate(texts, [[2.0]], dialect=own, device="cpu").tolist() == [[5], [6], [0.5]]


def test_the_slope_of_pysrs_sinc(place):
    x = np.array([0, 1e-9, -1e-3, 0.3, 0.5, 0.5000001, -1, 1.5, 2, -2.5, 1000.25])
    slopes = px.jacobian("sinc(x0)", x[:, None], wrt="variables", dialect="pysr", device=place)
    with mp.workdps(50):
        expected = [float(mp.diff(mp.sincpi, mp.mpf(each))) for each in x]
    assert_allclose(slopes[:, 0], expected, 1e-13, 1e-30)


def test_every_dialect_has_codes_left_for_custom_operators():
    assert MACRO + max(len(each.definitions) for each in DIALECTS.values()) + MAX_OPERATORS < 255


@pytest.mark.parametrize(
    ("module", "unary", "binary", "numbers"),
    [
        (operator, "not_", "and_ or_ xor", [0, 1]),
        (operator, "neg pos abs", "add sub mul truediv floordiv mod lt ge eq", [-1.5, 0.25, 3.0]),
        (builtins, "abs", "min max", [-1.5, 3.0, nan]),
        (
            np,
            "negative positive absolute logical_not",
            "subtract multiply divide floor_divide minimum maximum logical_and logical_or "
            "logical_xor equal not_equal less less_equal greater greater_equal",
            [-1.5, 0.0, 3.0, nan],
        ),
    ],
)
def test_what_deap_prints_has_the_value_that_deap_computes(module, unary, binary, numbers):
    gp = pytest.importorskip("deap.gp")
    pset = gp.PrimitiveSet("main", 2)
    for arity, names in enumerate([unary, binary], 1):
        for name in names.split():
            pset.addPrimitive(getattr(module, name), arity)
    trees = [
        gp.PrimitiveTree([f, *pset.terminals[object][: f.arity]]) for f in pset.primitives[object]
    ]
    rows = [(a, b) for a in numbers for b in numbers]
    with np.errstate(all="ignore"):
        expected = [[float(gp.compile(tree, pset)(*row)) for row in rows] for tree in trees]
    assert_allclose(
        px.evaluate(list(map(str, trees)), rows, dialect="deap", device="cpu"), expected
    )
    constant = gp.PrimitiveTree([gp.Terminal(np.float64(-0.25), False, object)])
    assert px.evaluate(str(constant), rows[:1], dialect="deap", device="cpu") == -0.25


def test_what_operon_prints_has_the_value_that_operon_computes():
    operon = pytest.importorskip("pyoperon")
    table = np.array([each.ravel() for each in np.meshgrid(*[[0, 0.5, -2, 1, 3, nan]] * 2)], "f4").T
    data, leaves = operon.Dataset(table), []
    for variable in sorted(data.Variables, key=lambda variable: -variable.Index):
        leaves.append(operon.Node(operon.NodeType.Variable))
        leaves[-1].HashValue, leaves[-1].Value = variable.Hash, -0.5
    for name, kind in operon.NodeType.__members__.items():
        if name not in ("Dyn", "Constant", "Variable"):
            node = operon.Node(kind)
            tree = operon.Tree([*leaves[-node.Arity :], node]).UpdateNodes()
            text = operon.InfixFormatter.Format(tree, data, 3)
            expected = operon.Evaluate(tree, data, operon.Range(0, len(table)))
            result = px.evaluate(text, table, dialect="operon", device="cpu")
            signless = [where(np.isinf(each), np.inf, each) for each in (result, expected)]
            assert_allclose(*signless, 1e-4, 1e-6, err_msg=text)  # its (-0) ^ -1 is +inf


def suggestion(name, dialect=PLAIN):
    match = re.search(r"did you mean '(\w+)'", unknown_function_hint(name, dialect))
    return match and match[1]


SLIPS = (
    "sinn:sin SIN:sin sine:sin sqtr:sqrt tnah:tanh coss:cos flor:floor gama:gamma log_10:log10 "
    "arc_sinh:arcsinh arcsinhh:arcsinh sechh:sech Heavyside:heaviside piecewise:Piecewise "
    "Picewise:Piecewise Fixed:fixed log_gamma:loggamma"
)
# PyTorch's pointwise functions that NumPy and SciPy do not name, and other near misses.
OTHERS = (
    "addcdiv addcmul addmm addr amax amin clamp clamp_max clamp_min elu gelu hardtanh igamma "
    "igammac lerp logsigmoid mish mm mv mvlgamma relu relu6 rsqrt rsub selu sigmoid silu softmin "
    "softplus softsign tanhshrink sqr cosc sinhc tanc sinpi sind arcsinc asinc log3 log100 exp22"
)
# The names of those libraries that are one of our functions under another spelling.
SAME = {
    "absolute": "abs",
    "divide": "div",
    "true_divide": "div",
    "floor_divide": "floordiv",
    "multiply": "mul",
    "negative": "neg",
    "subtract": "sub",
    "piecewise": "Piecewise",
    "and_": "and",
    "or_": "or",
    "not_": "not",
}


def test_a_slip_gets_its_function():
    expected = dict(pair.split(":") for pair in SLIPS.split())
    assert {name: suggestion(name) for name in expected} == expected
    assert suggestion("protected_div", DIALECTS["deap"]) == "protectedDiv"


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=str)
def test_no_function_is_offered_for_another(dialect):
    modules = np, math, special, sympy, mp, operator, builtins
    names = {name for module in modules for name, f in vars(module).items() if callable(f)}
    lacking = {name for name in names if name[0] != "_"}.union(OTHERS.split())
    lacking -= {*dialect.functions, "Piecewise"}
    assert len(lacking) > 1500
    offered = {name: meant for name in lacking if (meant := suggestion(name, dialect))}
    assert {name: meant for name, meant in offered.items() if SAME.get(name) != meant} == {}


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
