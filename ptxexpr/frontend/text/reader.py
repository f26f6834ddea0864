"""Read formula strings into a `Source`, by running the lexer and the parser on all cores."""

import functools
import re
from collections.abc import Sequence
from itertools import accumulate, compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.errors import LimitError, PtxExprError
from ptxexpr.frontend.dialects import DIALECTS, PLAIN, Vocabulary
from ptxexpr.frontend.source import Errors, Note, Source, named_leaves
from ptxexpr.frontend.text import lexicon, libraries, parser
from ptxexpr.frontend.text.diagnostics import explain
from ptxexpr.frontend.text.lexer import LEXEME, Tokens, bounds_of, scan
from ptxexpr.frontend.text.parser_state import NO_ERROR, UNCLOSED_BRACKET, Parser
from ptxexpr.ir.program import (
    CODE,
    LITERAL,
    MAX_NAMES,
    MAX_NODES,
    NAMED_CONSTANT,
    NUMBER,
    VARIABLE,
    Floats,
    Integers,
    Macro,
    Node,
    Nodes,
    Program,
    join,
    put,
    too_many_names,
)
from ptxexpr.jit.loops import Loop
from ptxexpr.ops.registry import TEXT_CONSTANTS

MAX_CHARACTERS = 50 * MAX_NODES
# A formula within the limits on nodes and brackets has fewer tokens than this, unless it has long
# runs of signs such as "- - -", which emit no nodes.
_MAX_TOKENS = 5 * MAX_NODES
_MAX_CUT_TOKENS = 16  # in something that is no error only if it is whole, such as x[:, 1]
_PADDING = 32  # elements after a thread's stacks and state, so that no two share a cache line
# Captures a call that looks like a subscript, such as gamma[3]. Skips names in backticks.
_SUBSCRIPT = re.compile(r"`[^`]*`|\b(\w+\s*\[[\w\s,-]*\])")
_CONDITIONS = frozenset(range(CODE["lt"], CODE["not"] + 1))  # the operators that give truth values


def parse(texts: Sequence[str], dialect: Vocabulary, *, basic: bool = False) -> Source:
    """Parse the texts. One with an error becomes NaN, and the error goes in `Source.errors`.

    `basic` says that they need no extended parser, which itself needs the templates parsed.
    """
    errors: Errors = {}
    bounds = bounds_of(texts)
    if bounds.item(-1) > 2 * MAX_NODES:
        huge = np.flatnonzero(np.diff(bounds) > 2 * MAX_NODES).tolist()
        if errors := {i: e for i in huge if (e := _check_huge_text(texts[i], dialect))}:
            texts = ["" if i in errors else text for i, text in enumerate(texts)]
            bounds = bounds_of(texts)

    tokens = scan(texts, bounds)
    parts, named, mistakes = _parse(tokens, dialect, basic)
    for i in mistakes[:, 0].nonzero()[0].tolist():
        errors.setdefault(i, explain(texts[i], tokens, dialect, *mistakes[i].tolist()))
    names, indices = _number_names(tokens, named)
    nodes = _join(parts, np.array([indices.get(x, -1) for x in tokens.lexemes], np.float64))
    constants = TEXT_CONSTANTS.keys() & indices.keys()
    for name in [name for name in constants if f"`{name}`" in indices]:
        _unmark_constant(nodes, indices[name])
        constants.remove(name)
    program = Program(nodes, names, (), macros_of(dialect))
    notes = {
        i: note for i, note in _notes(texts, tokens, nodes, dialect).items() if i not in errors
    }
    return Source(program, dialect, frozenset(constants), errors=errors, notes=notes)


