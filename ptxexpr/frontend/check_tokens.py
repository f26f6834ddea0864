"""Check a decoder's token ids and copy them to `Trees`, in one loop for the host and for a GPU."""

import functools
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.errors import FormulaError, InputTypeError, OptionError, did_you_mean
from ptxexpr.frontend import check_prefix
from ptxexpr.frontend.check_prefix import MAX_COLUMNS, Given, Rules, operator_code
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.frontend.source import expanded_sizes
from ptxexpr.frontend.text.diagnostics import unknown_function_hint
from ptxexpr.frontend.text.lexicon import INFIXES
from ptxexpr.frontend.text.reader import macros_of, parse
from ptxexpr.ir.program import LITERAL, MAX_NODES, NAMED_CONSTANT, NUMBER, VARIABLE, arities
from ptxexpr.ir.trees import Grammar, Trees
from ptxexpr.jit.loops import helper, read_only
from ptxexpr.ops.registry import TEXT_CONSTANTS
from ptxexpr.util.strided import Array

# The table has a row of float64 for each id, and then one for the end of the array.
(
    _OPCODE,  # or one of the kinds below
    _ARITY,
    _VALUE,
    _IS_GIVEN,  # whether the caller's `values` replace that
    _COLUMNS,  # how many the data must have for it
    _EXPANDED_SIZE,
) = range(6)
_SKIP, _END, _UNUSABLE = -1, -2, -3
_MAX_IDS, _MAX_BYTE = 1_000_000, 255


class Tokens(NamedTuple):
    """Holds a decoder's vocabulary, and its special tokens."""

    vocabulary: tuple[str | None, ...]
    end: str | None
    skip: tuple[str, ...]
    placeholder: str | None
    has_values: bool

    @staticmethod
    def of(
        vocabulary: Any, end: Any, skip: Any, placeholder: str | None, has_values: bool
    ) -> "Tokens":
        """Check the types of `Population.from_tokens`'s arguments."""
        if isinstance(vocabulary, Mapping):
            vocabulary = _by_id(vocabulary)
        if isinstance(vocabulary, str | Set) or not isinstance(vocabulary, Iterable):
            raise InputTypeError("vocabulary must be a list of tokens, or map them to their ids")
        if isinstance(skip, str) or not isinstance(skip, Iterable):
            raise InputTypeError("skip must be a list of tokens")
        tokens = Tokens(tuple(vocabulary), end, tuple(skip), placeholder, has_values)
        for kind in set(map(type, (*tokens.vocabulary, end, *tokens.skip))):
            if not issubclass(kind, str | None):
                raise InputTypeError(f"a token is a string, not a {kind.__name__}")
        if has_values and placeholder is None:
            raise OptionError("values are those of the placeholder, so name it with placeholder=")
        return tokens


def _by_id(ids: Mapping[Any, Any]) -> list[Any]:
    """List the tokens in order, with None for an id that has none."""
    if not all(isinstance(i, int | np.integer) and 0 <= i < _MAX_IDS for i in ids.values()):
        raise InputTypeError(f"vocabulary must map tokens to ids from 0 to {_MAX_IDS - 1:,}")
    tokens = {index: token for token, index in ids.items()}
    if len(tokens) < len(ids):
        raise OptionError("vocabulary gives two tokens the same id")
    return [tokens.get(index) for index in range(max(tokens, default=-1) + 1)]


