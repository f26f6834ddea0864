"""What a population's formulas have in common, and formulas that fail early."""

import io

import numpy as np
import pytest
import tqdm
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from benchmarks import workloads
from ptxexpr.backends import deduplicated
from ptxexpr.backends.chunked import Chunked
from ptxexpr.backends.cpu.launch import CpuExecutable
from ptxexpr.passes.cse import choose
from ptxexpr.passes.duplicates import first_duplicates
from ptxexpr.runtime.sinks import Reduce
from ptxexpr.util.progress import Progress
from ptxexpr.util.tuning import TUNING
from tests.conftest import in_use, simplified

X, Y = workloads.table(1100, np.float64)
TEXTS = [
    *(f"sin(x0*x1)*{i}.5 + exp(x2/x3)" for i in range(3)),
    *(f"sin(x1*x0) - log(k*x5)/{i + 2}" for i in range(3)),
    "exp(x2/x3)",
    "log(x4 - 4)*exp(x2/x3)",
]
K = np.arange(1.0, 1 + len(TEXTS))


def by_numpy(x):
    columns = {f"x{i}": column for i, column in enumerate(x.T)}
    with np.errstate(all="ignore"):
        return np.array(
            [eval(text, vars(np) | columns | {"k": k}) for text, k in zip(TEXTS, K, strict=True)]
        )


@pytest.fixture
def tables(monkeypatch):
    """Shares however little work there is. Gives the widths of the tables that were made."""
    widths, with_cse = [], deduplicated._with_cse

    def spy(*arguments):
        widened = with_cse(*arguments)
        widths.extend([widened[1].table.array.shape[0]] if widened else [])
        return widened

    monkeypatch.setattr(deduplicated, "_with_cse", spy)
    monkeypatch.setattr(TUNING, "cse_time_share", 1e9)
    monkeypatch.setattr(TUNING, "cse_nodes_per_column", 0)
    return widths


@pytest.mark.usefixtures("loops_run_by")
def test_what_is_chosen():
    sample = simplified(
        *["sin(x*y) + x*z", "x*z*sin(y*x)", "cos(sin(x*y))", "exp(z)", "y/tan(z)"], "tan(z)"
    )
    chosen = choose(sample, 100, deduplicated._costs(False), 9)
    listings = [
        [line.split()[2] for line in part.splitlines()] for part in str(chosen).split("\n\n")
    ]
    assert sorted(listings) == [["variable", "tan"], ["variable", "variable", "mul", "sin"]]
    assert len(choose(sample, 100, deduplicated._costs(False), 1)) == 1


@pytest.mark.parametrize(
    "options", [{}, {"linear_scaling": True}, {"rows": slice(3, 700)}, {"bounds": (0, 9)}]
)
@pytest.mark.parametrize("declared", [None, "constants"])
def test_fits_on_the_cpu_share_once_and_keep_their_bits(declared, options, tables, monkeypatch):
    data = px.Dataset(X, Y, X[:, 7], device="cpu")
    texts = [text.replace("k", "1.5") for text in TEXTS]
    shared = px.fit(px.Population(texts, parameters=declared), data, iterations=5, **options)
    assert tables == [6 + 2]
    monkeypatch.setattr(TUNING, "cse_time_share", 0)
    alone = px.fit(px.Population(texts, parameters=declared), data, iterations=5, **options)
    for field in "loss", "params", "status", "iterations":
        assert_array_equal(getattr(shared, field), getattr(alone, field))


@pytest.mark.parametrize(
    "options", [{}, {"linear_scaling": True}, {"rows": slice(3, 700)}, {"fast_math": True}]
)
def test_scores_keep_their_bits(place, dtype, options, tables, monkeypatch):
    data = px.Dataset(X, Y, X[:, 7], dtype=dtype, device=place)
    shared = px.score(TEXTS, data, params={"k": K}, **options)
    assert options.get("fast_math") or set(tables) == {6 + 2}  # as k is each one's own
    monkeypatch.setattr(TUNING, "cse_time_share", 0)
    assert_array_equal(shared, px.score(TEXTS, data, params={"k": K}, **options))
    if not options:
        expected = np.average((by_numpy(X) - Y) ** 2, axis=1, weights=X[:, 7])
        assert_allclose(shared, np.where(np.isnan(expected), np.inf, expected), 1e-5)


def test_nothing_is_kept_from_other_data(place, tables):
    population = px.Population(TEXTS[:3])
    for x in X, X[::-1] + 1:
        expected = np.mean((by_numpy(x)[:3] - Y) ** 2, axis=1)
        assert_allclose(px.score(population, px.Dataset(x, Y, device=place)), expected, 1e-13)
    assert len(tables) == 2


@pytest.mark.usefixtures("loops_run_by")
def test_duplicates_are_equal_in_every_bit():
    texts = ["x - y", "y - x", "x + y", "x", "y", "x/0.0", "x/-0.0", "x - y - y", "x - (y - y)"]
    texts += ["nan", "1.0000000000000002*x", "1.0*x", *(f"x*{i}.5" for i in range(200))]
    texts = np.random.default_rng(0).choice(texts, 1500).tolist()
    program = px.Population(texts)._formulas.source.program
    assert first_duplicates(program).tolist() == list(map(texts.index, texts))


@pytest.fixture
def counts(monkeypatch, tables):
    """Of the formulas in each pass over the rows, but for rare passes, which skip nearly all."""
    seen, prepare = [], Chunked.prepare

    def spy(backend, job, batch):
        seen.extend([job.count] if isinstance(job.sink, Reduce) and job.cse else [])
        return prepare(backend, job, batch)

    monkeypatch.setattr(Chunked, "prepare", spy)
    return seen


