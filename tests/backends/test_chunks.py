"""Tables and results larger than the memory: budgets, staging, progress and Ctrl-C."""

import contextlib
import pickle
import signal
import threading
import tracemalloc

import numpy as np
import pytest
from cuda.bindings.driver import CUresult
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from benchmarks.harness import device_peak
from ptxexpr.backends.cpu.work_queue import Tasks
from ptxexpr.backends.gpu.backend import GpuBackend
from ptxexpr.cuda import discovery
from ptxexpr.losses.builtin import LOSSES
from ptxexpr.util import progress
from ptxexpr.util.chunks import Chunks
from ptxexpr.util.tuning import TUNING
from tests.conftest import in_use
from tests.foreign import Foreign

RNG = np.random.default_rng(0)
TABLE = RNG.integers(-99, 99, (20_003, 6)).astype("f4")
A, B, C = TABLE[:, 0], TABLE[:, 2], TABLE[:, 5]
BUDGET = TABLE.nbytes // 10
FORMULAS, EXPECTED = ["x0*x2 - x5", "x5 + 1"], np.array([A * B - C, C + 1])


@contextlib.contextmanager
def within(budget, where):
    """Checks the device's memory. The CPU's has a test of its own."""
    if where["device"] == "cpu":
        yield
        return
    with device_peak(discovery.SYSTEM.device(0)) as peak:
        yield
    assert 0 < peak[0] <= budget


