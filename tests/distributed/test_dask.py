"""On real clusters of processes on loopback, against NumPy and against one machine."""

import collections
import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from ptxexpr.losses.builtin import LOSSES
from tests.api.test_score import FORMULAS, defined, sample
from tests.foreign import Foreign

distributed = pytest.importorskip("distributed")

import dask  # noqa: E402
import dask.array as da  # noqa: E402
import dask.dataframe as dd  # noqa: E402

from ptxexpr.distributed import broadcast, waiting  # noqa: E402
from ptxexpr.distributed.backend import DaskBackend, _on_chunk  # noqa: E402
from ptxexpr.errors import ClusterError  # noqa: E402
from ptxexpr.integrations.dask import replicate  # noqa: E402
from ptxexpr.util.tuning import TUNING  # noqa: E402

X, Y, WEIGHTS, PREDICTIONS = sample(1000)
WEIGHTS = WEIGHTS * np.repeat([1e-3, 0, 1, 300], 250)  # so the chunks' scales differ
CHUNKS = (250, 250, 0, 1, 499)
CURVE = 2.5 * np.exp(-0.8 * X[:, 0]) + 0.1 * Y
MODELS = ["1.0*exp(-0.5*x0) + 0.3", "0.5*x0*x1", "x1", "log(x0 - 9.5)", "sin(0.5*x0)*1.5"]


@contextlib.contextmanager
def cluster(workers):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=workers, memory_limit=0, **options) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def shared():
    with cluster(2) as client:
        yield client


@pytest.fixture
def client(shared):
    with shared.as_current():
        yield shared


def chunked(table=X):
    return da.from_array(table, chunks=(CHUNKS, 1))


def on_cluster(y=Y, weights=None, device="cpu", **options):
    return px.Dataset(chunked(), da.from_array(y, chunks=77), weights, device=device, **options)


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss(loss, client):
    for w in None, WEIGHTS:
        data = on_cluster(weights=w)
        for scaled in {False, loss not in ("log_loss", "poisson")}:
            result = px.score([*FORMULAS, "log(x0)"], data, loss=loss, linear_scaling=scaled)
            expected = [defined(loss, p, Y, w, scaled) for p in PREDICTIONS]
            assert_allclose(result, [*expected, LOSSES[loss].worst], rtol=1e-12, atol=1e-15)


def test_offsets_rows_parameters_targets_and_a_loss_of_ones_own(client):
    several, rows = np.stack([Y + 1e9, np.full(1000, 0.1)], 1), [999, 3, 3, 500, -7, 251]
    data = on_cluster(several)
    assert (len(data), data.device, data.dtype) == (1000, "cluster", np.float64)
    result = px.score("k*x1 + 1e6", data, params={"k": 2}, loss="r2", linear_scaling=True)
    correlation = defined("pearson", 2 * X[:, 1] + 1e6, several[:, 0] - 1e9)
    assert_allclose(result, [correlation**2, 1], rtol=1e-9)
    result = px.score("x1", data, rows=rows, loss="prediction*target")
    assert_allclose(result, X[rows, 1] @ several[rows] / len(rows), rtol=1e-14)


def test_rows_and_terms_are_lazy(client):
    rows, data = [999, 3, 3, 500, -7, 251], on_cluster(weights=WEIGHTS)
    for each in data, chunked():
        assert_array_equal(px.evaluate(["x0", "x1"], each, rows=rows).compute(), X[rows, :2].T)
    assert px.evaluate("x1", data, rows=slice(0)).compute().shape == (0,)
    terms = px.score("x1", data, by_row=True, linear_scaling=True, rows=rows)
    line = np.polyfit(X[rows, 1], Y[rows], 1, w=np.sqrt(WEIGHTS[rows]))
    expected = (np.polyval(line, X[rows, 1]) - Y[rows]) ** 2 * (WEIGHTS[rows] > 0)
    assert_allclose(terms.compute(), expected, rtol=1e-6, atol=1e-12)
    with pytest.raises(px.PtxExprError, match="lengths of Dask's partitions"):
        px.evaluate("x", dd.from_pandas(pd.DataFrame({"x": Y}), 2), rows=rows)


