"""Checks the benchmark of recovered laws. No test here judges a time, or names a held-out law."""

import json

import numpy as np
import pytest
import sympy

from benchmarks import laws, recovery, srsd
from benchmarks.applied_laws import held_out, tuning

EASY = laws.Law("easy", "2.45*a*b", {"a": (1, 5), "b": (1, 5)})


def test_the_command_solves_an_easy_law_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(recovery.SETS, "tuning", recovery.Set(lambda: [EASY, None]))
    monkeypatch.setattr(recovery, "_warm_up", lambda tool, args: None)
    out = tmp_path / "outcomes.jsonl"
    options = "--sets tuning --tools ptxexpr --every 2 --time-limit 60 --device cpu --out"
    for _ in range(2):
        assert recovery.main([*options.split(), str(out)]) == 0
        assert "| tuning | 0 | ptxexpr | 100% (1 of 1) | 100% (1 of 1) |" in capsys.readouterr().out
        [outcome] = map(json.loads, out.read_text().splitlines())
    assert float(sympy.sympify(f"({outcome['formula']})/(x0*x1)")) == pytest.approx(2.45)
    assert outcome["size"] == 4


def test_a_table_is_judged_on_unseen_rows_and_a_failure_is_a_miss(tmp_path, monkeypatch, capsys):
    (tmp_path / "data").mkdir()
    noise = np.random.default_rng(0).normal(size=(16, 12))  # of which 12 rows fit exactly
    line = [(x, 3 * x + 1) for x in range(8)]
    for name, rows in ("line", line), ("noise", noise):
        np.savetxt(tmp_path / "data" / f"{name}.csv", rows, delimiter=",", header="names")
    (tmp_path / "data" / "words.csv").write_text("x,y\none,two\n")
    monkeypatch.setenv("PTXEXPR_CORPUS", str(tmp_path))
    out = tmp_path / "outcomes.jsonl"
    assert recovery.main(["--sets", "data", "--tools", "linear", "--out", str(out)]) == 1
    printed = capsys.readouterr().out
    for part in "| line | 1.000; 5 |", "| noise | -", "| words | -inf; 0 |", "1 failed":
        assert part in printed
    assert len(out.read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("model", "solved"),
    [
        ("6.6743001e-11*x0/x1**2 + 1e-20", True),
        ("6.6743e-11*x0/x1**2.001", False),
        ("6.6743e-11*x0/(x1**2 + 1e-4)", False),
        ("0", False),
    ],
)
def test_srsd_is_sampled_by_its_laws_and_keeps_its_small_constants(model, solved):
    signed = {"law": "log-uniform", "min": 0.1, "max": 1000, "positive": True, "negative": True}
    count = {"law": "integer", "min": 0, "max": 4, "positive": True, "negative": False}
    law = srsd.Law("gravity", "6.6743e-11*x0/x1**2", [signed, count])
    x, _ = law.sample(0)
    assert x.shape == (laws.ROWS, 2) and set(x[:, 1]) == {1, 2, 3}  # as 0 gives no finite y
    assert np.mean(x[:, 0] < 0) == pytest.approx(0.5, abs=0.02)
    assert np.mean(abs(x[:, 0]) < 1) == pytest.approx(0.25, abs=0.02)
    assert srsd.judge(law, sympy.sympify(model)).solved == solved


def test_the_applied_laws_are_distinct_and_finite():
    both = [*tuning.LAWS, *held_out.LAWS]
    distinct = len({law.formula for law in both})
    finite = sum(np.isfinite(law.sample(0)[1]).all() for law in both)
    assert distinct == finite == 64