@pytest.mark.parametrize(
    "shape", [(), (0,), (7,), (5, 1), (2, 3, 4), (3, 0, 2), (1, 9, 2)], ids=str
)
def test_boxes_cover_in_order(shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    for most in range(1, 30):
        boxes = Chunks(shape, most)
        parts = [np.ravel(box.of(array)).tolist() for box in boxes]
        assert [n for part in parts for n in part] == array.ravel().tolist()
        for box, part in zip(boxes, parts, strict=True):
            assert (box.first, box.size) == (part[0], len(part))
            assert box.size <= most and box.shape in (boxes[0].shape, boxes[-1].shape)


LAYOUTS = {
    "rows": lambda: TABLE,
    "columns": lambda: np.asfortranarray(TABLE),
    "reversed": lambda: TABLE[::-1, ::-1].copy()[::-1, ::-1],
    "wide rows": lambda: np.tile(TABLE, 4),
    "other types": lambda: {"x0": A.astype("i2"), "x2": B.astype(">f8"), "x5": C.astype("g")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_table_ten_times_the_budget(layout, where):
    data, options = LAYOUTS[layout](), where | {"memory_budget": BUDGET, "dtype": "f4"}
    with within(BUDGET, where):
        assert_array_equal(px.evaluate(FORMULAS, data, **options), EXPECTED)
    with within(BUDGET, where):
        assert_array_equal(px.evaluate(FORMULAS[0], data, **options), EXPECTED[0])


def test_a_broadcast_result_far_larger_than_the_budget(where):
    data = {"a": A[:3, None, None], "b": B[:11, None], "c": C[:700]}
    expected = data["a"] * data["b"] - data["c"]
    for budget in 14_000, 80_000:
        with within(budget, where):
            result = px.evaluate(["a*b - c", "-c"], data, memory_budget=budget, **where)
        assert_array_equal(result, [expected, 0 * expected - data["c"]])


def test_values_in_far_slots_keep_to_the_budget(where):
    terms = [f"(x0 + {i})" for i in range(12)]
    formula, x = f"({'+'.join(terms)})*max({', '.join(terms)})", A[:5000]
    with within(60_000, where):
        result = px.evaluate([formula] * 3, TABLE[:5000], memory_budget=60_000, **where)
    assert_array_equal(result, [(12 * x + 66) * (x + 11)] * 3)


@pytest.mark.parametrize("engine", ["compiled", "interpreted"])
def test_device_data_and_results_in_chunks(engine, device):
    table, options = Foreign(device, TABLE), {"engine": engine, "memory_budget": BUDGET}
    mixed = {"x0": table.column(0), "x2": B, "x5": table.column(5)}
    resident, out = px.Dataset(TABLE), Foreign(device, 0 * EXPECTED.T.copy(), lambda a: a.T)
    for data in table, mixed, resident:
        with within(BUDGET, {"device": "cuda"}):
            result = px.evaluate(FORMULAS, data, out=np.empty_like(EXPECTED, order="F"), **options)
            px.evaluate(FORMULAS, data, out=out, **options)
        assert_array_equal([result, out.base().T], [EXPECTED] * 2)
    with within(BUDGET + EXPECTED.nbytes, {"device": "cuda"}):
        assert_array_equal(px.evaluate(FORMULAS, mixed, **options).to_numpy(), EXPECTED)


@pytest.mark.parametrize(
    "target",
    [np.s_[1:, 0], np.s_[1:, 1], np.s_[:-1, 0], np.s_[:0:-1, 2]],
    ids=["itself", "its neighbour", "a row before", "reversed"],
)
def test_out_may_overlap_the_data_in_chunks(target, where):
    table = TABLE[:9000].copy()
    data = {"a": table[1:, 0], "b": table[1:, 2], "c": table[:-1, 0]}
    for formula, expected in ("a - b", lambda: data["a"] - data["b"]), ("c", data["c"].copy):
        wanted = expected()
        px.evaluate(formula, data, out=table[target], memory_budget=20_000, **where)
        assert_array_equal(table[target], wanted)


def test_columns_of_a_table_are_filled_from_its_others_within_the_budget(device):
    table = Foreign(device, TABLE)
    out = Foreign(device, TABLE, lambda a: a[:, 3:5].T)
    out.__cuda_array_interface__["data"] = table.column(3).__cuda_array_interface__["data"]
    with within(BUDGET, {"device": "cuda"}):
        px.evaluate(FORMULAS, table, out=out, memory_budget=BUDGET)
    assert_array_equal(table.base()[:, 3:5].T, EXPECTED)


def test_an_out_that_overlaps_itself():
    out = np.lib.stride_tricks.as_strided(np.zeros(9), (2, 5), (8, 8))
    with pytest.raises(px.PtxExprError, match="share memory"):
        px.evaluate(["x", "-x"], np.ones(5), out=out)


@pytest.mark.parametrize("budget", [None, BUDGET])
def test_a_dataset_that_was_rounded_is_not_widened(budget):
    data = px.Dataset(TABLE + np.float64(1e-9), dtype="f4", device="cpu", memory_budget=budget)
    with pytest.raises(px.PtxExprError, match="rounded its data to float32"):
        px.evaluate("x0", data, dtype="f8")


def test_a_streamed_dataset_converts_its_columns_anew():
    columns = {"a": np.ones(9000), "b": np.ones(9000, object)}
    data = px.Dataset(columns, device="cpu", memory_budget=BUDGET)
    columns["a"][:] = columns["b"][:] = 5
    assert (px.evaluate("a + b", data) == 10).all()
    columns["a"].resize((9000, 1))
    with pytest.raises(px.PtxExprError, match="changed its shape"):
        px.evaluate("a + b", data)


def test_a_column_of_a_wide_device_table_comes_down_alone(device, monkeypatch):
    monkeypatch.setattr(TUNING, "min_gathered_bytes", 0)
    table, moved = Foreign(device, TABLE), getattr(device.driver.bindings, "moved", {"down": 0})
    before = moved["down"]
    result = px.evaluate("x2", table, device="cpu", out=np.empty_like(B))
    assert_array_equal(result, B)
    assert moved["down"] - before <= B.nbytes


def test_a_budget_too_small_for_one_chunk(where):
    out = np.zeros(len(TABLE), "f8")
    with pytest.raises(MemoryError, match=r"smallest chunk takes [\d,]+ bytes .* leaves 5;"):
        px.evaluate("x0", TABLE, memory_budget=5, dtype="f8", out=out, **where)
    assert not out.any()


@pytest.mark.parametrize("budget", [0, -1, "1GB", True, np.inf, np.nan])
def test_what_is_no_budget(budget):
    with pytest.raises(px.PtxExprError, match="number of bytes"):
        px.evaluate("x", [1.0], memory_budget=budget)


@pytest.mark.parametrize("loss", LOSSES)
def test_streamed_scores_are_the_resident_ones(loss, where):
    """Which tests/api/test_score.py holds to NumPy's."""
    table, y, weights = TABLE[:3001] / 50, RNG.random(3001), RNG.integers(0, 3, 3001)
    formulas, options = [*FORMULAS, "1/(x0 - 1)"], where | {"loss": loss}
    resident = px.Dataset(table, y, weights, device="cpu")
    data = px.Dataset(table, y, weights, device=where["device"], memory_budget=BUDGET)
    assert data.streamed and not resident.streamed
    for scaled in {False, loss not in ("log_loss", "poisson")}:
        with within(BUDGET, where):
            losses = px.score(formulas, data, linear_scaling=scaled, **options)
        assert_allclose(losses, px.score(formulas, resident, loss=loss, linear_scaling=scaled))
        assert_array_equal(losses, px.score(formulas, data, linear_scaling=scaled, **options))


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("rows", [None, np.s_[77:9000], np.s_[::-3], [5, 5, -1]], ids=str)
def test_scores_of_some_rows_under_a_budget(rows, resident, where):
    budget, chosen = None if resident else BUDGET, ... if rows is None else rows
    data = px.Dataset(TABLE, B, device=where["device"], memory_budget=budget)
    with within(BUDGET, where):
        losses = px.score(FORMULAS, data, loss="mae", rows=rows, memory_budget=BUDGET, **where)
    assert_allclose(losses, abs(EXPECTED - B.astype(float))[:, chosen].mean(1), 1e-13)


def test_a_streamed_dataset_of_broadcast_columns(where):
    columns = {"a": A[:40, None], "b": B[:70], "k": 2.0}
    predictions = (columns["a"] - 2 * columns["b"]).astype(float)
    data = px.Dataset(columns, 3 * predictions + 1, device=where["device"], memory_budget=45_000)
    assert data.streamed
    assert_array_equal(px.evaluate("a - k*b", data, **where), predictions)
    line = px.score("a - k*b", data, linear_scaling=True, return_scaling=True, **where)
    assert_allclose(line, [0, 3, 1], atol=1e-12)


def test_a_streamed_dataset_reads_x_where_it_lies(device):
    x, zeros = np.ones(9000, "f4"), np.zeros(9000)
    there = px.evaluate("x", Foreign(device, x))
    data = px.Dataset({"a": x, "b": there}, zeros, memory_budget=BUDGET)
    assert (
        repr(data) == "<Dataset of 9,000 rows and 2 columns, float32, streamed to cuda:0: 'a', 'b'>"
    )
    for value in 1, 2:
        px.evaluate("x", np.full_like(x, 2 * value), out=there)
        x[:] = value
        for options in {}, {"rows": np.s_[::2]}, {"device": "cpu", "rows": [3, 1]}:
            assert px.score("a + b", data, loss="mae", **options).to_numpy() == 3 * value
    there.close()
    with pytest.raises(px.PtxExprError, match="'b' was closed"):
        px.score("a + b", data)


def test_a_dataset_and_its_calls_share_the_budget(where):
    budget = 2 * TABLE.nbytes + 700_000
    with within(budget, where):
        data = px.Dataset(TABLE, B, device=where["device"], memory_budget=budget)
        assert_array_equal(px.evaluate(FORMULAS * 6, data, **where), np.tile(EXPECTED, (6, 1)))
        assert px.score("x2", data, dtype="f8", **where) == 0
    assert not data.streamed


def test_without_a_budget_the_free_memory_is_the_limit(emulator):
    emulator.memory.capacity = 2 * BUDGET
    assert_array_equal(px.evaluate(FORMULAS, TABLE), EXPECTED)
    with pytest.warns(UserWarning, match="streams it and will see any change"):
        data = px.Dataset(TABLE, B)
    assert data.streamed
    assert_allclose(px.score(FORMULAS, data), ((EXPECTED - B.astype(float)) ** 2).mean(1))


@pytest.mark.gpu
def test_a_result_larger_than_the_gpus_free_memory(monkeypatch):
    """The tests share the GPU, so it is only said to be nearly full."""
    device, x = discovery.SYSTEM.device(0), np.arange(2**21, dtype="f4")
    with device:
        device.allocator.release_cached()
    monkeypatch.setattr(device.driver, "cuMemGetInfo", lambda: (2**23, 2**36))
    monkeypatch.setattr(device.allocator, "pool_attribute", lambda _: 0)
    with within(2**22, {"device": "cuda"}):
        result = px.evaluate([f"x + {i}" for i in range(20)], x)
    assert_array_equal(result, x + np.arange(20)[:, None])


def test_memory_mapped_files_in_and_out(hardware, tmp_path):
    rows, budget = 3_000_001, 6e6
    table = np.memmap(tmp_path / "x", ">f4", "w+", shape=(rows, 5))
    table[:] = RNG.integers(-99, 99, (rows, 1)) + np.arange(5)
    table.flush()
    table, y = np.memmap(tmp_path / "x", ">f4", "r", shape=(rows, 5)), table[:, 0] * 3 + 2
    out = np.memmap(tmp_path / "out", "f8", "w+", shape=(2, rows))
    data = px.Dataset(table, y, device=hardware, dtype="f8", memory_budget=budget)

    def work():
        px.evaluate(["x0 + x1 + x4", "x2"], data, out=out)
        return px.score(["x0 + x1 + x4", "3*x1"], data, loss="mae")

    work()  # and compile
    tracemalloc.start()
    with within(budget, {"device": hardware}):
        losses = work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert losses.tolist() == [3, 1]
    assert_array_equal(out, [y + 3, table[:, 2]])
    assert peak < 1.5 * budget  # besides what the budget counts, each thread has a few blocks


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(TUNING, "min_staged_bytes", 1000)
    monkeypatch.setattr(TUNING, "staging_slot_bytes", 3008)
    monkeypatch.setattr(TUNING, "transferred_chunk_bytes", 60_000)


@pytest.mark.parametrize("can_pin", [True, False])
def test_chunks_are_staged_in_lanes(can_pin, emulator, small_pieces, monkeypatch):
    own_stream, both, turns = GpuBackend.own_stream, threading.Barrier(2), iter(range(2))

    @contextlib.contextmanager
    def meeting(backend):
        """Hold the first chunk on a stream until another has begun, however short they are."""
        with own_stream(backend):
            if next(turns, None) is not None:
                both.wait(60)
            yield

    monkeypatch.setattr(GpuBackend, "own_stream", meeting)
    if not can_pin:
        emulator.failures["cuMemHostAlloc"] = CUresult.CUDA_ERROR_OUT_OF_MEMORY
    out = np.empty((len(TABLE), 2), "f4").T
    assert_array_equal(px.evaluate(FORMULAS, TABLE, out=out, memory_budget=1e9), EXPECTED)
    assert len(set(emulator.launched_on)) > 2
    assert bool(emulator.pinned) == can_pin
    for weights in None, abs(A) + 1:
        expected = np.average((EXPECTED - B.astype(float)) ** 2, 1, weights)
        assert_allclose(px.score(FORMULAS, px.Dataset(TABLE, B, weights)), expected)


@pytest.mark.parametrize("place", [None, "cuda"])
def test_prefix_arrays_are_scored_if_nothing_can_be_pinned(place, emulator):
    emulator.failures["cuMemHostAlloc"] = CUresult.CUDA_ERROR_OUT_OF_MEMORY
    population = px.Population.from_prefix([[px.VARIABLE]], [[0]], [1], [], device=place)
    assert px.score(population, px.Dataset([1.0, 2.0], [0, 0])).tolist() == [2.5]


def test_only_the_columns_in_use_cross_the_bus(emulator):
    for table, columns in (np.asfortranarray(TABLE), 2), (np.tile(TABLE, 2), 2), (TABLE, 6):
        emulator.moved.clear()
        px.evaluate(f"x0 + x{table.shape[1] - 1}", table, engine="compiled")
        assert emulator.moved == {"up": columns * A.nbytes, "down": A.nbytes}


@pytest.mark.gpu
@pytest.mark.parametrize("order", "CF")
def test_a_large_host_table_in_lanes(order):
    table = np.random.default_rng(0).integers(-99, 99, (9_000_001, 3)).astype("f4", order=order)
    expected = table[:, 0] * table[:, 1] - table[:, 2]
    for engine in "compiled", "interpreted":
        assert_array_equal(px.evaluate("x0*x1 - x2", table, engine=engine), expected)
    for budget in None, 5e7:
        data = px.Dataset(table, expected + 2, abs(table[:, 0]) + 1, memory_budget=budget)
        assert_allclose(px.score("x0*x1 - x2", data), 4, 1e-13)


def test_progress_counts_every_value(where, capsys, monkeypatch):
    monkeypatch.setattr(TUNING, "launch_seconds", 2e-10)
    table, y, device = TABLE[:2500], B[:2500], where["device"]
    for budget in None, BUDGET:
        options = where | {"progress": True, "memory_budget": budget}
        data = px.Dataset(table, y, device=device, memory_budget=budget)
        for call, total in [
            (lambda o, _: px.evaluate(FORMULAS, table, **o), "5.00k"),
            (lambda o, _: px.evaluate(FORMULAS[0], table, **o), "2.50k"),
            (lambda o, d: px.score(FORMULAS, d, **o), "5.00k"),
            (lambda o, d: px.score(FORMULAS, d, loss="mae", linear_scaling=True, **o), "10.0k"),
            (lambda o, _: px.Dataset(TABLE, device=device, progress=True), "120k"),
        ]:
            call(options, data)
            assert f"{total}/{total}" in capsys.readouterr().err.split("\r")[-1]
    px.evaluate(FORMULAS, table, **where)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("call", ["evaluate", "streamed score", "resident score"])
def test_ctrl_c_stops_between_chunks_and_the_next_call_works(call, where, monkeypatch, handlers):
    monkeypatch.setattr(TUNING, "launch_seconds", 2e-10)
    monkeypatch.setattr(TUNING, "cpu_task_work", 1)
    monkeypatch.setattr(TUNING, "cpu_slice_work", 1)
    # Or a worker could do all of so short a call. The pool's own tests interrupt a long one.
    monkeypatch.setattr("ptxexpr.backends.cpu.launch.thread_count", lambda: 1)
    rows, copies = (2000, 100) if call == "resident score" else (len(TABLE), 1)
    formulas, budget = FORMULAS * copies, None if call == "resident score" else 60_000
    data = px.Dataset(
        TABLE[:rows], B[:rows], device=where["device"], dtype="f8", memory_budget=budget
    )
    function, done, handled = getattr(px, call.split()[-1]), [], threading.Event()

    def handler(*_):
        handled.set()
        raise KeyboardInterrupt

    def advance(_, values):
        done.append(values)
        if len(done) == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if len(done) >= 2:
            handled.wait(0.1)  # so that other threads do not finish it all first

    signal.signal(signal.SIGINT, handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(progress.Progress, "advance", advance)
        function(formulas, data, **where)
    assert signal.getsignal(signal.SIGINT) is handler
    assert sum(done) < len(formulas) * rows
    expected = EXPECTED[:, :rows].astype(float)
    expected = expected if function is px.evaluate else ((expected - B[:rows]) ** 2).mean(1)
    assert_allclose(function(FORMULAS, data, **where), expected)


def test_a_failure_in_a_lane_stops_the_rest_and_leaks_nothing(emulator, monkeypatch):
    def advance(_, values):
        if len(emulator.launched_on) > 3:
            emulator.failures["cuLaunchKernel"] = CUresult.CUDA_ERROR_UNKNOWN

    monkeypatch.setattr(progress.Progress, "advance", advance)
    with pytest.raises(px.PtxExprError, match="cuLaunchKernel failed"):
        px.evaluate(FORMULAS[0], TABLE, engine="compiled", memory_budget=BUDGET)
    assert emulator.calls["cuLaunchKernel"] < 15
    assert not in_use(emulator)


@pytest.mark.parametrize("budget", [None, BUDGET])
def test_a_dataset_pickles(budget, where):
    columns = {"a": A, "note": ["text"] * len(A), "b": B}
    original = px.Dataset(columns, C, abs(A), device=where["device"], memory_budget=budget)
    data = pickle.loads(pickle.dumps(original))
    assert repr(data) == repr(original)
    assert_allclose(
        px.score("a*b", data, **where), np.average(EXPECTED[0] ** 2.0, None, abs(A)), 1e-6
    )
    with pytest.raises(TypeError, match="'note' holds text"):
        px.evaluate("note", data)


def test_a_dataset_stored_in_format_1_opens():
    state = {
        "version": 1,
        "header": ((2,), None, ["a", "b"], False, False),
        "refusals": {1: (True, "column 'b' holds text")},
        "columns": [np.array([1.0, 2.0]), np.full(2, np.nan)],
        "targets": (np.array([0.0, 0.0]), np.array([1.0, 3.0])),
        "options": ("float64", "cpu", None),
    }
    data = px.Dataset.__new__(px.Dataset)
    data.__setstate__(state)
    assert px.score("a", data) == 13 / 4
    with pytest.raises(px.PtxExprError, match="newer ptxexpr"):
        data.__setstate__(state | {"version": 3})


def test_the_cpus_tasks_are_cut_by_length(monkeypatch):
    cpu, made = "ptxexpr.backends.cpu.launch", []
    monkeypatch.setattr(TUNING, "cpu_task_work", 10**5)
    monkeypatch.setattr(f"{cpu}.Tasks", lambda *fields: made.append(Tasks(*fields)) or made[-1])
    long, x = " + ".join(f"x*{i}" for i in range(200)), np.arange(1000.0)
    scores = px.score([long] * 4 + ["x"] * 1000, px.Dataset({"x": x}, x, device="cpu"))
    assert_allclose(scores, [np.mean((19_899 * x) ** 2)] * 4 + [0] * 1000)
    assert {1, 2, 3} <= set(made[0].cuts)  # each long one is apart from the others
