"""The executor must catch the faults that it is there to catch."""

import struct

import numpy as np
import pytest

import ptxexpr as px
from tests.emulator.executor import Program
from tests.emulator.memory import Fault, Memory

TEXT = px.to_ptx("2*x", dtype="float32")
STORE = "st.global.u32 [%rd1], %r1;"


def launch(text=TEXT, rows=9, shift=0, written=9):
    memory = Memory(capacity=1000)
    column, out = memory.allocate(36), memory.allocate(36)
    memory.copy_in(column, np.arange(written, dtype="f4").tobytes())
    Program(text).launch(memory, 2, 1, struct.pack("3Q", rows, column + shift, out))
    return np.frombuffer(memory.copy_out(out, 36), "f4")


def test_it_runs_a_kernel():
    assert launch().tolist() == list(range(0, 18, 2))


def test_what_a_kernel_leaves_unwritten_comes_as_nan():
    assert np.isnan(launch(rows=8)).tolist() == [False] * 8 + [True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": 10}, "outside every allocation"),
        ({"rows": 0}, "nothing wrote"),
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


def run(body, threads=32):
    """Run instructions that find the thread's number in %r0, and return the words at %rd0."""
    text = f""".address_size 64
    .visible .entry k(.param .u64 out) {{
        .reg .u32 %r<2>;
        .reg .u64 %rd<2>;
        .reg .pred %p<1>;
        .shared .align 16 .b8 shared0[64];
        ld.param.u64 %rd0, [out];
        cvta.to.global.u64 %rd0, %rd0;
        mov.u32 %r0, %tid.x;
        mad.wide.u32 %rd1, %r0, 4, %rd0;
        setp.lt.u32 %p0, %r0, 2;
        {body}
        ret;
    }}"""
    memory = Memory(capacity=1000)
    out = memory.allocate(4 * threads)
    Program(text.replace("; ", ";\n")).launch(memory, 1, threads, struct.pack("Q", out))
    return np.frombuffer(memory.copy_out(out, 4 * threads), "u4").tolist()


def test_threads_that_diverge_keep_their_own_registers():
    body = "@%p0 bra JOIN; add.u32 %r1, %r0, 10; JOIN:\nst.global.u32 [%rd1], %r1;"
    assert run(body, threads=4) == [0xCDCDCDCD, 0xCDCDCDCD, 12, 13]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("st.global.u32 [%rd0], %r0;", "two threads store"),
        ("mul.lo.u32 %r1, %r0, 4; st.shared.u32 [%r1], %r0;", "outside the shared array"),
        ("ld.shared.u32 %r1, [%r0];", "nothing wrote"),
        (STORE, "a register that nothing wrote"),
        ("mov.u32 %r1, shared0; st.local.u32 [%r1], %r0;", "outside the local array"),
        ("trap;", "trapped"),
        ("@%p0 bra END; bar.warp.sync 0xffffffff; END:", "without its whole warp"),
        (
            "selp.u32 %r1, 0, 1, %p0; T: .branchtargets A, A; brx.idx.uni %r1, T; A:",
            "diverges at a uniform branch",
        ),
    ],
)
def test_it_faults_across_threads(body, message):
    with pytest.raises(Fault, match=message):
        run(body)


def test_fma_rounds_once(dtype):
    epsilon, kind = np.finfo(dtype).eps, f"f{8 * dtype.itemsize}"

    def literal(x):
        bits = np.array(x, dtype.newbyteorder(">")).tobytes().hex()
        return f"0{'f' if dtype == np.float32 else 'd'}{bits}"

    for *operands, expected in (1 + epsilon, 1 - epsilon, -1, -(epsilon**2)), (2, 3, 4, 10):
        body = f""".reg .{kind} %f<1>; fma.rn.{kind} %f0, {", ".join(map(literal, operands))};
            setp.eq.{kind} %p0, %f0, {literal(expected)}; selp.u32 %r1, 1, 0, %p0; {STORE}"""
        assert run(body, threads=1) == [1]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("div.s32 %r1, -7, 2;", -3),
        ("rem.s32 %r1, -7, 2;", -1),
        ("div.u32 %r1, 7, 0xffffffff;", 0),
        ("shl.b32 %r1, 1, 32;", 0),
        ("shr.u32 %r1, 0x80000000, 40;", 0),
        ("shr.s32 %r1, -8, 40;", -1),
        ("cvt.rzi.s32.f64 %r1, 0d7FE0000000000000;", 2**31 - 1),
    ],
)
def test_integers_follow_ptx_where_the_host_differs(body, expected):
    assert run(f"{body} {STORE}", threads=1) == [expected % 2**32]
