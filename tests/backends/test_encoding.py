"""The passes on a GPU, against the same passes on the host and against NumPy."""

import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings.driver import CUresult
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from benchmarks import forms, workloads
from ptxexpr.backends.cpu.backend import CPU
from ptxexpr.backends.gpu import device_encoder
from ptxexpr.backends.gpu.device_program import DeviceProgram
from ptxexpr.cuda import discovery
from ptxexpr.cuda.copies import to_host, upload
from ptxexpr.ir.trees import Trees
from ptxexpr.ops.registry import OP
from ptxexpr.passes.autodiff import Wrt
from ptxexpr.passes.bind_names import Role
from ptxexpr.passes.cse import CommonSubexpressions
from ptxexpr.passes.pipeline import EncodeOptions, Encoding, encode
from ptxexpr.util.tuning import TUNING
from tests.conftest import simplified
from tests.foreign import Foreign

pytestmark = pytest.mark.usefixtures("read_on_the_gpu")

TREES = workloads.population(3)
ARRAYS = forms.prefix_arrays(TREES)
X, Y = workloads.table(50, np.float64)
PREDICTIONS = np.array([workloads.reference(tree, X) for tree in TREES])
NAMES = "add sub mul div neg fma sqrt exp log logbase sin cos abs sign floor ceil frac min max"
NAMES += " heaviside lt ge eq and or not where erf atan"


def both(device, population, wrt=None, cse=None):
    """The host's encoding and the device's, or None if that leaves it to the host."""
    formulas = population._formulas
    program = formulas.source.program
    resolver = formulas.plan((Role.VARIABLE,) * len(program.variables)).resolver
    recipe = EncodeOptions(resolver, tuple(range(5, 300)), wrt, *[cse] * bool(cse))
    here, there = encode(program, recipe), device_encoder.encode(device, program, recipe)
    if there is None:
        return here, None
    with device:
        spans, outputs = to_host(device, there.code.spans), to_host(device, there.outputs)
        words = np.zeros(there.code.words.shape, np.int32)
        for (start, stop), (first, _), before in zip(
            spans, here.code.spans, [0, *here.code.spans[:, 1]], strict=False
        ):
            start -= first - before  # over the literals
            part = there.code.words.part(2 * int(start), words.dtype, 2 * int(stop - start))
            words[start:stop] = to_host(device, part).reshape(-1, 2)
    return here, Encoding(there.code._replace(words=words, spans=spans), outputs)


def assert_the_same(here, there):
    """A listing has every literal in full."""
    assert str(there.code) == str(here.code) and there.code.slots == here.code.slots
    assert_array_equal(there.code.codes, here.code.codes)
    assert_array_equal(there.outputs, here.outputs)


@pytest.mark.parametrize(
    ("texts", "dialect"),
    [
        (
            ["x*sin(0.7)/4 - -log(3)*(x*y + y*x)", "2", "where(1 > 2, x, y)**3", "x/cos(exp(-2))"],
            None,
        ),
        (["div(X0, sub(X1, 0.5))", "log(sqrt(div(2, 0)))"], "gplearn"),
    ],
)
def test_the_bytecode_is_the_hosts(device, texts, dialect):
    assert_the_same(*both(device, px.Population(texts, dialect=dialect)))


def test_derivatives_are_the_hosts(device):
    population = px.Population(["1.5*sin(x/2.5)", "x", "exp(0.5*x)"], parameters="constants")
    assert_the_same(*both(device, population, Wrt((2,), (0, 1), 3)))


def test_every_folded_nan_is_the_same_literal(device):
    population = px.Population(["x + cos(0/0) + x*-(0/0)", "x + cos(0/0) + x*(0/0)"])
    assert_the_same(*both(device, population))
    literals = simplified("x*-(0/0) + x*abs(0/0) + x*(0/0)").nodes.values
    assert np.isnan(literals).sum() == 1


def test_common_subexpressions_are_found(device):
    population = px.Population(["x*sin(x*y) + y", "sin(y*x)", "cos(x - 2.5)/cos(x - 2)"])
    here, there = both(
        device, population, None, CommonSubexpressions.of(simplified("sin(x*y)", "cos(x - 2.5)"))
    )
    assert_the_same(here, there)
    assert "sin" not in str(there.code) and str(there.code).count("cos") == 1


def random_text(rng, depth, names):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(["X0", "X1", "X2", "0", "1", "2", repr(rng.uniform(-3, 3))])
    if (name := rng.choice([*names, "power"])) == "power":
        return f"(X1 + {random_text(rng, depth - 1, names)})**{rng.choice([2, 3, -1, 0.5, 7])}"
    operands = [random_text(rng, depth - 1, names) for _ in range(OP[name].arity)]
    spelling = name.title() if name in ("and", "or", "not") else name
    return f"{spelling}({', '.join(operands)})"


