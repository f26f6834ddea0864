"""DLPack in and out. NumPy plays the other library, with its capsules' device relabelled."""

import ctypes
import gc
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ptxexpr as px
from ptxexpr.cuda import discovery
from ptxexpr.util.strided import STORAGE
from tests.conftest import in_use, python
from tests.foreign import Foreign, new_stream

TABLE = np.arange(24.0).reshape(6, 4)
# Places in dlpack.h: of the tensor in each kind of capsule, and of fields in the tensor.
TENSOR_AT = {b"dltensor": 0, b"dltensor_versioned": 32}
FIELDS = {
    "major": (-32, ctypes.c_uint32),
    "flags": (-8, ctypes.c_uint64),
    "data": (0, ctypes.c_uint64),
    "device_type": (8, ctypes.c_int32),
    "device_id": (12, ctypes.c_int32),
    "code": (20, ctypes.c_uint8),
    "bits": (21, ctypes.c_uint8),
    "lanes": (22, ctypes.c_uint16),
    "byte_offset": (40, ctypes.c_uint64),
}
get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def field(capsule, name):
    (offset, kind), label = FIELDS[name], get_name(capsule)
    return kind.from_address(get_pointer(capsule, label) + TENSOR_AT[label] + offset)


class Producer:
    """Offers a device array through DLPack alone. `fields` are written over its capsule's."""

    def __init__(self, device, base, select=lambda a: a, **fields):
        self._foreign, self._view = Foreign(device, base, select), select(base)
        address, _ = self._foreign.__cuda_array_interface__["data"]
        self._fields = {"device_type": 2, "data": address - 8, "byte_offset": 8} | fields
        self.shape, self.streams, self.lent = self._view.shape, [], []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, **options):
        self.streams.append(stream)
        self.lent.append(weakref.ref(view := self._view.view()))
        capsule = view.__dlpack__(**options)
        for name, value in self._fields.items():
            field(capsule, name).value = value
        return capsule


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


@pytest.mark.parametrize("kind", [Producer, OldProducer])
def test_a_producer_is_read_with_its_strides_and_then_let_go(kind, device):
    for select in (
        lambda a: a,
        lambda a: a[::-2, 1:],
        lambda a: a.T,
        lambda a: a[:0],
        lambda a: a[1, 2, ...],
    ):
        x = kind(device, TABLE, select)
        assert_array_equal(px.evaluate("2*x", {"x": x}).to_numpy(), 2 * select(TABLE), strict=True)
        assert set(x.streams) == {1} and not any(view() is not None for view in x.lent)
    px.evaluate("2*x", {"x": x}, stream=(stream := new_stream(device)))
    assert x.streams[-1] == stream


def test_every_element_type_is_read(device):
    for dtype in STORAGE:
        column = np.array([0, 1, -3]).astype(dtype)
        result = px.evaluate("x", {"x": Producer(device, column)}, dtype="f8")
        assert_array_equal(result.to_numpy(), column.astype("f8"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"code": 4, "bits": 16}, "holds bfloat16"),
        ({"code": 5}, "holds complex64"),
        ({"code": 10, "bits": 8}, "type code 10"),
        ({"lanes": 2}, "vectors of 2 float64"),
        ({"major": 2}, "DLPack 2"),
        ({"device_type": 1}, "not on cuda:0"),
        ({"device_id": 1}, "not on cuda:0"),
    ],
)
def test_a_capsule_that_cannot_be_read(fields, message, emulator):
    with pytest.raises(px.PtxExprError, match=message):
        px.evaluate("x", {"x": Producer(discovery.SYSTEM.device(0), TABLE, **fields)})


def test_something_that_is_no_capsule(emulator):
    x = Producer(discovery.SYSTEM.device(0), TABLE)
    x.__dlpack__ = lambda **_: 7
    with pytest.raises(px.PtxExprError, match="returned 7, which is no unused DLPack capsule"):
        px.evaluate("x", {"x": x})


