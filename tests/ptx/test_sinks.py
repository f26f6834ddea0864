"""The two tile kernels with their sinks, run by the emulator without the launcher."""

import pickle
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ptxexpr.frontend import read
from ptxexpr.frontend.dialects import PLAIN
from ptxexpr.losses import custom
from ptxexpr.losses.gram import Gram
from ptxexpr.losses.reductions import L2, LINF
from ptxexpr.ops.machine import FLOAT32, FORMATS
from ptxexpr.passes.bind_names import Resolver, Role
from ptxexpr.passes.pipeline import EncodeOptions, encode, simplified
from ptxexpr.ptx import interpreter, straight_line
from ptxexpr.ptx.builder import WARP
from ptxexpr.ptx.interpreter import InterpreterKernel
from ptxexpr.ptx.sinks.base import BaseEmitter
from ptxexpr.ptx.sinks.targets import interleave
from ptxexpr.ptx.straight_line import StraightLineKernel
from ptxexpr.ptx.types import U32, immediate
from ptxexpr.runtime.sinks import Reduce, Store
from tests.emulator.executor import Program
from tests.emulator.memory import Memory

# Five segments leave most warps of a straight-line kernel's last block without rows, and the last
# segment ends inside a tile.
ROWS, SPAN, SEGMENTS = 2200, 512, 5
PADDED_ROWS, PITCH = 2304, 9

SOURCE = read("k*x/y").program
RESOLVER = Resolver(
    SOURCE.variables,
    [Role.PARAMETER if name == "k" else Role.VARIABLE for name in SOURCE.variables],
)
PROGRAM = simplified(SOURCE, RESOLVER)
PLACES = 1, 0  # so the table is (y, x)
K = 1.5


def data(dtype):
    """Return x and y. The zeros of x send some rows down the slow path of float32 division."""
    x, y = np.random.default_rng(0).uniform(1, 2, (2, ROWS)).astype(dtype)
    x[::301] = 0
    return x, y


def padded(array, mode="edge"):
    return np.pad(array, (0, PADDED_ROWS - ROWS), mode)


def run(kernel, out, **arguments):
    """Launch a kernel on the formula and `data`, and return what it leaves in a copy of `out`."""
    module, memory = kernel.generate("sm_75"), Memory(capacity=2**20)
    x, y = data(kernel.format.dtype)
    code = encode(SOURCE, EncodeOptions(RESOLVER, PLACES)).code
    blocks = -(-SEGMENTS // (module.threads // WARP))
    arguments |= {"count": 1, "tasks": blocks, "workers": blocks, "first_segment": 0, "queue": 0}
    arguments |= {"rows": ROWS, "span": SPAN, "plain_rows": ROWS, "out": out}
    arguments |= {"table": np.stack([padded(y), padded(x)]), "pitch": PITCH}
    arguments |= {"parameters": np.array([K]), "parameters_pitch": 0}
    arguments |= {"words": code.words, "spans": code.spans, "spill": out, "spill_bytes": 0}
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            arguments[name] = memory.allocate(value.nbytes)
            memory.copy_in(arguments[name], value.tobytes())
    parameters = module.signature.parameters
    layout = "@" + "".join(of.code for of in parameters.values())
    packed = struct.pack(layout, *(arguments[name] for name in parameters))
    Program(module.text).launch(memory, blocks, module.threads, packed)
    return np.frombuffer(memory.copy_out(arguments["out"], out.nbytes), out.dtype)


def both_kernels(dtype, sink):
    fmt = FORMATS[dtype]
    return [
        InterpreterKernel(fmt, False, sink, False),
        StraightLineKernel(PROGRAM, PLACES, fmt, False, sink),
    ]


def test_both_kernels_store_numpys_bits(dtype):
    x, y = data(dtype)
    for kernel in both_kernels(dtype, Store()):
        assert_array_equal(run(kernel, np.full(ROWS, -1, dtype), out_pitch=0), K * x / y)


@pytest.mark.parametrize(
    ("reduction", "reference"),
    [(L2, lambda errors: np.sum(errors**2)), (LINF, lambda errors: np.max(abs(errors)))],
    ids=["l2", "linf"],
)
def test_both_kernels_reduce_each_segment_to_the_same_bits(reduction, reference, dtype):
    (x, y), targets = data(dtype), np.linspace(0, 1, ROWS)
    arguments = {
        "targets": interleave(padded(targets), FORMATS[dtype]),
        "weights": interleave(padded(np.ones(ROWS), "constant"), FORMATS[dtype]),
        "setting": 0.0,
        "failed": np.zeros(1, np.uint32),
        "out_pitch": SEGMENTS,
    }
    interpreted, compiled = (
        run(kernel, np.zeros(SEGMENTS), **arguments)
        for kernel in both_kernels(dtype, Reduce(reduction))
    )
    errors = np.split(K * x / y - targets, range(SPAN, ROWS, SPAN))
    assert_allclose(interpreted, [*map(reference, errors)], rtol=1e-14)
    assert_array_equal(compiled, interpreted)


class CountEmitter(BaseEmitter):
    """Counts the values below the sink, which is a number, into (segments, lanes)."""

    def begin(self, task):
        self._count = self._k.variable(immediate(U32, 0))
        return task

    def take(self, task, tile, outputs):
        k = self._k
        for value in outputs.value:
            with k.when(k.compare("lt", value, immediate(value.type, self._sink))):
                k.assign(self._count, k.add(self._count, 1))

    def end(self, task):
        k = self._k
        with k.when(k.compare("lt", task.first, task.stop)):
            index = k.mad(task.segment, WARP, self._loop.lane)
            k.store(k.element(k.param("out"), index, U32.size), self._count)


def test_a_new_sink_is_one_class_that_serves_both_kernels(dtype, monkeypatch):
    for module in interpreter, straight_line:
        monkeypatch.setattr(module, "emitter_class", lambda _: CountEmitter)
    x, y = data(dtype)
    values = K * x / y
    limit = float(values[-1])  # which the padding, as it repeats the last row, is not below
    expected = [np.sum(part < limit) for part in np.split(values, range(SPAN, ROWS, SPAN))]
    for kernel in both_kernels(dtype, limit):
        counts = run(kernel, np.zeros(SEGMENTS * WARP, np.uint32), out_pitch=0)
        assert_array_equal(counts.reshape(SEGMENTS, WARP).sum(axis=1), expected)


def test_generators_are_distinct_keys_that_survive_pickling():
    own = custom.read("abs(prediction - target)^3", PLAIN)
    single = [Store(), Reduce(L2), Reduce(own), Reduce(L2, scaled=True), Reduce(L2, several=True)]
    several = [Store(several=True), Gram(), Gram(scaled=True), Gram(gradient=own)]
    kernels = [InterpreterKernel(FLOAT32, False, sink, False) for sink in single + several]
    kernels += [StraightLineKernel(PROGRAM, PLACES, FLOAT32, False, sink) for sink in single]
    assert len({*kernels}) == len({*map(pickle.dumps, kernels)}) == len(kernels)
    assert {*pickle.loads(pickle.dumps(kernels))} == {*kernels}


def test_a_straight_line_kernel_refuses_what_it_cannot_run():
    with pytest.raises(ValueError, match="one formula, not 2"):
        StraightLineKernel(
            PROGRAM.take(np.array([0, 0])), PLACES, FLOAT32, False, Store()
        ).generate("sm_75")
    for sink in Store(several=True), Gram():
        with pytest.raises(ValueError, match="several outputs"):
            StraightLineKernel(PROGRAM, PLACES, FLOAT32, False, sink).generate("sm_75")
