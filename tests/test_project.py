"""The docs, the layering, the benchmark and the installed package."""

import ast
import os
import re
import shutil
import subprocess
import sys

import pytest

from ptxexpr.frontend.dialects import DIALECTS
from ptxexpr.ops.table import OPS, TEXT_CONSTANTS
from tests.conftest import ROOT
from tests.reference import REFERENCES, ROUNDED

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"(?ms)^```python\n(.*?)^```")
# Each may import only from itself and those before it.
LAYERS = """errors interrupts forks progress scalars recent strided boxes ops jit ir products solver
options passes frontend dialect ptx cuda cpu engines calls data shortcut formulas population scoring
terms losses derivatives fitting cluster api integrations __init__ report __main__"""


def run(*command, cwd=ROOT, **environment):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def reference_row(op):
    operands = op.lower.__code__.co_varnames[: op.arity]
    if op.variadic:
        operands = (*operands, "...")
    if op.default is not None:
        operands = (*operands[:-1], f"{operands[-1]}={op.default}")
    single, double = ulps = REFERENCES[op.name].ulps
    error = (
        "rounded"
        if ulps == ROUNDED
        else f"{single}"
        if single == double
        else f"{single} / {double}"
    )
    first, *others = (name for name in op.spellings if name not in ("and", "or", "not"))
    others = ", ".join(f"`{name}`" for name in others)
    sympy = ", ".join(f"`{name}`" for name in op.sympy.split())
    return f"| `{first}({', '.join(operands)})` | {others} | {sympy} | {error} | {op.doc} |"


def test_the_operator_reference_is_the_table():
    page = (ROOT / "docs" / "operators.md").read_text(encoding="utf-8")
    operators, constants = page.split("## Constants")
    assert re.findall(r"(?m)^\| `.*", operators) == [reference_row(op) for op in OPS]
    listed = re.findall(r"`([^`]+)`", "".join(re.findall(r"(?m)^\| `.*", constants)))
    assert sorted(listed) == sorted(TEXT_CONSTANTS)


def test_the_dialect_reference_is_their_definitions():
    page = (ROOT / "docs" / "dialects.md").read_text(encoding="utf-8")
    for name, section in re.findall(r"(?ms)^## (\w+)\n(.*?)(?=^## |\Z)", page):
        assert dict(re.findall(r"\| `(.*)` \| `(.*)` \|", section)) == DIALECTS[name].definitions
    assert re.findall(r"(?m)^## (\w+)", page) == list(DIALECTS)[1:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run_and_links_resolve(page):
    text, scope = page.read_text(encoding="utf-8"), {}
    for sample in SAMPLE.findall(text):
        if "import cupy" not in sample:
            exec(sample, scope)
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        titles = re.findall(
            r"(?m)^#+ (.*)", (page.parent / (target or page.name)).read_text("utf-8")
        )
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert anchor in ["", *anchors], anchor


@pytest.mark.gpu
def test_the_gpu_sample_runs(cupy):
    page, scope = (ROOT / "docs" / "device-arrays.md").read_text(encoding="utf-8"), {}
    exec(*SAMPLE.findall(page), scope)
    x = scope["X"]
    cupy.testing.assert_allclose(cupy.asarray(scope["result"]), x[:, 0] * cupy.sin(x[:, 1]), 1e-6)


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
    demo = shutil.copy(ROOT / "docs" / "examples" / "demo.py", tmp_path)
    assert run(sys.executable, demo, **outside).count("results agree") == 3
