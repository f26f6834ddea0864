"""The builder's types, the text of a kernel, and that ptxas accepts all of it."""

import functools
import re
import shutil
import struct
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import sympy

import ptxexpr as px
from ptxexpr import solver, terms
from ptxexpr.cuda import discovery, nvrtc
from ptxexpr.engines import loops
from ptxexpr.frontend.dialects import PLAIN
from ptxexpr.ops.machine import FLOAT32, FORMATS
from ptxexpr.ops.reductions import LARGEST, LOGISTIC, MOMENTS
from ptxexpr.ops.table import OPS
from ptxexpr.products import Members, Products
from ptxexpr.ptx.batch import BatchKernel
from ptxexpr.ptx.builder import Builder
from ptxexpr.ptx.derivatives import JacobianKernel, ProductsKernel
from ptxexpr.ptx.formula import FormulaKernel
from ptxexpr.ptx.gather import GatherKernel
from ptxexpr.ptx.interpreter import InterpreterKernel
from ptxexpr.ptx.layout import Access, Layout
from ptxexpr.ptx.loops import LoopKernel
from ptxexpr.ptx.module import Signature
from ptxexpr.ptx.targets import ARCHITECTURES
from ptxexpr.ptx.tiles import MergeKernel, Variant
from ptxexpr.ptx.types import F32, F64, POINTER, U32, U64
from ptxexpr.strided import STORAGE, View
from tests.conftest import simplified
from tests.foreign import Foreign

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


def test_arguments_are_packed_as_c_would():
    arguments = 2**40, 1.5, 2**33, 7, -2.5
    assert SIGNATURE.pack(arguments) == struct.pack("@QfQId", *arguments)
    for wrong in arguments[:-1], (2**40, 1.5, 2**33, 2**32, -2.5):
        with pytest.raises(struct.error):
            SIGNATURE.pack(wrong)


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


def tool(name, cuda):
    """From NVIDIA's wheels, or else from an installed toolkit."""
    folder = {12: "cuda_nvcc", 13: "cu13"}[cuda]
    path = Path(sysconfig.get_path("platlib"), "nvidia", folder, "bin", name)
    if (
        not path.exists()
        and (found := shutil.which(name))
        and f"release {cuda}." in run(found, "-V")
    ):
        return found
    return path if path.exists() else pytest.skip(f"no {name} of CUDA {cuda}")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not done.stderr
    return done.stdout


def solver_on_a_gpu():
    def view(dtype, axes):
        return View(0, np.dtype(dtype), (1,) * axes, (8,) * axes, 0, None)

    whole, flat, table = view("i8", 1), view("f8", 1), view("f8", 2)
    members = Members(whole, view("i4", 1), whole, view("i1", 1), table, table)
    numbers = view("i4", 2)
    scratch = solver.Scratch(flat, flat, flat, numbers, table)
    return solver.Solver(members, table, numbers, whole, scratch, 1, 1, 0.0, 0.0, 0.0, True, True)


@functools.cache
def kernels(dtype):
    """Between them, every operator and every kind of access."""
    fmt = FORMATS[dtype]
    calls = [f"{op.spellings[-1]}({', '.join(['x', 'y', '0.3'][: op.arity])})" for op in OPS]
    everything = simplified(" + ".join(calls))
    loads = [Access(storage, (i,), False) for i, storage in enumerate(STORAGE)]
    row = Access(dtype, (len(loads), len(loads) + 1), False)
    out = Access(dtype, (len(loads) + 2,), False)
    variants = (
        Variant(fmt),
        Variant(fmt, fmt is FLOAT32, MOMENTS, True),
        Variant(fmt, False, LOGISTIC),
    )

    own_loss = terms.read("log(cosh(prediction - target))^1.5", PLAIN)

    def total(columns):
        return simplified(" + ".join(f"x{i}" for i in range(columns)))

    return [
        *(InterpreterKernel(variant, False) for variant in variants[:2]),
        InterpreterKernel(variants[2], True),
        BatchKernel(simplified("sin(x)*y", "x**y", "2"), (3, 0), variants[1]),
        InterpreterKernel(Variant(fmt, False, own_loss, True, several=True), False),
        JacobianKernel(fmt, False, False),
        ProductsKernel(fmt, False, Products(scaled=True), False),
        LoopKernel.of(solver.advance, (solver_on_a_gpu(),), 4),
        GatherKernel(fmt),
        MergeKernel(LARGEST),
        FormulaKernel(everything, fmt, Layout.dense(2, dtype, lanes=1)),
        FormulaKernel(simplified("sin(x)*y"), fmt, Layout.dense(2, dtype, 16 // dtype.itemsize)),
        FormulaKernel(simplified("2"), fmt, Layout.dense(0, dtype, 16 // dtype.itemsize)),
        FormulaKernel(total(len(loads) + 2), fmt, Layout(3, 1, (*loads, row, out))),
        FormulaKernel(total(260), fmt, Layout.dense(260, dtype, lanes=1)),
    ]


def assemble(generators, arch, folder):
    ptxas = tool("ptxas", cuda=13 if int(arch[3:]) >= 75 else 12)
    for kernel in generators:
        (folder / "k.ptx").write_text(kernel.generate(arch).text)
        run(ptxas, "-c", f"-arch={arch}", folder / "k.ptx", "-o", folder / "k.o")
        assert (folder / "k.o").read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_it_assembles(arch, dtype, tmp_path):
    assemble(kernels(dtype), arch, tmp_path)


@pytest.mark.usefixtures("emulator", "read_on_the_gpu")
@pytest.mark.parametrize("arch", ["sm_60", "sm_75", "sm_121"])
def test_the_passes_assemble(arch, tmp_path, monkeypatch):
    seen, load = [], loops.load
    monkeypatch.setattr(loops, "load", lambda on, kernel: seen.append(kernel) or load(on, kernel))
    arrays = np.array([[0, px.VARIABLE, px.CONSTANT]]), np.array([[0, 1, 2.5]])
    there = (Foreign(discovery.SYSTEM.device(0), array) for array in arrays)
    population = px.Population.from_prefix(*there, [3], ["div"], dialect="gplearn")
    px.jacobian(population, np.ones((1, 2)), wrt=["X1"])
    assert [each.function.__name__ for each in seen] == ["_convert_one", "_rename", "_encode_one"]
    assemble(seen, arch, tmp_path)


@pytest.mark.parametrize("driver", [99_000, 12_000], ids=["cubin", "ptx"])
def test_it_links_with_the_math_library(driver, dtype, tmp_path):
    cuda = nvrtc.version()[0]
    module = InterpreterKernel(Variant(FORMATS[dtype]), True).generate("sm_75")
    inputs = {each.symbol: nvrtc.compile_function(each, 75, driver) for each in module.imports}
    for name, data in (inputs | {"kernel": module.text.encode()}).items():
        source, cubin = tmp_path / f"{name}.ptx", tmp_path / f"{name}.cubin"
        if data.startswith(b"\x7fELF"):
            cubin.write_bytes(data)
        else:
            source.write_bytes(data.rstrip(b"\0"))
            run(tool("ptxas", cuda), "-c", "-arch=sm_75", source, "-o", cubin)
    run(tool("nvlink", cuda), "-arch=sm_75", *tmp_path.glob("*.cubin"), "-o", tmp_path / "linked")
    assert b"libdevice_tgamma" in (tmp_path / "linked").read_bytes()