def assert_fits_alike(data, weights=None, device="cpu", **options):
    here = px.Dataset(X, CURVE, weights, device=device)
    ours, theirs = (px.fit(MODELS, each, iterations=40, **options) for each in (data, here))
    for statistic in "stderr", "description_length":
        assert_allclose(getattr(ours[0], statistic), getattr(theirs[0], statistic), rtol=1e-4)
    assert_allclose(ours.loss, theirs.loss, rtol=1e-11)
    predictions = [px.evaluate(each.population, X) for each in (ours, theirs)]
    assert_allclose(*predictions, rtol=1e-5, atol=1e-6)
    assert ours.params.shape == (5, 3) and ours.status[2:4].tolist() == [4, 6]
    return ours


def test_fits_and_gradients(client, hardware):
    data = on_cluster(CURVE, WEIGHTS, hardware)
    assert_allclose(assert_fits_alike(data, WEIGHTS).params[0], [2.5, -0.8, 0.05], atol=0.01)
    assert_fits_alike(data, WEIGHTS, linear_scaling=True, restarts=1, seed=0, rows=slice(0, 900))
    for loss in {"loss": "huber", "delta": 0.01}, {"loss": "log(cosh(prediction - target))"}:
        here, there = (px.fit(MODELS, d, **loss) for d in (px.Dataset(X, CURVE, WEIGHTS), data))
        assert_allclose(there.loss, here.loss, rtol=1e-9)
    residuals = 0.5 * X[:, 0] * X[:, 1] - CURVE
    expected = 2 * np.average(residuals * X[:, 0] * X[:, 1], weights=WEIGHTS)
    assert_allclose(px.gradient(MODELS[1], data), [expected], rtol=1e-12)
    if hardware == "cuda":
        devices = data._cluster.shards.ask(where_it_is, None, dict.fromkeys(range(len(CHUNKS))))
        assert set(devices) == {"cuda:0"}


def test_a_fit_takes_no_memory_for_common_subexpressions(client, monkeypatch):
    data, seen = on_cluster(CURVE), []
    prepare = DaskBackend.prepare
    monkeypatch.setattr(
        DaskBackend, "prepare", lambda *given: seen.append(given[1].cse) or prepare(*given)
    )
    px.fit(MODELS, data, iterations=1)
    assert set(seen) == {False}
    px.score(MODELS, data)
    assert seen[-1]


def where_it_is(store, *_):
    return store.backend.name


def test_every_form_of_data(client):
    frame = dd.from_pandas(pd.DataFrame({"a": X[:, 0], "s": "text", "b": X[:, 1], "y": Y}), 3)
    columns, expected = chunked(), defined("mse", PREDICTIONS[0], Y)
    kept = columns[:, 0] > -99  # which leaves the chunks' lengths unknown
    for data, y, options in [
        (frame, frame["y"], {}),
        ({"b": X[:, 1], "k": 2, "a": columns[:, 0]}, Y, {}),
        ({"a": frame["a"], "b": frame["b"], "k": frame["a"].mean()}, Y[:, None], {}),
        (columns[kept], da.from_array(Y, chunks=(CHUNKS,))[kept], {"variables": ["a", "b"]}),
        (client.persist(columns), Y, {"variables": ["a", "b"], "memory_budget": 16000}),
    ]:
        dataset = px.Dataset(data, y, device="cpu", **options)
        assert_allclose(px.score("a*b", dataset), expected, rtol=1e-13)
        assert_array_equal(px.evaluate("a*b", dataset).compute(), PREDICTIONS[0])
    assert dataset.streamed
    with pytest.raises(px.PtxExprError, match="holds text"):
        px.score("s", px.Dataset(frame, Y))


