"""Wide, deep and huge formulas, and arrays beyond 32-bit indices."""

import gc
import tracemalloc
from functools import partial

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from ptxexpr.frontend.source import Source
from ptxexpr.ir.program import MAX_NAMES, MAX_NODES
from tests.conftest import lacking, simplified

x = sympy.Symbol("x")
X = np.linspace(0.1, 0.9, 37)


def integers(columns, dtype=np.float64):
    return np.random.default_rng(0).integers(-9, 9, (37, columns)).astype(dtype)


@pytest.mark.parametrize("columns", [32, 400, 1000])
def test_a_sum_of_many_columns(columns, dtype, evaluate):
    table, names = integers(columns, dtype), [f"x{i}" for i in range(columns)]
    assert_array_equal(evaluate(" + ".join(names), table), table.sum(axis=1))
    mapping = dict(zip(names, map(np.copy, table.T), strict=True))
    assert_array_equal(evaluate(sympy.Add(*sympy.symbols(names)), mapping), table.sum(axis=1))


def test_more_parameters_than_parameter_space_holds(evaluate):
    params = {f"k{i}": i for i in range(600)}
    assert_array_equal(evaluate(f"x*({' + '.join(params)})", X, params=params), X * sum(range(600)))


def test_ten_thousand_columns_all_alive_at_once(hardware):
    table, names = integers(10_000), [f"x{i}" for i in range(10_000)]
    formula = f"({' + '.join(names)}) * max({', '.join(names)})"
    assert_array_equal(px.evaluate(formula, table, device=hardware), table.sum(1) * table.max(1))


def test_an_expanded_polynomial_of_100_000_operations(hardware):
    symbols = sympy.symbols("x0:3")
    coefficients = np.random.default_rng(0).integers(1, 1000, (30, 30, 30))
    terms = [
        sympy.Mul(int(c), *(s**n for s, n in zip(symbols, powers, strict=True)), evaluate=False)
        for powers, c in np.ndenumerate(coefficients)
    ]
    table = np.random.default_rng(1).uniform(0.5, 1, (37, 3))
    result = px.compile(sympy.Add(*terms, evaluate=False), device=hardware)(table)
    assert_allclose(result, np.polynomial.polynomial.polyval3d(*table.T, coefficients), rtol=1e-12)


def test_deep_nesting(hardware):
    depth, expr, expected = 20_000, x, X
    for _ in range(depth):
        expr = sympy.Add(sympy.Mul(expr, x, evaluate=False), 1, evaluate=False)
        hash(expr)  # for sympy's own cache, which would otherwise recurse
        expected = expected * X + 1
    for formula in (
        expr,
        "(" * depth + "x" + "*x + 1)" * depth,
        "1 + x*(" * depth + "x" + ")" * depth,
    ):
        assert_array_equal(px.evaluate(formula, X, device=hardware), expected)
    assert_array_equal(px.evaluate("-" * depth + "x", X, device=hardware), X)


def test_heavy_sharing_costs_only_the_distinct_nodes(evaluate):
    expr, expected = x, X
    for _ in range(40):
        terms = sympy.sin(expr, evaluate=False), sympy.cos(expr, evaluate=False)
        expr, expected = sympy.Add(*terms, evaluate=False), np.sin(expected) + np.cos(expected)
    result = evaluate(expr, X)
    del expr, terms  # a failure must not try to print them
    assert_allclose(result, expected, rtol=1e-14)


def test_a_million_nodes(hardware):
    terms = 250_001
    formula = " + ".join(f"{i}*x" for i in range(terms))
    result = px.evaluate(formula, np.arange(5.0), device=hardware)
    assert_array_equal(result, np.arange(5.0) * sum(range(terms)))


