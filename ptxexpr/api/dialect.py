"""Define `Dialect`, a set of user-defined operators."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from ptxexpr.errors import InputTypeError, OptionError, PtxExprError
from ptxexpr.frontend import macros, serialization
from ptxexpr.frontend.dialects import DIALECTS, PLAIN, Vocabulary
from ptxexpr.util import pickles


class Dialect:
    """Define your own operators for `dialect=`. A dialect is immutable, and affects no other.

    Args:
        operators: Signatures and their formulas, such as {"gauss(x)": "exp(-x^2)"}. A formula is a
            string or a sympy expression over the operands, and may use the operators before it.
            For a sympy Lambda the name alone will do. An operator that has the name of an existing
            one replaces it, also where it is written as a sign.
        base: The dialect to add them to, by its name or as a `Dialect`. By default the plain one.
    """

    def __init__(self, operators: Mapping[str, object], *, base: "DialectLike" = None) -> None:
        if not isinstance(operators, Mapping):
            kind = type(operators).__name__
            raise InputTypeError(f"operators must map signatures to formulas, not be a {kind}")
        self._vocabulary = check_dialect(base)
        for signature, formula in operators.items():
            try:
                self._vocabulary = macros.define(self._vocabulary, signature, formula)
            except PtxExprError as error:
                raise type(error)(f"operator {signature!r}: {error}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dialect) and self._vocabulary == other._vocabulary

    def __hash__(self) -> int:
        return hash(self._vocabulary)

    def __repr__(self) -> str:
        return f"<Dialect: {self._vocabulary}>"

    def __getstate__(self) -> dict[str, Any]:
        return pickles.seal(serialization.dump_dialect(self._vocabulary))

    def __setstate__(self, envelope: dict[str, Any]) -> None:
        with pickles.unsealed(envelope) as state:
            self._vocabulary = serialization.load_dialect(state)


DialectLike: TypeAlias = Dialect | str | None


def check_dialect(dialect: object) -> Vocabulary:
    """Validate a `dialect=` argument, and return its vocabulary."""
    if dialect is None:
        return PLAIN
    if isinstance(dialect, Dialect):
        return dialect._vocabulary
    if isinstance(dialect, str) and dialect in DIALECTS:
        return DIALECTS[dialect]
    names = ", ".join(map(repr, DIALECTS))
    raise OptionError(f"dialect must be one of {names} or a px.Dialect, not {dialect!r}")


def to_public(vocabulary: Vocabulary) -> DialectLike:
    """Return the `dialect=` argument that selects this vocabulary, inverting `check_dialect`."""
    if not vocabulary.custom:
        return None if vocabulary == PLAIN else vocabulary.name
    dialect = Dialect({})
    dialect._vocabulary = vocabulary
    return dialect
