"""Launches are sized for the GPU, and their sizes change no result's bits."""

import ctypes
import signal
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ptxexpr as px
from ptxexpr.api import evaluation
from ptxexpr.backends.gpu import device_loop
from ptxexpr.cuda import discovery
from ptxexpr.cuda.copies import to_host
from ptxexpr.cuda.device import Throughput
from ptxexpr.cuda.driver import Driver
from ptxexpr.cuda.kernel import Kernel
from ptxexpr.cuda.memory import zeros
from ptxexpr.util.fifo_cache import FifoCache
from tests.emulator.driver import EmulatedBindings
from tests.foreign import Foreign

ROWS = 35_001  # 35 segments, which is 9 blocks of a straight-line kernel
TABLE = np.random.default_rng(0).uniform(0.5, 2, (ROWS, 4))
FORMULAS = ["1.5*x0 + x1/x2", "x3 - 0.5", "(x0 + 2.5)*(x1 - x3)*x2"]
FAILING = "1/(x0 - 0.25)"  # in one segment alone
TABLE[20_000, 0] = 0.25


def card(multiprocessors, megahertz, ratio, capability):
    return {
        "capability": capability,
        "MULTIPROCESSOR_COUNT": multiprocessors,
        "CLOCK_RATE": 1000 * megahertz,
        "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": ratio,
    }


H100, T4 = card(132, 1980, 2, (9, 0)), card(40, 1590, 32, (7, 5))
RTX_4060 = card(24, 2460, 64, (8, 9))


def install(monkeypatch, attributes):
    monkeypatch.setattr(
        discovery, "SYSTEM", discovery.System(Driver(EmulatedBindings(**attributes)))
    )
    monkeypatch.setattr(evaluation, "_cache", FifoCache(8))
    return discovery.SYSTEM.device(0)


@pytest.fixture
def launches(monkeypatch):
    """Record the arguments of each launch by name."""
    seen, queue = [], Kernel._queue

    def record(kernel, blocks, packed):
        arguments = kernel._signature.pack_in_order.__self__.unpack(packed)
        seen.append(dict(zip(kernel._signature.parameters, arguments, strict=True)))
        queue(kernel, blocks, packed)

    monkeypatch.setattr(Kernel, "_queue", record)
    return seen


@pytest.mark.parametrize(("attributes", "teraflops"), [(H100, 67), (T4, 8.1), (RTX_4060, 15.1)])
def test_the_peak_rate_is_the_data_sheets(attributes, teraflops, monkeypatch):
    rate = install(monkeypatch, attributes).speed.float32_rate
    assert_allclose(2 * rate, 1e12 * teraflops, rtol=0.01)  # as a fused multiply-add counts as two


@pytest.mark.gpu
def test_a_real_gpu_has_plausible_attributes():
    multiprocessors, rate, ratio = discovery.SYSTEM.device(0).speed
    assert 64 * 3e8 < rate / multiprocessors < 128 * 4e9 and 2 <= ratio <= 128


def dataset(table, targets=1):
    return px.Dataset(table, table[:, 0] if targets == 1 else table[:, :targets], table[:, 1])


def population():
    return px.Population(FORMULAS, parameters="constants")


def fit(table, _):
    result = px.fit(FORMULAS[0], dataset(table), iterations=2, linear_scaling=True)
    return np.append(result.population.constants, result.loss)


