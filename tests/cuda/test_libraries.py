"""Arrays and streams of CuPy, PyTorch, JAX and Numba, in and out."""

import gc
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from ptxexpr.cuda import discovery
from tests.foreign import dawdle

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Grid size")]
TABLE = np.arange(40, dtype="f4").reshape(10, 4)


@pytest.fixture(params=["cupy", "torch", "jax", "numba.cuda"])
def library(request, monkeypatch):
    """How it takes a host array, views one of ours, gives one back, and tells its address."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    m = pytest.importorskip(name := request.param)
    put, views, get = {
        "cupy": lambda: (m.asarray, [m.from_dlpack, m.asarray], m.asnumpy),
        "torch": lambda: (
            lambda a: m.tensor(a).cuda(),
            [m.from_dlpack, lambda a: m.as_tensor(a, device="cuda")],
            lambda a: a.cpu().numpy(),
        ),
        "jax": lambda: (m.device_put, [m.numpy.from_dlpack, m.numpy.asarray], np.asarray),
        "numba.cuda": lambda: (m.to_device, [m.as_cuda_array], lambda a: a.copy_to_host()),
    }[name]()
    return types.SimpleNamespace(name=name, put=put, views=views, get=get)


def address(array):
    return array.__cuda_array_interface__["data"][0]


def test_as_data_with_strides_and_beside_host_columns(library):
    x = library.put(TABLE)
    for _ in range(2):
        for engine in "compiled", "interpreted":
            result = px.evaluate("x1*x3", x, engine=engine)
            assert_array_equal(result.to_numpy(), TABLE[:, 1] * TABLE[:, 3], strict=True)
            result = px.evaluate("a - b", {"a": x[::2, 1:], "b": x[3, 1:]}, engine=engine)
            assert_array_equal(result.to_numpy(), TABLE[::2, 1:] - TABLE[3, 1:])
            result = px.evaluate("a - b", {"a": x[:, 2], "b": TABLE[::-1, 0]}, engine=engine)
            assert_array_equal(result.to_numpy(), TABLE[:, 2] - TABLE[::-1, 0])
    assert_array_equal(px.evaluate("x", library.put(TABLE[:, 1] > 9)).to_numpy(), TABLE[:, 1] > 9)


def test_as_params_targets_weights_and_rows(library):
    x, put = library.put(TABLE), library.put
    population = px.Population(["a*x0 + b", "a - b*x1"], parameters=["a", "b"])
    predictions = np.array([TABLE[:, 0] + 2, 5 - 6 * TABLE[:, 1]], float)
    errors = (predictions - TABLE[:, 3]) ** 2
    data = px.Dataset(x, x[:, 3], x[:, 2])
    losses = px.score(population, data, params=x[:2, 1:3])
    assert_allclose(losses.to_numpy(), np.average(errors, 1, TABLE[:, 2]))
    losses = px.score(population, data, params=x[:2, 1:3], rows=put(np.int32([7])))
    assert_allclose(losses.to_numpy(), errors[:, 7])


def test_as_out_and_changed_in_place(library):
    f, x, out = px.compile("2*x"), library.put(TABLE[:, 0].copy()), library.put(0 * TABLE)
    if library.name == "jax":
        with pytest.raises(px.PtxExprError, match="out is read-only"):
            f(x, out=library.put(TABLE[:, 0]))
        return
    f(x, out=out[:, 1])
    assert_array_equal(library.get(out), np.outer(TABLE[:, 0], [0, 2, 0, 0]))
    for value in 1, 2, 3:
        if library.name == "numba.cuda":
            x.copy_to_device(np.full(10, value, "f4"))
        else:
            x[3] = value
        assert f(x).to_numpy()[3] == 2 * value


@pytest.mark.parametrize("end", [lambda result: None, px.DeviceArray.close], ids=["del", "close"])
def test_a_view_is_no_copy_and_keeps_the_memory(end, library):
    f, x = px.compile("k*x0"), library.put(TABLE)
    for take in library.views:
        result = f(x, params={"k": 3})
        view = take(result)
        assert address(view) == int(result.ptr)
        end(result)
        del result
        gc.collect()
        others = [f(x, params={"k": -1}) for _ in range(4)]
        assert address(view) not in [int(other.ptr) for other in others]
        assert_array_equal(library.get(view), 3 * TABLE[:, 0])


class Capsule:
    """Hides all of an array but DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class Interface:
    """Hides all of an array but its `__cuda_array_interface__`."""

    def __init__(self, array):
        self.__cuda_array_interface__ = array.__cuda_array_interface__


