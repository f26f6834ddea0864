"""Populations from prefix arrays, against the same formulas as strings and against NumPy."""

import contextlib
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from ptxexpr.cuda import discovery, mapped
from ptxexpr.integrations import evogp
from tests.conftest import in_use
from tests.foreign import Foreign, Graph, busy, new_stream

V, C, F = px.VARIABLE, px.CONSTANT, px.FIXED
OPERATORS = ["add", "mul", "sin"]
TEXTS = ["x1*sin(2.5)", "x0", "0.5 + 3*(x2 + 1.5)", "sin(x2)", "7.0"]
# The padding is rubbish.
CODES = np.array(
    [
        [1, V, 2, C, 99, 99, 99, 99],
        [V, 99, 99, 99, 99, 99, 99, 99],
        [0, C, 1, F, 0, V, C, 99],
        [2, V, V, V, 0, 0, 0, 0],
        [C, 0, 0, 0, 0, 0, 0, 0],
    ]
)
VALUES = np.full(CODES.shape, 9.0)
VALUES[0, [1, 3]], VALUES[1, 0], VALUES[3, 1], VALUES[4, 0] = (1, 2.5), 0, 2, 7
VALUES[2, [1, 3, 5, 6]] = 0.5, 3, 2, 1.5
LENGTHS = np.array([4, 1, 7, 2, 1])
ARRAYS = CODES, VALUES, LENGTHS
CONSTANTS = np.array([[2.5, 0], [0, 0], [0.5, 1.5], [0, 0], [7, 0]])
COUNTS = np.array([1, 0, 2, 0, 1])
X = np.random.default_rng(0).uniform(1, 2, (6, 3))


def predictions(c=CONSTANTS):
    a, b, d = X.T
    return np.array(
        [b * np.sin(c[0, 0]), a, c[2, 0] + 3 * (d + c[2, 1]), np.sin(d), np.full(len(X), c[4, 0])]
    )


def values_of(population):
    return px.evaluate(population, X, device="cpu")


def host(array):
    return array if isinstance(array, np.ndarray) else array.to_numpy()


@pytest.fixture
def put(place):
    """Puts an array where the test's forest is to be."""
    if place == "cpu":
        return np.array
    return lambda array: Foreign(discovery.SYSTEM.device(0), np.array(array))


def read(put, arrays=ARRAYS, operators=OPERATORS, **keywords):
    keywords = {"parameters": "constants"} | keywords
    return px.Population.from_prefix(*map(put, arrays), operators, **keywords)


def there(device):
    return lambda array: Foreign(device, np.array(array))


@contextlib.contextmanager
def costs(emulator, *, launches, waits=0, up=0, down=0):
    def totals():
        moved = emulator.moved["up"], emulator.moved["down"]
        return np.array([emulator.calls["cuLaunchKernel"], emulator.waits, *moved])

    before = totals()
    yield
    assert list(totals() - before) == [launches, waits, up, down]


# Reading


def test_any_dtypes_and_strides_are_read_in_place(device):
    def strided(array, dtype, select):
        base = np.full((10, 20), 77, dtype)
        select(base)[:] = array
        return Foreign(device, base, select)

    for dtypes, select in [
        (("i1", "f4", "i2"), lambda a: a[::2, 3:11]),
        (("i1", "f4", "i2"), lambda a: a[8::-2, :8]),
        (("i2", "f2", "u8"), lambda a: a.T[:5, :8]),
    ]:
        codes, values = strided(CODES, dtypes[0], select), strided(VALUES, dtypes[1], select)
        lengths = strided(LENGTHS, dtypes[2], lambda a: a[:5, 1])
        population = px.Population.from_prefix(codes, values, lengths, OPERATORS)
        assert population.to_text() == px.Population(TEXTS).to_text()


