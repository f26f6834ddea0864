"""`Grammar`, which makes and breeds trees of some operators over some columns."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ptxexpr import Population, options
from ptxexpr.api.dialect import DialectLike, check_dialect
from ptxexpr.backends.forests import table_on
from ptxexpr.errors import DataError, InputTypeError, OptionError, did_you_mean
from ptxexpr.frontend.check_prefix import ARITY, FIXED_CODE, MAX_COLUMNS, OPCODE, rules_for
from ptxexpr.ir.program import CODE
from ptxexpr.search import variation
from ptxexpr.search.arrays import Block, Trees, block, labelled
from ptxexpr.search.draws import Seed, key_for
from ptxexpr.search.variation import KINDS, MAX_ARITY, Matings, Symbols
from ptxexpr.util.scalars import is_real, to_float

_MUTATIONS = {"subtree": 2, "insert": 4, "delete": 1.5, "point": 2, "constant": 0.5}
_ALL_KINDS = _MUTATIONS | {"crossover": 6}
_MAX_OPERATORS, _MAX_SIZE = 127, 10_000  # so that codes fit in int8, and a thread's work is brief
_NO_INDICES = np.empty(0, np.int64)
_GROWING, _BREEDING = range(2)  # the purposes of keys
_STEPS_PER_NODE = 8


class Grammar:
    """Make, cross and mutate trees. Each method runs where its arrays are, and never waits.

    Args:
        operators: Their names, as for `Population.from_prefix`; or a mapping from names to the
            odds with which each is drawn. A new power's exponent is a number, mostly a fixed 2.
        variables: The number of columns, or their names.
        max_size: The most nodes in a tree, which is the width of the arrays.
        constants: The share of new leaves that are numbers.
        dialect: Whose operators those are.
    """

    def __init__(
        self,
        operators: Iterable[str] | Mapping[str, float],
        variables: int | Iterable[Any],
        *,
        max_size: int = 30,
        constants: float = 0.25,
        dialect: DialectLike = None,
    ) -> None:
        self.operators = options.check_names(operators, "operators") or ()
        if not 0 < len(self.operators) <= _MAX_OPERATORS:
            raise OptionError(f"there must be from 1 to {_MAX_OPERATORS} operators")
        if isinstance(variables, Iterable):
            self.variables = options.check_names(variables, "variables")
            self.columns = len(self.variables or ())
        else:
            self.variables, self.columns = None, options.check_count(variables, "variables")
        if not 0 < self.columns <= MAX_COLUMNS:
            raise OptionError(f"there must be from 1 to {MAX_COLUMNS:,} variables")
        if not 0 < options.check_count(max_size, "max_size") <= _MAX_SIZE:
            raise OptionError(f"max_size must be from 1 to {_MAX_SIZE:,}, not {max_size}")
        if not (is_real(constants) and 0 <= to_float(constants) <= 1):
            raise OptionError(f"constants must be a share from 0 to 1, not {constants!r}")
        self.max_size, self.dialect = int(max_size), dialect

        table = rules_for(self.operators, check_dialect(dialect), None).table
        self._opcodes: list[int] = table[-FIXED_CODE:, OPCODE].tolist()
        arities = np.ascontiguousarray(table[:, ARITY])
        given = operators if isinstance(operators, Mapping) else dict.fromkeys(self.operators, 1)
        by_arity = arities[-FIXED_CODE:] == np.arange(1, MAX_ARITY + 1)[:, None]
        odds = (by_arity * _check_odds(given, "operators")).cumsum(axis=1)
        power = self._opcodes.index(CODE["pow"]) if CODE["pow"] in self._opcodes else FIXED_CODE
        self._symbols = Symbols(
            arities, odds, power, self.columns, to_float(constants), self.max_size
        )

    def __repr__(self) -> str:
        return f"<Grammar of {', '.join(self.operators)} over {self.columns:,} column(s)>"

    def random(
        self,
        count: int,
        *,
        sizes: tuple[int, int] | None = None,
        seed: Seed = None,
        dtype: DTypeLike = "float64",
        device: str | None = None,
        stream: object = None,
    ) -> Trees:
        """Make random trees, on the host unless `device` or `stream` names a GPU.

        Args:
            sizes: The least and the most nodes to aim at, by default 1 and half of `max_size`. A
                tree is shorter than its aim if the operators' arities cannot add up to that.
            dtype: That of the values.
        """
        count, fmt = (
            options.check_count(count, "count"),
            options.check_dtype(options.to_dtype(dtype)),
        )
        assert fmt
        sizes = (1, max(self.max_size // 2, 1)) if sizes is None else sizes
        if not (isinstance(sizes, tuple | list) and len(sizes) == 2):
            raise InputTypeError(f"sizes must be (least, most), not {sizes!r}")
        least, most = (options.check_count(size, "sizes") for size in sizes)
        if not 1 <= least <= most <= self.max_size:
            raise OptionError(f"sizes must ascend from 1 to at most max_size, not be {sizes}")
        with block({}, stream, device) as call:
            arguments = self._on(call), (least, most), key_for(seed, _GROWING)
            return self._make(call, variation.grow_one, count, fmt.dtype, arguments)

    def crossover(
        self,
        trees: Trees,
        parents: object,
        mates: object,
        *,
        seed: Seed = None,
        stream: object = None,
    ) -> Trees:
        """Replace a subtree of each of `trees[parents]` by one of its mate's that fits."""
        return self.breed(trees, parents, mates, odds={"crossover": 1}, seed=seed, stream=stream)

    def mutate(
        self,
        trees: Trees,
        parents: object,
        *,
        odds: Mapping[str, float] | None = None,
        seed: Seed = None,
        stream: object = None,
    ) -> Trees:
        """Make one mutation in each of `trees[parents]`. `odds` are as for `breed`."""
        if (
            isinstance(odds := _MUTATIONS if odds is None else odds, Mapping)
            and "crossover" in odds
        ):
            raise OptionError("crossover needs mates, so call breed")
        return self.breed(trees, parents, parents, odds=odds, seed=seed, stream=stream)

    def breed(
        self,
        trees: Trees,
        parents: object,
        mates: object,
        *,
        odds: Mapping[str, float] | None = None,
        elite: object = None,
        seed: Seed = None,
        stream: object = None,
    ) -> Trees:
        """Make a child of each parent, by crossover with its mate or by a mutation.

        Args:
            trees: Arrays that are `max_size` wide.
            parents, mates: Indices of trees, one for each child.
            odds: Those of each kind of change. "crossover"; "subtree" replaces one by a random
                one; "insert" makes one an operand of a new operator; "delete" replaces one by a
                part of it; "point" replaces a node; "constant" moves one; "copy" changes nothing.
            elite: Indices of trees that take the first children's places unchanged, as
                `pareto_front` gives them. A negative one leaves its child alone.
        """
        running = _running_odds(_ALL_KINDS if odds is None else odds)
        indices = {"elite": _NO_INDICES if elite is None else elite, "parents": parents}
        with block(labelled(trees) | indices | {"mates": mates}, stream) as call:
            given, labels = call.trees(), ("elite", "parents", "mates")
            matings = Matings._make([*map(call.indices, labels), table_on(running, call.backend)])
            kept, count, mated = (call.shape(label, 1)[0] for label in labels)
            if mated != count or kept > count:
                raise DataError(f"there are {count} parents, {mated} mates and an elite of {kept}")
            if (width := given.codes.shape[1]) != self.max_size:
                raise DataError(f"the trees' arrays are {width} wide, and max_size {self.max_size}")
            arguments = given, matings, self._on(call), key_for(seed, _BREEDING)
            dtype = np.float32 if given.values.dtype == np.float32 else np.float64
            record = call.backend.fault_record()
            return self._make(call, variation.breed_one, count, dtype, arguments, record)

    def read(self, trees: Trees, *, stream: object = None) -> Population:
        """Return the trees as a `Population` under parameters="constants" and errors="nan".

        Its members give their arrays where the trees are.
        """
        codes, values, lengths = labelled(trees).values()
        device = getattr(codes, "device", None)
        return Population.from_prefix(
            codes,
            values,
            lengths,
            self.operators,
            variables=self.variables,
            parameters="constants",
            dialect=self.dialect,
            errors="nan",
            device=device if isinstance(device, str) and device != "cpu" else None,
            stream=stream,
        )

    def _on(self, call: Block) -> Symbols:
        arities, odds, *rest = self._symbols
        return Symbols._make([table_on(arities, call.backend), table_on(odds, call.backend), *rest])

    def _make(
        self, call: Block, loop: Any, count: int, dtype: DTypeLike, inputs: Any, *rest: object
    ) -> Trees:
        shape = count, self.max_size
        out = Trees(call.empty("i1", *shape), call.empty(dtype, *shape), call.empty("i4", count))
        call.run(loop, count, _STEPS_PER_NODE * self.max_size, *inputs, out, *rest)
        return Trees(*map(call.give, out))


def _running_odds(odds: Mapping[str, float]) -> NDArray[np.float64]:
    if not isinstance(odds, Mapping):
        raise InputTypeError(f"odds must map kinds of change to numbers, not be {odds!r}")
    for kind in odds.keys() - KINDS:
        hint = did_you_mean(str(kind), KINDS)
        raise OptionError(f"odds names {kind!r}, which is none of {', '.join(KINDS)}{hint}")
    return np.cumsum(_check_odds({kind: odds.get(kind, 0) for kind in KINDS}, "odds"))


def _check_odds(odds: Mapping[str, float], label: str) -> list[float]:
    numbers = [to_float(each) if is_real(each) else math.nan for each in odds.values()]
    if not (0 < sum(numbers) < math.inf and min(numbers) >= 0):
        raise OptionError(f"the numbers in {label} must be finite, 0 or more, and not all 0")
    return numbers
