"""The parser. Expected values are Python's own arithmetic at x = 2, y = 3."""

import math

import numpy as np
import pytest

import ptxexpr as px
from ptxexpr.frontend.text import lexer
from ptxexpr.ops.registry import OPS
from ptxexpr.util.tuning import TUNING
from tests.reference import REFERENCES, expect, with_orders

pytestmark = pytest.mark.usefixtures("loops_run_by")
x, y = 2.0, 3.0


def value(text, **columns):
    data = {name: np.array([v]) for name, v in ({"x": x, "y": y} | columns).items()}
    return px.evaluate(text, data, device="cpu").item()


# fmt: off
READINGS = {
    "x - y - 1": -2, "x / y / 2": x / y / 2, "x + y*4": 14, "(x + y)*4": 20, "x*y % 4": 2,
    "7 // x": 3, "-7 % y": 2, "1 // 0.1": 1 // 0.1,
    "x^y^2": 512, "x**y**2": 512, "-x**2": -4, "(-x)**2": 4, "x**-1": 0.5, "x^-1*y": 1.5,
    "x^-y^2": 2**-9, "2*-x": -4, "- -5": 5, "x - -5.67": 7.67, "+x + +y": 5, "-x*-y": 6,
    "1.E2": 100, "1e+2": 100, ".5e1": 5, "5.": 5, "1E-2": 0.01, "007": 7, "1e−2": 0.01,
    "1" + "0" * 30: 1e30, "1e999": math.inf, "0.1": 0.1,
    "x − y": -1, "x × y": 6, "x·y": 6, "x ÷ y": x / y, "x²": 4, "-x²": -4, "x⁻¹": 0.5,
    "x¹⁰": 1024, "(x + 1)²*y": 27, "2^x²": 16, "sin(x)²": math.sin(x) ** 2, "√(x + 2)*y": 6,
    "x ≤ y": 1, "x ≥ y": 0, "x ≠ y": 1, "2*π": math.tau, "-∞": -math.inf,
    "x +\n  y": 5, "x +\r\n\ty\n": 5, "x \\\n + y": 5, "\ufeffx\u00a0+\u200b y": 5,
    "ln(y)": math.log(3), "log(8, x)": 3, "arcsin(1/x)": math.asin(0.5), "abs(x - y)": 1,
    "min(y, 5, x)": 2, "Max(x, y, -1)": 3, "sin (x)": math.sin(2), "exp[-x]": math.exp(-2),
    "[x + y]*2": 10, "Heaviside(0)": 0.5, "heaviside(x - 2, y)": 3,
    "x < y": 1, "1 < x < y": 1, "y > x > 1": 1, "1 < y < x": 0, "y < x < 5": 0, "0 < 1 < x <= 2": 1,
    "(y > x) > 1": 0, "x + 1 == y": 1, "x > 1 & y > 5": 0, "(x > 1) | (y > 5)": 1,
    "x > 5 and y > 5 or x > 1": 1, "x > 1 or y > 1 and y > 5": 1, "not x > y": 1, "~(x > 1)": 0,
    "!(x > 5) && y > 1": 1, "Xor(x > 1, y > 1, True)": 1, "ITE(x > y, x, y)": 3,
    "Piecewise((1, x > y), (x*y, x < y), (7, True))": 6,
    "2*Piecewise((Piecewise((x, y < 0), (y, True)), max(x, y) > 0)) + 1": 7,
    "E": math.e, "pi": math.pi, "oo": math.inf, "GoldenRatio": (1 + 5**0.5) / 2,
    "floor(log(1000, 10))": 3, "y*(not x) + 1": 1, "x > 1 and not not y": 1,
    "10^-2 == 0.01": 1, "x/0": math.inf, "-x/0": -math.inf, "1/0": math.inf, "cbrt(-8)": -2,
}
# fmt: on


@pytest.mark.parametrize("text", READINGS)
def test_reading(text):
    assert value(text) == pytest.approx(READINGS[text], rel=1e-15, abs=0)


@pytest.mark.parametrize(
    "text", ["zoo", "nan", "log(-2)", "0/0", "(-inf)^0.5", "Piecewise((1, x > y))"]
)
def test_not_a_number(text):
    assert math.isnan(value(text))


@pytest.mark.parametrize("text", ["z - z", "z*0", "z/z", "0*z + 1"])
def test_nothing_is_simplified_away(text):
    assert math.isnan(value(text, z=math.inf))


