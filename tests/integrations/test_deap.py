"""The DEAP integration, against DEAP's own compiled trees."""

import copy
import functools
import itertools
import math
import operator
import pickle
import random
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ptxexpr as px

pytest.importorskip("deap")

from deap import algorithms, base, creator, gp, tools

from ptxexpr.integrations import _trees
from ptxexpr.integrations.deap import BatchMap

X = np.random.default_rng(0).uniform(-2, 2, (30, 2))
Y = 1.7 * X[:, 0] ** 2 + X[:, 1]
DRAW = functools.partial(random.uniform, -1, 1)
pytestmark = pytest.mark.filterwarnings("error:toolbox.evaluate")
creator.create("Error", base.Fitness, weights=(-1.0,))
creator.create("Tree", gp.PrimitiveTree, fitness=creator.Error)


def protectedDiv(left, right):
    try:
        return left / right
    except ZeroDivisionError:
        return 1


def primitives(*more):
    pset = gp.PrimitiveSet("main", 2)
    for function in operator.add, operator.sub, operator.mul, protectedDiv:
        pset.addPrimitive(function, 2)
    for function in math.cos, operator.neg, *more:
        pset.addPrimitive(function, 1)
    pset.addEphemeralConstant("draw", DRAW)
    pset.addTerminal(2)
    pset.addTerminal(math.e, "pi")  # so that the name cannot be what is read
    pset.renameArguments(ARG0="v", ARG1="u")
    return pset


def error(tree, pset):
    function = gp.compile(tree, pset)
    return (
        math.fsum((function(*x) - y) ** 2 for x, y in zip(X.tolist(), Y, strict=True)) / len(Y),
    )


def toolbox_of(pset):
    toolbox, grow = base.Toolbox(), functools.partial(gp.genHalfAndHalf, min_=1, max_=3)
    toolbox.register("tree", lambda: creator.Tree(grow(pset)))
    toolbox.register("evaluate", error, pset=pset)
    toolbox.register("select", tools.selTournament, tournsize=3)
    toolbox.register("mate", gp.cxOnePoint)
    toolbox.register("mutate", gp.mutUniform, expr=grow, pset=pset)
    return toolbox


def register(toolbox, batch):
    toolbox.register("map", batch)
    toolbox.register("evaluate", batch.evaluate)
    return batch


def run(algorithm, toolbox):
    random.seed(1)
    trees = [toolbox.tree() for _ in range(60)]
    if algorithm is gp.harm:
        arguments = 0.5, 0.2, 2, 0.05, 10, 0.25, 0.9, 100
    else:
        arguments = (0.5, 0.2, 4) if algorithm is algorithms.eaSimple else (60, 80, 0.5, 0.2, 4)
    return algorithm(trees, toolbox, *arguments, verbose=False)[0]


@pytest.mark.parametrize(
    "algorithm",
    [algorithms.eaSimple, algorithms.eaMuPlusLambda, algorithms.eaMuCommaLambda, gp.harm],
)
def test_the_stock_algorithms_take_the_same_course(algorithm, hardware):
    toolbox = toolbox_of(pset := primitives())
    expected = run(algorithm, toolbox)
    register(toolbox, BatchMap(pset, px.Dataset(X, Y, device=hardware)))
    trees = run(algorithm, toolbox)
    assert list(map(str, trees)) == list(map(str, expected))
    assert_allclose([t.fitness.values for t in trees], [t.fitness.values for t in expected], 1e-11)


def test_a_generation_is_one_score_and_other_functions_are_mapped_in_silence(monkeypatch):
    toolbox, sizes = toolbox_of(pset := primitives()), []
    batch = register(toolbox, BatchMap(pset, px.Dataset(X, Y)))
    monkeypatch.setattr(
        "ptxexpr.integrations.deap.score",
        lambda trees, *data, **options: (
            sizes.append(len(trees)) or px.score(trees, *data, **options)
        ),
    )
    trees = run(algorithms.eaSimple, toolbox)
    assert len(sizes) == 5 and sizes[0] == 60
    toolbox.register("alias", toolbox.evaluate)
    for function in batch.evaluate, toolbox.alias:
        assert_allclose(toolbox.map(function, trees), [error(tree, pset) for tree in trees], 1e-11)
    assert sizes[5:] == [60, 60]
    assert list(toolbox.map(toolbox.clone, trees)) == trees
    assert list(toolbox.map(len, trees)) == list(map(len, trees))
    assert list(toolbox.map(operator.add, [1, 2], [3, 4])) == [4, 6]
    assert toolbox.map(toolbox.evaluate, []) == []


