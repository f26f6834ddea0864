"""Typed PTX instructions, one to a method.

An instruction's type suffix and its result's register are derived from its operands, which must
agree, so a wrong width raises `TypeError` here and is never emitted. Floating-point instructions
always spell out `.rn`, which keeps ptxas from fusing them.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, TypeAlias, TypeGuard

from ptxexpr.ptx.types import (
    ADDRESS,
    F32,
    F64,
    POINTER,
    PRED,
    S32,
    S64,
    SPACES,
    U32,
    U64,
    Type,
    Value,
    immediate,
)

Operand: TypeAlias = Value | int
WARP = 32  # threads
_NUMBER = ("integer", "float")


class Instructions:
    """Collects a kernel's instructions, and numbers their virtual registers."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._registers: Counter[Type] = Counter()

    def listing(self) -> list[str]:
        """Return the lines of the body so far."""
        return [line.strip() for line in self._lines]

    def comment(self, text: str) -> None:
        self._lines.append(f"    // {text.encode('unicode_escape').decode()}")

    # Registers

    def register(self, of: Type) -> Value:
        """Return a new register that has no value yet, for `assign`."""
        self._registers[of] += 1
        return Value(of, f"%{of.prefix}{self._registers[of] - 1}")

    def variable(self, initial: Value) -> Value:
        """Copy a value to a new register, for `assign`."""
        return self._define(initial.type, f"mov.{initial.type.name}", initial)

    def assign(self, variable: Value, value: Value) -> None:
        self._emit(f"mov.{variable.type.name}", variable, expect(variable.type, value))

    # Threads

    def special(self, name: str) -> Value:
        """Read a special register, such as "tid.x"."""
        return self._define(U32, "mov.u32", f"%{name}")

    def grid(self) -> tuple[Value, Value]:
        """Return this thread's index in the grid, and the grid's number of threads, in 64 bits."""
        names = "tid.x", "ntid.x", "ctaid.x", "nctaid.x"
        thread, threads, block, blocks = (self.cvt(U64, self.special(name)) for name in names)
        return self.mad(block, threads, thread), self.mul(blocks, threads)

    def opaque(self, x: Value) -> Value:
        """Return a copy of a float32 that ptxas cannot optimise through."""
        zero = self.special("ctaid.y")  # as every grid is one row of blocks
        return self.bitcast(F32, self.logic("xor", self.bitcast(U32, x), zero))

    def shfl_xor(self, x: Value, distance: int) -> Value:
        """Return the number of lane (own index xor `distance`). All lanes must call."""
        if x.type.size == 8:
            return self.join(x.type, *(self.shfl_xor(half, distance) for half in self.halves(x)))
        of, _ = unify(_NUMBER, x)
        return self._define(of, "shfl.sync.bfly.b32", x, f"{distance:d}, {WARP - 1}, 0xffffffff")

    def shfl_lane0(self, x: Value) -> Value:
        """Broadcast lane 0's uint32 to the warp. All lanes must call."""
        return self._define(U32, "shfl.sync.idx.b32", expect(U32, x), f"0, {WARP - 1}, 0xffffffff")

    def vote_any(self, flag: Value) -> Value:
        """Test whether a predicate holds in any lane of the warp. All lanes must call."""
        return self._define(PRED, "vote.sync.any.pred", expect(PRED, flag), "0xffffffff")

    def synchronize_warp(self, threads: int = WARP) -> None:
        """Emit a barrier, after which the first `threads` lanes see each other's stores."""
        self._emit("bar.warp.sync", f"{2**threads - 1:#x}")

    # Memory

    def cvta(self, pointer: Value) -> Value:
        """Convert a generic pointer to a global address."""
        return self._define(ADDRESS, "cvta.to.global.u64", expect(POINTER, pointer))

    def index(self, base: Value, index: Value, stride: Operand) -> Value:
        """Return base + index·stride, for a 64-bit index and a stride in bytes of either sign."""
        stride = expect(S64, stride)
        return self._define(
            ADDRESS, "mad.lo.s64", expect(U64, index), stride, expect(ADDRESS, base)
        )

    def element(self, base: Value, index: Value, size: Operand) -> Value:
        """Return base + index·size, for a 32-bit index. The product cannot overflow."""
        if _space(base) != "global":
            return self._define(
                base.type, "mad.lo.u32", expect(U32, index), expect(U32, size), base
            )
        of = S32 if index.type is S32 else U32
        operands = expect(of, index), expect(of, size), expect(ADDRESS, base)
        return self._define(ADDRESS, f"mad.wide.{of.name}", *operands)

    def load(self, of: Type, address: Value, offset: int = 0, *, read_only: bool = True) -> Value:
        return self.load_vector(of, 1, address, offset, read_only=read_only)[0]

    def load_vector(
        self, of: Type, count: int, address: Value, offset: int = 0, *, read_only: bool = True
    ) -> list[Value]:
        """Load an aligned vector of `count` elements. `read_only` means no thread writes them."""
        values = [self.register(of) for _ in range(count)]
        suffix, operand = _vector(values)
        space = _space(address) + ".nc" * (read_only and address.type is ADDRESS)
        self._emit(f"ld.{space}{suffix}", operand, _memory(address, offset))
        return values

    def store(self, address: Value, *values: Value, offset: int = 0) -> None:
        suffix, operand = _vector(values)
        self._emit(f"st.{_space(address)}{suffix}", _memory(address, offset), operand)

    def atomic_max(self, address: Value, value: Value) -> None:
        """Emit `red.max`, which raises an integer in memory to at least `value`."""
        of, _ = unify(("integer",), value)
        self._emit(f"red.{_space(address)}.max.{of.name}", _memory(address, 0), value)

    def add_to(self, address: Value, value: Value) -> None:
        """Emit `red.add`, which adds a float64 to one in memory and does not wait for it."""
        self._emit(f"red.{_space(address)}.add.f64", _memory(address, 0), expect(F64, value))

    def atomic_add(self, address: Value, count: Value) -> Value:
        """Emit `atom.add`; return the old value."""
        of, _ = unify(("integer",), count)
        return self._define(of, f"atom.{_space(address)}.add.{of.name}", _memory(address, 0), count)

    def atomic_inc(self, old: Value, address: Value, last: Value) -> None:
        """Emit `atom.inc`, which wraps to 0 after `last`; assign the old value to `old`."""
        location = _memory(expect(ADDRESS, address), 0)
        self._emit("atom.global.inc.u32", expect(U32, old), location, expect(U32, last))

    # Arithmetic

    def add(self, a: Value, b: Operand) -> Value:
        return self._arithmetic("add", "add.rn", a, b)

    def sub(self, a: Value, b: Operand) -> Value:
        return self._arithmetic("sub", "sub.rn", a, b)

    def mul(self, a: Value, b: Operand) -> Value:
        return self._arithmetic("mul.lo", "mul.rn", a, b)

    def mad(self, a: Value, b: Operand, c: Operand) -> Value:
        return self._arithmetic("mad.lo", "fma.rn", a, b, c)

    def mad_wide(self, a: Value, b: Value, c: Value) -> Value:
        """Return a·b + c exactly, for two int32 and an int64."""
        return self._define(S64, "mad.wide.s32", expect(S32, a), expect(S32, b), expect(S64, c))

    def div(self, a: Value, b: Operand) -> Value:
        if _is_shift(b, a):
            return self.shift("shr", a, b.bit_length() - 1)
        return self._arithmetic("div", "div.rn", a, b)

    def rem(self, a: Value, b: Operand) -> Value:
        if _is_shift(b, a):
            return self.logic("and", a, b - 1)
        return self._arithmetic("rem", None, a, b)

    def min(self, a: Value, b: Operand) -> Value:
        return self._arithmetic("min", None, a, b)  # for floats it would drop a NaN

    def max(self, a: Value, b: Operand) -> Value:
        return self._arithmetic("max", None, a, b)

    def sqrt(self, x: Value) -> Value:
        return self._arithmetic(None, "sqrt.rn", x)

    def approximate(self, name: str, x: Value) -> Value:
        return self._define(F32, f"{name}.approx.ftz.f32", expect(F32, x))

    def neg(self, x: Value) -> Value:
        return self._arithmetic(None, "neg", x)

    def abs(self, x: Value) -> Value:
        return self._arithmetic(None, "abs", x)

    def floor(self, x: Value) -> Value:
        return self._arithmetic(None, f"cvt.rmi.{x.type.name}", x)

    def ceil(self, x: Value) -> Value:
        return self._arithmetic(None, f"cvt.rpi.{x.type.name}", x)

    def copysign(self, magnitude: Value, sign: Value) -> Value:
        return self._arithmetic(None, "copysign", sign, magnitude)

    def logic(self, name: Literal["and", "or", "xor", "not"], a: Value, *b: Operand) -> Value:
        of, operands = unify(("flag", "integer"), a, *b)
        return self._define(of, f"{name}.{'pred' if of is PRED else bit_type(of)}", *operands)

    def shift(self, name: Literal["shl", "shr"], x: Value, count: Operand) -> Value:
        """Emit a shift, which is arithmetic for a signed number that is shifted right."""
        of, _ = unify(("integer",), x)
        suffix = of.name if name == "shr" and of in (S32, S64) else bit_type(of)
        return self._define(of, f"{name}.{suffix}", x, expect(U32, count))

    def compare(self, name: Literal["lt", "le", "eq", "ne", "ge"], a: Value, b: Operand) -> Value:
        """Compare as C does: with a NaN operand, only "ne" holds."""
        of, operands = unify(_NUMBER, a, b)
        test = "neu" if name == "ne" and of.kind == "float" else name
        return self._define(PRED, f"setp.{test}.{of.name}", *operands)

    def select(self, flag: Value, yes: Value, no: Value) -> Value:
        of, operands = unify((*_NUMBER, "pointer"), yes, no)
        return self._define(of, f"selp.{of.name}", *operands, expect(PRED, flag))

    def cvt(self, to: Type, x: Value) -> Value:
        """Convert any number to the nearest float, or an integer to another width."""
        of, _ = unify((*_NUMBER, "storage"), x)
        to_integer = to.kind in ("integer", "storage") and not to.name.startswith("f")
        if not (to.kind == "float" or (to_integer and not of.name.startswith("f"))):
            raise TypeError(f"cannot convert a .{of.name} to {to.kind} .{to.name}")
        if of is to:
            return x
        exact = to_integer or (of.name.startswith("f") and of.size < to.size)
        return self._define(to, f"cvt{'' if exact else '.rn'}.{to.name}.{of.name}", x)

    def truncate(self, x: Value) -> Value:
        """Round a float64 towards zero, to an int32."""
        return self._define(S32, "cvt.rzi.s32.f64", expect(F64, x))

    def round(self, x: Value) -> Value:
        """Round a float32 to the nearest int32."""
        return self._define(S32, "cvt.rni.s32.f32", expect(F32, x))

    def halves(self, x: Value) -> tuple[Value, Value]:
        """Return the low and the high word of a 64-bit number."""
        if unify(_NUMBER, x)[0].size != 8:
            raise TypeError(f"a .{x.type.name} has no two words")
        low, high = self.register(U32), self.register(U32)
        self._emit("mov.b64", _braced([low, high]), self.variable(x))  # as x may be an immediate
        return low, high

    def join(self, to: Type, low: Value, high: Value) -> Value:
        """Undo `halves`."""
        return self._define(to, "mov.b64", _braced([expect(U32, low), expect(U32, high)]))

    def bitcast(self, to: Type, x: Value) -> Value:
        if {to, x.type} not in ({F32, U32}, {F64, U64}):
            raise TypeError(f"cannot read a .{x.type.name} as a .{to.name}")
        return self._define(to, f"mov.{bit_type(to)}", x)

    def _arithmetic(self, integer: str | None, real: str | None, a: Value, *b: Operand) -> Value:
        of, operands = unify(_NUMBER, a, *b)
        opcode = real if of.kind == "float" else integer
        if opcode is None:
            raise TypeError(f"{integer or real} does not take a .{of.name}")
        return self._define(of, f"{opcode}.{of.name}", *operands)

    def _define(self, of: Type, opcode: str, *operands: Value | str) -> Value:
        result = self.register(of)
        self._emit(opcode, result, *operands)
        return result

    def _emit(self, opcode: str, *operands: Value | str) -> None:
        self._lines.append(f"    {opcode:<19} {', '.join(map(str, operands))}".rstrip() + ";")


