"""The translator's builder for the host, which writes one function as LLVM IR text.

Variables are stack slots, which LLVM promotes to registers. Pointers are written with their
element types, which old and new versions of LLVM both read.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.jit.builder import Array, Binary, Comparison, Jump, Type, Unary, Value

INT64 = np.dtype(np.int64)
_TYPES = {Type.BOOL: "i1", Type.INT64: "i64", Type.FLOAT32: "float", Type.FLOAT64: "double"}
_INTEGER_OPCODES = {"shr": "ashr"}  # the others have the translator's names
_INTEGER_TESTS = {"lt": "slt", "le": "sle", "eq": "eq", "ne": "ne"}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_CONVERSIONS = {
    ("i64", "double"): "sitofp",
    ("i64", "float"): "sitofp",
    ("double", "i64"): "fptosi",
    ("float", "double"): "fpext",
    ("double", "float"): "fptrunc",
}


class _Operand(NamedTuple):
    type: str
    text: str
    in_memory: bool = False  # whether `text` points to the value, which is loaded at each use


def _element_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "f":
        return {4: "float", 8: "double"}[dtype.itemsize]
    return f"i{8 * dtype.itemsize}"


class LlvmBuilder:
    """Writes `void entry(int64 *frame, int64 first, int64 second)`. Strides count elements."""

    integer = Type.INT64

    def __init__(self) -> None:
        self._globals: dict[str, None] = {}  # an ordered set
        self._tables: dict[bytes, str] = {}
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._names = count()
        self.frame = Array(Value(Type.ADDRESS, _Operand("i64*", "%frame")), INT64)
        self.first = Value(Type.INT64, _Operand("i64", "%first"))
        self.second = Value(Type.INT64, _Operand("i64", "%second"))

    def finish(self) -> str:
        """Return the module's text."""
        head = "define void @entry(i64* noalias %frame, i64 %first, i64 %second) nounwind {"
        return "\n".join([*self._globals, head, *self._slots, *self._lines, "ret void", "}"])

    def comment(self, text: str) -> None:
        self._lines.append(f"; {text}")

    # Arithmetic

    def constant(self, of: Type, number: float) -> Value:
        if of in (Type.FLOAT32, Type.FLOAT64):
            return Value(of, _Operand(_TYPES[of], f"0x{struct.pack('>d', number).hex()}"))
        return Value(of, _Operand(_TYPES[of], str(int(number))))

    def unary(self, name: Unary, x: Value) -> Value:
        if name == "not":
            return self._define(Type.BOOL, f"xor {self._typed(x)}, true")
        if name == "neg":
            return self._define(x.type, f"fneg {self._typed(x)}")
        symbol = {"abs": "llvm.fabs.f64", "sqrt": "llvm.sqrt.f64"}[name]
        result = self.call(symbol, [x], np.dtype(np.float64))
        assert result
        return result

    def binary(self, name: Binary, a: Value, b: Value) -> Value:
        if name in ("floordiv", "mod"):
            return self._divmod(a, b)[name == "mod"]
        opcode = f"f{name}" if a.type is Type.FLOAT64 else _INTEGER_OPCODES.get(name, name)
        return self._instruction(opcode, a, b)

    def _divmod(self, a: Value, b: Value) -> tuple[Value, Value]:
        """Round the quotient down, as Python does. LLVM rounds it towards zero."""
        constant = partial(self.constant, Type.INT64)
        if b.handle.text.isdecimal() and (divisor := int(b.handle.text)).bit_count() == 1:
            shift, mask = constant(divisor.bit_length() - 1), constant(divisor - 1)
            return self.binary("shr", a, shift), self.binary("and", a, mask)
        quotient, rest = self._instruction("sdiv", a, b), self._instruction("srem", a, b)
        signs_differ = self.compare("lt", self.binary("xor", rest, b), constant(0))
        too_large = self.binary("and", signs_differ, self.compare("ne", rest, constant(0)))
        return (
            self.select(too_large, self.binary("sub", quotient, constant(1)), quotient),
            self.select(too_large, self.binary("add", rest, b), rest),
        )

    def compare(self, name: Comparison, a: Value, b: Value) -> Value:
        whole = a.type is Type.INT64
        test = f"icmp {_INTEGER_TESTS[name]}" if whole else f"fcmp {_FLOAT_TESTS[name]}"
        return self._define(Type.BOOL, f"{test} {self._typed(a)}, {self._use(b)}")

    def select(self, flag: Value, yes: Value, no: Value) -> Value:
        return self._define(yes.type, f"select {', '.join(map(self._typed, (flag, yes, no)))}")

    def convert(self, to: Type, x: Value) -> Value:
        if x.type is to:
            return x
        opcode = _CONVERSIONS[x.handle.type, _TYPES[to]]
        result = self._define(to, f"{opcode} {self._typed(x)} to {_TYPES[to]}")
        # A float that is out of range must give some integer, and not poison.
        return self._define(to, f"freeze {self._typed(result)}") if opcode == "fptosi" else result

    # Memory

    def argument(self, word: int, of: Type | np.dtype[Any]) -> Value:
        """Return a word of the frame: a number, or the address of an array of this dtype.

        It is loaded at each use. Holding them all in registers would only spill them again.
        """
        address = self.offset(self.frame, self.constant(Type.INT64, word))
        kind, name = (
            (of, _TYPES[of]) if isinstance(of, Type) else (Type.ADDRESS, f"{_element_type(of)}*")
        )
        slot = self._emit(f"bitcast {self._typed(address)} to {name}*")
        return Value(kind, _Operand(name, slot, in_memory=True))

    def pointer(self, address: Value, dtype: np.dtype[Any]) -> Array:
        """Return the array that starts at an integer address."""
        name = f"{_element_type(dtype)}*"
        text = self._emit(f"inttoptr {self._typed(address)} to {name}")
        return Array(Value(Type.ADDRESS, _Operand(name, text)), dtype)

    def address(self, array: Array) -> Value:
        """Return an array's address as an integer."""
        return self._define(Type.INT64, f"ptrtoint {self._typed(array.address)} to i64")

    def offset(self, array: Array, index: Value) -> Value:
        if array.strides:
            index = self.binary("mul", index, array.strides[0])
        element, base = _element_type(array.dtype), self._typed(array.address)
        text = self._emit(f"getelementptr {element}, {base}, {self._typed(index)}")
        return Value(Type.ADDRESS, _Operand(f"{element}*", text))

    def load(self, array: Array) -> Value:
        text = self._emit(f"load {_element_type(array.dtype)}, {self._typed(array.address)}")
        return self._widen(text, array.dtype)

    def store(self, array: Array, x: Value) -> None:
        self._lines.append(f"store {self._narrow(x, array.dtype)}, {self._typed(array.address)}")

    def atomic_add(self, array: Array, x: Value) -> Value:
        """Add to the first element atomically, and return its old value."""
        operands = f"{self._typed(array.address)}, {self._narrow(x, array.dtype)}"
        return self._widen(self._emit(f"atomicrmw add {operands} monotonic"), array.dtype)

    def lookup(self, table: bytes, index: Value) -> Value:
        name, of = self._tables.setdefault(table, f"@t{len(self._tables)}"), f"[{len(table)} x i8]"
        data = "".join(f"\\{byte:02X}" for byte in table)
        self._globals[f'{name} = private constant {of} c"{data}"'] = None
        address = self._emit(f"getelementptr {of}, {of}* {name}, i64 0, {self._typed(index)}")
        return self._widen(self._emit(f"load i8, i8* {address}"), np.dtype(np.uint8))

    def _widen(self, text: str, dtype: np.dtype[Any]) -> Value:
        """Convert an element to int64 or float64."""
        to = Type.FLOAT64 if dtype.kind == "f" else Type.INT64
        if dtype.itemsize == 8:
            return Value(to, _Operand(_TYPES[to], text))
        opcode = {"f": "fpext", "i": "sext"}.get(dtype.kind, "zext")
        return self._define(to, f"{opcode} {_element_type(dtype)} {text} to {_TYPES[to]}")

    def _narrow(self, x: Value, dtype: np.dtype[Any]) -> str:
        """Convert a number to an element, and return that as a typed operand."""
        if dtype.kind == "f":
            return self._typed(self.convert(Type(dtype.name), x))
        if dtype.itemsize == 8:
            return self._typed(x)
        element = _element_type(dtype)
        return f"{element} {self._emit(f'trunc {self._typed(x)} to {element}')}"

    # Variables and control flow

    def variable(self, first: Value) -> Value:
        slot = f"%v{next(self._names)}"
        self._slots.append(f"{slot} = alloca {first.handle.type}")
        self.assign(variable := Value(first.type, _Operand(first.handle.type, slot, True)), first)
        return variable

    def snapshot(self, x: Value) -> Value:
        return Value(x.type, _Operand(x.handle.type, self._use(x)))

    def assign(self, variable: Value, x: Value) -> None:
        self._lines.append(f"store {self._typed(x)}, {x.handle.type}* {variable.handle.text}")

    @contextmanager
    def when(self, flag: Value) -> Iterator[None]:
        then, end = self._label(), self._label()
        self._lines += f"br {self._typed(flag)}, label %{then}, label %{end}", f"{then}:"
        yield
        self._jump(end, end)

    @contextmanager
    def block(self, *, repeat: bool = False) -> Iterator[Jump]:
        top, end = self._label(), self._label()
        if repeat:
            self._jump(top, top)
        yield lambda: self._jump(end, self._label())  # what follows it is unreachable
        self._jump(top if repeat else end, end)

    def call(
        self, callee: str | Value, arguments: Sequence[Value], returns: np.dtype[Any] | None
    ) -> Value | None:
        """Call a C function by its symbol or its integer address."""
        result = "void" if returns is None else _element_type(returns)
        parameters = ", ".join(argument.handle.type for argument in arguments)
        if isinstance(callee, str):
            target = f"@{callee}"
            self._globals[f"declare {result} {target}({parameters})"] = None
        else:
            target = self._emit(f"inttoptr {self._typed(callee)} to {result} ({parameters})*")
        instruction = f"call {result} {target}({', '.join(map(self._typed, arguments))})"
        if returns is None:
            self._lines.append(instruction)
            return None
        return self._widen(self._emit(instruction), returns)

    def _jump(self, target: str, following: str) -> None:
        """End the present basic block, and begin another."""
        self._lines += f"br label %{target}", f"{following}:"

    def _label(self) -> str:
        return f"b{next(self._names)}"

    def _use(self, x: Value) -> str:
        of, text, in_memory = x.handle
        return self._emit(f"load {of}, {of}* {text}") if in_memory else str(text)

    def _typed(self, x: Value) -> str:
        return f"{x.handle.type} {self._use(x)}"

    def _instruction(self, opcode: str, a: Value, b: Value) -> Value:
        return self._define(a.type, f"{opcode} {self._typed(a)}, {self._use(b)}")

    def _define(self, of: Type, instruction: str) -> Value:
        return Value(of, _Operand(_TYPES[of], self._emit(instruction)))

    def _emit(self, instruction: str) -> str:
        name = f"%r{next(self._names)}"
        self._lines.append(f"{name} = {instruction}")
        return name