@pytest.mark.parametrize("remote", [False, True])
def test_x_and_y_stay_side_by_side_after_a_sort_or_a_random_step(remote, shared):
    keys = np.random.default_rng(0).integers(20, size=len(Y))
    frame = dd.from_pandas(pd.DataFrame({"k": keys, "a": Y}), 4)
    frame = frame.assign(z=2 * frame.a)
    noise = da.zeros((1000, 2), chunks=(250, 2)).map_blocks(noisy, dtype=float)
    with shared.as_current() if remote else contextlib.nullcontext():
        for s in frame.sort_values("k"), frame.set_index("k"):
            for table in s, s[["a"]], {"a": s.a}:
                assert px.score("2*a", px.Dataset(table, s.z, s.a + 1, device="cpu")) == 0
        for make in px.Dataset, *[replicate] * remote:
            assert px.score("2*x0", make(noise, 2 * noise[:, 0], device="cpu")) == 0
            assert px.score("2*a", make(s[["a"]], s.z, device="cpu")) == 0
        columns = {"a": noise[:, 0], "b": 2 * noise[:, 0]}
        assert not px.evaluate("2*a - b", columns, device="cpu").compute().any()


def test_one_run_of_a_source_counts_the_rows_of_x_y_and_the_weights(client, tmp_path):
    source = dd.from_pandas(pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": Y, "w": WEIGHTS}), 3)
    for form, table in enumerate([lambda f: f[["a", "b"]], lambda f: {"a": f.a, "b": f.b}]):
        log = tmp_path / str(form)
        frame = source.map_partitions(logged, str(log), meta=source._meta)
        data = px.Dataset(table(frame), frame.y, frame.w, device="cpu")
        assert_allclose(px.score("a*b", data), defined("mse", PREDICTIONS[0], Y, WEIGHTS), 1e-13)
        assert len(log.read_text()) == 2 * 3  # to count each partition, and to load it


def logged(partition, path):
    with open(path, "a") as log:
        log.write(".")
    return partition


def test_two_columns_of_one_name_are_refused(client):
    columns = {"a": chunked()[:, 0], sympy.Symbol("a"): chunked()[:, 1]}
    for call in lambda: px.evaluate("a", columns), lambda: px.Dataset(columns, Y):
        with pytest.raises(px.PtxExprError, match="more than one column named 'a'"):
            call()


def noisy(block):
    return block + np.random.default_rng().normal(size=block.shape)


def score_in_a_task():
    with pytest.raises(px.PtxExprError, match="in a Dask task"):
        replicate(X, Y)
    return px.score("x0", px.Dataset(da.ones((10, 2), chunks=5), np.full(10, 3), device="cpu"))


def test_a_dataset_in_a_task_is_its_workers_own(client):
    assert client.submit(score_in_a_task).result(timeout=120) == 4


def test_a_restarted_or_closed_cluster_is_an_error():
    with cluster(1) as client:
        with client.as_current():
            datasets = on_cluster(), replicate(X, Y, device="cpu")
        for data in datasets:  # whose client is no longer the current one
            assert_allclose(px.score(FORMULAS[0], data), defined("mse", PREDICTIONS[0], Y))
        client.restart()
        for data in datasets:
            with pytest.raises(px.PtxExprError, match="has dropped the Dataset"):
                px.score("x0", data)
    for data in datasets:
        with pytest.raises(px.PtxExprError, match="client is closed"):
            px.score("x0", data)


def test_chunks_stay_and_only_formulas_and_sums_travel(client):
    table = da.random.default_rng(0).random((400_000, 2), chunks=(100_000, 2))
    data = px.Dataset(table, table[:, 0], device="cpu")

    def traffic():
        return sum(
            client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values()
        )

    places, before = client.who_has(data._cluster.shards._futures), traffic()
    assert sorted(map(len, places.values())) == [1] * 4 and len({*map(tuple, places.values())}) == 2
    for generation in range(8):
        px.score([f"x0*{generation}", "x1"], data, linear_scaling=True)
    px.fit(MODELS, data)
    assert client.who_has(data._cluster.shards._futures) == places
    assert traffic() - before < 200_000  # and a chunk has 2,400,000 bytes
    keys = set(places)
    data.close()
    deadline = time.monotonic() + 30
    while keys & client.who_has().keys():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_evaluate_is_lazy_and_needs_no_cluster():
    calls, params = [], {"k": np.array([2.0, 3.0]), "unused": "text"}
    table = chunked(X.astype("f4")).map_blocks(
        lambda b: calls.append(0) or b, meta=np.float32([[]])
    )
    one = px.compile("x0*x1", device="cpu")(table)
    many = px.evaluate(["k*x0", "k*x1"], table, params=params, device="cpu")
    slopes = px.jacobian("x0*x1", table, wrt="variables", device="cpu")
    params["k"][:] = 0
    assert many.chunks == ((2,), tuple(filter(None, CHUNKS)))
    assert (many.dtype, slopes.shape) == (np.float32, (1000, 2))
    with pytest.raises(px.PtxExprError, match="'x2', which is neither"):
        px.evaluate("x2", table)
    with pytest.raises(px.PtxExprError, match="no out="):
        px.evaluate("x0", table, out=np.empty(1000, "f4"))
    assert not calls
    one, many, slopes = dask.compute(one, many, slopes, scheduler="threads")
    assert_array_equal(one, X.astype("f4").prod(1))
    assert_array_equal(many, X.astype("f4").T * np.float32([[2], [3]]))
    assert_array_equal(slopes, X.astype("f4")[:, ::-1])

    grid = {"x": da.arange(5, chunks=2)[:, None], "y": [1, 2], "z": 10}
    assert_array_equal(px.evaluate("x*y + z", grid).compute(), np.outer(range(5), [1, 2]) + 10)
    frame = dd.from_pandas(pd.DataFrame({"a": Y}), 3)
    assert_array_equal(px.evaluate("2*a", frame[frame.a > 0.5]).compute(), 2 * Y[Y > 0.5])
    assert px.Dataset(chunked(), Y, device="cpu").device == "cpu"


def test_the_formulas_can_be_shared_out_instead(client, hardware, monkeypatch):
    monkeypatch.setattr(TUNING, "dask_piece_bytes", 1000)
    data = replicate(X, CURVE, WEIGHTS, device=hardware)
    here = px.Dataset(X, CURVE, WEIGHTS, device=hardware)
    constants, named = px.Population(MODELS, parameters="constants"), ["a*x0", "x1", "b*x1 + a"]
    for formulas, params in [
        (constants, None),
        (constants, [1.0, 2.0, 3.0]),
        (MODELS, np.arange(15).reshape(5, 3) / 9),
        (named, {"a": [1, 2, 3], "b": 2, "c": 5}),
        (px.Population(named, parameters=["b", "a"]), [1, 2]),
        (MODELS[0], None),
        ([], None),
    ]:
        options = {"params": params, "rows": slice(0, None, 2), "linear_scaling": True}
        assert_array_equal(*(px.gradient(formulas, d, **options) for d in (data, here)))
        ours, theirs = (px.fit(formulas, d, restarts=2, seed=3, **options) for d in (data, here))
        for name in "params", "loss", "status", "iterations", "slope":
            assert_array_equal(getattr(ours, name), getattr(theirs, name))
        assert ours.population.to_text() == theirs.population.to_text()
    high = np.arange(1, 16).reshape(5, 3) / 9
    ours, theirs = (px.fit(MODELS, d, bounds=(0, high)).params for d in (data, here))
    assert_array_equal(ours, theirs)
    assert ours[0, 0] == high[0, 0]
    expected = [defined("mae", p, CURVE, WEIGHTS) for p in PREDICTIONS]
    assert_allclose(px.score(FORMULAS, data, loss="mae"), expected, rtol=1e-13)
    assert len(data._cluster._dataset._copies) == 2
    with pytest.raises(px.PtxExprError, match="formula 4 uses 'x7'"):
        px.score([*MODELS[:4], "x7"], data)


def kill(client, worker):
    """One of this cluster's own processes. Its nanny starts another."""
    process = client.run(os.getpid, workers=[worker])[worker]
    assert process != os.getpid()
    os.kill(process, signal.SIGKILL)


def die_once(flag, *arguments):
    """In the middle of a pass, on whichever worker comes first."""
    with contextlib.suppress(FileExistsError), open(flag, "x"):
        os.kill(os.getpid(), signal.SIGKILL)
    return _on_chunk(*arguments)


def test_a_worker_is_killed_in_mid_fit_and_between_calls(tmp_path, monkeypatch):
    with cluster(2) as client, client.as_current():
        data, copies = on_cluster(CURVE), replicate(X, CURVE, device="cpu")
        whole, shared = assert_fits_alike(data), px.score(MODELS, copies)
        first, passes = set(client.nthreads()), []
        ask = data._cluster.shards.ask

        def sabotaged(function, *arguments):
            if len(passes.append(0) or passes) == 3:
                function = functools.partial(die_once, tmp_path / "died", *function.args)
            return ask(function, *arguments)

        monkeypatch.setattr(data._cluster.shards, "ask", sabotaged)
        assert_array_equal(assert_fits_alike(data).params, whole.params)
        assert (tmp_path / "died").exists() and not first <= set(client.nthreads())

        [survivor] = first & set(client.nthreads())
        kill(client, survivor)
        assert_array_equal(px.score(MODELS, copies), shared)
        assert_array_equal(px.score(whole.population, data), whole.loss)


def test_the_only_worker_is_killed_and_a_changed_chunk_is_an_error(tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    with cluster(1) as client, client.as_current():
        data = px.Dataset(da.from_delayed(dask.delayed(np.load)(path), X.shape, float), Y)
        steady, expected = [on_cluster(), replicate(X, Y)], defined("mse", PREDICTIONS[0], Y)
        np.save(path, X + 1)
        assert_allclose([px.score(FORMULAS[0], each) for each in (data, *steady)], expected)
        kill(client, *client.nthreads())
        assert_allclose([px.score(FORMULAS[0], each) for each in steady], expected)
        with pytest.raises(px.PtxExprError, match="has other values than before"):
            px.score(FORMULAS[0], data)


@contextlib.contextmanager
def unattended():
    """Give a client whose cluster starts empty, and a function that adds a worker with no nanny."""
    processes = []

    def add_worker():
        before = set(client.nthreads())
        command = [sys.executable, "-m", "distributed.cli.dask_worker", client.scheduler.address]
        options = "--host 127.0.0.1 --no-nanny --no-dashboard --nthreads 1 --memory-limit 0"
        processes.append(subprocess.Popen([*command, *options.split()], stderr=subprocess.DEVNULL))
        until(lambda: set(client.nthreads()) - before)
        return processes[-1]

    # The cluster closes first, which ends any call that a failed test has left waiting.
    with ThreadPoolExecutor(8) as pool, cluster(0) as client, client.as_current():
        try:
            yield client, add_worker, lambda call: pool.submit(client.as_current()(call))
        finally:
            for process in processes:
                process.kill()
                process.wait()


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def calls_on(rows, copies):
    """Return every kind of call that waits for a cluster. Each gives the MSE of FORMULAS[0]."""
    frame = dd.from_pandas(pd.DataFrame(X[:, :2], columns=["x0", "x1"]), 2)
    makers = [
        on_cluster,
        lambda: px.Dataset(frame, Y, device="cpu"),  # whose lengths are computed first
        lambda: replicate(chunked(), Y, device="cpu"),
        lambda: copies,
        *([lambda: rows] if rows else []),
    ]
    return [lambda make=make: px.score(FORMULAS[0], make()) for make in makers]


def assert_all_lost(calls):
    for call in calls:
        with pytest.raises(ClusterError, match=r"lost all its workers.*start new ones"):
            call.result(120)


def assert_all_right(calls):
    assert_allclose([call.result(120) for call in calls], defined("mse", PREDICTIONS[0], Y))


def test_all_workers_die_before_a_call_and_others_come_later(monkeypatch):
    monkeypatch.setattr(waiting, "_GRACE_SECONDS", 1)
    with unattended() as (client, add_worker, start):
        scheduler, workers = client.cluster.scheduler, [add_worker(), add_worker()]
        plugins = set(scheduler.plugins)
        theirs = client.submit(abs, -1, workers=[min(client.nthreads())], allow_other_workers=True)
        rows, copies, unused = on_cluster(), *(replicate(X, Y, device="cpu") for _ in range(2))
        calls = [*calls_on(rows, copies), lambda: px.score(FORMULAS[0], unused)]
        assert_all_right(map(start, calls[3:5]))
        lazy = px.evaluate(FORMULAS[0], rows)
        assert not any(
            scheduler.tasks[f.key].worker_restrictions for f in rows._cluster.shards._futures
        )
        for worker in workers:
            worker.kill()
        until(lambda: not client.nthreads())
        assert_all_lost([*map(start, [*calls, lambda: px.evaluate("x0", rows)])])

        add_worker()
        assert_array_equal(start(lazy.compute).result(120), PREDICTIONS[0])
        assert_all_right([*map(start, calls)])
        assert set(scheduler.plugins) == plugins
        assert scheduler.tasks[theirs.key].worker_restrictions


@pytest.mark.parametrize("replaced", [False, True])
def test_all_workers_die_during_a_call(replaced, monkeypatch):
    monkeypatch.setattr(TUNING, "dask_piece_bytes", 500)  # for tasks that depend on no others
    monkeypatch.setattr(waiting, "_GRACE_SECONDS", 1)
    with unattended() as (client, add_worker, start):
        scheduler, worker = client.cluster.scheduler, add_worker()
        calls = calls_on(on_cluster(), replicate(X, Y, device="cpu"))
        assert_all_right(map(start, calls[3:]))
        # The calls do not look until the loss is over, and the new worker, if any, has come.
        over, looking, look = threading.Event(), set(), waiting._WorkerMonitor.workers

        def late(watch):
            looking.add(watch)
            over.wait(120)
            return look(watch)

        monkeypatch.setattr(waiting._WorkerMonitor, "workers", late)
        worker.send_signal(signal.SIGSTOP)
        started = [*map(start, calls)]
        until(lambda: len(looking) == len(calls))
        worker.kill()
        until(lambda: not client.nthreads())
        if replaced:
            add_worker()
            assert scheduler.unrunnable  # which Dask would never take up
        over.set()
        (assert_all_right if replaced else assert_all_lost)(started)


def set_status(name, dask_worker):
    dask_worker.status = distributed.Status[name]


def test_a_worker_dies_while_the_other_is_paused():
    with unattended() as (client, add_worker, start):
        scheduler, _, [survivor] = client.cluster.scheduler, add_worker(), client.nthreads()
        doomed, copies = add_worker(), replicate(X, Y, device="cpu")
        px.score(FORMULAS, copies)
        client.run(set_status, "paused", workers=[survivor])
        doomed.send_signal(signal.SIGSTOP)
        call = start(lambda: px.score(FORMULAS, copies))
        until(lambda: len(scheduler.running) == 1 and any(client.processing().values()))
        doomed.kill()
        until(lambda: len(client.nthreads()) == 1 and scheduler.unrunnable)
        client.run(set_status, "running", workers=[survivor])
        assert_allclose(call.result(120), [defined("mse", p, Y) for p in PREDICTIONS])


def test_a_cluster_that_is_scaling_up_is_waited_for(monkeypatch):
    monkeypatch.setattr(waiting, "_GRACE_SECONDS", 0)
    looks, look = collections.Counter(), waiting._WorkerMonitor.workers

    def counted(monitor):
        """Count by the call's thread, as a slow call may look often through several monitors."""
        looks.update([threading.get_ident()])
        return look(monitor)

    monkeypatch.setattr(waiting._WorkerMonitor, "workers", counted)
    with unattended() as (client, add_worker, start):
        for _ in "at first", "after scaling down to none":
            looks.clear()
            calls = [*map(start, calls_on(None, copies := replicate(X, Y, device="cpu")))]
            until(lambda: sum(count > 3 for count in list(looks.values())) >= 4)
            add_worker()
            assert_all_right(calls)
            rows = on_cluster()
            for worker in client.nthreads():
                remove = client.cluster.scheduler.remove_worker
                client.sync(remove, worker, stimulus_id="retire", expected=True)
            assert_all_lost([*map(start, calls_on(rows, copies)[3:])])


def test_a_chunk_that_kills_every_worker_is_an_error():
    fatal = da.from_delayed(dask.delayed(os._exit)(1), X.shape, float)
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        cluster(1) as client,
        client.as_current(),
    ):
        with pytest.raises(ClusterError, match="one Dask worker after another died"):
            px.Dataset(fatal, Y)
        client.wait_for_workers(1, timeout=60)  # as Dask cannot close one that is restarting


def test_targets_and_columns_on_a_gpu_go_with_dasks(client, device):
    y = Foreign(device, Y)
    data = px.Dataset({"a": chunked()[:, 0], "b": y}, y, device="cpu")
    assert_allclose(px.score(["a", "b"], data), [np.mean((X[:, 0] - Y) ** 2), 0])


def test_bad_input(client, monkeypatch):
    lying = da.from_delayed(dask.delayed(np.ones)((9, 2)), (10, 2), float)
    for call, message in [
        (lambda: on_cluster(Y[1:]), r"y has the shape \(999,\)"),
        (
            lambda: on_cluster(np.where(np.arange(1000) == 600, np.nan, Y)),
            "row 501: y is nan in row 99",
        ),
        (lambda: px.Dataset(lying), "not its own"),
        (lambda: px.Dataset(da.ones((2, 2, 2))), "or 1-D"),
        (lambda: px.score("x0", px.Dataset(chunked())), "no y"),
        (lambda: px.score("x0", on_cluster(weights=WEIGHTS), rows=[300]), "no row of nonzero"),
        (lambda: px.score("x0", on_cluster(), rows=[]), "no row of nonzero"),
        (lambda: px.score("x0", on_cluster(), rows=[1000]), "out of range"),
        (lambda: pickle.dumps(on_cluster()), "cannot be pickled"),
        (lambda: replicate(X, Y, client=3), "must be a distributed.Client"),
    ]:
        with pytest.raises(px.PtxExprError, match=message):
            call()
    monkeypatch.setattr(broadcast, "_OPERATORS", b"add")
    with pytest.raises(px.PtxExprError, match="another release"):
        px.score("x0", on_cluster())


def test_a_chunk_can_move_to_another_worker(client):
    data = on_cluster(CURVE)
    client.replicate(futures := data._cluster.shards._futures)
    assert {len(holders) for holders in client.who_has(futures).values()} == {2}
    assert_allclose(px.score("x0", data), np.mean((X[:, 0] - CURVE) ** 2), rtol=1e-12)
    assert_array_equal(px.evaluate("2*x0", data).compute(), 2 * X[:, 0])
