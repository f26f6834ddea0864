"""Read formula strings into a `Source`, by running the lexer and the parser."""

import functools
import re
from collections.abc import Sequence

import numpy as np

from ptxexpr.errors import LimitError, PtxExprError
from ptxexpr.frontend.dialects import DIALECTS, PLAIN, Vocabulary
from ptxexpr.frontend.source import Errors, Note, Source, name_variables
from ptxexpr.frontend.text import lexicon, parser
from ptxexpr.frontend.text.diagnostics import explain
from ptxexpr.frontend.text.lexer import LEXEME, Tokens, scan
from ptxexpr.ir.program import (
    CODE,
    LITERAL,
    MAX_NODES,
    NAMED_CONSTANT,
    NUMBER,
    VARIABLE,
    Integers,
    Macro,
    Node,
    Nodes,
    Program,
)
from ptxexpr.ops.registry import TEXT_CONSTANTS

MAX_CHARACTERS = 50 * MAX_NODES
# A formula within the limits on nodes and brackets has fewer tokens than this, unless it has long
# runs of signs such as "- - -", which emit no nodes.
_MAX_TOKENS = 5 * MAX_NODES
# Captures a call that looks like a subscript, such as gamma[3]. Skips names in backticks.
_SUBSCRIPT = re.compile(r"`[^`]*`|\b(\w+\s*\[[\w\s,-]*\])")
_CONDITIONS = frozenset(range(CODE["lt"], CODE["not"] + 1))  # the operators that give truth values


def parse(texts: Sequence[str], dialect: Vocabulary) -> Source:
    """Parse the texts. One with an error becomes NaN, and the error goes in `Source.errors`."""
    errors: Errors = {}
    if max(map(len, texts), default=0) > 2 * MAX_NODES:
        errors = {i: e for i, text in enumerate(texts) if (e := _check_huge_text(text, dialect))}
        texts = ["" if i in errors else text for i, text in enumerate(texts)]

    tokens, nodes, mistakes = _parse(texts, dialect)
    for i in mistakes[:, 0].nonzero()[0].tolist():
        errors.setdefault(i, explain(texts[i], tokens, dialect, *mistakes[i].tolist()))
    _mark_constants(nodes, tokens.lexemes)
    labels = [lexeme[1:-1] if lexeme[1:].endswith("`") else lexeme for lexeme in tokens.lexemes]
    nodes, names = name_variables(nodes, labels)
    program = Program(nodes, names, (), macros_of(dialect))
    notes = {i: note for i, note in _notes(texts, tokens, nodes).items() if i not in errors}
    return Source(program, dialect, errors=errors, notes=notes).with_program(program)


def _parse(texts: Sequence[str], dialect: Vocabulary) -> tuple[Tokens, Nodes, Integers]:
    """Return the tokens, the nodes and the error table. A variable's value is its lexeme id."""
    tokens = scan(texts)
    entries = [lexicon.lookup(lexeme, dialect) for lexeme in tokens.lexemes]
    count = int(tokens.starts[-1])
    longest = count if len(texts) < 2 else np.diff(tokens.starts).max()
    state = parser.Parser(
        tokens.fields,
        tokens.numbers,
        np.array([entry[:-1] for entry in entries], np.int32),
        np.array([entry.value for entry in entries], np.float64),
        Nodes.allocate(2 * count, len(texts)),
        np.empty(longest, np.int32),
        np.empty((longest + 1, 3), np.int32),
        np.zeros(7, np.int64),
        dialect.functions["where"].code,
        dialect.functions["and"].code,
    )
    mistakes = np.zeros((len(texts), 3), np.int64)
    parser.parse(state, tokens.starts, mistakes)
    return tokens, state.out.trimmed(), mistakes