@functools.lru_cache(maxsize=64)
def rules_for(tokens: Tokens, dialect: Vocabulary, variables: tuple[str, ...] | None) -> Rules:
    """Say what each id means."""
    special: dict[str | None, tuple[int, float]] = {None: (_UNUSABLE, 0)}
    roles = [("end", tokens.end, _END), ("placeholder", tokens.placeholder, NUMBER)]
    for keyword, token, code in [*roles, *(("skip", token, _SKIP) for token in tokens.skip)]:
        if token is None or (code == _SKIP and token == tokens.end):  # as one token may pad too
            continue
        if token not in tokens.vocabulary:
            advice = did_you_mean(token, filter(None, tokens.vocabulary))
            raise OptionError(f"{keyword} has {token!r}, which is not in the vocabulary{advice}")
        if special.setdefault(token, (code, 1))[0] != code or token in (variables or ()):
            raise OptionError(f"{keyword} has {token!r}, which already has another meaning")

    macros = macros_of(dialect)
    columns = None if variables is None else {name: i for i, name in enumerate(variables)}
    arity, sizes = arities(macros), expanded_sizes(dialect)
    table = np.zeros((len(tokens.vocabulary) + 1, _EXPANDED_SIZE + 1))
    table[-1, _OPCODE] = _END if tokens.end is None else _UNUSABLE
    for row, token in zip(table[:-1], tokens.vocabulary, strict=True):
        code, value = special.get(token) or _meaning(str(token), dialect, columns)
        row[_OPCODE] = code
        if code >= 0:
            is_given = tokens.has_values and token == tokens.placeholder
            needed = value + 1 if code == VARIABLE else 0
            row[_ARITY:] = arity[code], value, is_given, needed, sizes[code]
    operators = frozenset(table[table[:, _ARITY] > 0, _OPCODE].astype(int).tolist())
    return Rules(read_only(table), MAX_COLUMNS, Grammar.of(operators, macros))


def _meaning(token: str, dialect: Vocabulary, columns: dict[str, int] | None) -> tuple[int, float]:
    """Return the opcode and the value of a column, an operator or a number."""
    column = dialect.column_index(token) if columns is None else columns.get(token)
    if column is not None and column < MAX_COLUMNS:
        return VARIABLE, column
    if token in INFIXES:
        return operator_code(token, dialect), 0
    if function := dialect.function(token):
        return function.code, 0
    source = parse([token], dialect)
    [[(code, _, value), *others]] = source.program.formulas()
    if not (source.errors or others or code == VARIABLE):
        if code == NAMED_CONSTANT:
            return LITERAL, TEXT_CONSTANTS[source.program.variables[0]]
        return code, value
    raise FormulaError(
        f"the token {token!r} is no operator, column or number"
        f"{unknown_function_hint(token, dialect)}\nName it in variables, end, skip or placeholder, "
        "or put None in its place to make any sequence that has it a bad member"
    )


def check_shapes(ids: Array, values: Array, _: Array) -> None:
    if len(ids.shape) != 2:
        raise FormulaError(f"ids must have the shape (formulas, max_len), not {ids.shape}")
    if values.shape != ids.shape:
        raise FormulaError(f"values must have the shape of ids, {ids.shape}, not {values.shape}")
    if 0 not in ids.shape and ids.dtype.kind not in "iu":
        raise InputTypeError(f"ids must hold integers, not {ids.dtype}")


def _check_prefix_order(tree: int, given: Given, out: Trees, report: Any) -> None:
    """Do as `check_prefix.check_tree`, for ids in prefix order."""
    _check(tree, given, out, report, False)


def _check_postfix_order(tree: int, given: Given, out: Trees, report: Any) -> None:
    """Do as `check_prefix.check_tree`, for ids in postfix order."""
    _check(tree, given, out, report, True)


LOOPS = {"prefix": _check_prefix_order, "postfix": _check_postfix_order}


@helper
def _check(tree: int, given: Given, out: Trees, report: Any, is_postfix: bool) -> None:
    size, stop, numbers, details = _read_forwards(tree, given, out, is_postfix)
    if is_postfix:  # noqa: SIM102, as only an `if` is decided at compile time
        if numbers >= 0:
            _copy_backwards(tree, given, out, size, stop)
    check_prefix.describe(out, tree, size, numbers, details, float(tree))
    if len(report):
        report[0, tree], report[1, tree] = size, numbers


