"""A `DeviceArray` as numbers and as text. NumPy is the reference."""

import numpy as np
import pytest

import ptxexpr as px
from ptxexpr.cuda import copies, discovery


def on(device, values):
    with device:
        view = copies.to_device(device, values)
        device.synchronize()
    return px.DeviceArray(view)


@pytest.mark.parametrize("value", [np.float32(2.5), np.int64(-(2**60) - 1), np.int8(0), np.True_])
def test_one_number(value, device):
    array = on(device, value[...])
    for convert in float, int, bool, str, "{:.2f}".format, lambda a: a.item(), lambda a: a.tolist():
        assert repr(convert(array)) == repr(convert(value[...]))
    assert on(device, value[None, None]).item() == value
    with pytest.raises(TypeError, match="no length"):
        len(array)
    with pytest.raises(TypeError, match=r"compare .item\(\)"):
        _ = array == value.item()
    assert array == array and array in {array}


@pytest.mark.parametrize("shape", [(0,), (2, 3)])
def test_what_is_not_one_number(shape, device):
    array = on(device, values := np.ones(shape))
    assert (len(array), array.tolist()) == (len(values), values.tolist())
    errors = {float: TypeError, int: TypeError, bool: ValueError, px.DeviceArray.item: ValueError}
    for convert, error in errors.items():
        with pytest.raises(error, match="is not one number"):
            convert(array)


@pytest.mark.parametrize(
    "shape", [(0,), (0, 3), (5,), (2, 3), (1001,), (70_000,), (40, 900), (2, 30_000), (9, 8, 700)]
)
def test_it_prints_as_numpy_does(shape, device):
    values = np.random.default_rng(0).normal(size=shape).astype("f4")
    array = on(device, values)
    assert str(array) == str(values)
    expected = repr(values).replace("array(", "DeviceArray(")[:-1] + ", device='cuda:0')"
    if "shape=" in expected or values.size <= 1000:  # as NumPy has added since 2.2
        assert repr(array).split() == expected.split()
    with np.printoptions(edgeitems=1, threshold=4, precision=2):
        assert str(array) == str(values)


def test_printing_downloads_little_and_works_when_closed(emulator):
    array = on(discovery.SYSTEM.device(0), np.zeros((50, 20_000), "i4"))
    assert "..." in repr(array) and emulator.moved["down"] < 1000
    array.close()
    assert str(array) == "DeviceArray(shape=(50, 20000), dtype=int32, device='cuda:0', closed)"
