"""The builder's types, and the text of a kernel."""

import re
import struct

import numpy as np
import pytest
import sympy

import ptxexpr as px
from ptxexpr.ptx.access_layout import Layout
from ptxexpr.ptx.builder import Builder
from ptxexpr.ptx.module import Signature
from ptxexpr.ptx.types import F32, F64, POINTER, U32, U64
from ptxexpr.util.strided import View

SIGNATURE = Signature({"p": POINTER, "a": F32, "n": U64, "i": U32, "b": F64})
MISUSES = {
    "two float widths": lambda k, p, a, n, i, b: k.add(a, b),
    "two integer widths": lambda k, p, a, n, i, b: k.mul(n, i),
    "a 32-bit index": lambda k, p, a, n, i, b: k.index(p, i, 4),
    "a count as an address": lambda k, p, a, n, i, b: k.load(F32, n),
    "a pointer without cvta": lambda k, p, a, n, i, b: k.store(k.load(POINTER, p), a),
    "cvta twice": lambda k, p, a, n, i, b: k.cvta(p),
    "arithmetic on an address": lambda k, p, a, n, i, b: k.mul(p, p),
    "a mixed vector": lambda k, p, a, n, i, b: k.store(p, a, b),
    "a 32-byte vector": lambda k, p, a, n, i, b: k.load_vector(F64, 4, p),
    "an immediate too large": lambda k, p, a, n, i, b: k.add(i, 2**32),
    "a number as a flag": lambda k, p, a, n, i, b: k.select(i, a, a),
    "a narrowing assignment": lambda k, p, a, n, i, b: k.assign(a, b),
    "a widening bitcast": lambda k, p, a, n, i, b: k.bitcast(U64, a),
    "an integer root": lambda k, p, a, n, i, b: k.sqrt(n),
    "a mixed call": lambda k, p, a, n, i, b: k.call("pow", a, b),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_the_builder_refuses(misuse):
    k = Builder("kernel", SIGNATURE)
    values = [k.param(name) for name in SIGNATURE.parameters]
    with pytest.raises(TypeError):
        MISUSES[misuse](k, *values)


def test_arguments_go_by_name_and_are_packed_as_c_would():
    values = 2**40, 1.5, 2**33, 7, -2.5
    (*_, count, last), expected = SIGNATURE.parameters, struct.pack("@QfQId", *values)
    arguments = dict(zip(SIGNATURE.parameters, values, strict=True))
    assert SIGNATURE.pack(dict(reversed(arguments.items()))) == expected
    with pytest.raises(struct.error):
        SIGNATURE.pack(arguments | {count: 2**32})
    del arguments[last]
    assert SIGNATURE.packer(arguments, [last])(-2.5) == expected
    with pytest.raises(KeyError, match=last):
        SIGNATURE.pack(arguments)
    with pytest.raises(KeyError, match=last):
        SIGNATURE.packer(dict(reversed(arguments.items())), [last])


def test_the_shape_of_a_kernel():
    text = px.to_ptx("k*x/y", dtype="float32", arch="sm_90", parameters=["k"])
    for part in (
        ".target sm_90",
        ".address_size 64",
        ".visible .entry",
        ".param .u64 rows",
        ".param .u64 column1",
        ".param .f32 parameter0",
        "cvta.to.global.u64",
        "ld.global.nc.v4.f32",
        "st.global.v4.f32",
        "div.rn.f32",
        "%nctaid.x",
    ):
        assert part in text
    assert not re.search(r"\.approx|\.ftz|\.full", text)
    assert px.compile("x/y").ptx == px.to_ptx("x/y", dtype="float64")


def test_a_name_cannot_reach_the_code():
    def code(name):
        text = px.to_ptx(sympy.Symbol(name) + 1)
        assert text.isascii()
        return re.sub(r"//.*", "", text)

    assert code("\n trap;\r*/ \0 é\u2028\\") == code("x")


def test_bad_arch_or_undeclared_name():
    with pytest.raises(px.PtxExprError, match="arch must be one of"):
        px.to_ptx("x", arch="sm_90\ntrap;")
    with pytest.raises(px.PtxExprError, match="'y' is in neither"):
        px.to_ptx("x + y", variables=["x"])


def test_a_row_of_a_table_is_read_in_vectors_that_stay_inside_it():
    single = np.dtype("f4")
    views = [View(4096 + 4 * i, single, (9,), (32,), 0, None) for i in (0, 1, 3, 4, 5, 6)]
    views.append(View(8192, single, (9,), (4,), 0, None))
    layout = Layout.of(views, [view.strides for view in views], lanes=4)
    assert [load.columns for load in layout.accesses[:-1]] == [(0, 1, None, 2), (3, 4), (5,)]