@pytest.mark.parametrize(
    "name",
    ["E", "I", "pi", "oo", "gamma", "lambda", "sin", "if", "θ", "x₁", "ẋ", "x\u0304", "速度"],
)
def test_a_column_wins_over_any_other_meaning(name):
    assert value(f"2*{name} + {name}**x", **{name: 5.0}) == 35


def test_a_call_is_a_function_even_beside_a_column_of_its_name():
    assert value("gamma*gamma(gamma)", gamma=4.0) == 24


def test_one_formula_follows_the_data_that_it_is_given():
    f, one = px.compile("E*x", device="cpu"), np.ones(1)
    assert [f({"x": one}), f({"x": one, "E": 5 * one}), f({"x": one})] == [math.e, 5, math.e]
    assert f({"x": one}, params={"E": 7}) == 7


def test_backticks_quote_any_name():
    assert value("`flow (m/s)`² + `and`", **{"flow (m/s)": 4.0, "and": 1.0}) == 17
    with pytest.raises(px.PtxExprError, match="'pi'"):
        value("`pi`")


@pytest.mark.parametrize(
    ("spelling", "op"),
    [(s, op) for op in OPS for s in op.spellings if s not in ("and", "or")],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_every_spelling(spelling, op):
    columns = np.array([[0.25, 1.5, -2.5], [3, 1.5, 0], [7, 8, 9]])[: op.arity]
    columns = with_orders(op.name, columns)
    result = px.evaluate(f"{spelling}({', '.join(f'x{i}' for i in range(op.arity))})", columns.T)
    np.testing.assert_allclose(result, expect(REFERENCES[op.name], columns).nearest, rtol=1e-14)


# The text, with ‸ before the character that the caret must point to, and part of the message.
MISTAKES = {
    "‸": "is empty",
    "x +‸": "ends too early",
    "x + ‸* y": "expected a number",
    "x ‸y": "write \\* for a product",
    "2‸x": "write \\* for a product",
    "2‸(x + 1)": "write \\* for a product",
    "(x)‸(y)": "write \\* for a product",
    "1.2‸.3": "expected an operator",
    "‸x(y + 1)": "unsupported function 'x'",
    "x + ‸sinn(x)": "unsupported function 'sinn'; did you mean 'sin",
    "‸hankel1(0, x)": "unsupported function 'hankel1'",
    "sin‸(x": "never closed",
    "x‸)": "closes nothing",
    "(x‸]": "expected '\\)'",
    "sin(‸)": "expected a number",
    "max(x, ‸)": "expected a number",
    "‸sin(x, y)": "sin takes 1 argument, not 2",
    "‸atan2(x)": "takes 2 arguments, not 1",
    "‸max(x)": "2 or more",
    "‸log(x, 2, 3)": "1 or 2",
    "1‸,5*x": "decimal mark",
    "max(x, (1‸,5))": "comma outside a call",
    "y ‸= x": "write ==",
    "os‸.system(x)": "the libraries are",
    "x if y‸": "expected 'else'",
    "sin(x if y‸) else 1": "expected 'else'",
    "max(x if y‸, 1)": "expected 'else'",
    "x ‸else y": "has no 'if'",
    "x if y else 1 ‸else 2": "has no 'if'",
    "(x)‸[1]": "write \\* for a product",
    "x[1]‸[2]": "write \\* for a product",
    "x ‸$ y": "unexpected '\\$'",
    "x‸½": "vulgar fraction",
    "x + ‸٣": "digit three",
    "x‸!": "expected an operator",
    "x + ‸`y": "never closed",
    "Piecewise(‸x, y)": "takes pairs",
    "Piecewise(‸(x), (y, True))": "value, condition",
    "Piecewise(‸(x, y, 1))": "value, condition",
    "Piecewise((x, y) ‸+ 1)": "after a branch",
    "‸__import__('os').system('true')": "unsupported function",
    "y*‸not(x) + 1": "write Not",
    "x³‸⁺¹": "one whole number",
    "e‸ˣ": "modifier letter small x",
    "x‸; y": "unexpected ';'",
    "x + ‸\0": "unexpected",
}


@pytest.mark.parametrize("marked", MISTAKES)
def test_mistake(marked):
    with pytest.raises(px.PtxExprError, match=MISTAKES[marked]) as caught:
        px.compile(marked.replace("‸", ""))
    assert isinstance(caught.value, ValueError)
    assert str(caught.value).splitlines()[-1] == " " * (4 + marked.index("‸")) + "^"


def test_a_mistake_in_a_long_formula_shows_only_its_surroundings():
    with pytest.raises(px.PtxExprError) as caught:
        px.compile("x +\n" + "x + " * 1000 + "?" + " + x" * 1000)
    first, shown, caret = str(caught.value).splitlines()
    assert first.startswith("line 2, column 4001:")
    assert len(shown) < 100
    assert shown[caret.index("^")] == "?"


def test_any_text_either_parses_or_gets_our_error():
    rng = np.random.default_rng(0)
    pieces = [*"xy12()[],+-*/^<>=!&|~.e` ²√", "sin(", "max(", "Piecewise((", "not ", "))", "**"]
    parsed = 0
    for _ in range(20_000):
        try:
            px.compile("".join(rng.choice(pieces, rng.integers(1, 8))))
            parsed += 1
        except px.PtxExprError:
            pass
    assert 100 < parsed < 19_000


def read_on(threads, texts, monkeypatch, **options):
    """Read the texts in as many ranges as a host with so many threads would."""
    monkeypatch.setattr(TUNING, "nodes_per_thread", 1)
    monkeypatch.setattr("ptxexpr.ir.program.thread_count", lambda: threads)
    return px.Population(texts, **options)


# Halfway cases and their neighbours, the ends of the range, and exponents that no integer holds.
HARD_NUMBERS = [
    *("9007199254740993.", "9007199254740993." + "0" * 800 + "1", "1e23", "8.41e21", "0.3"),
    *("2.2250738585072011e-308", "2.4703282292062327e-324", "2.4703282292062328e-324"),
    *("1.7976931348623158e308", "1.7976931348623159e308", "0." + "0" * 400 + "1e401"),
    *("1e" + "9" * 30, "1e-" + "9" * 30, "0e" + "9" * 30, "1e" + "0" * 30 + "2", "00.50E+01"),
]


@pytest.mark.parametrize("threads", [1, 5])
def test_numbers_are_rounded_as_python_rounds_them(threads, monkeypatch):
    doubles = np.random.default_rng(0).integers(0x7FF << 52, size=200).view(float).tolist()
    texts = [*HARD_NUMBERS, *map(repr, doubles), *(f"{each:.19e}" for each in doubles)]
    population = read_on(threads, texts, monkeypatch, parameters="constants")
    assert population.constants[:, 0].tolist() == list(map(float, texts))


@pytest.mark.parametrize("threads", [2, 7, 1000])
def test_threads_read_what_one_reads(threads, monkeypatch):
    mistakes = [marked.replace("‸", "") for marked in MISTAKES]
    notes = ["y == 2*x", "eq(y == x, 1)", "gamma[3]", "`pi`*pi", "`E`", "2*E", "b + unused +"]
    texts = np.random.default_rng(threads).permutation([*READINGS, *mistakes, *notes]).tolist()
    one, many = (read_on(n, texts, monkeypatch, errors="nan") for n in (1, threads))
    assert many.errors == one.errors and len(one.errors) == len(mistakes) + 1
    ours, theirs = (each._formulas.source._replace(errors={}) for each in (many, one))
    assert ours == theirs and len(ours.notes) == 5  # three equations, exp[-x] and gamma[3]


def test_each_thread_s_names_and_numbers_reach_their_own_formulas(monkeypatch):
    texts = [f"{i}.5*v{i % 7} - `v{i % 3}` + pi" for i in range(40)]
    data = {f"v{k}": np.array([k + 2.0]) for k in range(7)}
    found = px.evaluate(read_on(6, texts, monkeypatch), data, device="cpu")
    expected = [(i + 0.5) * (i % 7 + 2) - (i % 3 + 2) + math.pi for i in range(40)]
    assert found[:, 0].tolist() == expected


def test_the_limit_on_lexemes_is_for_all_threads_together(monkeypatch):
    monkeypatch.setattr(lexer, "_MAX_LEXEMES", 11)
    same = ["+".join("abcdefghij")] * 4
    assert read_on(4, same, monkeypatch).sizes.tolist() == [19] * 4
    with pytest.raises(px.PtxExprError, match="limit of 100,000 names"):
        read_on(4, [*same, "k"], monkeypatch)
