"""The thread pool: concurrency, nesting, errors, signals, forks and the interpreter's exit."""

import gc
import itertools
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ptxexpr.jit import thread_pool
from ptxexpr.jit.thread_pool import fork_join, parallel_for, pipeline, thread_count
from ptxexpr.util import forks
from tests.conftest import python

PATIENCE = 60  # seconds, after which a thread that is waited for is taken to be missing
several_threads = pytest.mark.skipif(thread_count() < 2, reason="needs two threads")


def output_of(code, threads):
    prelude = "import os, signal, threading, time\nfrom ptxexpr.jit.thread_pool import *\n"
    done = python("-c", f"{prelude}if True:{code}", PTXEXPR_NUM_THREADS=str(threads))
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def assert_runs_in_parallel():
    together = threading.Barrier(thread_count(), timeout=PATIENCE)
    parallel_for(lambda _: together.wait(), range(thread_count()))


@pytest.mark.parametrize(
    ("ours", "numbas", "expected"), [("3", "5", 3), ("", "5", 5), ("0", "5", 5), ("x", "7", 7)]
)
def test_the_environment_sets_the_thread_count(ours, numbas, expected, monkeypatch):
    monkeypatch.setenv("PTXEXPR_NUM_THREADS", ours)
    monkeypatch.setenv("NUMBA_NUM_THREADS", numbas)
    assert thread_count.__wrapped__() == expected


@pytest.mark.parametrize("count", [0, 1, 2, 1000])
def test_each_item_is_computed_once_and_results_are_in_order(count):
    seen = []
    results = parallel_for(lambda i: seen.append(i) or -i, range(count))
    assert (results, sorted(seen)) == ([-i for i in range(count)], list(range(count)))


def test_calls_nest_from_more_callers_than_there_are_queues():
    together = threading.Barrier(40, timeout=PATIENCE)

    def inner(i):
        results = []
        pipeline(lambda j: sum(parallel_for(lambda k: j * k, range(4))), [i, 1], results.append, 2)
        return results

    def call(_):
        results = []
        fork_join(lambda _: (together.wait(), results.extend(parallel_for(inner, range(5)))))
        return results

    with ThreadPoolExecutor(40) as callers:
        assert list(callers.map(call, range(40))) == [[[6 * i, 6] for i in range(5)]] * 40


def test_callers_who_come_at_once_share_one_pool():
    code = """
        together = threading.Barrier(16)
        def call():
            together.wait()
            parallel_for(time.sleep, [0.001] * 8)
        callers = [threading.Thread(target=call) for _ in range(16)]
        [thread.start() for thread in callers], [thread.join() for thread in callers]
        print(sum(thread.name == "ptxexpr" for thread in threading.enumerate()))
    """
    assert output_of(code, 3) == ["2"]


@pytest.mark.parametrize("threads", [1, 6])
def test_a_pipeline_runs_exactly_its_threads_whatever_the_cores(threads):
    code = """
        together, running, most = threading.Barrier(2, timeout=60), set(), []
        def work(i):
            running.add(i)
            together.wait()
            time.sleep(0.002 * (i % 3))
            most.append(len(running))
            running.remove(i)
            return i
        pipeline(work, range(20), print, 2)
        print(max(most))
    """
    assert output_of(code, threads) == [*map(str, range(20)), "2"]


@several_threads
def test_a_pipeline_runs_while_another_call_holds_every_worker():
    busy, finished = threading.Barrier(thread_count() + 1, timeout=PATIENCE), threading.Event()

    def hold(_):
        busy.wait()
        return finished.wait(PATIENCE)

    with ThreadPoolExecutor(1) as other:
        held, together = other.submit(parallel_for, hold, range(thread_count())), []
        busy.wait()
        barrier = threading.Barrier(2, timeout=PATIENCE)
        pipeline(lambda _: barrier.wait(), range(2), together.append, 2)
        finished.set()
        assert all(held.result()) and sorted(together) == [0, 1]


def in_a_pipeline(function, items):
    pipeline(function, items, lambda _: None, 2)


@several_threads
@pytest.mark.parametrize("run", [parallel_for, in_a_pipeline])
def test_a_workers_error_cancels_the_rest_and_leaves_no_cycle(run):
    started, arrays = [], []

    def work(i):
        started.append(i)
        time.sleep(0.001)
        if threading.current_thread() is not threading.main_thread():
            arrays.append(weakref.ref(array := np.zeros(1)))
            raise ValueError(len(array))

    gc.disable()
    try:
        with pytest.raises(ValueError, match="1"):
            run(work, range(50_000))
        assert len(started) < 50_000 and all(array() is None for array in arrays)
    finally:
        gc.enable()


