"""Islands on a real cluster of processes, on loopback."""

import contextlib
import gc
import os
import signal
import time

import numpy as np
import pytest

from ptxexpr.errors import PtxExprError
from ptxexpr.search import SymbolicRegressor, cluster, estimators
from tests.distributed.test_dask import cluster as local_cluster

RNG = np.random.default_rng(0)
X = RNG.uniform(1, 5, (64, 2))
Y = 3 * X[:, 0] / X[:, 1] + RNG.normal(0, 0.05, 64)
OPTIONS = {"operators": ["add", "mul", "div"], "time_limit": None, "random_state": 0}


@pytest.fixture(scope="module")
def shared():
    with local_cluster(2) as client:
        yield client


@pytest.fixture
def client(shared, monkeypatch):
    """The current client, with rounds of one generation. It must be left with no tasks."""
    monkeypatch.setattr(cluster, "_ROUND_GENERATIONS", 1)
    monkeypatch.setattr(estimators, "Island", None)  # so that none runs here
    shared.wait_for_workers(2)
    with shared.as_current():
        yield shared
    deadline = time.monotonic() + 30
    while shared.run_on_scheduler(count_tasks) or any(shared.run(count_islands).values()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def count_tasks(dask_scheduler):
    return len(dask_scheduler.tasks)


def count_islands():
    gc.collect()
    return sum(type(each).__name__ == "Island" for each in gc.get_objects())


def after_each_round(monkeypatch, call):
    bar = contextlib.nullcontext(lambda generations, best: call(generations))
    monkeypatch.setattr(estimators, "progress_bar", lambda *_: bar)


def assert_found_the_law(model):
    np.testing.assert_allclose(model.predict([[8, 2], [1, 0.5]]), [12, 6], rtol=0.03)


def test_each_worker_keeps_one_island_and_gets_the_merged_front(client, monkeypatch):
    islands, rounds, run_round = [], [], cluster._run_round

    def recording(habitats, seeds, start, *rest):
        rounds.append((list(seeds.values()), start, run_round(habitats, seeds, start, *rest)))
        islands.append(list(client.run(count_islands).values()))
        return rounds[-1][2]

    monkeypatch.setattr(cluster, "_run_round", recording)
    model = SymbolicRegressor(generations=2, guesses=["x0*x1"], **OPTIONS).fit(X, Y)
    assert (model.n_generations_, islands) == (2, [[1, 1], [1, 1]])
    assert_found_the_law(model)

    (seeds, first, outcomes), (later_seeds, (_, migrants), _) = rounds
    assert len(set(seeds)) == 2 and later_seeds == seeds and first.guesses == ["x0*x1"]
    found = {each.formula: each.loss for outcome in outcomes for each in outcome.front}
    assert min(found[formula] for formula in migrants) == min(found.values())
    assert model.equations_.equals(SymbolicRegressor(**model.get_params()).fit(X, Y).equations_)


def test_the_time_limit_ends_it(client):
    model = SymbolicRegressor(**OPTIONS | {"time_limit": 0.01}).fit(X, Y)
    assert (model.stop_reason_, model.n_generations_) == ("time_limit", 1)


def test_ctrl_c_keeps_the_front(client, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    after_each_round(monkeypatch, interrupt)
    model = SymbolicRegressor(**OPTIONS).fit(X, Y)
    assert model.stop_reason_ == "interrupt" and model.score(X, Y) > 0.9


def test_a_worker_reports_a_bad_option(client):
    with pytest.raises(PtxExprError, match="sinn") as kept:
        SymbolicRegressor(**OPTIONS | {"operators": ["add", "sinn"]}).fit(X, Y)
    client.kept = kept  # a traceback that stays, as a notebook's does, must hold nothing there


def die_in_the_next_generation():
    from ptxexpr.search.island import Island

    Island.step = lambda _: os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_is_killed_in_mid_round(client, monkeypatch):
    victim = min(client.nthreads())

    def doom(generations):
        if generations == 1:
            client.run(die_in_the_next_generation, workers=[victim])

    after_each_round(monkeypatch, doom)
    model = SymbolicRegressor(generations=3, **OPTIONS).fit(X, Y)
    assert victim not in client.nthreads()
    assert (model.stop_reason_, model.n_generations_) == ("generations", 3)
    assert_found_the_law(model)


def test_the_front_outlives_the_whole_cluster(shared, monkeypatch):
    from sklearn.exceptions import ConvergenceWarning

    monkeypatch.setattr(cluster, "_ROUND_GENERATIONS", 1)
    with type(shared)(shared.scheduler.address, set_as_default=False) as own, own.as_current():
        after_each_round(monkeypatch, lambda _: own.close())
        with pytest.warns(ConvergenceWarning, match="cluster was lost after 1 generations"):
            model = SymbolicRegressor(generations=3, **OPTIONS).fit(X, Y)
    assert model.stop_reason_ == "workers_lost" and model.score(X, Y) > 0.9
