"""`params` that are on the GPU stay there."""

import numpy as np
import pytest

import ptxexpr as px
from ptxexpr.backends.transfer import to_host
from ptxexpr.data import params
from ptxexpr.errors import DataError
from ptxexpr.util.strided import View
from tests.foreign import Foreign

BASE = np.arange(1, 41).reshape(5, 8)
LAYOUTS = {
    "dense": lambda a: a.reshape(-1)[:15].reshape(5, 3),
    "reversed": lambda a: a[::-1, 6:0:-2],
    "transposed": lambda a: a[:3, :5].T,
    "shared": lambda a: a[2, 1:7:2],
}


def stacked(given, names, device):
    named = params.named_params(given, names, 5)
    return params.stack([params.to_scalar(named[n], n, 5) for n in "abc"], None, 5, device)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["f8", "f2", "i1", "u8"])
def test_any_device_array_becomes_a_dense_matrix_there(device, layout, kind):
    given = Foreign(device, BASE.astype(kind), select := LAYOUTS[layout])
    expected, address = np.atleast_2d(select(BASE)), given.__cuda_array_interface__["data"][0]
    free = params.to_matrix(given, 5, range(3))
    for matrix in params.stack([], free, 5, 0), stacked(given, ("a", "b", "c"), 0):
        assert isinstance(matrix, View) and matrix.dtype == np.float64
        assert (matrix.address == address) == (layout == "dense" and kind == "f8")
        assert to_host(matrix).tolist() == expected.tolist()
    assert to_host(stacked(given, ("c", "a", "b"), 0)).tolist() == expected[:, [1, 2, 0]].tolist()
    assert params.stack([], free, 5, None).tolist() == expected.tolist()


def test_a_mapping_mixes_numbers_and_arrays_from_both_sides(device):
    one = Foreign(device, np.float32([7, 9]), lambda a: a[1, ...])
    for b, expected in (BASE[:, 1], BASE[:, 1]), (Foreign(device, BASE).column(2), BASE[:, 2]):
        matrix = stacked({"a": one, "b": b, "c": 0.1}, None, 0)
        assert isinstance(matrix, View)
        assert to_host(matrix).tolist() == [[9, value, 0.1] for value in expected]
    assert to_host(stacked({"a": 2, "b": one, "c": one}, None, 0)).tolist() == [[2, 9, 9]]


@pytest.mark.parametrize("engine", ["compiled", "interpreted"])
def test_calls_take_device_params(device, engine):
    x = np.linspace(1, 2, 7)
    data = px.Dataset({"x": x}, x, device="cuda")
    wide = Foreign(device, BASE[:2].astype("f4"))
    population = px.Population(["0.5*x + 1.5", "x - 2.5"], parameters="constants")
    values = px.evaluate(population, data, params=wide, engine=engine)
    np.testing.assert_allclose(values, [x + 2, x - 9])
    pair = Foreign(device, np.int32([3, 4]))
    one = px.evaluate("b*x + a", data, parameters=["a", "b"], params=pair, engine=engine)
    np.testing.assert_allclose(one, 4 * x + 3)
    with pytest.raises(DataError, match=r"params has shape \(2, 8\)"):
        px.evaluate("b*x + a", data, parameters=["a", "b"], params=wide)