def test_out_is_written_unless_it_is_read_only_or_a_copy(device):
    px.evaluate("-x", {"x": TABLE}, out=(out := Producer(device, TABLE)))
    assert_array_equal(out._foreign.base(), -TABLE)
    for flags in 1, 2:
        with pytest.raises(px.PtxExprError, match="out is read-only"):
            px.evaluate("-x", {"x": TABLE}, out=Producer(device, TABLE, flags=flags))


class OnTheHost:
    """Lets NumPy consume a GPU's capsule. Its array's elements must never be touched."""

    def __init__(self, capsule):
        assert field(capsule, "device_type").value == 2
        field(capsule, "device_type").value = 1
        self._capsule = capsule

    def __dlpack__(self, **_):
        return self._capsule


def form(capsule):
    return np.from_dlpack(OnTheHost(capsule)).__array_interface__


@pytest.mark.parametrize(
    ("version", "name"), [(None, b"dltensor"), ((1, 0), b"dltensor_versioned")]
)
def test_what_a_consumer_is_told(version, name, device):
    memory = px.evaluate("x", {"x": Foreign(device, TABLE)})
    for dtype in STORAGE:
        for shape in (2, 3), (), (0, 3):
            array = px.DeviceArray.from_pointer(memory.ptr, shape, dtype)
            capsule = array.__dlpack__(stream=1, max_version=version, dl_device=(2, 0), copy=False)
            assert get_name(capsule) == name
            assert field(capsule, "data").value == (int(memory.ptr) if array.size else 0)
            told = form(capsule)
            assert (told["shape"], told["typestr"], told["strides"]) == (shape, dtype.str, None)
    assert not version or field(memory.__dlpack__(max_version=version), "flags").value == 0
    for options in {"copy": True}, {"dl_device": (1, 0)}:
        with pytest.raises(BufferError, match="only in place, on cuda:0"):
            memory.__dlpack__(**options)


def test_a_capsule_names_its_gpu(emulator):
    result = px.evaluate("x", {"x": Foreign(discovery.SYSTEM.device(1), TABLE)})
    assert field(capsule := result.__dlpack__(), "device_id").value == 1, capsule


@pytest.mark.parametrize("consumed", [False, True])
def test_the_memory_lasts_until_any_thread_drops_the_last_view(consumed, emulator):
    with px.evaluate("x", {"x": Foreign(discovery.SYSTEM.device(0), TABLE)}) as result:
        address, views = result._view.address, [result.__dlpack__(max_version=(1, 0))]
    if consumed:
        views.append(np.from_dlpack(OnTheHost(views.pop())))
    gc.collect()
    assert address in in_use(emulator)
    waits = emulator.calls["cuCtxSynchronize"]
    (thread := threading.Thread(target=views.clear)).start()
    thread.join()
    assert emulator.calls["cuCtxSynchronize"] == waits + 1  # for the consumer's kernels
    assert address not in in_use(emulator)


EXIT = """
import ctypes, sys
sys.modules["cuda.core"] = None  # so that importing it fails
from tests.cuda.test_dlpack import *
from tests.conftest import _shared_emulator
discovery.SYSTEM = _shared_emulator()
result = px.evaluate("x", {"x": Producer(discovery.SYSTEM.device(0), TABLE)})
unused, view = result.__dlpack__(), np.from_dlpack(OnTheHost(result.__dlpack__()))
try:
    [result.__dlpack__(), 1 / 0]  # whose destructor runs while the exception is pending
except ZeroDivisionError:
    print("raised")

# As C++ libraries do, this consumer calls the deleter after the interpreter has shut down.
late = result.__dlpack__()
managed = get_pointer(late, b"dltensor")
ctypes.pythonapi.PyCapsule_SetDestructor(ctypes.py_object(late), None)
deleter = ctypes.c_void_p.from_address(managed + 56)
ctypes.CDLL(None).__cxa_atexit(deleter, ctypes.c_void_p(managed), None)
"""


def test_views_that_outlive_the_interpreter_and_no_cuda_core():
    done = python("-c", EXIT)
    assert (done.returncode, done.stdout, done.stderr) == (0, "raised\n", "")
