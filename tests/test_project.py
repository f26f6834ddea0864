"""The layering, the benchmark and the installed package."""

import ast
import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

# Each may import only from itself and those before it.
LAYERS = """errors util ops jit ir options passes frontend losses runtime ptx cuda backends data
calls fitting distributed api integrations __init__ search __main__"""


def run(*command, cwd=ROOT, **environment):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_imports_run_one_way():
    layers = LAYERS.split()
    for path in (ROOT / "ptxexpr").rglob("*.py"):
        layer = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ptxexpr"):
                for alias in node.names:
                    imported = f"{node.module}.{alias.name}".split(".")[1]
                    imported = imported if imported in layers else "__init__"
                    assert layers.index(imported) <= layers.index(layer), (path, imported)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_installed_package_runs_outside_the_checkout(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "ptxexpr", source / "ptxexpr", ignore=shutil.ignore_patterns("__pyc*"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        [package] = source.glob("dist/*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
        for command in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "A copy"]:
            run(*git, *command, cwd=source)
        package = f"git+{source.as_uri()}"
    offline = "--no-index", "--no-deps", "--no-build-isolation"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, package)

    outside = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert str(site) in run(sys.executable, "-c", "import ptxexpr; print(ptxexpr)", **outside)
    assert (site / "ptxexpr" / "py.typed").exists()
    assert contents(site / "ptxexpr") == contents(source / "ptxexpr")
    if route == "wheel":  # the other route has installed the same files
        assert "--target" in run(site / "bin" / "ptxexpr", "search", "--help", **outside)
        demo = shutil.copy(ROOT / "docs" / "examples" / "demo.py", tmp_path)
        assert run(sys.executable, demo, **outside).count("results agree") == 3


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return {path.relative_to(folder): path.read_bytes() for path in files}