def peak_bytes(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_each_unknown_name_is_reported_from_one_search(monkeypatch):
    searches, uses = [], Source.uses
    monkeypatch.setattr(Source, "uses", lambda *a, **k: searches.append(1) or uses(*a, **k))
    texts = [f"x + y{i}*z" for i in range(500)]
    errors = px.Population([*texts, "x"], variables=["x"], errors="nan").errors
    assert len(searches) == 1 and len(errors) == 500
    assert all(f"'y{i}' is in neither" in errors[i] for i in errors)


@pytest.mark.parametrize("params", [None, {"k": 2}])
def test_one_formulas_many_constants_pad_no_other(params, hardware):
    """A table of them would take 400 MB."""
    many = " + ".join(f"{i}.1*0.7*x" for i in range(2500))
    texts = ["(0.1 + 1000.3)*x" + "*k" * bool(params)] * 10_000 + [many]
    population = px.Population(texts, parameters="constants")
    data = px.Dataset({"x": X.astype("float32")}, X, device=hardware)
    px.score(population[-3000:], data, params=params)  # which compiles
    for function in px.score, px.evaluate:
        found, peak = peak_bytes(partial(function, population, data, params=params))
        assert peak < 40e6
        assert_array_equal(found[0], function(population[:1], data, params=params)[0])
        assert_array_equal(found[-1], function(population[-1], data)[0])
    assert_allclose(found[-1], X * 0.7 * (sum(range(2500)) + 250), rtol=1e-4)


def test_the_node_limit_counts_custom_operators_as_written_out():
    dialect = px.Dialect({"f(x)": " + ".join(["sin(x)"] * 250)})  # of 499 operators
    texts = ["+".join(["f(x0)"] * count) for count in (5000, 3)]
    with pytest.raises(px.PtxExprError, match=r"operators written out.*limit of 2,000,000 nodes"):
        px.compile(texts[0], dialect=dialect)
    population = px.Population(texts, dialect=dialect, errors="nan")
    assert_allclose(px.evaluate(population, X), [X * np.nan, 750 * np.sin(X)])
    codes = [[0] * 5000 + [px.VARIABLE]]
    with pytest.raises(px.PtxExprError, match="operators written out"):
        px.Population.from_prefix(codes, np.zeros((1, 5001)), [5001], ["f"], dialect=dialect)


@pytest.mark.parametrize(
    ("piece", "message"), [("x+", "2,000,000 nodes"), ("(", "brackets"), ("x?", "column 2")]
)
def test_a_huge_text_is_refused_from_its_beginning(piece, message):
    px.Population(["x + 1"] * 40_000)  # which compiles
    text = piece * (99_000_000 // len(piece))
    population, peak = peak_bytes(lambda: px.Population([text], errors="nan"))
    assert message in population.errors[0] and peak < 2.5 * len(text)


def test_a_long_text_of_few_nodes_is_read_whole():
    name = "a(" * 3_000_000
    assert px.evaluate(f"(x{' ' * 5_000_000}+ `{name}`)", {"x": [1], name: [2]}) == 3


def test_beyond_the_limits():
    with pytest.raises(px.PtxExprError, match="limit of 2,000,000 nodes"):
        px.compile("x+" * (MAX_NODES // 2 + 1) + "x")
    with pytest.raises(px.PtxExprError, match="limit of 2,000,000 nodes"):
        px.compile(sympy.Add._from_args([x] * (MAX_NODES + 1), is_commutative=True))
    with pytest.raises(px.PtxExprError, match="limit of 2,000,000 brackets"):
        px.compile("(" * (MAX_NODES + 1) + "x" + ")" * (MAX_NODES + 1))
    with pytest.raises(px.PtxExprError, match="limit of 100,000 names"):
        px.compile("+".join(f"x{i}" for i in range(MAX_NAMES + 1)))


def test_long_powers_cannot_swell_a_formula_without_bound():
    formula = " + ".join(f"(x + {i}e-7)^-511.5" for i in range(10_000))
    assert simplified(formula).size < 250_000
    expected = sum((1 + i * 1e-7) ** -511.5 for i in range(10_000))
    assert_allclose(px.evaluate(formula, [1.0], device="cpu"), expected, rtol=1e-12)


def test_a_formula_too_large_to_compile_is_refused_or_interpreted(emulator):
    formula = "sin(" * 1500 + "x" + ")" * 1500
    with pytest.raises(px.PtxExprError, match="engine='auto' will interpret it"):
        px.evaluate(formula, X, engine="compiled")
    expected = X
    for _ in range(1500):
        expected = np.sin(expected)
    assert_allclose(px.evaluate(formula, X), expected, rtol=1e-12)
    assert [program.entry for program in emulator.modules.values()] == ["interpreter"]


def test_values_alive_at_once_count_against_compiling(emulator):
    terms = [f"(x + {i})" for i in range(3000)]
    with pytest.raises(px.PtxExprError, match="engine='compiled'"):
        px.evaluate(f"({'+'.join(terms)})/({'*'.join(terms)})", X, engine="compiled")


def test_the_far_end_of_more_than_4_gib(hardware):
    # Only the pages that are touched take memory.
    column = np.zeros(2**30 + 2**20, np.float32)[:: 2**10]
    column[-1000:] = np.arange(1000)
    assert_array_equal(px.evaluate("x + 1", column, device=hardware)[-1000:], np.arange(1, 1001))


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["compiled", "interpreted"])
def test_more_than_2_to_the_31_elements(engine, cupy):
    rows = 2**31 + 2**20 + 3
    if cupy.cuda.Device().mem_info[0] < 18 * rows:
        lacking("needs 39 GB of free device memory")
    column = cupy.resize(cupy.arange(1_000_003, dtype="f4"), rows)

    def wrong_rows(result, expected):
        return int(cupy.count_nonzero(cupy.asarray(result) != expected))

    assert wrong_rows(px.evaluate("2*x", column, engine=engine), 2 * column) == 0
    assert wrong_rows(px.evaluate("2*x", column[::-1], engine=engine), 2 * column[::-1]) == 0
    a, b = column[: 2**11 + 1, None], column[: 2**20]
    assert wrong_rows(px.evaluate("a - b", {"a": a, "b": b}, engine=engine), a - b) == 0
    del column, a, b
    cupy.get_default_memory_pool().free_all_blocks()


def test_memory_is_flat_over_many_formulas():
    def held_after(rounds):
        for i in rounds:
            assert px.compile(f"x + {i}", device="cpu")(X)[0] == X[0] + i
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = held_after(range(600)), held_after(range(600, 1600))
    finally:
        tracemalloc.stop()
    assert after - before < 20_000
