"""`ptxexpr search`, from the file to what it prints and writes."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ptxexpr as px
from ptxexpr.__main__ import main
from ptxexpr.search import estimators
from ptxexpr.search.model import Model
from ptxexpr.search.run import Outcome
from tests.conftest import ROOT, python

QUICK = "--generations", "2", "--time-limit", "600", "--seed", "0"


@pytest.fixture
def search(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that has data.csv, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(1, 5, (60, 2)), columns=["=A1", "b"])
    frame["y"], frame["kind"] = -frame["=A1"] / frame["b"], np.where(frame["b"] > 3, "far", "near")
    frame.to_csv("data.csv", index=False)

    def call(*arguments, file="data.csv"):
        return main(["search", file, *QUICK, *arguments]), *capsys.readouterr()

    return call


def test_the_demo_finds_keplers_law(search):
    Path("orbits.csv").write_text(python(ROOT / "docs" / "examples" / "orbits.py").stdout)
    options = "--target", "period", "--generations", "15", "--plot", "search.png"
    status, out, err = search(*options, "--output", "front.csv", file="orbits.csv")
    assert (status, err) == (0, "") and out.startswith("1,000 rows of a, M, tilt\n")
    formula = out.splitlines()[-1].removeprefix("period = ")
    assert px.evaluate(formula, {"a": 9, "M": 4, "tilt": 2}) == pytest.approx(27 * np.pi, rel=0.02)
    assert [line[21:] for line in out.splitlines() if line[:1] == "*"] == [formula]
    assert pd.read_csv("front.csv").query("chosen")["formula"].tolist() == [formula]
    assert Path("search.png").read_bytes().startswith(b"\x89PNG")


def test_it_classifies(search):
    status, out, _ = search("--target", "KIND", "--loss", "log_loss", "--ignore", "y", "=a1")
    left, formula = out.splitlines()[-1].rsplit(" = ", 1)
    assert (status, left) == (0, "logit P(kind = near)")
    assert np.sign(px.evaluate(formula, {"b": [1.5, 4.5]})).tolist() == [1, -1]


def test_options_reach_the_estimator_and_cells_stay_text(search, monkeypatch):
    formulas, given = ["-2.5", "`=A1`", "-`=A1`/2 + 1"], {}

    def find(model, problem, guesses, _):
        given.update(model.get_params(), names=problem.names, weights=problem.weights)
        return Outcome([Model(text, 1, 1, 1) for text in formulas], 1, "time_limit")

    monkeypatch.setattr(estimators._Search, "_search", find)
    options = "--target y --weights b --operators +,-,exp --max-size 9 --loss huber --delta 0.5"
    status, _, err = search(*options.split(), "--guess=-1", "--output", "front.csv")
    assert status == 0 and err.splitlines() == [
        "note: left out the text columns: 'kind'",
        "note: time_limit ended the search after 1 of its generations, so it will not repeat",
    ]
    np.testing.assert_allclose(given.pop("weights"), pd.read_csv("data.csv")["b"])
    expected = {"operators": ["+", "-", "exp"], "max_size": 9, "loss": "huber", "delta": 0.5}
    assert given == given | expected | {"guesses": ["-1"], "random_state": 0, "names": ("=A1",)}

    with open("front.csv", encoding="utf-8-sig", newline="") as file:
        cells = [row["formula"] for row in csv.DictReader(file)]
    assert not any(cell[0] in "=+-@" for cell in cells)
    assert px.evaluate(cells, {"=A1": [6]}).tolist() == [[-2.5], [6], [-2]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--output data.csv", "is the input file"),
        ("--output link.csv", "is the input file"),
        ("--output missing/front.csv", "No such file or directory: 'missing/front.csv'"),
        ("--output .", "Is a directory"),
        ("--output a.png --plot ./a.png", "the same file"),
        ("--output new.csv --plot figure", "--plot must end in"),
        ("--output new.csv --plot old.png --target z", "data.csv: no column is named 'z'"),
        ("--time-limit 0", "time_limit must be"),
    ],
)
def test_a_mistake_is_reported_before_the_search_and_changes_no_file(
    arguments, message, search, monkeypatch
):
    monkeypatch.setattr(estimators._Search, "_search", None)
    Path("link.csv").symlink_to("data.csv")
    Path("old.png").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = search("--target", "y", *arguments.split())
    assert (status, out) == (1, "") and message in err.splitlines()[-1]
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_file_is_no_glob(search):
    status, _, err = search("--target", "y", file="*.csv")
    assert status == 1 and "No such file or directory: '*.csv'" in err