@helper
def _read_forwards(tree: int, given: Given, out: Trees, is_postfix: bool) -> Any:
    """Check a sequence, and copy it if it is in prefix order, or else `_measure` it.

    Return its size, the position after its last node, and its `numbers` and `details`.
    """
    ids, values, table = given.codes[tree], given.values[tree], given.table
    out_codes, out_values, count = out.codes[tree], out.values[tree], len(table) - 1
    # `trees` is the sum of 1 - arity, which is 1 for a whole formula in either order.
    size, stop, trees, numbers, columns, expanded = 0, 0, 0, 0, 0.0, 0.0
    last = 0  # the size of the subtree that ends at the last node
    has_ended = table[count, _OPCODE] == _END
    for position in range(given.max_len):
        if not 0 <= ids[position] < count:
            return _failure(check_prefix.BAD_TOKEN, position, ids[position], 0)
        row = table[int(ids[position])]
        code, arity = int(row[_OPCODE]), int(row[_ARITY])
        if code < 0:
            if code == _UNUSABLE:
                return _failure(check_prefix.BAD_TOKEN, position, ids[position], 0)
            if code == _SKIP:
                continue
            has_ended = True
            break
        if size == MAX_NODES:
            return _failure(check_prefix.TOO_LARGE, 0, 0, 0)
        if is_postfix:
            if arity > trees:
                return _failure(check_prefix.EARLY_OPERATOR, position, arity, trees)
            last = _measure(out_values, size, out_codes, trees, arity, last)
        elif trees == 1:
            return _failure(check_prefix.TRAILING_TOKENS, position, 0, 0)
        else:
            out_codes[size], out_values[size] = code, _value(row, values[position])
        size, stop, trees = size + 1, position + 1, trees + 1 - arity
        numbers, columns = numbers + (code == NUMBER), max(columns, row[_COLUMNS])
        expanded += row[_EXPANDED_SIZE]
    if not (has_ended and size):
        return _failure(check_prefix.NO_NODES if has_ended else check_prefix.NO_END, 0, 0, 0)
    if trees != 1:
        error = check_prefix.SEVERAL_TREES if is_postfix else check_prefix.INCOMPLETE
        return _failure(error, size, trees, 0)
    if expanded > MAX_NODES:
        return _failure(check_prefix.TOO_LARGE_EXPANDED, 0, 0, 0)
    return size, stop, numbers, (columns, 0.0, 0.0)


@helper
def _failure(error: int, first: int, second: int, third: int) -> Any:
    return 1, 0, error, (float(first), float(second), float(third))


@helper
def _value(row: Any, given: float) -> float:
    return float(given) if row[_IS_GIVEN] else float(row[_VALUE])


@helper
def _measure(notes: Any, node: int, stack: Any, height: int, arity: int, last: int) -> int:
    """Note what `_copy_backwards` needs of a node in postfix order; return its subtree's size.

    An operator's note is that size. A leaf's is 1 less the count of operators whose subtrees start
    at it. Neither loop branches on a node's kind, as kinds are random. `stack` has the sizes of the
    `height` finished subtrees, up to a byte's limit, and is far quicker to follow than the notes.
    """
    stack[height] = 0  # so that the first node reads no uninitialised byte
    second = int(stack[max(height - 2, 0)]) * (arity >> 1)
    if second == _MAX_BYTE:
        second = int(notes[node - 1 - last])
    size = 1 + last * min(arity, 1) + second
    if arity > 2:
        size += max(int(notes[node - size]), 1)
    notes[node], stack[height - arity] = size, min(size, _MAX_BYTE)
    notes[node + 1 - size] -= min(arity, 1)
    return size


@helper
def _copy_backwards(tree: int, given: Given, out: Trees, size: int, stop: int) -> None:
    """Write a whole formula that is in postfix order in prefix order, over its notes.

    A node's place is its depth plus the place in postfix order at which its subtree starts. So a
    leaf only moves right, over notes that have been read, and an operator needs no value.
    """
    codes, values, node, depth = out.codes[tree], out.values[tree], size, 0
    ids, given_values = given.codes[tree], given.values[tree]
    for position in range(stop - 1, -1, -1):
        row = given.table[int(ids[position])]
        if row[_OPCODE] != _SKIP:
            node -= 1
            note = int(values[node])
            place = depth + node + 1 - max(note, 1)
            codes[place] = int(row[_OPCODE])
            values[max(place, node)] = _value(row, given_values[position])
            depth += min(note, 2) - 1
