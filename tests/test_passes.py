"""Folding, sharing, scheduling and bytecode, seen through the IR's printed form."""

import numpy as np
import pytest

import ptxexpr as px
from ptxexpr.passes.assemble import assemble
from ptxexpr.passes.resolve import Role
from tests.conftest import simplified

pytestmark = pytest.mark.usefixtures("loops_run_by")


def operators(text):
    words = [line.split()[2] for line in str(simplified(text)).splitlines()]
    return [word for word in words if word.isalpha() and word != "variable"]


def test_constants_fold():
    assert str(simplified("x*(sqrt(16) + 2*3)")) == "%0 = variable 'x'\n%1 = 10.0\n%2 = mul %0, %1"


def test_constants_fold_in_float64_whatever_the_dtype():
    assert px.evaluate("x*(1e60/1e59)", np.ones(1, np.float32), device="cpu") == 10


def test_equal_subexpressions_are_shared():
    assert operators("sin(x*y)/sin(y*x) + sin(x*y)") == ["mul", "sin", "div", "add"]
    assert operators("(x - y)*(y - x)") == ["sub", "sub", "mul"]


def test_the_two_zeros_are_not_shared():
    assert px.evaluate("x/0 - x/-0", np.ones(1), device="cpu") == np.inf


def test_a_branch_that_is_never_taken_goes():
    assert operators("Piecewise((sin(x), 1 > 2), (cos(x), 2 > 1))") == ["cos"]


@pytest.mark.parametrize(
    "text", ["x*1", "-1*x", "x/-1", "x/4", "x/3", "x + -y", "-x + y", "- -x", "x + 0", "x/2**-140"]
)
def test_rewrites_change_no_bits(text, dtype):
    info = np.finfo(dtype)
    values = np.array([0, -0.0, info.smallest_subnormal * 7, info.max, -0.1, 5, np.inf], dtype)
    x, y = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        expected = eval(text, {"x": x, "y": y})
    result = px.evaluate(text, {"x": x, "y": y}, device="cpu")
    np.testing.assert_array_equal(result, expected)
    numbers = ~np.isnan(expected)
    assert result[numbers].tobytes() == expected[numbers].tobytes()


def test_a_program_carries_many_formulas():
    plan = px.Population(["E*(1 + 1)", "E**x"])._formulas.plan((Role.CONSTANT, Role.PARAMETER))
    assert str(plan.program) == f"%0 = {2 * np.e!r}\n\n%0 = parameter 'x'\n%1 = exp %0"


def test_a_program_is_immutable():
    with pytest.raises(ValueError, match="read-only"):
        simplified("x + 1").nodes.values[0] = 2


def test_leaves_fuse_into_their_users_and_slots_are_reused():
    code = assemble(simplified("(2 - sin(x))*cos(y)/where(y, x*x, 3)"), places=[5, 7])
    assert str(code).splitlines() == [
        "store register; load column5",
        "sin acc",
        "sub 2.0, acc",
        "store register; load column7",
        "cos acc",
        "mul acc, register",
        "store register; mul column5, column5",
        "where column7, acc, 3.0",
        "div register, acc",
    ]


def test_depth_takes_no_slots():
    nested = "".join(f"sin(x{i}) - (" for i in range(500)) + "y" + ")" * 500
    assert assemble(simplified(nested)).slots == 0
