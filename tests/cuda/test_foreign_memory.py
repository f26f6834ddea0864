"""`DeviceArray.from_pointer`, and `close`."""

import ctypes
import gc
import importlib.metadata
import shutil
import subprocess
import weakref
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ptxexpr as px
from ptxexpr.cuda import copies, discovery, pinned
from tests.conftest import ROOT, lacking, python
from tests.foreign import Foreign

X = np.arange(1000, dtype="f4")
from_pointer = px.DeviceArray.from_pointer


def malloc(device):
    with device:
        address = int(device.driver.cuMemAlloc(X.nbytes))
        copies.upload(device, [(address, X)])
        device.synchronize()
    return address


def free(device, address):
    with device:
        device.driver.cuMemFree(address)


def test_it_is_read_written_and_never_freed(device):
    address = malloc(device)
    for given in (
        address,
        np.uint64(address),
        ctypes.c_uint64(address),
        ctypes.cast(address, ctypes.POINTER(ctypes.c_float)),
    ):
        table = from_pointer(given, (250, 4), "float32")
        assert (int(table.ptr), table.ptr.dtype, table.device) == (address, "f4", "cuda:0")
        assert_array_equal(px.evaluate("x1 + x3", table).to_numpy(), X[1::4] + X[3::4])
    table.close()
    del table
    gc.collect()
    px.evaluate("-x", X[:10], out=from_pointer(ctypes.c_void_p(address + 3960), 10, "f4"))
    assert_array_equal(from_pointer(address, [1000], "f4").to_numpy(), [*X[:990], *-X[:10]])
    assert from_pointer(address + 8, (), "f4").to_numpy() == 2
    assert from_pointer(None, (0, 3), "f4").to_numpy().shape == (0, 3)
    free(device, address)


def test_the_owner_lives_as_long_as_the_array_and_its_pointer(device):
    owner = Foreign(device, X)
    array = from_pointer(owner.__cuda_array_interface__["data"][0], 1000, "f4", owner)
    alive, pointer = weakref.ref(owner), array.ptr
    del owner, array
    assert alive()
    del pointer
    assert not alive()


def test_each_bad_pointer_is_refused_by_name(device):
    address, freed = malloc(device), malloc(device)
    free(device, freed)
    with device:
        locked = pinned.allocate(device, 64)
    for arguments, message in [
        ((0, 4, "f4"), "null pointer"),
        ((None, 4, "f4"), "null pointer"),
        ((ctypes.c_void_p(), 4, "f4"), "null pointer"),
        ((X.ctypes.data, 4, "f4"), "it is host memory"),
        ((locked.ctypes.data, 4, "f4"), "pinned host memory"),
        ((freed, 4, "f4"), "it is freed"),
        ((address + 2, 4, "f4"), "misaligned: float32 needs a multiple of 4"),
        ((address + 4, 4, "f8"), "misaligned"),
        ((address, 1001, "f4"), "too small .* 4,004 bytes.* only 4,000"),
        ((address + 4, (10, 100), "f4"), "too small .* only 3,996"),
        ((address, (2**20, 2**20), "f4"), "too small"),
        ((address, (0, 2**70), "f4"), "no array can have"),
        ((-1_207_959_552, 4, "f4"), "restype"),
        ((2**64, 4, "f4"), "no address"),
        ((float(address), 4, "f4"), "not a float"),
        ((X, 4, "f4"), "not a ndarray"),
        ((address, -1, "f4"), "negative"),
        ((address, 2.0, "f4"), "shape must be"),
        ((address, 4, "c8"), "dtype must be"),
        ((address, 4, None), "dtype must be"),
    ]:
        with pytest.raises(px.PtxExprError, match=message):
            from_pointer(*arguments)
    with pytest.raises(px.PtxExprError, match="on another device: cuda:0, not cuda:1"):
        from_pointer(address, 4, "f4", device="cuda:1")
    free(device, address)


def test_memory_of_another_gpu(emulator):
    first, second = (from_pointer(malloc(discovery.SYSTEM.device(i)), 9, "f4") for i in (0, 1))
    assert px.evaluate("2*x", second).device == "cuda:1"
    with pytest.raises(px.PtxExprError, match="on cuda:0 and cuda:1"):
        px.evaluate("a + b", {"a": first, "b": second})


