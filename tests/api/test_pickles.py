"""A damaged pickle is an error: never a crash, and never other values."""

import pickle
import pickletools

import numpy as np
import pytest

import ptxexpr as px
from tests.conftest import ROOT, python

# In a process of its own, as a failure may be a crash. The loops run natively, with no checks.
FLIPS = """
import pickle, numpy as np, ptxexpr as px
px.Population(["x0 + 1"] * 40000)
X, dialect = np.arange(1.0, 7).reshape(3, 2), px.Dialect({"f(x)": "x*2.5"})
data = px.Dataset(X, X[:, 0], [1, 2, 3], device="cpu")
population = px.Population(["f(x0)*1.5 + sin(x1)", "pi/x0"], dialect=dialect)
for value, use in (
    (population, lambda x: px.evaluate(x, data)),
    (px.compile("x0*1.5", device="cpu"), lambda x: x(X)),
    (dialect, lambda x: px.evaluate("f(x0)", data, dialect=x)),
    (data, lambda x: px.score("x1", x)),
    (px.fit(["1.5*x1"], data), lambda x: [x.loss, x.params[0], px.score(x.population, data)]),
):
    stored, expected, refused = pickle.dumps(value), use(value), 0
    for at in range(len(stored)):
        damaged = stored[:at] + bytes([stored[at] ^ 1 << at % 8]) + stored[at + 1 :]
        try:
            found = use(pickle.loads(damaged))
        except Exception:
            refused += 1
        else:
            assert np.array_equal(found, expected), (value, at)
    assert refused > 0.95 * len(stored), value
"""


def test_a_flipped_bit_anywhere():
    done = python("-c", FLIPS)
    assert done.returncode == 0, done.stderr


def format_1_state(name):
    """The state that a pickle of the release holds, which has no checksum."""

    class Plain:
        def __setstate__(self, state):
            self.state = state

    class Reader(pickle.Unpickler):
        def find_class(self, module, kind):
            return Plain if module.startswith("ptxexpr") else super().find_class(module, kind)

    with (ROOT / "tests" / "format1" / f"{name}.pickle").open("rb") as file:
        return Reader(file).load().state


@pytest.mark.parametrize(
    ("field", "place", "value"),
    [
        ("operands", (2, 0), 2),
        ("operands", (2, 1), -1),
        ("operands", (0, 2), 1000),
        ("nodes", 0, 200),
        ("values", 0, 50),
        ("values", 0, 0.5),
        ("values", 0, np.nan),
        ("starts", 0, 1),
        ("starts", 1, 0),
        ("starts", 1, 2**62),
        ("starts", -1, 10**6),
        ("operators", 0, "times"),
        ("constants", 0, "x0"),
    ],
)
def test_the_ir_of_format_1_is_verified(field, place, value):
    state = format_1_state("population-text")
    damaged = state["formulas"][field] = state["formulas"][field].copy()
    px.Population.__new__(px.Population).__setstate__(format_1_state("population-text"))
    damaged[place] = value
    with pytest.raises(px.PtxExprError, match="damaged"):
        px.Population.__new__(px.Population).__setstate__(state)


def test_other_parts_of_format_1_are_verified():
    data, dialect = format_1_state("dataset-array"), format_1_state("dialect")
    data["targets"] = data["targets"][0][:-1], None
    dialect["custom"][0][1]["names"] = tuple("abcd")
    for kind, state in (px.Dataset, data), (px.Dialect, dialect):
        with pytest.raises(px.PtxExprError, match="damaged"):
            kind.__new__(kind).__setstate__(state)


def test_the_gplearn_program_has_a_checksum():
    model = pickle.loads((ROOT / "tests" / "format1" / "gplearn-fitted.pickle").read_bytes())
    state = pickle.loads(pickle.dumps(model.__getstate__()))
    state["_program"].program[-1] ^= 1
    with pytest.raises(px.PtxExprError, match="checksum"):
        model.__setstate__(state)


def test_pickles_name_no_module_that_may_move():
    data = px.Dataset(np.ones(2), np.ones(2), device="cpu")
    stored = pickle.dumps([data, px.compile("x"), px.Dialect({}), px.fit("1.5*x", data)])
    assert "ptxexpr" in (argument for _, argument, _ in pickletools.genops(stored))
    assert b"ptxexpr." not in stored