def expect(wanted: Type, operand: Operand) -> Value:
    """Return the operand as a value of the wanted type, or raise `TypeError`."""
    value = operand if isinstance(operand, Value) else immediate(wanted, operand)
    if value.type is not wanted:
        found = value.type
        raise TypeError(f"{value} is {found.kind} .{found.name}, not {wanted.kind} .{wanted.name}")
    return value


def unify(kinds: Sequence[str], first: Value, *others: Operand) -> tuple[Type, list[Value]]:
    """Return the operands' common type, which must be of one of these kinds, and their values."""
    of = first.type
    if of.kind not in kinds:
        raise TypeError(f"{first} is {of.kind} .{of.name}, not {' or '.join(kinds)}")
    return of, [first, *(expect(of, other) for other in others)]


def bit_type(of: Type) -> str:
    """Return the name of the untyped bits of the same width, such as "b32"."""
    return f"b{8 * of.size}"


def _is_shift(divisor: Operand, dividend: Value) -> TypeGuard[int]:
    """Tell whether a division is a shift, which ptxas does not see for every target."""
    return dividend.type in (U32, U64) and isinstance(divisor, int) and divisor.bit_count() == 1


def _space(address: Value) -> str:
    return SPACES.get(address.type) or SPACES[expect(ADDRESS, address).type]


def _memory(address: Value, offset: int) -> str:
    return f"[{address}{f'+{offset:d}' if offset else ''}]"


def _braced(values: Sequence[Value]) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def _vector(values: Sequence[Value]) -> tuple[str, str]:
    """Return the type suffix and the operand for a load or a store of these values."""
    of, _ = unify((*_NUMBER, "storage", "pointer"), *values)
    if len(values) not in (1, 2, 4) or len(values) * of.size > 16:
        raise TypeError(f"there is no vector of {len(values)} .{of.name}")
    name = bit_type(of) if of.name == "f16" else of.name
    if len(values) == 1:
        return f".{name}", values[0].text
    return f".v{len(values)}.{name}", _braced(values)