@pytest.mark.parametrize("options", [{}, {"linear_scaling": True}, {"rows": slice(3, 700)}])
def test_duplicates_run_once(place, options, counts, monkeypatch):
    members, y = [3, 0, 3, 7, 0, 0, 4, 7], np.column_stack([Y, -Y])
    data, params = px.Dataset(X, y, device=place), {"k": K[members]}
    population = px.Population([TEXTS[i] for i in members])
    shared = px.score(population, data, params=params, **options)
    assert set(counts) == {4}
    monkeypatch.setattr(TUNING, "cse_time_share", 0)
    assert_array_equal(shared, px.score(population, data, params=params, **options))
    if not options:
        expected = np.mean((by_numpy(X)[members, :, None] - y) ** 2, axis=1)
        assert_allclose(shared, np.where(np.isnan(expected), np.inf, expected), 1e-13)


@pytest.mark.parametrize(("k", "run"), [([2, 2, 3], 3), ([0.0, -0.0, 0.0], 3), ([2, 2, 2], 1)])
def test_duplicates_with_parameters_of_their_own(place, k, run, counts):
    population = px.Population(["atan2(2.5*x0, -1)"] * 3, parameters="constants")
    lines = np.column_stack([k, -np.ones(3)])[:, : population.constants.shape[1]]
    found = px.score(population, px.Dataset(X, Y, device=place), params=lines)
    expected = np.mean((np.arctan2(np.outer(k, X[:, 0]), -1) - Y) ** 2, axis=1)
    assert_allclose(found, expected, 1e-13)
    assert counts == [run]


def test_it_is_done_without_them_if_memory_is_short(emulator, tables):
    population, data = px.Population(TEXTS[:3]), px.Dataset(X, Y)
    expected = np.mean((by_numpy(X)[:3] - Y) ** 2, axis=1)
    in_use(emulator)
    emulator.memory.capacity = emulator.memory.used + X.nbytes // 4
    assert_allclose(px.score(population, data), expected, 1e-13)
    assert not tables
    emulator.memory.capacity *= 10
    assert_allclose(px.score(population, data), expected, 1e-13)
    assert tables


def test_a_pass_that_ran_out_of_memory_is_taken_off_the_bar(tables, monkeypatch, capsys):
    population, data = px.Population(TEXTS[:3]), px.Dataset(X, Y, device="cpu")
    run, failures = CpuExecutable.__call__, [MemoryError]

    def fail_once(executable, batch, arguments, out=None):
        if failures and batch.targets and isinstance(executable.job.sink, Reduce):
            arguments.progress.advance(1000)
            raise failures.pop()
        return run(executable, batch, arguments, out)

    monkeypatch.setattr(CpuExecutable, "__call__", fail_once)
    losses = px.score(population, data, progress=True)
    assert_allclose(losses, np.mean((by_numpy(X)[:3] - Y) ** 2, axis=1), 1e-13)
    assert tables and "3.30k/3.30k" in capsys.readouterr().err.split("\r")[-1]


def test_the_bar_moves_from_the_start_of_the_second_attempt():
    screen = io.StringIO()
    with tqdm.tqdm(total=0, file=screen, mininterval=0, miniters=1) as bar:
        progress = Progress(bar)
        with pytest.raises(MemoryError), progress.attempt():
            progress.expect(100)
            progress.advance(80)
            raise MemoryError
        progress.expect(100)
        progress.advance(10)
        assert " 10/100" in screen.getvalue().split("\r")[-1]


def test_every_score_of_a_population_does_the_same_work(emulator, monkeypatch):
    monkeypatch.setattr(TUNING, "cse_nodes_per_column", 0)
    population, data = px.Population(TEXTS[:3]), px.Dataset(X, Y)
    for share in 2e4, 3e4:  # just too little for the smallest sample, and enough
        nodes = population.sizes.sum() * len(X)
        monkeypatch.setattr(TUNING, "cse_time_share", share * 3e4 / nodes)
        fresh, launches = population[:], []
        for _ in range(4):
            before = emulator.calls["cuLaunchKernel"]
            px.score(fresh, data)
            launches.append(emulator.calls["cuLaunchKernel"] - before)
        assert launches == [2 if share == 2e4 else 3] * 4


def test_a_budget_rules_it_out(place, tables):
    px.score(TEXTS[:3], px.Dataset(X, Y, device=place), memory_budget=10**7)
    assert not tables


@pytest.mark.parametrize("fast_math", [False, True])
def test_the_standard_population(hardware, fast_math, tables, monkeypatch):
    population = px.Population(map(workloads.text, workloads.population(1000)))
    data = px.Dataset(*workloads.table(20_000), device=hardware)
    shared = px.score(population, data, fast_math=fast_math)
    assert fast_math or tables[0] >= 8 + 32  # the costly functions of each column
    monkeypatch.setattr(TUNING, "cse_time_share", 0)
    assert_array_equal(shared, px.score(population[:], data, fast_math=fast_math))


@pytest.mark.parametrize("loss", ["mse", "max", "pearson"])
@pytest.mark.parametrize("bad", [0, 300, 1024, 2099])
def test_one_row_that_is_not_finite_fails_only_its_formulas(score, loss, bad):
    x = np.linspace(1, 2, 2100)
    x[bad], y = 0, np.cos(x)
    scores = score(["x", "1/x", "x*x", "log(x - 0.5)", "-x"], ({"x": x}, y), loss=loss)
    by = {"mse": lambda p: np.mean((p - y) ** 2), "max": lambda p: abs(p - y).max()}
    good = [by.get(loss, lambda p: np.corrcoef(p, y)[0, 1])(p) for p in (x, x * x, -x)]
    assert_allclose(scores[::2], good, 1e-12)
    assert_array_equal(scores[1::2], -np.inf if loss == "pearson" else np.inf)