@pytest.mark.parametrize("dtype", ["u4", "u8"])
def test_large_unsigned_numbers_do_not_wrap(put, dtype):
    large = np.iinfo(dtype).max // 2 + 2
    arrays = [[C]] * 2, np.full((2, 1), large, dtype), np.array([1, min(large, 2**32 + 1)], dtype)
    population = read(put, arrays, errors="nan")
    assert population.constants.tolist() == [[float(large)], [0]]
    assert population.errors == {1: f"its length is {arrays[2][1]}, and not from 1 to 1"}


def test_messages(put):
    codes, values = np.tile([0, V, C], (7, 1)), np.ones((7, 3), int)
    codes[1, 1], values[2, 1], values[3, 1], codes[4, 0] = 3, 2, -1, V
    lengths, column = [3, 3, 3, 3, 3, 2, 4], "not of a whole number from 0 to 1"
    population = read(put, (codes, values, lengths), variables=["a", "b"], errors="nan")
    assert population.errors == {
        1: "node 1 has the code 3, which is not px.VARIABLE, px.CONSTANT, px.FIXED or the place of "
        "one of the 3 operator(s)",
        2: f"node 1 is a variable of column 2, {column}",
        3: f"node 1 is a variable of column -1, {column}",
        4: "it is whole after 1 of its 3 nodes",
        5: "an operator lacks operands when its 2 node(s) end",
        6: "its length is 4, and not from 1 to 3",
    }
    assert list(population.sizes) == [3, 3, 3, 3, 3, 2, 1]
    assert list(population.constant_counts) == [1, 0, 0, 0, 0, 0, 0]
    assert pickle.loads(pickle.dumps(population)).errors == population.errors


def test_the_node_limit_counts_a_users_operators_written_out(hardware):
    dialect = px.Dialect({"f(a)": " + ".join(["a"] * 401)})  # which has 400 operators
    codes = np.zeros((2, 5001), "i1")
    codes[0, 4999], codes[1, 5000] = V, V
    arrays, keywords = (codes, codes * 0, [5000, 5001]), {"dialect": dialect, "device": hardware}
    with pytest.raises(px.PtxExprError, match="formula 1: with its dialect's operators written"):
        read(np.array, arrays, ["f"], **keywords)


def test_the_waits_and_copies_of_reading(emulator, monkeypatch):
    device = discovery.SYSTEM.device(0)
    arrays = [Foreign(device, array) for array in ARRAYS]
    px.Population.from_prefix(*arrays, OPERATORS)
    with costs(emulator, launches=1):
        px.Population.from_prefix(*arrays, OPERATORS, errors="nan")
    with costs(emulator, launches=1, waits=1):
        population = px.Population.from_prefix(*arrays, OPERATORS, parameters="constants")
        assert list(population.constant_counts) == list(COUNTS) and not population.errors
    with costs(emulator, launches=1, up=LENGTHS.nbytes):
        px.Population.from_prefix(*arrays[:2], LENGTHS, OPERATORS, errors="nan")
    with costs(emulator, launches=1, up=sum(array.nbytes for array in ARRAYS)):
        px.Population.from_prefix(*ARRAYS, OPERATORS, errors="nan", device="cuda")
    with costs(emulator, launches=0):
        assert_array_equal(px.Population.from_prefix(*ARRAYS, OPERATORS).sizes, LENGTHS)
    monkeypatch.setattr(mapped, "MAX_BYTES", 8)
    assert_array_equal(px.Population.from_prefix(*arrays, OPERATORS).sizes, LENGTHS)


def test_an_evogp_forest_takes_one_launch(emulator):
    tensors = (
        np.array([[1, 2, 0.5]], "f4"),
        np.array([[3, 0, 1]], "i2"),
        np.array([[3, 1, 1]], "i2"),
    )
    tensors = [Foreign(discovery.SYSTEM.device(0), tensor) for tensor in tensors]
    evogp.to_population(*tensors)
    with costs(emulator, launches=1, waits=1):
        population = evogp.to_population(*tensors)
    with costs(emulator, launches=2):
        sizes = evogp.to_population(*tensors, errors="nan", device="cuda").sizes
    assert population.to_text() == ["x2 + 0.5"] and list(sizes.to_numpy()) == [3]


