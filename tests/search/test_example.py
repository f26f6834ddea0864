"""The example search."""

import runpy

import numpy as np
from numpy.testing import assert_allclose

import ptxexpr as px
from tests.conftest import ROOT


def test_it_finds_keplers_law(capsys):
    runpy.run_path(str(ROOT / "docs" / "examples" / "search.py"))
    *front, chosen = capsys.readouterr().out.splitlines()
    a, mass = np.random.default_rng(1).uniform(1, 5, (2, 100))
    predicted = px.evaluate(chosen.removeprefix("T = "), {"a": a, "M": mass})
    assert_allclose(predicted, 2 * np.pi * np.sqrt(a**3 / mass), atol=0.15)  # the noise is 0.5
    sizes, losses = np.array([line.split()[:2] for line in front], float).T
    assert (np.diff(sizes) > 0).all() and losses[0] > 100 * losses[-1]
