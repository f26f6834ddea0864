"""The README and the manual: their samples, links, signatures and generated tables."""

import contextlib
import functools
import importlib
import inspect
import io
import json
import pkgutil
import re
import textwrap

import pytest

import ptxexpr as px
from ptxexpr import integrations, search
from ptxexpr.frontend.dialects import DIALECTS
from ptxexpr.ops.registry import OPS, TEXT_CONSTANTS
from tests.conftest import ROOT
from tests.reference import REFERENCES, ROUNDED

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```")


def read(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def blocks(text, language):
    return [textwrap.dedent(body) for kind, body in BLOCK.findall(text) if kind == language]


def needs_gpu(sample):
    return "import cupy" in sample


def printed_by(source, name, scope):
    """Run the source, and return the lines that it prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(source, name, "exec"), scope)
    return [line.rstrip() for line in printed.getvalue().splitlines()]


def run_samples(page, *, gpu):
    """Run a page's samples in one scope. Each must print the `output` block that follows it."""
    scope, printed = {}, None
    for number, (kind, body) in enumerate(BLOCK.findall(read(page)), 1):
        body, name = textwrap.dedent(body), f"{page.name}, block {number}"
        if kind == "output":
            assert printed == body.splitlines(), name
        elif kind == "python" and (gpu or not needs_gpu(body)):
            if "import torch" in body:
                pytest.importorskip("torch")
            printed = printed_by(body, name, scope)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run(page):
    run_samples(page, gpu=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(map(needs_gpu, blocks(read(page), "python")))],
    ids=lambda page: page.name,
)
def test_samples_that_need_a_gpu_run(page, cupy):
    run_samples(page, gpu=True)


def test_the_check_of_samples_sees_a_wrong_output(tmp_path):
    (page := tmp_path / "page.md").write_text("```python\nprint(1 + 1)\n```\n```output\n3\n```\n")
    with pytest.raises(AssertionError, match="block 2"):
        run_samples(page, gpu=False)


def test_the_notebook_runs_and_stores_no_outputs():
    cells = [
        c for c in json.loads(read("examples/colab.ipynb"))["cells"] if c["cell_type"] == "code"
    ]
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells)
    install, *sources = ("".join(cell["source"]) for cell in cells)
    assert re.fullmatch(r"%pip install .*", install)
    scope = {}
    for number, source in enumerate(sources, 1):
        printed_by(source, f"colab.ipynb, cell {number}", scope)
    assert scope["result"].params == pytest.approx([2.5, 0.8], abs=0.02)
    assert scope["model"].predict(10 * scope["X"]) == pytest.approx(1000 * scope["energy"])


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", read(page)))
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def links(page):
    """The file and the anchor of each link and image that is not on the web."""
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", read(page)))
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    return [(page.parent / (target or page.name), anchor) for target, anchor in found]


def broken_links(page):
    return [
        f"{file.name}#{anchor}".rstrip("#")
        for file, anchor in links(page)
        if not file.exists() or (anchor and file.suffix == ".md" and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_the_check_of_links_sees_broken_ones(tmp_path):
    (tmp_path / "plot.png").write_bytes(b"\x89PNG")
    (page := tmp_path / "page.md").write_text(
        "# A title\n```sh\n# comment\n```\n"
        "[a](#a-title) ![b](plot.png) [c](page.md#comment) ![d](gone.svg) [e](gone.md#a-title)"
    )
    assert broken_links(page) == ["page.md#comment", "gone.svg", "gone.md#a-title"]


def test_the_readme_lists_every_page():
    tables = "\n".join(re.findall(r"(?m)^\|.*", read(PAGES[0]).split("## Documentation")[1]))
    listed = re.findall(r"\]\(docs/([\w-]+\.md)\)", tables)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def public_names():
    """As the reference spells them: `score`, and `deap.BatchMap`."""
    names = {name: getattr(px, name) for name in px.__all__}
    names |= {f"search.{name}": getattr(search, name) for name in search.__all__}
    for _, tool, _ in pkgutil.iter_modules(integrations.__path__):
        if not tool.startswith("_") and tool != "torch":  # which test_torch.py checks
            module = importlib.import_module(f"{integrations.__name__}.{tool}")
            names |= {f"{tool}.{name}": getattr(module, name) for name in module.__all__}
    return names


