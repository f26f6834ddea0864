"""The CPU kernels' own short cuts: pairs of instructions, and tiles of the Gram matrix."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from ptxexpr.backends.cpu import products


def test_pairs_of_instructions_round_twice(dtype):
    values = np.random.default_rng(0).normal(size=(3, 100)).astype(dtype)
    values[:, :27] = np.transpose([*product([-0.0, np.inf, 3], repeat=3)])
    inner = [f"(x {sign} {b})" for sign in "+-*/" for b in ("y", "0.375")]
    outer = [f"{{}} {sign} {c}" for sign in "+-*/" for c in ("z", "1.75", "abs(z)")]
    outer += [f"{c} {sign} {{}}" for sign in "-/" for c in ("z", "1.75", "abs(z)")]
    texts = [second.format(first) for first in inner for second in (*outer, "-{}")]
    columns = dict(zip("xyz", values, strict=True))
    with np.errstate(all="ignore"):
        expected = np.array([eval(text, dict(columns)) for text in texts])
    found, known = px.evaluate(texts, columns, device="cpu"), ~np.isnan(expected)
    assert_array_equal(found, expected)
    assert_array_equal(np.signbit(found[known]), np.signbit(expected[known]))


@pytest.mark.parametrize("scaled", [False, True])
def test_tiles_of_any_size_give_the_same_fit(scaled, monkeypatch):
    rng, widths = np.random.default_rng(0), range(1, 11)
    x, y, weights = rng.normal(size=(1100, 11)), rng.normal(size=1100), rng.random(1100)
    y += 2 * x[:, 10]
    texts = [" + ".join(["x10", *(f"0.5*x{i}" for i in range(width))]) for width in widths]
    free = px.Population(texts, parameters="constants")
    data, fits = px.Dataset(x, y, weights, device="cpu"), []
    for size in 2, 4:
        monkeypatch.setattr(products, "tile_size", lambda size=size: size)
        fits.append(px.fit(free, data, linear_scaling=scaled))
    assert_array_equal(fits[0].params, fits[1].params)

    root = np.sqrt(weights)
    for width, loss in zip(widths, fits[0].loss, strict=True):
        terms = [*x.T[:width], *([x[:, 10], np.ones(1100)] if scaled else [])]
        target = y if scaled else y - x[:, 10]
        [squares] = np.linalg.lstsq((terms * root).T, target * root, rcond=None)[1]
        assert_allclose(loss, squares / weights.sum(), rtol=1e-12)
