"""The native threads that copy and encode."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ptxexpr.jit import crew
from tests.conftest import python

SOURCE = np.arange(24_000, dtype="i4").reshape(20, 30, 40)


@pytest.mark.parametrize(
    "select",
    [
        ...,
        np.s_[3],
        np.s_[:, 2],
        np.s_[::-1, :, 5],
        np.s_[0, 0, ::-3],
        np.s_[::2, 1:, ::3],
        np.s_[1, 1, 1, ...],
    ],
    ids=str,
)
def test_copies_of_any_strides_in_both_directions(select):
    dense, back, expected = np.zeros(SOURCE[select].shape, "i4"), 0 * SOURCE, 0 * SOURCE
    expected[select] = SOURCE[select]
    with crew.hired() as workers:
        workers.wait(workers.copy(dense, SOURCE[select]))
        assert_array_equal(dense, SOURCE[select])
        workers.copy(back[select], dense)
    assert_array_equal(back, expected)


def test_more_tasks_than_the_ring_holds_from_more_callers_than_crews():
    def work(number):
        targets = np.zeros((300, SOURCE.size), "i4")
        with crew.hired() as workers:
            for i, target in enumerate(targets):
                workers.copy(target, SOURCE.ravel() + number + i)  # which only the crew holds
        return (targets - SOURCE.ravel() == number + np.arange(300)[:, None]).all()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(16)))


def test_callers_who_come_at_once_start_no_more_than_four_crews():
    code = """if True:
        import threading
        from ptxexpr.jit import crew
        together, helped = threading.Barrier(16), []
        def hire():
            together.wait()
            with crew.hired() as workers:
                helped.append(isinstance(workers, crew._Helped))
                together.wait()
        threads = [threading.Thread(target=hire) for _ in range(16)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(sum(helped), threading.active_count() - 1)
    """
    done = python("-c", code, NUMBA_NUM_THREADS="3")
    assert done.stdout.split() == ["4", "8"], done.stderr


def test_concatenate():
    parts = [np.arange(2 * n, dtype=np.int32).reshape(n, 2) + n for n in (100_000, 0, 3, 70_001)]
    assert np.array_equal(crew.concatenate(parts), np.concatenate(parts))
