"""The kernels for cards that are weak in float64 or hold few blocks, which most cards are and do.

`pytest --weak-gpu` gives them to every other test too.
"""

import functools
import math
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from benchmarks import workloads
from ptxexpr.api import info
from ptxexpr.cuda import discovery
from ptxexpr.cuda.driver import Driver
from ptxexpr.losses.gram import Gram
from ptxexpr.losses.reductions import LOGISTIC
from ptxexpr.ops.machine import FLOAT32
from ptxexpr.ptx.architectures import Limits
from ptxexpr.ptx.interpreter import InterpreterKernel
from ptxexpr.runtime.sinks import Reduce, Store
from tests.conftest import ENGINES, WEAK
from tests.emulator.driver import EmulatedBindings
from tests.emulator.profile import Profile
from tests.ptx.test_linking import link

ROWS = 2200  # three segments, of which the last ends inside a tile


def card(ratio, blocks, shared_kb):
    return {
        "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": ratio,
        "MAX_BLOCKS_PER_MULTIPROCESSOR": blocks,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 1024 * shared_kb,
    }


@pytest.fixture
def weak(device, monkeypatch):
    monkeypatch.setattr(device, "limits", WEAK)


def columns(seed=0):
    rng = np.random.default_rng(seed)
    return rng.uniform(1, 2, (ROWS, 2)).astype(np.float32), rng.normal(size=ROWS)


@pytest.mark.parametrize(
    ("attributes", "limits"),
    [
        pytest.param(card(2, 32, 228), Limits(), id="H100"),
        pytest.param(card(2, 32, 164), Limits(), id="A100"),
        pytest.param(card(2, 32, 96), Limits(few_blocks=True), id="V100"),
        pytest.param(card(32, 16, 64), WEAK, id="T4"),
        pytest.param(card(64, 24, 100), WEAK, id="RTX 4090"),
    ],
)
def test_a_cards_limits_come_from_its_attributes(attributes, limits, request):
    if request.config.getoption("--weak-gpu"):
        limits = WEAK
    assert discovery.System(Driver(EmulatedBindings(**attributes))).device(0).limits == limits


def test_sixteen_blocks_fill_a_t4():
    module = InterpreterKernel(FLOAT32, False, Store(), False, limits=WEAK).generate("sm_75")
    shared = [line for line in module.text.splitlines() if line.lstrip().startswith(".shared")]
    size = sum(int(line.rpartition("[")[2].rstrip("];")) for line in shared)
    assert 16 * module.threads == 1024
    assert 16 * module.threads * module.max_registers <= 65_536
    assert 0 < 16 * size <= 32 * 1024  # which leaves it the larger of its two sizes of L1


@pytest.mark.parametrize(
    "sink", [Reduce(LOGISTIC, several=True), Gram(loss=LOGISTIC)], ids=["score", "fit"]
)
def test_the_largest_stacks_fit_in_the_1_kb_that_the_driver_reserves(sink):
    kernel = InterpreterKernel(FLOAT32, False, sink, False, grouped=True, limits=WEAK)
    cubin = link(kernel.generate("sm_75"), 75)
    # The attribute EIATTR_MIN_STACK_SIZE, which counts the library's frames too.
    [size] = re.findall(rb"\x04\x12\x08\x00.{4}(.{4})", cubin, re.DOTALL)
    assert 512 < int.from_bytes(size, "little") <= 1024


@pytest.mark.parametrize(
    "call",
    [
        px.score,
        functools.partial(px.score, linear_scaling=True),
        functools.partial(px.fit, iterations=10),
    ],
    ids=["score", "scaled", "fit"],
)
def test_one_instruction_in_64_is_float64(call, emulator):
    texts = [workloads.text(tree) for tree in workloads.population(64)]
    shares = []
    for limits in Limits(), WEAK:
        discovery.SYSTEM.device(0).limits, emulator.profile = limits, Profile()
        call(texts, px.Dataset(*workloads.table(1024), device="cuda"))
        shares.append(emulator.profile.float64_share())
    assert shares[1] <= 1 / 64 < shares[0]