def _check_huge_text(text: str, dialect: Vocabulary) -> PtxExprError | None:
    """Parse doubling prefixes of a huge text, so that rejecting it takes bounded memory."""
    if len(text) > MAX_CHARACTERS:
        return LimitError(f"the formula is longer than the limit of {MAX_CHARACTERS:,} characters")
    length = MAX_NODES + MAX_NODES // 8
    while 2 * length < len(text):
        head = text[: text.rindex("`", 0, length) if text.count("`", 0, length) % 2 else length]
        tokens, _, [(status, token, detail)] = _parse([head], dialect)
        # Ignore errors that truncation causes: open brackets, and the last few tokens.
        if (
            status not in (parser.NO_ERROR, parser.UNCLOSED_BRACKET)
            and token < tokens.starts[1] - 4
        ):
            return explain(head, tokens, dialect, int(status), int(token), int(detail))
        if tokens.starts[1] > _MAX_TOKENS:
            return LimitError(f"the formula has more than the limit of {_MAX_TOKENS:,} tokens")
        del tokens, _
        length *= 2
    return None


def _mark_constants(nodes: Nodes, lexemes: list[str]) -> None:
    """Mark names such as pi as NAMED_CONSTANT, except in formulas that also have `pi` quoted."""
    for name in TEXT_CONSTANTS.keys() & lexemes:
        variables = nodes.codes == VARIABLE
        bare = np.flatnonzero(variables & (nodes.values == lexemes.index(name)))
        if f"`{name}`" in lexemes:
            quoted = np.flatnonzero(variables & (nodes.values == lexemes.index(f"`{name}`")))
            users, quoters = (np.searchsorted(nodes.starts, x, "right") for x in (bare, quoted))
            bare = bare[~np.isin(users, quoters)]
        nodes.codes[bare] = NAMED_CONSTANT


def _notes(texts: Sequence[str], tokens: Tokens, nodes: Nodes) -> dict[int, Note]:
    """Record which formulas have calls in square brackets, and which are equations."""
    notes = {}
    for i, text in enumerate(texts if "[" in tokens.lexemes else ()):
        if calls := {"".join(call.split()) for call in _SUBSCRIPT.findall(text)} - {""}:
            notes[i] = Note(subscripts=tuple(sorted(calls)))
    if "==" in tokens.lexemes:
        nesting = np.array([(x in ("(", "[")) - (x in (")", "]")) for x in tokens.lexemes])
        equals = tokens.lexemes.index("==")
        for i in np.flatnonzero(nodes.codes[nodes.starts[1:] - 1] == CODE["eq"]).tolist():
            formula_lexemes = tokens.fields[tokens.starts[i] : tokens.starts[i + 1], LEXEME]
            # Look for == outside any call: in eq(a == b, c) it is below the leading brackets.
            outer = nesting[formula_lexemes].cumsum() <= np.argmax(nesting[formula_lexemes] != 1)
            root = nodes.starts[i + 1] - 1
            sides = nodes.codes[nodes.starts[i] + nodes.operands[root, :2]].tolist()
            if equals in formula_lexemes[outer] and _CONDITIONS.isdisjoint(sides):
                notes[i] = notes.get(i, Note())._replace(equation=True)
    return notes


def macros_of(dialect: Vocabulary) -> tuple[Macro, ...]:
    """Return a dialect's macros in opcode order: the predefined ones, then the user's."""
    return _builtin_macros(dialect.name) + dialect.custom


@functools.cache
def _builtin_macros(name: str) -> tuple[Macro, ...]:
    if not (dialect := DIALECTS[name]).definitions:
        return ()
    source = parse(list(dialect.definitions.values()), PLAIN)
    assert not source.errors
    return tuple(
        Macro(name, with_operands(source.program.between(number, number + 1), operands))
        for number, (name, *operands) in enumerate(dialect.signatures)
    )


def with_operands(program: Program, operands: Sequence[str]) -> Program:
    """Make a macro body of one formula, with `operands` as its variables, in that order.

    Its numbers, and its other names, which must be constants, become literals.
    """

    def substitute(node: Node) -> Node:
        code, _, value = node
        if code not in (VARIABLE, NAMED_CONSTANT):
            return (LITERAL, (), value) if code == NUMBER else node
        if (name := program.variables[int(value)]) in operands:
            return VARIABLE, (), operands.index(name)
        return LITERAL, (), TEXT_CONSTANTS[name]

    [nodes] = program.formulas()
    return Program.of([list(map(substitute, nodes))], operands)
