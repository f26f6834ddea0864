"""Checks the benchmark suite and its report for correctness. No test here judges a time."""

import json
import shutil
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import ptxexpr as px
from benchmarks import checks, first_calls, forms, harness, results, suite, workloads
from benchmarks.__main__ import main
from benchmarks.peers import evogp
from benchmarks.report import console, page, plot
from benchmarks.report.__main__ import main as report
from benchmarks.report.cells import figure
from benchmarks.report.tables import TABLES
from benchmarks.report.targets import targets
from benchmarks.scenarios import startup
from benchmarks.work import Work, dataset
from ptxexpr.cuda import discovery
from ptxexpr.integrations.evogp import to_population
from tests import stages
from tests.conftest import ROOT, python

DOCS = ROOT / "docs"
PAGE = (DOCS / page.PAGE).read_text(encoding="utf-8")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Return a function that runs quick scenarios on the CPU, for their status and records."""
    monkeypatch.setattr(discovery.SYSTEM, "default_device", lambda: None)

    def call(*names):
        out = tmp_path / "results.json"
        return main([*names, "--quick", "--out", str(out)]), results.load(out)

    return call


def record(*measured, **fields):
    return {
        "date": "2000-01-01T00:00:00+00:00",
        "quick": False,
        "seconds": 1.0,
        "hardware": {"gpu": "A card", "cpu": "A chip", "threads": 2, "cuda_driver": 13000},
        "versions": {"numpy": "2"},
        "skipped": {},
        "errors": [],
        "results": list(measured),
    } | fields


def score(contender, rows, seconds):
    size = {"formulas": 10_000, "nodes": 300_000, "rows": rows}
    return {"contender": contender, **size, "seconds": seconds}


def test_a_quick_run_of_everything_becomes_a_page(tmp_path):
    out = tmp_path / "quick.json"
    done = python("-m", "benchmarks", *suite.GROUPS, "--quick", "--out", out)
    assert done.returncode == 0, done.stdout + done.stderr
    records = json.loads(out.read_text())
    assert list(records) == list(suite.SCENARIOS)
    for name, each in records.items():
        assert each["results"] or each["skipped"], name
        assert each["quick"] and each["date"] and f"{name} took" in done.stdout
        assert each["hardware"]["cpu"] and each["hardware"]["threads"] and "gpu" in each["hardware"]
        assert each["versions"]["numpy"] == np.__version__
        assert each["versions"]["ptxexpr"] == px.__version__
    assert "| Population from strings | 200 | " in done.stdout
    assert "| yes |" not in done.stdout and "**no**" not in done.stdout

    shutil.copy(DOCS / page.PAGE, tmp_path)
    report([str(out), "--docs", str(tmp_path)])
    text = (tmp_path / page.PAGE).read_text(encoding="utf-8")
    assert page.REGION.sub("", text) == page.REGION.sub("", PAGE)
    assert page.filled(text, records) == text
    assert "\n| CPU, 200 × 256 rows | " in text and "A quick run" in text
    assert "ptxexpr CPU, again" in ElementTree.parse(tmp_path / plot.FILE).getroot().itertext()


def test_the_published_page_is_the_report_of_the_published_results():
    records = results.load(DOCS / "performance.json")
    assert not any(each["quick"] or each["errors"] for each in records.values())
    assert page.filled(PAGE, records) == PAGE
    assert all(records[each.name]["results"] for each in suite.GROUPS[suite.DEFAULT])
    assert set(records) <= set(suite.SCENARIOS)
    assert description_of(DOCS / plot.FILE) == plot.describe(*page.sources("scores", records))


def description_of(image):
    return ElementTree.parse(image).findtext(".//{http://purl.org/dc/elements/1.1/}description")


def test_the_plot_shows_each_contender_in_its_fastest_mode():
    measured = [
        score("Device arrays", 1024, 2),
        score("Device arrays", 64, 0.5),
        score("Device arrays", 64, 0.1) | {"formulas": 100},
        score("Not plotted", 64, 1),
        score("EvoGP", 64, 8),
        score("EvoGP", 64, 4),
    ]
    [axes] = plot.draw(measured, "A card").axes
    lines = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
    assert lines == {
        "ptxexpr GPU, new": [[64, 38_400_000], [1024, 153_600_000]],
        "EvoGP, its best mode": [[64, 4_800_000]],
    }
    assert [line.get_linestyle() for line in axes.lines] == ["-", "--"]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == list(lines)
    assert [text.get_text() for text in axes.get_xticklabels()] == ["64", "1,024"]
    assert (axes.get_xscale(), axes.get_yscale(), axes.get_ylim()) == ("log", "log", (1e6, 1e9))
    assert axes.get_title("left") == "A card"
    assert "new: 3.84e+07 at 64 rows, 1.536e+08 at 1024 rows" in plot.describe(measured, "A card")


def test_a_new_population_comes_first_and_the_same_again_second():
    measured = [
        score("GPU", 1024, 1e-3),
        score("GPU", 64, 9e-3),
        score("Device arrays", 1024, 2e-3),
        score("Strings", 1024, 7e-3),
        score("EvoGP", 1024, 8e-3),
        score("EvoGP", 1024, 4e-3),
        score("EvoGP", 1024, 3e-3) | {"formulas": 100},
    ]
    header, row = TABLES["scores"].build(measured)
    assert header[1:3] == ["New", "Again"]
    assert row == ["GPU, 10,000 × 1,024 rows", "2.00", "1.00", "", "7.00", "4.00", "", "1.54e11"]


def test_publishing_some_scenarios_keeps_the_rest_with_their_own_card(tmp_path, capsys):
    published, fresh = tmp_path / "published.json", tmp_path / "fresh.json"
    parsed = {"reader": "Population from strings", "formulas": 10, "seconds": 5e-5}
    fit = {"work": "again", "rows": 1024, "fits": 10_000, "seconds": 0.02}
    old = partial(record, note="Of older code")
    results.add(published, {"reading": old(parsed), "fits": old(fit)})
    hardware = record()["hardware"] | {"gpu": "Another card"}
    results.add(fresh, {"fits": record(fit | {"seconds": 0.005}, hardware=hardware)})
    shutil.copy(DOCS / page.PAGE, tmp_path)
    report([str(fresh), "--out", str(published), "--docs", str(tmp_path)])

    text = (tmp_path / page.PAGE).read_text(encoding="utf-8")
    regions = {found[1]: found[0] for found in page.REGION.finditer(text)}
    assert "<sub>A card; A chip, 2 threads; 2000-01-01. Of older code.</sub>" in regions["reading"]
    assert "<sub>Another card; A chip, 2 threads; 2000-01-01.</sub>" in regions["fits"]
    assert regions["small_calls"] in PAGE
    printed = capsys.readouterr().out
    for part in [
        "| `Population` from strings, a formula [1] | 10.0 µs | 5.00 µs |",
        "| Fit again, 1,024 rows [2] | 1,000,000 fits/s | 2,000,000 fits/s |",
        "| Score again, 1,024 rows | 0.200 ms | not measured |",
        "[1] A card;",
        "[2] Another card;",
    ]:
        assert part in printed and part not in text


def test_a_default_run_is_what_the_page_shows(monkeypatch):
    assert set(page.REGION.findall(PAGE)) == set(TABLES)
    monkeypatch.setattr("benchmarks.__main__._run", lambda scenarios, work, out: scenarios)
    shown = {name for table in TABLES.values() for name in table.scenarios}
    assert {each.name for each in main([])} == shown


def test_a_scenario_that_is_not_on_the_page_can_be_shown(tmp_path, capsys):
    results.add(file := tmp_path / "results.json", {"bus": record({"rows": 7, "seconds": 0.25})})
    report([str(file), "--show", "bus"])
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("numexpr", "| 7 | 0.250 |", "A card"))
    with pytest.raises(SystemExit):
        report([str(file), "--show", "losses"])
    assert "no results for losses, only for bus" in capsys.readouterr().err


def test_names_and_groups_select_scenarios(capsys):
    assert [each.name for each in suite.select(["bus", "reading"])] == ["reading", "bus"]
    assert suite.select(["details", "deap"]) == suite.GROUPS["details"]
    assert main(["--list"]) == 0
    listed = capsys.readouterr().out
    assert all(name in listed for name in [*suite.SCENARIOS, *suite.GROUPS])
    with pytest.raises(SystemExit):
        main(["througput"])
    assert "througput" in capsys.readouterr().err


def spoil(result):
    if isinstance(result, px.FitResult):
        result.loss *= 1.05
        return result
    return result * result.dtype.type(1.05)


@pytest.mark.parametrize(
    ("scenario", "function"),
    [
        ("throughput", "score"),
        ("new_populations", "score"),
        ("reading", "score"),
        ("losses", "score"),
        ("cpu_fits", "fit"),
        ("derivatives", "gradient"),
        ("derivatives", "jacobian"),
        ("small_calls", "evaluate"),
        ("small_scores", "score"),
        ("generation", "score"),
    ],
)
def test_a_wrong_result_fails_the_run(scenario, function, run, monkeypatch, capsys):
    right = getattr(px, function)
    monkeypatch.setattr(px, function, lambda *a, **k: spoil(right(*a, **k)))
    status, records = run(scenario)
    assert status == 1 and "WrongResultError" in records[scenario]["errors"][0]
    printed = capsys.readouterr().out
    assert "Traceback" in printed and f"FAILED: {scenario}" in printed


@pytest.mark.parametrize("cases", [startup.cpu_cases, startup.gpu_cases])
def test_each_first_call_passes_its_check_and_fails_it_when_wrong(cases):
    """Run them here on the CPU, as a quick run starts new processes for only the first of each."""
    for program, arguments, steps in cases(Work(quick=True)):
        for result, check in zip(program("cpu", *arguments), steps.values(), strict=True):
            check(result)
            if isinstance(result, tuple):
                spoilt = [(*result[:i], spoil(result[i]), *result[i + 1 :]) for i in range(3)]
            else:
                spoilt = [spoil(result)]
            for wrong in spoilt:
                with pytest.raises(checks.WrongResultError):
                    check(wrong)


def test_only_the_first_new_process_finds_its_caches_empty(monkeypatch):
    found = []

    def start(program, device, arguments, **environment):
        folders = [Path(environment[name]) for name in ("PTXEXPR_CACHE_DIR", "CUDA_CACHE_PATH")]
        found.append([folder.exists() for folder in folders])
        for folder in folders:
            folder.mkdir(exist_ok=True)
        seconds = [9, 3, 1, 2][(len(found) - 1) % 4]
        return [first_calls.Step(None, seconds, seconds / 4, 0)]

    case = startup.Case(first_calls.readme, (), {"A step": lambda result: None})
    monkeypatch.setattr(first_calls, "in_new_process", start)
    monkeypatch.setattr(startup, "cpu_cases", lambda work: [case, case])
    measured = list(startup.cpu_startup(Work(quick=False)))
    assert found == 2 * [[False, False], *3 * [[True, True]]]
    assert TABLES["startup"].build(measured)[1:] == 2 * [["A step", "cpu", "9.00", "2.00", "0.500"]]


def test_a_failure_in_a_new_process_is_reported_with_its_cause():
    with pytest.raises(RuntimeError, match="unsupported function 'sinn'"):
        first_calls.in_new_process(first_calls.evaluate, "cpu", ("sinn(x0)", np.ones((1, 1))))


def test_a_failure_gives_no_figure_and_the_rest_go_on(run, monkeypatch):
    monkeypatch.setattr(px, "score", lambda population, data: np.zeros(len(population)))
    status, records = run("throughput", "small_calls")
    assert (
        status == 1 and records["small_calls"]["results"] and not records["small_calls"]["errors"]
    )
    assert {each["contender"] for each in records["throughput"]["results"]} <= {"pyoperon"}


def test_a_result_that_goes_wrong_on_the_second_call_is_caught():
    answers = iter([1.0, 2.0])
    with pytest.raises(checks.WrongResultError):
        harness.warm_seconds(partial(next, answers), partial(checks.agree, expected=1, rtol=0), 0)


@pytest.mark.parametrize(("found", "expected"), [([], []), ([np.nan], [np.nan]), ([1], [1, 1])])
def test_a_check_does_not_pass_for_lack_of_anything_to_compare(found, expected):
    with pytest.raises(checks.WrongResultError):
        checks.agree(found, expected, 1e-3)


def test_what_is_absent_is_skipped_by_name(run, monkeypatch, capsys):
    for name in "pyoperon", "evogp", "evogp.tree", "gplearn":
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delenv("PTXEXPR_CORPUS", raising=False)
    status, records = run("throughput", "gplearn", "evolved", "fits")
    assert status == 0 and records["throughput"]["results"]
    assert {name: list(each["skipped"]) for name, each in records.items()} == {
        "throughput": ["GPU", "evogp", "pyoperon"],
        "fits": ["GPU"],
        "evolved": ["populations/*.npz"],
        "gplearn": ["gplearn"],
    }
    assert "skipped pyoperon: not installed" in capsys.readouterr().out


def test_runs_merge(run, tmp_path):
    old = {"fits": record({"rows": 1}), "losses": record({"rows": 2}), "bus": record({"rows": 3})}
    results.add(tmp_path / "results.json", old)
    _, records = run("losses", "fits", "small_calls")
    assert records["bus"] == old["bus"]
    assert records["fits"] == old["fits"]  # which was skipped
    assert records["losses"]["quick"] and records["small_calls"]["results"]


def test_targets_are_computed_from_the_results():
    scores = record(
        score("GPU", 1024, 0.3e-3),
        score("GPU", 131_072, 5e-3),
        score("CPU", 1024, 0.1e-3),
        score("CPU", 16_384, 0.03),
        score("CPU", 131_072, 0.3),
        score("EvoGP", 1024, 6e-3),
        score("EvoGP", 1024, 3e-3),
        score("pyoperon", 16_384, 0.12),
    )
    rows = {work: rest for work, *rest in targets({"throughput": scores})}
    assert rows["Score again, 1,024 rows"][1:] == ["0.300 ms", "EvoGP: 3.00 ms", "10x", "**no**"]
    assert rows["Score, 131,072 rows"][1:] == ["7.86e12 GPops/s", "", "", "yes"]
    assert rows["Score on the CPU, 16,384 rows"][-2:] == ["4.00x", "**no**"]
    assert rows["Score, 1,310,720 rows"][1:] == ["not measured", "", "", ""]


def test_host_data_is_judged_by_numexpr_and_by_its_rate():
    race = [("ptxexpr", 10**6, 0.003), ("numexpr", 10**6, 0.005), ("ptxexpr", 10**7, 0.001)]
    race.append(('ptxexpr, `device="cuda"`', 10**7, 0.008))
    bus = record(
        *({"contender": c, "layout": "table", "rows": n, "seconds": s} for c, n, s in race)
    )
    assert [row[1:] for row in targets({"bus": bus})[1:] if row[-1]] == [
        ["2x numexpr's speed", "3.00 ms", "numexpr: 5.00 ms", "1.67x", "**no**"],
        ["30.0 GB/s", "35.0 GB/s", "", "", "yes"],
    ]


def test_a_new_population_is_judged_at_its_own_size():
    scores = record(
        score("Device arrays", 1024, 0.25e-3),
        score("Device arrays", 1024, 0.2e-3) | {"formulas": 100},
        score("EvoGP", 1024, 1e-3),
        score("CPU, again", 256, 0.01),
        score("CPU, host arrays", 256, 0.014),
    )
    rows = [row[1:] for row in targets({"new_populations": scores})[1:] if row[-1]]
    assert rows == [
        ["0.300 ms", "0.250 ms", "EvoGP: 1.00 ms", "4.00x", "yes"],
        ["0.100 ms", "0.200 ms", "", "", "**no**"],
        ["1.50 times as long", "1.40 times as long", "", "", "yes"],
    ]


def test_a_small_call_is_judged_by_its_worst_case():
    def race(formula, rows, ours, theirs):
        case = {"formula": formula, "dtype": "float32", "rows": rows}
        times = {"compile": ours, "lambdify": theirs, "evaluate": 1000}
        return [case | {"contender": name, "seconds": 1e-6 * us} for name, us in times.items()]

    calls = record(
        *race("gravity", 1, 9, 3),
        *race("waves", 1, 14, 7),
        *race("gravity", 1000, 20, 16),
        *race("waves", 100_000, 400, 800),
    )
    scores = record(
        {"device": "cuda", "form": "Population", "seconds": 40e-6},
        {"device": "cuda", "form": "Population", "seconds": 46e-6},
        {"device": "cuda", "form": "string", "seconds": 90e-6},
        {"device": "cpu", "form": "Population", "seconds": 80e-6},
    )
    grid = targets({"small_calls": calls, "small_scores": scores})
    assert [row[1:] for row in grid if "at worst" in row[0]] == [
        ["15.0 µs", "14.0 µs", "lambdify: 7.00 µs", "0.50x", "yes"],
        ["1x lambdify's speed", "20.0 µs", "lambdify: 16.0 µs", "0.80x", "**no**"],
        ["45.0 µs", "46.0 µs", "", "", "**no**"],
    ]


def test_each_first_call_has_its_targets():
    """Take the labels from the scenarios, so that renaming a step cannot orphan its target."""
    work, setup = Work(quick=True), {"import_seconds": 0.125, "context_seconds": 0.125}

    def measured(cases):
        labels = [label.replace("200", "10,000") for case in cases(work) for label in case.steps]
        times = {"empty": 3.5, "filled": 0.5}
        return record(
            *(
                {"work": label, "cache": cache, "seconds": seconds, **setup}
                for label in labels
                for cache, seconds in times.items()
            )
        )

    records = {"cpu_startup": measured(startup.cpu_cases), "startup": measured(startup.gpu_cases)}
    assert [(row[1], row[2], row[-1]) for row in targets(records) if "caches" in row[0]] == [
        ("3.00 s", "3.50 s", "**no**"),
        *3 * [("4.00 s", "3.50 s", "yes")],
        *4 * [("0.400 s", "0.500 s", "**no**")],
        ("5.00 s", "3.50 s", "yes"),
        *3 * [("0.300 s", "0.250 s", "yes")],
    ]


@pytest.mark.parametrize(("rate", "met"), [(110_000, "yes"), (90_000, "**no**")])
def test_a_lead_in_a_rate_is_a_multiple_of_the_peers(rate, met):
    ours = {"contender": "ptxexpr, new", "fits_per_second": rate}
    peer = {"contender": "pyoperon", "fits_per_second": 25_000}
    [row] = [row for row in targets({"cpu_fits": record(ours, peer)}) if "Fit on the CPU" in row[0]]
    assert (row[1], row[3], row[-1]) == ("4x pyoperon's speed", "pyoperon: 25,000 fits/s", met)


def test_the_jacobian_is_judged_by_a_copy_and_by_torch():
    case = {"device": "cuda", "bytes": 48e7, "copy_bytes_per_second": 3e12}
    ours = case | {"contender": "ptxexpr", "seconds": 2e-4}
    race = record(ours, case | {"contender": "torch.compile", "seconds": 4e-4})
    assert [row[2:] for row in targets({"outputs": race}) if "Jacobian" in row[0]] == [
        ["80.0 %", "", "", "**no**"],
        ["0.200 ms", "torch.compile: 0.400 ms", "2.00x", "yes"],
    ]


def test_figures():
    values = 0.01234, 1, 99.96, 1234.5, 6e12
    assert list(map(figure, values)) == ["0.0123", "1.00", "100", "1,234", "6.00e12"]


def test_expressions_from_other_processes_are_those_that_sympy_builds_here(monkeypatch):
    monkeypatch.setattr(forms, "_TREES_PER_TASK", 8)
    monkeypatch.setattr(harness, "thread_count", lambda: 1)
    trees = workloads.population(20)
    assert forms.expressions(trees) == list(map(forms.expression, trees))


def test_the_forest_holds_the_same_trees():
    trees, x = workloads.population(20), workloads.table(64, float, seed=1)[0]
    found = px.evaluate(to_population(*evogp.tensors(trees)), x, device="cpu")
    checks.agree(found, checks.predictions(trees, x), 1e-4, share=0.95)
    _, _, sizes = evogp.tensors([("mul", ("sin", ("x", 0)), ("c", 1.5))])
    assert sizes.tolist() == [[4, 2, 1, 1]]


def test_bred_trees_are_read_back_for_their_check():
    trees = workloads.population(20)
    assert forms.from_prefix(*forms.prefix_arrays(trees)[:3]) == trees

    def tensor(array):
        return SimpleNamespace(cpu=lambda: SimpleNamespace(numpy=lambda: array))

    trees = [("sub", ("sqrt", ("x", 3)), ("div", ("c", 2.0), ("x", 1))), ("c", 14.0)]
    values, types, sizes = map(tensor, evogp.tensors(trees))
    forest = SimpleNamespace(
        batch_node_value=values, batch_node_type=types, batch_subtree_size=sizes
    )
    assert evogp.trees_of(forest) == trees


def test_a_new_process_has_imported_nothing_that_its_first_call_should_pay_for():
    loaded = "import sys, {}; print(*sys.modules)"
    ours, bare = (
        set(python("-c", loaded.format(name)).stdout.split())
        for name in ("benchmarks.scenarios.startup", "ptxexpr")
    )
    assert "benchmarks.scenarios.startup" in ours
    assert not [n for n in ours - bare if n.startswith(("ptxexpr", "llvmlite", "sympy", "cuda"))]
    before_the_clock = python("-c", loaded.format("benchmarks.first_calls")).stdout.split()
    assert "benchmarks.first_calls" in before_the_clock
    assert not {"numpy", "ptxexpr"} & set(before_the_clock)


def test_stages_are_exclusive_and_leave_nothing_wrapped():
    steps, before = {"outer": [f"{__name__}:outer"], "inner": [f"{__name__}:inner"]}, inner
    start = time.perf_counter()
    with stages.split(None, steps) as spent:
        outer()
    assert spent["inner"] >= 0.05 and spent["outer"] >= 0.01 and inner is before
    assert sum(spent.values()) <= time.perf_counter() - start


def outer():
    time.sleep(0.01)
    inner()


def inner():
    time.sleep(0.05)


def test_each_timed_call_does_its_work_again(device):
    """Check that a new population goes through every stage, and an old one runs its kernel."""
    work = Work(quick=True)
    work.trees, data = work.trees[:3], dataset(64)
    population = px.Population(work.texts)
    for _ in range(2):
        with stages.split(device) as new:
            px.score(px.Population(work.texts), data)
        with stages.split(device) as again:
            px.score(population, data)
        assert all(new.values()) and again["kernel"]
    assert not again["parse"] and not again["encode"]


def test_timing_the_stages_does_not_make_a_call_find_its_common_subexpressions_again():
    population, data = Work(quick=True).population(), dataset(2**16, device="cpu")
    px.score(population, data)
    with stages.split(None) as again:
        px.score(population, data)
    assert again["kernel"] and not again["encode"]


@pytest.mark.parametrize(
    "name",
    ["throughput", "bus", "small_scores", "generation", "outputs", "other_cards", "derivatives"],
)
def test_scenarios_on_an_emulated_gpu(name, emulator, monkeypatch):
    for peer in "cupy", "evogp.tree", "evogp.algorithm":  # which would be on another GPU
        monkeypatch.setitem(sys.modules, peer, None)
    work = Work(quick=True)
    work.trees = work.trees[: 40 if name in ("generation", "other_cards") else 2]  # for a share
    measured = suite.SCENARIOS[name].run(work)
    assert not measured["errors"] and "GPU" not in measured["skipped"]
    assert work.gpu.name in console.figures(name, measured)
