"""Every kind of kernel links with the math library, for every GPU that this CUDA supports.

`make test` runs this under CUDA 12 and under CUDA 13.
"""

import dataclasses
import functools

import numpy as np
import pytest
from cuda.bindings.nvrtc import nvrtcGetSupportedArchs

import ptxexpr as px
from ptxexpr.backends.gpu import device_loop
from ptxexpr.cuda import discovery, linker, nvrtc
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.driver import Driver
from ptxexpr.frontend.dialects import PLAIN
from ptxexpr.integrations import evogp
from ptxexpr.losses import custom
from ptxexpr.losses.builtin import LOSSES, Objective
from ptxexpr.losses.gram import Gram
from ptxexpr.losses.reductions import L2, LINF, LOGISTIC, MOMENTS
from ptxexpr.ops.machine import FLOAT32, FLOAT64
from ptxexpr.ops.registry import CORE_OPS
from ptxexpr.passes.fuse import fuse
from ptxexpr.ptx.access_layout import Access, Layout
from ptxexpr.ptx.architectures import ARCHITECTURES, arch_for
from ptxexpr.ptx.builder import Builder
from ptxexpr.ptx.elementwise import FormulaKernel
from ptxexpr.ptx.gather import GatherKernel
from ptxexpr.ptx.interpreter import InterpreterKernel
from ptxexpr.ptx.merge import MergeKernel
from ptxexpr.ptx.module import Signature
from ptxexpr.ptx.straight_line import StraightLineKernel
from ptxexpr.ptx.types import F64, POINTER
from ptxexpr.runtime.sinks import Reduce, Store
from ptxexpr.util.strided import STORAGE
from ptxexpr.util.tuning import TUNING
from tests.conftest import WEAK, simplified
from tests.emulator.driver import EmulatedBindings
from tests.emulator.linker import LinkingBindings
from tests.foreign import Foreign

CAPABILITIES = [int(arch.removeprefix("sm_")) for arch in ARCHITECTURES]
TARGETS = [each for each in CAPABILITIES if each in nvrtcGetSupportedArchs()[1]]
# A driver that is older than NVRTC gets the library as PTX, and any other as cubins.
NEW_DRIVER, OLD_DRIVER = 99_000, 12_000
SCALED_MOMENTS = Reduce(MOMENTS, scaled=True)


def link(module, capability, driver=NEW_DRIVER):
    with (device := Device(Driver(LinkingBindings(capability, driver)), 0)):
        cubin = linker.link(device, module)
    assert cubin.startswith(b"\x7fELF")
    for name in module.entry, *(function.symbol for function in module.imports):
        assert f".text.{name}\0".encode() in cubin
    return cubin


@functools.cache
def generated(kernel, arch):
    return kernel.generate(arch)


