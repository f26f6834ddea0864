"""Formulas in text to IR."""

import functools
from collections.abc import Sequence

import numpy as np

from ptxexpr.errors import LimitError
from ptxexpr.frontend import parser, words
from ptxexpr.frontend.dialects import DIALECTS, PLAIN, Vocabulary
from ptxexpr.frontend.mistakes import explain
from ptxexpr.frontend.scanner import scan
from ptxexpr.frontend.source import Errors, Source, name_variables
from ptxexpr.ir import LITERAL, MAX_NODES, NUMBER, VARIABLE, Macro, Node, Nodes, Program
from ptxexpr.ops.table import TEXT_CONSTANTS

MAX_CHARACTERS = 50 * MAX_NODES


def parse(texts: Sequence[str], dialect: Vocabulary) -> Source:
    errors: Errors = {}
    if max(map(len, texts), default=0) > MAX_CHARACTERS:
        error = LimitError(f"the formula is longer than the limit of {MAX_CHARACTERS:,} characters")
        errors = {i: error for i, text in enumerate(texts) if len(text) > MAX_CHARACTERS}
        texts = ["" if i in errors else text for i, text in enumerate(texts)]

    tokens = scan(texts)
    meanings = [words.meaning(word, dialect) for word in tokens.words]
    count = int(tokens.starts[-1])
    longest = count if len(texts) < 2 else np.diff(tokens.starts).max()
    state = parser.Parser(
        tokens.fields,
        tokens.numbers,
        np.array([meaning[:-1] for meaning in meanings], np.int32),
        np.array([meaning.value for meaning in meanings], np.float64),
        Nodes.room_for(2 * count, len(texts)),
        np.empty(longest, np.int32),
        np.empty((longest + 1, 3), np.int32),
        np.zeros(7, np.int64),
        dialect.functions["where"].code,
        dialect.functions["and"].code,
    )
    mistakes = np.zeros((len(texts), 3), np.int64)
    parser.parse.over(count)(state, tokens.starts, mistakes)
    for i in mistakes[:, 0].nonzero()[0].tolist():
        errors.setdefault(i, explain(texts[i], tokens, dialect, *mistakes[i].tolist()))

    labels = [
        word[1:-1] if meaning.kind == words.QUOTED else word
        for word, meaning in zip(tokens.words, meanings, strict=True)
    ]
    nodes, names, used = name_variables(state.out.trimmed(), labels)
    spelt = {tokens.words[word] for word in used}
    constants = frozenset(n for n in TEXT_CONSTANTS.keys() & spelt if f"`{n}`" not in spelt)
    return Source(Program(nodes, names, (), macros_of(dialect)), dialect, constants, errors=errors)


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
        if code == VARIABLE and (name := program.variables[int(value)]) in operands:
            return VARIABLE, (), operands.index(name)
        if code in (VARIABLE, NUMBER):
            return LITERAL, (), value if code == NUMBER else TEXT_CONSTANTS[name]
        return node

    [nodes] = program.formulas()
    return Program.of([list(map(settled, nodes))], operands)