def test_where_the_trees_are_kept(device):
    for put, keywords, ordinal in [
        (np.array, {}, None),
        (np.array, {"device": "cuda"}, 0),
        (np.array, {"stream": new_stream(device)}, 0),
        (there(device), {}, 0),
        (there(device), {"device": "cpu"}, None),
    ]:
        population = read(put, **keywords)
        assert population._formulas.forest.ordinal == ordinal
        assert isinstance(population.sizes, px.DeviceArray) == (keywords.get("device") == "cuda")
        assert_allclose(values_of(population), predictions(), 1e-14)
    with pytest.raises(px.PtxExprError, match="the data is on cuda:0, not on cuda:1"):
        read(there(device), device="cuda:1")


def test_a_host_forest_is_uploaded_once_for_every_stream(emulator):
    device, population = discovery.SYSTEM.device(0), read(np.array)
    placed = [read(there(device), stream=new_stream(device), device="cuda") for _ in range(2)]
    with costs(emulator, launches=4, up=population._formulas.forest.trees.codes.base.nbytes):
        joined = [population + each for each in placed]
    for each in reversed(joined):
        assert list(each.sizes.to_numpy()) == [*LENGTHS, *LENGTHS]


def test_padding_is_cut_from_host_arrays(emulator):
    wide = *(np.pad(array, [(0, 0), (0, 500)]) for array in ARRAYS[:2]), LENGTHS
    forest = read(np.array, wide)._formulas.forest
    assert (forest.width, forest.max_column) == (16, 2)
    read(np.array, wide, device="cuda")
    with costs(emulator, launches=1, up=5 * 16 * 16 + LENGTHS.nbytes):
        population = read(np.array, wide, device="cuda", errors="nan")
    assert population.to_prefix(OPERATORS)[0].shape == (5, 508)


@pytest.mark.parametrize("device_keyword", [False, True])
def test_no_formulas(put, place, device_keyword):
    keywords = {"device": place} if device_keyword else {}
    whole = read(put, **keywords)
    for empty in whole[:0], whole[[]], read(put, [array[:0] for array in ARRAYS], **keywords):
        assert empty.to_text() == [] and host(empty.sizes).shape == (0,)
        assert host(empty.constants).shape == host(empty.to_prefix(OPERATORS)[0]).shape == (0, 0)
        assert (empty + whole + empty).to_text() == whole.to_text()


# Selecting and joining


def test_indexing(put):
    population = read(put)
    for index in [slice(1, 4), slice(None, None, -2), slice(2, None, 2**40), [4, -3, 0, 0], -2]:
        assert_allclose(values_of(population[index]), np.atleast_2d(predictions()[index]), 1e-14)
        assert_array_equal(population[index].sizes, np.atleast_1d(LENGTHS[index]))
    for index in np.array([3, -1, 3]), np.array([2, 0], "u4"), COUNTS > 0:
        part = population[put(index)]
        assert_allclose(values_of(part), predictions()[index], 1e-14)
        assert_array_equal(part.constants, CONSTANTS[index, : COUNTS[index].max()])
    with pytest.raises(px.PtxExprError, match="holds 5, which is out of range"):
        population[[0, 5]]


def test_short_formulas_do_not_keep_the_width_of_a_long_one(put):
    codes = np.array([[2] * 99 + [V], [V] * 100])
    part = read(put, (codes, np.ones(codes.shape), [100, 1]))[[1, 1]]
    assert part._formulas.forest.width == 16 and part.to_text() == ["x1", "x1"]


