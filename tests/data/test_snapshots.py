"""The copies that PyTorch's backward pass reads, on a GPU. Its own tests cover the host."""

import numpy as np
import pytest

import ptxexpr as px
from ptxexpr.cuda import streams
from ptxexpr.data.snapshots import snapshot
from tests.foreign import Foreign


@pytest.mark.parametrize("kind", ["f8", "f4", "i4", "u1"])
@pytest.mark.parametrize("index", [np.s_[:], np.s_[::-2, 1], np.s_[1:, ::-1], np.s_[2, 1, ...]])
@pytest.mark.parametrize("wait", [True, False])
def test_a_device_array_may_then_be_overwritten(device, kind, index, wait):
    base = np.arange(1, 9, dtype=kind).reshape(4, 2)
    original = Foreign(device, base, lambda table: table[index])
    with streams.using(1, wait=wait):
        copy = snapshot(original)
    original.overwrite(0 * base)
    assert not original.base().any()
    assert px.evaluate("x", {"x": copy}).tolist() == base[index].tolist()