def _parse(
    tokens: Tokens, dialect: Vocabulary, basic: bool = False
) -> tuple[list[Nodes], NDArray[np.bool_], Integers]:
    """Return each range's nodes, whether each lexeme is a name in them, and the error table.

    A name's value is its lexeme id.
    """
    entries, defaults = lexicon.table(tokens.lexemes, dialect)
    named = np.zeros(len(entries), np.bool_)
    mistakes = np.zeros((len(tokens.starts), 3), np.int64)
    if len(tokens.starts) < 2:
        totals = longest = tokens.counts.tolist() or [0]
    else:
        firsts = [first for first, _ in tokens.ranges]
        totals, longest = (f.reduceat(tokens.counts, firsts).tolist() for f in (np.add, np.maximum))
    is_extended = not basic and max(entries[:, lexicon.ROLE].tolist()) >= lexicon.IF
    extension = (_templates(),) if is_extended else ()
    offsets = [0, *accumulate(2 * total for total in totals)]
    firsts_to_parse = _after_left_sides(tokens, dialect) if dialect.left_side else tokens.starts
    codes, operands, values, _ = Nodes.allocate(offsets[-1], 0)

    def prepare(part: int) -> tuple[Any, ...]:
        (first, stop), node = tokens.ranges[part], offsets[part]
        starts = np.zeros(stop - first + 1, np.int64)
        state = Parser(
            tokens.fields,
            tokens.numbers,
            entries,
            defaults,
            Nodes(codes[node:], operands[node:], values[node:], starts),
            named,
            np.empty(longest[part] + _PADDING, np.int32),
            np.empty((longest[part] + _PADDING, 3), np.int32),
            np.zeros(7 + _PADDING, np.int64),
            dialect.functions["where"].code,
            dialect.functions["and"].code,
        )
        return state, firsts_to_parse[first:stop], mistakes[first:stop], *extension

    calls = (parser.parse_extended if extension else parser.parse).each(range(len(totals)), prepare)
    return [state.out.trimmed() for state, *_ in calls], named, mistakes


def _after_left_sides(tokens: Tokens, dialect: Vocabulary) -> Integers:
    """Return the index of each formula's first token, after any `y =`."""
    if "=" not in tokens.lexemes:
        return tokens.starts
    is_left = np.array([bool(re.fullmatch(dialect.left_side, x)) for x in tokens.lexemes])
    is_equals, lexemes = np.array([x == "=" for x in tokens.lexemes]), tokens.fields[:, LEXEME]
    seconds = tokens.starts + (tokens.counts > 1)
    starts: Integers = tokens.starts + 2 * (
        is_left[lexemes[tokens.starts]] & is_equals[lexemes[seconds]]
    )
    return starts


@functools.cache
def _templates() -> Nodes:
    """Parse the formulas that libraries' functions stand for. Their variables are the operands."""
    program = parse(libraries.TEMPLATES, PLAIN, basic=True).program
    bodies = [with_operands(program.between(i, i + 1), "abc") for i in range(len(program))]
    # There is room for two nodes for each token, and a call has three tokens of its own.
    assert all(np.count_nonzero(body.nodes.codes != VARIABLE) <= 6 for body in bodies)
    return join([body.nodes for body in bodies])