def test_a_device_index_out_of_range_is_reported_once(device):
    part = read(there(device))[Foreign(device, np.array([1, 2**32, 0]))]
    with pytest.raises(IndexError, match="element 1 of the index is out of range for 5"):
        part.to_text()
    assert part.errors == {1: "there is no formula 4294967296 in a population of 5"}
    assert_allclose(values_of(part), [X[:, 0], np.full(len(X), np.nan), predictions()[0]], 1e-14)


def test_labels_follow_a_selection(put):
    part = read(put)[1:][put([3, 1, 0])].with_params([1.0, 2.0])
    frame = pd.DataFrame({"x0": [1.0, 2, 3]}, index=[1, 2, 4])
    for population in part, pickle.loads(pickle.dumps(part)):
        assert len(population[frame.x0.loc[[4, 2, 1]] > 1]) == 2
        with pytest.raises(px.PtxExprError, match="in another order"):
            population[frame.x0 > 1]


def test_concatenate(put):
    arrays = [[0, V, C], [0, 0, 0]], np.array([[0, 1, 0.1]] * 2, "f4"), [3, 3]
    narrow = read(put, arrays, ["sub"], errors="nan")
    exact = read(np.array, ([[C]], [[0.1]], [1]), [])
    joined = px.Population.concatenate([exact, narrow, read(put)])
    nan, tenth = np.full(len(X), np.nan), np.full(len(X), 0.1)
    expected = np.array([tenth, X[:, 1] - np.float32(0.1), nan, *predictions()])
    assert joined._formulas.forest.grammar is (narrow + read(put))._formulas.forest.grammar
    assert_allclose(values_of(joined), expected, 1e-14)
    assert joined.errors == {2: narrow.errors[1]} and list(joined[put([0, 0, 0, 2])].errors) == [3]
    mixed = joined + px.Population(["x0 + 1.0"], parameters="constants")
    assert_allclose(values_of(mixed), [*expected, X[:, 0] + 1], 1e-14)
    with pytest.raises(px.PtxExprError, match="of the dialects gplearn and plain"):
        narrow + read(put, dialect="gplearn")


# Constants and arrays


@pytest.mark.parametrize("errors", ["raise", "nan"])
def test_with_params(put, errors):
    population = read(put, (CODES, VALUES.astype("f4"), LENGTHS), errors=errors)
    new = np.random.default_rng(1).random((5, 3))
    for params, expected in (put(new), new), (new[0, :2], new[[0] * 5]), (None, CONSTANTS):
        assert_allclose(values_of(population.with_params(params)), predictions(expected), 1e-14)
    with pytest.raises(px.PtxExprError, match=r"2 parameter\(s\)|formula 2 has 2 constant\(s\)"):
        population.with_params(put(new[:, :1])).to_text()
    named = read(put, parameters=None).with_params({"x0": 4.0})
    assert named.to_text(1) == "4.0"


def test_arrays_agree_with_the_strings(put, place):
    strings, operators = px.Population(TEXTS, parameters="constants"), ["sin", "*", "+"]
    expected = [LENGTHS, CONSTANTS, COUNTS, *strings.to_prefix(operators)]
    placed = read(put, device=place)
    for population in read(put, errors="nan"), placed, (placed + strings)[:5]:
        arrays = population.sizes, population.constants, population.constant_counts
        for array, wanted in zip(
            [*arrays, *population.to_prefix(operators)], expected, strict=True
        ):
            assert_array_equal(host(array), wanted, strict=True)
    for keywords, message in [
        ({"operators": ["+", "*"]}, "not among the operators"),
        ({"operators": operators, "max_len": 6}, "formula 2 has 7 nodes"),
    ]:
        for population in read(put), placed:
            with pytest.raises(px.PtxExprError, match=message):
                host(population.to_prefix(**keywords)[0])