@pytest.mark.parametrize("ours", ["default", "the producer's", "a third"])
@pytest.mark.parametrize(
    ("name", "wrap"),
    [("cupy", None), ("cupy", Capsule), ("cupy", Interface), ("torch", None), ("torch", Capsule)],
)
def test_a_slow_producer_on_another_stream(name, wrap, ours):
    m, f = pytest.importorskip(name), px.compile("x + 1")
    if name == "cupy":
        x, new = m.zeros(1000, "f4"), lambda: m.cuda.Stream(non_blocking=True)
        handle = (within := (theirs := new())).ptr
    else:
        x, new = m.zeros(1000, device="cuda"), m.cuda.Stream
        handle, within = (theirs := new()).cuda_stream, m.cuda.stream(theirs)
    stream = {"default": None, "the producer's": theirs, "a third": new()}[ours]
    f(x)
    with within:
        for value in 2, 4, 6:
            dawdle(discovery.SYSTEM.device(0), handle, 0.1)
            x[:] = value
            result = f(wrap(x) if wrap else x, stream=stream)
            assert_array_equal(result.to_numpy(), np.full(1000, value + 1))
    assert px.evaluate("x", wrap(x[:0]) if wrap else x[:0]).shape == (0,)


def test_a_slow_producer_in_numba_and_in_jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    cuda, jax = pytest.importorskip("numba.cuda"), pytest.importorskip("jax")
    f, stream, source = px.compile("x + 1"), cuda.stream(), cuda.pinned_array(1000, "f4")
    x = cuda.device_array(1000, "f4", stream=stream)
    ones = jax.numpy.ones((4096, 4096))
    slow = jax.jit(lambda a: jax.lax.fori_loop(0, 100, lambda _, b: b @ ones / 4096, a)[0])
    for value in 2, 4:
        source[:] = value
        dawdle(discovery.SYSTEM.device(0), int(getattr(stream.handle, "value", stream.handle)))
        x.copy_to_device(source, stream=stream)
        assert f(x, stream=cuda.stream()).to_numpy()[-1] == value + 1
        assert f(slow(value * ones)).to_numpy()[-1] == value + 1


def test_a_stream_of_cuda_core():
    device = pytest.importorskip("cuda.core", exc_type=ImportError).Device(0)
    device.set_current()
    assert px.evaluate("2*x", [4.0], stream=device.create_stream()) == 8


def test_tensors_that_cannot_be_read_as_they_lie():
    torch = pytest.importorskip("torch")
    x, emptied = torch.ones(4, device="cuda"), torch.ones(4, device="cuda")
    emptied.untyped_storage().resize_(0)
    for tensor, message in [
        (torch.complex(x, x).conj().imag, "negated lazily"),
        (x.bfloat16(), "bfloat16"),
        (x.to_sparse(), "not a plain strided"),
        (emptied, "storage has no memory"),
    ]:
        with pytest.raises(px.PtxExprError, match=message):
            px.evaluate("x", {"x": tensor})
    learnt = torch.nn.Parameter(3 * x)
    assert px.evaluate("2*x", learnt).to_numpy().tolist() == [6] * 4
    with pytest.raises(px.PtxExprError, match="out is read-only"):
        px.evaluate("2*x", x, out=learnt)
    assert px.evaluate("2*x", torch.ones(2).pin_memory()).tolist() == [2, 2]


def test_managed_and_stream_ordered_memory(cupy):
    for allocate in cupy.cuda.malloc_managed, cupy.cuda.malloc_async:
        x = cupy.ndarray(1000, "f8", allocate(8000))
        x[:] = 3
        for each in x, Interface(x), px.DeviceArray.from_pointer(x.data.ptr, 1000, "f8", x):
            assert_array_equal(px.evaluate("2*x", each).to_numpy(), np.full(1000, 6))