def _number_names(
    tokens: Tokens, named: NDArray[np.bool_]
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the names in order of appearance, and the index of each lexeme that spells one."""
    used = set(compress(tokens.lexemes, named.tolist()))
    names: dict[str, int] = {}
    indices = {
        lexeme: names.setdefault(lexicon.name_of(lexeme), len(names))
        for _, lexeme in sorted(zip(tokens.offsets, tokens.lexemes, strict=True))
        if lexeme in used
    }
    if len(names) > MAX_NAMES:
        raise too_many_names()
    return tuple(names), indices


def _join(parts: Sequence[Nodes], indices: Floats) -> Nodes:
    """Concatenate the parts, and map the values of names through `indices`."""
    if len(parts) == 1:  # which stays in place, and needs no loop compiled
        values, leaves = parts[0].values, named_leaves(parts[0])
        values[leaves] = indices[values[leaves].astype(np.intp)]
        return parts[0]
    nodes = [0, *accumulate(len(part.codes) for part in parts)]
    formulas = [0, *accumulate(len(part.starts) - 1 for part in parts)]
    whole = Nodes.allocate(nodes[-1], formulas[-1])
    _copy_nodes.each(range(len(parts)), lambda i: (parts[i], indices, whole, nodes[i], formulas[i]))
    return whole


@Loop
def _copy_nodes(part: Nodes, indices: Floats, whole: Nodes, node: int, formula: int) -> None:
    """Copy `part` to `whole` from this node and formula on, mapping names through `indices`."""
    for i in range(len(part.codes)):
        code, value = part.codes[i], part.values[i]
        if code in (VARIABLE, NAMED_CONSTANT):
            value = indices[int(value)]
        a, b, c = part.operands[i, 0], part.operands[i, 1], part.operands[i, 2]
        put(whole, node + i, code, a, b, c, value)
    for i in range(1, len(part.starts)):
        whole.starts[formula + i] = node + part.starts[i]


def _unmark_constant(nodes: Nodes, name: int) -> None:
    """Make a name such as pi a VARIABLE, in the formulas that also have `pi` quoted."""
    uses = nodes.values == name
    bare, quoted = (np.flatnonzero(uses & (nodes.codes == x)) for x in (NAMED_CONSTANT, VARIABLE))
    users, quoters = (np.searchsorted(nodes.starts, x, "right") for x in (bare, quoted))
    nodes.codes[bare[np.isin(users, quoters)]] = VARIABLE


def _check_huge_text(text: str, dialect: Vocabulary) -> PtxExprError | None:
    """Parse doubling prefixes of a huge text, so that rejecting it takes bounded memory."""
    if len(text) > MAX_CHARACTERS:
        return LimitError(f"the formula is longer than the limit of {MAX_CHARACTERS:,} characters")
    length = MAX_NODES + MAX_NODES // 8
    while 2 * length < len(text):
        head = text[: text.rindex("`", 0, length) if text.count("`", 0, length) % 2 else length]
        tokens = scan([head], bounds_of([head]))
        [(status, token, detail)] = _parse(tokens, dialect)[-1]
        # Ignore errors that truncation causes: open brackets, and the last few tokens.
        if (
            status not in (NO_ERROR, UNCLOSED_BRACKET)
            and token < tokens.counts[0] - _MAX_CUT_TOKENS
        ):
            return explain(head, tokens, dialect, int(status), int(token), int(detail))
        if tokens.counts[0] > _MAX_TOKENS:
            return LimitError(f"the formula has more than the limit of {_MAX_TOKENS:,} tokens")
        del tokens
        length *= 2
    return None


def _notes(
    texts: Sequence[str], tokens: Tokens, nodes: Nodes, dialect: Vocabulary
) -> dict[int, Note]:
    """Record which formulas have calls in square brackets, and which are equations."""
    notes = {}
    brackets = [x for x in tokens.lexemes if "[" in x] if "]" in tokens.lexemes else ()
    if not all(_is_subscripted(x, dialect) for x in brackets):
        for i, text in enumerate(texts):
            calls = [x for x in _SUBSCRIPT.findall(text) if x and not _is_subscripted(x, dialect)]
            if calls:
                notes[i] = Note(subscripts=tuple(sorted({"".join(x.split()) for x in calls})))
    if "==" in tokens.lexemes:
        kinds = np.array([lexicon.lookup(x, dialect).kind for x in tokens.lexemes])
        nesting = (kinds == lexicon.OPEN).astype(int) - (kinds == lexicon.CLOSE)
        is_equals = np.array([x == "==" for x in tokens.lexemes])
        for i in np.flatnonzero(nodes.codes[nodes.starts[1:] - 1] == CODE["eq"]).tolist():
            formula_lexemes = tokens.fields[tokens.starts[i] :, LEXEME][: tokens.counts[i]]
            # Look for == outside any call: in eq(a == b, c) it is below the leading brackets.
            outer = nesting[formula_lexemes].cumsum() <= np.argmax(nesting[formula_lexemes] != 1)
            root = nodes.starts[i + 1] - 1
            sides = nodes.codes[nodes.starts[i] + nodes.operands[root, :2]].tolist()
            if is_equals[formula_lexemes[outer]].any() and _CONDITIONS.isdisjoint(sides):
                notes[i] = notes.get(i, Note())._replace(equation=True)
    return notes


def _is_subscripted(lexeme: str, dialect: Vocabulary) -> bool:
    return lexicon.lookup(lexeme, dialect).role == lexicon.SUBSCRIPT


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
