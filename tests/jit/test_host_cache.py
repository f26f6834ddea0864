"""The disk cache of the host's code, and the notice that compiling gives."""

import io
import shutil
import sys
import threading

import pytest

from ptxexpr.util import cache, notices
from tests.conftest import python

EVALUATE = "import ptxexpr as px; print(px.evaluate('(1 + 1)*x', [4], device='cpu'))"
NO_COMPILER = "from ptxexpr.jit import linker; linker.assemble = None; "


def evaluate(folder, prelude=""):
    done = python("-c", prelude + EVALUATE, PTXEXPR_CACHE_DIR=str(folder))
    assert (done.stdout, done.stderr) == ("[8.]\n", "")


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """Return a cache that one process has filled, for tests to copy."""
    evaluate(folder := tmp_path_factory.mktemp("filled"))
    return folder


def test_a_second_process_compiles_nothing_and_damage_is_only_a_miss(filled, tmp_path):
    shutil.copytree(filled, tmp_path, dirs_exist_ok=True)
    evaluate(tmp_path, NO_COMPILER)
    files = sorted((tmp_path / cache.HOST_CODE).iterdir())
    assert len(files) > 1
    for number, file in enumerate(files):
        data = file.read_bytes()
        file.write_bytes(data[:100] if number % 2 else data[:300] + bytes(200) + data[500:])
    evaluate(tmp_path)
    evaluate(tmp_path, NO_COMPILER)


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    evaluate(tmp_path / "file" / "cache")


def test_code_is_not_shared_between_kinds_of_cpu(filled, tmp_path):
    shutil.copytree(filled, tmp_path, dirs_exist_ok=True)
    before = len(list((tmp_path / cache.HOST_CODE).iterdir()))
    generic = "host = linker.host(); linker.host = lambda: (host[0], '', '', host[3]); "
    evaluate(tmp_path, "from ptxexpr.jit import linker; " + generic)
    assert len(list((tmp_path / cache.HOST_CODE).iterdir())) == 2 * before


def test_importing_loads_no_compiler():
    code = "import sys, ptxexpr; print('llvmlite' in sys.modules, 'numba' in sys.modules)"
    assert python("-c", code).stdout == "False False\n"


class Stream(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.terminal, self.flushed = terminal, threading.Event()

    def isatty(self):
        return self.terminal

    def flush(self):
        self.flushed.set()


@pytest.mark.parametrize(
    ("terminal", "seconds", "lines"), [(True, 0, 1), (False, 0, 0), (True, 1000, 0)]
)
def test_a_long_wait_is_announced_once_on_a_terminal(terminal, seconds, lines, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Stream(terminal))
    monkeypatch.setattr(notices, "_wait", notices._Wait())
    monkeypatch.setattr(notices, "_MAX_SILENT_SECONDS", seconds)
    for _ in range(2):
        with notices.compiling():
            stream.flushed.wait(60 if lines else 0.05)
    assert stream.getvalue().count("compiling") == lines
