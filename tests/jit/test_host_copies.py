"""Copies of host arrays on the thread pool."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ptxexpr.jit.host_copies import concatenate, submit_copy
from ptxexpr.jit.thread_pool import fork_join

SOURCE = np.arange(24_000, dtype="i4").reshape(20, 30, 40)


@pytest.mark.parametrize("threads", [1, 2])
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
def test_copies_of_any_strides_in_both_directions(select, threads):
    dense, back, expected = np.zeros(SOURCE[select].shape, "i4"), 0 * SOURCE, 0 * SOURCE
    expected[select] = SOURCE[select]

    def body(group):
        group.wait(submit_copy(group, dense, SOURCE[select]))
        assert_array_equal(dense, SOURCE[select])
        submit_copy(group, back[select], dense)

    fork_join(body, threads=threads)
    assert_array_equal(back, expected)


def test_more_tasks_than_a_queue_holds_from_several_callers():
    def work(number):
        targets = np.zeros((300, SOURCE.size), "i4")

        def body(group):
            for i, target in enumerate(targets):
                submit_copy(group, target, SOURCE.ravel() + number + i)  # which only it holds

        fork_join(body)
        return (targets - SOURCE.ravel() == number + np.arange(300)[:, None]).all()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(16)))


def test_concatenate():
    parts = [np.arange(2 * n, dtype=np.int32).reshape(n, 2) + n for n in (100_000, 0, 3, 70_001)]
    assert_array_equal(concatenate(parts), np.concatenate(parts))