@pytest.mark.parametrize("run", [parallel_for, in_a_pipeline])
def test_an_exception_at_any_bytecode_leaves_no_task_running(run):
    running = set()

    def work(i):
        if threading.current_thread() is not threading.main_thread():
            running.add(i)
            time.sleep(0.001)
            running.remove(i)

    def raise_at(countdown):
        def trace(frame, event, _):
            frame.f_trace_opcodes = True
            if event == "opcode" and not next(countdown):
                raise KeyboardInterrupt
            return trace

        return trace

    run(work, range(3))
    tracer, completed = sys.gettrace(), 0
    for bytecode in itertools.count():
        try:
            sys.settrace(raise_at(itertools.count(bytecode, -1)))
            run(work, range(3))
            sys.settrace(tracer)
            completed += 1
        except KeyboardInterrupt:
            sys.settrace(tracer)
        assert not running
        if completed == 10:
            break
    assert bytecode > 50
    assert not any(queue.owned for pool in thread_pool._pools for queue in pool.queues)
    assert_runs_in_parallel()


def test_ctrl_c_reaches_a_call_that_is_nested_in_a_worker(handlers):
    done = []

    def step(i):
        done.append(i)
        if i == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.001)

    with pytest.raises(KeyboardInterrupt):
        in_a_pipeline(lambda _: parallel_for(step, range(50_000)), [0])
    assert len(done) < 50_000


def test_an_alarm_that_raises_again_and_again():
    code = """
        import numpy as np, ptxexpr as px
        armed, stopped = False, 0
        def handler(*_):
            if armed:
                raise TimeoutError
        x = np.linspace(1, 3, 2_000_000)
        formula, out = px.compile("sin(x)*x + exp(x)", device="cpu"), np.empty_like(x)
        formula(x, out=out)
        signal.signal(signal.SIGALRM, handler)
        for first, then in np.random.default_rng(0).uniform(1e-4, [1e-3, 5e-4], (300, 2)):
            try:
                try:
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, first, then)
                    formula(x, out=out) if stopped % 2 else formula(x)
                finally:
                    armed = False
            except TimeoutError:
                armed, stopped = False, stopped + 1
            signal.setitimer(signal.ITIMER_REAL, 0)
            out[::512] = 0
            time.sleep(0.001)
            assert not out[::512].any(), "a worker outlived its call"
        print(stopped > 0, np.allclose(formula(x), np.sin(x)*x + np.exp(x), 1e-14, 0))
    """
    assert output_of(code, 4) == ["True", "True"]


def test_ctrl_c_leaves_the_rest_of_a_long_call_undone():
    code = """
        import numpy as np, ptxexpr as px
        signal.signal(signal.SIGINT, signal.default_int_handler)
        formulas = px.Population(["sin(" * 400 + f"x + {i}" + ")" * 400 for i in range(100)])
        x, out = np.linspace(1, 2, 100_000), np.zeros((100, 100_000))
        px.evaluate(formulas, x[:1000], device="cpu")
        def interrupt():
            while not out[:, 0].any():
                time.sleep(0.001)
            print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt).start()
        try:
            px.evaluate(formulas, x, out=out, device="cpu")
        except KeyboardInterrupt:
            print(np.count_nonzero(out) < out.size / 2)
    """
    assert output_of(code, 2) == ["True", "True"]


def test_ctrl_c_does_not_cut_an_import_short(handlers, tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text(
        "import signal, sys, threading\n"
        "signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)\n"
        f"finished = sys.interrupted.wait({PATIENCE})\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "interrupted", threading.Event(), raising=False)
    with pytest.raises(KeyboardInterrupt):
        forks.load("slow_to_import")
    sys.interrupted.set()
    assert forks.load("slow_to_import").finished
    with pytest.raises(ModuleNotFoundError, match="absent"):
        forks.load("ptxexpr.absent")


def test_a_child_that_is_forked_during_a_call_has_workers_of_its_own():
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def meet():
            together = threading.Barrier(3, timeout=60)
            return sum(parallel_for(lambda _: together.wait(), range(3)))
        def fork(_):
            if child := os.fork():
                return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            os._exit(meet())
        print(*parallel_for(fork, range(3)), meet())
    """
    assert output_of(code, 3) == ["3"] * 4


@pytest.mark.parametrize("before", ["", "work()"], ids=["cold", "warm"])
def test_calls_at_interpreter_exit(before):
    code = f"""
        import atexit, sys
        def work(map=parallel_for, pipeline=pipeline, write=os.write, abs=abs, sum=sum):
            results = map(abs, [-1, -2, -3])
            pipeline(abs, [-4, -5], results.append, 2)
            write(1, b"%d " % sum(results))
        class Last:
            def __del__(self, work=work):
                work()
        {before}
        last = Last()
        atexit.register(work)
    """
    assert output_of(code, 3) == ["15"] * (3 if before else 2)