@functools.cache
def kernels(fmt):
    """Return kernels that have between them every core operator and every kind of access."""
    dtype = fmt.dtype
    calls = [f"{op.spellings[-1]}({', '.join(['x', 'y', '0.3'][: op.arity])})" for op in CORE_OPS]
    everything = simplified(" + ".join(calls))
    loads = [Access(storage, (i,), False) for i, storage in enumerate(STORAGE)]
    row = Access(dtype, (len(loads), len(loads) + 1), False)
    out = Access(dtype, (len(loads) + 2,), False)
    own_loss = custom.read("log(cosh(prediction - target))^1.5", PLAIN)

    def total(columns):
        return simplified(" + ".join(f"x{i}" for i in range(columns)))

    return [
        InterpreterKernel(fmt, False, Store(), True),
        StraightLineKernel(
            simplified("sin(x)*y + x**y"), (3, 0), fmt, fmt is FLOAT32, SCALED_MOMENTS, True
        ),
        StraightLineKernel(simplified("2"), (), fmt, False, Store()),
        InterpreterKernel(fmt, False, Reduce(own_loss, scaled=True, several=True), False),
        InterpreterKernel(fmt, False, Store(several=True), False),
        InterpreterKernel(fmt, False, Reduce(L2), False, grouped=True, limits=WEAK),
        InterpreterKernel(fmt, False, Gram(scaled=True), False, limits=WEAK),
        GatherKernel(fmt),
        MergeKernel(LINF),
        MergeKernel(L2, LOSSES["r2"]),
        FormulaKernel(everything, fmt, Layout.dense(2, dtype, lanes=1)),
        FormulaKernel(simplified("sin(x)*y"), fmt, Layout.dense(2, dtype, 16 // dtype.itemsize)),
        FormulaKernel(fuse(simplified("sin(x)*y", "y", "2")), fmt, Layout.dense(2, dtype, 2)),
        FormulaKernel(simplified("2"), fmt, Layout.dense(0, dtype, 16 // dtype.itemsize)),
        FormulaKernel(total(len(loads) + 2), fmt, Layout(3, 1, (*loads, row, out))),
        FormulaKernel(total(260), fmt, Layout.dense(260, dtype, lanes=1)),
    ]


@pytest.fixture(scope="module")
def loop_kernels():
    """Return those of the readers and the encoder, as the engines make them."""
    seen, load = [], device_loop.load
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(discovery, "SYSTEM", discovery.System(Driver(EmulatedBindings())))
        patch.setattr(TUNING, "min_device_nodes", 0)
        patch.setattr(TUNING, "min_device_formulas", 1)
        patch.setattr(
            device_loop, "load", lambda on, kernel: seen.append(kernel) or load(on, kernel)
        )
        arrays = np.array([[0, px.VARIABLE, px.CONSTANT]]), np.array([[0, 1, 2.5]])
        there = (Foreign(discovery.SYSTEM.device(0), array) for array in arrays)
        population = px.Population.from_prefix(*there, [3], ["div"], dialect="gplearn")
        px.jacobian(population, np.ones((1, 2)), wrt=["X1"])
        leaf = np.zeros((1, 1), "f4"), np.zeros((1, 1), "i2"), np.ones((1, 1), "i2")
        evogp.to_population(*(Foreign(discovery.SYSTEM.device(0), array) for array in leaf))
    kinds = {each.function.__name__: each for each in reversed(seen)}
    assert kinds.keys() == {"_convert_one", "_rename", "_encode_one", "check_one", "_check_one"}
    return list(kinds.values())


def test_the_two_cudas_cover_every_target():
    newer = nvrtc.version() >= (13, 0)
    assert {each for each in CAPABILITIES if (each >= 75 if newer else each <= 87)} <= {*TARGETS}


@pytest.mark.parametrize("fmt", [FLOAT32, FLOAT64], ids=["float32", "float64"])
@pytest.mark.parametrize("capability", TARGETS)
def test_the_kernels_link(capability, fmt):
    for kernel in kernels(fmt):
        link(generated(kernel, arch_for(capability)), capability)


@pytest.mark.parametrize("fmt", [FLOAT32, FLOAT64], ids=["float32", "float64"])
def test_other_sinks_link_where_the_library_takes_most_registers(fmt):
    wavy = "(prediction - target)**4 + sin(prediction)"
    for kernel in (
        InterpreterKernel(fmt, False, Store(), False),
        InterpreterKernel(fmt, fmt is FLOAT32, SCALED_MOMENTS, False, limits=WEAK),
        InterpreterKernel(fmt, False, Gram(gradient=LOGISTIC), True),
        InterpreterKernel(fmt, False, Gram(loss=LOGISTIC), False),
        InterpreterKernel(fmt, False, Gram.fitting(Objective.of(wavy, None, False)), False),
    ):
        link(kernel.generate("sm_75"), 75)


def test_the_interpreter_links_with_the_library_as_ptx():
    link(InterpreterKernel(FLOAT64, False, Store(), False).generate("sm_75"), 75, OLD_DRIVER)


@pytest.mark.parametrize("capability", TARGETS)
def test_the_loops_link(capability, loop_kernels):
    for kernel in loop_kernels:
        link(generated(kernel, arch_for(capability)), capability)


@pytest.mark.parametrize("capability", TARGETS)
def test_text_that_names_the_target_links(capability):
    """As `to_ptx(arch=...)` writes it."""
    kernel = FormulaKernel(simplified("x**y"), FLOAT64, Layout.dense(2, FLOAT64.dtype, 2))
    link(kernel.generate(f"sm_{capability}"), capability)


@pytest.mark.parametrize("driver", [NEW_DRIVER, OLD_DRIVER], ids=["cubin", "ptx"])
def test_the_library_keeps_within_any_kernels_registers(driver):
    """No release of libdevice has a float64 `pow` that takes so few of its own accord."""
    for limit in 96, 40:  # and the second must not be given the first's functions from the cache
        k = Builder("everything", Signature({"x": POINTER}))
        x = k.load(F64, k.param("x"))
        for function in library():
            x = k.cvt(F64, k.call(function.name, *[k.cvt(function.type, x)] * function.arity))
        k.store(k.param("x"), x)
        link(module := k.finish("sm_75", limit), 75, driver)
    with pytest.raises(px.PtxExprError, match="cuLinkComplete failed"):
        link(dataclasses.replace(module, max_registers=None), 75, driver)


def library():
    modules = (
        generated(InterpreterKernel(f, False, Store(), True), "sm_75") for f in (FLOAT32, FLOAT64)
    )
    return [function for module in modules for function in module.imports]