def is_allowed(tree):
    return "cos(cos" not in str(tree)


class Strict(BatchMap):
    def evaluate(self, tree):
        return super().evaluate(tree) if is_allowed(tree) else (1e9,)


@pytest.mark.parametrize("iterations", [0, 5])
@pytest.mark.parametrize("form", ["function", "decorator", "subclass"])
def test_a_rule_in_another_evaluate_counts_with_one_warning(form, iterations):
    toolbox, kind = toolbox_of(pset := primitives()), Strict if form == "subclass" else BatchMap
    register(toolbox, kind(pset, px.Dataset(X, Y), iterations=iterations))
    if form == "function":
        toolbox.register("evaluate", lambda tree: error(tree, pset) if is_allowed(tree) else (1e9,))
    if form == "decorator":
        toolbox.decorate("evaluate", tools.DeltaPenalty(is_allowed, 1e9))
    texts = ["v", "mul(0.5, u)", "cos(cos(v))", "add(v, mul(u, u))"]
    trees = [creator.Tree.from_string(text, pset) for text in texts]
    expected = [(1e9,) if "cos" in str(tree) else error(tree, pset) for tree in trees]
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert_allclose(list(toolbox.map(toolbox.evaluate, trees)), expected)
    [message] = [str(warning.message) for warning in caught]
    assert 'toolbox.register("evaluate", batch.evaluate)' in message
    assert ("no constants are fitted" in message) == bool(iterations)
    assert list(map(str, trees)) == texts


def test_bound_arguments_and_another_maps_evaluate_are_not_dropped():
    toolbox, data = toolbox_of(pset := primitives()), px.Dataset(X, Y)
    tree = creator.Tree.from_string("v", pset)
    for arguments, keywords in ([tree], {}), ([], {"points": X}):
        batch = BatchMap(pset, data)
        toolbox.register("evaluate", batch.evaluate, *arguments, **keywords)
        with pytest.warns(UserWarning), pytest.raises(TypeError, match="argument"):
            list(batch(toolbox.evaluate, [tree]))
    toolbox.register("evaluate", BatchMap(pset, px.Dataset(X, X[:, 0])).evaluate)
    with pytest.warns(UserWarning, match="not this BatchMap's own"):
        assert list(BatchMap(pset, data)(toolbox.evaluate, [tree])) == [(0,)]


def test_the_warning_points_at_the_users_line():
    toolbox, data = toolbox_of(pset := primitives()), px.Dataset(X, Y)
    for call in (
        lambda: toolbox.map(toolbox.evaluate, []),
        lambda: algorithms.eaSimple([toolbox.tree()], toolbox, 0, 0, 2, verbose=False),
    ):
        toolbox.register("map", BatchMap(pset, data))
        with pytest.warns(UserWarning) as caught:
            call()
        places = [(warning.filename, warning.lineno) for warning in caught]
        assert places == [(__file__, call.__code__.co_firstlineno)]


def test_a_fitness_of_ones_own():
    toolbox, data = toolbox_of(pset := primitives()), px.Dataset(X, Y)
    trees = [toolbox.tree() for _ in range(20)]
    batch = BatchMap(pset, data, loss="rmse", fitness=lambda loss, tree: (loss, len(tree)))
    expected = [(error(tree, pset)[0] ** 0.5, len(tree)) for tree in trees]
    assert_allclose(batch(batch.evaluate, trees), expected)
    assert_allclose(batch.evaluate(trees[0]), expected[0])


@pytest.mark.parametrize("iterations", [0, 3])
@pytest.mark.parametrize("dialect", [None, px.Dialect({"twice(a)": "2*a"}, base="deap")])
def test_a_loss_may_use_the_operators_of_the_trees(dialect, iterations):
    y, loss = np.where(X[:, 0] > 0, Y, 0), "abs(protectedDiv(prediction, target))"
    options = {"loss": loss, "dialect": dialect, "iterations": iterations}
    batch = BatchMap(pset := primitives(), px.Dataset(X, y, device="cpu"), **options)
    expected = np.mean([abs(protectedDiv(*pair)) for pair in np.c_[X[:, 0], y].tolist()])
    assert_allclose(batch(batch.evaluate, [creator.Tree.from_string("v", pset)]), [[expected]])