@pytest.mark.usefixtures("weak")
@pytest.mark.parametrize("engine", ENGINES)
def test_every_float32_reaches_the_loss_exactly(engine):
    of = np.finfo(np.float32)
    finite = np.array([0, of.smallest_subnormal, of.tiny / 3, of.tiny, 1 / 3, of.max], "f4")
    values = np.concatenate([finite, -finite, [np.inf, -np.inf, np.nan]]).astype(np.float32)
    data = px.Dataset({"x": np.ones(1, np.float32)}, np.array([1e-46]), device="cuda")
    found = [px.score("k*x", data, params={"k": k}, loss="mae", engine=engine) for k in values]
    expected = np.where(np.isfinite(values), abs(values.astype(float) - 1e-46), np.inf)
    assert_array_equal(found, expected)


def line(p, y, weights):
    """Return the weighted least-squares line's loss and slope, from exact sums."""

    def mean(values):
        return math.fsum(weights * values) / math.fsum(weights)

    p, y = p - mean(p), y - mean(y)
    slope = mean(p * y) / mean(p * p)
    return mean((y - slope * p) ** 2), slope


SCALES = {
    "plain": (1, 1),
    "tiny predictions": (1e-30, 1),
    "huge predictions": (1e30, 1),
    "tiny targets": (1, 1e-100),
    "huge targets": (1, 1e100),
    "one huge row in a segment": (np.where(np.arange(ROWS) == 700, 1e25, 1), 1),
    "a tiny stretch": (np.where(np.arange(ROWS) < 300, 1e-20, 1), 1),
}
WEIGHTS = {
    "none": np.ones(ROWS),
    "usual": np.random.default_rng(1).uniform(0.1, 3, ROWS),
    "wide": 10 ** np.random.default_rng(1).uniform(-60, 0, ROWS),
}


@pytest.mark.usefixtures("weak")
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("scales", SCALES)
def test_scaled_scores_keep_their_digits_at_any_magnitude(scales, weights):
    (x, noise), (of_x, of_y) = columns(), SCALES[scales]
    y, w = (1e6 + x[:, 0] + noise) * of_y, WEIGHTS[weights]
    x[:, 0] *= of_x
    data = px.Dataset(x, y, weights=None if weights == "none" else w, device="cuda")
    interpreted, compiled = (
        px.score("x0*x1", data, linear_scaling=True, return_scaling=True, engine=engine)
        for engine in reversed(ENGINES)
    )
    assert_allclose(interpreted[:2], line((x[:, 0] * x[:, 1]).astype(float), y, w), rtol=1e-10)
    assert interpreted == compiled


@pytest.mark.usefixtures("weak")
def test_pairs_are_not_biased():
    """Each has an error of up to 2^-48, which would not average out if it had one sign."""
    (x, noise), weights = columns(), WEIGHTS["usual"]
    y = 3 * x[:, 0].astype(float) + noise / 100
    p, t, w = (each.astype(np.longdouble) for each in (x[:, 0], y, weights))
    p, t = (each - (w * each).sum() / w.sum() for each in (p, t))
    exact = (w * p * t).sum() / np.sqrt((w * p * p).sum() * (w * t * t).sum())
    found = px.score("x0", px.Dataset(x, y, weights=weights, device="cuda"), loss="pearson")
    assert abs(found - exact) < 2.0**-48


@pytest.mark.parametrize("limits", [Limits(), WEAK], ids=["usual", "weak"])
@pytest.mark.parametrize("scatter", [1, 3, 10])
def test_a_close_fit_keeps_its_digits_if_the_first_row_is_far_out(
    scatter, limits, device, monkeypatch
):
    """The moments are taken about that row, so both they and the residuals then cancel."""
    monkeypatch.setattr(device, "limits", limits)
    x, noise = columns()
    x[0, 0] = 1e4
    y = x[:, 0] + scatter * noise
    found = px.score("x0", px.Dataset(x, y, device="cuda"), linear_scaling=True)
    assert_allclose(found, line(x[:, 0].astype(float), y, WEIGHTS["none"])[0], rtol=1e-11)