def strided(table, device):
    """Read two axes that cannot be joined, one of them backwards, beside a broadcast column."""
    x = Foreign(device, table.reshape(3, -1, 4), lambda a: a[::-1, 1:, 2])
    y = Foreign(device, table[: ROWS // 3 - 1, 0].copy())
    return px.evaluate("x*k - y", {"x": x, "y": y}, params={"k": 3}, engine="compiled").to_numpy()


def repeated(table, device):
    f, x = px.compile("x*x + 1"), Foreign(device, table[:, 0].copy())
    return [f(x).to_numpy() for _ in range(2)]


CALLS = {
    "evaluate": lambda t, _: px.evaluate(FORMULAS, t),
    "one formula": lambda t, _: px.evaluate(FORMULAS[0], t, engine="interpreted"),
    "a batch": lambda t, _: px.evaluate(FORMULAS, t, engine="compiled"),
    "a kernel": lambda t, _: px.evaluate(FORMULAS[2], t, engine="compiled"),
    "strided": strided,
    "repeated": repeated,
    "score": lambda t, _: px.score([*FORMULAS, FAILING], dataset(t)),
    "a batch's score": lambda t, _: px.score([*FORMULAS, FAILING], dataset(t), engine="compiled"),
    "several targets": lambda t, _: px.score(FORMULAS[0], dataset(t, 2), loss="mae"),
    "jacobian": lambda t, _: px.jacobian(population(), t),
    "gradient": lambda t, _: np.concatenate(px.gradient(population(), dataset(t)), axis=None),
    "fit": fit,
}


@pytest.mark.parametrize("call", CALLS)
def test_a_slow_gpu_takes_more_launches_to_the_same_bits(
    call, dtype, device, launches, monkeypatch
):
    table = TABLE.astype(dtype)
    expected = np.asarray(CALLS[call](table, device))
    whole = len(launches)
    if device.name == "NumPy":
        device = install(monkeypatch, card(1, 0.001, 4, (7, 5)))
    else:
        monkeypatch.setattr(device, "speed", Throughput(1, 64e3, 4))
        monkeypatch.setattr(evaluation, "_cache", FifoCache(8))
    launches.clear()
    assert np.asarray(CALLS[call](table, device)).tobytes() == expected.tobytes()
    assert len(launches) >= whole + 2
    # One formula over all the rows is already too long, so the rows must have been cut.
    assert any(each.get("first_segment") or "length1" in each for each in launches) or (
        max(each["rows"] for each in launches) < ROWS
    )


def planned(monkeypatch, attributes, launches, call):
    """Return the launches of the interpreter, on a GPU that runs nothing."""
    install(monkeypatch, attributes)
    monkeypatch.setattr(EmulatedBindings, "_cuLaunchKernel", lambda *_: None)
    monkeypatch.setattr(EmulatedBindings, "_cuMemcpyDtoHAsync", zero_fill)
    launches.clear()
    call()
    return [each for each in launches if "tasks" in each]


def zero_fill(_, host, address, size, stream):
    ctypes.memset(host, 0, size)


def chain(nodes, step="({} + x0)*x0"):
    """Write a formula of about this many nodes, no part of which is repeated."""
    text = "x0"
    for _ in range(nodes // 4):
        text = step.format(text)
    return text


def score_of(formulas, dtype, rows=2**20, **options):
    x = np.ones(rows, dtype)
    return lambda: px.score(formulas, px.Dataset(x[:, None], x, memory_budget=5e8), **options)


@pytest.mark.parametrize(
    ("attributes", "dtype", "peak"),
    [(H100, "f4", 67e12), (H100, "f8", 34e12), (T4, "f4", 8.1e12), (T4, "f8", 0.25e12)],
)
def test_a_launch_takes_about_a_tenth_of_a_second(attributes, dtype, peak, launches, monkeypatch):
    """The H100's measured nodes a second are a tenth of its peak FLOPS, in either format."""
    count = int(peak / 10 / 2**20 / 4000 / 3)  # a third of a second's worth
    call = score_of([chain(4000)] * count, dtype)
    tasks = max(each["tasks"] for each in planned(monkeypatch, attributes, launches, call))
    assert 0.05 < tasks * launches[-2]["span"] * 4000 / (peak / 10) < 0.25


def test_one_long_formula_among_short_ones_is_cut_by_rows(launches, monkeypatch):
    call = score_of(["x0"] * 500 + [chain(20_000)] + ["x0"] * 500, "f8")
    first, *long, last = planned(monkeypatch, T4, launches, call)
    assert (first["count"], last["count"], {each["count"] for each in long}) == (500, 500, {1})
    assert len(long) > 4 and sum(each["tasks"] for each in long) * first["span"] == 2**20


@pytest.mark.parametrize(
    ("step", "options"),
    [("({} + x0)**x0", {}), ("erfc({} + x0)*x0", {}), ("({} + x0)*x0", {"loss": "log_loss"})],
)
def test_costly_work_in_float32_gets_shorter_launches(step, options, launches, monkeypatch):
    def largest(step, **options):
        call = score_of([chain(40, step)] * 3000, "f4", **options)
        return max(each["tasks"] for each in planned(monkeypatch, RTX_4060, launches, call))

    assert largest(step, **options) < 0.7 * largest("({} + x0)*x0")


def test_ctrl_c_stops_one_formula_between_its_rows(launches, monkeypatch, handlers):
    install(monkeypatch, card(1, 0.001, 32, (7, 5)))
    data, launch = dataset(TABLE), Kernel.launch

    def launch_and_interrupt(*arguments):
        launch(*arguments)
        signal.raise_signal(signal.SIGINT)

    launches.clear()
    monkeypatch.setattr(Kernel, "launch", launch_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        px.score(FORMULAS[0], data)
    assert [each["tasks"] for each in launches] == [1]


def count_up(item, counts):
    counts[item] += item


@pytest.mark.parametrize(
    ("seconds_per_item", "sizes"),
    [(1, [64] * 15 + [40]), (0.1 / 300.5, [64, 300, 300, 300, 36]), (0, [64, 512, 424])],
)
def test_a_loops_launches_follow_its_measured_time(
    seconds_per_item, sizes, device, launches, monkeypatch
):
    def clock():
        return seconds_per_item * (launches[-1]["stop"] if launches else 0)

    monkeypatch.setattr(device_loop, "time", types.SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(device, "speed", device.speed._replace(multiprocessors=1))
    with device:
        counts = zeros(device, (1000,), np.dtype("i4"))
        device_loop.DeviceLoop(device, count_up, threads=1).queue(1000, None, counts)
        assert to_host(device, counts).tolist() == [*range(1000)]
    assert [each["stop"] - each["first"] for each in launches] == sizes


@pytest.mark.usefixtures("read_on_the_gpu")
def test_the_encoder_and_the_solver_in_several_launches(device, launches, monkeypatch):
    def call():
        formulas = [f"{i + 0.5}*x0 + x1" for i in range(10)]
        result = px.fit(formulas, dataset(TABLE[:40]), iterations=1)
        return result.population.constants.tobytes()

    expected = call()
    assert not any(each.get("first") for each in launches)
    monkeypatch.setattr(device, "speed", device.speed._replace(multiprocessors=1))
    monkeypatch.setattr(device_loop, "_FIRST_BLOCKS", 2)
    assert call() == expected
    assert len({len(each) for each in launches if each.get("first")}) == 2  # kinds of kernel