@pytest.mark.parametrize("function", _trees.KNOWN_FUNCTIONS, ids=lambda function: function.__name__)
def test_a_known_function_has_its_operators_values(function):
    known = _trees.KNOWN_FUNCTIONS[function]
    values = [-3.3, -1.0, -0.6, 0.0, 0.4, 1.0, 2.5]
    points = np.array(list(itertools.product(values, repeat=known.arity)))
    call = f"{known.name.title() if known.name in ('and', 'or', 'not') else known.name}"
    result = px.evaluate(f"{call}({', '.join(['x0', 'x1', 'x2'][: known.arity])})", points)
    expected = [_trees._attempt(function, point) for point in points.tolist()]
    defined = np.not_equal(expected, None)
    assert defined.any()
    assert_allclose(result[defined], np.array(expected)[defined].astype(float), 1e-13, 1e-15)


def test_numpys_sinc_is_not_ours():
    pset, data = primitives(np.sinc), px.Dataset(X, np.sinc(X[:, 0]))
    with pytest.raises(px.PtxExprError, match=r"the function sinc\("):
        BatchMap(pset, data)
    batch = BatchMap(pset, data, dialect=px.Dialect({"sinc(x)": "sinc(pi*x)"}, base="deap"))
    assert batch.evaluate(creator.Tree.from_string("sinc(v)", pset))[0] < 1e-30


@pytest.mark.parametrize(
    "data",
    [
        {"u": X[:, 1], "v": X[:, 0]},
        pd.DataFrame({"u": X[:, 1], "other": 0, "v": X[:, 0]}),
        pd.DataFrame(X, columns=["a", "b"]),
    ],
)
def test_columns_go_by_the_arguments_names_or_else_by_place(data):
    pset = primitives()
    tree = creator.Tree.from_string("sub(v, mul(pi, u))", pset)
    assert_allclose(BatchMap(pset, px.Dataset(data, Y)).evaluate(tree), error(tree, pset))


def test_fitted_constants_are_written_back_and_clones_keep_theirs(hardware):
    pset = primitives()
    tree = creator.Tree.from_string("add(mul(0.5, mul(v, v)), mul(sub(2, 0.25), u))", pset)
    tree[2] = pset.mapping["draw"]()
    clone, text, state = copy.deepcopy(tree), str(tree), random.getstate()
    batch = BatchMap(pset, px.Dataset(X, Y, device=hardware), iterations=10)
    [(loss,)] = batch(batch.evaluate, [tree])
    assert loss < 1e-25 and error(tree, pset)[0] < 1e-25
    assert_allclose([tree[i].value for i in (2, 8, 9)], [1.7, 2, 1])
    assert type(tree[2]) is type(clone[2]) and str(clone) == text and random.getstate() == state
    assert str(pickle.loads(pickle.dumps(tree))) == str(tree)


def test_a_terminal_as_an_exponent_stays_and_the_fitness_is_the_written_trees():
    pset, x = primitives(), np.abs(X)
    pset.addPrimitive(operator.pow, 2)
    y = 1.7 * x[:, 0] ** 2.5
    texts = "mul(0.5, pow(v, 2))", "mul(0.5, pow(v, 2.0))", "mul(0.5, pow(v, 2.25))"
    trees = [creator.Tree.from_string(text, pset) for text in texts]
    batch = BatchMap(pset, px.Dataset(x, y), iterations=30)
    losses = np.ravel(batch(batch.evaluate, trees))
    expected = [np.mean((gp.compile(tree, pset)(*x.T) - y) ** 2) for tree in trees]
    assert_allclose(losses, expected, rtol=1e-9, atol=1e-20)
    assert_allclose([trees[0][-1].value, trees[2][-1].value], [2, 2.5])


@pytest.mark.parametrize("options", [{}, {"loss": "mae"}, {"loss": "r2", "linear_scaling": True}])
def test_after_a_search_with_fits_every_fitness_is_its_trees(options):
    toolbox, data = toolbox_of(pset := primitives()), px.Dataset(X, Y)
    batch = register(toolbox, BatchMap(pset, data, iterations=5, **options))
    trees = run(algorithms.eaSimple, toolbox)
    expected = px.score(batch.to_population(trees), data, **options)
    assert_allclose([tree.fitness.values[0] for tree in trees], expected, rtol=1e-12)
    if not options:
        assert_allclose(expected, [error(tree, pset)[0] for tree in trees], rtol=1e-9, atol=1e-20)
    assert pset.mapping["2"].value == 2