@pytest.mark.gpu
@pytest.mark.parametrize("dialect", [None, "gplearn"])
@pytest.mark.parametrize("wrt", [None, Wrt((0, 1, 2), (), 3), Wrt((0, 1, 2), (), 3, False)])
def test_thousands_of_random_formulas(dialect, wrt):
    rng, names = random.Random(0), NAMES.split()
    texts = [f"X0 + {random_text(rng, 4, names)}" for _ in range(3000)]
    device = px.cuda.discovery.SYSTEM.device(0)
    assert_the_same(*both(device, px.Population(texts, dialect=dialect), wrt))


def swelling(terms):
    """Its powers outgrow a thread's usual workspace."""
    return " + ".join(f"(x0 + {i})**-15" for i in range(5, 5 + terms))


@pytest.mark.parametrize("text", ["x0*(2**3.0001 - sinh(1))*sin(1e300) + (x0/3)**-37", swelling(2)])
def test_a_later_launch_finishes_what_the_first_leaves(device, text):
    population = px.Population(["x0*x1", text, "x1"])
    expected = eval(text, {"x0": X[:, 0], **vars(np)})
    result = px.evaluate(population, px.Dataset(X, Y), engine="interpreted")
    assert_allclose(result, [X[:, 0] * X[:, 1], expected, X[:, 1]], 1e-14)
    assert_the_same(*both(device, population))


def test_a_common_power_outgrows_the_first_buffer(device):
    assert_the_same(*both(device, px.Population(["x0", "x1**-12"])))


def test_formulas_that_grow_too_much_are_all_left(device, monkeypatch):
    monkeypatch.setattr(device_encoder, "_ATTEMPTS", device_encoder._ATTEMPTS[:1])
    population = px.Population([swelling(2)])
    expected = eval(swelling(2), {"x0": X[:, 0]})
    assert_allclose(px.evaluate(population, X, engine="interpreted"), [expected], 1e-14)
    assert both(device, population)[1] is None


def on_the(device, codes=np.int64, values=np.float64):
    typed = ARRAYS[0].astype(codes), ARRAYS[1].astype(values), ARRAYS[2]
    return *(Foreign(device, array) for array in typed), ARRAYS[3]


@pytest.mark.parametrize(("codes", "values"), [("i8", "f8"), ("i1", "f4")])
def test_prefix_arrays_stay_on_the_device(device, codes, values):
    arrays = on_the(device, codes, values)
    population = px.Population.from_prefix(*arrays)
    with device:  # the arrays are not kept
        interface = arrays[1].__cuda_array_interface__
        upload(device, [(interface["data"][0], np.zeros(interface["shape"], values))])
        device.synchronize()
    scores = px.score(population, px.Dataset(X, Y), engine="interpreted")
    assert_allclose(
        scores, np.mean((PREDICTIONS - Y) ** 2, axis=1), 1e-12 if values == "f8" else 1e-4
    )
    # Outside a Dataset it takes the full passes.
    predictions = px.evaluate(population, X, engine="interpreted")
    assert_allclose(scores, np.mean((predictions - Y) ** 2, axis=1), 1e-12)
    assert list(population.sizes) == [len(workloads.prefix(tree)) for tree in TREES]
    program = population._formulas.source.program
    assert isinstance(program, DeviceProgram) and "nodes" not in vars(program)


def test_it_is_a_population_like_any_other(device):
    def read():
        return px.Population.from_prefix(*on_the(device))

    for population in read(), pickle.loads(pickle.dumps(read())), read()[:2] + read()[2]:
        assert_allclose(px.evaluate(population, X, device="cpu"), PREDICTIONS, 1e-12)
    free = px.Population.from_prefix(*on_the(device), parameters="constants")
    assert list(free.constants[1][: free.constant_counts[1]]) == forms.constants(TREES[1])
    assert read().to_text() == px.Population(map(workloads.text, TREES)).to_text()


# Python warns of threads, and so does JAX if an earlier test has started it.
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
def test_a_forked_child_has_it_too(device, monkeypatch):
    monkeypatch.setattr(TUNING, "cse_time_share", 1e9)  # so that it takes a sample
    monkeypatch.setattr(TUNING, "cse_nodes_per_column", 0)
    monkeypatch.setattr(CPU, "min_shared_rows", 0)
    population = px.Population.from_prefix(*on_the(device))
    if not (child := os.fork()):
        try:
            scores = px.score(population, px.Dataset(X, Y, device="cpu"))
            os._exit(not np.allclose(scores, np.mean((PREDICTIONS - Y) ** 2, axis=1), 1e-12, 0))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_its_sample_is_its_first_formulas(device):
    program = px.Population.from_prefix(*on_the(device))._formulas.source.program
    host = px.Population.from_prefix(*ARRAYS)._formulas.source.program
    assert program.sample(program.size - 1) == host.between(0, 2) and not len(program.sample(1))


