"""One contract for every back end, through `prepare` alone, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from ptxexpr.backends.chunked import Chunked
from ptxexpr.backends.selection import choose_backend
from ptxexpr.backends.transfer import to_host
from ptxexpr.cuda import discovery
from ptxexpr.ir.program import CODE, OUTPUT, VARIABLE, Program
from ptxexpr.losses.builtin import LOSSES, Objective
from ptxexpr.losses.gram import Gram, Problems
from ptxexpr.losses.reductions import UNSCALED
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.options import check_device
from ptxexpr.passes.bind_names import Resolver, Role
from ptxexpr.runtime.batch import Batch, Targets
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.plan import Plan
from ptxexpr.runtime.sinks import Reduce, Store
from tests.foreign import Foreign

X, Z, Y = np.random.default_rng(0).uniform(1, 2, (3, 2500))
BATCH = Batch.of(FLOAT64, X.shape, [X, Z])._replace(targets=Targets(Y, None))
STATISTICS = np.array([[len(Y), Y.mean(), 0, len(Y) * Y.var(), Y @ Y]])
NO_PARAMETERS = np.empty((1, 0))
LEAVES = [(VARIABLE, (), 0), (VARIABLE, (), 1), (CODE["mul"], (0, 1), 0)]
# The prediction x·z, and the outputs x - z and x.
SEVERAL = [
    *LEAVES,
    (OUTPUT, (2,), 0),
    (CODE["sub"], (0, 1), 0),
    (OUTPUT, (4,), 1),
    (OUTPUT, (0,), 2),
]


def plan_of(nodes, **options):
    return Plan(Program.of([nodes], "xz"), Resolver("xz", [Role.VARIABLE] * 2), **options)


@pytest.fixture(params=[None, 60_000], ids=["whole", "in chunks"])
def run(request, place):
    def run(job, arguments):
        with (backend := Chunked(choose_backend(check_device(place), None))):
            executable = backend.prepare(job._replace(budget=request.param), BATCH)
            return to_host(executable(BATCH, arguments))

    return run


def test_a_store_of_one_output_and_of_several(run):
    assert_array_equal(run(Job(plan_of(LEAVES), Store()), Arguments(NO_PARAMETERS)), [X * Z])
    job = Job(plan_of(SEVERAL, outputs=2), Store(several=True))
    assert_array_equal(run(job, Arguments(NO_PARAMETERS)), [np.column_stack([X - Z, X])])


@pytest.mark.parametrize("name", ["mse", "rmse", "mae", "max", "r2"])
def test_a_loss_is_finished_where_it_is_summed(run, name):
    gap, variation = X * Z - Y, np.sum((Y - Y.mean()) ** 2)
    expected = {
        "mse": np.mean(gap**2),
        "rmse": np.sqrt(np.mean(gap**2)),
        "mae": abs(gap).mean(),
        "max": abs(gap).max(),
        "r2": 1 - np.sum(gap**2) / variation,
    }
    job = Job(plan_of(LEAVES), Reduce(LOSSES[name].reduction, loss=LOSSES[name]))
    arguments = Arguments(NO_PARAMETERS, statistics=STATISTICS)
    assert_allclose(run(job, arguments), [[[expected[name]]]], rtol=1e-13)


def test_the_gram_matrix_of_several_outputs(run):
    problems = Problems.of(
        Gram(), np.array([0]), np.array([2]), NO_PARAMETERS, np.array([UNSCALED])
    )
    job = Job(plan_of(SEVERAL, outputs=2), Gram(), problems=problems)
    columns = np.array([X - Z, X, X * Z - Y])
    expected = (columns @ columns.T)[np.tril_indices(3)]
    assert_allclose(run(job, Arguments(NO_PARAMETERS, problems=problems)), expected, rtol=1e-11)


def test_the_sums_of_a_loss(run):
    """Of l = r⁴/4, so that g = r³/2 and h = 3r²/2."""
    gram = Gram.fitting(Objective.of("(prediction - target)**4/4", None, False))
    problems = Problems.of(gram, np.array([0]), np.array([2]), NO_PARAMETERS, np.array([UNSCALED]))
    job, r = Job(plan_of(SEVERAL, outputs=2), gram, problems=problems), X * Z - Y
    columns = np.array([X - Z, X])
    triangle = (1.5 * r**2 * columns @ columns.T)[np.tril_indices(2)]
    expected = [*triangle, *(columns @ r**3 / 2), np.sum(r**4) / 4]
    assert_allclose(run(job, Arguments(NO_PARAMETERS, problems=problems)), expected, rtol=1e-11)


def test_the_gram_matrix_of_transformed_derivatives(run):
    lines = np.array([UNSCALED] * 3)
    problems = Problems.of(Gram(), np.zeros(3, np.int64), np.full(3, 2), np.zeros((3, 0)), lines)
    problems.is_transformed[1:] = 1
    problems.factors[:] = np.nan
    problems.factors[6:9], problems.factors[12:15] = [1 / 2, 3, 1 / 5], [1 / 7, 0, 1]
    expected = []
    for lower in np.eye(2), [[2, 0], [3, 5]], [[7, 0], [0, 1]]:
        columns = np.array([*np.linalg.solve(lower, [X - Z, X]), X * Z - Y])
        expected += list((columns @ columns.T)[np.tril_indices(3)])
    job = Job(plan_of(SEVERAL, outputs=2), Gram(), problems=problems)
    assert_allclose(run(job, Arguments(NO_PARAMETERS, problems=problems)), expected, rtol=1e-11)


def test_an_executable_on_a_gpu_never_waits(emulator):
    with (backend := choose_backend(check_device("cuda"), None)):
        targets = Targets(Y, None, None, backend.pack_targets(BATCH.targets, FLOAT64))
        table = backend.pack(BATCH.columns, BATCH.shape, FLOAT64)
        batch = BATCH._replace(targets=targets).in_table(table, BATCH.column_indices)
        job = Job(plan_of(LEAVES), Reduce(LOSSES["mse"].reduction, loss=LOSSES["mse"]))
        executable = backend.prepare(job, batch)
        emulator.calls.clear()
        result = executable(batch, Arguments(NO_PARAMETERS, statistics=STATISTICS))
        assert not [name for name in emulator.calls if "Synchronize" in name or "DtoH" in name]
        assert_allclose(to_host(result).item(), np.mean((X * Z - Y) ** 2), rtol=1e-13)


def test_scores_of_device_data_never_visit_the_host(emulator):
    data = px.Dataset(px.evaluate("x", {"x": Foreign(discovery.SYSTEM.device(0), X)}), Y)
    population = px.Population(["x", "2*x"])
    emulator.calls.clear()
    scores = px.score(population, data)
    assert not emulator.calls["cuMemcpyDtoHAsync"]
    assert_allclose(scores.to_numpy(), [np.mean((k * X - Y) ** 2) for k in (1, 2)], rtol=1e-13)
