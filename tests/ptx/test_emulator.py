"""The executor must catch the faults that it is there to catch."""

import struct

import numpy as np
import pytest

import ptxexpr as px
from tests.emulator.executor import Program
from tests.emulator.memory import Fault, Memory

TEXT = px.to_ptx("2*x", dtype="float32")


def launch(text=TEXT, rows=9, shift=0, written=9):
    memory = Memory(capacity=1000)
    column, out = memory.allocate(36), memory.allocate(36)
    memory.copy_in(column, np.arange(written, dtype="f4").tobytes())
    Program(text).launch(memory, 2, 1, struct.pack("3Q", rows, column + shift, out))
    return np.frombuffer(memory.copy_out(out, 36), "f4")


def test_it_runs_a_kernel():
    assert launch().tolist() == list(range(0, 18, 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": 10}, "outside every allocation"),
        ({"rows": 8}, "nothing wrote"),
        ({"written": 8}, "nothing wrote"),
        ({"shift": 4}, "misaligned"),
        ({"text": TEXT.replace("cvta.to.global.u64", "mov.u64")}, "cvta"),
        ({"text": TEXT.replace(".param .u64 out", ".param .u32 out")}, "bytes of arguments"),
        ({"text": TEXT.replace("mad.lo.s64", "mad.lo.s32")}, "uint64 operand"),
    ],
)
def test_it_faults(change, message):
    with pytest.raises(Fault, match=message):
        launch(**change)
