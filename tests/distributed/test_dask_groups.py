"""Groups whose rows lie in several chunks, and in none of some others."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from tests.calls.test_groups import FORMULAS, LABELS, check_far_apart_weights, expected, sample
from tests.distributed.test_dask import client, da, dd, replicate, shared  # noqa: F401

pytestmark = pytest.mark.usefixtures("client")

X, Y, WEIGHTS, GROUPS = sample((5, 300, 33, 4))
WEIGHTS = WEIGHTS * np.repeat([1e-3, 1, 300], 114)  # so the chunks' scales differ


def datasets():
    chunked = da.from_array(X, chunks=((114, 0, 3, 111, 114), 2))
    table = pd.DataFrame({"x0": X[:, 0], "x1": X[:, 1], "who": pd.array(GROUPS, "Int64")})
    frame = dd.from_pandas(table, npartitions=3)
    yield px.Dataset(chunked, Y, WEIGHTS, groups=GROUPS, device="cpu")
    yield px.Dataset(frame, Y, WEIGHTS, groups="who", device="cpu")
    yield px.Dataset(frame, Y, WEIGHTS, groups=frame["who"], device="cpu")
    yield replicate(X, Y, WEIGHTS, groups=GROUPS, device="cpu")


def test_scores_and_fits():
    want, rows = expected("r2", X, Y, WEIGHTS, GROUPS, True), LABELS[0] != GROUPS
    for data in datasets():
        assert_array_equal(data.groups, LABELS)
        got = px.score(FORMULAS, data, by_group=True, loss="r2", linear_scaling=True)
        assert_allclose(got, want, 1e-7, 1e-11)
        got = px.score(FORMULAS, data, group=LABELS, rows=rows, loss="max")
        assert_allclose(got, expected("max", X, Y, WEIGHTS * rows, GROUPS).diagonal())
        result = px.fit(["1.5*x1 + 0.5"] * 4, data, group=LABELS[::-1])
        for label, line in zip(LABELS[::-1], result.params, strict=True):
            own = label == GROUPS
            assert_allclose(line, np.polyfit(X[own, 1], Y[own], 1, w=np.sqrt(WEIGHTS[own])), 1e-6)


def test_a_group_has_its_own_scale_of_weights():
    check_far_apart_weights(
        lambda x, *rest, groups: px.Dataset(
            da.from_array(x, chunks=(114, 2)), *rest, groups=groups, device="cpu"
        )
    )


def test_parameters_for_each_group():
    roots, starts = np.sqrt(WEIGHTS), np.arange(8.0).reshape(2, 4, 1)
    columns = np.c_[X[:, 1], GROUPS[:, None] == LABELS] * roots[:, None]
    want, [squares], *_ = np.linalg.lstsq(columns, Y * roots, rcond=None)
    stderr = np.sqrt(np.linalg.inv(columns.T @ columns)[0, 0] * squares / (len(Y) - 5))
    options = {"per_group": [1], "group_params": starts, "iterations": 2}
    for data in list(datasets())[::3]:
        result = px.fit(["1.5*x1 + 0.5", "1.5*x1"], data, **options)
        assert_allclose([result.params[0, 0], *result.group_params[0, :, 0]], want, 1e-6)
        assert_allclose([result.loss[0], result.score(data)[0]], squares / WEIGHTS.sum())
        assert_allclose(result.stderr[0, 0], stderr)


def test_text_labels_and_several_targets():
    names = pd.Series(np.array(["a", "bb", "ccc", "d"])[LABELS.searchsorted(GROUPS)])
    both, groups = np.c_[Y, -2 * Y], dd.from_pandas(names, npartitions=2)
    data = px.Dataset(da.from_array(X, chunks=(100, 2)), both, groups=groups, device="cpu")
    assert data.groups.tolist() == ["a", "bb", "ccc", "d"]
    want = np.stack([expected("r2", X, y, np.ones(len(Y)), GROUPS) for y in both.T], -1)
    assert_allclose(px.score(FORMULAS, data, by_group=True, loss="r2"), want)
    with pytest.raises(px.PtxExprError, match="cannot give a Dask array"):
        px.evaluate("x0", data, group="a")
