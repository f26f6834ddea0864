"""The choice between the GPU's engines, their agreement, fast_math, and work in parts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from benchmarks import forms, workloads
from ptxexpr.ops.registry import CORE_OPS, SHORTHAND_OPS
from ptxexpr.util.tuning import TUNING
from tests.emulator.profile import Profile
from tests.foreign import Foreign

X = np.arange(1.0, 6.0)


def kernels(emulator):
    return [program.entry for program in emulator.modules.values() if program.entry != "merge"]


def test_a_first_call_is_interpreted_and_reuse_compiles(emulator):
    assert_array_equal(px.evaluate("2*x", X), 2 * X)
    assert kernels(emulator) == ["interpreter"]
    for _ in range(150):
        assert_array_equal(px.evaluate("2*x", X), 2 * X)
    assert kernels(emulator) == ["interpreter", "formula"]


def test_many_rows_or_px_compile_compile_at_once(emulator, monkeypatch):
    assert_array_equal(px.compile("2*x")(X), 2 * X)
    monkeypatch.setattr(TUNING, "local_chunk_bytes", X.nbytes - 1)
    assert_array_equal(px.evaluate("3*x", X), 3 * X)
    assert kernels(emulator) == ["formula", "formula"]


def test_a_score_compiles_one_formula_if_its_rows_repay_it_and_never_many(emulator, monkeypatch):
    population, data = px.Population(["2*x", "x - 1"]), px.Dataset(X, X)
    assert px.score(population[0], data).tolist() == [11]
    monkeypatch.setattr(TUNING, "interpreted_node_seconds", 1)
    assert px.score(population, data).tolist() == [11, 1]
    assert kernels(emulator) == ["interpreter"]
    assert px.score(population[0], data).tolist() == [11]
    assert len(kernels(emulator)) == 2


@pytest.mark.parametrize(("ops", "count"), [(CORE_OPS, 2), (SHORTHAND_OPS, 1)])
def test_operators_share_few_kernels(ops, count, emulator):
    data = px.Dataset(X / 10, X)
    for op in ops:
        px.score([f"plain_{op.name}({', '.join(['x'] * op.arity)})"], data)
    assert kernels(emulator) == ["interpreter"] * count


@pytest.mark.parametrize("fast_math", [False, True])
def test_the_engines_give_the_same_bits(fast_math, dtype, device):
    count, rows = (4, 300) if device.name == "NumPy" else (300, 5000)
    texts = [*map(workloads.text, workloads.population(count)), "x0/3 + 2.5**x1", "sin(x0*1e20)"]
    data = px.Dataset(*workloads.table(rows, dtype))
    for call in px.evaluate, px.score:
        first, second = (
            call(texts, data, engine=engine, fast_math=fast_math)
            for engine in ("compiled", "interpreted")
        )
        assert_array_equal(first, second)
    alone = px.evaluate(texts[-2], data, engine="compiled", fast_math=fast_math)
    assert_array_equal(alone, px.evaluate(texts, data, fast_math=fast_math)[-2])


# As docs/numerics.md has them: the reference, the range, and the relative and absolute error.
FAST = {
    "3/x": (lambda x: 3 / x, 1e-3, 1e3, 3e-7, 0),
    "sqrt(x)": (np.sqrt, 0, 1e3, 3e-7, 0),
    "exp(x)": (np.exp, -10, 10, 2e-6, 0),
    "exp2(x)": (np.exp2, -10, 10, 3e-7, 0),
    "log(x)": (np.log, 1e-3, 1e3, 4e-7, 3e-7),
    "log2(x)": (np.log2, 1e-3, 1e3, 4e-7, 3e-7),
    "log10(x)": (np.log10, 1e-3, 1e3, 4e-7, 3e-7),
    "sin(x)": (np.sin, -6.3, 6.3, 0, 1e-6),
    "cos(x)": (np.cos, -6.3, 6.3, 0, 1e-6),
    "tan(x)": (np.tan, -1, 1, 0, 3e-6),
    "tanh(x)": (np.tanh, -100, 100, 0, 1e-6),
    "x**x": (lambda x: x**x, 0, 5, 3e-6, 0),
}


@pytest.mark.parametrize("text", FAST)
def test_fast_math_is_close(text, evaluate):
    function, low, high, rtol, atol = FAST[text]
    x = np.linspace(low, high, 1000, dtype="f4")
    assert_allclose(evaluate(text, x, fast_math=True), function(x.astype(float)), rtol, atol)
    assert ".approx" in px.to_ptx(text, dtype="float32", fast_math=True)
    assert ".approx" not in px.to_ptx(text, dtype="float64", fast_math=True)


def test_fast_math_keeps_the_domains(evaluate):
    formulas, x = ["1/x", "log(x)", "sqrt(x)", "x**(x - 1)", "x**x"], np.float32([0, -2, np.nan])
    with np.errstate(all="ignore"):
        expected = [1 / x, np.log(x), np.sqrt(x), x ** (x - 1), x**x]
    assert_allclose(evaluate(formulas, x, fast_math=True), expected, rtol=1e-6)


def test_more_values_alive_than_shared_memory_holds(dtype, evaluate):
    terms, x = [f"(x + {i})" for i in range(12)], np.arange(600, dtype=dtype)
    formula = f"({'+'.join(terms)})*max({', '.join(terms)})"
    assert_array_equal(evaluate([formula, "x"], x), [(12 * x + 66) * (x + 11), x])


def test_a_wide_table(score):
    table = np.random.default_rng(0).integers(-9, 9, (40, 3000)).astype("f4")
    expected = [np.mean((table[:, 2999] - table[:, 7]) ** 2.0, dtype=float), 0]
    assert_allclose(score(["x2999 - x7 + x0", "x0"], (table, table[:, 0])), expected)


def test_work_in_several_launches_batches_and_chunks(where, monkeypatch):
    monkeypatch.setattr(TUNING, "max_tasks", 4)
    monkeypatch.setattr(TUNING, "transferred_chunk_bytes", 4096)
    x, k = np.arange(1100.0), np.arange(1.0, 6.0)
    population = px.Population([f"k*x + {i}" for i in range(5)], parameters=["k"])
    expected = k[:, None] * x + np.arange(5)[:, None]
    assert_array_equal(
        px.evaluate(population, x, params=k[:, None], memory_budget=1e9, **where), expected
    )
    data = px.Dataset(x, 2 * x, device=where["device"])
    losses = px.score(population, data, params=k[:, None], **where)
    assert_allclose(losses, np.mean((expected - 2 * x) ** 2, axis=1))
    line = px.score(
        population, data, params=k[:, None], linear_scaling=True, return_scaling=True, **where
    )
    assert_allclose(line.slope, 2 / k)


@pytest.mark.parametrize("engine", ["compiled", "interpreted"])
def test_a_batch_fills_a_device_out_at_any_alignment(engine, device):
    x = np.arange(256, dtype="f4")
    out = Foreign(device, np.zeros(514, "f4"), lambda a: a[1:-1].reshape(2, 256))
    px.evaluate(["x", "-x"], Foreign(device, x), out=out, engine=engine)
    assert_array_equal(out.base(), [0, *x, *-x, 0])


@pytest.mark.gpu
def test_more_than_2_to_the_31_predictions(cupy):
    x = cupy.arange(2**20, dtype="f4")
    result = cupy.asarray(px.evaluate([f"x + {i}" for i in range(2050)], x))
    assert bool((result[-1] == x + 2049).all()) and bool((result[:, -1] == x[-1] + x[:2050]).all())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "read",
    [
        lambda trees: px.Population(map(workloads.text, trees)),
        lambda trees: px.Population.from_prefix(*forms.prefix_arrays(trees)),
    ],
    ids=["full passes", "one scan"],
)
def test_the_gpu_and_the_cpu_agree_on_a_whole_population(read):
    population = read(workloads.population(5000))
    data = px.Dataset(*workloads.table(3000))
    close = np.isclose(px.score(population, data), px.score(population, data, device="cpu"), 1e-12)
    assert close.mean() > 0.99  # the rest have angles for which each calls its own library


@pytest.mark.gpu
def test_the_interpreters_own_division_and_root_round_correctly(cupy):
    def same(formula, columns):
        first, second = (
            cupy.asarray(px.evaluate(formula, columns, engine=engine))
            for engine in ("interpreted", "compiled")  # which has div.rn and sqrt.rn
        )
        both_nan = cupy.isnan(first) & cupy.isnan(second)
        return bool(((first.view("u4") == second.view("u4")) | both_nan).all())

    rng = cupy.random.default_rng(0)
    for first in range(0, 2**32, 2**27):  # every float32, as the root's operand and as a divisor
        b = (cupy.arange(2**27, dtype="u4") + np.uint32(first)).view("f4")
        a = cupy.exp2(rng.random(2**27, "f4") * 118 - 59)
        assert same("sqrt(b)", {"b": b})
        assert same("a/b", {"a": a, "b": b})
        assert same("b/a", {"a": a, "b": b})
        # One row that is out of range sends its whole tile the slow way, so each has one exponent.
        exponents = cupy.arange(2**27, dtype="u4") // 256 % 255 << 23
        a = (exponents + rng.integers(0, 2**23, 2**27, "u4")).view("f4")
        assert same("a/b", {"a": a, "b": b})
        assert same("b/a", {"a": a, "b": b})


def test_an_instruction_may_begin_anywhere_in_a_page(device, dtype):
    """Instructions of one to four words, moved a word at a time across a page's end."""
    x, y = np.linspace(-1, 1, 600).astype(dtype).reshape(2, -1)
    tail = "fma({}, y, 0.5)*(x*y) - where(y < x, x, 2)"
    counts = range(1024 // (2 * dtype.itemsize) - 12, 1024 // (2 * dtype.itemsize))
    texts = [tail.format("(x" + " + y" * count + ")") for count in counts]
    result = px.evaluate(texts, {"x": x, "y": y}, engine="interpreted")
    expected = [((x + n * y) * y + 0.5) * (x * y) - np.where(y < x, x, 2) for n in counts]
    np.testing.assert_allclose(result, expected, 0, 3000 * np.finfo(dtype).eps)


def test_whole_tiles_of_operands_out_of_range(device):
    """No ordinary row is there to send such a tile the slow way."""
    info = np.finfo(np.float32)
    sizes = [0, info.smallest_subnormal * 5, info.tiny, 3e-31, 0.7, 3e37, info.max, np.inf, np.nan]
    a = np.array([*sizes, *np.negative(sizes)], np.float32).repeat(256)
    with np.errstate(all="ignore"):
        expected = [np.sqrt(a), *(a / np.float32(size) for size in sizes[1:-2])]
        expected += [np.float32(size) / a for size in sizes[1:-2]]
    texts = ["sqrt(a)", *(f"a/k{i}" for i in range(6)), *(f"k{i}/a" for i in range(6))]
    params = {f"k{i}": float(size) for i, size in enumerate(sizes[1:-2])}
    result = px.evaluate(texts, {"a": a}, params=params, engine="interpreted")
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("formula", ["log(x)", "sqrt(x)", "1/x", "sin(x)"])
def test_usual_rows_skip_the_code_for_rare_ones(formula, emulator):
    issued = []
    for x in np.full(256, 2, np.float32), np.full(256, np.inf, np.float32):
        emulator.profile = Profile()
        px.evaluate(formula, x, device="cuda", engine="interpreted")
        issued.append(emulator.profile.opcodes().total())
    assert issued[0] < issued[1]
