"""Python compiled for the host and to PTX, against Python."""

import inspect
import math
import runpy
import shutil
import threading
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ptxexpr as px
from ptxexpr.backends.gpu.device_loop import DeviceLoop
from ptxexpr.cuda.copies import to_device, to_host
from ptxexpr.fitting import lm_step
from ptxexpr.jit.builder import map_leaves
from ptxexpr.jit.loops import Loop, atomic_add, helper, read_only
from ptxexpr.ptx.parallel_for import LoopKernel
from ptxexpr.util import sources

LIMIT = 5


class Work(NamedTuple):
    table: np.ndarray
    small: np.ndarray
    out: np.ndarray
    scale: float
    flag: bool


@helper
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


def new_work():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(40, 4))
    table.flat[::7], table.flat[::11] = np.nan, np.inf
    return Work(table, rng.integers(-2, 5, 40, np.int8), np.zeros((40, 7)), 0.5, True)


def test_the_subset_on_the_host():
    work, expected = new_work(), new_work()
    Loop(everything).over_ranges([(2, 37)], work)
    with np.errstate(all="ignore"):
        for i in range(2, 37):
            everything(i, expected)
    assert_array_equal(work.out, expected.out)
    assert_array_equal(work.small, expected.small)


def test_the_subset(device):
    work = new_work()
    table = work.table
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
    with pytest.raises(TypeError):
        Loop(function)(1, 1.0)


def integers(a, b):
    return a // b, a % b, a // 4, a % 8, abs(a) + (a >> 3), max(a, b, 7) * 3, a < b


def test_host_integers_are_pythons_in_64_bits():
    loop = Loop(integers)
    for a in 0, 13, -13, 12, -12, 2**60 + 1, -(2**60) - 1:
        for b in 3, -3, 2**40:
            assert loop(a, b) == integers(a, b)
    assert loop(np.int32(1), np.uint8(2))[-1] is True
    with pytest.raises(OverflowError):
        loop(2**63, 1)


def last_element(cube, doubled):
    x = float(cube[len(cube) - 1, cube.shape[1] - 1][cube.shape[2] - 1])
    return 2 * x if doubled else x


def test_each_call_gets_the_code_for_its_types():
    loop, cube = Loop(last_element), -np.arange(24).reshape(2, 3, 4)
    for dtype in "i8", "f8", "f4", "i4", "u4", "i2", "u2", "i1", "u1", "?":
        array = cube.astype(dtype)
        assert loop(array, False) == float(array.flat[-1])
        assert loop(array, np.True_) == loop(array, 0.5) == 2 * float(array.flat[-1])


CUBE = np.ones((2, 2, 2))


@pytest.mark.parametrize(
    "wrong",
    [
        CUBE.T,
        CUBE[:, :, ::-1],
        CUBE.astype(CUBE.dtype.newbyteorder()),
        CUBE.astype(np.complex64),
        CUBE.astype(np.uint64),
        CUBE.astype("M8[s]"),
        np.zeros(65, np.uint8)[1:].view(np.float64).reshape(CUBE.shape),
        CUBE.tolist(),
        None,
        (CUBE,) * 1000,
        ((CUBE,) * 100,) * 100,
    ],
)
def test_an_argument_is_never_misread(wrong):
    loop = Loop(last_element)
    assert loop(CUBE, False) == 1
    with pytest.raises(TypeError):
        loop(wrong, False)


def store(array, index, value):
    array[index] = value


def store_last(array):
    array[-1] = 0


def test_what_a_store_refuses():
    loop, flags = Loop(store), np.zeros(2, bool)
    loop(flags, 1, 256)
    assert flags.view(np.uint8).tolist() == [0, 1]
    for message, arguments in {
        "writable": (read_only(flags), 1, 256),
        "one element": (np.zeros((2, 2)), 0, 1.0),
        "too many": (np.zeros(2), (0, 0), 1.0),
        "a float": (np.zeros(2, int), 0, 1.5),
        "an integer": (np.zeros(2), 0.0, 1.5),
    }.items():
        with pytest.raises(TypeError, match=message):
            loop(*arguments)
    with pytest.raises(TypeError, match="from the end"):
        Loop(store_last)(np.zeros(2))


def wait_for_python(flags, tries):
    flags[0] = 1
    for _ in range(tries):  # noqa: SIM110
        if atomic_add(flags, 1, 0):
            return True
    return False


def test_a_loop_releases_the_gil():
    flags = np.zeros(2, np.int64)

    def answer():
        while not flags[0]:
            pass
        flags[1] = 1

    (thread := threading.Thread(target=answer, daemon=True)).start()
    assert Loop(wait_for_python)(flags, 10**10)
    thread.join()


def add_square(i, totals):
    totals[i] += i * i


@pytest.mark.parametrize("ranges", [[], [(2, 5)], [(0, 3), (3, 3), (4, 90), (95, 100)]])
def test_each_range_is_run_once(ranges):
    Loop(add_square).over_ranges(ranges, totals := np.zeros(100, np.int64))
    assert totals.tolist() == [i * i * any(a <= i < b for a, b in ranges) for i in range(100)]


def test_a_helper_is_read_as_it_was_imported(monkeypatch):
    expected = inspect.getsource(lm_step.advance)
    monkeypatch.setattr(inspect, "getsource", None)  # which would read today's file
    assert sources.text_of(lm_step.advance) == expected


def test_a_fit_needs_no_source_read_on_import(device, monkeypatch):
    monkeypatch.setattr(sources, "TEXTS", {})
    assert px.fit("1.5*x", px.Dataset({"x": [1, 2]}, [3, 6])).params == pytest.approx([3])


def test_missing_source_is_explained():
    exec("def lost(): pass", scope := {})
    with pytest.raises(px.PtxExprError, match="source"):
        Loop(scope["lost"])()


def test_an_editors_lock_file_is_no_source(tmp_path):
    shutil.copy(sources.__file__, tmp_path)
    (tmp_path / ".#sources.py").symlink_to("nowhere")
    path = str(tmp_path / "sources.py")
    assert list(runpy.run_path(path)["TEXTS"]) == [path]