def test_columns_that_no_formula_uses(device):
    codes, values = np.array([[0, px.VARIABLE, px.VARIABLE]]), np.array([[0, 6.0, 2.0]])
    arrays = Foreign(device, codes), Foreign(device, values), [3], ["sub"]
    for names in None, list("abcdefgh"):
        population = px.Population.from_prefix(*arrays, variables=names)
        assert isinstance(population._formulas.source.program, DeviceProgram)
        assert_array_equal(px.evaluate(population, X, engine="interpreted"), [X[:, 6] - X[:, 2]])


@pytest.mark.parametrize(
    ("code", "value", "length", "message"),
    [
        (7, 0, 3, "node 1 has the code 7"),
        (2**32 + px.CONSTANT, 0, 3, "node 1 has the code 4294967294"),
        (px.VARIABLE, 0.5, 3, "variable of column 0.5"),
        (px.VARIABLE, 2.0**32, 3, "variable of column 4294967296"),
        (px.VARIABLE, np.nan, 3, "variable of column nan"),
        (0, 0, 3, "lacks operands"),
        (px.CONSTANT, 0, 4, "its length is 4"),
        (px.CONSTANT, 0, 0, "its length is 0"),
    ],
)
@pytest.mark.parametrize("put", [Foreign, lambda _, array: array], ids=["device", "host"])
def test_mistakes_are_named(device, put, code, value, length, message):
    codes, values = np.array([[0, px.VARIABLE, px.CONSTANT]] * 2), np.ones((2, 3))
    codes[1, 1], values[1, 1] = code, value
    arrays = put(device, codes), put(device, values), [3, length], ["add"]
    with pytest.raises(px.PtxExprError, match=f"formula 1: .*{message}"):
        px.Population.from_prefix(*arrays)
    result = px.evaluate(px.Population.from_prefix(*arrays, errors="nan"), X, device="cpu")
    assert_array_equal(result, [X[:, 1] + 1, np.full(len(X), np.nan)])


def padded(array):
    return np.pad(array, [(0, 0), (0, 500)], constant_values=99)


def misaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[:] = array
    return moved


@pytest.mark.parametrize(
    "lay_out",
    [np.copy, np.asfortranarray, padded, misaligned, lambda a: a.astype(a.dtype.newbyteorder())],
)
def test_host_arrays_are_read_without_the_gpu_and_encoded_on_it(emulator, lay_out):
    data, codes, values = px.Dataset(X, Y), lay_out(ARRAYS[0].astype("i2")), lay_out(ARRAYS[1])
    emulator.calls.clear()
    population = px.Population.from_prefix(codes, values, *ARRAYS[2:])
    assert not emulator.calls
    codes[:], values[:] = 0, 0  # they are not kept
    assert_allclose(px.evaluate(population, data), PREDICTIONS, 1e-12)
    assert 0 in population._formulas.forest.derived[Trees]
    if lay_out is np.copy:  # outside a Dataset it takes the full passes, which see no layout
        assert_allclose(px.evaluate(population, X, engine="interpreted"), PREDICTIONS, 1e-12)
        assert population._formulas.source.program.copies


def test_another_thread_may_read_a_population_while_one_is_encoded(emulator, monkeypatch):
    device, download = discovery.SYSTEM.device(0), device_encoder.download
    population, backwards = (
        px.Population.from_prefix(*on_the(device)),
        forms.prefix_arrays(TREES[::-1]),
    )
    backwards = *(Foreign(device, array) for array in backwards[:2]), *backwards[2:]

    def download_later(*arguments):
        with ThreadPoolExecutor() as pool:
            for _ in range(2):  # the second may take the memory that the first frees
                pool.submit(px.Population.from_prefix, *backwards).result()
        download(*arguments)

    monkeypatch.setattr(device_encoder, "download", download_later)
    with device.private_stream():
        assert_the_same(*both(device, population))


def test_a_population_from_host_arrays_outlasts_the_gpu(emulator):
    data = px.Dataset(X, Y)
    population = px.Population.from_prefix(*ARRAYS)
    px.score(population, data)
    assert 0 in population._formulas.forest.derived[Trees]
    px.evaluate(population, X, engine="interpreted")  # by the full passes
    assert population._formulas.source.program.copies
    emulator.failures["cuLaunchKernel"] = CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    with pytest.raises(px.PtxExprError, match="ILLEGAL_ADDRESS"):
        px.score(population, data)
    assert_allclose(px.evaluate(population, X, device="cpu"), PREDICTIONS, 1e-12)
