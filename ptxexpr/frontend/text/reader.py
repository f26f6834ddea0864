"""Formulas in text to IR."""

import functools
import re
from collections.abc import Sequence

import numpy as np

from ptxexpr.errors import LimitError, PtxExprError
from ptxexpr.frontend.dialects import DIALECTS, PLAIN, Vocabulary
from ptxexpr.frontend.source import Errors, Note, Source, name_variables
from ptxexpr.frontend.text import lexicon, parser
from ptxexpr.frontend.text.diagnostics import explain
from ptxexpr.frontend.text.lexer import WORD, Tokens, scan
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
# Nodes, brackets and commas come to fewer than this. Only runs of signs such as "- - -" pass it.
_MAX_TOKENS = 5 * MAX_NODES
# A call in square brackets with plain arguments, or else a quoted name, in which none is sought.
_SUBSCRIPT = re.compile(r"`[^`]*`|\b(\w+\s*\[[\w\s,-]*\])")
_CONDITIONS = frozenset(range(CODE["lt"], CODE["not"] + 1))  # the operators that give truth values


def parse(texts: Sequence[str], dialect: Vocabulary) -> Source:
    errors: Errors = {}
    if max(map(len, texts), default=0) > 2 * MAX_NODES:
        errors = {i: e for i, text in enumerate(texts) if (e := _early_error(text, dialect))}
        texts = ["" if i in errors else text for i, text in enumerate(texts)]

    tokens, nodes, mistakes = _parse(texts, dialect)
    for i in mistakes[:, 0].nonzero()[0].tolist():
        errors.setdefault(i, explain(texts[i], tokens, dialect, *mistakes[i].tolist()))
    _mark_constants(nodes, tokens.words)
    labels = [word[1:-1] if word[1:].endswith("`") else word for word in tokens.words]
    nodes, names = name_variables(nodes, labels)
    program = Program(nodes, names, (), macros_of(dialect))
    notes = {i: note for i, note in _notes(texts, tokens, nodes).items() if i not in errors}
    return Source(program, dialect, errors=errors, notes=notes).with_program(program)


def _parse(texts: Sequence[str], dialect: Vocabulary) -> tuple[Tokens, Nodes, Integers]:
    """Run the scanner and the parser. A variable's value is then the number of its word."""
    tokens = scan(texts)
    meanings = [lexicon.meaning(word, dialect) for word in tokens.words]
    count = int(tokens.starts[-1])
    longest = count if len(texts) < 2 else np.diff(tokens.starts).max()
    state = parser.Parser(
        tokens.fields,
        tokens.numbers,
        np.array([meaning[:-1] for meaning in meanings], np.int32),
        np.array([meaning.value for meaning in meanings], np.float64),
        Nodes.allocate(2 * count, len(texts)),
        np.empty(longest, np.int32),
        np.empty((longest + 1, 3), np.int32),
        np.zeros(7, np.int64),
        dialect.functions["where"].code,
        dialect.functions["and"].code,
    )
    mistakes = np.zeros((len(texts), 3), np.int64)
    parser.parse.over(count)(state, tokens.starts, mistakes)
    return tokens, state.out.trimmed(), mistakes


def _early_error(text: str, dialect: Vocabulary) -> PtxExprError | None:
    """Parse ever longer beginnings of a huge text, so that refusing it takes bounded memory."""
    if len(text) > MAX_CHARACTERS:
        return LimitError(f"the formula is longer than the limit of {MAX_CHARACTERS:,} characters")
    length = MAX_NODES + MAX_NODES // 8
    while 2 * length < len(text):
        head = text[: text.rindex("`", 0, length) if text.count("`", 0, length) % 2 else length]
        tokens, _, [(mistake, token, fact)] = _parse([head], dialect)
        # The cut leaves brackets open, and may spoil the last tokens.
        if mistake not in (parser.NO_MISTAKE, parser.NEVER_CLOSED) and token < tokens.starts[1] - 4:
            return explain(head, tokens, dialect, int(mistake), int(token), int(fact))
        if tokens.starts[1] > _MAX_TOKENS:
            return LimitError(f"the formula has more than the limit of {_MAX_TOKENS:,} tokens")
        del tokens, _
        length *= 2
    return None


def _mark_constants(nodes: Nodes, spelt: list[str]) -> None:
    """Recode each bare name of a constant, unless its formula also has that name in backticks."""
    for name in TEXT_CONSTANTS.keys() & spelt:
        variables = nodes.codes == VARIABLE
        bare = np.flatnonzero(variables & (nodes.values == spelt.index(name)))
        if f"`{name}`" in spelt:
            quoted = np.flatnonzero(variables & (nodes.values == spelt.index(f"`{name}`")))
            users, quoters = (np.searchsorted(nodes.starts, x, "right") for x in (bare, quoted))
            bare = bare[~np.isin(users, quoters)]
        nodes.codes[bare] = NAMED_CONSTANT


def _notes(texts: Sequence[str], tokens: Tokens, nodes: Nodes) -> dict[int, Note]:
    notes = {}
    for i, text in enumerate(texts if "[" in tokens.words else ()):
        if calls := {"".join(call.split()) for call in _SUBSCRIPT.findall(text)} - {""}:
            notes[i] = Note(subscripts=tuple(sorted(calls)))
    if "==" in tokens.words:
        nesting = np.array([(word in ("(", "[")) - (word in (")", "]")) for word in tokens.words])
        sign = tokens.words.index("==")
        for i in np.flatnonzero(nodes.codes[nodes.starts[1:] - 1] == CODE["eq"]).tolist():
            own = tokens.fields[tokens.starts[i] : tokens.starts[i + 1], WORD]
            # In eq(a == b, c), the sign is deeper than the brackets that the formula begins with.
            outer = nesting[own].cumsum() <= np.argmax(nesting[own] != 1)
            root = nodes.starts[i + 1] - 1
            sides = nodes.codes[nodes.starts[i] + nodes.operands[root, :2]].tolist()
            if sign in own[outer] and _CONDITIONS.isdisjoint(sides):
                notes[i] = notes.get(i, Note())._replace(equation=True)
    return notes


def macros_of(dialect: Vocabulary) -> tuple[Macro, ...]:
    return _named_macros(dialect.name) + dialect.custom


@functools.cache
def _named_macros(name: str) -> tuple[Macro, ...]:
    if not (dialect := DIALECTS[name]).definitions:
        return ()
    source = parse(list(dialect.definitions.values()), PLAIN)
    assert not source.errors
    return tuple(
        Macro(name, over(source.program.between(number, number + 1), operands))
        for number, (name, *operands) in enumerate(dialect.signatures)
    )


def over(program: Program, operands: Sequence[str]) -> Program:
    """One formula with these as its variables. Its other names and its numbers become literals."""

    def settled(node: Node) -> Node:
        code, _, value = node
        if code not in (VARIABLE, NAMED_CONSTANT):
            return (LITERAL, (), value) if code == NUMBER else node
        if (name := program.variables[int(value)]) in operands:
            return VARIABLE, (), operands.index(name)
        return LITERAL, (), TEXT_CONSTANTS[name]

    [nodes] = program.formulas()
    return Program.of([list(map(settled, nodes))], operands)
