"""Folding, sharing, scheduling and bytecode, seen through the IR's printed form."""

import mpmath
import numpy as np
import pytest

import ptxexpr as px
from ptxexpr.passes.bind_names import Resolver, Role
from ptxexpr.passes.pipeline import EncodeOptions, encode
from tests.conftest import simplified

pytestmark = pytest.mark.usefixtures("loops_run_by")


def operators(text):
    words = [line.split()[2] for line in str(simplified(text)).splitlines()]
    return [word for word in words if word.isalpha() and word != "variable"]


def assemble(program, places=None):
    names = program.variables
    resolver = Resolver(names, [Role.VARIABLE] * len(names))
    return encode(program, EncodeOptions(resolver, places or tuple(range(len(names))))).code


def test_constants_fold():
    assert str(simplified("x*(sqrt(16) + 2*3)")) == "%0 = variable 'x'\n%1 = 10.0\n%2 = mul %0, %1"


def test_constants_fold_in_float64_whatever_the_dtype():
    assert px.evaluate("x*(1e60/1e59)", np.ones(1, np.float32), device="cpu") == 10


@pytest.mark.parametrize("name", ["exp", "log", "sin", "cos"])
def test_the_common_functions_of_constants_are_correctly_rounded(name):
    rng = np.random.default_rng(0)
    sizes = [*range(1, 101), *rng.uniform(0, 10, 100), *(10 ** rng.uniform(-20, 2.8, 100))]
    sizes += [
        *(1 + rng.normal(size=50) * 2.0 ** -rng.integers(3, 50, 50)),
        *np.arange(1, 30) * np.pi / 2,
    ]
    sizes += {"exp": [], "log": [5e-324, 1e-310, 1.7e308]}.get(name, [1e6, 123456789012.0])
    numbers = [float(sign * size) for size in sizes for sign in (1, -1)[: 1 + (name != "log")]]
    folded = simplified(*(f"{name}({number!r})" for number in numbers)).nodes.values
    with mpmath.workprec(200):
        assert folded.tolist() == [float(getattr(mpmath, name)(number)) for number in numbers]


def test_constants_that_users_expect_to_be_exact():
    texts = ["exp(1) == E", "log(9, 3)", "exp(1)**x - exp(x)", "cos(0)", "1/sin(-0.0)", "log(1)"]
    texts += ["exp(-inf)", "exp(1000)", "log(0)", "log(inf)", "log(-1)", "sin(inf)", "exp(nan)"]
    expected = [1, 2, 0, 1, -np.inf, 0, 0, np.inf, -np.inf, np.inf, np.nan, np.nan, np.nan]
    np.testing.assert_array_equal(px.evaluate(texts, [700.0], device="cpu")[:, 0], expected)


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


def test_uncommon_powers_are_multiplied_out_among_common_ones():
    exponents = [2, -16, 17, 4.5, -5.5, 100, -511.5, 512, *range(18, 60)]
    text, x = " + ".join(f"(x + {i}/4096)**{e}" for i, e in enumerate(exponents)), 1.001
    assert "pow" not in operators(text)
    assert "\npow " not in str(assemble(px.Population([text])._formulas.source.program))
    expected = sum((x + i / 4096) ** e for i, e in enumerate(exponents))
    np.testing.assert_allclose(px.evaluate([text], [x], device="cpu"), [[expected]], 1e-14)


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
