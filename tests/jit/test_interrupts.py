"""Signals whose handlers raise, while other threads write to the call's memory."""

import signal

import numpy as np
import pytest

import ptxexpr as px
from ptxexpr.backends.cpu import launch
from ptxexpr.util import forks, interrupts
from tests.conftest import python

STORM = """
import signal, sys, numpy as np, ptxexpr as px
from ptxexpr.engines import cpu
cpu._BRIEF_TURNS, armed, stopped = int(sys.argv[1]), False, 0

def handler(*_):
    if armed:
        raise TimeoutError

x = np.linspace(1, 3, 5_000_000)
formula = px.compile("sin(x)*x + exp(x)", device="cpu")
formula(x)
signal.signal(signal.SIGALRM, handler)
for first, then in np.random.default_rng(0).uniform(1e-4, [1e-3, 5e-4], (500, 2)):
    try:
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, first, then)
            formula(x)
        finally:
            armed = False
    except TimeoutError:
        armed, stopped = False, stopped + 1
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert signal.getsignal(signal.SIGALRM) is handler
assert stopped
assert np.allclose(formula(x), np.sin(x)*x + np.exp(x), 1e-14, 0)
"""


@pytest.mark.parametrize("brief_turns", [0, 10**6], ids=["Python's threads", "a crew"])
def test_an_alarm_that_raises_again_and_again(brief_turns):
    done = python("-c", STORM, str(brief_turns), NUMBA_NUM_THREADS="4")
    assert done.returncode == 0, done.stderr


CREW = """
import signal, numpy as np, ptxexpr as px
from ptxexpr.engines import cpu
cpu._BRIEF_TURNS, cpu._TURN = 10**6, 1
signal.signal(signal.SIGALRM, signal.default_int_handler)
formulas = px.Population([f"gamma(gamma(x + {i / 500}))" for i in range(500)])
x, out = np.linspace(1, 2, 40_000), np.zeros((500, 40_000))
px.evaluate(formulas, x[:1000], device="cpu")
post = cpu.crew._Helped.post

def post_and_interrupt(*arguments):
    post(*arguments)
    signal.raise_signal(signal.SIGALRM)

cpu.crew._Helped.post = post_and_interrupt
try:
    px.evaluate(formulas, x, out=out, device="cpu")
except KeyboardInterrupt:
    print(np.count_nonzero(out) / out.size)
"""


def test_a_crew_leaves_the_rest_undone():
    done = python("-c", CREW, NUMBA_NUM_THREADS="2")
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 0.5


@pytest.mark.parametrize(
    ("guard", "expected"), [(interrupts.deferred, [1, 2, 3]), (forks.setup, [1])]
)
def test_a_second_ctrl_c_breaks_only_into_an_import_or_a_compile(handlers, guard, expected):
    survived = []
    with pytest.raises(KeyboardInterrupt), interrupts.deferred(), guard():
        for number in 1, 2, 3:
            signal.raise_signal(signal.SIGINT)
            survived.append(number)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert survived == expected


@pytest.mark.parametrize("order", [1, -1])
def test_neither_of_two_signals_is_lost(handlers, order):
    with pytest.raises((KeyboardInterrupt, TimeoutError)) as caught, interrupts.deferred():
        for number in list(handlers)[::order]:
            signal.raise_signal(number)
    assert caught.type is KeyboardInterrupt
    assert isinstance(caught.value.__context__, TimeoutError)


def test_a_handler_that_a_handler_installs_is_held_back_and_stays(handlers):
    told = []

    def second(*_):
        told.append("second")

    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, second))
    with interrupts.deferred():
        signal.raise_signal(signal.SIGINT)
        interrupts.check()
        signal.raise_signal(signal.SIGINT)
        told.append("end")
    assert told == ["end", "second"]
    assert signal.getsignal(signal.SIGINT) is second


@pytest.mark.parametrize("second", [print, signal.SIG_IGN])
def test_a_handler_that_is_installed_just_as_a_call_begins_stays(handlers, monkeypatch, second):
    step_in = interrupts._Holder.step_in

    def strike_first(holder, number):
        if number == signal.SIGALRM:
            signal.raise_signal(number)
        step_in(holder, number)

    monkeypatch.setattr(interrupts._Holder, "step_in", strike_first)
    signal.signal(signal.SIGALRM, lambda *_: signal.signal(signal.SIGALRM, second))
    with interrupts.deferred():
        pass
    assert signal.getsignal(signal.SIGALRM) is second


def test_a_stand_in_that_was_left_behind_works_and_goes_with_the_next_call(handlers):
    with interrupts.deferred():
        stand_in = signal.getsignal(signal.SIGALRM)
    signal.signal(signal.SIGALRM, stand_in)
    with pytest.raises(TimeoutError):
        signal.raise_signal(signal.SIGALRM)
    with interrupts.deferred():
        pass
    assert signal.getsignal(signal.SIGALRM) is handlers[signal.SIGALRM]


FORK = """
import os, signal, threading
from ptxexpr import forks, interrupts
signal.signal(signal.SIGINT, signal.default_int_handler)

def fork():
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        return
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        os._exit(2)
    os._exit(0)

with interrupts.deferred():
    (thread := threading.Thread(target=fork)).start()
    thread.join()
    fork()
"""


def test_a_child_that_is_forked_during_a_call_heeds_ctrl_c():
    done = python("-c", FORK)
    assert done.stdout.split() == ["2", "2"], done.stderr


ABANDONED = """
import gc, weakref, numpy as np, ptxexpr as px
from ptxexpr.jit import crew
formula = px.compile("sin(x)*x", device="cpu")
x, out = np.linspace(1, 3, 2_000_000), np.zeros(2_000_000)
arrays, wait = [weakref.ref(x), weakref.ref(out)], crew._Helped.wait

def time_out(*_):
    raise TimeoutError

crew._Helped.wait = time_out
try:
    formula(x, out=out)
except TimeoutError:
    del x, out
gc.collect()
print(*(array() is not None for array in arrays))
crew._Helped.wait = wait
formula(np.ones(2_000_000))
gc.collect()
print(*(array() is not None for array in arrays))
"""


def test_a_crew_that_is_not_waited_for_keeps_the_arrays_until_it_is():
    """As when the handler of a signal that is not held back raises twice."""
    done = python("-c", ABANDONED, NUMBA_NUM_THREADS="2")
    assert done.stdout.splitlines() == ["True True", "False False"], done.stderr


def test_the_kernel_is_compiled_before_any_thread_is_given_work(monkeypatch):
    compiled_at_the_start, share = [], launch.share

    def spy(*arguments):
        compiled_at_the_start.append(len(launch._kernels))
        share(*arguments)

    monkeypatch.setattr(launch, "_kernels", {})
    monkeypatch.setattr(launch, "_BRIEF_TURNS", 0)
    monkeypatch.setattr(launch, "share", spy)
    x = np.linspace(1, 3, 2_000_000)
    np.testing.assert_array_equal(px.evaluate("x*x", x, device="cpu"), x * x)
    assert set(compiled_at_the_start) == {1}
