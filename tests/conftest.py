import functools
import gc
import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ptxexpr as px
from ptxexpr.api import evaluation
from ptxexpr.cuda import discovery, nvrtc
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.driver import Driver
from ptxexpr.errors import DeviceError
from ptxexpr.passes.bind_names import Role
from ptxexpr.passes.const_fold import fold
from ptxexpr.ptx.architectures import Limits
from ptxexpr.ptx.interpreter import InterpreterKernel
from ptxexpr.ptx.parallel_for import LoopKernel
from ptxexpr.util import cache
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.tuning import TUNING
from tests import cuda_tools, python_loops
from tests.emulator.driver import EmulatedBindings

ROOT = Path(__file__).parent.parent
ENGINES = ["compiled", "interpreted"]
GPUS = ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)]
EMULATED = [f"emulated-{engine}" for engine in ENGINES]
REAL = [pytest.param(f"gpu-{engine}", marks=pytest.mark.gpu) for engine in ENGINES]
WEAK = Limits(weak_float64=True, few_blocks=True)  # whose kernels also have the others' code


def pytest_addoption(parser):
    parser.addoption(
        "--weak-gpu",
        action="store_true",
        help="give every GPU, real or emulated, the kernels of a card such as a GeForce",
    )


def pytest_configure(config):
    if config.getoption("--weak-gpu"):
        Device._limits = lambda _: WEAK


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Start each run with an empty disk cache, which all of xdist's workers share."""
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PTXEXPR_CACHE_DIR", str(folder / "cache"))
        compile_once = functools.cache(cuda_tools.kept(nvrtc.compile_function))
        patch.setattr(nvrtc, "compile_function", compile_once)
        yield


@pytest.fixture
def handlers():
    """Python's own for Ctrl-C, and a timeout for an alarm."""

    def time_out(*_):
        raise TimeoutError

    ours = {signal.SIGINT: signal.default_int_handler, signal.SIGALRM: time_out}
    before = {number: signal.signal(number, handler) for number, handler in ours.items()}
    yield ours
    for number, handler in before.items():
        signal.signal(number, handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            discovery.SYSTEM.device(0)
        except DeviceError as error:
            lacking(f"no usable GPU: {error}")
    # Hide what earlier tests have left alive from the collector, or each pass takes it seconds.
    gc.collect()
    gc.freeze()


def lacking(reason):
    """Ends a GPU test that this machine cannot run."""
    (pytest.fail if os.environ.get("PTXEXPR_REQUIRE_GPU") == "1" else pytest.skip)(reason)


def python(*arguments, stdin=None, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        input=stdin,
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )


def in_use(emulator):
    """The addresses of its allocations, but for those that are only kept for later calls."""
    with (device := discovery.SYSTEM.device(0)):
        device.allocator.release_cached()
    return set(emulator.memory.live)


def fold_row(row, table):
    """A loop that replaces an operator's code by its result on the three numbers after it."""
    table[row, 0] = fold(int(table[row, 0]), table[row, 1], table[row, 2], table[row, 3])


def simplified(*texts):
    """The IR that the engines get, if every name is a column."""
    formulas = px.Population(texts)._formulas
    return formulas.plan((Role.VARIABLE,) * len(formulas.source.program.variables)).program


@pytest.fixture(params=["python", "native"])
def loops_run_by(request, monkeypatch):
    """Run the host's loops as compiled, and as the Python that they are written in."""
    if request.param == "python":
        python_loops.install(monkeypatch)


@pytest.fixture
def read_on_the_gpu(monkeypatch):
    """However few the formulas are, a GPU takes them through the passes."""
    monkeypatch.setattr(TUNING, "min_device_nodes", 0)
    monkeypatch.setattr(TUNING, "min_device_formulas", 1)


@pytest.fixture
def cupy():
    if importlib.util.find_spec("cupy") is None:
        lacking("CuPy is not installed")
    return importlib.import_module("cupy")


@pytest.fixture(autouse=True)
def no_remembered_formulas(monkeypatch):
    """They hold kernels of whichever GPU, real or emulated, an earlier test had."""
    monkeypatch.setattr(evaluation, "_cache", FifoCache(evaluation._MAX_CACHED))


@pytest.fixture(autouse=True)
def small_data_goes_to_the_gpu(monkeypatch):
    """The tests' data is small, and they mean it to reach whichever GPU they have."""
    monkeypatch.setattr(TUNING, "min_transferred_work", 0)


@functools.cache
def _shared_emulator():
    return discovery.System(Driver(EmulatedBindings()))


# A test's empty cache need not cost writing the largest kernels, whose fields decide their text.
_GENERATE_ONCE = {kind: functools.cache(kind.generate) for kind in (InterpreterKernel, LoopKernel)}


@pytest.fixture
def emulator(monkeypatch, tmp_path):
    """A new emulated GPU with no cached kernel. Gives its bindings, to inspect or to break."""
    bindings, settings, shared = EmulatedBindings(), cache.settings, cache.settings(cache.HOST_CODE)

    def own_kernels(kind=cache.KERNELS):
        return shared if kind == cache.HOST_CODE else settings(kind)

    monkeypatch.setattr(cache, "settings", own_kernels)
    monkeypatch.setattr(discovery, "SYSTEM", discovery.System(Driver(bindings)))
    monkeypatch.setenv("PTXEXPR_CACHE_DIR", str(tmp_path / "cache"))
    for kind, generate in _GENERATE_ONCE.items():
        monkeypatch.setattr(kind, "generate", generate)
    return bindings


@pytest.fixture(params=GPUS)
def device(request, monkeypatch):
    """The `Device` that "cuda" means: an emulated one, then a real one."""
    if request.param == "emulated":
        monkeypatch.setattr(discovery, "SYSTEM", _shared_emulator())
    return discovery.SYSTEM.device(0)


@pytest.fixture(params=["cpu", *EMULATED, *REAL])
def where(request, monkeypatch):
    """The keywords for each engine in turn."""
    if request.param == "cpu":
        return {"device": "cpu"}
    kind, engine = request.param.split("-")
    if kind == "emulated":
        monkeypatch.setattr(discovery, "SYSTEM", _shared_emulator())
    return {"device": "cuda", "engine": engine}


@pytest.fixture
def evaluate(where):
    return functools.partial(px.evaluate, **where)


@pytest.fixture
def score(where):
    """`px.score`, with the Dataset's arguments as a tuple."""

    def call(formulas, arrays, **options):
        return px.score(formulas, px.Dataset(*arrays, device=where["device"]), **where, **options)

    return call


@pytest.fixture(params=["cpu", *GPUS])
def place(request, monkeypatch):
    """A `device=` for work that is always interpreted."""
    if request.param == "emulated":
        monkeypatch.setattr(discovery, "SYSTEM", _shared_emulator())
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def hardware(request):
    """A `device=` for work that is too large to emulate."""
    return request.param


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture
def corpus():
    """The folder of third-party formulas, which is not part of the repository."""
    folder = Path(os.environ.get("PTXEXPR_CORPUS") or ROOT.parent / "shared" / "corpus")
    if not folder.is_dir():
        pytest.skip("no corpus of third-party formulas; set PTXEXPR_CORPUS to its folder")
    return folder
