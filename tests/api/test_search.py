"""The example search."""

import numpy as np
from numpy.testing import assert_allclose

import ptxexpr as px
from docs.examples import search
from tests.conftest import ROOT, python


def test_it_finds_keplers_law(tmp_path):
    done = python(ROOT / "docs" / "examples" / "search.py", "--plot", tmp_path / "best.png")
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    a, weight_sum = np.random.default_rng(1).uniform(1, 5, (2, 100))
    predicted = px.evaluate(lines[-1].removeprefix("T = "), {"a": a, "M": weight_sum})
    assert_allclose(
        predicted, 2 * np.pi * np.sqrt(a**3 / weight_sum), atol=0.15
    )  # the noise is 0.5
    sizes, losses = np.array([line.split()[:2] for line in lines[2:-2]], float).T
    assert (np.diff(sizes) > 0).all() and losses[0] > 100 * losses[-1]
    assert "30/30" in done.stderr and (tmp_path / "best.png").read_bytes().startswith(b"\x89PNG")


def end_of(codes, start):
    at = start + 1
    for _ in range(search.ARITY[codes[start]]):
        at = end_of(codes, at)
    return at


def test_a_graft_is_a_splice_of_lists():
    breeder = search.Breeder(3, seed=0)
    trees = breeder.sprouts(200)
    for _ in range(11):
        trees = breeder.grow(trees)
    donors, refused = trees.take(np.arange(200)[::-1]), 0
    cuts, starts = breeder.vote_any(trees), breeder.vote_any(donors)
    grafted = search.graft(trees, cuts, donors, starts)
    for i, (cut, start) in enumerate(zip(cuts, starts, strict=True)):
        host, donor, result = (
            list(zip(t.codes[i], t.values[i], strict=True))[: t.lengths[i]]
            for t in (trees, donors, grafted)
        )
        added = donor[start : end_of(donors.codes[i], start)]
        spliced = host[:cut] + added + host[end_of(trees.codes[i], cut) :]
        refused += len(spliced) > search.WIDTH
        assert result == (host if len(spliced) > search.WIDTH else spliced)
    assert 0 < refused < 100