def test_shapes_do_not_follow_contents_that_the_host_has_not_seen(device):
    lengths = np.array([4, 1, 6, 2, 1])  # the third is malformed
    population = read(there(device), (CODES, VALUES, lengths), errors="nan", device="cuda")
    for _ in range(2):
        codes, values, sizes = map(host, population.to_prefix(OPERATORS))
        assert codes.shape == (5, 8) and list(sizes) == [4, 1, 1, 2, 1] and np.isnan(values[2, 0])
        # Eight nodes of at most two operands have at most four leaves.
        expected = np.pad(CONSTANTS * (lengths != 6)[:, None], [(0, 0), (0, 2)])
        assert_array_equal(population.constants.to_numpy(), expected)
        assert list(population.errors) == [2] and population.to_text(1) == "x0"


def generation(arrays, index, params, stream):
    keywords = {"parameters": "constants", "errors": "nan", "device": "cuda", "stream": stream}
    parents = px.Population.from_prefix(*arrays, OPERATORS, **keywords)
    children = parents[3:] + parents.with_params(params)[index]
    return children, [children.sizes, children.constants, *children.to_prefix(OPERATORS)]


def test_a_generation_moves_nothing_and_never_waits(emulator):
    *arrays, index, params = map(there(discovery.SYSTEM.device(0)), [*ARRAYS, [2, 0], CONSTANTS])
    generation(arrays, index, params, None)
    with costs(emulator, launches=9):
        generation(arrays, index, params, None)


def test_a_generation_is_captured_and_replayed(device):
    *arrays, index, params = map(there(device), [*ARRAYS, [2, 0], CONSTANTS])
    stream = new_stream(device)
    generation(arrays, index, params, stream)[1][0].to_numpy()
    with busy(device, stream, 0.3):
        generation(arrays, index, params, stream)
    with Graph(device, stream) as graph:
        children, (sizes, constants, *prefix) = generation(arrays, index, params, stream)
    for chosen, new in ([2, 0], CONSTANTS), ([4, -3], 2 * CONSTANTS):
        index.overwrite(chosen, stream)
        params.overwrite(new, stream)
        graph.replay()
        expected = [*predictions()[3:], *predictions(new)[chosen]]
        assert_array_equal(sizes.to_numpy(), LENGTHS[[3, 4, *chosen]])
        assert_array_equal(constants.to_numpy()[2:, :2], new[chosen])
        assert_allclose(values_of(read(host, prefix)), expected, 1e-14)
        assert_allclose(values_of(children), expected, 1e-14)
    graph.destroy()


def test_new_params_for_unchecked_trees_take_no_wait(emulator):
    device = discovery.SYSTEM.device(0)
    data, params = px.Dataset(X, X[:, 0]), Foreign(device, 2 * CONSTANTS)
    px.score(read(there(device), errors="nan"), data, params=params)
    population = read(there(device), errors="nan")
    with busy(device):
        scores = px.score(population, data, params=params, wait=False)
    expected = np.mean((predictions(2 * CONSTANTS) - X[:, 0]) ** 2, axis=1)
    assert_allclose(scores.to_numpy(), expected, 1e-12)


def test_a_population_keeps_no_bytecode_for_every_dataset_that_it_has_met(emulator):
    population, blocks = px.Population.from_prefix(*ARRAYS, OPERATORS), []
    for _ in range(15):
        assert_allclose(px.evaluate(population, px.Dataset(X)), predictions(), 1e-14)
        blocks.append(len(in_use(emulator)))
    assert max(blocks[8:]) <= max(blocks[:8])


def test_the_shape_of_params_is_explained_for_trees_that_are_unseen(device):
    arrays = (Foreign(device, array) for array in ARRAYS)
    population = px.Population.from_prefix(*arrays, OPERATORS, parameters="constants", errors="nan")
    for params in 7.0, np.ones((1, 2)):
        with pytest.raises(ValueError, match=r"must have the shape \(k,\) or \(5, k\)"):
            population.with_params(params)
    with pytest.raises(ValueError, match="no formula can have more than 4 constant"):
        px.evaluate(population, px.Dataset(X), params=np.ones(len(population)))
