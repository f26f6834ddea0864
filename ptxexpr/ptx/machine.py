"""The abstract machine over the PTX builder, for a thread that works on several rows at once."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ptxexpr.ir.program import CODE, LITERAL, NUMBER, OUTPUT, PARAMETER, VARIABLE, Node, Program
from ptxexpr.ops.approximations import Instruction
from ptxexpr.ops.double_double import Body, LoopMachine
from ptxexpr.ops.machine import FLOAT64, BitPrimitive, Format, Primitive, Real
from ptxexpr.ops.registry import ALL_OPS
from ptxexpr.passes.simplify import expanded_power
from ptxexpr.ptx.builder import Builder
from ptxexpr.ptx.types import F32, TYPES, U32, U64, Value, immediate

# A value for each of the thread's rows, or a single one that serves them all.
Lanes: TypeAlias = tuple[Value, ...]
_WHOLE_POWER = CODE["whole_power"]


class PtxMachine(LoopMachine[Lanes]):
    """Emits each primitive once for each of a thread's rows."""

    def __init__(self, k: Builder, fmt: Format, fast: bool = False) -> None:
        self.format = fmt
        self.fast = fast
        self.real = TYPES[fmt.dtype]
        self.word = U32 if self.real is F32 else U64  # the integer of the same width
        self._k = k
        self._primitives: dict[Primitive, Callable[..., Value]] = {
            "add": k.add,
            "sub": k.sub,
            "mul": k.mul,
            "div": k.div,
            "fma": k.mad,
            "neg": k.neg,
            "abs": k.abs,
            "sqrt": k.sqrt,
            "floor": k.floor,
            "ceil": k.ceil,
            "copysign": k.copysign,
            "lt": partial(k.compare, "lt"),
            "le": partial(k.compare, "le"),
            "eq": partial(k.compare, "eq"),
            "ne": partial(k.compare, "ne"),
            "and": partial(k.logic, "and"),
            "or": partial(k.logic, "or"),
            "xor": partial(k.logic, "xor"),
            "not": partial(k.logic, "not"),
            "where": k.select,
        }
        self._bit_primitives: dict[BitPrimitive, Callable[..., Value]] = {
            "to_bits": partial(k.bitcast, self.word),
            "to_real": partial(k.bitcast, self.real),
            "add": k.add,
            "sub": k.sub,
            "and": partial(k.logic, "and"),
            "xor": partial(k.logic, "xor"),
            "shl": lambda x, count: k.shift("shl", x, int(count.text)),
            "shr": lambda x, count: k.shift("shr", x, int(count.text)),
            "test": lambda x, mask: k.compare("ne", k.logic("and", x, mask), 0),
        }

    def constant(self, value: float) -> Lanes:
        return (immediate(self.real, value),)

    def integer(self, value: int) -> Lanes:
        return (immediate(self.word, value),)

    def primitive(self, name: Primitive, *operands: Lanes) -> Lanes:
        return _map_lanes(self._primitives[name], *operands)

    def bit_primitive(self, name: BitPrimitive, *operands: Lanes) -> Lanes:
        return _map_lanes(self._bit_primitives[name], *operands)

    def library(self, name: str, *operands: Lanes) -> Lanes:
        return _map_lanes(partial(self._k.call, name), *operands)

    def slow_path(self, flag: Lanes, rare: Callable[[], Lanes], usual: Lanes) -> Lanes:
        k = self._k
        result = _map_lanes(k.variable, usual)
        with k.when(self._any(flag)):
            self.assign(result, _map_lanes(k.select, flag, rare(), usual))
        return result

    def in_float64(self, function: Callable[..., Real], *operands: Lanes) -> Lanes:
        k, wide = self._k, PtxMachine(self._k, FLOAT64)

        def one_row(*row: Value) -> Value:
            return k.cvt(self.real, *wide.run(function, *((k.cvt(wide.real, x),) for x in row)))

        return _map_lanes(one_row, *operands)

    def repeat(
        self,
        condition: Callable[[Sequence[Lanes]], Lanes],
        step: Body[Lanes],
        state: Sequence[Lanes],
    ) -> Sequence[Lanes]:
        """Emit a loop for one row, which the threads of a warp may leave at different times."""
        k = self._k
        variables = [k.variable(x) for (x,) in state]
        lanes = [(x,) for x in variables]
        with k.block(repeat=True) as leave:
            with k.when(k.logic("not", *condition(lanes))):
                leave()
            # The copies let a step return another of its own variables.
            self._assign_all(variables, [(k.variable(x),) for (x,) in step(lanes)])
        return lanes

    def approximate(self, name: Instruction, x: Lanes) -> Lanes:
        return _map_lanes(partial(self._k.approximate, name), x)

    def operate(self, code: int, *operands: Lanes) -> Lanes:
        """Emit the operator with this code, in its fast form if that was asked for."""
        op = ALL_OPS[code]
        return self.run(op.fast if self.fast and op.fast else op.lower, *operands)

    def formula(
        self,
        program: Program,
        nodes: Sequence[Node],
        column: Callable[[int], Lanes],
        parameter: Callable[[int], Value],
        output: Callable[[int, Lanes], None] | None = None,
    ) -> Lanes:
        """Emit a formula as straight-line code.

        `column` and `parameter` load a leaf by index, and `output` stores an OUTPUT by index.
        """
        values: list[Lanes] = []
        for index, node in enumerate(nodes):
            code, operands, value = node
            self._k.comment(f"%{index} = {program.describe(node)}")
            if code in (LITERAL, NUMBER):
                values.append(self.constant(value))
            elif code == PARAMETER:
                values.append((parameter(int(value)),))
            elif code == VARIABLE:
                values.append(column(int(value)))
            elif code == OUTPUT and output:
                values.append(values[operands[0]])
                output(int(value), values[-1])
            elif code == _WHOLE_POWER:  # whose exponent is a literal
                power, base = expanded_power(nodes[operands[1]][2]), values[operands[0]]
                [body] = power.formulas()
                values.append(self.formula(power, body, [base].__getitem__, parameter))
            elif self.fast and ALL_OPS[code].fast:
                # ptxas would fold or fuse approximations, which the interpreter runs one by one.
                hidden = (_map_lanes(self._k.opaque, values[i]) for i in operands)
                values.append(_map_lanes(self._k.opaque, self.operate(code, *hidden)))
            else:
                values.append(self.operate(code, *(values[i] for i in operands)))
        return values[-1]

    def assign(self, variables: Lanes, value: Lanes) -> None:
        for variable, lane in zip(variables, broadcast(value, len(variables)), strict=True):
            self._k.assign(variable, lane)

    def convert(self, element: Value, storage: np.dtype[Any]) -> Value:
        """Convert a column's element to a real. As in NumPy, a boolean is 1 for any byte but 0."""
        k = self._k
        value = k.cvt(self.real, element)
        if storage.kind != "b":
            return value
        return k.select(
            k.compare("ne", value, immediate(self.real, 0)), immediate(self.real, 1), value
        )

    def _assign_all(self, variables: Sequence[Value], values: Sequence[Lanes]) -> None:
        for variable, (value,) in zip(variables, values, strict=True):
            self._k.assign(variable, value)

    def _any(self, flags: Sequence[Value]) -> Value:
        return functools.reduce(partial(self._k.logic, "or"), flags)


