"""Show what objects hold, as text and in a notebook. Names and formulas are never markup."""

import html
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from ptxexpr.calls.formulas import Formulas
from ptxexpr.cuda import capture, discovery
from ptxexpr.data.alignment import FormulaLabels
from ptxexpr.errors import PtxExprError
from ptxexpr.frontend.dialects import PLAIN
from ptxexpr.frontend.source import Source
from ptxexpr.frontend.text import printer
from ptxexpr.passes.inline import expand
from ptxexpr.util import forks

# A repr has so many formulas, of so many characters, with numbers of so many digits.
MAX_SHOWN, MAX_LENGTH, DIGITS = 10, 200, 6


class Summary(NamedTuple):
    """Holds a title and a table, for both forms of a repr."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    lines: Sequence[str]  # the rows as text, and any remark after them

    def text(self) -> str:
        return "<" + "\n  ".join(map(printable, [self.title, *self.lines])) + ">"

    def html(self) -> str:
        """Put each cell in <code>, in which MathJax does not look for $...$ either."""

        def row(cells: Sequence[str], tag: str) -> str:
            opening = f'<{tag} style="text-align: left">'
            return f"<tr>{''.join(f'{opening}{_code(cell)}</{tag}>' for cell in cells)}</tr>"

        head, body = row(self.header, "th"), "".join(row(cells, "td") for cells in self.rows)
        remarks = "".join(f"<p>{_code(line)}</p>" for line in self.lines[len(self.rows) :])
        table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
        return f"<div><p>{_code(self.title)}</p>{table}{remarks}</div>"


def _code(text: str) -> str:
    return f"<code>{html.escape(printable(text))}</code>"


def printable(text: str) -> str:
    """Escape what a terminal would act on, such as a line break."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def texts(source: Source) -> list[str]:
    """Print each formula briefly, or else the reason that it is invalid or cannot be printed."""
    shown: list[str] = []
    for index in range(len(source.program)):
        error = source.errors.get(index)
        if error is None:
            try:
                one = source.take(np.array([index]))
                shown += printer.to_text(
                    one, keep_parameters=False, digits=DIGITS, length=MAX_LENGTH
                )
            except PtxExprError as unprintable:
                error = unprintable
        if error is not None:
            shown.append(f"<{str(error).splitlines()[0][:MAX_LENGTH]}>")
    return shown


def of_population(formulas: Formulas, scope: AbstractContextManager[None]) -> Summary:
    """Show the first formulas. If they are on a GPU, that enters `scope`, and waits."""
    count, dialect = formulas.count, formulas.dialect
    title = f"Population of {count:,} formula{'s' * (count != 1)}"
    title += "" if dialect == PLAIN else f" in the {dialect} dialect"
    if formulas.forest and (ordinal := formulas.forest.ordinal) is not None:
        with (device := discovery.SYSTEM.device(ordinal)):
            if capture.is_under_way(device):  # which a wait would end
                return Summary(title, (), [], [])
    with scope:
        first, _ = formulas.take(slice(MAX_SHOWN), FormulaLabels())
    rows = [(str(index), text) for index, text in enumerate(texts(first.source))]
    lines = [f"[{index}] {text}" for index, text in rows]
    lines += [f"and {count - MAX_SHOWN:,} more"] * (count > MAX_SHOWN)
    return Summary(title, ("", "formula"), rows, lines)


def latex(source: Source) -> str | None:
    """Typeset one formula, or return None if it is too long to show whole."""
    program = expand(source.program)
    if program.size > MAX_LENGTH or texts(Source(program))[0].endswith(("...", ">")):
        return None
    [expr] = forks.load("ptxexpr.frontend.to_sympy").to_sympy(program, keep_parameters=False)
    return f"$\\displaystyle {forks.load('ptxexpr.frontend.latex').to_latex(expr)}$"
