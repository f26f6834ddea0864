"""Folds constants, shares equal subexpressions and puts the nodes in evaluation order.

A formula is evaluated as written, so an identity is used only if it holds for every input, NaN,
the infinities and both zeros included: x*1 is x, but x + 0, x*0 and x - x all stay.
"""

import math
from collections.abc import Sequence

from ptxexpr.ir import CODE, LITERAL, Node, Program
from ptxexpr.ops.machine import Machine, Primitive
from ptxexpr.ops.powers import SHORT_EXPONENTS, can_multiply_out, multiply_out
from ptxexpr.ops.table import OPS
from ptxexpr.passes.fold import fold
from ptxexpr.passes.schedule import schedule

_COMMUTATIVE = {CODE["add"], CODE["mul"]}
_LOGARITHMS = {2.0: "log2", 10.0: "log10"}
# A power can become a hundred nodes. Once a formula is this large, the long ones call pow.
_MOST_NODES_TO_EXPAND = 200_000


def simplify(program: Program) -> Program:
    formulas = [_simplify(nodes) for nodes in program.formulas()]
    return Program.of(formulas, program.variables, program.parameters)


def _simplify(nodes: Sequence[Node]) -> list[Node]:
    graph = _Graph()
    moved: list[int] = []
    for code, operands, value in nodes:
        if operands:
            moved.append(graph.apply(code, tuple([moved[operand] for operand in operands])))
        else:
            moved.append(graph.leaf(code, value))
    return schedule(graph.nodes, root=moved[-1])


class _Graph(Machine[int]):
    """Nodes without duplicates. As a machine, it writes the IR for code such as `multiply_out`."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: dict[object, int] = {}
        self._literals: dict[int, float] = {}

    def constant(self, value: float) -> int:
        return self.leaf(LITERAL, float(value))

    def primitive(self, name: Primitive, *operands: int) -> int:
        return self.library(name, *operands)

    def library(self, name: str, *operands: int) -> int:
        return self.apply(CODE[name], operands)

    def leaf(self, code: int, value: float) -> int:
        # As text, 0.0 and -0.0 differ and NaN equals itself.
        node = self._share((code, value.hex()), (code, (), value))
        if code == LITERAL:
            self._literals[node] = value
        return node

    def apply(self, code: int, operands: tuple[int, ...]) -> int:
        key = (
            code,
            (operands[::-1] if code in _COMMUTATIVE and operands[0] > operands[1] else operands),
        )
        if key in self._known:
            return self._known[key]
        node = self._rewrite(OPS[code].name, operands)
        if node is None:
            values = [self._literals[operand] for operand in operands if operand in self._literals]
            if len(values) < len(operands):
                return self._share(key, (code, operands, 0.0))
            node = self.constant(fold(OPS[code], values))
        self._known[key] = node
        return node

    def _share(self, key: object, node: Node) -> int:
        index = self._known.setdefault(key, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def _rewrite(self, name: str, operands: tuple[int, ...]) -> int | None:
        """A cheaper or more accurate node for an operation, if there is one."""
        a, b = operands[0], operands[-1]
        left, right = self._literals.get(a), self._literals.get(b)
        match name:
            case "re":
                return a
            case "neg":
                return self._negated(a)
            case "add" if (negated := self._negated(b)) is not None:
                return self.primitive("sub", a, negated)
            case "add" if (negated := self._negated(a)) is not None:
                return self.primitive("sub", b, negated)
            case "mul" if left in (1, -1):
                return b if left == 1 else self.primitive("neg", b)
            case "mul" if right in (1, -1):
                return a if right == 1 else self.primitive("neg", a)
            case "div" if right is not None and _has_exact_reciprocal(right):
                return self.primitive("mul", a, self.constant(1 / right))
            case "pow":
                return self._power(a, b)
            case "logbase" if right in _LOGARITHMS:
                return self.library(_LOGARITHMS[right], a)
            case "logbase":  # so that the logarithm of a constant folds
                return self.primitive("div", self.library("log", a), self.library("log", b))
            case "where" if left is not None:
                return operands[1] if left != 0 else operands[2]
        return None

    def _power(self, base: int, exponent: int) -> int | None:
        left, right = self._literals.get(base), self._literals.get(exponent)
        if left == math.e:  # as a power of the rounded constant, E**x would be x/2 ULP off
            return self.library("exp", exponent)
        if right == 0:
            return self.constant(1)
        if right is None or not can_multiply_out(right) or (left and math.isfinite(left)):
            return None
        if right not in SHORT_EXPONENTS and len(self.nodes) > _MOST_NODES_TO_EXPAND:
            return None
        return self.run(lambda x: multiply_out(x, right), base)

    def _negated(self, node: int) -> int | None:
        """x, if `node` is -x."""
        code, operands, _ = self.nodes[node]
        return operands[0] if code == CODE["neg"] else None


def _has_exact_reciprocal(value: float) -> bool:
    """Whether this is a power of two that float32 holds along with its reciprocal."""
    fraction, exponent = math.frexp(abs(value))
    return fraction == 0.5 and abs(exponent) < 126
