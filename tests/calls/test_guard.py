"""Ordinary rows end at the guard of a derivative's code, and the rest lose nothing by it."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ptxexpr as px
from ptxexpr.calls import derivatives
from ptxexpr.ir import bytecode
from ptxexpr.ir.bytecode import ACCUMULATOR, GLOBAL_SLOT, OPCODE_STRIDE, Form
from ptxexpr.ops.registry import CORE_OPS, SHORTHAND_OPS
from ptxexpr.passes.autodiff import Wrt
from ptxexpr.runtime import plan
from tests import limits


def head(form, kind=ACCUMULATOR):
    return (bytecode.SHORT + bytecode.FORMS.index(form)) * OPCODE_STRIDE + kind


@pytest.fixture
def shows_the_guard(monkeypatch):
    """Replace the code after a guard, so that it stores the guard as the first derivative."""
    encode, store = plan.encode, Form(bytecode.LOAD, (ACCUMULATOR,), GLOBAL_SLOT)

    def cut(*arguments):
        code, _ = encoding = encode(*arguments)
        for start, stop in code.spans:
            guards = code.words[start:stop, 0] == head(Form(bytecode.GUARD, (ACCUMULATOR,)))
            [after] = start + 1 + np.flatnonzero(guards)
            code.words[after] = head(store, GLOBAL_SLOT), 1
            code.words[after + 1] = bytecode.END * OPCODE_STRIDE, 0
        return encoding

    monkeypatch.setattr(plan, "encode", cut)


def jacobian(texts, table, place, names=limits.NAMES):
    population = px.Population(texts)
    return px.jacobian(population, table, variables=names, wrt="variables", device=place)


def assert_same_bits(found, expected, texts):
    same = (found == expected) & (np.signbit(found) == np.signbit(expected))
    same |= np.isnan(found) & np.isnan(expected)
    assert [texts[i] for i in np.flatnonzero(~same.all((1, 2)))] == []


def test_zeros_and_branches_are_ordinary(shows_the_guard, dtype, place):
    a, x = 1.5, np.linspace(-2, 2, 9, dtype=dtype)
    cases = {
        "sin(a*x*x)/(x + 3)": x * x * np.cos(a * x * x) / (x + 3),
        "x/(a + x**2)": -x / (a + x**2) ** 2,
        "exp(-(a*x)**2)": -2 * a * x**2 * np.exp(-((a * x) ** 2)),
        "where(x > 0, log(a*x), a)": np.where(x > 0, 1 / a, 1),
        "max(a*x, 1)": np.where(a * x > 1, x, 0),
    }
    found = px.jacobian(list(cases), {"x": x}, params={"a": a}, device=place)[..., 0]
    assert_allclose(found, list(cases.values()), rtol=1e-5, atol=1e-7)


def test_a_singular_row_fails_the_guard(shows_the_guard, dtype, place):
    info = np.finfo(dtype)
    x = np.array([3, info.tiny**0.51, 0, info.max**0.6, np.nan], dtype)
    passed = px.jacobian(["a*(x*x)", "a/x"], {"x": x}, params={"a": 2}, device=place)[..., 0]
    assert passed.tolist() == [[1, 0, 1, 0, 0], [1, 1, 0, 1, 0]]


@pytest.mark.parametrize("marks", [False, True])
def test_the_guard_changes_no_bit(marks, monkeypatch, dtype, place):
    trees, table = limits.sample(1, 400 if place == "cpu" else 60, 64, dtype)
    texts, results = list(map(limits.text, trees)), []
    for guarded in True, False:
        how = partial(Wrt, marks_constant_rows=marks, guarded=guarded)
        monkeypatch.setattr(derivatives, "Wrt", how)
        results.append(jacobian(texts, table, place))
    assert_same_bits(*results, texts)


def test_no_operator_hides_an_underflow_or_an_overflow(monkeypatch, dtype):
    info, texts = np.finfo(dtype), []
    for op in (*CORE_OPS, *SHORTHAND_OPS):
        for position in range(op.arity):
            for operand in "x", "x*x/u/u", "log(exp(x))", "a*x":
                operands = ["b", "u", "b"][: op.arity]
                operands[position] = operand
                texts.append(f"a*{op.spellings[-1]}({', '.join(operands)})/u")
    sizes = [0, 0.5, -1, 2e3, -2e3, info.tiny**0.55, info.max**0.9]
    grid = np.meshgrid([3], [0.7, 0, 1e4], sizes, [info.tiny**0.55, 2])
    table = np.stack(grid, -1).reshape(-1, 4).astype(dtype)
    found = jacobian(texts, table, "cpu", list("abxu"))
    monkeypatch.setattr(derivatives, "Wrt", partial(Wrt, guarded=False))
    assert_same_bits(found, jacobian(texts, table, "cpu", list("abxu")), texts)


@pytest.mark.parametrize("neighbour", [1, np.nan])
def test_a_row_that_passes_does_not_depend_on_its_neighbours(neighbour, place):
    """The code after the guard takes this difference for an underflow, and would give NaN."""
    data = {"x": np.float32([1e-40, neighbour]), "y": np.float32([1e-40, 0])}
    assert px.jacobian("max(x - y, a)", data, params={"a": 0}, device=place)[0] == 0.5


def test_a_literal_that_underflows_is_not_an_exact_zero(place):
    texts = ["a*1e-50*x*x", "a*(1e-25*1e-25)*x*x"]
    slopes = px.jacobian(texts, {"x": np.float32([1e18])}, params={"a": 1}, device=place).ravel()
    assert (np.isnan(slopes) | np.isclose(slopes, 1e-14, 1e-3, 0)).all()