def arguments(function):
    """Those that may be positional, in order, and the keywords; each with its default."""
    given = inspect.signature(function).parameters.values()
    given = [(each.name, repr(each.default), each.kind) for each in given if each.name != "self"]
    keywords = {each for each in given if each[2] is inspect.Parameter.KEYWORD_ONLY}
    return [each for each in given if each not in keywords], keywords


def documented_signatures(page):
    shared = ", ".join(re.findall(r"(?m)^\| `(\w+=[^`]+)` \|", page))
    text = "".join(blocks(page, "text")).replace("data, **shared", "data, *, **shared")
    text = text.replace("**shared", shared)
    if "**stock" in text:
        from gplearn.genetic import SymbolicRegressor

        stock = str(inspect.signature(SymbolicRegressor)).removeprefix("(*, ").removesuffix(")")
        text = text.replace("**stock", stock)
    return {
        name: arguments(eval(f"(lambda {inside}: None)"))
        for name, inside in re.findall(r"(?ms)^([\w.]+)\((.*?)\)$", text)
    }


def mistakes_in_the_reference(page):
    """The names that it lacks, or whose signatures are not those of the code."""
    # Users get these classes, and do not make them.
    received = px.CompiledFormula, px.CuPtr, px.DeviceArray, px.FitResult, px.FitStatus
    names = public_names()
    for name, kind in list(names.items()):
        bases = kind.__mro__ if inspect.isclass(kind) and kind is not px.FitStatus else ()
        own = [each for base in bases if "ptxexpr" in base.__module__ for each in vars(base)]
        members = [each for each in own if re.match(r"(?!_|set_\w+_request)", each)]
        names |= {f"{name}.{each}": inspect.getattr_static(kind, each) for each in members}
    names["CompiledFormula.__call__"] = px.CompiledFormula.__call__

    documented, mistakes = documented_signatures(page), []
    for name, value in names.items():
        if isinstance(value, classmethod):
            value = functools.partial(value.__func__, None)
        if callable(value) and value not in (*received, px.PtxExprError):
            right = documented.pop(name, None) == arguments(value)
        else:
            right = f"`{name.rpartition('.')[2]}`" in page
        mistakes += [] if right else [name]
    return [*mistakes, *documented]


def test_the_api_reference_is_the_code():
    assert mistakes_in_the_reference(read("api.md")) == []


@pytest.mark.parametrize(
    ("right", "wrong", "name"),
    [
        ("iterations=10", "iterations=20", "fit"),
        ("lengths, operators", "operators, lengths", "Population.from_prefix"),
        ("Dialect(operators, *,", "Dialect(operators,", "Dialect"),
        ("iterations=0, ", "", "deap.BatchMap"),
        ("`progress=False`", "`progress=True`", "score"),
        ("dask.replicate(", "# (", "dask.replicate"),
        ("Dataset.close()", "Dataset.close()\nDataset.open()", "Dataset.open"),
        ("`CuPtr`", "pointer", "CuPtr"),
        ("`constant_counts`", "counts", "Population.constant_counts"),
    ],
)
def test_the_check_of_the_api_reference_sees_mistakes(right, wrong, name):
    assert name in mistakes_in_the_reference(read("api.md").replace(right, wrong))


def reference_row(op):
    operands = tuple(inspect.signature(op.lower).parameters)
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
    page = read("operators.md")
    operators, constants = page.split("## Constants")
    assert re.findall(r"(?m)^\| `.*", operators) == [reference_row(op) for op in OPS]
    listed = re.findall(r"`([^`]+)`", "".join(re.findall(r"(?m)^\| `.*", constants)))
    assert sorted(listed) == sorted(TEXT_CONSTANTS)


def test_the_dialect_reference_is_their_definitions():
    page = read("dialects.md")
    for name, section in re.findall(r"(?ms)^## (\w+)\n(.*?)(?=^## |\Z)", page):
        assert dict(re.findall(r"\| `(.*)` \| `(.*)` \|", section)) == DIALECTS[name].definitions
    assert re.findall(r"(?m)^## (\w+)", page) == list(DIALECTS)[1:]


def test_the_walk_quotes_the_ptx_that_is_written():
    text = px.to_ptx("k*x + sqrt(y)", parameters=["k"], dtype="float32")
    written = iter(map(str.strip, text.splitlines()))
    quoted = "".join(blocks(read("architecture.md"), "ptx")).splitlines()
    assert len(quoted) > 20
    for line in map(str.strip, quoted):
        assert line == "..." or line in written, line
