"""Forests in EvoGP's layout, against NumPy; and against EvoGP itself where it is installed."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ptxexpr as px
from ptxexpr.backends.gpu.device_program import DeviceProgram
from ptxexpr.integrations.evogp import to_population
from tests.foreign import Foreign

X = np.random.default_rng(0).uniform(0.2, 2, (40, 3)).astype(np.float32) * [1, -1, 1]
A, B, C = X.T
# In EvoGP's order, on the first columns.
with np.errstate(all="ignore"):
    TERNARY = [np.where(A > 0, B, C)]
    BINARY = [A + B, A - B, A * B, A / B, A / B, A**B, A**B, A, B, *np.sign([B - A, A - B] * 2)]
    CURVES = [f(B) for f in (np.sin, np.cos, np.tan, np.sinh, np.cosh, np.tanh, np.log)]
    UNARY = [*CURVES, np.log(-B), np.exp(B), 1 / B, 1 / B, -B, -B, np.sqrt(B), np.sqrt(-B)]


def forest():
    """A tree for each function, then x2 - 2.5. Rubbish follows each, as in EvoGP."""
    values, types = np.full((30, 5), np.nan, np.float32), np.full((30, 5), 999, np.int16)
    sizes = np.full((30, 5), -7, np.int16)
    for tree, columns in enumerate([[0, 1, 2]] + [[0, 1]] * 13 + [[1]] * 15):
        size = sizes[tree, 0] = 1 + len(columns)
        values[tree, :size], types[tree, :size] = [tree, *columns], [size, *[0] * len(columns)]
    values[29, :3], types[29, :3], sizes[29, 0] = [2, 2, 2.5], [3, 0, 1], 3
    return values, types, sizes


def test_every_function_from_the_host_and_the_device(device):
    values, types, sizes = arrays = forest()
    whole = SimpleNamespace(
        output_len=1, batch_node_value=values, batch_node_type=types, batch_subtree_size=sizes
    )
    for given in arrays, [whole], [Foreign(device, array) for array in arrays]:
        result = px.evaluate(to_population(*given), X, device="cpu")
        assert_allclose(result, [*TERNARY, *BINARY, *UNARY, C - 2.5], rtol=1e-14)
    population = to_population(*arrays, variables=["a", "b", "c"], parameters="constants")
    assert population.to_text(-1) == "c - 2.5" and population.constants[-1] == 2.5


@pytest.mark.parametrize(("value", "kind"), [(14, 3), (1, 2), (29, 2), (-1, 4), (1.5, 3), (1, 5)])
def test_a_node_that_is_no_function_makes_a_bad_member(value, kind):
    values, types, sizes = forest()
    values[3, 0], types[3, 0] = value, kind
    with pytest.raises(px.PtxExprError, match=f"formula 3: node 0 has the type {kind} and"):
        to_population(values, types, sizes)
    assert list(to_population(values, types, sizes, errors="nan").errors) == [3]


def test_a_forest_is_read_where_it_is(device, read_on_the_gpu):
    values, types, sizes = forest()
    population = to_population(*(Foreign(device, array) for array in (values, types, sizes)))
    assert isinstance(population._formulas.source.program, DeviceProgram)
    result = px.evaluate(population, X, device="cpu")
    assert_allclose(result, [*TERNARY, *BINARY, *UNARY, C - 2.5], rtol=1e-14)
    values[3, 0] = 14
    with pytest.raises(px.PtxExprError, match="formula 3: node 0 has the type 3 and"):
        to_population(*(Foreign(device, array) for array in (values, types, sizes)))


def test_what_it_cannot_take():
    values, types, sizes = forest()
    for given, message in [
        ([values], "a Forest or three tensors"),
        ([types, values, sizes], "values come first"),
        ([values, types, sizes[:, 0]], "must all be"),
        ([values, types | 128, sizes], "several outputs"),
        ([SimpleNamespace(batch_node_value=values, output_len=2)], "2 outputs"),
    ]:
        with pytest.raises(px.PtxExprError, match=message):
            to_population(*given)


@pytest.mark.gpu
def test_against_evogp():
    """It has only approximate instructions, so a few of its values are far off."""
    tree, torch = pytest.importorskip("evogp.tree"), pytest.importorskip("torch")
    descriptor = tree.GenerateDescriptor(
        max_tree_len=128,
        input_len=3,
        output_len=1,
        using_funcs=list(tree.utils.FUNCS_NAMES),
        max_layer_cnt=4,
        const_samples=[-1.5, 0.25, 2],
    )
    trees = tree.Forest.random_generate(2000, descriptor)
    table = torch.tensor(X, dtype=torch.float32, device="cuda")
    expected = trees.batch_forward(table)[..., 0].cpu().numpy()
    result = px.evaluate(to_population(trees), X, dtype="float32")
    finite = np.isfinite(result)  # its pow is NaN for every negative base
    agree = np.isclose(result, expected, rtol=1e-3, atol=1e-4)[finite & np.isfinite(expected)]
    assert finite.mean() > 0.5 and agree.mean() > 0.99
    assert (finite == np.isfinite(expected)).mean() > 0.97