USES = {
    "to_numpy": lambda a, f: a.to_numpy(),
    "data": lambda a, f: f(a),
    "out": lambda a, f: f(X, out=a),
    "params": lambda a, f: px.evaluate(["k"] * 1000, X, params={"k": a}),
    "a Dataset": lambda a, f: px.Dataset({"x": a}),
    "y": lambda a, f: px.Dataset(X, a),
    "ptr": lambda a, f: a.ptr,
    "interface": lambda a, f: a.__cuda_array_interface__,
    "dlpack": lambda a, f: a.__dlpack__(),
}


@pytest.mark.parametrize("use", USES)
def test_use_after_free_or_close_is_an_error(use, device):
    f, address = px.compile("2*x"), malloc(device)
    foreign = from_pointer(address, 1000, "f4")
    with f(foreign) as ours:
        f(ours)
    ours.close()
    assert repr(ours) == "DeviceArray(shape=(1000,), dtype=float32, device='cuda:0', closed)"
    with pytest.raises(ValueError, match="was closed"):
        USES[use](ours, f)
    free(device, address)
    again = malloc(device)  # which a real driver puts at the same address
    with pytest.raises(px.PtxExprError, match="was freed after from_pointer"):
        USES[use](foreign, f)
    free(device, again)


def test_a_pointer_to_a_result_that_is_gone(emulator):
    x = Foreign(discovery.SYSTEM.device(0), X)
    result = px.evaluate("x", x)
    stale = from_pointer(int(result.ptr), 1000, "f4")
    del result
    with pytest.raises(px.PtxExprError, match="was freed"):
        stale.to_numpy()


def test_an_interface_is_checked_like_a_pointer(device):
    address = malloc(device)
    for overrides, message in [
        ({"shape": (1001,)}, "too small"),
        ({"strides": (8,)}, "too small"),
        ({"data": (0, False)}, "null pointer"),
        ({"strides": (4, 4)}, "broken"),
        ({"data": address}, "broken"),
        ({"stream": 7}, "not the handle of a stream"),
    ]:
        with pytest.raises(px.PtxExprError, match=message):
            px.evaluate("x", Foreign(device, X, **({"data": (address, False)} | overrides)))
    free(device, address)


def test_close_frees_at_once_unless_a_view_has_the_memory(emulator):
    device = discovery.SYSTEM.device(0)
    device.allocator.max_cached_bytes, x = 0, Foreign(device, X)
    px.evaluate("x", x)  # which is remembered, with its code on the device
    px.score("x", px.Dataset(X, X), rows=[1, 2], dtype="f8")  # likewise
    before = emulator.memory.used
    with px.evaluate("x", x), px.Dataset(X, X) as data:
        assert px.score("x", data, rows=[1, 2], dtype="f8") == 0
        assert emulator.memory.used > before
    assert emulator.memory.used == before
    with px.evaluate("x", x) as viewed:
        address, _ = viewed.__cuda_array_interface__["data"]
    assert address in emulator.memory.live
    del viewed
    assert emulator.memory.used == before


def test_a_closed_dataset(where):
    with px.Dataset(X, X, device=where["device"]) as data:
        pass
    data.close()
    assert repr(data) == "<Dataset, closed>"
    for call in px.score, px.evaluate:
        with pytest.raises(ValueError, match="Dataset was closed"):
            call("x", data, **where)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """The example's C library, built as its text says."""
    path, nvcc, options = tmp_path_factory.mktemp("c") / "libreadings.so", shutil.which("nvcc"), []
    if nvcc is None:
        [file] = [f for f in importlib.metadata.files("nvidia-cuda-nvcc") if f.name == "nvcc"]
        nvcc = Path(file.locate())
        options = ["-L", nvcc.parent.parent / "lib"]
    if not shutil.which("g++"):
        lacking("nvcc needs g++")
    source = ROOT / "docs" / "examples" / "readings.c"
    subprocess.run(
        [nvcc, "-shared", "-Xcompiler", "-fPIC", *options, "-o", path, source], check=True
    )
    return path


@pytest.mark.gpu
def test_the_example_on_a_real_shared_library(library):
    done = python(ROOT / "docs" / "examples" / "readings.py", library)
    values, error = done.stdout.splitlines()
    assert (done.returncode, done.stderr, values) == (0, "", "[ 0.  6. 20. 42.]")
    assert "was freed after from_pointer" in error


def test_the_example_where_cudamalloc_fails(library):
    done = python(ROOT / "docs" / "examples" / "readings.py", library, CUDA_VISIBLE_DEVICES="")
    assert done.stderr.endswith("the pointer is a null pointer\n")