def test_a_typed_set():
    def if_then_else(condition, yes, no):
        return yes if condition else no

    pset = gp.PrimitiveSetTyped("main", [float, float], float)
    pset.addPrimitive(if_then_else, [bool, float, float], float)
    pset.addPrimitive(operator.lt, [float, float], bool)
    pset.addPrimitive(max, [float, float], float)
    pset.addPrimitive(operator.not_, [bool], bool)
    for function in operator.and_, operator.or_, operator.xor:
        pset.addPrimitive(function, [bool, bool], bool)
    pset.addTerminal(True, bool)
    random.seed(0)
    trees = [creator.Tree(gp.genFull(pset, 2, 4)) for _ in range(40)]
    batch = BatchMap(pset, px.Dataset(X, Y))
    assert_allclose(list(map(batch.evaluate, trees)), [error(tree, pset) for tree in trees])


def test_primitives_of_the_users_own():
    def log(x):
        return math.log(abs(x)) if abs(x) > 1e-6 else 0.0

    def lf(x):
        return 1 / (1 + math.exp(-x))

    data = px.Dataset(X, Y)
    with pytest.raises(px.PtxExprError, match="cannot translate the function 'lf'"):
        BatchMap(primitives(lf), data)
    near = px.Dialect({"log(x)": "where(abs(x) > 1e-9, log(abs(x)), 0)"}, base="deap")
    for dialect in None, near:
        with pytest.raises(px.PtxExprError, match=r"the function log\(.*\) is"):
            BatchMap(primitives(log), data, dialect=dialect)
    own = {"log(x)": "where(abs(x) > 1e-6, log(abs(x)), 0)", "lf(x)": "1/(1 + exp(-x))"}
    batch = BatchMap(pset := primitives(log, lf), data, dialect=px.Dialect(own, base="deap"))
    tree = creator.Tree.from_string("lf(add(log(v), log(sub(u, u))))", pset)
    assert_allclose(batch.evaluate(tree), error(tree, pset))


def test_what_it_cannot_take():
    pset, data = primitives(), px.Dataset(X, Y)
    for arguments, options, message in [
        ((pset, X), {}, "must be a px.Dataset"),
        ((None, data), {}, "must be a PrimitiveSet"),
        ((pset, px.Dataset(X)), {}, "no y"),
        ((pset, px.Dataset(X[:, :1], Y)), {}, "2 argument"),
        ((pset, data), {"loss": "mes"}, "loss must be"),
        ((pset, px.Dataset(X, X)), {"iterations": 1}, "one target"),
    ]:
        with pytest.raises(px.PtxExprError, match=message):
            BatchMap(*arguments, **options)
    batch = BatchMap(pset, data)
    with pytest.raises(px.PtxExprError, match="must be a PrimitiveTree"):
        batch.evaluate([1, 2])
    with pytest.raises(px.PtxExprError, match="'sin', which was not in pset"):
        batch.evaluate(creator.Tree.from_string("sin(u)", primitives(math.sin)))
    pset.addADF(gp.PrimitiveSet("part", 1))
    with pytest.raises(px.PtxExprError, match="ADF"):
        BatchMap(pset, data)


def test_on_the_cpu_it_leaves_an_open_gpu_alone(emulator, read_on_the_gpu):
    pset = primitives()
    tree = creator.Tree.from_string("add(mul(v, v), u)", pset)
    # Made first, as with the fixture even its probe of one formula counts as large.
    batch = BatchMap(pset, px.Dataset(X, Y, device="cpu"))
    px.Dataset(X, device="cuda")
    emulator.calls.clear()
    assert_allclose(batch(batch.evaluate, [tree]), [error(tree, pset)], 1e-12)
    assert not emulator.calls["cuLaunchKernel"]


@pytest.mark.parametrize("function", [min, max, np.minimum, np.maximum])
def test_min_and_max_treat_nan_as_their_functions_do(function):
    pset = gp.PrimitiveSet("main", 2)
    pset.addPrimitive(function, 2, name="pick")
    table = np.array([[1, np.nan], [np.nan, 1], [1, 2]])
    data, tree = (
        px.Dataset(table, [0, 0, 0]),
        gp.PrimitiveTree.from_string("pick(ARG0, ARG1)", pset),
    )
    found = px.evaluate(BatchMap(pset, data).to_population([tree]), data)
    np.testing.assert_array_equal(found, [[function(*row) for row in table.tolist()]])