@pytest.mark.usefixtures("weak")
def test_a_target_that_needs_float64_changes_no_other():
    x, y = columns()
    targets = np.stack([y, 1e80 * y, x[:, 0] + y], axis=1)
    score = functools.partial(px.score, ["x0/x1", "sin(x0)"], linear_scaling=True)
    alone = [score(px.Dataset(x, each, device="cuda")) for each in targets.T]
    assert_array_equal(score(px.Dataset(x, targets, device="cuda")), np.stack(alone, axis=1))


@pytest.mark.usefixtures("weak")
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("scales", [name for name in SCALES if "targets" not in name])
def test_fits_and_their_errors_are_numpys_at_any_magnitude(scales, weights):
    (x, noise), w = columns(), WEIGHTS[weights]
    y = 2 * x[:, 0] - 3 * x[:, 1] + 5 + 0.1 * noise
    x[:, 0] *= SCALES[scales][0]
    data = px.Dataset(x, y, weights=None if weights == "none" else w, device="cuda")
    start = {"a": 1 / float(x[:, 0].max()), "b": 1, "c": 1}
    result = px.fit("a*x0 + b*x1 + c", data, params=start)

    design = np.sqrt(w)[:, None] * np.column_stack([x, np.ones(ROWS)])
    norms = np.linalg.norm(design, axis=0)
    solution, [squares], *_ = np.linalg.lstsq(design / norms, np.sqrt(w) * y)
    assert_allclose(result.loss, squares / w.sum(), rtol=1e-5)
    assert_allclose(result.params, solution / norms, rtol=2e-3)
    deviations = np.sqrt(np.linalg.inv((design / norms).T @ (design / norms)).diagonal()) / norms
    assert_allclose(result.stderr / result.stderr[-1], deviations / deviations[-1], rtol=1e-5)


@pytest.mark.usefixtures("weak")
@pytest.mark.parametrize("scatter", [1e4, 1e7, 1e10])
def test_huge_residuals_do_not_hide_a_parameter_of_the_other_rows(scatter):
    (x, noise), is_noisy = columns(), np.arange(ROWS) % 2 == 0
    x[is_noisy, 1] = x[~is_noisy, 0] = 0
    y = np.where(is_noisy, scatter * (x[:, 0] + noise), 3.3 * x[:, 1].astype(float))
    result = px.fit("a*x0 + b*x1", px.Dataset(x, y, device="cuda"), params={"a": 1, "b": 1})
    assert_allclose(result.params[1], 3.3, rtol=1e-5)


@pytest.mark.usefixtures("weak")
def test_a_column_that_is_zero_or_infinite_spoils_no_other():
    x, noise = columns()
    x[:500, 1] = 0
    y = 2 * x[:, 0] + 3 * x[:, 1] + 0.1 * noise
    formula, start = "a*x0 + b*x1 + sqrt(c)", {"a": 1, "b": 1, "c": 0}
    result = px.fit(formula, px.Dataset(x, y - 1, device="cuda"), params=start)
    assert_allclose(result.params[:2], np.linalg.lstsq(x.astype(float), y - 1)[0], rtol=1e-3)


@pytest.mark.usefixtures("weak")
def test_formulas_that_use_every_kind_of_slot_on_an_odd_number_of_warps(dtype):
    def tree(depth, i):
        if not depth:
            return "x", i % workloads.COLUMNS
        return ("sub", "div", "add")[depth % 3], tree(depth - 1, 2 * i + 1), tree(depth - 1, 3 * i)

    trees, (x, _) = [tree(depth, depth) for depth in range(3, 8)], workloads.table(600, dtype)
    found = px.evaluate([*map(workloads.text, trees)], x, device="cuda", engine="interpreted")
    with np.errstate(all="ignore"):
        assert_array_equal(found, [workloads.reference(each, x) for each in trees])


@pytest.mark.usefixtures("weak")
def test_info_passes_its_self_tests_and_reports_a_timing_that_fails(capsys, monkeypatch):
    def rate(device, dtype):
        if device != "cpu":
            raise MemoryError("it is full")
        return 1e9

    monkeypatch.setattr(info, "_rate", rate)
    assert not info.report()
    text = capsys.readouterr().out
    assert (text.count("passed in"), text.count("FAILED: MemoryError: it is full")) == (3, 1)
