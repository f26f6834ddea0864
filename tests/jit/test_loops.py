"""Python compiled to PTX, against Python."""

import inspect
import math
import runpy
import shutil
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ptxexpr as px
from ptxexpr.backends.gpu.device_loop import DeviceLoop
from ptxexpr.cuda.copies import to_device, to_host
from ptxexpr.fitting import lm_step
from ptxexpr.jit import loops
from ptxexpr.jit.translator import map_leaves
from ptxexpr.ptx.parallel_for import LoopKernel
from ptxexpr.util import sources

LIMIT = 5


class Work(NamedTuple):
    table: np.ndarray
    small: np.ndarray
    out: np.ndarray
    scale: float
    flag: bool


def first_above(line, least):
    for i in range(3, -1, -1):
        if line[i] > least:
            return i, line[i]
    return -1, -math.inf


def everything(i, work):
    line, out = work.table[i], work.out[i]
    place, value = first_above(line, work.scale)
    out[0], out[1] = place, value
    a, b, steps = 0, 1, 0
    while True:
        a, b = b, a + b
        steps += 1
        if b > i or steps == LIMIT:
            break
    out[2] = a / b + (i + 1) // 2 - -steps
    for j in range(work.small[i], 3):
        j = 2 * j  # which does not disturb the loop
        out[3] += j
    rest = line[1:]
    out[4] = min(rest[0], rest[1]) * max(rest[2], 0) if work.flag else 0.0
    out[5] = float(np.float32(math.sqrt(abs(line[0])))) if math.isfinite(line[0]) else -1.0
    if i > 0 and work.table[i - 1, 0] < 0 <= line[0]:  # which must not read before the table
        out[6] = 1
    elif not line[0] >= 0:
        out[6] = 2
    else:
        out[6] = 3
    work.small[i] = -work.small[i]


def test_the_subset(device, monkeypatch):
    monkeypatch.setitem(loops.HELPERS, first_above, None)
    rng = np.random.default_rng(0)
    table = rng.normal(size=(40, 4))
    table.flat[::7], table.flat[::11] = np.nan, np.inf
    work = Work(table, rng.integers(-2, 5, 40, np.int8), np.zeros((40, 7)), 0.5, True)
    with device:
        there = map_leaves(lambda x: to_device(device, x) if np.ndim(x) else x, work)
        DeviceLoop(device, everything, threads=3).queue(len(table), None, there)
        results = [to_host(device, view) for view in (there.out, there.small)]
    with np.errstate(all="ignore"):
        for i in range(len(table)):
            everything(i, work)
    assert_array_equal(results[0], work.out)
    assert_array_equal(results[1], work.small)


def a_list(i, x):
    return [i]


def a_power(i, x):
    return x**2


def another_type(i, x):
    i += x


def a_loop_with_an_else(i, x):
    for _ in range(i):
        x += 1
    else:
        x = 0.0


def an_unknown_call(i, x):
    return math.exp(x)


@pytest.mark.parametrize(
    "function", [a_list, a_power, another_type, a_loop_with_an_else, an_unknown_call]
)
def test_what_it_cannot_compile_is_refused(function):
    with pytest.raises(TypeError):
        LoopKernel.of(function, (1.0,), 1).generate("sm_90")


def test_a_helper_is_read_as_it_was_imported(monkeypatch):
    expected = inspect.getsource(lm_step.advance)
    monkeypatch.setattr(inspect, "getsource", None)  # which would read today's file
    assert sources.text_of(lm_step.advance) == expected


def test_a_fit_needs_no_source(device, monkeypatch):
    monkeypatch.setattr(sources, "TEXTS", {})
    monkeypatch.setattr("ptxexpr.backends.gpu.backend.DeviceLoop", None)
    assert px.fit("1.5*x", px.Dataset({"x": [1, 2]}, [3, 6])).params == pytest.approx([3])


def test_an_editors_lock_file_is_no_source(tmp_path):
    shutil.copy(sources.__file__, tmp_path)
    (tmp_path / ".#sources.py").symlink_to("nowhere")
    path = str(tmp_path / "sources.py")
    assert list(runpy.run_path(path)["TEXTS"]) == [path]