class OptimisticMachine(PtxMachine):
    """Omits the slow paths, and sets the predicate `needs_slow_path` if a row needed one.

    Their calls would double the kernel's registers, even for the rows that never make them.
    """

    def __init__(self, k: Builder, fmt: Format, fast: bool) -> None:
        super().__init__(k, fmt, fast)
        self.needs_slow_path: Value | None = None

    def slow_path(self, flag: Lanes, rare: Callable[[], Lanes], usual: Lanes) -> Lanes:
        self.require_slow_path(flag)
        return usual

    def in_float64(self, function: Callable[..., Real], *operands: Lanes) -> Lanes:
        """Leave every row to the slow path, which has one copy of the code for all of them."""
        self.require_slow_path(self.primitive("eq", self.constant(0), self.constant(0)))
        return self.constant(0)

    def require_slow_path(self, flag: Lanes) -> None:
        """Set `needs_slow_path` if the flag holds for any of the thread's rows."""
        self.needs_slow_path = self._any(
            flag if self.needs_slow_path is None else (self.needs_slow_path, *flag)
        )


def broadcast(value: Lanes, lanes: int) -> Lanes:
    """Repeat a value that serves all rows, so that there is one for each of `lanes` rows."""
    return value * lanes if len(value) == 1 else value


def _map_lanes(instruction: Callable[..., Value], *operands: Lanes) -> Lanes:
    lanes = max(map(len, operands))
    return tuple(map(instruction, *(broadcast(operand, lanes) for operand in operands)))
