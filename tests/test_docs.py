"""The README and the manual: their samples, links, signatures and generated tables."""

import re
import textwrap

import pytest

from ptxexpr.frontend.dialects import DIALECTS
from ptxexpr.ops.table import OPS, TEXT_CONSTANTS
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


def run_samples(page, *, gpu):
    """A page's samples run in order, and share their names."""
    scope = {}
    for number, sample in enumerate(blocks(read(page), "python"), 1):
        if gpu or not needs_gpu(sample):
            exec(compile(sample, f"{page.name}, sample {number}", "exec"), scope)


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
