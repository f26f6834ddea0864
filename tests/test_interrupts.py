"""Signals whose handlers raise, while other threads write to the call's memory."""

import signal

import pytest

from ptxexpr import forks, interrupts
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
def test_a_second_ctrl_c_breaks_only_into_an_import_or_a_compile(guard, expected):
    before, survived = signal.signal(signal.SIGINT, signal.default_int_handler), []
    try:
        with pytest.raises(KeyboardInterrupt), interrupts.deferred(), guard():
            for number in 1, 2, 3:
                signal.raise_signal(signal.SIGINT)
                survived.append(number)
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert survived == expected
